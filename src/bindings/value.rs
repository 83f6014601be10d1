//! Lua values to MessagePack and back, for hosts that have no codec of their own.
//! docs/plain-lua.md has the mapping. Also the single values that no host's codec can write.

use mlua::{ExternalResult, Lua, LuaString, Result, Table, Value};
use rmp::encode;
use rmpv::ValueRef;

use super::Exports;
use crate::iproto::scan;
use crate::limits;

type Refusal = String;

/// How the host spells what Lua has no type for.
struct Codec {
    array_mt: Table,
    map_mt: Table,
    /// For `{type = number, data = string}`.
    extension_mt: Table,
    /// For `{bytes = string}`: one encoded value, for an integer that a Lua number cannot hold.
    encoded_mt: Table,
    /// Gives the host's best value for such an integer, from its MessagePack, its eight bytes in
    /// this machine's order, and whether it is negative.
    lift: mlua::Function,
    /// Turns a value of a foreign type into one that can be encoded, or nil.
    lower: mlua::Function,
}

fn refusal(error: impl std::fmt::Display) -> Refusal {
    error.to_string()
}

impl Codec {
    fn write(
        &self,
        value: &Value,
        depth: usize,
        out: &mut Vec<u8>,
    ) -> std::result::Result<(), Refusal> {
        if depth > limits::VALUE_DEPTH {
            return Err(format!("a table is cyclic or nested deeper than {}", limits::VALUE_DEPTH));
        }
        if out.len() > limits::MESSAGE_BYTES {
            return Err(format!("the value is over the limit of {} bytes", limits::MESSAGE_BYTES));
        }
        match value {
            _ if value.is_nil() || value.is_null() => out.push(0xc0),
            Value::Boolean(flag) => encode::write_bool(out, *flag).map_err(refusal)?,
            Value::Integer(integer) => _ = encode::write_sint(out, *integer).map_err(refusal)?,
            Value::Number(number) => encode::write_f64(out, *number).map_err(refusal)?,
            Value::String(text) => {
                let text = text.as_bytes();
                encode::write_str_len(out, text.len() as u32).map_err(refusal)?;
                out.extend_from_slice(&text);
            }
            Value::Table(table) => self.write_table(table, depth, out)?,
            _ => match self.lower.call(value).map_err(refusal)? {
                Value::Nil => return Err(format!("a {} cannot be encoded", value.type_name())),
                lowered => self.write(&lowered, depth + 1, out)?,
            },
        }
        Ok(())
    }

    fn write_table(
        &self,
        table: &Table,
        depth: usize,
        out: &mut Vec<u8>,
    ) -> std::result::Result<(), Refusal> {
        let metatable = table.metatable();
        if metatable.as_ref() == Some(&self.encoded_mt) {
            out.extend_from_slice(
                &table.raw_get::<LuaString>("bytes").map_err(refusal)?.as_bytes(),
            );
            return Ok(());
        }
        if metatable.as_ref() == Some(&self.extension_mt) {
            let data = table.raw_get::<LuaString>("data").map_err(refusal)?.as_bytes();
            let kind = table.raw_get("type").map_err(refusal)?;
            return rmpv::encode::write_value_ref(out, &ValueRef::Ext(kind, &data))
                .map_err(refusal);
        }
        let hint = metatable.and_then(|mt| mt.raw_get::<String>("__serialize").ok());
        let (mut size, mut last, mut is_list) = (0, 0, true);
        table
            .for_each(|key: Value, _: Value| {
                size += 1;
                match key {
                    Value::Integer(index) if index > 0 => last = last.max(index),
                    _ => is_list = false,
                }
                Ok(())
            })
            .map_err(refusal)?;
        // As in Tarantool, a list with a few holes is still an array.
        let is_dense = last <= 10 || last <= size * 2;
        if is_list && is_dense && !matches!(hint.as_deref(), Some("map" | "mapping")) {
            encode::write_array_len(out, last as u32).map_err(refusal)?;
            for index in 1..=last {
                self.write(&table.raw_get(index).map_err(refusal)?, depth + 1, out)?;
            }
            return Ok(());
        }
        encode::write_map_len(out, size as u32).map_err(refusal)?;
        for pair in table.pairs::<Value, Value>() {
            let (key, item) = pair.map_err(refusal)?;
            self.write(&key, depth + 1, out)?;
            self.write(&item, depth + 1, out)?;
        }
        Ok(())
    }

