//! The rows of buckets in the sharded spaces.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::protocol::error::Result;
use crate::protocol::wire::{Found, Index, Rows};
use crate::rebalancer::size::{Memory, Size};
use crate::schema::Schema;
use crate::storage::host::Tasks;

/// Some rows of one bucket in one space.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub space: String,
    pub bucket: BucketId,
    pub count: u32,
    pub rows: Rows,
    /// Every earlier chunk must be stored before this one is sent.
    pub must_follow: bool,
    /// The rows may be as they were at any moment since their reader was opened.
    pub may_be_stale: bool,
}

/// A sharded space.
#[derive(Clone, Debug, Deserialize)]
pub struct Space {
    pub name: String,
    pub is_logged: bool,
    pub is_on_disk: bool,
    /// Reads do not show a write until it is committed, which may be long after it was logged.
    pub hides_writes: bool,
    /// It is ours, and not the application's.
    pub has_receipts: bool,
}

/// A MessagePack array. Two that differ may still be equal to an index, as under a collation.
pub type Key = Vec<u8>;

/// Rows that were written to a bucket after it was given away.
#[derive(Clone, Debug, Serialize)]
pub struct LateRows {
    pub space: String,
    pub bucket: BucketId,
    pub count: usize,
    pub rows: Rows,
    /// They were deleted, and these are the new owner's.
    pub is_deleted: bool,
}

impl LateRows {
    pub fn changed(space: &str, bucket: BucketId, rows: Rows) -> Self {
        let count = crate::iproto::scan::values(&rows).count();
        Self { space: space.to_owned(), bucket, count, rows, is_deleted: false }
    }

    pub fn deleted(space: &str, bucket: BucketId, rows: Rows) -> Self {
        Self { is_deleted: true, ..Self::changed(space, bucket, rows) }
    }
}

/// What is wanted of a bucket's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Weighing {
    /// All spaces, at a pace that leaves most of the time to calls.
    Everything,
    /// Only the spaces that are in memory, at full speed.
    Memory,
}

/// Reads the sharded spaces.
#[allow(async_fn_in_trait)]
pub trait RowReader: Tasks {
    /// Dropping it closes it.
    type Reader;

    /// A bucket with no more rows than this is locked while it is copied.
    const SMALL_ROWS: u64 = 2000;

    /// The sharded spaces, each after those that it refers to.
    fn spaces(&self) -> Vec<Space>;
    /// Fails unless rows can be moved here, those of the named spaces among them.
    fn check_spaces(&self, names: &[String]) -> Result;
    /// What the users' sharded spaces are like.
    fn schema(&self) -> Result<Schema>;
    /// Changes when a sharded space is created, altered, truncated or dropped.
    fn schema_mark(&self) -> u64;
    /// Whether rows can be stored in any order, and read while they change.
    fn takes_single_rows(&self) -> bool;
    /// Reads the named spaces, or all.
    async fn open_rows(&self, ids: &[BucketId], spaces: Option<&[String]>) -> Result<Self::Reader>;
    /// Like `find_rows`, it may show what is not committed, and then has not yielded since. It
    /// fails if it has missed a row whose deletion is then rolled back.
    async fn read_rows(&self, reader: &mut Self::Reader) -> Result<Option<Chunk>>;
    /// For each of the first few keys, its row if that is in one of the buckets.
    async fn find_rows(
        &self,
        index: &Index,
        ids: &[BucketId],
        keys: &Rows,
    ) -> Result<Vec<Option<Found>>>;
    /// Which of the primary keys belong to which of the rows, which have been deleted, as pairs of
    /// positions. One key has many spellings. A key that has a row again is left out.
    async fn match_deleted(
        &self,
        space: &str,
        keys: &Rows,
        rows: &Rows,
    ) -> Result<Vec<(usize, usize)>>;
    /// The primary key of each row.
    fn keys_of(&self, space: &str, rows: &Rows) -> Result<Vec<Key>>;
}

/// Stores and deletes the rows of buckets that this replicaset does not serve.
#[allow(async_fn_in_trait)]
pub trait RowWriter: Tasks {
    /// Dropping it closes it.
    type Eraser;

    /// So many rows of the space can be stored without keeping calls waiting for long.
    fn slice_rows(&self, space: &str) -> usize;
    /// Lets the calls that are waiting run, if rows have just been stored.
    async fn make_way(&self) -> Result;
    /// Stores rows in one transaction, and counts them. A row of the `replaceable` buckets gives
    /// way: to one with its primary key, or by a deletion that the log tells as a side effect.
    async fn store_rows(
        &self,
        space: &str,
        id: BucketId,
        rows: &Rows,
        replaceable: &[BucketId],
    ) -> Result<u32>;
    /// Deletes the buckets' rows that have those keys, and counts them.
    async fn erase_keys(&self, index: &Index, ids: &[BucketId], keys: &Rows) -> Result<u32>;
    /// Prepares to delete the bucket's rows in all spaces, in an order that foreign keys allow.
    async fn open_eraser(&self, id: BucketId) -> Result<Self::Eraser>;
    /// Deletes some rows in one transaction. Returns them, and whether none is left.
    async fn erase_rows(&self, eraser: &mut Self::Eraser) -> Result<(Option<Chunk>, bool)>;
    /// Keeps rows where an operator finds them, or counts them if there is no more room.
    async fn save_late_rows(&self, rows: Vec<LateRows>) -> Result;
}

/// Measures buckets and memory.
#[allow(async_fn_in_trait)]
pub trait Scales: Tasks {
    /// The rows of each bucket in turn, counted until their total passes `most`.
    async fn size(&self, ids: &[BucketId], most: u64) -> Result<Vec<u64>>;
    /// The size of each bucket, found by reading all its rows.
    async fn weigh(&self, ids: &[BucketId], what: Weighing) -> Result<Vec<Size>>;
    /// How full memtx is.
    fn memory(&self) -> Memory;
}
