//! What must hold at every moment, and what must come to hold once faults stop.

use std::collections::BTreeMap;

use vshard::bucket::BucketId;
use vshard::bucket::state::Record;
use vshard::bucket::transfer::Step;
use vshard::rebalancer::balance::Loads;
use vshard::rebalancer::plan::plan;

use crate::replication::Change;
use crate::scheduler::HostId;
use crate::world::{SEATS, World, replicaset_id, trace};

/// Each write inserts a row with a number of its own.
pub type Row = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// No two replicasets have a bucket writable, on any instance: each may become master.
    OneOwner,
    /// Every change of `_bucket` is one that replicas accept.
    AcceptedChanges,
    NoWriteTwice,
    /// The rest hold once faults stop. The owner has every row that was written, but for those
    /// that were on one instance only when it was lost for good.
    NoRowLost,
    /// Every bucket has an owner, and nothing of it is left elsewhere.
    BucketsSettle,
    TrueMasters,
    OneRebalancer,
    Balance,
    WritesSucceed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub text: String,
}

/// How often each kind of thing happened.
pub type Counts = BTreeMap<String, u64>;

pub struct Ledger {
    /// For each bucket, the instances on which it is writable.
    owners: Vec<Vec<HostId>>,
    /// For each row: its bucket, once it is written.
    rows: Vec<Option<BucketId>>,
    /// Rows that were lost with the only instance that had them.
    forfeited: Vec<Row>,
    pub counts: Counts,
}

impl Ledger {
    pub fn new(bucket_count: u32) -> Self {
        let owners = vec![Vec::new(); bucket_count as usize + 1];
        Self { owners, rows: Vec::new(), forfeited: Vec::new(), counts: Counts::new() }
    }

    pub fn new_row(&mut self) -> Row {
        self.rows.push(None);
        self.rows.len() as Row - 1
    }

    pub fn count(&mut self, what: &str, times: usize) {
        match self.counts.get_mut(what) {
            Some(count) => *count += times as u64,
            None => _ = self.counts.insert(what.to_owned(), times as u64),
        }
    }

    pub fn count_transfer(&mut self, failed_at: Option<Step>, buckets: usize) {
        match failed_at {
            None => self.count("buckets moved", buckets),
            Some(step) => self.count(&format!("transfers broken at {step:?}"), 1),
        }
    }
}

fn require(holds: bool, invariant: Invariant, text: impl Fn() -> String) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation { invariant, text: text() }) }
}

impl World {
    pub fn violate(&mut self, invariant: Invariant, text: String) {
        trace!(self, "VIOLATION: {text}");
        self.violation.get_or_insert(Violation { invariant, text });
    }

    pub fn note_record(&mut self, host: HostId, bucket: BucketId, record: Option<&Record>) {
        let owners = &mut self.ledger.owners[bucket as usize];
        owners.retain(|owner| *owner != host);
        if record.is_some_and(|record| record.status.is_writable()) {
            owners.push(host);
            if let Some(other) = owners.iter().find(|owner| **owner / SEATS != host / SEATS) {
                let text = format!("bucket {bucket} is writable on hosts {other} and {host}");
                self.violate(Invariant::OneOwner, text);
            }
        }
    }

    pub fn note_write(&mut self, host: HostId, bucket: BucketId, row: Row) {
        trace!(self, "host {host} writes row {row} in bucket {bucket}");
        self.ledger.count("writes", 1);
        if self.ledger.rows[row as usize].replace(bucket).is_some() {
            self.violate(Invariant::NoWriteTwice, format!("row {row} is written twice"));
        }
    }

    /// An instance is gone for good. Users' writes that only it had are excused; the rows that
    /// a transfer brought it are not.
    pub fn note_loss(&mut self, host: HostId, survivors: &[HostId]) {
        self.ledger.owners.iter_mut().for_each(|owners| owners.retain(|owner| *owner != host));
        for transaction in &self.storages[host].disk.log {
            let has_it = |peer: &HostId| {
                self.storages[*peer].disk.vclock[transaction.origin] >= transaction.lsn
            };
            if let [Change::Write(_, row)] = transaction.changes[..]
                && !survivors.iter().any(has_it)
            {
                self.ledger.forfeited.push(row);
            }
        }
    }

    /// Whether the cluster has come to rest as it should.
    pub fn check_rest(&mut self) -> Result<(), Violation> {
        let edition = self.newest();
        let hosts = || edition.members.iter().flatten().copied();
        for r in edition.replicasets() {
            for router in self.router_hosts() {
                let (found, leader) = (self.master_of(router, r), self.leaders[r]);
                require(found == Some(leader), Invariant::TrueMasters, || {
                    format!("router {router} takes {found:?} for master, not {leader}")
                })?;
            }
        }
        let rebalancers = hosts().filter(|&host| self.storages[host].memory.rebalancer.is_some());
        let rebalancers: Vec<_> = rebalancers.collect();
        require(rebalancers.len() == 1, Invariant::OneRebalancer, || {
            format!("rebalancers run on hosts {rebalancers:?}")
        })?;

        for host in hosts() {
            let (disk, leader) = (&self.storages[host].disk, self.leaders[host / SEATS]);
            let stray = disk.rows.iter().find(|(bucket, _)| !disk.records.contains_key(bucket));
            let is_current = disk.vclock == self.storages[leader].disk.vclock;
            let is_settled = disk.unsettled.is_empty() && stray.is_none() && is_current;
            require(is_settled, Invariant::BucketsSettle, || {
                format!(
                    "host {host} has unsettled buckets {:?}, stray row {stray:?}",
                    disk.unsettled
                )
            })?;
        }
        let mut loads = Loads::new();
        for r in edition.replicasets() {
            let load = self.storages[self.leaders[r]].load();
            require(load.is_some(), Invariant::Balance, || format!("r{r} is still sending"))?;
            loads.extend(load.map(|load| (replicaset_id(r), load)));
        }
        let orphan = (1..self.ledger.owners.len()).find(|&b| self.ledger.owners[b].is_empty());
        require(orphan.is_none(), Invariant::BucketsSettle, || format!("no one has {orphan:?}"))?;
        let moves = plan(&edition.config, &loads).moves;
        require(moves.is_empty(), Invariant::Balance, || format!("{moves:?} are still to be made"))
    }

    pub fn check_rows(&self) -> Result<(), Violation> {
        for (row, bucket) in (0..).zip(&self.ledger.rows) {
            let Some(bucket) = bucket.filter(|_| !self.ledger.forfeited.contains(&row)) else {
                continue;
            };
            for &owner in &self.ledger.owners[bucket as usize] {
                let has_row = self.storages[owner].disk.rows.contains(&(bucket, row));
                require(has_row, Invariant::NoRowLost, || {
                    format!("host {owner} has bucket {bucket} without row {row}")
                })?;
            }
        }
        Ok(())
    }
}
