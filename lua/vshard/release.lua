-- The release that these Lua files belong to. Cargo.toml gives the native library's.

return '0.3.0'
