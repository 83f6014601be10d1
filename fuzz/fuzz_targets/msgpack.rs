//! The MessagePack scanner, and the conversion to Lua values and back.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vshard_fuzz::checks::msgpack::check(bytes);
    vshard_fuzz::conversion::check(bytes);
});
