//! Configs, and selecting and planning with those that are accepted.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vshard_fuzz::checks::config::check(bytes);
});
