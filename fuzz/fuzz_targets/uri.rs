//! URIs, and passwords in them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vshard_fuzz::checks::uri::check(bytes);
});
