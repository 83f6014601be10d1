//! Reads and merges the sections of a cluster config.

use rmpv::Value;
use vshard::config::{label, shown};

pub fn entries(table: &Value) -> impl Iterator<Item = (String, &Value)> {
    let name = |key: &Value| label(key).unwrap_or_else(|| key.to_string());
    table.as_map().into_iter().flatten().map(move |(key, value)| (name(key), value))
}

pub fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub fn table<const N: usize>(options: [(&str, Value); N]) -> Value {
    Value::Map(options.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// The path of `key` in the table at `path`, fit to print.
pub fn join(path: &str, key: &str) -> String {
    if path.is_empty() { shown(key) } else { format!("{path}.{}", shown(key)) }
}

/// Maps are merged key by key, a null changes nothing, and anything else replaces what was there.
pub fn merge(base: &mut Value, over: &Value) {
    match (base, over) {
        (_, Value::Nil) => {}
        (Value::Map(pairs), Value::Map(more)) => {
            for (key, value) in more {
                match pairs.iter_mut().find(|(known, _)| known == key) {
                    Some((_, known)) => merge(known, value),
                    None => pairs.push((key.clone(), value.clone())),
                }
            }
        }
        (base, over) => *base = over.clone(),
    }
}
