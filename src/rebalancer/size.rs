//! How large buckets are, and how much room an instance has for them.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use crate::bucket::BucketId;

/// Transfers fill no more than this share of `memtx_memory`. The rest is for users' writes, and
/// for what the allocator cannot hand out.
pub const FULL_PERCENT: u64 = 90;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub rows: u64,
    /// Of the rows as MessagePack, which is what a transfer sends.
    pub bytes: u64,
    /// An estimate of what the rows and their index entries take in memtx.
    pub memory: u64,
}

impl Size {
    pub fn plus(self, more: Self) -> Self {
        Self {
            rows: self.rows.saturating_add(more.rows),
            bytes: self.bytes.saturating_add(more.bytes),
            memory: self.memory.saturating_add(more.memory),
        }
    }
}

/// Memtx's memory on one instance, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub used: u64,
    pub limit: u64,
}

impl Memory {
    /// What transfers may still bring.
    pub fn room(self) -> u64 {
        (self.limit / 100 * FULL_PERCENT).saturating_sub(self.used)
    }

    pub fn percent(self) -> u64 {
        self.used.saturating_mul(100) / self.limit.max(1)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BucketSize {
    pub id: BucketId,
    pub is_pinned: bool,
    pub size: Size,
}

/// A master's buckets, by rising id. They travel as one string, so that no Lua table is made for
/// each of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SizeList(pub Vec<BucketSize>);

/// What a master knows of the sizes of the buckets that it serves.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SizeReport {
    pub buckets: SizeList,
    /// Every bucket is in the list.
    pub is_complete: bool,
    /// No size was measured more seconds ago than this.
    pub age: f64,
}

impl SizeList {
    pub fn bytes(&self) -> u64 {
        self.0.iter().fold(0, |sum, bucket| sum.saturating_add(bucket.size.bytes))
    }
}

impl Serialize for SizeList {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let flat = |b: &BucketSize| (b.id, b.is_pinned, b.size.rows, b.size.bytes, b.size.memory);
        let packed = rmp_serde::to_vec(&self.0.iter().map(flat).collect::<Vec<_>>());
        to.serialize_bytes(&packed.map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for SizeList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let flat: Vec<(_, _, _, _, _)> =
            rmp_serde::from_slice(&ByteBuf::deserialize(from)?).map_err(de::Error::custom)?;
        let bucket = |(id, is_pinned, rows, bytes, memory)| BucketSize {
            id,
            is_pinned,
            size: Size { rows, bytes, memory },
        };
        Ok(Self(flat.into_iter().map(bucket).collect()))
    }
}
