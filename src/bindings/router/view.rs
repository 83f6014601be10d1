//! Scans under a view, on the requests that lua/vshard/router/scan.lua holds.

use mlua::{Function, Lua, LuaSerdeExt, LuaString, MultiValue, Table, Value};

use super::cluster::{LuaCluster, replicaset_id};
use crate::bindings::Exports;
use crate::bindings::storage::network::{LuaLink, must};
use crate::bindings::storage::tasks;
use crate::protocol::error::Result;
use crate::protocol::time::Instant;
use crate::router::map::RunError;
use crate::router::view::{Part, Reader, Scan, ScanError};
use crate::router::{Failed, Mode};

/// The router's functions, the one that sends the requests, a `vshard.Scan`, its replicasets or
/// one of them, and the deadline.
type Arguments<R> = (Table, Function, Table, R, f64);
type Started = mlua::Result<(tasks::Id, MultiValue)>;

struct LuaReader {
    cluster: LuaCluster,
    read: Function,
    scan: Table,
}

impl LuaReader {
    fn scan(&self, deadline: f64) -> Scan<'_, LuaCluster> {
        let mode: Mode = must(self.cluster.0.lua.from_value(must(self.scan.raw_get("mode"))));
        Scan::new(&self.cluster, mode, Instant::at(deadline))
    }

    fn finish(&self, outcome: std::result::Result<(), ScanError<LuaLink>>) -> Result {
        match outcome {
            Ok(()) => Ok(()),
            Err(ScanError::Unsupported(link)) => {
                must(self.scan.raw_set("unsupported", link.table()));
                Ok(())
            }
            Err(ScanError::Failed { error, replicaset }) => {
                must(self.scan.raw_set("failed_at", replicaset.as_ref().map(|id| id.as_str())));
                Err(error)
            }
        }
    }

    fn write_view(&self, view: &[Part<LuaLink>]) -> mlua::Result<Table> {
        let functions = &self.cluster.0;
        let parts = functions.lua.create_table()?;
        for Part { peer, buckets, .. } in view {
            let part = functions.lua.create_table()?;
            part.raw_set("link", peer.link.table())?;
            part.raw_set("name", buckets.name())?;
            part.raw_set("buckets", functions.value(buckets))?;
            parts.raw_push(part)?;
        }
        Ok(parts)
    }
}

impl Reader<LuaLink> for LuaReader {
    type Results = ();

    async fn begin(&self, view: &[Part<LuaLink>]) -> std::result::Result<(), RunError> {
        self.cluster.run_requests(&self.read, [Value::Table(must(self.write_view(view)))]).await
    }

    async fn resume(&self, link: &LuaLink) -> std::result::Result<(), Failed> {
        let link = Value::Table(link.table().clone());
        self.cluster.run_requests(&self.read, [link]).await.map_err(|error| error.cause)
    }
}

fn begin(lua: &Lua, (functions, read, scan, ids, deadline): Arguments<Vec<LuaString>>) -> Started {
    let (cluster, ids) =
        (LuaCluster::new(lua, functions), Vec::from_iter(ids.iter().map(replicaset_id)));
    let reader = LuaReader { cluster: cluster.clone(), read, scan };
    cluster.0.start(async move { reader.finish(reader.scan(deadline).begin(&ids, &reader).await) })
}

fn resume(lua: &Lua, (functions, read, scan, id, deadline): Arguments<LuaString>) -> Started {
    let (cluster, id) = (LuaCluster::new(lua, functions), replicaset_id(&id));
    let reader = LuaReader { cluster: cluster.clone(), read, scan };
    cluster.0.start(async move { reader.finish(reader.scan(deadline).resume(&id, &reader).await) })
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    exports.function("begin_scan", begin)?;
    exports.function("resume_scan", resume)
}
