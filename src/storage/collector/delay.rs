//! Deleting competes with copying for the same processors. So while a source is sending at full
//! speed, the buckets that have left keep their rows, unless something could suffer from those.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::state::Status;
use crate::protocol::time::{Instant, seconds};
use crate::storage::collector::late::LateWrites;
use crate::storage::host::Host;
use crate::storage::replication::lease::Leases;

const LONGEST_DELAY: Duration = seconds(30.0);
/// A successor of this master would look up each change in the log for each of the buckets.
const MOST_LOOKUPS: u64 = 10_000_000;
const MOST_CHANGES: u64 = 100_000;
/// A source that is fuller than this needs the memory back.
const MOST_MEMORY_PERCENT: u64 = 70;

pub struct Delay<H: Host> {
    host: H,
    leases: Rc<Leases<H>>,
    late_writes: Rc<LateWrites<H>>,
    is_sending: Cell<bool>,
    /// When it began, and the log's position then. Absent while nothing is delayed.
    start: Cell<Option<(Instant, u64)>>,
    has_map_calls: Cell<bool>,
}

impl<H: Host> Delay<H> {
    pub fn new(host: &H, leases: &Rc<Leases<H>>, late_writes: &Rc<LateWrites<H>>) -> Self {
        Self {
            host: host.clone(),
            leases: leases.clone(),
            late_writes: late_writes.clone(),
            is_sending: Cell::default(),
            start: Cell::default(),
            has_map_calls: Cell::default(),
        }
    }

    /// One run of transfers gets one delay. Returns whether that has ended now.
    pub fn set_sending(&self, is_sending: bool) -> bool {
        if !self.is_sending.replace(is_sending) && is_sending {
            self.start.set(Some((self.host.now(), self.host.log_position())));
        }
        !is_sending && self.end()
    }

    /// Returns whether there was one.
    pub fn end(&self) -> bool {
        self.start.take().is_some()
    }

    /// Such a call waits until the rows are gone, and an application that has made one makes more.
    pub fn note_map_call(&self) {
        self.has_map_calls.set(true);
    }

    fn is_harmless(&self, (since, position): (Instant, u64)) -> bool {
        let changes = self.host.log_position().saturating_sub(position);
        let buckets = self.host.count(Some(Status::Sent)).map_or(u64::MAX, u64::from);
        // A replica takes a lease before it serves a map-reduce call.
        !(self.has_map_calls.get() || self.leases.has_lent() || self.late_writes.has_saved())
            && self.host.now() < since + LONGEST_DELAY
            && changes <= MOST_CHANGES
            && changes.saturating_mul(buckets) <= MOST_LOOKUPS
            && self.host.memory().percent() <= MOST_MEMORY_PERCENT
    }

    /// Whether it goes on.
    pub fn review(&self) -> bool {
        self.start.set(self.start.get().filter(|&start| self.is_harmless(start)));
        self.is_on()
    }

    pub fn is_on(&self) -> bool {
        self.start.get().is_some()
    }
}
