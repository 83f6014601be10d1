//! What the messages of a bootstrap carry.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::config::ReplicasetId;

/// One replicaset's part of the plan: its id, its first bucket, and their number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share(pub ReplicasetId, pub BucketId, pub u32);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BootstrapState {
    /// Its buckets, in any state.
    pub count: u32,
    pub is_ours: bool,
    pub plan: Option<Vec<Share>>,
    pub is_done: bool,
}
