//! What the messages of views carry.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::set::BucketSet;
use crate::config::ReplicasetId;

/// Consecutive buckets whose rows are all of one generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: BucketId,
    pub last: BucketId,
    pub generation: u64,
}

/// What an instance could answer for, at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listing {
    /// In order. On a master, no other replicaset has taken a write to these.
    pub owned: Vec<Span>,
    /// Their rows are all here, but that replicaset may have taken them over.
    pub leaving: Vec<(BucketId, ReplicasetId)>,
    /// They come from that replicaset, and take no writes here yet.
    pub arriving: Vec<(BucketId, ReplicasetId)>,
    /// This and the next are from its config, and explain buckets that nobody lists.
    pub bucket_count: u32,
    pub replicasets: Vec<ReplicasetId>,
}

/// Goes with each request of a scan, and says which buckets the instance is to answer for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ticket {
    /// See [`BucketSet::name`].
    pub name: String,
    /// After a listing or a failure, for an instance that may not know the name.
    pub buckets: Option<BucketSet>,
    /// The view is older than the scan, so it is right only if the instance owns just these.
    pub is_shared: bool,
    pub needs_master: bool,
}

/// How long a view may be idle before it gives a bucket up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Urgency {
    /// The bucket is about to come back, and its old rows must go first.
    Return,
    /// A map-reduce call waits for its turn.
    MapReduce,
}
