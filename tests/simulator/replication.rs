//! Tarantool's part: a log on each instance, and asynchronous replication in a full mesh.

use std::collections::{BTreeMap, BTreeSet};

use vshard::bucket::BucketId;
use vshard::bucket::state::{Record, check_change};

use crate::invariants::{Invariant, Row};
use crate::scheduler::{Host, HostId, MS, Time};
use crate::world::{SEATS, World, trace};

pub type Vclock = [u32; SEATS];

pub fn covers(ours: Vclock, theirs: Vclock) -> bool {
    ours.iter().zip(theirs).all(|(ours, theirs)| *ours >= theirs)
}

#[derive(Clone, Debug)]
pub enum Change {
    Record(BucketId, Option<Record>),
    /// A user's row.
    Write(BucketId, Row),
    /// A row that a transfer brought.
    Copy(BucketId, Row),
    Delete(BucketId, Row),
}

#[derive(Clone)]
pub struct Transaction {
    pub origin: usize,
    pub lsn: u32,
    pub changes: Vec<Change>,
}

/// What outlives a crash.
#[derive(Default)]
pub struct Disk {
    pub log: Vec<Transaction>,
    pub vclock: Vclock,
    pub records: BTreeMap<BucketId, Record>,
    /// The buckets whose records are neither `active` nor `pinned`.
    pub unsettled: BTreeSet<BucketId>,
    pub rows: BTreeSet<(BucketId, Row)>,
    /// How much of each peer's log has been read.
    read: [usize; SEATS],
}

impl Disk {
    pub fn rows_of(&self, bucket: BucketId) -> impl Iterator<Item = Row> {
        self.rows.range((bucket, 0)..(bucket + 1, 0)).map(|(_, row)| *row)
    }
}

impl World {
    pub fn apply(&mut self, host: HostId, change: &Change) {
        let storage = &mut self.storages[host];
        match *change {
            Change::Write(bucket, row) | Change::Copy(bucket, row) => {
                storage.disk.rows.insert((bucket, row));
            }
            Change::Delete(bucket, row) => _ = storage.disk.rows.remove(&(bucket, row)),
            Change::Record(bucket, ref new) => {
                let old = match new {
                    Some(record) => storage.disk.records.insert(bucket, record.clone()),
                    None => storage.disk.records.remove(&bucket),
                };
                if new.as_ref().is_some_and(|record| !record.status.is_writable()) {
                    storage.disk.unsettled.insert(bucket);
                } else {
                    storage.disk.unsettled.remove(&bucket);
                }
                if let (Some(old), None) = (&old, new) {
                    storage.memory.deleted.insert(bucket, (old.generation, self.scheduler.now));
                }
                self.note_record(host, bucket, new.as_ref());
            }
        }
    }

    fn append(&mut self, host: HostId, transaction: Transaction) {
        for change in &transaction.changes {
            if let Change::Record(bucket, new) = change {
                let storage = &self.storages[host];
                let old = storage.disk.records.get(bucket);
                let verdict = check_change(old, new.as_ref(), storage.references(*bucket));
                if transaction.origin == host % SEATS {
                    trace!(self, "host {host} records bucket {bucket} as {new:?}");
                }
                // A replica stops replicating at such a change.
                if let Err(error) = verdict {
                    let text = format!("host {host} refuses a change of bucket {bucket}: {error}");
                    self.violate(Invariant::AcceptedChanges, text);
                }
            }
            if let Change::Write(bucket, row) = change
                && transaction.origin == host % SEATS
            {
                self.note_write(host, *bucket, *row);
            }
            self.apply(host, change);
        }
        let disk = &mut self.storages[host].disk;
        disk.vclock[transaction.origin] = transaction.lsn;
        disk.log.push(transaction);
    }

    pub fn replicas_have(&self, host: HostId, vclock: Vclock) -> bool {
        self.replicas(host).all(|peer| covers(self.storages[peer].disk.vclock, vclock))
    }
}

impl Host {
    /// Writes one transaction. Until it returns it is in no vclock, and a crash loses it.
    pub async fn commit(&self, changes: Vec<Change>) {
        self.storage().memory.wal.push_back(changes);
        // The log keeps the order of submission, whoever wakes first.
        let ticket = {
            let memory = &self.storage().memory;
            memory.written + memory.wal.len()
        };
        self.pause().await;
        while self.storage().memory.written < ticket {
            let changes =
                self.storage().memory.wal.pop_front().expect("the ticket is in the queue");
            self.storage().memory.written += 1;
            let origin = self.id % SEATS;
            let lsn = self.storage().disk.vclock[origin] + 1;
            self.world().append(self.id, Transaction { origin, lsn, changes });
        }
        self.replicate();
    }

    /// Waits until every replica has all that this instance has now.
    pub async fn await_replicas(&self, timeout: Time) -> bool {
        let vclock = self.storage().disk.vclock;
        self.until(timeout, |world| world.replicas_have(self.id, vclock)).await
    }

    /// Starts whichever streams of this replicaset have something to carry.
    pub fn replicate(&self) {
        let seats = self.replicaset() * SEATS..(self.replicaset() + 1) * SEATS;
        for to in seats.clone() {
            self.at(to).notify();
            for from in seats.clone() {
                let mut world = self.world();
                let is_up = |host: HostId| !world.scheduler.processes[host].is_down;
                let vclock = |host: HostId| world.storages[host].disk.vclock;
                if !covers(vclock(to), vclock(from)) && is_up(from) && is_up(to) {
                    let is_running = &mut world.storages[to].memory.appliers[from % SEATS];
                    if !std::mem::replace(is_running, true) {
                        let crashes = world.scheduler.processes[from].crashes;
                        drop(world);
                        self.at(to).spawn(move |replica| replica.apply_from(from, crashes));
                    }
                }
            }
        }
    }

    async fn apply_from(self, from: HostId, crashes: u32) {
        let (seat, sent) = (from % SEATS, self.world().storages[from].disk.log.len());
        let frozen_until = self.world().scheduler.processes[from].frozen_until;
        let arrival = self.world().arrival(from, self.id).max(frozen_until);
        let arrival = arrival.max(self.storage().lagging_until + MS);
        self.sleep(arrival.saturating_sub(self.now())).await;
        if self.world().scheduler.processes[from].crashes == crashes {
            let world = &mut *self.world();
            // A stream may be cut anywhere, so sometimes only a part arrives at a time.
            let is_cut = world.faults.are_on && world.rng.bool();
            for position in world.storages[self.id].disk.read[seat]..sent {
                world.storages[self.id].disk.read[seat] = position + 1;
                let transaction = &world.storages[from].disk.log[position];
                if transaction.lsn > world.storages[self.id].disk.vclock[transaction.origin] {
                    world.append(self.id, transaction.clone());
                    if is_cut && world.rng.bool() {
                        break;
                    }
                }
            }
        }
        self.storage().memory.appliers[seat] = false;
        self.replicate();
    }
}
