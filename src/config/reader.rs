//! Reads typed options out of untyped tables, and collects every problem with its path.

use std::cell::RefCell;
use std::fmt;

use rmpv::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::de::value::StrDeserializer;

use crate::text::{excerpt, printable};

/// A problem or a warning, and the dotted path of the option that it is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Remark {
    pub path: String,
    pub text: String,
}

impl Remark {
    pub fn new(path: &str, text: impl Into<String>) -> Self {
        Self { path: path.to_owned(), text: text.into() }
    }
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.path.is_empty() { "the config" } else { &self.path };
        write!(f, "{path}: {}", self.text)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("Invalid configuration:{}", problems.iter().map(|p| format!("\n  {p}")).collect::<String>())]
pub struct ConfigError {
    pub problems: Vec<Remark>,
    pub warnings: Vec<Remark>,
}

#[derive(Default)]
pub struct Remarks {
    pub problems: RefCell<Vec<Remark>>,
    pub warnings: RefCell<Vec<Remark>>,
}

/// What an option may hold: the words for the user, and the conversion.
pub struct Kind<T> {
    pub allowed: &'static str,
    pub read: fn(&Value) -> Option<T>,
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| !number.is_nan())
}

pub fn whole(value: &Value) -> Option<u32> {
    // The cast saturates, which keeps the meaning of a huge count: no limit.
    number(value).filter(|n| *n >= 0.0 && n.floor() == *n).map(|n| n as u32)
}

/// A string or a number, as ids and zones may be written.
pub fn label(value: &Value) -> Option<String> {
    match value {
        Value::Integer(integer) => Some(integer.to_string()),
        Value::F32(_) | Value::F64(_) => number(value).map(|number| number.to_string()),
        _ => value.as_str().map(str::to_owned),
    }
}

/// The variant of an enum that a string names.
pub fn variant<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(StrDeserializer::<serde::de::value::Error>::new(value.as_str()?)).ok()
}

pub const FLAG: Kind<bool> = Kind { allowed: "true or false", read: Value::as_bool };
pub const TEXT: Kind<String> =
    Kind { allowed: "a string", read: |value| value.as_str().map(str::to_owned) };
pub const LABEL: Kind<String> = Kind { allowed: "a string or a number", read: label };
pub const NON_NEGATIVE: Kind<f64> =
    Kind { allowed: "a number, 0 or more", read: |value| number(value).filter(|n| *n >= 0.0) };
pub const POSITIVE: Kind<f64> =
    Kind { allowed: "a number above 0", read: |value| number(value).filter(|n| *n > 0.0) };
pub const COUNT: Kind<u32> =
    Kind { allowed: "a whole number above 0", read: |value| whole(value).filter(|n| *n > 0) };

/// A value as the user would recognise it. Anything that may be a URI is left out: a URI in
/// the wrong place still holds a password.
fn describe(value: &Value) -> String {
    match value {
        Value::String(text) if text.as_bytes().contains(&b'@') => "a string".to_owned(),
        Value::String(text) if text.is_str() => format!("'{}'", excerpt(text.as_bytes(), 40)),
        Value::String(_) | Value::Binary(_) => "a string that is not UTF-8".to_owned(),
        Value::Array(_) | Value::Map(_) => "a table".to_owned(),
        Value::Ext(..) => "a value that is not data".to_owned(),
        _ => value.to_string(),
    }
}

/// A key or a name for a message. One that is a URI keeps its address and loses its password.
pub fn shown(text: &str) -> String {
    printable(text.rsplit('@').next().unwrap_or(text))
}

/// One table of the config. A null value counts as absent.
pub struct Table<'a> {
    path: String,
    entries: Vec<(String, &'a Value)>,
    asked: Vec<&'static str>,
    remarks: &'a Remarks,
}

impl<'a> Table<'a> {
    pub fn open(path: String, value: &'a Value, remarks: &'a Remarks) -> Option<Self> {
        let mut table = Self { path, entries: Vec::new(), asked: Vec::new(), remarks };
        match value {
            Value::Array(items) => {
                table.entries.extend((1u64..).map(|i| i.to_string()).zip(items));
            }
            Value::Map(pairs) => {
                for (key, item) in pairs {
                    match label(key) {
                        Some(key) => table.entries.push((key, item)),
                        None => table.mismatch("", key, "keys that are strings or numbers"),
                    }
                }
            }
            _ => {
                table.mismatch("", value, "a table");
                return None;
            }
        }
        table.entries.retain(|(_, item)| !item.is_nil());
        table.entries.sort_by(|a, b| a.0.cmp(&b.0));
        Some(table)
    }

    pub fn path_of(&self, key: &str) -> String {
        let key = shown(key);
        let dot = if self.path.is_empty() || key.is_empty() { "" } else { "." };
        format!("{}{dot}{key}", self.path)
    }

    /// Refuses the config because of `key`, or of the table itself if `key` is empty.
    pub fn refuse(&self, key: &str, text: impl Into<String>) {
        self.remarks.problems.borrow_mut().push(Remark::new(&self.path_of(key), text));
    }

    pub fn warn(&self, key: &str, text: impl Into<String>) {
        self.remarks.warnings.borrow_mut().push(Remark::new(&self.path_of(key), text));
    }

    fn mismatch(&self, key: &str, found: &Value, allowed: &str) {
        // The table form of a URI may have been put at the wrong level.
        let is_password = self.path_of(key).ends_with("password");
        let found = if is_password { "a password".to_owned() } else { describe(found) };
        self.refuse(key, format!("found {found}, expected {allowed}"));
    }

    pub fn raw(&mut self, key: &'static str) -> Option<&'a Value> {
        self.asked.push(key);
        self.entries.iter().find(|(name, _)| name == key).map(|(_, value)| *value)
    }

    /// Returns whether the key was there.
    pub fn remove(&mut self, key: &str) -> bool {
        self.entries.extract_if(.., |(name, _)| name == key).count() > 0
    }

    pub fn required(&mut self, key: &'static str) -> Option<&'a Value> {
        let value = self.raw(key);
        if value.is_none() {
            self.refuse(key, "must be specified");
        }
        value
    }

    pub fn convert<T>(&self, key: &str, value: &Value, kind: &Kind<T>) -> Option<T> {
        let converted = (kind.read)(value);
        if converted.is_none() {
            self.mismatch(key, value, kind.allowed);
        }
        converted
    }

    pub fn get<T>(&mut self, key: &'static str, kind: &Kind<T>) -> Option<T> {
        let value = self.raw(key)?;
        self.convert(key, value, kind)
    }

    pub fn child(&self, key: &str, value: &'a Value) -> Option<Table<'a>> {
        Table::open(self.path_of(key), value, self.remarks)
    }

    pub fn entries(&self) -> &[(String, &'a Value)] {
        &self.entries
    }

    /// The keys that nothing asked for, each with the option that it may be a slip for.
    pub fn unknown_keys(&self) -> Vec<(&str, Option<&'static str>)> {
        let unknown = self.entries.iter().filter(|(key, _)| !self.asked.contains(&key.as_str()));
        unknown.map(|(key, _)| (key.as_str(), closest(key, &self.asked))).collect()
    }
}

/// The option that `key` may be a slip for.
pub fn closest(key: &str, options: &[&'static str]) -> Option<&'static str> {
    let key = excerpt(key, 64).to_lowercase();
    let scored = options.iter().map(|known| (strsim::osa_distance(&key, known), *known));
    let (distance, known) = scored.min()?;
    (distance <= (known.len() / 4).clamp(1, 3)).then_some(known)
}
