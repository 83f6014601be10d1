//! An instance's address and credentials. No error or formatter here shows a password.

use std::fmt;
use std::net::Ipv6Addr;

use rmpv::Value;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::reader::label;
use crate::limits;
use crate::text::{excerpt, printable};

const DEFAULT_PORT: u16 = 3301;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Password(Vec<u8>);

impl Password {
    pub fn reveal(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// With no host, a bare port: this machine to connect, every interface to listen.
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Unix(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uri {
    pub address: Address,
    pub login: Option<String>,
    pub password: Option<Password>,
    /// The network interface from whose address to connect.
    pub interface: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UriError {
    #[error(
        "is not a URI; expected [user:password@]host:port, a port, unix/:path, \
         or the table form {{uri = 'host:port', login = ..., password = ...}}"
    )]
    Malformed,
    #[error(
        "can be read in more than one way; \
         use the table form {{uri = 'host:port', login = ..., password = ...}}"
    )]
    Ambiguous,
    #[error("is longer than {} bytes", limits::URI_BYTES)]
    TooLong,
    #[error("has a password but no login")]
    NoLogin,
    #[error("names an interface, which a Unix socket cannot have")]
    NeedlessInterface,
    #[error("asks for {0} '{1}', which is not supported; nothing is sent without it")]
    Unsupported(&'static str, String),
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let unix = text.strip_prefix("unix/:");
        if let Some(path) =
            unix.or(Some(text).filter(|t| t.starts_with('/') || t.starts_with("./")))
        {
            return (!path.is_empty()).then(|| Self::Unix(path.to_owned()));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (Some(Self::parse_host(host)?), port),
            None => (None, text),
        };
        let port = port.parse().ok().filter(|_| port.bytes().all(|b| b.is_ascii_digit()))?;
        Some(Self::Tcp { host, port })
    }

    fn parse_host(text: &str) -> Option<String> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            return inner.parse::<Ipv6Addr>().ok().map(|_| inner.to_owned());
        }
        let is_name = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
        (is_name && !text.is_empty()).then(|| text.to_owned())
    }

    fn parse_without_port(text: &str) -> Option<Self> {
        let host = Self::parse_host(text).filter(|h| !h.bytes().all(|b| b.is_ascii_digit()))?;
        Some(Self::Tcp { host: Some(host), port: DEFAULT_PORT })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host: None, port } => write!(f, "{port}"),
            Self::Tcp { host: Some(host), port } if host.contains(':') => {
                write!(f, "[{host}]:{port}")
            }
            Self::Tcp { host: Some(host), port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix/:{path}"),
        }
    }
}

fn field<'a>(table: &'a Value, name: &str) -> Option<&'a Value> {
    let is_it = |key: &Value| label(key).is_some_and(|key| key == name);
    let value = match table {
        Value::Array(items) if name == "1" => items.first(),
        _ => table.as_map()?.iter().find(|(key, _)| is_it(key)).map(|(_, value)| value),
    };
    value.filter(|value| !value.is_nil())
}

impl Uri {
    /// Refuses a parameter that asks for protection which this client cannot give.
    fn take_parameter(&mut self, name: &str, value: &str) -> Result<(), UriError> {
        let unsupported = |name| Err(UriError::Unsupported(name, excerpt(value, 20)));
        match (name, &self.address) {
            ("transport", _) if value != "plain" => return unsupported("transport"),
            ("auth_type", _) if value != "chap-sha1" => return unsupported("auth_type"),
            ("interface", Address::Unix(_)) => return Err(UriError::NeedlessInterface),
            // Of several values Tarantool takes the first.
            ("interface", _) => _ = self.interface.get_or_insert_with(|| value.to_owned()),
            _ => {}
        }
        Ok(())
    }

    /// Reads a string, a port number, or a table with `uri`, `login`, `password` and `params`.
    pub fn from_value(value: &Value) -> Result<Self, UriError> {
        let text = field(value, "uri").or(field(value, "1")).unwrap_or(value);
        let mut uri = Self::parse(&label(text).ok_or(UriError::Malformed)?)?;
        if let Some(login) = field(value, "login") {
            uri.login = Some(label(login).ok_or(UriError::Malformed)?);
            uri.password = None;
        }
        if let Some(password) = field(value, "password") {
            let bytes = password.as_slice().map(<[u8]>::to_vec);
            let bytes = bytes.or_else(|| label(password).map(String::into_bytes));
            uri.password = Some(Password(bytes.ok_or(UriError::Malformed)?));
            if uri.login.is_none() {
                return Err(UriError::NoLogin);
            }
        }
        for name in ["transport", "auth_type", "interface"] {
            let Some(given) = field(value, "params").and_then(|params| field(params, name)) else {
                continue;
            };
            let given = label(field(given, "1").unwrap_or(given)).ok_or(UriError::Malformed)?;
            // `params` override the query.
            uri.interface.take_if(|_| name == "interface");
            uri.take_parameter(name, &given)?;
        }
        Ok(uri)
    }

