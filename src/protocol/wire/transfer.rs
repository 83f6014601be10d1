//! What the messages of a transfer carry.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::ByteBuf;

use crate::bucket::BucketId;
use crate::protocol::time::{Seconds, in_seconds};
use crate::schema::Schema;

/// Rows as they are stored, one after another. The protocols never look into them.
pub type Rows = ByteBuf;

/// A unique index of a sharded space.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Index {
    pub space: String,
    /// Absent for the primary one.
    #[serde(default)]
    pub name: Option<String>,
}

impl Index {
    pub fn primary(space: &str) -> Self {
        Self { space: space.to_owned(), name: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    pub bucket: BucketId,
    pub row: Rows,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransferOffer {
    pub from: String,
    pub buckets: Vec<BucketId>,
    /// The application's.
    pub spaces: Vec<String>,
    /// The source's spaces for receipts, which the destination is to create if it lacks them.
    #[serde(default)]
    pub receipt_spaces: Vec<String>,
    /// The source's. Release 0.2 gives none.
    #[serde(default)]
    pub schema: Schema,
    #[serde(with = "in_seconds")]
    pub turn_timeout: Duration,
    /// Release 0.2 demands this field, and does not use it.
    #[serde(default)]
    pub patience: f64,
    /// What the buckets take in the source's memory.
    #[serde(default)]
    pub memory: u64,
    /// The source gives signs of life, and has frozen if there is none for this long.
    #[serde(default)]
    pub silence: Option<Seconds>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Acceptance {
    /// Always true. Release 0.2 demands this field.
    pub is_current: bool,
    /// It serves `transfer_delete` and `transfer_written`, a row replaces an earlier one, and it
    /// keeps receipts.
    #[serde(default)]
    pub takes_changes: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SealTerms {
    /// Unless the seal is refused, the source takes nothing back before the destination drops it.
    pub is_binding: bool,
    /// That of a bucket that was copied live: it had none of its own when the copy began.
    pub generation: Option<u64>,
}

/// Keys that something other than the transfer has written at the destination, in any bucket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub index: Index,
    pub keys: Rows,
    /// Of the row that each key has in the arriving buckets.
    pub checksums: Vec<u64>,
    /// The transfer's own writes set off the triggers that wrote them.
    pub is_side_effect: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RecvOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_last: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Seconds>,
}

/// A space with some of its rows. On the wire they are an array.
#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub space: String,
    pub count: u32,
    pub rows: Rows,
}

impl Part {
    pub fn write(&self, out: &mut Vec<u8>) -> std::io::Result<()> {
        rmp::encode::write_array_len(out, 2)?;
        rmp::encode::write_str(out, &self.space)?;
        rmp::encode::write_array_len(out, self.count)?;
        out.extend_from_slice(&self.rows);
        Ok(())
    }
}

/// The host hands over the name and the array's bytes, so that the rows stay as they are.
impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        let (space, array) = <(String, Rows)>::deserialize(from)?;
        let mut rows = &array[..];
        let count = rmp::decode::read_array_len(&mut rows).map_err(D::Error::custom)?;
        Ok(Self { space, count, rows: Rows::from(rows) })
    }
}
