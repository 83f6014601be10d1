//! The collector: deletes the rows and the records of buckets that have left. A `sent` bucket is
//! kept until its new owner is known to have it, and no call or view needs it.
//!
//! An emptied record stays until every replica has it. An instance that is gone may bring more of
//! the bucket's rows when it returns, or as a master may have written that record itself.

pub mod delay;
pub mod late;

use std::cell::{Cell, LazyCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BucketTestGc, InUse, Urgency};
use crate::storage::collector::delay::Delay;
use crate::storage::collector::late::LateWrites;
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::{Change, Host};
use crate::storage::records::Records;
use crate::storage::recovery::ask::Inquiry;
use crate::storage::replication::lease::Leases;
use crate::storage::replication::replicas::{Pacer, Replicas};
use crate::storage::replication::survivors::Reach;
use crate::storage::role::{Epoch, Role};
use crate::storage::views::Views;

const REPLICA_TIME: Duration = seconds(10.0);
/// Replicas that need longer for a `garbage` record are asked again later.
const RECORD_TIME: Duration = seconds(1.0);
/// Views that keep a bucket are looked at this often, or while something waits for it this often.
const VIEW_PAUSE: Duration = seconds(1.0);
const URGENT_PAUSE: Duration = seconds(0.025);
/// While deleting is delayed, late writes and the reasons to end the delay are looked for this often.
const DELAY_PAUSE: Duration = seconds(0.2);
/// Records that are deleted in one transaction.
const BATCH: usize = 100;
/// A job that is still adding rows to a bucket after so many passes over it leaves them as strays.
const MOST_PASSES: u32 = 3;

pub struct Collector<H: Host> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    late_writes: Rc<LateWrites<H>>,
    inquiry: Rc<Inquiry<H>>,
    views: Rc<Views<H>>,
    pub delay: Delay<H>,
    reviewed_at: Cell<Instant>,
    /// Until when something waits for the rows of each bucket to go, or under `None` for all.
    waiters: RefCell<BTreeMap<Option<BucketId>, Instant>>,
    /// The last step left a bucket for a view's sake.
    is_waiting_for_views: Cell<bool>,
    pub service: Rc<Service>,
    /// Garbage with no rows. Without authority, that holds only while `foreign_changes` stays as
    /// noted.
    emptied: RefCell<BTreeMap<BucketId, Option<u64>>>,
    /// Garbage that had rows again after it was emptied. That is mended once, lest a job that keeps
    /// adding rows keep the record for ever.
    refilled: RefCell<BTreeSet<BucketId>>,
    /// What `strays` had reached when the last bucket on those terms was taken out.
    past_strays: Cell<u64>,
}

