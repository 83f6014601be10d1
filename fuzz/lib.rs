//! The checks that the fuzz targets run: those of the seeded tests, and one that needs a Lua.

#[path = "../tests/parsers/checks/mod.rs"]
pub mod checks;
pub mod conversion;
