//! Copies a Lua config into a tree, within the limits on its depth and size. The module and the
//! command both read Lua configs through this.

use mlua::{Function, Value};

use crate::limits;

/// `lower` turns the host's own types, such as `box.NULL` and `300ULL`, into plain values.
pub fn copy(value: Value, lower: Function) -> Result<rmpv::Value, String> {
    Copier { lower, values: 0, bytes: 0 }.copy(value, 0)
}

struct Copier {
    lower: Function,
    values: usize,
    bytes: usize,
}

impl Copier {
    fn copy(&mut self, value: Value, depth: usize) -> Result<rmpv::Value, String> {
        self.values += 1;
        if depth > limits::CONFIG_DEPTH {
            return Err(format!(
                "a table is cyclic or nested deeper than {}",
                limits::CONFIG_DEPTH
            ));
        }
        if self.values > limits::CONFIG_VALUES {
            return Err(format!("it has more than {} values", limits::CONFIG_VALUES));
        }
        let value = match value {
            Value::Other(_) => self.lower.call(value).map_err(|error| error.to_string())?,
            plain => plain,
        };
        self.bytes += value.as_string().map_or(0, |text| text.as_bytes().len());
        if self.bytes > limits::CONFIG_BYTES {
            return Err(format!("its strings take more than {} bytes", limits::CONFIG_BYTES));
        }
        Ok(match value {
            _ if value.is_nil() || value.is_null() => rmpv::Value::Nil,
            Value::Boolean(flag) => flag.into(),
            Value::Integer(integer) => integer.into(),
            Value::Number(number) => number.into(),
            Value::String(text) => match text.to_str() {
                Ok(text) => (*text).into(),
                Err(_) => text.as_bytes().to_vec().into(),
            },
            Value::Table(table) => {
                let mut pairs = Vec::new();
                for pair in table.pairs::<Value, Value>() {
                    let (key, item) = pair.map_err(|error| error.to_string())?;
                    pairs.push((self.copy(key, depth + 1)?, self.copy(item, depth + 1)?));
                }
                rmpv::Value::Map(pairs)
            }
            _ => rmpv::Value::Ext(0, Vec::new()),
        })
    }
}
