//! The requests in flight on one connection, and the bytes of those not yet written.
//!
//! Each request holds a slot: a small number under which the host keeps whoever waits for it.

use super::request::{self, Request};
use crate::limits;

pub type Slot = u32;

const SLOT_BITS: u32 = limits::REQUESTS_IN_FLIGHT.trailing_zeros();
/// Written over the type of a request that must not leave.
const WITHDRAWN: u8 = 0x7f;
/// A queue above this is given back once it is empty.
const LARGEST_KEPT: usize = 4 * 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Overload {
    #[error("the request is over the limit of {} bytes", limits::MESSAGE_BYTES)]
    TooLarge,
    #[error("the connection has reached its limit of {} queued bytes", limits::QUEUED_BYTES)]
    QueueFull,
    #[error("the connection has reached its limit of {} requests", limits::REQUESTS_IN_FLIGHT)]
    TooMany,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// 0 in a free slot.
    sync: u64,
    /// Where the request's bytes lie, counted from the start of the connection.
    start: u64,
    end: u64,
}

#[derive(Debug, Default)]
pub struct Pipeline {
    /// Whole requests. The first `written` bytes have left.
    queue: Vec<u8>,
    written: usize,
    /// Where `queue` begins, counted from the start of the connection.
    base: u64,
    withdrawn_bytes: usize,
    entries: Vec<Entry>,
    free: Vec<Slot>,
    counter: u64,
}

fn slot_of(sync: u64) -> usize {
    (sync & ((1 << SLOT_BITS) - 1)) as usize
}

impl Pipeline {
    pub fn in_flight(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    #[inline]
    pub fn enqueue(&mut self, request: Request) -> Result<Slot, Overload> {
        let size = request.payload_size();
        if size > limits::MESSAGE_BYTES {
            return Err(Overload::TooLarge);
        }
        let queued = self.queue.len() - self.written - self.withdrawn_bytes;
        if queued > 0 && queued + size > limits::QUEUED_BYTES {
            return Err(Overload::QueueFull);
        }
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None if self.entries.len() == limits::REQUESTS_IN_FLIGHT => {
                return Err(Overload::TooMany);
            }
            None => {
                self.entries.push(Entry::default());
                (self.entries.len() - 1) as Slot
            }
        };
        // The counter tells a late reply from one to the slot's next holder.
        self.counter += 1;
        let sync = self.counter << SLOT_BITS | u64::from(slot);
        let start = self.base + self.queue.len() as u64;
        request.write(sync, &mut self.queue);
        let end = self.base + self.queue.len() as u64;
        self.entries[slot as usize] = Entry { sync, start, end };
        Ok(slot)
    }

    /// The slot that waits for a reply with this id, if any still does.
    #[inline]
    pub fn find(&self, sync: u64) -> Option<Slot> {
        let entry = self.entries.get(slot_of(sync))?;
        (entry.sync == sync && sync != 0).then_some(slot_of(sync) as Slot)
    }

    /// Frees a slot. Its request still leaves, and its reply is dropped.
    #[inline]
    pub fn release(&mut self, slot: Slot) {
        if let Some(entry) = self.entries.get_mut(slot as usize).filter(|entry| entry.sync != 0) {
            entry.sync = 0;
            self.free.push(slot);
        }
    }

    /// Frees a slot, and keeps its request from leaving if none of it has.
    pub fn withdraw(&mut self, slot: Slot) {
        let Some(&Entry { sync, start, end }) = self.entries.get(slot as usize) else { return };
        self.release(slot);
        if sync != 0 && start >= self.base + self.written as u64 {
            self.queue[(start - self.base) as usize + request::TYPE_OFFSET] = WITHDRAWN;
            self.withdrawn_bytes += (end - start) as usize;
            if self.withdrawn_bytes > self.queue.len() / 2 {
                self.compact();
            }
        }
    }

    /// How many bytes are ahead of a request of which nothing has left.
    pub fn place_in_queue(&self, slot: Slot) -> Option<u64> {
        let entry = self.entries.get(slot as usize).filter(|entry| entry.sync != 0)?;
        entry.start.checked_sub(self.base + self.written as u64)
    }

    /// Whether the whole request has left. A server runs nothing of a partial one.
    pub fn has_left(&self, slot: Slot) -> bool {
        let left = self.base + self.written as u64;
        self.entries.get(slot as usize).is_none_or(|entry| entry.end <= left)
    }

    pub fn unwritten(&mut self) -> &[u8] {
        if self.withdrawn_bytes > 0 {
            self.compact();
        }
        &self.queue[self.written..]
    }

    /// Notes that the first `length` bytes of [`Self::unwritten`] have left.
    pub fn wrote(&mut self, length: usize) {
        self.written += length;
        if self.written == self.queue.len() {
            self.base += self.written as u64;
            self.written = 0;
            self.queue.clear();
            self.queue.shrink_to(LARGEST_KEPT);
        } else if self.written > LARGEST_KEPT.max(self.queue.len() / 2)
            && request::peek(&self.queue).is_some_and(|(size, _)| size <= self.written)
        {
            self.compact();
        }
    }

    /// Turns the tuples in the queued calls into arrays, for a server that turns out not to take
    /// them. Nothing may have left yet.
    pub fn flatten_tuples(&mut self) {
        debug_assert_eq!(self.written, 0);
        self.compact();
        let queue = std::mem::take(&mut self.queue);
        let mut rest = &queue[..];
        while let Some((size, sync)) = request::peek(rest) {
            let start = self.base + self.queue.len() as u64;
            request::copy_flattened(&rest[..size], &mut self.queue);
            if let Some(slot) = self.find(sync) {
                let end = self.base + self.queue.len() as u64;
                self.entries[slot as usize] = Entry { sync, start, end };
            }
            rest = &rest[size..];
        }
    }

    /// Drops the requests that have left or were withdrawn.
    fn compact(&mut self) {
        let (written, mut from, mut to) = (self.written, 0, 0);
        while let Some((size, sync)) = request::peek(&self.queue[from..]) {
            if from + size <= written {
                self.base += size as u64;
                self.written -= size;
            } else if self.queue[from + request::TYPE_OFFSET] != WITHDRAWN {
                self.queue.copy_within(from..from + size, to);
                if let Some(slot) = self.find(sync) {
                    let start = self.base + to as u64;
                    self.entries[slot as usize] = Entry { sync, start, end: start + size as u64 };
                }
                to += size;
            }
            from += size;
        }
        self.queue.truncate(to);
        self.withdrawn_bytes = 0;
    }
}
