//! What must hold of each parser for any bytes at all. The seeded tests and the fuzz targets
//! both run these, and a panic is a finding.

pub mod config;
pub mod frames;
pub mod msgpack;
pub mod uri;

/// Stands wherever a password does.
pub const SECRET: &str = "s3cr3t";

pub fn assert_safe_to_print(text: &str) {
    assert!(!text.contains(SECRET), "a password shows in {text:?}");
    assert!(!text.contains(char::is_control), "a control character shows in {text:?}");
}
