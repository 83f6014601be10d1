//! Tarantool's transactions, as memtx has them: a change is visible at once, reaches the log and
//! the vclock a moment later, and until it is committed may still be rolled back.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use vshard::bucket::BucketId;
use vshard::bucket::state::Record;
use vshard::protocol::error::Result;
use vshard::storage::host::RecordStore;

use crate::network::failure;
use crate::process::Process;
use crate::scheduler::{HostId, Promise};
use crate::tables::{Key, Row, Statement, Tables};
use crate::world::{SEATS, World, trace};

/// For each seat, how many of its entries there are.
pub type Clock = [u64; SEATS];

pub fn covers(ours: Clock, theirs: Clock) -> bool {
    ours.iter().zip(theirs).all(|(ours, theirs)| *ours >= theirs)
}

pub enum Body {
    Transaction(Vec<Statement>),
    /// A quorum has the origin's transactions up to this one.
    Confirm(u64),
    /// The origin has won an election, with that position.
    Promote(Clock),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Protocol,
    /// A user's write, which the ledger follows.
    Call(u32),
    /// A write that is to leave no trace.
    Job,
}

/// An entry of the log.
pub struct Entry {
    pub origin: HostId,
    pub lsn: u64,
    pub term: u64,
    pub body: Body,
    pub author: Author,
    /// Some instance has committed it.
    pub is_committed: Cell<bool>,
}

impl Entry {
    pub fn call(&self) -> Option<u32> {
        if let Author::Call(call) = self.author { Some(call) } else { None }
    }

    pub fn is_in(&self, clock: Clock) -> bool {
        self.lsn <= clock[self.origin % SEATS]
    }

    pub fn statements(&self) -> &[Statement] {
        if let Body::Transaction(statements) = &self.body { statements } else { &[] }
    }
}

/// A transaction that is visible, and not committed.
pub struct Open {
    pub entry: Rc<Entry>,
    undo: Vec<Statement>,
    /// They are told whether it was committed.
    pub waiters: Vec<Rc<Promise<bool>>>,
}

#[derive(Default)]
pub struct Database {
    pub tables: Tables,
    pub log: Vec<Rc<Entry>>,
    pub vclock: Clock,
    /// On their way to the log.
    pub queue: VecDeque<Rc<Entry>>,
    /// The vclock once those are written.
    pub received: Clock,
    pub open: VecDeque<Open>,
    /// The asynchronous transactions that were committed since the last election, with their undo.
    pub asynchronous: Vec<(Rc<Entry>, Vec<Statement>)>,
    /// Of the last election that it knows of.
    pub term: u64,
    /// The winner of that election.
    pub leader_seat: usize,
    /// The last of its own transactions that it has begun to confirm.
    pub confirmed: u64,
    /// The seats whose replication to here has stopped at a conflict.
    pub stopped: [bool; SEATS],
}

impl Database {
    /// The records that uncommitted statements have replaced.
    pub fn replaced(&self) -> impl Iterator<Item = (BucketId, Option<&Record>)> {
        self.open.iter().flat_map(|open| &open.undo).filter_map(Statement::record)
    }

    /// The rows that uncommitted statements have replaced, from the oldest statement on.
    pub fn uncommitted_rows(&self) -> impl DoubleEndedIterator<Item = (Key, Option<Row>)> {
        self.open.iter().flat_map(|open| &open.undo).filter_map(Statement::row)
    }

    pub fn enqueue(&mut self, entry: Rc<Entry>) {
        self.received[entry.origin % SEATS] = entry.lsn;
        self.queue.push_back(entry);
    }

    pub fn next_entry(&self, origin: HostId, body: Body, author: Author) -> Rc<Entry> {
        let (lsn, term) = (self.received[origin % SEATS] + 1, self.term);
        Rc::new(Entry { origin, lsn, term, body, author, is_committed: Cell::new(false) })
    }
}

impl World {
    /// Writes so many of the entries that are on their way to the log.
    pub fn write_log(&self, host: HostId, count: usize) {
        for _ in 0..count {
            let mut database = self.database(host);
            let Some(entry) = database.queue.pop_front() else { break };
            database.vclock[entry.origin % SEATS] = entry.lsn;
            database.log.push(entry.clone());
            drop(database);
            match entry.body {
                Body::Transaction(_) => {}
                Body::Confirm(lsn) => {
                    self.commit_while(host, |open| open.term == entry.term && open.lsn <= lsn);
                }
                Body::Promote(position) => self.follow_election(host, &entry, position),
            }
            let vclock = self.database(host).vclock;
            self.commit_while(host, |open| open.is_in(vclock) && !self.is_synchronous(open));
        }
    }

