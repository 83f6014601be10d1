//! The destination's side of a transfer from one of our storages. An intake lives in the memory
//! of the one instance that admitted it, and belongs to one connection and one reign. So a new
//! master never continues what it may have only a part of.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{Tally, Volume, checksum};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::iproto::scan;
use crate::storage::error::{Code, refusal};
use crate::storage::host::{Change, FOREVER, Host, Index, Level, Rows, Session, Time};
use crate::storage::journal::{Follower, Mirror, Search};
use crate::storage::records::admission;
use crate::storage::replication::replicas::Pacer;
use crate::storage::role::Reign;
use crate::storage::wait::{Finally, Signal, Wait};
use crate::storage::{Result, Storage};

/// A source of the previous release that is silent for this long, beyond the waits that it
/// announced, has frozen.
const SILENCE: Time = 30.0;
/// A bucket that comes back waits this long for its old rows here to be deleted.
const COLLECTION_TIME: Time = 1.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub from: String,
    pub buckets: Vec<BucketId>,
    pub spaces: Vec<String>,
    pub turn_timeout: Time,
    /// The longest that the source may wait between two messages.
    pub patience: Time,
    /// What the buckets take in the source's memory. The previous release does not tell.
    #[serde(default)]
    pub memory: Option<u64>,
    /// The source gives signs of life, and has frozen if there is none for this long.
    #[serde(default)]
    pub silence: Option<Time>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Acceptance {
    /// To the previous release, and from it.
    Plain(bool),
    /// The destination takes signs of life and a binding seal.
    Current {
        is_current: bool,
        /// It serves `transfer_delete` and `transfer_written`, and a row replaces an earlier one.
        #[serde(default)]
        takes_changes: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SealTerms {
    /// Unless the seal is refused, the source takes nothing back before the destination drops it.
    pub is_binding: bool,
    /// That of a bucket that was copied live: it had none of its own when the copy began.
    pub generation: Option<u64>,
}

/// Keys that something other than the transfer has written at the destination, in any bucket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub index: Index,
    pub keys: Rows,
    /// Of the row that each key has in the arriving buckets.
    pub checksums: Vec<u64>,
    /// The transfer's own writes set off the triggers that wrote them.
    pub is_side_effect: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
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
    reign: Reign,
    phase: Cell<Phase>,
    tally: Cell<Tally>,
    follower: OnceCell<Follower<H>>,
    mirror: RefCell<Mirror>,
    schema_mark: Cell<u64>,
    pacer: Pacer,
    patience: Time,
    heard_at: Cell<Time>,
    /// Messages that are being worked on.
    working: Cell<u32>,
    /// It gave a binding seal.
    is_bound: Cell<bool>,
    is_over: Cell<bool>,
    changed: Signal,
    turn: RefCell<Option<Box<dyn Any>>>,
}

impl<H: Host> Intake<H> {
    fn end(&self) {
        self.is_over.set(true);
        self.changed.announce();
    }

    fn follower(&self) -> Result<&Follower<H>> {
        self.follower.get().ok_or_else(|| refusal!(TransferFailed, "it has not been admitted"))
    }

    fn advance(&self, from: Phase, to: Phase) -> Result {
        if self.phase.get() != from {
            return Err(refusal!(TransferFailed, "the transfer is not at that step any more"));
        }
        self.phase.set(to);
        Ok(())
    }
}

/// The session, and the source's key for the transfer.
type IntakeId = (Session, u64);

pub struct Intakes<H: Host> {
    all: RefCell<BTreeMap<IntakeId, Rc<Intake<H>>>>,
    /// When the last chunk of each bucket that arrives from upstream's storage was stored.
    pub(super) heard_at: RefCell<BTreeMap<BucketId, Time>>,
    pub totals: Cell<Volume>,
}

impl<H: Host> Default for Intakes<H> {
    fn default() -> Self {
        Self { all: RefCell::default(), heard_at: RefCell::default(), totals: Cell::default() }
    }
}

impl<H: Host> Intakes<H> {
    /// Ends those of one session, or all.
    pub(in crate::storage) fn end(&self, session: Option<Session>) {
        let all = self.all.borrow();
        let chosen = all.iter().filter(|(id, _)| session.is_none_or(|session| id.0 == session));
        chosen.for_each(|(_, intake)| intake.end());
    }

    pub(in crate::storage) fn abort(&self, id: IntakeId) {
        self.all.borrow().get(&id).inspect(|intake| intake.end());
    }

    pub(in crate::storage) fn touch(&self, id: IntakeId, now: Time) {
        self.all.borrow().get(&id).inspect(|intake| intake.heard_at.set(now));
    }

    /// Buckets that are admitted, but not recorded yet.
    fn reserved(&self) -> usize {
        let all = self.all.borrow();
        all.values().filter(|i| i.phase.get() == Phase::Reserved).map(|i| i.buckets.len()).sum()
    }
}

impl<H: Host> Storage<H> {
    /// Fails unless that many more buckets may arrive now.
    pub(super) fn check_admission(&self, count: usize) -> Result {
        let place = self.place();
        let arriving = self.intakes.reserved() + self.host.count(Some(Status::Receiving)) as usize;
        if place.own().lock {
            return Err(refusal!(ReplicasetIsLocked));
        } else if arriving + count > place.config.rebalancer_max_receiving as usize {
            return Err(refusal!(TooManyReceiving));
        }
        self.host.check_spaces(&[])
    }

    /// Finds all that could stop the transfer before the source locks anything.
    pub(in crate::storage) async fn reserve_intake(
        &self,
        id: IntakeId,
        offer: Offer,
    ) -> Result<Acceptance> {
        let intake = Rc::new(Intake {
            source: self.place().find(&offer.from)?.clone(),
            buckets: offer.buckets,
            reign: self.reign(),
            phase: Cell::new(Phase::Offered),
            tally: Cell::default(),
            follower: OnceCell::new(),
            mirror: RefCell::default(),
            schema_mark: Cell::default(),
            pacer: Pacer::default(),
            patience: offer.silence.unwrap_or(SILENCE + offer.patience).min(FOREVER),
            heard_at: Cell::new(self.host.now()),
            working: Cell::new(0),
            is_bound: Cell::new(false),
            is_over: Cell::new(false),
            changed: Signal::default(),
            turn: RefCell::new(None),
        });
        if self.intakes.all.borrow().contains_key(&id) {
            return Err(refusal!(TransferFailed, "it has begun already"));
        }
        // It is listed before the first wait, so that an abort or a lost connection finds it.
        self.intakes.all.borrow_mut().insert(id, intake.clone());
        let storage = self.handle();
        let listing = Finally(move || _ = storage.intakes.all.borrow_mut().remove(&id));

        self.await_authority().await?;
        self.host.check_spaces(&offer.spaces)?;
        let room = self.reserve_room(&intake.buckets, offer.memory).await?;
        self.await_absence(&intake.buckets).await?;
        self.check_authority(intake.reign)?;
        self.check_admission(intake.buckets.len())?;
        if intake.is_over.get() {
            return Err(refusal!(TransferFailed, "the source has called it off"));
        }
        let claim = self.claim(&intake.buckets)?;
        intake.phase.set(Phase::Reserved);
        self.spawn("intake", async move |storage| {
            storage.guard(&intake).await;
            drop((listing, intake, claim, room));
        });
        self.work_on(id, async |intake| {
            self.await_replicas(self.host.after(SILENCE)).await?;
            let turn = self.begin_move(self.host.after(offer.turn_timeout)).await?;
            intake.turn.replace(Some(Box::new(turn)));
            _ = intake.follower.set(self.journal.follow().await?);
            Ok(())
        })
        .await?;
        Ok(offer.silence.map_or(Acceptance::Plain(true), |_| Acceptance::Current {
            is_current: true,
            takes_changes: true,
        }))
    }

    async fn await_absence(&self, ids: &[BucketId]) -> Result {
        let find_present = || ids.iter().find(|&&id| self.status(id).is_some() || self.is_busy(id));
        let is_decided =
            || find_present().is_none_or(|&id| self.status(id).is_some_and(Status::is_readable));
        self.host.until(&self.changed, self.host.after(COLLECTION_TIME), is_decided).await;
        find_present().map_or(Ok(()), |&id| Err(refusal!(BucketAlreadyExists, id)))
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
            self.recovery.set_own(&intake.buckets, false);
        }
        // The source was never told that the rows are safe, so it cannot have given them up.
        if intake.phase.get() == Phase::Open {
            let format = "replicaset %s did not finish sending %s buckets";
            self.host.log(Level::Warn, format, &[&intake.source, &intake.buckets.len()]);
            let mut ids = intake.buckets.clone();
            ids.retain(|&id| self.status(id) == Some(Status::Receiving));
            // If this fails, recovery reaches the same end.
            _ = self.turn(intake.reign, &ids, Status::Garbage, None).await;
        }
        intake.turn.take();
    }

    /// Works on one message. A failure ends the intake.
    async fn work_on<T>(
        &self,
        id: IntakeId,
        job: impl AsyncFnOnce(&Intake<H>) -> Result<T>,
    ) -> Result<T> {
        let intake = self.intakes.all.borrow().get(&id).cloned();
        self.check_authority(intake.as_ref().map_or(self.reign(), |intake| intake.reign))?;
        let Some(intake) = intake.filter(|intake| !intake.is_over.get()) else {
            return Err(refusal!(TransferFailed, "the destination has given it up"));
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
        result.inspect_err(|_| intake.is_over.set(true))
    }

    pub(in crate::storage) async fn open_intake(
        &self,
        id: IntakeId,
        generations: &[u64],
    ) -> Result {
        self.work_on(id, async |intake| {
            if generations.len() != intake.buckets.len() {
                return Err(refusal!(TransferFailed, "each bucket needs a generation"));
            }
            intake.advance(Phase::Reserved, Phase::Open)?;
            let admit = |(&id, &generation)| admission(id, Some(&intake.source), generation);
            intake.schema_mark.set(self.host.schema_mark());
            intake.mirror.replace(Mirror::new(&self.host));
            intake.follower()?.begin_afresh().await?;
            // Rows that were written here with no record may be replaced, or deleted as garbage.
            self.late_writes.save_whole(&intake.buckets).await?;
            let changes = intake.buckets.iter().zip(generations).map(admit).collect();
            self.stake(intake.reign, &intake.buckets, changes).await
        })
        .await
    }

    pub(in crate::storage) async fn store_chunk(
        &self,
        id: IntakeId,
        bucket: BucketId,
        space: String,
        rows: &Rows,
    ) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(Phase::Open, Phase::Open)?;
            self.check_room(bucket)?;
            let count =
                self.write(self.host.store_rows(&space, bucket, rows, &intake.buckets)).await?;
            intake.tally.update(|tally| tally.with(count, rows));
            intake.mirror.borrow_mut().note(&self.host, &space, bucket, rows)?;
            Volume::of_rows(count, rows).add_to(&self.intakes.totals);
            self.pace(&intake.pacer).await;
            Ok(())
        })
        .await
    }

    /// Returns how many of the keys had rows in the arriving buckets.
    pub(in crate::storage) async fn erase_changed(
        &self,
        id: IntakeId,
        index: &Index,
        keys: &Rows,
    ) -> Result<u32> {
        self.work_on(id, async |intake| {
            intake.advance(Phase::Open, Phase::Open)?;
            let count = self.write(self.host.erase_keys(index, &intake.buckets, keys)).await?;
            intake.tally.update(|tally| tally.with(scan::values(keys).count() as u32, keys));
            intake.mirror.borrow_mut().forget(&index.space, scan::values(keys));
            Ok(count)
        })
        .await
    }

    /// With `is_thorough` it also finds what is not logged yet, or is never logged.
    pub(in crate::storage) async fn list_written(
        &self,
        id: IntakeId,
        is_thorough: bool,
    ) -> Result<Vec<Written>> {
        self.work_on(id, async |intake| {
            intake.advance(Phase::Open, Phase::Open)?;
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
    async fn verify(&self, intake: &Intake<H>, timeout: Time) -> Result {
        self.await_replicas(self.host.after(timeout)).await.map_err(|error| {
            match error.code() {
                Code::Plain | Code::Other | Code::Timeout => {
                    refusal!(TransferFailed, self.host.describe(&error))
                }
                _ => error,
            }
        })?;
        if self.host.schema_mark() != intake.schema_mark.get() {
            return Err(refusal!(
                TransferFailed,
                "a sharded space was altered or truncated at the destination"
            ));
        }
        self.check_untouched(intake.reign, &intake.buckets)
    }

    pub(in crate::storage) async fn settle_intake(&self, id: IntakeId, timeout: Time) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(Phase::Open, Phase::Open)?;
            self.verify(intake, timeout).await
        })
        .await
    }

    /// Once this has answered, the source gives its rows up.
    pub(in crate::storage) async fn seal_intake(
        &self,
        id: IntakeId,
        sent: Tally,
        timeout: Time,
        terms: SealTerms,
    ) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(Phase::Open, Phase::Open)?;
            if let Some(generation) = terms.generation {
                self.check_untouched(intake.reign, &intake.buckets)?;
                let record = Record { status: Status::Receiving, destination: Some(intake.source.clone()), generation };
                let renew = |&id: &BucketId| Change::Replace { id, record: record.clone() };
                self.stake(intake.reign, &intake.buckets, intake.buckets.iter().map(renew).collect()).await?;
            }
            self.verify(intake, timeout).await?;
            let received = intake.tally.get();
            if sent != received {
                let reason = format!(
                    "the source sent {} rows with checksum {:08x}, but {} arrived with checksum {:08x}",
                    sent.rows, sent.checksum, received.rows, received.checksum
                );
                return Err(refusal!(TransferFailed, reason));
            }
            intake.is_bound.set(terms.is_binding);
            intake.advance(Phase::Open, Phase::Sealed)
        })
        .await
    }

    pub(in crate::storage) async fn activate_intake(&self, id: IntakeId) -> Result {
        self.work_on(id, async |intake| {
            intake.advance(Phase::Sealed, Phase::Sealed)?;
            self.turn(intake.reign, &intake.buckets, Status::Active, None).await?;
            Volume::of_buckets(intake.buckets.len()).add_to(&self.intakes.totals);
            intake.is_over.set(true);
            Ok(())
        })
        .await
    }
}
