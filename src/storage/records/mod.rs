//! `_bucket` as the protocols use it: who is working on which bucket, what changes, and why a
//! bucket refuses a call.

mod digest;
pub mod fence;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use self::digest::Digest;
use crate::bucket::BucketId;
use crate::bucket::state::{Record, References, Status, check_change};
use crate::config::ReplicasetId;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::KnownRecords;
use crate::storage::context::service::Service;
use crate::storage::context::{Context, This};
use crate::storage::host::{Change, RecordStore, Replication, RoleControl};
use crate::storage::role::{Epoch, Role};

/// A deleted record is remembered for this long at least, and twice as long at most.
const MEMORY_TIME: Duration = seconds(60.0);

/// Recovery leaves a bucket alone for this long after a chunk, since the next is on its way.
const NEXT_CHUNK_TIME: Duration = seconds(1.0);

/// The parts that keep buckets from taking calls, whatever their records say.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Withholder {
    TakeOver,
    Comparison,
    Repair,
}

pub struct Records<H: RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    claimed: RefCell<BTreeSet<BucketId>>,
    /// The newer records first.
    deleted: RefCell<[BTreeMap<BucketId, Record>; 2]>,
    rotated_at: Cell<Instant>,
    /// Grows with each change, and at the end of each transaction.
    pub version: Cell<u64>,
    /// Grows with each step of a transfer that arrives by replication.
    pub foreign_moves: Cell<u64>,
    /// It is kept from its first use on, with the version for which it is right.
    digest: RefCell<Option<(u64, Digest)>>,
    /// The protocols' transactions that have not ended.
    writes: Cell<u32>,
    /// Buckets whose present record a transfer of this epoch wrote, with the replicaset as it is.
    own: RefCell<BTreeSet<BucketId>>,
    /// When the last chunk of each bucket that arrives from upstream's storage was stored.
    heard_at: RefCell<BTreeMap<BucketId, Instant>>,
    /// Buckets that have left although their records do not say so yet, with their refusals.
    withheld: RefCell<BTreeMap<(BucketId, Withholder), Error>>,
    /// The refusal of all other buckets, while the instance serves none.
    closed: RefCell<Option<Error>>,
    /// Buckets whose rows take no write from a call that holds them.
    pub(super) fenced: RefCell<BTreeSet<BucketId>>,
    /// The services that look at the records again after each change.
    watchers: RefCell<Vec<Rc<Service>>>,
}

