//! IPROTO replies and greetings.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vshard_fuzz::checks::frames::check(bytes);
});
