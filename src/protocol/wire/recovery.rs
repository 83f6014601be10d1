//! What storages tell each other of their buckets.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::protocol::vclock::Vclock;

/// Buckets in one question about records.
pub const RECORDS_AT_ONCE: usize = 1000;

/// An instance's records of some buckets, or those that it has lately deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KnownRecords {
    pub vclock: Vclock,
    pub records: Vec<(BucketId, Record)>,
}

/// What a master says about one bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketReport {
    pub record: Option<Record>,
    /// A transfer is running there, or a change of the record is not yet committed.
    pub is_busy: bool,
    /// Some replica there may still have an older record.
    pub is_unreplicated: bool,
    /// Only replicas that are gone do, and each of them has all the rows.
    pub is_on_survivors: bool,
    /// An instance there may have changed the record unseen.
    pub is_in_doubt: bool,
    /// That master ran its side of the transfer. For a destination: it gave a binding seal.
    pub is_firsthand: bool,
    /// The generation of a record that was deleted there lately. It keeps a bucket that hops
    /// between replicasets from slipping past a survey.
    pub deleted_generation: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Asker {
    #[serde(rename = "is_heir")]
    pub is_provisional: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BucketReports {
    pub buckets: Vec<BucketReport>,
    /// Those of the config here, if they are not the asker's.
    #[serde(default)]
    pub replicasets: Option<Vec<ReplicasetId>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpstreamStat {
    pub id: BucketId,
    pub status: Status,
    #[serde(default)]
    pub generation: u64,
    #[serde(default)]
    pub is_transfering: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InUse {
    pub bids_not_ok: Vec<BucketId>,
    /// Those of them that only a view keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub in_views: Vec<BucketId>,
}

impl InUse {
    /// Whether more than a view keeps the bucket.
    pub fn is_read(&self, id: BucketId) -> bool {
        self.bids_not_ok.contains(&id) && !self.in_views.contains(&id)
    }
}
