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

use crate::iproto::scan;
use crate::protocol::wire::{Found, Rows};

/// Stands for a row, or for its absence, when the two sides compare one.
pub fn checksum(found: Option<&Found>) -> u64 {
    found.map_or(0, |found| u64::from(crc32c::crc32c(&found.row)) + 1)
}

/// Cuts rows into the fewest runs of at most so many, and of about one length. The last has any
/// bytes that are no row.
fn slices(rows: &Rows, most: usize) -> Vec<Rows> {
    let lengths: Vec<_> = scan::values(rows).map(<[u8]>::len).collect();
    let count = lengths.len().div_ceil(most).max(1);
    let (mut slices, mut rest) = (Vec::new(), &rows[..]);
    for run in lengths.chunks(lengths.len().div_ceil(count).max(1)).take(count - 1) {
        let (slice, later) = rest.split_at(run.iter().sum());
        slices.push(slice.to_vec().into());
        rest = later;
    }
    slices.push(rest.to_vec().into());
    slices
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_even_and_lose_no_byte() {
        let lengths = |bytes: &[u8], most| {
            let cut = slices(&bytes.to_vec().into(), most);
            assert_eq!(Vec::from_iter(cut.iter().flat_map(|it| it.iter().copied())), bytes);
            Vec::from_iter(cut.iter().map(|it| it.len()))
        };
        assert_eq!(lengths(&[0x90; 10], 9), [5, 5]);
        assert_eq!(lengths(&[0x90; 10], 4), [4, 4, 2]);
        assert_eq!(lengths(&[0x90; 10], 10), [10]);
        assert_eq!(lengths(&[0x90, 0x90, 0x91], 1), [1, 2]);
        assert_eq!(lengths(&[], 1), [0]);
    }
}
