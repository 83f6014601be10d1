//! The private Lua module `vshard.native`: the only user of mlua, and the only unsafe code.
//!
//! Bad input comes back as `nil, message`. An mlua error would arrive as userdata, and callers
//! expect strings and vshard errors.

mod cluster;
mod config;
mod link;
mod reads;
mod router;
mod rules;
mod status;
mod storage;
mod time;
mod value;

#[cfg(feature = "luajit")]
#[allow(unsafe_code)]
mod fast_link;
#[cfg(feature = "luajit")]
#[allow(unsafe_code)]
mod plain_values;
#[cfg(feature = "luajit")]
#[allow(unsafe_code)]
mod rows;
#[cfg(feature = "luajit")]
#[allow(unsafe_code)]
mod tuple_search;

use mlua::serde::SerializeOptions;
use mlua::{FromLuaMulti, IntoLuaMulti, Lua, LuaSerdeExt, Result, Table, Value};
use serde::Serialize;

/// A Rust value as plain Lua tables, with nil for what is absent.
fn to_lua(lua: &Lua, value: &impl Serialize) -> Result<Value> {
    let options = SerializeOptions::new()
        .set_array_metatable(false)
        .serialize_none_to_null(false)
        .serialize_unit_to_null(false);
    lua.to_value_with(value, options)
}

/// The table that `require('vshard.native')` returns.
struct Exports<'a> {
    lua: &'a Lua,
    table: Table,
}

impl Exports<'_> {
    fn function<A, R>(
        &self,
        name: &str,
        body: impl Fn(&Lua, A) -> Result<R> + 'static,
    ) -> Result<()>
    where
        A: FromLuaMulti,
        R: IntoLuaMulti,
    {
        self.table.set(name, self.lua.create_function(body)?)
    }
}

#[mlua::lua_module(skip_memory_check)]
fn vshard_native(lua: &Lua) -> Result<Table> {
    let exports = Exports { lua, table: lua.create_table()? };
    exports.table.set("VERSION", env!("CARGO_PKG_VERSION"))?;
    cluster::export(&exports)?;
    config::export(&exports)?;
    link::export(&exports)?;
    reads::export(&exports)?;
    router::export(&exports)?;
    rules::export(&exports)?;
    status::export(&exports)?;
    storage::export(&exports)?;
    value::export(&exports)?;
    #[cfg(feature = "luajit")]
    {
        fast_link::export(&exports)?;
        plain_values::export(&exports)?;
        rows::export(&exports)?;
        tuple_search::export(&exports)?;
    }
    Ok(exports.table)
}
