//! [`Batch`] on the methods of a `vshard.Batch`, from lua/vshard/router/many.lua. Some calls of
//! a batch are a Lua array of their positions, which Rust does not read.

use std::time::Duration;

use mlua::{FromLuaMulti, IntoLuaMulti, LuaSerdeExt, MultiValue, ObjectLike, Table, Value};

use super::cluster::{LuaCluster, replicaset_id};
use crate::bindings::Exports;
use crate::bindings::storage::network::{LuaLink, must};
use crate::bindings::storage::tasks;
use crate::config::ReplicasetId;
use crate::limits;
use crate::protocol::error::Error;
use crate::protocol::time::Seconds;
use crate::protocol::wait::Finally;
use crate::router::batch::{Answer, Batch, Counts, Position, Routed, call_many};
use crate::router::{Failed, Mode, Peer};

struct LuaBatch {
    cluster: LuaCluster,
    batch: Table,
}

impl LuaBatch {
    fn call<R: FromLuaMulti>(&self, name: &str, arguments: impl IntoLuaMulti) -> R {
        must(self.batch.call_method(name, arguments))
    }
}

impl Batch<LuaLink> for LuaBatch {
    type Calls = Table;

    fn calls_at(&self, positions: &[Position]) -> Table {
        must(self.cluster.0.lua.create_sequence_from(positions.iter().copied()))
    }

    fn count(&self, calls: &Table) -> usize {
        calls.raw_len()
    }

    fn route(&self, calls: &Table) -> Result<Routed<Table>, Error> {
        let (groups, unrouted): (Option<Table>, Value) = self.call("route", calls);
        let Some(groups) = groups else { return Err(self.cluster.0.error(unrouted)) };
        let groups = groups.pairs().map(must).map(|(id, calls)| (replicaset_id(&id), calls));
        Ok(Routed { groups: groups.collect(), unrouted: unrouted.as_table().cloned() })
    }

    fn follow(&self, refused: &[Position], attempts: u32) {
        self.call("follow", (refused, attempts))
    }

    fn search(&self, calls: &Table, first: usize, count: usize) {
        self.call("search", (calls, first, count))
    }

    fn discover(&self) {
        self.call("discover", ())
    }

    fn is_taken_by(&self, peer: &Peer<LuaLink>) -> bool {
        self.call("is_taken_by", peer.link.table())
    }

    async fn send(
        &self,
        link: &LuaLink,
        calls: &mut Table,
        timeout: Duration,
    ) -> Result<Answer, Failed> {
        let (ticket, reply) = tasks::ticket();
        let Some(relay) =
            self.call::<Option<Table>>("send", (link.table(), &*calls, Seconds(timeout), ticket))
        else {
            return Ok(Answer::default());
        };
        let withdraw = self.cluster.0.get("withdraw");
        let _withdrawal = Finally(|| _ = withdraw.call::<()>(&relay));
        reply.await;
        match self.call("take_answer", (&*calls, &relay)) {
            (Some(failed), Value::Nil, _) => Ok(Answer { failed, refused: Vec::new() }),
            (Some(failed), refused, _) => {
                Ok(Answer { failed, refused: must(self.cluster.0.lua.from_value(refused)) })
            }
            (None, error, failure) => Err(self.cluster.failed(error, failure)),
        }
    }

    async fn send_singly(&self, calls: Table) {
        let job = must(self.batch.get("send_singly"));
        if let Err(error) = self.cluster.in_fiber(job, (&self.batch, &calls)).await {
            self.fail(&calls, &error);
        }
    }

    fn fail(&self, calls: &Table, error: &Error) {
        self.call("fail", (calls, self.cluster.0.error_value(error)))
    }

    fn fail_unrouted(&self, calls: &Table) {
        self.call("fail_unrouted", calls)
    }

    fn backoff_error(&self, replicaset: &ReplicasetId, cause: &Error) -> Error {
        let functions = &self.cluster.0;
        let arguments = (replicaset.as_str(), functions.error_value(cause));
        functions.error(functions.call("backoff_error", arguments))
    }

    fn record(&self, replicaset: &ReplicasetId, Counts { ended, failed, retried }: Counts) {
        self.call("record", (replicaset.as_str(), ended, failed, retried))
    }
}

fn start_batch(
    lua: &mlua::Lua,
    (functions, batch, calls): (Table, Table, Table),
) -> mlua::Result<(tasks::Id, MultiValue)> {
    let cluster = LuaCluster::new(lua, functions);
    let (mode, deadline): (Mode, _) =
        (lua.from_value(batch.raw_get("mode")?)?, batch.raw_get("deadline")?);
    let batch = LuaBatch { cluster: cluster.clone(), batch };
    cluster.0.start(async move {
        call_many(&batch.cluster, &batch, calls, mode, deadline).await;
        Ok(())
    })
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    exports.table.set("CALLS_IN_BATCH", limits::CALLS_IN_BATCH)?;
    exports.function("call_many", start_batch)
}
