//! What a rebalancer and the masters tell each other.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Deserializer, Serialize};

use crate::bucket::BucketId;
use crate::config::ReplicasetId;
use crate::rebalancer::by_hand::ByHand;

/// A number of buckets for each destination.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Routes(pub BTreeMap<ReplicasetId, u32>);

/// Lua sends an empty table as an array.
impl<'de> Deserialize<'de> for Routes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a whole number of buckets for each replicaset")]
        enum Table {
            Map(BTreeMap<ReplicasetId, u32>),
            Empty([u32; 0]),
        }
        Ok(match Table::deserialize(from)? {
            Table::Map(routes) => Self(routes),
            Table::Empty([]) => Self::default(),
        })
    }
}

/// The very buckets that a plan by bytes wants each destination to get.
pub type Choice = Vec<(ReplicasetId, VecDeque<BucketId>)>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadReport {
    /// Those that it serves, the pinned ones included.
    pub buckets: u32,
    pub pinned: u32,
    /// That of `crate::bucket`, over those that it serves. Earlier releases give none.
    pub digest: Option<u32>,
    /// Its buckets are moving, or something stops them.
    pub is_busy: bool,
    /// It is busy with something that does not end, and its count will not change meanwhile.
    pub is_stuck: bool,
    pub blocker: Option<String>,
    /// What it has yet to send.
    pub routes: Routes,
    pub sent_by_hand: ByHand,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UpstreamLoad {
    pub bucket_active_count: u32,
    pub bucket_pinned_count: u32,
}
