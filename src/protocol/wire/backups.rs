//! What the messages of snapshots, of repairs and of the comparison of buckets carry.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::set::BucketSet;
use crate::protocol::time::seconds;
use crate::protocol::wire::Rows;

/// A hold on moves ends with its connection, or this long after it was last renewed.
pub const HOLD_TIME: Duration = seconds(5.0);

/// One engine's part of a snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EngineFiles {
    /// An absolute path on the instance's machine.
    pub directory: String,
    /// Relative to it.
    pub files: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SnapshotFiles {
    pub memtx: EngineFiles,
    pub vinyl: EngineFiles,
    /// The name and the UUID of each member that they list. With that UUID, an instance that has
    /// no data can join the restored one before there is a master.
    pub uuids: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// Those that the replicaset owns in it.
    pub buckets: BucketSet,
    pub files: SnapshotFiles,
}

/// Some rows of a copy that is being saved or deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowsPage {
    /// With the name of their space.
    #[serde(default)]
    pub rows: Option<(String, Rows)>,
    pub is_last: bool,
}

/// What became of saved rows that were loaded again.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Loaded {
    pub written: u64,
    /// Another row has one of their unique keys.
    pub skipped: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DiscoveryOptions {
    pub from: BucketId,
}

/// Some of the buckets that take writes, and where the next page begins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiscoveryPage {
    pub buckets: Vec<BucketId>,
    #[serde(default)]
    pub next_from: Option<BucketId>,
}