impl<H: Host> Collector<H> {
    #[expect(clippy::too_many_arguments, reason = "it is handed each part that it uses")]
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
        leases: &Rc<Leases<H>>,
        late_writes: &Rc<LateWrites<H>>,
        inquiry: &Rc<Inquiry<H>>,
        views: &Rc<Views<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            late_writes: late_writes.clone(),
            inquiry: inquiry.clone(),
            views: views.clone(),
            delay: Delay::new(&context.host, leases, late_writes),
            reviewed_at: Cell::default(),
            waiters: RefCell::default(),
            is_waiting_for_views: Cell::default(),
            service: Service::new("gc"),
            emptied: RefCell::default(),
            refilled: RefCell::default(),
            past_strays: Cell::default(),
        })
    }

    pub fn note_change(&self, id: BucketId) {
        self.edit_emptied(|emptied| emptied.remove(&id));
        self.refilled.borrow_mut().remove(&id);
    }

    pub fn forget(&self) {
        // Rows that arrive from now on are not counted, so a call that relies on that is void.
        self.past_strays.update(|past| past + u64::from(self.is_any_provisional()));
        self.edit_emptied(BTreeMap::clear);
    }

    /// The garbage buckets that have no rows, in order.
    fn emptied(&self) -> Vec<BucketId> {
        let (emptied, now) = (self.emptied.borrow(), LazyCell::new(|| self.host.foreign_changes()));
        emptied.iter().filter(|(_, at)| at.is_none_or(|at| at == *now)).map(|(id, _)| *id).collect()
    }

    /// Whether these many garbage records all have no rows.
    pub fn is_emptied(&self, garbage: u32) -> bool {
        garbage == 0 || garbage as usize == self.emptied().len()
    }

    fn is_any_provisional(&self) -> bool {
        self.emptied.borrow().values().any(Option::is_some)
    }

    /// Grows when rows of an emptied bucket may have arrived. It never falls, since a fall could
    /// cancel the growth of a counter that it is added to. It stays as it is when a new master
    /// deletes such a bucket's record, which disturbs no map-reduce call.
    pub fn strays(&self) -> u64 {
        let present = if self.is_any_provisional() { self.host.foreign_changes() } else { 0 };
        self.past_strays.get() + present
    }

    fn edit_emptied<T>(&self, edit: impl FnOnce(&mut BTreeMap<BucketId, Option<u64>>) -> T) {
        let was_provisional = self.is_any_provisional();
        edit(&mut self.emptied.borrow_mut());
        if was_provisional && !self.is_any_provisional() {
            self.past_strays.update(|past| past + self.host.foreign_changes());
        }
    }

    /// Has idle views give way until that time: to the return of one bucket, or with `None` to a
    /// map-reduce call.
    pub fn hurry(&self, id: Option<BucketId>, until: Instant) {
        let earlier = self.waiters.borrow_mut().insert(id, until);
        let is_news = earlier.is_none_or(|end| end <= self.host.now());
        if self.delay.end() || self.is_waiting_for_views.get() && is_news {
            self.service.wake();
        }
    }

    /// Whether this master is sending one batch after another, with no pause between them.
    pub fn set_sending(&self, is_sending: bool) {
        if self.delay.set_sending(is_sending) {
            self.service.wake();
        }
    }

    fn urgency(&self, id: BucketId) -> Option<Urgency> {
        let (waiters, now) = (self.waiters.borrow(), self.host.now());
        let is_awaited = |key| waiters.get(&key).is_some_and(|&until| now < until);
        (is_awaited(None).then_some(Urgency::MapReduce))
            .or(is_awaited(Some(id)).then_some(Urgency::Return))
    }

    /// A replica's answer to its master's collector.
    pub fn answer_in_use(
        &self,
        ids: Vec<BucketId>,
        urgent: Vec<(BucketId, Urgency)>,
    ) -> Result<InUse> {
        let (urgent, read) = (BTreeMap::from_iter(urgent), self.replicas.in_use(ids.clone())?);
        let is_in_view =
            |id: &_| !read.contains(id) && self.views.keeps(*id, urgent.get(id).copied());
        let in_views = Vec::from_iter(ids.into_iter().filter(is_in_view));
        Ok(InUse { bids_not_ok: [&read[..], &in_views].concat(), in_views })
    }

    /// Makes garbage of the sent buckets that nobody needs. Returns why another must wait, unless
    /// that is for a view.
    async fn give_up_sent(&self, epoch: Epoch) -> Result<Option<String>> {
        let is_in_view = |id| self.views.keeps(id, self.urgency(id));
        let sent = self.host.list(Status::Sent, usize::MAX)?;
        let (kept, sent): (Vec<_>, Vec<_>) = sent.into_iter().partition(|&id| is_in_view(id));
        self.is_waiting_for_views.set(!kept.is_empty());
        let (decisions, mut problem) = self.inquiry.decide(&sent).await?;
        if decisions.is_empty() {
            return Ok(problem);
        }
        let ids: Vec<_> = decisions.iter().map(|decision| decision.case.id).collect();
        let urgent = ids.iter().filter_map(|&id| Some((id, self.urgency(id)?))).collect();
        let question = BucketTestGc { ids, urgent: Some(urgent) };
        let answers = self.replicas.ask_in_use(question, self.host.after(REPLICA_TIME)).await?;
        let mut free = Vec::new();
        for case in decisions.iter().map(|decision| &decision.case) {
            let id = case.id;
            if answers.iter().any(|it| it.is_read(id)) || self.host.references(id).reads > 0 {
                problem.get_or_insert(format!("bucket {id} stays 'sent': a call is reading it"));
            } else if answers.iter().any(|it| it.in_views.contains(&id)) || is_in_view(id) {
                self.is_waiting_for_views.set(true);
            } else if case.record.status == Status::Sent && self.inquiry.still_stands(case) {
                free.push(id);
            }
        }
        self.records.set_status(epoch, &free, Status::Garbage, None).await?;
        Ok(problem)
    }

    /// Deletes a bucket's rows, for as long as `check` passes before each transaction.
    pub async fn erase(
        &self,
        id: BucketId,
        pacer: &Pacer,
        saves_late_writes: bool,
        check: impl Fn() -> Result,
    ) -> Result {
        self.host.check_spaces(&[])?;
        let mut eraser = self.host.open_eraser(id).await?;
        let (mut passes, mut found_before) = (1, self.late_writes.found_count());
        loop {
            check()?;
            let (erased, is_done) = self.records.write(self.host.erase_rows(&mut eraser)).await?;
            if saves_late_writes {
                self.late_writes.check(erased).await?;
            }
            if is_done {
                // A late row may have been added behind the eraser.
                let found = self.late_writes.found_count();
                if found == found_before || !saves_late_writes || passes == MOST_PASSES {
                    return Ok(());
                }
                (passes, found_before) = (passes + 1, found);
                eraser = self.host.open_eraser(id).await?;
            }
            self.replicas.pace(pacer).await;
        }
    }

    /// Returns why a bucket could not be emptied, if one could not.
    async fn empty_garbage(&self, epoch: Epoch, ids: &[BucketId], pacer: &Pacer) -> Option<String> {
        let (mut problem, emptied) = (None, self.emptied());
        let mut ids = ids.to_vec();
        ids.retain(|id| emptied.binary_search(id).is_err() && !self.records.is_busy(*id));
        if !ids.is_empty()
            && let Err(error) = self.save_late_writes(&ids).await
        {
            return Some(self.host.describe(&error));
        }
        let mut done = Vec::new();
        for id in ids {
            let check = || {
                self.role.check_may_settle(epoch)?;
                let is_garbage = self.records.status(id)? == Some(Status::Garbage);
                is_garbage.then_some(()).ok_or_else(|| Error::WrongBucket {
                    bucket_id: id,
                    reason: "it is no longer garbage".into(),
                    destination: None,
                })
            };
            let mark = (!self.role.is_caught_up()).then(|| self.host.foreign_changes());
            match self.erase(id, pacer, true, check).await.and_then(|()| check()) {
                Ok(()) => {
                    done.push(id);
                    self.edit_emptied(|emptied| emptied.insert(id, mark));
                }
                Err(error) => _ = problem.get_or_insert_with(|| self.host.describe(&error)),
            }
            self.context.unblocked.announce();
        }
        let refilled = self.find_refilled(&done).await;
        for id in done {
            match &refilled {
                Ok(ids) if !ids.contains(&id) || !self.refilled.borrow_mut().insert(id) => {
                    self.late_writes.release(id);
                }
                _ => self.edit_emptied(|emptied| emptied.remove(&id)),
            }
        }
        let asked = self.late_writes.ask_owners().await;
        problem.or(refilled.and(asked).err().map(|e| self.host.describe(&e)))
    }

    /// The eraser misses a row that a job is deleting, and that deletion may then be rolled back.
    async fn find_refilled(&self, ids: &[BucketId]) -> Result<BTreeSet<BucketId>> {
        let mut found = BTreeSet::new();
        let spaces = self.host.spaces().into_iter().filter(|space| !space.hides_writes);
        let names: Vec<_> = spaces.map(|space| space.name).collect();
        if !ids.is_empty() && !names.is_empty() {
            let mut reader = self.host.open_rows(ids, Some(&names)).await?;
            while let Some(chunk) = self.host.read_rows(&mut reader).await? {
                found.insert(chunk.bucket);
            }
        }
        Ok(found)
    }

    async fn save_late_writes(&self, ids: &[BucketId]) -> Result {
        self.host.check_spaces(&[])?;
        self.late_writes.begin(&self.context.place(), ids).await
    }

    /// Buckets that are waiting to come back go first.
    fn take_batch(&self, garbage: &mut Vec<BucketId>) -> Vec<BucketId> {
        let is_awaited = |id: &mut BucketId| self.waiters.borrow().contains_key(&Some(*id));
        let awaited: Vec<_> = garbage.extract_if(.., is_awaited).take(BATCH).collect();
        if awaited.is_empty() {
            garbage.drain(..BATCH.min(garbage.len())).collect()
        } else {
            awaited
        }
    }

    /// Returns why a bucket could not be emptied, if one could not.
    async fn delete_garbage(&self, epoch: Epoch) -> Result<Option<String>> {
        let (pacer, mut problem) = (Pacer::default(), None);
        let mut garbage = self.host.list(Status::Garbage, usize::MAX)?;
        // A wait for the replicas does not cover a record that is on its way to the log.
        garbage.retain(|&id| !self.host.is_pending(Some(id)));
        // Asked before the rows go, since replicas take a while over many deletions.
        let is_everywhere = !garbage.is_empty()
            && self.role.is_caught_up()
            && self.replicas.reach(self.host.after(RECORD_TIME)).await == Reach::All;
        while !garbage.is_empty() {
            let batch = self.take_batch(&mut garbage);
            problem = problem.or(self.empty_garbage(epoch, &batch, &pacer).await);
            if is_everywhere {
                let emptied = self.emptied();
                let ids = batch.iter().filter(|id| emptied.binary_search(id).is_ok());
                self.records.change(epoch, ids.map(|&id| Change::Delete { id }).collect()).await?;
            }
        }
        Ok(problem)
    }

    /// A master that may delete nothing can still see which garbage has no rows, as after a
    /// restart. Map-reduce calls need not wait for that.
    async fn find_emptied(&self) -> Result {
        let (epoch, emptied) = (self.role.epoch(), self.emptied());
        self.host.check_spaces(&[])?;
        let garbage = self.host.list(Status::Garbage, usize::MAX)?;
        for id in garbage.into_iter().filter(|id| emptied.binary_search(id).is_err()) {
            let (mark, version) = (self.host.foreign_changes(), self.records.version.get());
            let is_empty = self.host.size(&[id], 0).await?.iter().all(|&rows| rows == 0);
            let is_same = epoch == self.role.epoch() && version == self.records.version.get();
            if is_empty
                && is_same
                && self.records.status(id)? == Some(Status::Garbage)
                && !self.records.is_busy(id)
            {
                self.emptied.borrow_mut().insert(id, Some(mark));
                self.context.unblocked.announce();
            }
        }
        Ok(())
    }

    /// `None` unless deleting is delayed.
    async fn step_of_delay(&self) -> Option<Next> {
        let (now, due_at) = (self.host.now(), self.reviewed_at.get() + DELAY_PAUSE);
        if self.delay.is_on() && now < due_at {
            return Some(Next::after(due_at - now));
        } else if self.delay.review() && self.save_late_writes(&[]).await.is_err() {
            self.delay.end();
        }
        self.delay.is_on().then(|| {
            self.reviewed_at.set(now);
            Next::after(DELAY_PAUSE)
        })
    }

    async fn collector_step(&self) -> Next {
        let has_work = || {
            self.records
                .has_any(|status| matches!(status, Status::Sent | Status::Garbage))
                .unwrap_or(true)
        };
        if !has_work() {
            return Next::after(FOREVER);
        }
        let Ok(epoch) = self.role.right_to_settle() else {
            return Next::retry(self.find_emptied().await.err().map(|e| self.host.describe(&e)));
        };
        if let Some(next) = self.step_of_delay().await {
            return next;
        }
        self.service.set_activity("collecting");
        let as_text = |outcome: Result<_>| outcome.unwrap_or_else(|e| Some(self.host.describe(&e)));
        // What stops sent buckets must not keep the garbage.
        let obstacle = as_text(self.give_up_sent(epoch).await);
        let problem = as_text(self.delete_garbage(epoch).await).or(obstacle);
        // A bucket may stay `sent` for long, and the log's keys must not pile up meanwhile.
        let unsaved = as_text(self.save_late_writes(&[]).await.map(|()| None));
        let problem = problem.or(unsaved);
        let now = self.host.now();
        self.waiters.borrow_mut().retain(|_, until| now < *until);
        let pause = match self.is_waiting_for_views.get() && problem.is_none() {
            true if self.waiters.borrow().is_empty() => Some(VIEW_PAUSE),
            true => Some(URGENT_PAUSE),
            false => (!has_work()).then_some(FOREVER),
        };
        Next { pause, problem }
    }

    /// Starts, wakes or stops its service.
    pub fn run_if(&self, should_run: bool) {
        self.this.set_running(&self.host, &self.service, should_run, async |this| {
            this.collector_step().await
        });
    }
}
