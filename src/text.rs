//! Makes text from users and peers safe to put in a log line or on a terminal.

/// Escapes control characters and replaces bytes that are not UTF-8.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for c in String::from_utf8_lossy(bytes.as_ref()).chars() {
        if c.is_control() {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    text
}

/// Like [`printable`], cut to `length` characters.
pub fn excerpt(bytes: impl AsRef<[u8]>, length: usize) -> String {
    let mut text = printable(bytes);
    if let Some((cut, _)) = text.char_indices().nth(length) {
        text.truncate(cut);
        text.push_str("...");
    }
    text
}

/// "512 B", "1.5 MiB".
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match count.max(1).ilog(1024) as usize {
        0 => format!("{count} B"),
        power => format!("{:.1} {}", count as f64 / 1024f64.powi(power as i32), UNITS[power - 1]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_start_a_line_or_drive_a_terminal() {
        assert_eq!(printable(b"a\nb\x1b[2J\xff"), "a\\nb\\u{1b}[2J\u{fffd}");
    }

    #[test]
    fn an_excerpt_is_cut_between_characters() {
        assert_eq!(excerpt("ééé", 2), "éé...");
        assert_eq!(excerpt("éé", 2), "éé");
    }
}