    /// A password may hold any character, so each `@` is tried as the end of the credentials.
    pub fn parse(text: &str) -> Result<Self, UriError> {
        if text.len() > limits::URI_BYTES {
            return Err(UriError::TooLong);
        }
        let scheme =
            text.split_once("://").filter(|(s, _)| s.bytes().all(|b| b.is_ascii_alphabetic()));
        // In `user://secret@host:1` the slashes may as well begin a password.
        let text = match scheme {
            Some(("tcp" | "tarantool" | "iproto", rest)) => rest,
            Some((_, rest)) if !rest.contains('@') => rest,
            _ => text,
        };
        for parse_address in [Address::parse, Address::parse_without_port] {
            let splits =
                text.match_indices('@').map(|(at, _)| (Some(&text[..at]), &text[at + 1..]));
            let mut readings = std::iter::once((None, text))
                .chain(splits)
                .filter_map(|(credentials, rest)| Self::reading(credentials, rest, parse_address));
            let Some((mut uri, query)) = readings.next() else { continue };
            if readings.next().is_some() {
                return Err(UriError::Ambiguous);
            }
            for (name, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
                uri.take_parameter(name, value)?;
            }
            return Ok(uri);
        }
        Err(UriError::Malformed)
    }

    fn reading<'a>(
        credentials: Option<&str>,
        rest: &'a str,
        parse_address: fn(&str) -> Option<Address>,
    ) -> Option<(Self, &'a str)> {
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, password) = match credentials.map(|both| (both, both.split_once(':'))) {
            None => (None, None),
            Some((login, None)) => (Some(login), None),
            Some((_, Some((login, password)))) => (Some(login), Some(password)),
        };
        if login.is_some_and(|login| login.is_empty() || login.contains('/')) {
            return None;
        }
        let uri = Self {
            address: parse_address(address)?,
            login: login.map(str::to_owned),
            password: password.map(|password| Password(password.into())),
            interface: None,
        };
        Some((uri, query))
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(login) = &self.login {
            write!(f, "{}@", printable(login))?;
        }
        f.write_str(&printable(self.address.to_string()))
    }
}

impl Serialize for Uri {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Uri", 4)?;
        fields.serialize_field("address", &self.address.to_string())?;
        fields.serialize_field("login", &self.login)?;
        fields.serialize_field("interface", &self.interface)?;
        fields.serialize_field("safe", &self.to_string())?;
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> (String, String) {
        let uri = Uri::parse(text).unwrap();
        let password = uri.password.clone().unwrap_or_default();
        (uri.to_string(), String::from_utf8(password.0).unwrap())
    }

    #[test]
    fn a_uri_with_one_reading_is_read() {
        for (text, shown, password) in [
            ("3301", "3301", ""),
            ("u:p@3301", "u@3301", "p"),
            ("db.local", "db.local:3301", ""),
            ("tcp://u:p@h:1", "u@h:1", "p"),
            ("u://p@h:1", "u@h:1", "//p"),
            ("u:p@[::1]:7", "u@[::1]:7", "p"),
            ("u:a@b:c/d#e?f@h:1", "u@h:1", "a@b:c/d#e?f"),
            ("u:p%40@h:1?transport=plain", "u@h:1", "p%40"),
            ("u:p@unix/:/run/a@b.sock", "u@unix/:/run/a@b.sock", "p"),
            ("/run/t.sock", "unix/:/run/t.sock", ""),
        ] {
            assert_eq!(parts(text), (shown.to_owned(), password.to_owned()), "{text}");
        }
    }

    #[test]
    fn a_uri_with_two_readings_or_none_is_refused() {
        assert_eq!(Uri::parse("u:p@/x@h:1"), Err(UriError::Ambiguous));
        for text in ["", "u:p@", "h:port", "h:70000", "::1:3301", "70000", "@h:1"] {
            assert_eq!(Uri::parse(text), Err(UriError::Malformed), "{text}");
        }
    }

    #[test]
    fn protection_that_the_client_lacks_is_refused_by_name() {
        let error = Uri::parse("u:p@h:1?transport=ssl").unwrap_err();
        assert_eq!(error, UriError::Unsupported("transport", "ssl".into()));
    }

    #[test]
    fn no_formatter_shows_the_password() {
        // What does not depend on the password cannot show it, as text, as bytes or by its length.
        let shown = |text| {
            let uri = Uri::parse(text).unwrap();
            format!("{uri} {uri:?} {uri:#?} {}", serde_json::to_string(&uri).unwrap())
        };
        assert_eq!(shown("u:secret@h:1"), shown("u:another one@h:1"));
    }
}
