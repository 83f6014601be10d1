//! `_bucket`, the references to buckets, and the plan of a bootstrap.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::{Record, References, Status};
use crate::protocol::error::Result;
use crate::protocol::wire::Share;
use crate::storage::host::Tasks;

/// What `_schema` holds, under a key that upstream ignores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredPlan {
    pub plan: Vec<Share>,
    /// This replicaset has created its part.
    pub is_done: bool,
}

/// One statement of a transaction.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Change {
    Insert { id: BucketId, record: Record },
    Replace { id: BucketId, record: Record },
    Delete { id: BucketId },
    Plan { stored: Option<StoredPlan> },
    // The cluster's `bucket_count`, with which alone the instance starts from then on.
    Count { count: u32 },
}

/// The records of the buckets, and the calls that use them. A read fails where Tarantool refuses
/// it, as to a user without the right or inside a transaction of another engine.
#[allow(async_fn_in_trait)]
pub trait RecordStore: Tasks {
    /// A memtx write shows here before it is committed, and may still be undone.
    fn record(&self, id: BucketId) -> Result<Option<Record>>;
    /// A change of that record, or of any, is not committed yet.
    fn is_pending(&self, id: Option<BucketId>) -> bool;
    /// The ids of the first `most` records with that status, in order.
    fn list(&self, status: Status, most: usize) -> Result<Vec<BucketId>>;
    /// The same for each status that is wanted.
    fn list_by(&self, is_wanted: impl Fn(Status) -> bool, most: usize) -> Result<Vec<BucketId>> {
        let lists =
            Status::ALL.into_iter().filter(|&it| is_wanted(it)).map(|it| self.list(it, most));
        Ok(lists.collect::<Result<Vec<_>>>()?.concat())
    }
    /// The first few readable buckets with a higher id than `after`, in order.
    fn list_served(&self, after: BucketId, most: usize) -> Result<Vec<BucketId>>;
    /// How many records have that status, or any.
    fn count(&self, status: Option<Status>) -> Result<u32>;
    /// The calls that are using the bucket on this instance.
    fn references(&self, id: BucketId) -> References;
    /// Whether a call holds any bucket for writing.
    fn has_write_references(&self) -> bool;
    /// The plan of a bootstrap that has not been cleared yet.
    fn stored_plan(&self) -> Result<Option<StoredPlan>>;
    /// One transaction. After an error it may have taken effect all the same.
    async fn commit(&self, changes: Vec<Change>) -> Result;
    /// Creates `_bucket` and the stored functions, unless they are there.
    async fn ensure_schema(&self) -> Result;
    /// These buckets take no calls, whatever their records say. With `is_all`, nor do the others.
    fn withhold(&self, ids: &[BucketId], is_all: bool);
    /// The rows of these buckets, and of no others, refuse the writes of clients and of code that
    /// holds a reference.
    fn fence(&self, ids: &[BucketId]);
}