    fn read(&self, lua: &Lua, input: &mut &[u8]) -> Result<Value> {
        let start = *input;
        if let Ok(length) = rmp::decode::read_array_len(input) {
            let table = lua.create_table_with_capacity(length as usize, 0)?;
            for index in 1..=length {
                table.raw_set(index, self.read(lua, input)?)?;
            }
            table.set_metatable(Some(self.array_mt.clone()))?;
            return Ok(Value::Table(table));
        }
        *input = start;
        if let Ok(length) = rmp::decode::read_map_len(input) {
            let table = lua.create_table_with_capacity(0, length as usize)?;
            for _ in 0..length {
                table.raw_set(self.read(lua, input)?, self.read(lua, input)?)?;
            }
            table.set_metatable(Some(self.map_mt.clone()))?;
            return Ok(Value::Table(table));
        }
        *input = start;
        let exact =
            if cfg!(feature = "lua54") { i64::MIN..=i64::MAX } else { -(1 << 53)..=1 << 53 };
        Ok(match rmpv::decode::read_value_ref(input).map_err(mlua::Error::external)? {
            ValueRef::Boolean(flag) => Value::Boolean(flag),
            ValueRef::Integer(integer) => match integer.as_i64().filter(|n| exact.contains(n)) {
                Some(integer) => Value::Integer(integer),
                None => {
                    let encoded = lua.create_string(&start[..start.len() - input.len()])?;
                    let bits = integer.as_u64().or(integer.as_i64().map(i64::cast_unsigned));
                    let bits = lua.create_string(bits.unwrap_or_default().to_ne_bytes())?;
                    self.lift.call((encoded, bits, !integer.is_u64()))?
                }
            },
            ValueRef::F32(number) => Value::Number(number.into()),
            ValueRef::F64(number) => Value::Number(number),
            ValueRef::String(text) => Value::String(lua.create_string(text.as_bytes())?),
            ValueRef::Binary(bytes) => Value::String(lua.create_string(bytes)?),
            ValueRef::Ext(kind, data) => {
                let table = lua.create_table_from([("data", lua.create_string(data)?)])?;
                table.raw_set("type", kind)?;
                table.set_metatable(Some(self.extension_mt.clone()))?;
                Value::Table(table)
            }
            _ => Value::NULL,
        })
    }
}

impl mlua::UserData for Codec {
    fn add_methods<M: mlua::UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("encode", |lua, codec, value: Value| {
            let mut out = Vec::new();
            Ok(match codec.write(&value, 0, &mut out) {
                Ok(()) => Ok(lua.create_string(out)?),
                Err(text) => Err(text),
            })
        });
        methods.add_method("decode", |lua, codec, bytes: LuaString| {
            let bytes = bytes.as_bytes();
            let Some(mut whole) = scan::value(&mut &*bytes).filter(|v| scan::is_shallow(v)) else {
                return Ok(Err("the value is malformed or nested too deeply".to_owned()));
            };
            Ok(codec.read(lua, &mut whole).map_err(refusal))
        });
    }
}

fn encode_extension(lua: &Lua, (kind, data): (i8, LuaString)) -> Result<LuaString> {
    let mut out = Vec::new();
    rmpv::encode::write_value_ref(&mut out, &ValueRef::Ext(kind, &data.as_bytes()))
        .into_lua_err()?;
    lua.create_string(out)
}

/// An integer in its longest form, from its digits, which may end as LuaJIT's do: `-1LL`, `1ULL`.
fn encode_int64(lua: &Lua, text: String) -> Result<LuaString> {
    let (digits, mut out) = (text.trim_end_matches(['U', 'L']), Vec::new());
    match digits.parse() {
        Ok(unsigned) => encode::write_u64(&mut out, unsigned),
        Err(_) => encode::write_i64(&mut out, digits.parse().into_lua_err()?),
    }
    .into_lua_err()?;
    lua.create_string(out)
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.function("encode_extension", encode_extension)?;
    exports.function("encode_int64", encode_int64)?;
    exports.function("integer_digits", |_, bytes: LuaString| {
        let integer = rmp::decode::read_int::<i128, _>(&mut &*bytes.as_bytes());
        Ok(integer.ok().map(|integer| integer.to_string()))
    })?;
    exports.function("uuid_text", |_, bytes: LuaString| {
        Ok(uuid::Uuid::from_slice(&bytes.as_bytes()).ok().map(|uuid| uuid.to_string()))
    })?;
    exports.function("hash", |_, key: LuaString| Ok(crate::bucket::hash(&key.as_bytes())))?;
    exports.table.set("NULL", Value::NULL)?;
    exports.function("codec", |_, host: Table| {
        Ok(Codec {
            array_mt: host.get("array_mt")?,
            map_mt: host.get("map_mt")?,
            extension_mt: host.get("extension_mt")?,
            encoded_mt: host.get("encoded_mt")?,
            lift: host.get("lift")?,
            lower: host.get("lower")?,
        })
    })?;
    exports.function("from_json", |lua, text: LuaString| {
        let value = serde_json::from_slice::<serde_json::Value>(&text.as_bytes()).ok();
        super::to_lua(lua, &value)
    })?;
    exports.function("to_json", |_, value: Value| {
        let value = value.to_serializable().deny_unsupported_types(false).sort_keys(true);
        Ok(serde_json::to_string(&value).unwrap_or_else(|error| format!("unprintable: {error}")))
    })?;
    exports.function("printable", |_, text: LuaString| Ok(crate::text::printable(text.as_bytes())))
}
