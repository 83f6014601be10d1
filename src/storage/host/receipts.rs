//! The receipts of calls that must take effect once. They are rows of their buckets, in spaces of
//! their own, and the host writes each one in the transaction of its call.

use serde::Deserialize;
use serde_bytes::ByteBuf;

use crate::bucket::BucketId;
use crate::protocol::error::Result;
use crate::storage::host::Tasks;

#[derive(Clone, Debug, Deserialize)]
pub struct Receipt {
    /// Of the function's name and arguments.
    pub digest: ByteBuf,
    /// What the function returned or raised. Absent until that has been stored.
    pub result: Option<ByteBuf>,
}

/// What a pass over the receipts has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    NoSpaces,
    Done,
}

/// Finds and deletes receipts.
#[allow(async_fn_in_trait)]
pub trait ReceiptStore: Tasks {
    /// Seconds on the clock that all machines are set to agree on.
    fn wall_time(&self) -> f64;
    /// It may show one that is not committed, or hide one that is about to be.
    async fn receipt(&self, bucket: BucketId, key: &[u8]) -> Result<Option<Receipt>>;
    /// Those of the buckets that have any.
    async fn buckets_with_receipts(&self, ids: &[BucketId]) -> Result<Vec<BucketId>>;
    /// Creates those of the named spaces for receipts that are missing.
    async fn create_receipt_spaces(&self, names: &[String]) -> Result;
    /// Deletes the receipts that expired before that time, but not those of a bucket that is locked,
    /// arriving or waiting to be collected.
    async fn expire_receipts(&self, time: f64) -> Result<Expiry>;
}
