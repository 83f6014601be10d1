//! An instance cannot tell that it was started from a backup, and its `_bucket` may then show
//! buckets that have long left. So at its start it compares its buckets with the other masters'.
//! It serves once they have answered, and withholds each bucket of which one has a newer record.
//!
//! The comparison belongs to the process and not to its role. A replica makes it too, and has
//! nothing left to do when it is promoted.

mod ask;
pub mod dispute;
mod disputes;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use self::ask::records_of;
use self::dispute::{Age, compare};
use self::disputes::{Dispute, Disputes};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Level, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::CompareAgain;
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RestoreMark, RoleControl};
use crate::storage::records::{Records, Withholder};
use crate::storage::role::Role;

/// An instance with no restore mark waits this long for the other masters, and then serves.
const PATIENCE: Duration = seconds(1.0);
/// That time is counted in steps of at most this, so that a pause of this process is not taken
/// for the others' silence.
const TICK: Duration = seconds(0.05);
/// A replica holds a call only this long, since another instance can serve it.
const REPLICA_PATIENCE: Duration = seconds(0.1);
const CONNECT_TIME: Duration = seconds(1.0);
/// The masters are asked this often about buckets in dispute, and the mark is looked at as often.
const RECHECK_PAUSE: Duration = seconds(1.0);
/// Buckets that an alert names.
const NAMED: usize = 10;

/// What the comparison has found, or still lacks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// The replicasets that have not answered, once that is more than a matter of moments.
    pub unheard: Vec<ReplicasetId>,
    /// It has the restore mark, and so serves nothing without them.
    pub is_marked: bool,
    /// The first few buckets that it owns by its records and withholds, each with its rival.
    pub stale: Vec<(BucketId, ReplicasetId)>,
    pub stale_count: usize,
    /// The first few that it serves, although another replicaset claims them too.
    pub doubled: Vec<(BucketId, ReplicasetId)>,
}

pub struct Ownership<H: RecordStore + Replication + RestoreMark + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    /// It asks the other masters.
    pub service: Rc<Service>,
    /// It follows the clock and the records here, and so never waits for another instance.
    pub keeper: Rc<Service>,
    /// The replicasets of the last config, if this instance started with buckets.
    roster: RefCell<Option<BTreeSet<ReplicasetId>>>,
    /// Those that have not answered since the start.
    unheard: RefCell<BTreeSet<ReplicasetId>>,
    /// Others that are to be asked about every bucket. Nothing waits for them.
    due: RefCell<BTreeSet<ReplicasetId>>,
    /// What is left of `PATIENCE`, and when that was counted.
    patience: Cell<(Duration, Instant)>,
    is_marked: Cell<bool>,
    /// Buckets that were arriving in a backup. Not every release notes whether the copy is whole.
    doubted: RefCell<BTreeSet<BucketId>>,
    disputes: RefCell<Disputes>,
    /// Those of these two kinds whose records have changed since the keeper's last step.
    touched: RefCell<BTreeSet<BucketId>>,
}

