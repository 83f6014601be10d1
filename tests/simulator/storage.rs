//! A storage instance: its role, a new master's catch-up, users' writes, and changes of `_bucket`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use vshard::bucket::BucketId;
use vshard::bucket::state::{Record, References, Status, check_change};
use vshard::config::ReplicasetId;
use vshard::routing::retry::Failure;

use crate::bugs::Bug;
use crate::destination::Intake;
use crate::invariants::Row;
use crate::replication::{Change, Disk, covers};
use crate::scheduler::{Host, MS, SECOND, Time};
use crate::world::{SEATS, trace};

/// For one call between storages, or one wait for replicas.
pub const TIMEOUT: Time = SECOND;

#[derive(Default)]
pub struct Storage {
    pub disk: Disk,
    pub memory: Memory,
    /// `box.cfg.read_only` is off, which in an auto replicaset makes it master.
    pub is_writable: bool,
    pub term: u64,
    pub lagging_until: Time,
}

/// What a crash loses.
#[derive(Default)]
pub struct Memory {
    pub is_master: bool,
    /// Changes with the role, so that a task can tell that it was master without a break.
    pub reign: u32,
    pub is_caught_up: bool,
    pub wal: VecDeque<Vec<Change>>,
    pub written: usize,
    pub appliers: [bool; SEATS],
    writes: BTreeMap<BucketId, u32>,
    /// Buckets that a transfer from here has claimed.
    pub outgoing: BTreeSet<BucketId>,
    pub intakes: BTreeMap<u64, Intake>,
    /// The generation of each deleted record, and when it was deleted.
    pub deleted: BTreeMap<BucketId, (u64, Time)>,
    /// The serial of the rebalancer's task, if it runs here.
    pub rebalancer: Option<u64>,
    /// The replicasets whose masters decide whether the rebalancer runs here.
    pub watched: Vec<usize>,
    pub has_routes: bool,
}

impl Storage {
    pub fn references(&self, bucket: BucketId) -> References {
        References { reads: 0, writes: self.memory.writes.get(&bucket).copied().unwrap_or(0) }
    }

    pub fn status(&self, bucket: BucketId) -> Option<Status> {
        self.disk.records.get(&bucket).map(|record| record.status)
    }

    fn uncommitted(&self) -> impl Iterator<Item = BucketId> {
        self.memory.wal.iter().flatten().filter_map(|change| match change {
            Change::Record(bucket, _) => Some(*bucket),
            _ => None,
        })
    }

    /// The record as a reader finds it: memtx shows a change before it is committed.
    pub fn visible_record(&self, bucket: BucketId) -> Option<&Record> {
        let newest = self.memory.wal.iter().flatten().rev().find_map(|change| match change {
            Change::Record(changing, record) if *changing == bucket => Some(record.as_ref()),
            _ => None,
        });
        newest.unwrap_or(self.disk.records.get(&bucket))
    }

    pub fn is_busy(&self, bucket: BucketId) -> bool {
        self.memory.outgoing.contains(&bucket)
            || self.memory.intakes.values().any(|intake| intake.buckets.contains(&bucket))
            || self.uncommitted().any(|changing| changing == bucket)
    }

    pub fn may_send(&self, bucket: BucketId) -> bool {
        self.status(bucket) == Some(Status::Active) && !self.is_busy(bucket)
    }

    pub fn rules(&self, reign: u32) -> bool {
        self.memory.is_caught_up && self.memory.reign == reign
    }
}

impl Host {
    /// The reign of a master that has caught up. No other instance may deal with buckets.
    pub fn reign(&self) -> Result<u32, Failure> {
        let memory = &self.storage().memory;
        if memory.is_caught_up { Ok(memory.reign) } else { Err(Failure::NotMaster) }
    }

    /// Follows a start, a new config or a change of `read_only`.
    pub fn take_role(&self) {
        if self.world().scheduler.processes[self.id].is_down {
            return;
        }
        let fixed = self.edition().fixed_masters[self.replicaset()];
        let is_master = fixed.map_or(self.storage().is_writable, |master| master == self.id);
        if is_master != self.storage().memory.is_master {
            trace!(self.world(), "host {} is master: {is_master}", self.id);
            let reign = {
                let memory = &mut self.storage().memory;
                (memory.is_master, memory.is_caught_up) = (is_master, false);
                memory.reign += 1;
                memory.reign
            };
            self.announce_role();
            if is_master {
                self.spawn(move |master| master.catch_up(reign));
            }
        }
        self.place_rebalancer();
        self.notify();
    }

