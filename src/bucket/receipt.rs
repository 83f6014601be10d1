//! The destination's side of a transfer. A receipt lives in the memory of the one instance that
//! admitted it, so a new master never continues what it may have only a part of.

use serde::{Deserialize, Serialize};

/// Rows seen by one side. The checksum is a sum, so chunks may arrive in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub rows: u32,
    pub checksum: u32,
}

impl Tally {
    pub fn of_chunk(rows: u32, bytes: &[u8]) -> Self {
        Self { rows, checksum: crc32c::crc32c(bytes) }
    }

    pub fn add(&mut self, chunk: Tally) {
        self.rows = self.rows.wrapping_add(chunk.rows);
        self.checksum = self.checksum.wrapping_add(chunk.checksum);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Reserved,
    Open,
    Sealed,
    Closed,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReceiptError {
    #[error("the transfer is not at that step any more")]
    OutOfOrder,
    #[error(
        "the source sent {} rows with checksum {:08x}, but {} arrived with checksum {:08x}",
        sent.rows, sent.checksum, received.rows, received.checksum
    )]
    Mismatch { sent: Tally, received: Tally },
}

/// What to do with the buckets of a receipt that ended before they were activated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftover {
    Nothing,
    /// The source was never told that the rows are safe, so it cannot have given them up.
    Discard,
    /// The source may have recorded `sent`.
    Recover,
}

#[derive(Clone, Debug, Default)]
pub struct Receipt {
    phase: Phase,
    received: Tally,
}

impl Receipt {
    fn go(&mut self, from: Phase, to: Phase) -> Result<(), ReceiptError> {
        if self.phase != from {
            return Err(ReceiptError::OutOfOrder);
        }
        self.phase = to;
        Ok(())
    }

    /// Before recording `receiving`.
    pub fn open(&mut self) -> Result<(), ReceiptError> {
        self.go(Phase::Reserved, Phase::Open)
    }

    /// Before storing a chunk.
    pub fn accept(&mut self) -> Result<(), ReceiptError> {
        self.go(Phase::Open, Phase::Open)
    }

    /// After a chunk is committed.
    pub fn stored(&mut self, chunk: Tally) {
        self.received.add(chunk);
    }

    /// After every replica has the rows, and before the source is told so.
    pub fn seal(&mut self, sent: Tally) -> Result<(), ReceiptError> {
        if sent != self.received {
            return Err(ReceiptError::Mismatch { sent, received: self.received });
        }
        self.go(Phase::Open, Phase::Sealed)
    }

    /// Before recording `active`.
    pub fn activate(&mut self) -> Result<(), ReceiptError> {
        self.go(Phase::Sealed, Phase::Sealed)
    }

    /// The source aborted, disconnected or fell silent, or this instance stepped down.
    pub fn close(&mut self) -> Leftover {
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Reserved | Phase::Closed => Leftover::Nothing,
            Phase::Open => Leftover::Discard,
            Phase::Sealed => Leftover::Recover,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_that_misses_a_chunk_cannot_be_sealed_or_activated() {
        let (first, second) = (Tally::of_chunk(1, b"\x91\x01"), Tally::of_chunk(1, b"\x91\x02"));
        let mut sent = first;
        sent.add(second);
        let mut receipt = Receipt::default();
        receipt.open().unwrap();
        receipt.stored(second);
        assert!(matches!(receipt.seal(sent), Err(ReceiptError::Mismatch { .. })));
        assert_eq!(receipt.activate(), Err(ReceiptError::OutOfOrder));
        assert_eq!(receipt.clone().close(), Leftover::Discard);
        receipt.stored(first);
        assert_eq!(receipt.seal(sent), Ok(()));
        assert_eq!(receipt.close(), Leftover::Recover);
    }
}