impl<H: RecordStore + Replication + RestoreMark + RoleControl> Ownership<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>, records: &Rc<Records<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            service: Service::new("ownership"),
            keeper: Service::new("withholding"),
            roster: RefCell::default(),
            unheard: RefCell::default(),
            due: RefCell::default(),
            patience: Cell::default(),
            is_marked: Cell::default(),
            doubted: RefCell::default(),
            disputes: RefCell::default(),
            touched: RefCell::default(),
        })
    }

    fn others(&self) -> BTreeSet<ReplicasetId> {
        let place = self.context.place();
        place.config.sharding.keys().filter(|id| **id != place.replicaset).cloned().collect()
    }

    /// The process has started, and has served nothing yet. With no buckets it has nothing to ask.
    pub fn start(&self) {
        self.is_marked.set(self.host.has_restore_mark());
        if self.is_marked.get() {
            self.doubted
                .borrow_mut()
                .extend(self.host.list(Status::Receiving, usize::MAX).into_iter().flatten());
        }
        if !self.host.count(None).is_ok_and(|count| count == 0) {
            self.roster.replace(Some(self.others()));
            self.unheard.replace(self.others());
            self.patience.set((PATIENCE, self.host.now()));
        }
        self.publish();
    }

    /// The config of a restored instance may be as old as its data, and lack the new owners.
    pub fn follow_config(&self) {
        let others = self.others();
        if let Some(roster) = &mut *self.roster.borrow_mut() {
            self.due.borrow_mut().extend(others.difference(roster).cloned());
            roster.clone_from(&others);
        }
        self.due.borrow_mut().retain(|id| others.contains(id));
        self.unheard.borrow_mut().retain(|id| others.contains(id));
        self.publish();
    }

    /// That master has found a bucket that both own.
    pub fn compare_again(&self, rival: &str) -> Result {
        let rival = self.context.place().find(rival)?.clone();
        let is_known = self.disputes.borrow().all().values().any(|dispute| dispute.rival == rival);
        if !is_known && self.others().contains(&rival) {
            self.due.borrow_mut().insert(rival);
            self.run();
        }
        Ok(())
    }

    fn is_patient(&self) -> bool {
        !self.patience.get().0.is_zero()
    }

    fn is_closed(&self) -> bool {
        !self.unheard.borrow().is_empty() && (self.is_marked.get() || self.is_patient())
    }

    /// With the mark, this is known to be the side that was restored.
    fn withholds(&self, dispute: &Dispute) -> bool {
        dispute.age == Age::Older || dispute.age == Age::Equal && self.is_marked.get()
    }

    fn name_unheard(&self) -> String {
        let unheard = self.unheard.borrow();
        Vec::from_iter(unheard.iter().take(NAMED).map(ReplicasetId::as_str)).join(", ")
    }

    fn publish(&self) {
        let refusal = |(&id, dispute): (&BucketId, &Dispute)| {
            let Dispute { rival, there, age, .. } = dispute;
            let copy = if *age == Age::Older { "a newer record of it" } else { "it too" };
            let reason = format!("replicaset {rival} has {copy}");
            let destination = there.status.is_readable().then(|| rival.clone());
            self.withholds(dispute)
                .then_some((id, Error::WrongBucket { bucket_id: id, reason, destination }))
        };
        let refusals = self.disputes.borrow().all().iter().filter_map(refusal).collect();
        // In this order, no call finds the instance open and a stale bucket not withheld.
        self.records.withhold(Withholder::Comparison, refusals);
        self.records.withhold_all(self.is_closed().then(|| {
            let cause = if self.is_marked.get() { "was restored" } else { "has just started" };
            let unheard = self.name_unheard();
            let reason =
                format!("it {cause}, and has yet to compare its buckets with those of {unheard}");
            Error::StorageIsDisabled { reason }
        }));
    }

    /// Holds a call that has come too early, where that is possible. Fails unless the instance
    /// serves by then.
    pub async fn await_opening(&self) -> Result {
        let longest = if self.role.is_master() { FOREVER } else { REPLICA_PATIENCE };
        let is_decided = || !self.is_closed() || !self.is_patient() || !self.host.may_wait();
        self.host.until(&self.context.changed, self.host.after(longest), is_decided).await;
        self.records.check_open()
    }

    /// Gives a master that has just started the time to hear from the others.
    pub async fn await_answers(&self) {
        let is_decided = || self.unheard.borrow().is_empty() || !self.host.may_wait();
        self.host.until(&self.context.changed, self.host.after(CONNECT_TIME), is_decided).await;
    }

    /// A stale copy that moved once would tie with the real one, and after a second move it would
    /// win. So a bucket leaves only if every other master has answered, and none claims it.
    pub fn check_sole_owner(&self, id: BucketId) -> Result {
        if let Some(Dispute { rival, .. }) = self.disputes.borrow().all().get(&id) {
            let reason = format!("replicaset {rival} claims it too: run `vshard doctor --repair`");
            return Err(Error::WrongBucket { bucket_id: id, reason, destination: None });
        } else if !self.unheard.borrow().is_empty() {
            let unheard = self.name_unheard();
            let reason = format!(
                "since its start, this master has not compared its buckets with those of {unheard}"
            );
            return Err(Error::TransferFailed { reason });
        }
        Ok(())
    }

    /// Whether the copy of a `receiving` bucket may lack rows.
    pub fn may_be_partial(&self, id: BucketId, record: &Record) -> bool {
        record.is_partial || self.doubted.borrow().contains(&id)
    }

    pub fn findings(&self) -> Findings {
        let mut findings = Findings { is_marked: self.is_marked.get(), ..Findings::default() };
        findings
            .unheard
            .extend(self.unheard.borrow().iter().filter(|_| !self.is_patient()).cloned());
        // A replica may only be behind, and recovery deals with a bucket that is on its way.
        let is_lasting = |it: &Dispute| self.role.is_master() && it.here.status.is_writable();
        for (&id, dispute) in self.disputes.borrow().all().iter().filter(|(_, it)| is_lasting(it)) {
            findings.stale_count += usize::from(self.withholds(dispute));
            let list =
                if self.withholds(dispute) { &mut findings.stale } else { &mut findings.doubled };
            list.extend((list.len() < NAMED).then(|| (id, dispute.rival.clone())));
        }
        findings
    }

    /// Judges a rival's record by the record that is here now.
    fn judge(&self, id: BucketId, rival: &ReplicasetId, there: Record) -> Result<Option<Dispute>> {
        let Some(here) = self.host.record(id)? else { return Ok(None) };
        let place = self.context.place();
        let named = there.destination.as_ref().and_then(|peer| place.find(peer.as_str()).ok());
        let age = compare(&here, &there, named == Some(&place.replicaset));
        Ok(age.map(|age| Dispute { rival: rival.clone(), there, here, age }))
    }

    fn note(&self, id: BucketId, dispute: Dispute) {
        self.disputes.borrow_mut().note(id, dispute);
        // Its record may not be committed yet.
        self.touched.borrow_mut().insert(id);
    }

    /// The host tells of each statement on `_bucket`.
    pub fn note_change(&self, id: BucketId) {
        if self.disputes.borrow().all().contains_key(&id) || self.doubted.borrow().contains(&id) {
            self.touched.borrow_mut().insert(id);
        }
    }

    async fn compare_over(&self, link: &H::Link, rival: &ReplicasetId, ids: &[BucketId]) -> Result {
        let mut doubled = BTreeMap::new();
        for (id, there) in records_of(&self.host, link, ids).await? {
            match self.judge(id, rival, there)? {
                Some(dispute) if dispute.age == Age::Older => self.note(id, dispute),
                Some(dispute) => _ = doubled.insert(id, dispute.here),
                None => {}
            }
        }
        // Such a bucket may only have come here since the answer was given. It is doubled if the
        // record here stays the same around a second answer.
        let ids = Vec::from_iter(doubled.keys().copied());
        for (id, there) in records_of(&self.host, link, &ids).await? {
            let is_steady = |it: &Dispute| doubled.get(&id) == Some(&it.here);
            if let Some(dispute) = self.judge(id, rival, there)?.filter(is_steady) {
                self.note(id, dispute);
            }
        }
        let is_doubled = |it: &Dispute| {
            it.rival == *rival && it.here.status.is_writable() && it.there.status.is_writable()
        };
        // The rival must not move its copy either. One that cannot be told is treated as upstream's.
        if self.role.is_master()
            && link.is_ours()
            && self.disputes.borrow().all().values().any(is_doubled)
        {
            link.tell(CompareAgain { rival: self.context.place().replicaset.to_string() });
        }
        Ok(())
    }

    /// `claimed` is filled by the first comparison that needs every bucket.
    async fn compare_with(
        &self,
        rival: &ReplicasetId,
        claimed: &OnceCell<Vec<BucketId>>,
    ) -> Result {
        let was_due = self.due.borrow_mut().remove(rival);
        let result = async {
            let deadline = self.host.after(CONNECT_TIME);
            let link = self.host.identified_link(rival, None, deadline).await?;
            if !was_due && !self.unheard.borrow().contains(rival) {
                let disputed = Vec::from_iter(self.disputes.borrow().all().keys().copied());
                return self.compare_over(&link, rival, &disputed).await;
            } else if claimed.get().is_none() {
                let is_wanted = |it: Status| it.is_readable() || it == Status::Receiving;
                let mut ids = self.host.list_by(is_wanted, usize::MAX)?;
                ids.sort_unstable();
                _ = claimed.set(ids);
            }
            self.compare_over(&link, rival, claimed.get().expect("it has just been set")).await
        };
        let result = result.await;
        if result.is_ok() {
            self.unheard.borrow_mut().remove(rival);
            self.disputes
                .borrow_mut()
                .end_unconfirmed(|it| it.rival == *rival && !self.withholds(it));
        } else if was_due && self.others().contains(rival) {
            self.due.borrow_mut().insert(rival.clone());
        }
        self.publish();
        self.run_keeper();
        self.context.changed.announce();
        result
    }

    fn has_questions(&self) -> bool {
        let Self { unheard, due, disputes, .. } = self;
        !(unheard.borrow().is_empty()
            && due.borrow().is_empty()
            && disputes.borrow().all().is_empty())
    }

    async fn comparison_step(&self) -> Next {
        self.service.set_activity("comparing buckets");
        self.disputes.borrow_mut().begin_round();
        let (place, claimed, mut rivals) = (self.context.place(), OnceCell::new(), self.others());
        if self.disputes.borrow().all().is_empty() {
            rivals
                .retain(|id| self.unheard.borrow().contains(id) || self.due.borrow().contains(id));
        }
        let results = join_all(rivals.iter().map(|id| self.compare_with(id, &claimed))).await;
        if let Some((id, error)) =
            rivals.iter().zip(results).find_map(|(id, it)| Some((id, it.err()?)))
        {
            let cause = self.host.describe(&error);
            return Next::retry(Some(format!("replicaset {id} cannot be asked: {cause}")));
        }
        // A round under an older config may have missed a replicaset.
        let is_undecided = !self.context.is_at(&place) || self.disputes.borrow_mut().end_round();
        self.publish();
        self.keeper.wake();
        if !self.has_questions() {
            self.service.stop();
        }
        Next::after(if is_undecided { TICK } else { RECHECK_PAUSE })
    }

    /// Ends what a change of the record here has settled. Returns whether that was anything.
    fn follow_records(&self) -> bool {
        let before = self.disputes.borrow().all().len();
        for id in self.touched.take() {
            let Some(here) = self.host.record(id).ok().filter(|_| !self.host.is_pending(Some(id)))
            else {
                self.touched.borrow_mut().insert(id);
                continue;
            };
            if here.as_ref().is_none_or(|it| it.status != Status::Receiving) {
                self.doubted.borrow_mut().remove(&id);
            }
            self.disputes.borrow_mut().follow(id, here);
        }
        self.disputes.borrow().all().len() < before
    }

    /// Whether a restart would need the mark.
    fn needs_mark(&self) -> bool {
        let withholds_any = self.disputes.borrow().all().values().any(|it| self.withholds(it));
        withholds_any || !self.unheard.borrow().is_empty() || !self.doubted.borrow().is_empty()
    }

    fn needs_keeper(&self) -> bool {
        self.is_patient() || self.is_marked.get() || !self.disputes.borrow().all().is_empty()
    }

    /// Returns whether the patience has just run out.
    fn count_patience(&self) -> bool {
        let ((left, counted_at), now) = (self.patience.get(), self.host.now());
        let is_waiting = !self.unheard.borrow().is_empty();
        let spent = if is_waiting { TICK.min(now - counted_at) } else { left };
        self.patience.set((left.saturating_sub(spent), now));
        is_waiting && !left.is_zero() && !self.is_patient()
    }

    async fn keeper_step(&self) -> Next {
        let has_run_out = self.count_patience();
        // An operator who removes the mark vouches for the buckets.
        let has_lost_mark = self.is_marked.get() && !self.host.has_restore_mark();
        self.is_marked.set(self.is_marked.get() && !has_lost_mark);
        if self.follow_records() || has_run_out || has_lost_mark {
            self.publish();
        }
        if has_run_out {
            let format = match self.is_marked.get() {
                true => "this restored instance serves nothing until it has heard from %s",
                false => "serving without having compared the buckets here with those of %s",
            };
            self.host.log(Level::Warn, format, &[&self.name_unheard()]);
            self.context.changed.announce();
        }
        if self.is_marked.get() && !self.needs_mark() {
            if let Err(error) = self.host.remove_restore_mark().await {
                return Next::retry(Some(self.host.describe(&error)));
            }
            self.is_marked.set(false);
            self.host.log(
                Level::Info,
                "the restored buckets agree with the other replicasets'",
                &[],
            );
        }
        if !self.needs_keeper() {
            self.keeper.stop();
        }
        Next::after(if self.is_patient() { TICK } else { RECHECK_PAUSE })
    }

    fn run_keeper(&self) {
        if self.needs_keeper() {
            self.this
                .set_running(&self.host, &self.keeper, true, async |this| this.keeper_step().await);
        }
    }

    /// Starts or wakes its services, if they have work. They stop by themselves.
    pub fn run(&self) {
        if self.has_questions() {
            self.this.set_running(&self.host, &self.service, true, async |this| {
                this.comparison_step().await
            });
        }
        self.run_keeper();
    }
}