    async fn catch_up(self, reign: u32) {
        let (mut heard, mut serial) = (BTreeSet::new(), self.edition().serial);
        let mut pause = 10 * MS;
        while !self.has(Bug::NoCatchUp) {
            // An instance that has left the config may have passed on more since the others spoke.
            if serial != self.edition().serial && !self.has(Bug::AnswersOutliveConfig) {
                serial = self.edition().serial;
                heard.clear();
            }
            let Some(peer) = self.world().replicas(self.id).find(|peer| !heard.contains(peer))
            else {
                break;
            };
            let answer = self.call(peer, TIMEOUT, async |peer| {
                let bug = peer.world().bug;
                let counts = |change: &Change| match change {
                    Change::Write(..) => false,
                    Change::Record(..) => bug != Some(Bug::RecordsInFlightIgnored),
                    Change::Copy(..) | Change::Delete(..) => bug != Some(Bug::RowsInFlightIgnored),
                };
                // A vclock leaves out what is on its way to the disk.
                let storage = peer.storage();
                let is_writing = storage.memory.wal.iter().flatten().any(counts);
                let is_final = !storage.memory.is_master && !is_writing;
                is_final.then_some(storage.disk.vclock).ok_or(Failure::Unavailable)
            });
            let is_applied = match answer.await {
                Ok(vclock) => {
                    let id = self.id;
                    self.until(TIMEOUT, |world| covers(world.storages[id].disk.vclock, vclock))
                        .await
                }
                Err(_) => false,
            };
            if is_applied {
                heard.insert(peer);
            } else {
                self.sleep(pause).await;
                pause = (pause * 2).min(500 * MS);
            }
            if self.storage().memory.reign != reign {
                return;
            }
        }
        if self.storage().memory.reign == reign {
            trace!(self.world(), "host {} has caught up", self.id);
            self.storage().memory.is_caught_up = true;
            self.recover(reign).await;
        }
    }

    /// A user's write. It holds a reference while it runs, and outlives a loss of the role.
    pub async fn write(&self, bucket: BucketId, row: Row) -> Result<(), Failure> {
        if !self.storage().memory.is_master {
            return Err(Failure::NotMaster);
        }
        if !self.storage().status(bucket).is_some_and(Status::is_writable) {
            return Err(Failure::WrongBucket);
        }
        *self.storage().memory.writes.entry(bucket).or_default() += 1;
        self.tempt_fate();
        let duration = self.world().write_duration();
        self.sleep(duration).await;
        self.commit(vec![Change::Write(bucket, row)]).await;
        *self.storage().memory.writes.entry(bucket).or_default() -= 1;
        self.replicate();
        Ok(())
    }

    pub async fn drain(&self, buckets: &[BucketId], timeout: Time) -> bool {
        self.until(timeout, |world| {
            buckets.iter().all(|bucket| world.storages[self.id].references(*bucket).writes == 0)
        })
        .await
    }

    /// Brings buckets to `goal` in one transaction.
    pub async fn turn(
        &self,
        reign: u32,
        buckets: &[BucketId],
        goal: Status,
        peer: Option<&ReplicasetId>,
    ) -> Result<(), Failure> {
        let mut changes = Vec::new();
        for &bucket in buckets {
            let storage = self.storage();
            let mut last = storage.disk.records.get(&bucket).ok_or(Failure::Other)?.clone();
            for next in last.path_to(goal, peer).ok_or(Failure::Other)? {
                check_change(Some(&last), Some(&next), storage.references(bucket))
                    .map_err(|_| Failure::Other)?;
                changes.push(Change::Record(bucket, Some(next.clone())));
                last = next;
            }
        }
        self.change(reign, changes).await
    }

    /// Commits what only a master that has caught up may write.
    pub async fn change(&self, reign: u32, changes: Vec<Change>) -> Result<(), Failure> {
        if !self.storage().rules(reign) {
            return Err(Failure::NotMaster);
        }
        let is_changing = |bucket| self.storage().uncommitted().any(|other| other == bucket);
        if changes.iter().any(|c| matches!(c, Change::Record(bucket, _) if is_changing(*bucket))) {
            return Err(Failure::Other);
        }
        self.tempt_fate();
        let fails = self.world().disk_fails();
        // A write that reports a failure may have taken effect.
        if !fails || self.world().rng.bool() {
            self.commit(changes).await;
        }
        if fails { Err(Failure::Other) } else { Ok(()) }
    }
}
