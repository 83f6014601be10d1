//! What an instance tells about itself. Our storages fill a report in
//! lua/vshard/storage/status/report.lua; for upstream's the survey fills what it can.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::audit::Audit;
use super::outline::Outline;
use super::routers::SeenRouter;
use crate::bucket::state::Status;
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::vclock::Vclock;
use crate::rebalancer::balance::Load;
use crate::rebalancer::by_hand::ByHand;
use crate::rebalancer::size::{Memory, SizeReport};
use crate::routing::view::Trouble;
use crate::schema::Schema;
use crate::storage::ownership::Findings;
use crate::storage::take_over::missing::Succession;
use crate::storage::transfer::outgoing::LargeTransfer;

/// One look at every instance of a config.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub answers: BTreeMap<InstanceId, Result<Report, Trouble>>,
    /// The configs that instances and routers hold, by the digest in the reports.
    pub outlines: BTreeMap<String, Outline>,
    /// The same for the masters' schemas.
    pub schemas: BTreeMap<String, Schema>,
    /// How long it took. Two answers may be this far apart.
    pub seconds: f64,
    /// The doubled and lost buckets, if the masters' digests gave cause to look for them.
    pub misplaced: Audit,
    /// The digests show that there are some, and the time was too short to list them.
    pub has_unlisted_faults: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Report {
    pub is_master: bool,
    /// The election term, or 0 where there is none.
    pub term: u64,
    /// Seconds behind its master; infinite if it follows none.
    pub lag: Option<f64>,
    pub buckets: Option<Buckets>,
    /// Only our storages give this and what follows.
    pub version: Option<String>,
    pub is_read_only: Option<bool>,
    pub config_digest: Option<String>,
    /// From a master, like the next.
    pub schema_digest: Option<String>,
    pub routers: Vec<SeenRouter>,
    /// From a master: the configured replicas that do not receive its changes.
    pub stalled_replicas: Vec<InstanceId>,
    /// From a new master that moves no bucket until it has this instance's changes.
    pub waits_for: Option<InstanceId>,
    pub succession: Succession,
    pub ownership: Findings,
    /// The instances whose changes Tarantool has refused here, each with its message.
    pub conflicts: Vec<(InstanceId, String)>,
    pub position: Option<Position>,
    /// Present where the rebalancer runs.
    pub rebalancer: Option<Rebalancer>,
    pub sender: Option<Sender>,
    pub sent_by_hand: ByHand,
    /// Of its sharded spaces, as Tarantool counts them.
    pub bytes: Option<u64>,
    pub memory: Option<Memory>,
    /// From a master, if the survey asked. The error completes "it ...".
    #[serde(skip)]
    pub sizes: Option<Result<SizeReport, String>>,
    /// From a master: what in its spaces keeps every bucket from coming or going.
    pub schema_obstacle: Option<String>,
    /// From a master: why it has long been unable to delete a bucket that has left.
    pub collector_problem: Option<String>,
    /// From a master: a bucket that has taken no writes for long, and why.
    pub locked_bucket: Option<String>,
    /// An unused map-reduce reference that a transfer or a switchover has waited for.
    pub idle_reference: Option<String>,
    pub large_transfers: Vec<LargeTransfer>,
    pub late_writes: Option<LateWrites>,
}

/// Rows that were written to buckets after they had left, and the file that has them.
#[derive(Clone, Debug, Deserialize)]
pub struct LateWrites {
    pub saved: u64,
    /// Those for which the file had no room.
    pub unsaved: u64,
    pub path: String,
}

/// An instance's place in replication, and whether it took writes at that moment.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Position {
    /// Its own component of a vclock.
    pub number: Option<u32>,
    pub vclock: Vclock,
    pub serves: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Buckets {
    pub counts: BTreeMap<Status, u32>,
    /// The first few pinned buckets.
    pub pinned: Vec<u32>,
    /// The other sides of the transfers that `_bucket` still records.
    pub peers: Vec<ReplicasetId>,
    /// From our masters: that of `crate::bucket`, over the buckets that they serve.
    #[serde(default)]
    pub digest: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rebalancer {
    pub is_paused: bool,
    pub blocker: Option<String>,
}

/// A source's latest run: its work since routes last found it idle.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sender {
    /// Buckets that its routes still ask for.
    pub left: u32,
    #[serde(flatten)]
    pub moved: Volume,
    /// Seconds since the run began, and since its last bucket left.
    pub age: f64,
    pub idle: f64,
    pub blocker: Option<String>,
    /// The blocker is that this destination has no room.
    pub full: Option<ReplicasetId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Volume<T = u64> {
    pub buckets: T,
    pub rows: T,
    pub bytes: T,
}

impl Report {
    pub fn is_ours(&self) -> bool {
        self.version.is_some()
    }
}

impl Buckets {
    pub fn count(&self, is_wanted: impl Fn(Status) -> bool) -> u32 {
        let wanted = self.counts.iter().filter(|(status, _)| is_wanted(**status));
        wanted.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// A bucket on its way belongs to its source for as long as the source serves it.
    pub fn load(&self) -> Load {
        Load {
            buckets: self.count(Status::is_readable),
            pinned: self.count(|status| status == Status::Pinned),
        }
    }

    /// Records that a transfer or the collector has yet to deal with.
    pub fn unsettled(&self) -> u32 {
        self.count(|status| !status.is_writable())
    }
}
