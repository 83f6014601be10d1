//! Map-reduce calls, on the user's function as lua/vshard/router/map.lua holds it.

use std::cell::Cell;
use std::rc::Rc;

use mlua::{Lua, MultiValue, Table, UserData, UserDataMethods, Value};

use super::cluster::{LuaCluster, replicaset_id};
use crate::bindings::Exports;
use crate::bindings::storage::network::{LuaLink, must};
use crate::bindings::storage::tasks;
use crate::router::Mode;
use crate::router::map::{
    Function, References, Request, RunError, Sharing, Start, Target, map_reduce,
};

struct LuaSharing(Rc<Sharing<LuaLink>>);

struct LuaFunction {
    cluster: LuaCluster,
    run: mlua::Function,
    /// A `vshard.MapCall`. It also takes the results.
    call: Table,
}

/// As a `vshard.References`.
fn write_references(lua: &Lua, references: &References<LuaLink>) -> mlua::Result<Table> {
    let table = lua.create_table_with_capacity(references.targets.len(), 3)?;
    table.raw_set("id", references.id)?;
    table.raw_set("is_shared", references.is_shared.get())?;
    for Target { replicaset, peer, buckets, .. } in &references.targets {
        let target = lua.create_table_with_capacity(0, 5)?;
        target.raw_set("replicaset_id", replicaset.as_str())?;
        target.raw_set("link", peer.link.table())?;
        target.raw_set("is_replica", peer.is_replica)?;
        target.raw_set("is_auto", peer.is_auto)?;
        target.raw_set("buckets", buckets.as_deref())?;
        table.raw_push(target)?;
    }
    Ok(table)
}

/// The shared references that a call has joined. By now their owner may have dropped them.
fn read_references(cluster: &LuaCluster, table: &Table) -> mlua::Result<References<LuaLink>> {
    let target = |target: mlua::Result<Table>| {
        let target = target?;
        let replicaset = replicaset_id(&target.raw_get("replicaset_id")?);
        Ok(Target::new(replicaset, cluster.peer(&target), None))
    };
    let targets = table.sequence_values().map(target).collect::<mlua::Result<_>>()?;
    Ok(References { id: table.raw_get("id")?, targets, is_shared: Cell::new(true) })
}

impl Function<LuaLink> for LuaFunction {
    type Results = ();

    async fn run(&self, references: &References<LuaLink>) -> Result<(), RunError> {
        let references = must(write_references(&self.cluster.0.lua, references));
        self.cluster
            .run_requests(&self.run, [self.call.clone(), references].map(Value::Table))
            .await
    }
}

fn mode(is_write: bool, prefers_replica: bool) -> Mode {
    Mode { is_write, prefers_replica, ..Mode::default() }
}

/// `start` is the references that the call has joined, or whether it should offer its own.
fn start_call(
    lua: &Lua,
    sharing: &LuaSharing,
    (functions, run, call, start): (Table, mlua::Function, Table, Value),
) -> mlua::Result<(tasks::Id, MultiValue)> {
    let (cluster, sharing) = (LuaCluster::new(lua, functions), sharing.0.clone());
    let request = Request {
        mode: mode(call.raw_get("is_write")?, call.raw_get("prefers_replica")?),
        buckets: call.raw_get("buckets")?,
        deadline: call.raw_get("deadline")?,
    };
    let start = match start {
        Value::Table(joined) => Start::Join(Rc::new(read_references(&cluster, &joined)?)),
        Value::Boolean(true) => Start::Offer,
        _ => Start::Alone,
    };
    let function = LuaFunction { cluster: cluster.clone(), run, call };
    cluster.0.start(async move {
        let outcome = map_reduce(&function.cluster, &sharing, &request, &function, start).await;
        outcome.map_err(|failure| {
            let replicaset = failure.replicaset.as_ref().map(|id| id.as_str());
            must(function.call.raw_set("failed_at", replicaset));
            failure.error
        })
    })
}

impl UserData for LuaSharing {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        // The id of the references to join, or whether the call should offer its own.
        methods.add_method("start", |_, this, (is_write, prefers_replica, now, deadline)| {
            Ok(match this.0.start(mode(is_write, prefers_replica), now, deadline) {
                Start::Join(references) => Value::Number(references.id as f64),
                start => Value::Boolean(matches!(start, Start::Offer)),
            })
        });
        methods.add_method("map_reduce", start_call);
    }
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    exports.function("map_sharing", |_, ()| Ok(LuaSharing(Rc::default())))
}
