//! The destination's side of a transfer from one of our storages. An intake lives in the memory
//! of the one instance that admitted it, and belongs to one connection and one epoch. So a new
//! master never continues what it may have only a part of.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::iproto::scan;
use crate::protocol::error::{Code, Error, Result};
use crate::protocol::network::{Level, Session};
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::wait::{Finally, Signal, Wait};
use crate::protocol::wire::{Acceptance, Index, Rows, SealTerms, TransferOffer, Written};
use crate::schema::Schema;
use crate::storage::collector::Collector;
use crate::storage::collector::late::LateWrites;
use crate::storage::context::{Context, This};
use crate::storage::host::{Change, Host};
use crate::storage::journal::keys::Search;
use crate::storage::journal::mirror::Mirror;
use crate::storage::journal::{Follower, Journal};
use crate::storage::reads::turns::Turns;
use crate::storage::receipts::Receipts;
use crate::storage::records::Records;
use crate::storage::replication::replicas::{Pacer, Replicas};
use crate::storage::role::{Epoch, Role};
use crate::storage::transfer::capacity::Capacity;
use crate::storage::transfer::{Tally, Volume, checksum, slices};

/// The longest wait for the replicas before a transfer is admitted.
const REPLICA_TIME: Duration = seconds(30.0);
/// A bucket that comes back waits this long for its old rows here to be deleted.
const COLLECTION_TIME: Duration = seconds(1.0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum IntakeStep {
    /// It waits to be admitted, and holds nothing yet.
    Offered,
    Reserved,
    /// `receiving` may have been written.
    Open,
    /// The source may have been told that the rows are safe, and may have recorded `sent`.
    Sealed,
}

struct Intake<H: Host> {
    buckets: Vec<BucketId>,
    source: ReplicasetId,
    epoch: Epoch,
    step: Cell<IntakeStep>,
    tally: Cell<Tally>,
    follower: OnceCell<Follower<H>>,
    mirror: RefCell<Mirror>,
    /// The source's.
    schema: Schema,
    schema_mark: Cell<u64>,
    pacer: Pacer,
    patience: Duration,
    heard_at: Cell<Instant>,
    /// Messages that are being worked on.
    working: Cell<u32>,
    /// It gave a binding seal.
    is_bound: Cell<bool>,
    is_over: Cell<bool>,
    /// The first. Chunks take turns, so an earlier one may have to report a later one's.
    failure: OnceCell<Error>,
    changed: Signal,
    turn: RefCell<Option<Box<dyn Any>>>,
}

impl<H: Host> Intake<H> {
    fn end(&self) {
        self.is_over.set(true);
        self.changed.announce();
    }

    fn record(&self, generation: u64) -> Record {
        let destination = Some(self.source.clone());
        Record { destination, ..Record::new(Status::Receiving, generation) }
    }

    fn follower(&self) -> Result<&Follower<H>> {
        self.follower
            .get()
            .ok_or_else(|| Error::TransferFailed { reason: "it has not been admitted".into() })
    }

    fn advance(&self, from: IntakeStep, to: IntakeStep) -> Result {
        if self.step.get() != from {
            return Err(Error::TransferFailed {
                reason: "the transfer is not at that step any more".into(),
            });
        }
        self.step.set(to);
        Ok(())
    }
}

/// The session, and the source's key for the transfer.
type IntakeId = (Session, u64);

pub struct Intakes<H: Host> {
    pub(super) host: H,
    pub(super) this: This<Self>,
    pub(super) context: Rc<Context<H>>,
    pub(super) role: Rc<Role<H>>,
    pub(super) records: Rc<Records<H>>,
    pub(super) replicas: Rc<Replicas<H>>,
    pub(super) journal: Rc<Journal<H>>,
    pub(super) late_writes: Rc<LateWrites<H>>,
    collector: Rc<Collector<H>>,
    receipts: Rc<Receipts<H>>,
    pub(super) turns: Rc<Turns<H>>,
    pub(super) capacity: Rc<Capacity<H>>,
    all: RefCell<BTreeMap<IntakeId, Rc<Intake<H>>>>,
    pub totals: Cell<Volume>,
}

impl<H: Host> Intakes<H> {
    #[expect(clippy::too_many_arguments, reason = "it is handed each part that it uses")]
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
        journal: &Rc<Journal<H>>,
        late_writes: &Rc<LateWrites<H>>,
        collector: &Rc<Collector<H>>,
        receipts: &Rc<Receipts<H>>,
        turns: &Rc<Turns<H>>,
        capacity: &Rc<Capacity<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            journal: journal.clone(),
            late_writes: late_writes.clone(),
            collector: collector.clone(),
            receipts: receipts.clone(),
            turns: turns.clone(),
            capacity: capacity.clone(),
            all: RefCell::default(),
            totals: Cell::default(),
        })
    }

    /// Ends those of one session, or all.
    pub fn end(&self, session: Option<Session>) {
        let all = self.all.borrow();
        let chosen = all.iter().filter(|(id, _)| session.is_none_or(|session| id.0 == session));
        chosen.for_each(|(_, intake)| intake.end());
    }

    /// Ends those that no source can have given its buckets up for.
    pub fn end_unsealed(&self) {
        let all = self.all.borrow();
        all.values().filter(|it| it.step.get() != IntakeStep::Sealed).for_each(|it| it.end());
    }

    pub fn abort(&self, id: IntakeId) {
        self.all.borrow().get(&id).inspect(|intake| intake.end());
    }

    pub fn touch(&self, id: IntakeId, now: Instant) {
        self.all.borrow().get(&id).inspect(|intake| intake.heard_at.set(now));
    }

    /// Buckets that are admitted, but not recorded yet.
    fn reserved(&self) -> usize {
        let all = self.all.borrow();
        all.values().filter(|i| i.step.get() == IntakeStep::Reserved).map(|i| i.buckets.len()).sum()
    }

    /// Fails unless that many more buckets may arrive now.
    pub fn check_admission(&self, count: usize) -> Result {
        let place = self.context.place();
        let arriving = self.reserved() + self.host.count(Some(Status::Receiving))? as usize;
        if place.own().lock {
            return Err(Error::ReplicasetIsLocked);
        } else if arriving + count > place.config.rebalancer_max_receiving as usize {
            return Err(Error::TooManyReceiving);
        }
        self.host.check_spaces(&[])
    }

    fn check_schema(&self, intake: &Intake<H>) -> Result {
        let (hazard, place) = (intake.schema.hazard(&self.host.schema()?), self.context.place());
        hazard.map_or(Ok(()), |reason| {
            Err(Error::SchemaDrift { replicaset: place.replicaset.clone(), reason })
        })
    }

    /// Finds all that could stop the transfer before the source locks anything.
    pub async fn reserve_intake(&self, id: IntakeId, offer: TransferOffer) -> Result<Acceptance> {
        let intake = Rc::new(Intake {
            source: self.context.place().find(&offer.from)?.clone(),
            buckets: offer.buckets,
            epoch: self.role.epoch(),
            step: Cell::new(IntakeStep::Offered),
            tally: Cell::default(),
            follower: OnceCell::new(),
            mirror: RefCell::default(),
            schema: offer.schema,
            schema_mark: Cell::default(),
            pacer: Pacer::default(),
            patience: offer.silence.map_or(FOREVER, |silence| silence.0),
            heard_at: Cell::new(self.host.now()),
            working: Cell::new(0),
            is_bound: Cell::new(false),
            is_over: Cell::new(false),
            failure: OnceCell::new(),
            changed: Signal::default(),
            turn: RefCell::new(None),
        });
        if self.all.borrow().contains_key(&id) {
            return Err(Error::TransferFailed { reason: "it has begun already".into() });
        }
        // It is listed before the first wait, so that an abort or a lost connection finds it.
        self.all.borrow_mut().insert(id, intake.clone());
        let this = self.this.get();
        let listing = Finally(move || _ = this.all.borrow_mut().remove(&id));

        self.role.await_authority().await?;
        self.host.check_spaces(&offer.spaces)?;
        self.check_schema(&intake)?;
        self.receipts.prepare(&offer.receipt_spaces).await?;
        let room = self.capacity.reserve_room(&intake.buckets, offer.memory).await?;
        self.await_absence(&intake.buckets).await?;
        self.role.check_authority(intake.epoch)?;
        self.check_admission(intake.buckets.len())?;
        if intake.is_over.get() {
            return Err(Error::TransferFailed { reason: "the source has called it off".into() });
        }
        let claim = self.records.claim(&intake.buckets)?;
        intake.step.set(IntakeStep::Reserved);
        self.this.spawn(&self.host, "intake", async move |this| {
            this.guard(&intake).await;
            drop((listing, intake, claim, room));
        });
        self.work_on(id, async |intake| {
            self.replicas.await_replicas(self.host.after(REPLICA_TIME)).await?;
            let turn = self.turns.begin_move(self.host.after(offer.turn_timeout)).await?;
            intake.turn.replace(Some(Box::new(turn)));
            _ = intake.follower.set(self.journal.follow().await?);
            Ok(())
        })
        .await?;
        Ok(Acceptance { is_current: true, takes_changes: true })
    }

    async fn await_absence(&self, ids: &[BucketId]) -> Result {
        let find_present = || {
            for &id in ids {
                let status = self.records.status(id)?;
                if status.is_some() || self.records.is_busy(id) {
                    return Ok(Some((id, status)));
                }
            }
            Ok(None)
        };
        let is_leaving =
            |(_, status): (_, Option<Status>)| !status.is_some_and(Status::is_readable);
        let is_decided = || !find_present().ok().flatten().is_some_and(is_leaving);
        let deadline = self.host.after(COLLECTION_TIME);
        for id in
            self.records.select(ids, |it| matches!(it, Some(Status::Sent | Status::Garbage)))?
        {
            self.collector.hurry(Some(id), deadline);
        }
        self.host.until(&self.context.changed, deadline, is_decided).await;
        find_present()?
            .map_or(Ok(()), |(bucket_id, _)| Err(Error::BucketAlreadyExists { bucket_id }))
    }

    /// Waits for the intake's end, however it comes, and clears up after it.
    async fn guard(&self, intake: &Intake<H>) {
        loop {
            let (is_idle, given_up_at) =
                (intake.working.get() == 0, intake.heard_at.get() + intake.patience);
            if is_idle && (intake.is_over.get() || self.host.now() >= given_up_at) {
                break;
            }
            let deadline = if is_idle { given_up_at } else { self.host.after(intake.patience) };
            self.host.by(deadline, intake.changed.next()).await;
        }
        intake.is_over.set(true);
        if !intake.is_bound.get() {
            self.records.set_own(&intake.buckets, false);
        }
        // The source was never told that the rows are safe, so it cannot have given them up.
        if intake.step.get() == IntakeStep::Open {
            let format = "replicaset %s did not finish sending %s buckets";
            self.host.log(Level::Warn, format, &[&intake.source, &intake.buckets.len()]);
            // If this fails, recovery reaches the same end.
            if let Ok(ids) =
                self.records.select(&intake.buckets, |it| it == Some(Status::Receiving))
            {
                _ = self.records.set_status(intake.epoch, &ids, Status::Garbage, None).await;
            }
        }
        intake.turn.take();
    }

    /// Works on one message. A failure ends the intake.
    async fn work_on<T>(
        &self,
        id: IntakeId,
        job: impl AsyncFnOnce(&Intake<H>) -> Result<T>,
    ) -> Result<T> {
        let intake = self.all.borrow().get(&id).cloned();
        self.role
            .check_authority(intake.as_ref().map_or(self.role.epoch(), |intake| intake.epoch))?;
        if let Some(failure) = intake.as_ref().and_then(|intake| intake.failure.get()) {
            return Err(failure.clone());
        }
        let Some(intake) = intake.filter(|intake| !intake.is_over.get()) else {
            return Err(Error::TransferFailed { reason: "the destination has given it up".into() });
        };
        intake.working.update(|working| working + 1);
        let _done = Finally(|| {
            intake.working.update(|working| working - 1);
            if intake.is_over.get() {
                intake.end();
            }
        });
        let result = job(&intake).await;
        intake.heard_at.set(self.host.now());
        result.inspect_err(|error| {
            intake.is_over.set(true);
            intake.failure.get_or_init(|| error.clone());
        })
    }

    pub async fn open_intake(&self, id: IntakeId, generations: &[u64]) -> Result {
        self.work_on(id, async |intake| {
            if generations.len() != intake.buckets.len() {
                return Err(Error::TransferFailed {
                    reason: "each bucket needs a generation".into(),
                });
            }
            intake.advance(IntakeStep::Reserved, IntakeStep::Reserved)?;
            let admit = |(&id, &generation)| {
                let record = Record { is_partial: true, ..intake.record(generation) };
                Change::Insert { id, record }
            };
            // From here on, any change of the schema fails the seal.
            self.check_schema(intake)?;
            intake.schema_mark.set(self.host.schema_mark());
            intake.mirror.replace(Mirror::new(&self.host));
            intake.follower()?.begin_afresh().await?;
            // Rows that were written here with no record must not become rows of the bucket.
            let strays = self.late_writes.save_whole(&intake.buckets).await?;
            // Only now, so that they count against the limit until they have their records.
            intake.advance(IntakeStep::Reserved, IntakeStep::Open)?;
            let changes = intake.buckets.iter().zip(generations).map(admit).collect();
            self.records.change_as_own(intake.epoch, &intake.buckets, changes).await?;
            for id in strays.buckets {
                let (mut eraser, mut is_done) = (self.host.open_eraser(id).await?, false);
                while !is_done {
                    self.records.check_untouched(intake.epoch, &intake.buckets)?;
                    (_, is_done) = self.records.write(self.host.erase_rows(&mut eraser)).await?;
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn store_chunk(
        &self,
        id: IntakeId,
        bucket: BucketId,
        space: String,
        rows: &Rows,
    ) -> Result {
        self.work_on(id, async |intake| {
            let mut count = 0;
            for slice in &slices(rows, self.host.slice_rows(&space)) {
                self.host.make_way().await?;
                // The intake may have ended meanwhile, so each slice is checked as a message is.
                let store = async |intake: &Intake<H>| {
                    intake.advance(IntakeStep::Open, IntakeStep::Open)?;
                    self.capacity.check_room(bucket)?;
                    let storing = self.host.store_rows(&space, bucket, slice, &intake.buckets);
                    self.records.write(storing).await
                };
                count += self.work_on(id, store).await?;
            }
            intake.tally.update(|tally| tally.with(count, rows));
            intake.mirror.borrow_mut().note(&self.host, &space, bucket, rows)?;
            Volume::of_rows(count, rows).add_to(&self.totals);
            self.replicas.pace(&intake.pacer).await;
            Ok(())
        })
        .await
    }

    /// Returns how many of the keys had rows in the arriving buckets.
    pub async fn erase_changed(&self, id: IntakeId, index: &Index, keys: &Rows) -> Result<u32> {
        self.work_on(id, async |intake| {
            intake.advance(IntakeStep::Open, IntakeStep::Open)?;
            let count =
                self.records.write(self.host.erase_keys(index, &intake.buckets, keys)).await?;
            intake.tally.update(|tally| tally.with(scan::values(keys).count() as u32, keys));
            intake.mirror.borrow_mut().forget(&index.space, scan::values(keys));
            Ok(count)
        })
        .await
    }

    /// With `is_thorough` it also finds what is not logged yet, or is never logged.
    pub async fn list_written(&self, id: IntakeId, is_thorough: bool) -> Result<Vec<Written>> {
        self.work_on(id, async |intake| {
            intake.advance(IntakeStep::Open, IntakeStep::Open)?;
            let (host, ids, mut written) = (&self.host, &intake.buckets, Vec::new());
            if is_thorough {
                host.await_commits().await?;
            }
            let mut changed = intake.follower()?.take().await?;
            if is_thorough {
                let now = Mirror::read(host, ids).await?;
                changed.extend(intake.mirror.borrow().changes(&now, ids));
            }
            let (of_triggers, of_jobs): (Vec<_>, _) =
                changed.into_iter().partition(|keys| keys.is_side_effect);
            for (changed, is_side_effect) in [(of_triggers, true), (of_jobs, false)] {
                let mut search = Search::new(host, ids, &changed);
                while let Some((index, findings)) = search.next(host).await? {
                    let checksums = findings.iter().map(|it| checksum(it.row.as_ref())).collect();
                    let keys =
                        Rows::from(Vec::from_iter(findings.into_iter().flat_map(|it| it.key)));
                    written.push(Written { index, keys, checksums, is_side_effect });
                }
            }
            Ok(written)
        })
        .await
    }

    /// Waits for the replicas, and checks that nothing has disturbed the copy.
    async fn verify(&self, intake: &Intake<H>, timeout: Duration) -> Result {
        self.replicas.await_replicas(self.host.after(timeout)).await.map_err(
            |error| match error.code() {
                Code::Plain | Code::Other | Code::Timeout => {
                    Error::TransferFailed { reason: self.host.describe(&error) }
                }
                _ => error,
            },
        )?;
        if self.host.schema_mark() != intake.schema_mark.get() {
            return Err(Error::TransferFailed {
                reason: "a sharded space was altered or truncated at the destination".into(),
            });
        }
        self.records.check_untouched(intake.epoch, &intake.buckets)
    }

    pub async fn settle_intake(&self, id: IntakeId, timeout: Duration) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(IntakeStep::Open, IntakeStep::Open)?;
            self.verify(intake, timeout).await
        })
        .await
    }

    /// Once this has answered, the source gives its rows up.
    pub async fn seal_intake(
        &self,
        id: IntakeId,
        sent: Tally,
        timeout: Duration,
        terms: SealTerms,
    ) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(IntakeStep::Open, IntakeStep::Open)?;
            let received = intake.tally.get();
            if sent != received {
                let reason = format!(
                    "the source sent {} rows with checksum {:08x}, but {} arrived with checksum {:08x}",
                    sent.rows, sent.checksum, received.rows, received.checksum
                );
                return Err(Error::TransferFailed { reason });
            }
            // A backup that was taken before this write must not pass for a whole copy.
            self.records.check_untouched(intake.epoch, &intake.buckets)?;
            let seal = |&id: &BucketId| {
                let present = self.host.record(id)?.map_or(0, |record| record.generation);
                Ok(Change::Replace { id, record: intake.record(terms.generation.unwrap_or(present)) })
            };
            let changes = intake.buckets.iter().map(seal).collect::<Result<_>>()?;
            self.records.change_as_own(intake.epoch, &intake.buckets, changes).await?;
            self.verify(intake, timeout).await?;
            intake.is_bound.set(terms.is_binding);
            intake.advance(IntakeStep::Open, IntakeStep::Sealed)
        })
        .await
    }

    pub async fn activate_intake(&self, id: IntakeId) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(IntakeStep::Sealed, IntakeStep::Sealed)?;
            self.records.set_status(intake.epoch, &intake.buckets, Status::Active, None).await?;
            Volume::of_buckets(intake.buckets.len()).add_to(&self.totals);
            intake.is_over.set(true);
            Ok(())
        })
        .await
    }
}
