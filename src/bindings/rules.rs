//! The pure decisions about buckets and calls, for the Lua that carries them out.

use mlua::{Lua, LuaSerdeExt, LuaString, Result, Table, UserData, UserDataMethods, Value};

use super::{Exports, to_lua};
use crate::bucket;
use crate::bucket::state::Status;
use crate::routing::ownership::{self, Census, Sighting};
use crate::routing::retry::{self, Attempt};

struct LuaCensus(Census);

impl UserData for LuaCensus {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method_mut("add", |_, this, buckets: Vec<f64>| {
            buckets.into_iter().for_each(|bucket| this.0.add(bucket as u32));
            Ok(())
        });
        methods.add_method("suspects", |lua, this, most| to_lua(lua, &this.0.suspects(most)));
    }
}

fn statuses(lua: &Lua) -> Result<Table> {
    let table = lua.create_table()?;
    for status in Status::ALL {
        let traits = [
            ("is_readable", status.is_readable()),
            ("is_writable", status.is_writable()),
            ("is_moving", status.is_moving()),
        ];
        table.set(status.to_string(), lua.create_table_from(traits)?)?;
    }
    Ok(table)
}

/// A list in which an empty Lua table, which could as well be a map, is an empty list.
fn list<T: serde::de::DeserializeOwned>(lua: &Lua, items: Vec<Value>) -> Result<Vec<T>> {
    items.into_iter().map(|item| lua.from_value(item)).collect()
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.table.set("statuses", statuses(exports.lua)?)?;
    exports.function("bucket_id", |_, (key, count): (LuaString, u32)| {
        Ok(bucket::id_of(&key.as_bytes(), count))
    })?;
    exports.function(
        "retry",
        |lua, (failure, is_write, is_auto, number, has_receipt): (Value, bool, bool, u32, bool)| {
            let decision = retry::decide(Attempt {
                is_write,
                is_auto,
                has_receipt,
                failure: lua.from_value(failure)?,
                number,
            });
            Ok((to_lua(lua, &decision.next)?, decision.pause.as_secs_f64(), decision.recheck))
        },
    )?;
    exports.function("census", |_, count| Ok(LuaCensus(Census::new(count))))?;
    exports.function("confirm_suspect", |lua, (first, second): (Vec<Value>, Vec<Value>)| {
        let (first, second): (Vec<Sighting>, _) = (list(lua, first)?, list(lua, second)?);
        to_lua(lua, &ownership::confirm(&first, &second))
    })?;
    exports.function(
        "check_bucket_count",
        |lua, (ours, reported, highest): (u32, Vec<u32>, Option<u32>)| {
            to_lua(lua, &ownership::check_count(ours, &reported, highest))
        },
    )
}
