//! The simulator's own account of a run: who owns each bucket, and what each row must be.

use std::borrow::Cow;
use std::collections::BTreeMap;

use vshard::bucket::state::Status;
use vshard::router::token::Token;

use crate::database::Entry;
use crate::invariants::Invariant;
use crate::scheduler::{HostId, Time};
use crate::tables::{Key, Row, Statement};
use crate::world::{SEATS, World, seats, trace};

/// How often each kind of thing happened.
pub type Counts = BTreeMap<Cow<'static, str>, u64>;

/// What users have made of one key.
#[derive(Clone, Copy, Default)]
pub struct Fact {
    pub row: Option<Row>,
    /// The origin and the LSN of the last committed write. Absent for a row that a run begins with.
    pub written: Option<(HostId, u64)>,
    /// The call that made that write.
    pub call: Option<u32>,
    /// Some write has begun, even if it was then rolled back.
    pub is_touched: bool,
    /// A write has begun, and has not ended.
    pub is_changing: bool,
    /// A write was lost as asynchronous replication may lose it, so nothing is expected.
    pub is_forfeited: bool,
    /// A job has written it in a bucket that was locked or had left.
    pub may_be_late: bool,
}

impl Fact {
    /// Whether the bucket's owner must have it.
    pub fn is_certain(&self) -> bool {
        !self.is_forfeited && !self.may_be_late
    }
}

#[derive(Default)]
pub struct Ledger {
    /// For each bucket, the instances on which it is writable.
    pub owners: Vec<Vec<HostId>>,
    /// Between a restore and its repair, a bucket may have several.
    pub is_restoring: bool,
    /// By key.
    pub facts: Vec<Fact>,
    /// For each call, whether it has been committed.
    pub calls: Vec<bool>,
    /// The rows that are receipts, each with the time at which it expires.
    pub receipts: BTreeMap<Key, Time>,
    /// The one session, which all routers share, and when each of its writes was acknowledged.
    pub token: Token,
    pub acknowledged: BTreeMap<u32, Time>,
    /// The rows that storages have saved as late writes.
    pub saved: Vec<Row>,
    pub counts: Counts,
}

impl Ledger {
    pub fn new(bucket_count: u32) -> Self {
        Self { owners: vec![Vec::new(); bucket_count as usize + 1], ..Self::default() }
    }

    pub fn new_call(&mut self) -> u32 {
        self.calls.push(false);
        self.calls.len() as u32 - 1
    }

    pub fn new_key(&mut self) -> Key {
        self.facts.push(Fact::default());
        self.facts.len() as Key - 1
    }

    /// Edits the fact of each key that a user's transaction writes.
    fn edit(&mut self, entry: &Entry, edit: impl Fn(&mut Fact, Option<Row>)) {
        let rows = entry.statements().iter().filter_map(Statement::row);
        for (key, row) in rows.filter(|_| entry.call().is_some()) {
            edit(&mut self.facts[key as usize], row);
        }
    }

    pub fn forfeit(&mut self, entry: &Entry) {
        self.edit(entry, |fact, _| fact.is_forfeited = true);
    }

    pub fn note_beginning(&mut self, entry: &Entry) {
        self.edit(entry, |fact, _| (fact.is_touched, fact.is_changing) = (true, true));
    }
}

impl World {
    pub fn note_commit(&self, host: HostId, entry: &Entry, undo: &[Statement]) {
        let (origin, lsn) = (entry.origin, entry.lsn);
        trace!(self, "  host {host} commits #{lsn} of host {origin}");
        let is_first = !entry.is_committed.replace(true);
        for (new, old) in entry.statements().iter().zip(undo) {
            let (Some((id, new)), Some((_, old))) = (new.record(), old.record()) else { continue };
            let [old, new] = [old, new].map(|record| record.map(|record| record.status));
            // An instance that is behind cannot be elected, so there only the newest record counts.
            if !self.has_elections(host) {
                self.note_status(host, id, new);
            } else if is_first {
                seats(host / SEATS).for_each(|seat| self.note_status(seat, id, new));
            }
            match (old, new) {
                _ if !is_first => {}
                (_, Some(Status::Sent)) => self.count("buckets moved"),
                (Some(Status::Readonly | Status::Sending), Some(Status::Active)) => {
                    self.count("buckets taken back");
                }
                _ => {}
            }
        }
        if let Some(call) = entry.call().filter(|_| is_first) {
            self.count("writes");
            let mut ledger = self.ledger.borrow_mut();
            ledger.edit(entry, |fact, row| {
                let (written, call) = (Some((origin, lsn)), Some(call));
                *fact = Fact { row, written, call, is_changing: false, ..*fact };
            });
            let term = self.database(host).term;
            if term < self.term_of(host / SEATS) && !self.is_synchronous(entry) {
                ledger.forfeit(entry);
            }
            if std::mem::replace(&mut ledger.calls[call as usize], true) {
                self.violate(Invariant::NoWriteTwice, format!("call {call} has run twice"));
            }
        }
    }

    pub fn note_rollback(&self, host: HostId, entry: &Entry) {
        trace!(self, "host {host} rolls back #{} of host {}", entry.lsn, entry.origin);
        if host == entry.origin {
            self.count("transactions rolled back");
            self.ledger.borrow_mut().edit(entry, |fact, _| fact.is_changing = false);
        }
    }

    pub fn note_status(&self, host: HostId, bucket: u32, status: Option<Status>) {
        let is_restoring = self.ledger.borrow().is_restoring;
        let owners = &mut self.ledger.borrow_mut().owners[bucket as usize];
        owners.retain(|owner| *owner != host);
        if status.is_some_and(Status::is_writable) && !is_restoring {
            owners.push(host);
            if let Some(other) = owners.iter().find(|owner| **owner / SEATS != host / SEATS) {
                let text = format!("bucket {bucket} is writable on hosts {other} and {host}");
                self.violate(Invariant::OneOwner, text);
            }
        }
    }

    /// An instance is gone for good. Users' writes that only it had are excused, unless they were
    /// synchronous; the rows that a transfer brought it are not.
    pub fn note_loss(&self, host: HostId, survivors: &[HostId]) {
        let mut ledger = self.ledger.borrow_mut();
        ledger.owners.iter_mut().for_each(|owners| owners.retain(|owner| *owner != host));
        for entry in self.database(host).log.iter().filter(|entry| !self.is_synchronous(entry)) {
            if !survivors.iter().any(|&peer| entry.is_in(self.database(peer).vclock)) {
                ledger.forfeit(entry);
            }
        }
    }
}