impl<H: RecordStore + Replication + RoleControl> Records<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            claimed: RefCell::default(),
            deleted: RefCell::default(),
            rotated_at: Cell::default(),
            version: Cell::default(),
            foreign_moves: Cell::default(),
            digest: RefCell::default(),
            writes: Cell::default(),
            own: RefCell::default(),
            heard_at: RefCell::default(),
            withheld: RefCell::default(),
            closed: RefCell::default(),
            fenced: RefCell::default(),
            watchers: RefCell::default(),
        })
    }

    /// Judges a change of `_bucket` that a user or a protocol makes on this instance: the old
    /// record and the new, unless one of them could not be read.
    pub fn check_change(
        &self,
        id: BucketId,
        records: Option<(Option<&Record>, Option<&Record>)>,
        references: References,
    ) -> Result {
        let reason = "its status or generation is not one that a bucket can have";
        let (old, new) = records
            .ok_or_else(|| Error::BucketInvalidUpdate { bucket_id: id, reason: reason.into() })?;
        check_change(old, new, references).map_err(|reason| Error::BucketInvalidUpdate {
            bucket_id: id,
            reason: reason.to_string(),
        })
    }

    /// The host tells of each statement on `_bucket`.
    pub fn note_statement(
        &self,
        id: BucketId,
        old: Option<&Record>,
        new: Option<&Record>,
        is_replicated: bool,
    ) {
        let is_writable = |record: Option<&Record>| record.is_some_and(|r| r.status.is_writable());
        self.version.update(|version| version + 1);
        if is_replicated && !(is_writable(old) && is_writable(new)) {
            self.foreign_moves.update(|moves| moves + 1);
        }
        self.digest.borrow_mut().iter_mut().for_each(|(_, it)| it.note_statement(id, old));
        self.fence(id, new.map(|record| record.status));
        self.set_own(&[id], false);
        // A record that names no peer was dropped by force: its generation is no transfer's.
        if let (Some(old), None) = (old.filter(|old| old.destination.is_some()), new) {
            self.forget_old_deletions();
            self.deleted.borrow_mut()[0].insert(id, old.clone());
        }
    }

    /// A transaction on `_bucket` has ended, or a locked bucket has been let go.
    pub fn note_buckets(&self, has_changed: bool) {
        self.version.update(|version| version + 1);
        self.lift_fences();
        self.context.changed.announce();
        self.context.unblocked.announce();
        // A service that its own rolled-back transaction woke would try again with no pause.
        if has_changed {
            self.watchers.borrow().iter().for_each(|service| service.wake());
        }
    }

    fn forget_old_deletions(&self) {
        let age = self.host.now() - self.rotated_at.get();
        if age > MEMORY_TIME {
            let [newer, _] = self.deleted.take();
            let kept = if age < 2 * MEMORY_TIME { newer } else { BTreeMap::new() };
            self.deleted.replace([BTreeMap::new(), kept]);
            self.rotated_at.set(self.host.now());
        }
    }

    /// The record that a bucket had when it was deleted after a transfer, if that was lately.
    pub fn deleted(&self, id: BucketId) -> Option<Record> {
        self.forget_old_deletions();
        self.deleted.borrow().iter().find_map(|records| records.get(&id)).cloned()
    }

    pub fn status(&self, id: BucketId) -> Result<Option<Status>> {
        Ok(self.host.record(id)?.map(|record| record.status))
    }

    /// Those of the buckets whose status, or lack of a record, is wanted.
    pub fn select(
        &self,
        ids: &[BucketId],
        is_wanted: impl Fn(Option<Status>) -> bool,
    ) -> Result<Vec<BucketId>> {
        let pick =
            |&id: &BucketId| self.status(id).map(|it| is_wanted(it).then_some(id)).transpose();
        ids.iter().filter_map(pick).collect()
    }

    pub fn has_any(&self, is_wanted: impl Fn(Status) -> bool) -> Result<bool> {
        Ok(!self.host.list_by(is_wanted, 1)?.is_empty())
    }

    /// A transfer is working on the bucket, or a change of its record is not committed yet.
    pub fn is_busy(&self, id: BucketId) -> bool {
        self.claimed.borrow().contains(&id) || self.host.is_pending(Some(id))
    }

    /// Keeps recovery, the collector and other transfers off the buckets until it is dropped.
    pub fn claim(&self, ids: &[BucketId]) -> Result<impl Drop + use<H>> {
        if let Some(&id) = ids.iter().find(|id| self.claimed.borrow().contains(id)) {
            return Err(Error::WrongBucket {
                bucket_id: id,
                reason: "a transfer is working on it".into(),
                destination: None,
            });
        }
        self.claimed.borrow_mut().extend(ids);
        let (this, ids) = (self.this.get(), ids.to_vec());
        Ok(Finally(move || {
            ids.iter().for_each(|id| _ = this.claimed.borrow_mut().remove(id));
            this.note_buckets(true);
        }))
    }

    /// Why a bucket whose record does not allow a call refuses it.
    pub fn refusal(&self, id: BucketId, is_write: bool) -> Error {
        if let Err(refusal) = self.check_not_withheld(id) {
            return refusal;
        }
        let record = match self.host.record(id) {
            Ok(record) => record,
            Err(error) => return error,
        };
        let Some(Record { status, destination, .. }) = record else {
            let destination = self.deleted(id).and_then(|record| record.destination);
            return Error::WrongBucket {
                bucket_id: id,
                reason: "it is not here".into(),
                destination,
            };
        };
        // A record that allows the call is not committed yet.
        if status.is_writable() || status.is_moving() && is_write {
            return Error::TransferIsInProgress { bucket_id: id, destination };
        }
        Error::WrongBucket { bucket_id: id, reason: format!("it is '{status}'"), destination }
    }

    /// Fails unless this instance is master, and the bucket's record allows writes.
    pub fn check_writable(&self, id: BucketId) -> Result {
        if !self.status(id)?.is_some_and(Status::is_writable) {
            return Err(self.refusal(id, true));
        }
        self.check_not_withheld(id)?;
        if self.role.state().takes_writes { Ok(()) } else { Err(self.role.not_master()) }
    }

    /// The writes that take buckets to a status through each one on the way. crud watches for
    /// these replaces. `peer` is the destination, if a transfer begins on the way.
    pub fn path(
        &self,
        ids: &[BucketId],
        goal: Status,
        peer: Option<&ReplicasetId>,
    ) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for &id in ids {
            let record = self.host.record(id)?.ok_or_else(|| Error::WrongBucket {
                bucket_id: id,
                reason: "it is not here".into(),
                destination: None,
            })?;
            let path = record.path_to(goal, peer).ok_or_else(|| {
                let reason = format!("it is '{}', and cannot become '{goal}'", record.status);
                Error::WrongBucket {
                    bucket_id: id,
                    reason,
                    destination: record.destination.clone(),
                }
            })?;
            changes.extend(path.into_iter().map(|record| Change::Replace { id, record }));
        }
        Ok(changes)
    }

    /// One transaction, if this instance has been master all through `epoch`. Whoever needs more
    /// than the right to settle transfers has checked for authority, which lasts as long as the
    /// epoch.
    pub async fn change(&self, epoch: Epoch, changes: Vec<Change>) -> Result {
        self.role.check_may_settle(epoch)?;
        if changes.is_empty() { Ok(()) } else { self.write(self.host.commit(changes)).await }
    }

    pub async fn set_status(
        &self,
        epoch: Epoch,
        ids: &[BucketId],
        goal: Status,
        peer: Option<&ReplicasetId>,
    ) -> Result {
        self.role.check_may_settle(epoch)?;
        self.change(epoch, self.path(ids, goal, peer)?).await
    }

    /// Like `change`, for the step of a transfer that `check_untouched` then guards.
    pub async fn change_as_own(
        &self,
        epoch: Epoch,
        ids: &[BucketId],
        changes: Vec<Change>,
    ) -> Result {
        let foreign_moves = self.foreign_moves.get();
        self.change(epoch, changes).await?;
        let is_alone = epoch == self.role.epoch() && foreign_moves == self.foreign_moves.get();
        self.set_own(ids, is_alone);
        Ok(())
    }

    /// Counts a transaction while it runs.
    pub async fn write<T>(&self, transaction: impl Future<Output = T>) -> T {
        let count = &self.writes;
        count.update(|count| count + 1);
        let _end = Finally(|| {
            count.update(|count| count - 1);
            self.context.changed.announce();
        });
        transaction.await
    }

    /// Fails unless the records are as this epoch's transfer left them. After a wait for the
    /// replicas, that shows that no provisional master has settled the transfer meanwhile.
    pub fn check_untouched(&self, epoch: Epoch, ids: &[BucketId]) -> Result {
        self.role.check_authority(epoch)?;
        let is_touched = |&&id: &&BucketId| !self.is_own(id);
        let reason = "its record or its replicaset has changed meanwhile";
        ids.iter().find(is_touched).map_or(Ok(()), |&id| {
            Err(Error::WrongBucket { bucket_id: id, reason: reason.into(), destination: None })
        })
    }

    /// Waits for the writes to locked buckets to end. Returns the buckets that still have some.
    pub async fn drain(&self, ids: &[BucketId], deadline: Instant) -> Vec<BucketId> {
        let mut held = ids.to_vec();
        let are_free = || {
            held.retain(|&id| self.host.references(id).writes > 0);
            // Nobody announces the end of a write to a bucket that a new master has unlocked.
            held.is_empty()
                || held
                    .iter()
                    .any(|&id| self.status(id).ok().flatten().is_some_and(Status::is_writable))
        };
        self.host.until(&self.context.changed, deadline, are_free).await;
        held
    }

    pub fn set_own(&self, ids: &[BucketId], is_own: bool) {
        let mut own = self.own.borrow_mut();
        ids.iter().for_each(|id| _ = if is_own { own.insert(*id) } else { own.remove(id) });
    }

    pub fn is_own(&self, id: BucketId) -> bool {
        self.own.borrow().contains(&id)
    }

    pub fn give_records(&self, ids: &[BucketId]) -> Result<KnownRecords> {
        let mut records = Vec::new();
        for &id in ids {
            records.extend(self.host.record(id)?.or_else(|| self.deleted(id)).map(|it| (id, it)));
        }
        Ok(KnownRecords { vclock: self.host.vclock(), records })
    }

    pub fn is_arriving(&self, id: BucketId) -> bool {
        let (mut heard_at, now) = (self.heard_at.borrow_mut(), self.host.now());
        heard_at.retain(|_, at| now <= *at + NEXT_CHUNK_TIME);
        heard_at.contains_key(&id)
    }

    pub fn served(&self) -> Result<u32> {
        let served = Status::ALL.into_iter().filter(|status| status.is_readable());
        served.map(|status| self.host.count(Some(status))).sum()
    }

    /// That of the buckets which `served` counts.
    pub fn digest(&self) -> Result<u32> {
        let mut kept = self.digest.take();
        if let Some((_, digest)) = kept.as_mut().filter(|(at, _)| *at != self.version.get()) {
            digest.update(&self.host)?;
            // The host does not tell of a truncation.
            if digest.count != self.served()? {
                kept = None;
            }
        }
        let may_keep = kept.is_some() || !self.host.is_pending(None);
        let digest = kept.map_or_else(|| Digest::read(&self.host), |(_, digest)| Ok(digest))?;
        let value = digest.value;
        self.digest.replace(may_keep.then(|| (self.version.get(), digest)));
        Ok(value)
    }

    /// After a change of the role or of the replicaset's instances, no record counts as own.
    pub fn disown_all(&self) {
        self.own.take();
    }

    /// A chunk from upstream's storage has been stored, and more are expected or not.
    pub fn set_arriving(&self, id: BucketId, is_arriving: bool) {
        let mut heard_at = self.heard_at.borrow_mut();
        _ = if is_arriving { heard_at.insert(id, self.host.now()) } else { heard_at.remove(&id) };
    }

    /// One of the protocols' transactions has not ended.
    pub fn is_writing(&self) -> bool {
        self.writes.get() > 0
    }

    pub fn wake_after_changes(&self, service: &Rc<Service>) {
        self.watchers.borrow_mut().push(service.clone());
    }

    fn publish_withheld(&self) {
        let ids: Vec<_> = self.withheld.borrow().keys().map(|(id, _)| *id).collect();
        self.host.withhold(&ids, self.check_open().is_err());
        self.note_buckets(false);
    }

    /// For that part's sake these buckets, and no others, refuse every call with their error.
    pub fn withhold(&self, by: Withholder, refusals: BTreeMap<BucketId, Error>) {
        let mut withheld = self.withheld.borrow_mut();
        let is_same =
            withheld.keys().filter(|key| key.1 == by).map(|key| &key.0).eq(refusals.keys());
        withheld.retain(|key, _| key.1 != by);
        withheld.extend(refusals.into_iter().map(|(id, refusal)| ((id, by), refusal)));
        drop(withheld);
        if !is_same {
            self.publish_withheld();
        }
    }

    /// Every bucket refuses every call, for as long as there is a refusal.
    pub fn withhold_all(&self, refusal: Option<Error>) {
        let is_closed = refusal.is_some();
        if self.closed.replace(refusal).is_some() != is_closed {
            self.publish_withheld();
        }
    }

    pub fn check_open(&self) -> Result {
        self.closed.borrow().clone().map_or(Ok(()), Err)
    }

    /// The refusal of a bucket that is withheld for a reason of its own.
    pub fn own_refusal(&self, id: BucketId) -> Option<Error> {
        let withheld = self.withheld.borrow();
        let first = withheld.range((id, Withholder::TakeOver)..).next();
        first.filter(|(key, _)| key.0 == id).map(|(_, refusal)| refusal.clone())
    }

    pub fn is_withheld(&self, id: BucketId) -> bool {
        self.check_not_withheld(id).is_err()
    }

    /// The refusal of some withheld bucket, if there is one.
    pub fn any_refusal(&self) -> Option<Error> {
        self.check_open().err().or_else(|| self.withheld.borrow().values().next().cloned())
    }

    pub fn check_not_withheld(&self, id: BucketId) -> Result {
        self.own_refusal(id).map_or_else(|| self.check_open(), Err)
    }
}

/// Records a bucket that is about to arrive.
pub fn admission(id: BucketId, source: Option<&ReplicasetId>, generation: u64) -> Change {
    let record =
        Record { destination: source.cloned(), ..Record::new(Status::Receiving, generation) };
    Change::Insert { id, record }
}
