fn main() {
    // `lua_close` would otherwise unload the library under its own background thread.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
