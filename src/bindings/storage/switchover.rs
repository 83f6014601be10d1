//! `crate::router::switchover`, for lua/vshard/router/switchover.lua and
//! lua/vshard/cluster/lease.lua.

use mlua::{Lua, LuaString, ObjectLike, Result, Table, UserDataRef, Value};

use super::Started;
use super::network::{Functions, LuaLink, must};
use crate::bindings::Exports;
use crate::bindings::config::Config;
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::Error;
use crate::protocol::time::{Instant, Seconds};
use crate::router::switchover::{self, Lease, Masters, Writes};

fn instance_id(id: Value) -> Option<InstanceId> {
    id.as_string().map(|id| id.to_string_lossy().as_str().into())
}

impl Masters for Functions {
    fn known_master(&self, replicaset: &ReplicasetId) -> Option<InstanceId> {
        instance_id(self.call("known_master", replicaset.as_str()))
    }

    fn is_switching(&self, replicaset: &ReplicasetId) -> bool {
        self.call("is_switching", replicaset.as_str())
    }

    fn master_named_in(&self, error: &Error) -> Option<InstanceId> {
        instance_id(self.error_value(error).as_table()?.get("master").ok()?)
    }
}

/// A `vshard.Lease`.
struct LuaLease(Table);

impl Lease for LuaLease {
    fn is_revoked(&self) -> bool {
        must(self.0.get("is_revoked"))
    }

    fn used_at(&self) -> Instant {
        must(self.0.get("used_at"))
    }

    fn extend(&self, until: Instant) {
        must(self.0.call_method("extend", until))
    }

    fn revoke(&self) {
        must(self.0.call_method("revoke", ()))
    }
}

/// A `vshard.Link`.
struct LuaWrites(Table);

impl Writes for LuaWrites {
    fn heard_of(&self) -> u64 {
        must(self.0.get("switchover"))
    }

    fn mark(&self, number: u64) {
        must(self.0.call_method("mark_direct_writes", number))
    }

    fn has_marked(&self) -> bool {
        must(self.0.call_method("has_marked_writes", ()))
    }
}

type Order = (Table, UserDataRef<Config>, String, Option<LuaString>, Seconds);

fn switch_over(lua: &Lua, (table, config, replicaset, to, timeout): Order) -> Started {
    let (functions, config) = (Functions::new(lua, table), config.config.clone());
    let (router, to) = (functions.clone(), to.map(Value::String).and_then(instance_id));
    functions.start(async move {
        switchover::switch_over(&router, &config, &replicaset.as_str().into(), to, timeout.0).await
    })
}

fn keep_lease(lua: &Lua, (table, link, lease): (Table, Table, Table)) -> Started {
    let functions = Functions::new(lua, table);
    let (network, writes) = (functions.clone(), LuaWrites(link.clone()));
    functions.start(async move {
        let link = LuaLink::new(network.clone(), link);
        switchover::keep_lease(&network, &link, &LuaLease(lease), &writes).await;
        Ok(())
    })
}

fn report_writes(lua: &Lua, (table, link, number): (Table, Table, u64)) -> Started {
    let functions = Functions::new(lua, table);
    let (network, writes) = (functions.clone(), LuaWrites(link.clone()));
    functions.start(async move {
        switchover::report(&network, &LuaLink::new(network.clone(), link), &writes, number).await;
        Ok(())
    })
}

pub fn export(exports: &Exports) -> Result<()> {
    exports
        .table
        .set("SWITCHOVER_TIMEOUT", Seconds(crate::protocol::switchover::DEFAULT_TIMEOUT))?;
    exports.function("switch_over", switch_over)?;
    exports.function("keep_lease", keep_lease)?;
    exports.function("report_writes", report_writes)
}
