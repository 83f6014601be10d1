//! The pure decisions about buckets and calls, for the Lua that carries them out.

use mlua::{Lua, LuaSerdeExt, LuaString, Result, Table, UserData, UserDataMethods, Value};

use super::{Exports, to_lua};
use crate::bucket::receipt::{Receipt, Tally};
use crate::bucket::state::{self, Record, References, Status};
use crate::bucket::transfer::Transfer;
use crate::bucket::{self, recovery};
use crate::config::ReplicasetId;
use crate::routing::ownership::{self, Census, Sighting};
use crate::routing::retry::{self, Attempt};

fn checked<E: ToString>(
    result: std::result::Result<(), E>,
) -> Result<std::result::Result<bool, String>> {
    Ok(result.map(|()| true).map_err(|error| error.to_string()))
}

struct LuaTransfer(Transfer);

impl UserData for LuaTransfer {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("step", |lua, this, ()| to_lua(lua, &this.0.step()));
        methods.add_method("failed_at", |lua, this, ()| to_lua(lua, &this.0.failed_at()));
        methods.add_method_mut("advance", |lua, this, outcome: Value| {
            this.0.advance(lua.from_value(outcome)?);
            Ok(())
        });
    }
}

struct LuaReceipt(Receipt);

impl UserData for LuaReceipt {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method_mut("open", |_, this, ()| checked(this.0.open()));
        methods.add_method_mut("accept", |_, this, ()| checked(this.0.accept()));
        methods.add_method_mut("stored", |_, this, (rows, bytes): (u32, LuaString)| {
            this.0.stored(Tally::of_chunk(rows, &bytes.as_bytes()));
            Ok(())
        });
        methods.add_method_mut("seal", |_, this, (rows, checksum)| {
            checked(this.0.seal(Tally { rows, checksum }))
        });
        methods.add_method_mut("activate", |_, this, ()| checked(this.0.activate()));
        methods.add_method_mut("close", |lua, this, ()| to_lua(lua, &this.0.close()));
    }
}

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

fn check_change(
    lua: &Lua,
    (old, new, reads, writes): (Value, Value, u32, u32),
) -> Result<std::result::Result<bool, String>> {
    match (lua.from_value::<Option<Record>>(old), lua.from_value::<Option<Record>>(new)) {
        (Ok(old), Ok(new)) => {
            checked(state::check_change(old.as_ref(), new.as_ref(), References { reads, writes }))
        }
        _ => checked(Err("its status or generation is not one that a bucket can have")),
    }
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
    exports.function("check_change", check_change)?;
    exports.function("path_to", |lua, (record, goal, peer): (Value, Value, Value)| {
        let peer: Option<ReplicasetId> = lua.from_value(peer)?;
        let path = lua.from_value::<Record>(record)?.path_to(lua.from_value(goal)?, peer.as_ref());
        to_lua(lua, &path)
    })?;
    exports.function("transfer", |_, (source, destination): (String, String)| {
        Ok(LuaTransfer(Transfer::new(&source.as_str().into(), &destination.as_str().into())))
    })?;
    exports.function("receipt", |_, ()| Ok(LuaReceipt(Receipt::default())))?;
    exports.function(
        "judge",
        |lua, (own, record, peer, surveys): (String, Value, Value, Vec<Vec<Value>>)| {
            let surveys =
                surveys.into_iter().map(|survey| list(lua, survey)).collect::<Result<_>>()?;
            let evidence = recovery::Evidence { peer: lua.from_value(peer)?, surveys };
            to_lua(lua, &recovery::judge(&own.as_str().into(), &lua.from_value(record)?, &evidence))
        },
    )?;
    exports.function(
        "retry",
        |lua, (failure, is_write, is_auto, number): (Value, bool, bool, u32)| {
            let decision = retry::decide(Attempt {
                is_write,
                is_auto,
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
        |lua, (ours, reported, highest): (u32, Vec<u32>, u32)| {
            to_lua(lua, &ownership::check_count(ours, &reported, highest))
        },
    )
}
