//! What a router's protocols need beyond the network: its routes, and its choice of instances.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Network, Task};
use crate::protocol::time::Instant;
use crate::routing::retry::Failure;

pub type LinkOf<C> = <<C as Cluster>::Network as Network>::Link;

/// Which instance of a replicaset a request goes to. A write goes to the master.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mode {
    pub is_write: bool,
    /// It comes before `prefers_replica`.
    pub prefers_master: bool,
    pub prefers_replica: bool,
    pub is_balanced: bool,
    /// No replica will do but one whose [`Peer::is_ours`] is set.
    pub needs_reads: bool,
    /// Each write commits together with a receipt, so it may be sent again.
    pub has_receipts: bool,
}

/// An open link, with what the router believed of its instance when it was chosen.
#[derive(Clone)]
pub struct Peer<L> {
    pub link: L,
    /// It was not chosen as its replicaset's master. The router may be late with that news.
    pub is_replica: bool,
    /// Its replicaset has `master = 'auto'`.
    pub is_auto: bool,
    /// It takes batches and options, and gives references for reads. Upstream's does not.
    pub is_ours: bool,
}

/// A request that has failed: what that means for the next attempt, and the caller's error.
#[derive(Clone, Debug)]
pub struct Failed {
    pub failure: Failure,
    pub error: Error,
}

/// The cluster as one router sees it. A plain method never yields.
#[allow(async_fn_in_trait)]
pub trait Cluster: Clone + 'static {
    type Network: Network;

    fn network(&self) -> &Self::Network;
    /// Runs a task in a fiber of its own, from the next yield on.
    fn spawn(&self, name: &'static str, task: Task);
    fn bucket_count(&self) -> u32;
    /// Those in the config now. It fails once the router has been stopped.
    fn replicasets(&self) -> Result<Vec<ReplicasetId>>;

    /// Chooses an instance and waits for a link to it, until the deadline or until waiting can
    /// bring none. A read takes an instance in `tried` last. That list gains the instances that
    /// are slow to connect, and is emptied once it has them all.
    async fn link(
        &self,
        replicaset: &ReplicasetId,
        mode: Mode,
        tried: &mut Vec<InstanceId>,
        deadline: Instant,
    ) -> Result<Peer<LinkOf<Self>>>;
    /// Yields until that time, or until there is news of the replicaset's instances.
    async fn await_news(&self, replicaset: &ReplicasetId, until: Instant);
    /// Has later reads prefer other instances to this one, which has not answered in time.
    fn note_timeout(&self, link: &LinkOf<Self>);

    /// Groups buckets by replicaset, and searches until the deadline for those with no route.
    async fn locate(
        &self,
        buckets: &[BucketId],
        is_write: bool,
        deadline: Instant,
    ) -> Result<BTreeMap<ReplicasetId, Vec<BucketId>>>;
    /// Records where buckets have gone. A replicaset that the config lacks counts as unknown.
    fn set_routes(&self, routes: &[(BucketId, Option<ReplicasetId>)]);

    /// What an error from `Link::ask` means for the next attempt.
    fn failure_of(&self, error: &Error) -> Failure;
    /// The error for a reply that has not come in time.
    fn reply_timeout(&self) -> Error;
}
