//! What must hold of each parser for any bytes at all. The seeded tests and the fuzz targets
//! both run these, and a panic is a finding.

pub mod config;
pub mod frames;
pub mod msgpack;
pub mod uri;

/// Stands wherever a password does.
pub const SECRET: &str = "s3cr3t";

pub fn assert_safe_to_print(text: &str) {
    // A derived `Debug` prints bytes as numbers, in decimal or in hexadecimal.
    let spelt = |spell: fn(u8) -> String| SECRET.bytes().map(spell).collect::<String>();
    let bare = text.to_lowercase().replace("0x", "").replace([' ', ','], "");
    let numbers = [spelt(|byte| byte.to_string()), spelt(|byte| format!("{byte:02x}"))];
    let is_shown = text.contains(SECRET) || numbers.iter().any(|form| bare.contains(form));
    assert!(!is_shown, "a password shows in {text:?}");
    assert!(!text.contains(char::is_control), "a control character shows in {text:?}");
}
