//! `_bucket` as the protocols use it: who is working on which bucket, what changes, and why a
//! bucket refuses a call.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use super::error::refusal;
use super::host::{Change, Host, Time};
use super::role::Reign;
use super::wait::{Finally, Wait};
use super::{Error, Result, Storage};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, References, Status, check_change};
use crate::config::ReplicasetId;

/// A deleted record is remembered for this long at least, and twice as long at most.
const MEMORY_TIME: Time = 60.0;

#[derive(Default)]
pub struct Records {
    claimed: RefCell<BTreeSet<BucketId>>,
    /// The newer records first.
    deleted: RefCell<[BTreeMap<BucketId, Record>; 2]>,
    rotated_at: Cell<Time>,
    /// Grows with each change, and at the end of each transaction.
    pub(super) version: Cell<u64>,
    /// Grows with each step of a transfer that arrives by replication.
    pub(super) foreign_moves: Cell<u64>,
    /// The protocols' transactions that have not ended.
    pub(super) writes: Cell<u32>,
}

impl<H: Host> Storage<H> {
    /// Judges a change of `_bucket` that a user or a protocol makes on this instance: the old
    /// record and the new, unless one of them could not be read.
    pub fn check_change(
        &self,
        id: BucketId,
        records: Option<(Option<&Record>, Option<&Record>)>,
        references: References,
    ) -> Result {
        let reason = "its status or generation is not one that a bucket can have";
        let (old, new) = records.ok_or_else(|| refusal!(BucketInvalidUpdate, id, reason))?;
        check_change(old, new, references)
            .map_err(|reason| refusal!(BucketInvalidUpdate, id, reason.to_string()))
    }

    /// The host tells of each statement on `_bucket`.
    pub fn note_change(
        &self,
        id: BucketId,
        old: Option<&Record>,
        new: Option<&Record>,
        is_replicated: bool,
    ) {
        let records = &self.records;
        let is_writable = |record: Option<&Record>| record.is_some_and(|r| r.status.is_writable());
        records.version.update(|version| version + 1);
        self.sizes.note_change(id, new.map(|record| record.status));
        if is_replicated && !(is_writable(old) && is_writable(new)) {
            records.foreign_moves.update(|moves| moves + 1);
        }
        let step = (old.map(|record| record.status), new.map(|record| record.status));
        if is_replicated
            && matches!(step, (_, Some(Status::Readonly)) | (None, Some(Status::Receiving)))
        {
            self.survivors.note_foreign_transfer(self.host.now());
        }
        self.fence(id, step.1);
        self.recovery.note_change(id, is_replicated);
        self.collector.note_change(id);
        self.late_writes.note_change(id, step.0, step.1);
        // A record that names no peer was dropped by force: its generation is no transfer's.
        if let (Some(old), None) = (old.filter(|old| old.destination.is_some()), new) {
            self.forget_old_deletions();
            records.deleted.borrow_mut()[0].insert(id, old.clone());
        }
    }

    /// A transaction on `_bucket` has ended, or a locked bucket has been let go.
    pub fn note_buckets(&self, has_changed: bool) {
        self.records.version.update(|version| version + 1);
        self.lift_fences();
        self.changed.announce();
        self.turns.changed.announce();
        // A service that its own rolled-back transaction woke would try again with no pause.
        if has_changed {
            self.recovery.service.wake();
            self.collector.service.wake();
        }
    }

    fn forget_old_deletions(&self) {
        let age = self.host.now() - self.records.rotated_at.get();
        if age > MEMORY_TIME {
            let [newer, _] = self.records.deleted.take();
            let kept = if age < 2.0 * MEMORY_TIME { newer } else { BTreeMap::new() };
            self.records.deleted.replace([BTreeMap::new(), kept]);
            self.records.rotated_at.set(self.host.now());
        }
    }

    /// The record that a bucket had when it was deleted after a transfer, if that was lately.
    pub(super) fn deleted(&self, id: BucketId) -> Option<Record> {
        self.forget_old_deletions();
        self.records.deleted.borrow().iter().find_map(|records| records.get(&id)).cloned()
    }

    pub(super) fn status(&self, id: BucketId) -> Option<Status> {
        self.host.record(id).map(|record| record.status)
    }

    pub(super) fn has_any(&self, is_wanted: impl Fn(Status) -> bool) -> bool {
        Status::ALL.into_iter().any(|s| is_wanted(s) && !self.host.list(s, 1).is_empty())
    }

    /// A transfer is working on the bucket, or a change of its record is not committed yet.
    pub fn is_busy(&self, id: BucketId) -> bool {
        self.records.claimed.borrow().contains(&id) || self.host.is_pending(Some(id))
    }

    /// Keeps recovery, the collector and other transfers off the buckets until it is dropped.
    pub(super) fn claim(&self, ids: &[BucketId]) -> Result<impl Drop + use<H>> {
        if let Some(&id) = ids.iter().find(|id| self.records.claimed.borrow().contains(id)) {
            return Err(refusal!(WrongBucket, id, "a transfer is working on it"));
        }
        self.records.claimed.borrow_mut().extend(ids);
        let (storage, ids) = (self.handle(), ids.to_vec());
        Ok(Finally(move || {
            ids.iter().for_each(|id| _ = storage.records.claimed.borrow_mut().remove(id));
            storage.note_buckets(true);
        }))
    }