    /// Rolls back all that is on its way to the log.
    pub fn fail_log(&self, host: HostId) {
        let mut database = self.database(host);
        let vclock = database.vclock;
        database.queue.clear();
        (database.received, database.confirmed) = (vclock, 0);
        drop(database);
        self.roll_back_while(host, |entry| !entry.is_in(vclock));
    }

    /// Commits transactions, from the oldest on.
    pub fn commit_while(&self, host: HostId, is_due: impl Fn(&Entry) -> bool) {
        while self.database(host).open.front().is_some_and(|open| is_due(&open.entry)) {
            let open = self.database(host).open.pop_front().expect("it is there");
            self.note_commit(host, &open.entry, &open.undo);
            if self.has_elections(host) && !self.is_synchronous(&open.entry) {
                self.database(host).asynchronous.push((open.entry.clone(), open.undo.clone()));
            }
            self.end(host, open, true);
        }
    }

    /// Rolls transactions back, from the newest on.
    pub fn roll_back_while(&self, host: HostId, is_due: impl Fn(&Entry) -> bool) {
        while self.database(host).open.back().is_some_and(|open| is_due(&open.entry)) {
            let open = self.database(host).open.pop_back().expect("it is there");
            self.database(host).tables.undo(&open.undo);
            self.note_rollback(host, &open.entry);
            self.end(host, open, false);
        }
    }

    fn end(&self, host: HostId, open: Open, is_committed: bool) {
        if open.undo.iter().any(|statement| statement.record().is_some()) {
            self.storage(host).inspect(|storage| storage.records.note_buckets(is_committed));
        }
        open.waiters.iter().for_each(|waiter| waiter.keep(is_committed));
    }
}

impl Process {
    /// What the trigger on `_bucket` does.
    fn on_record(&self, entry: &Entry, statement: &Statement, undo: &Statement) -> Result {
        let (Some((id, new)), Some((_, old))) = (statement.record(), undo.record()) else {
            return Ok(());
        };
        let (storage, is_replicated) = (self.storage(), entry.origin != self.id);
        if is_replicated {
            self.check_replicated_change(id, old, new);
        } else {
            storage.records.check_change(id, Some((old, new)), self.references(id))?;
        }
        storage.note_change(id, old, new, is_replicated);
        Ok(())
    }

    /// Makes a transaction visible, and queues it for the log.
    pub fn begin(&self, entry: Rc<Entry>, is_committed: Option<Rc<Promise<bool>>>) -> Result {
        let (world, undo) = (&self.world, Vec::with_capacity(entry.statements().len()));
        let mut open = Open { entry: entry.clone(), undo, waiters: Vec::from_iter(is_committed) };
        let result = entry.statements().iter().try_for_each(|statement| {
            let inverse = world.database(self.id).tables.apply(statement);
            open.undo.push(inverse.ok_or_else(|| failure("duplicate key"))?);
            self.on_record(&entry, statement, &open.undo[open.undo.len() - 1])
        });
        if result.is_err() {
            world.database(self.id).tables.undo(&open.undo);
            world.end(self.id, open, false);
            return result;
        }
        let mut database = world.database(self.id);
        database.enqueue(entry);
        database.open.push_back(open);
        Ok(())
    }

    /// Has what is queued written to the log, a moment from now.
    pub fn flush(&self) {
        let (world, count) = (&self.world, self.world.database(self.id).queue.len());
        if count > 0 && !self.is_flushing.replace(true) {
            self.spawn_at(self.after(world.delay()), async move |process| {
                let (world, host) = (&process.world, process.id);
                let is_own = world.database(host).queue.front().is_some_and(|e| e.origin == host);
                if is_own && world.misfortune(world.faults.failed_write_percent) {
                    world.fail_log(host);
                } else {
                    world.write_log(host, count);
                }
                process.is_flushing.set(false);
                process.flush();
                world.replicate(process.replicaset());
            });
        }
    }

    /// One transaction of this instance's own, from its first statement to its end.
    pub async fn transact(&self, statements: Vec<Statement>, author: Author) -> Result {
        let (world, is_committed) = (&self.world, Rc::new(Promise::default()));
        if !world.is_writable(self.id) {
            return Err(failure("the instance is read-only"));
        }
        let entry =
            world.database(self.id).next_entry(self.id, Body::Transaction(statements), author);
        self.begin(entry.clone(), Some(is_committed.clone()))?;
        trace!(world, "host {} begins #{}: {:?}", self.id, entry.lsn, entry.statements());
        world.ledger.borrow_mut().note_beginning(&entry);
        self.flush();
        world.tempt_fate(self.id);
        if !is_committed.value().await {
            return Err(failure("the transaction is rolled back"));
        } else if !world.faults.has_jobs && world.misfortune(world.faults.failed_write_percent / 2)
        {
            trace!(world, "host {} reports an error for #{} all the same", self.id, entry.lsn);
            return Err(failure("a trigger has failed after the commit"));
        }
        Ok(())
    }
}
