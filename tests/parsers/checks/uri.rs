//! Any text as a URI, and any text as the password in one.

use vshard::config::{Uri, UriError};

use super::{SECRET, assert_safe_to_print};

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).replace(SECRET, "?");
    match Uri::parse(&text) {
        Ok(uri) => {
            assert_safe_to_print(&uri.to_string());
            // Lua hands the address to `net.box` and `box.cfg` in this form.
            match Uri::parse(&uri.address.to_string()) {
                Ok(again) => assert_eq!(again.address, uri.address),
                Err(error) => assert!(matches!(error, UriError::Ambiguous | UriError::TooLong)),
            }
        }
        Err(error) => assert_safe_to_print(&error.to_string()),
    }

    let password = format!("{SECRET}{text}{SECRET}");
    for address in ["host:3301", "3301", "[::1]:3301", "unix/:/run/a.sock"] {
        match Uri::parse(&format!("user:{password}@{address}")) {
            Ok(uri) => {
                assert_eq!(uri.to_string(), format!("user@{address}"));
                assert_safe_to_print(&format!("{uri:?}"));
                assert_eq!(uri.password.unwrap().reveal(), password.as_bytes());
            }
            Err(error) => assert!(matches!(error, UriError::Ambiguous | UriError::TooLong)),
        }
    }
}
