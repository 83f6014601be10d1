//! [`Cluster`] on the functions of lua/vshard/router/cluster.lua.

use std::collections::BTreeMap;

use mlua::{Function, IntoLuaMulti, Lua, LuaSerdeExt, LuaString, Table, Value};

use crate::bindings::storage::network::{Functions, LuaLink, must};
use crate::bindings::storage::tasks;
use crate::bucket::BucketId;
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Error, Origin, Result};
use crate::protocol::network::Task;
use crate::protocol::time::Instant;
use crate::protocol::wait::Finally;
use crate::router::map::RunError;
use crate::router::{Cluster, Failed, Mode, Peer};
use crate::routing::retry::Failure;

#[derive(Clone)]
pub struct LuaCluster(pub Functions);

pub fn replicaset_id(text: &LuaString) -> ReplicasetId {
    text.to_string_lossy().as_str().into()
}

impl LuaCluster {
    pub fn new(lua: &Lua, functions: Table) -> Self {
        Self(Functions::new(lua, functions))
    }

    /// Runs a function that may yield in a fiber of its own, so that the task's other branches
    /// go on. Dropping the future cancels the fiber.
    pub async fn in_fiber(&self, job: Function, arguments: impl IntoLuaMulti) -> Result<Value> {
        let (ticket, reply) = tasks::ticket();
        let fiber: Value = self.0.call("in_fiber", (ticket, job, arguments));
        let cancel = self.0.get("cancel");
        let _cancel = Finally(|| _ = cancel.call::<()>(&fiber));
        self.0.result(reply.await)
    }

    /// Has the caller's fiber run a function that sends requests, and that returns nothing or a
    /// `vshard.MapFailure`.
    pub async fn run_requests(
        &self,
        job: &Function,
        arguments: impl IntoIterator<Item = Value>,
    ) -> std::result::Result<(), RunError> {
        let call = [Value::Function(job.clone())].into_iter().chain(arguments).collect();
        match self.0.result(tasks::effect(call).await) {
            Ok(Value::Table(failure)) => {
                let field = |name| must(failure.raw_get(name));
                let target = must(failure.raw_get::<usize>("target")) - 1;
                Err(RunError {
                    target: Some(target),
                    cause: self.failed(field("err"), field("kind")),
                })
            }
            Ok(_) => Ok(()),
            Err(error) => {
                Err(RunError { target: None, cause: Failed { failure: Failure::Other, error } })
            }
        }
    }

    /// From a `vshard.Peer`.
    pub fn peer(&self, peer: &Table) -> Peer<LuaLink> {
        let flag = |name| must(peer.raw_get(name));
        Peer {
            link: LuaLink::new(self.0.clone(), must(peer.raw_get("link"))),
            is_replica: flag("is_replica"),
            is_auto: flag("is_auto"),
            is_ours: flag("is_ours"),
        }
    }

    /// From an error, and the name of its kind of failure.
    pub fn failed(&self, error: Value, failure: Value) -> Failed {
        let failure = self.0.lua.from_value(failure).unwrap_or(Failure::Other);
        Failed { failure, error: self.0.error(error) }
    }
}

impl Cluster for LuaCluster {
    type Network = Functions;

    fn network(&self) -> &Functions {
        &self.0
    }

    fn spawn(&self, name: &'static str, task: Task) {
        let task = async move {
            task.await;
            (Value::Nil, Value::Nil)
        };
        self.0.call("spawn", (name, tasks::add(self.0.get("wake"), Box::pin(task))))
    }

    fn bucket_count(&self) -> u32 {
        self.0.call("bucket_count", ())
    }

    fn replicasets(&self) -> Result<Vec<ReplicasetId>> {
        let (ids, error): (Option<Vec<LuaString>>, Value) = self.0.call("replicasets", ());
        Ok(ids.ok_or_else(|| self.0.error(error))?.iter().map(replicaset_id).collect())
    }

    async fn link(
        &self,
        replicaset: &ReplicasetId,
        mode: Mode,
        tried: &mut Vec<InstanceId>,
        deadline: Instant,
    ) -> Result<Peer<LuaLink>> {
        let is_usual = mode.is_write
            || tried.is_empty()
                && !(mode.prefers_master || mode.prefers_replica || mode.is_balanced);
        if is_usual
            && let Some(peer) = self.0.call("usual_peer", (replicaset.as_str(), mode.is_write))
        {
            return Ok(self.peer(&peer));
        }
        let arguments = (replicaset.as_str(), self.0.value(&mode), self.0.value(tried), deadline);
        let peer: Table =
            must(self.0.lua.unpack(self.in_fiber(self.0.get("peer"), arguments).await?));
        let ids: Vec<LuaString> = must(peer.raw_get("tried"));
        *tried = ids.iter().map(|id| id.to_string_lossy().as_str().into()).collect();
        Ok(self.peer(&peer))
    }

    async fn await_news(&self, replicaset: &ReplicasetId, until: Instant) {
        _ = self.in_fiber(self.0.get("await_news"), (replicaset.as_str(), until)).await;
    }

    fn note_timeout(&self, link: &LuaLink) {
        self.0.call("note_timeout", link.table())
    }

    async fn locate(
        &self,
        buckets: &[BucketId],
        is_write: bool,
        deadline: Instant,
    ) -> Result<BTreeMap<ReplicasetId, Vec<BucketId>>> {
        let groups = self.0.effect("locate", (buckets, is_write, deadline)).await?;
        let groups: Table = must(self.0.lua.unpack(groups));
        Ok(groups.pairs().map(must).map(|(id, buckets)| (replicaset_id(&id), buckets)).collect())
    }

    fn set_routes(&self, routes: &[(BucketId, Option<ReplicasetId>)]) {
        self.0.call("set_routes", self.0.value(&routes))
    }

    fn failure_of(&self, error: &Error) -> Failure {
        match error.origin() {
            Origin::Here if matches!(error, Error::Host { .. }) => Failure::Lost,
            // The answer made no sense.
            Origin::Here => Failure::Other,
            origin => {
                let arguments = (self.0.error_value(error), origin == Origin::Raised);
                must(self.0.lua.from_value(self.0.call("failure_of", arguments)))
            }
        }
    }

    fn reply_timeout(&self) -> Error {
        self.0.error(self.0.call("reply_timeout", ()))
    }
}