    /// Why a bucket whose record does not allow a call refuses it.
    pub fn refusal(&self, id: BucketId, is_write: bool) -> Error {
        if let Err(refusal) = self.check_not_withheld(id) {
            return refusal;
        }
        let Some(Record { status, destination, .. }) = self.host.record(id) else {
            let destination = self.deleted(id).and_then(|record| record.destination);
            return refusal!(WrongBucket, id, "it is not here", destination.as_ref());
        };
        // A record that allows the call is not committed yet.
        if status.is_writable() || status.is_moving() && is_write {
            return refusal!(TransferIsInProgress, id, destination.as_ref());
        }
        refusal!(WrongBucket, id, format!("it is '{status}'"), destination.as_ref())
    }

    /// Fails unless this instance is master, and the bucket's record allows writes.
    pub(super) fn check_writable(&self, id: BucketId) -> Result {
        if !self.status(id).is_some_and(Status::is_writable) {
            return Err(self.refusal(id, true));
        }
        self.check_not_withheld(id)?;
        if self.standing().takes_writes { Ok(()) } else { Err(self.not_master()) }
    }

    /// The writes that take buckets to a status through each one on the way. crud watches for
    /// these replaces. `peer` is the destination, if a transfer begins on the way.
    pub(super) fn path(
        &self,
        ids: &[BucketId],
        goal: Status,
        peer: Option<&ReplicasetId>,
    ) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for &id in ids {
            let record =
                self.host.record(id).ok_or_else(|| refusal!(WrongBucket, id, "it is not here"))?;
            let path = record.path_to(goal, peer).ok_or_else(|| {
                let reason = format!("it is '{}', and cannot become '{goal}'", record.status);
                refusal!(WrongBucket, id, reason, record.destination.as_ref())
            })?;
            changes.extend(path.into_iter().map(|record| Change::Replace { id, record }));
        }
        Ok(changes)
    }

    /// One transaction, if this instance has been master all through `reign`. Whoever needs more
    /// than an heir's custody has checked for authority, which lasts as long as the reign.
    pub(super) async fn change(&self, reign: Reign, changes: Vec<Change>) -> Result {
        self.check_custody(reign)?;
        if changes.is_empty() { Ok(()) } else { self.write(self.host.commit(changes)).await }
    }

    pub(super) async fn turn(
        &self,
        reign: Reign,
        ids: &[BucketId],
        goal: Status,
        peer: Option<&ReplicasetId>,
    ) -> Result {
        self.check_custody(reign)?;
        self.change(reign, self.path(ids, goal, peer)?).await
    }

    /// Like `change`, for the step of a transfer that `check_untouched` then guards.
    pub(super) async fn stake(
        &self,
        reign: Reign,
        ids: &[BucketId],
        changes: Vec<Change>,
    ) -> Result {
        let foreign_moves = self.records.foreign_moves.get();
        self.change(reign, changes).await?;
        let is_alone = reign == self.reign() && foreign_moves == self.records.foreign_moves.get();
        self.recovery.set_own(ids, is_alone);
        Ok(())
    }

    /// Counts a transaction while it runs.
    pub(super) async fn write<T>(&self, transaction: impl Future<Output = T>) -> T {
        let count = &self.records.writes;
        count.update(|count| count + 1);
        let _end = Finally(|| {
            count.update(|count| count - 1);
            self.changed.announce();
        });
        transaction.await
    }

    /// Fails unless the records are as this reign's transfer left them. After a wait for the
    /// replicas, that shows that no heir has settled the transfer meanwhile.
    pub(super) fn check_untouched(&self, reign: Reign, ids: &[BucketId]) -> Result {
        self.check_authority(reign)?;
        let is_touched = |&&id: &&BucketId| !self.recovery.is_own(id);
        let reason = "its record or its replicaset has changed meanwhile";
        ids.iter().find(is_touched).map_or(Ok(()), |&id| Err(refusal!(WrongBucket, id, reason)))
    }

    /// Waits for the writes to locked buckets to end. Returns the buckets that still have some.
    pub(super) async fn drain(&self, ids: &[BucketId], deadline: Time) -> Vec<BucketId> {
        let mut held = ids.to_vec();
        let are_free = || {
            held.retain(|&id| self.host.references(id).writes > 0);
            // Nobody announces the end of a write to a bucket that a new master has unlocked.
            held.is_empty()
                || held.iter().any(|&id| self.status(id).is_some_and(Status::is_writable))
        };
        self.host.until(&self.changed, deadline, are_free).await;
        held
    }
}

/// Records a bucket that is about to arrive.
pub fn admission(id: BucketId, source: Option<&ReplicasetId>, generation: u64) -> Change {
    let record = Record { status: Status::Receiving, destination: source.cloned(), generation };
    Change::Insert { id, record }
}
