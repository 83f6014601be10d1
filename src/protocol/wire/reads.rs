//! What the messages of map-reduce carry.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;

/// Whoever needs turns in several replicasets takes them in this order, be it a transfer or a
/// map-reduce call, so that neither waits for the other in a circle.
pub fn turn_order(one: &ReplicasetId, other: &ReplicasetId) -> std::cmp::Ordering {
    one.cmp(other)
}

/// What a router calls a reference. It is unique in its session.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ReferenceId {
    Number(i64),
    Text(String),
}

/// Our routers give these. They can take `false` for an answer, and can look for the master.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReferenceOptions {
    pub may_wait: bool,
    /// The function only reads, so a replica will do.
    pub is_read: bool,
    /// The router would run many functions under this reference, and drop it within moments.
    pub would_share: bool,
    pub wants_digest: bool,
}

/// The buckets that an instance serves.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Census {
    Count(u32),
    /// See [`crate::bucket::digest`].
    Digested {
        count: u32,
        digest: u32,
    },
}

/// `false` tells a router that would not wait that the turn is not free.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Granted<T> {
    Yes(T),
    /// Many functions may run under it: see `join_map`.
    Shared {
        shared: T,
    },
    No(bool),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departed {
    pub id: BucketId,
    pub dst: Option<ReplicasetId>,
    pub status: Option<Status>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departures {
    pub moved: Vec<Departed>,
    /// A reference is held.
    pub is_done: Option<bool>,
}
