//! Moving buckets from one replicaset to another. docs/internals/transfers.md follows one transfer
//! through these files.

pub mod capacity;
pub mod copy;
pub mod destination;
pub mod outgoing;
pub mod receiver;
pub mod source;
pub mod upstream_destination;

use std::cell::Cell;

use serde::{Deserialize, Serialize};

use crate::protocol::wire::{Found, Rows};

/// Stands for a row, or for its absence, when the two sides compare one.
pub fn checksum(found: Option<&Found>) -> u64 {
    found.map_or(0, |found| u64::from(crc32c::crc32c(&found.row)) + 1)
}

/// Rows seen by one side. The checksum is a sum, so chunks may arrive in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub rows: u32,
    pub checksum: u32,
}

impl Tally {
    fn with(self, count: u32, rows: &Rows) -> Self {
        Self {
            rows: self.rows.wrapping_add(count),
            checksum: self.checksum.wrapping_add(crc32c::crc32c(rows)),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub buckets: u64,
    pub rows: u64,
    pub bytes: u64,
}

impl Volume {
    pub fn of_buckets(count: usize) -> Self {
        Self { buckets: count as u64, ..Self::default() }
    }

    pub fn of_rows(count: u32, rows: &Rows) -> Self {
        Self { buckets: 0, rows: count.into(), bytes: rows.len() as u64 }
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            buckets: self.buckets + more.buckets,
            rows: self.rows + more.rows,
            bytes: self.bytes + more.bytes,
        }
    }

    fn add_to(self, total: &Cell<Self>) {
        total.update(|total| total.plus(self));
    }
}
