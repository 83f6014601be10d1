//! The collector: deletes the rows and the records of buckets that have left. A `sent` bucket is
//! kept until its new owner is known to have it, and no call here is reading it.
//!
//! An emptied record stays until every replica has it. An instance that is gone may bring more of
//! the bucket's rows when it returns, or as a master may have written that record itself.

use std::cell::{LazyCell, RefCell};
use std::collections::BTreeMap;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::storage::error::refusal;
use crate::storage::host::{Change, FOREVER, Host, Time};
use crate::storage::replication::replicas::Pacer;
use crate::storage::replication::survivors::Reach;
use crate::storage::role::Reign;
use crate::storage::service::{Next, Service};
use crate::storage::wait::Wait;
use crate::storage::{Result, Storage};

const REPLICA_TIME: Time = 10.0;
/// Replicas that need longer for a `garbage` record are asked again later.
const RECORD_TIME: Time = 1.0;
/// Records that are deleted in one transaction.
const BATCH: usize = 100;
/// A job that is still adding rows to a bucket after so many passes over it leaves them as strays.
const MOST_PASSES: u32 = 3;

pub struct Collector {
    pub service: Service,
    /// Garbage with no rows. Without authority, that holds only while `foreign_changes` stays as noted.
    emptied: RefCell<BTreeMap<BucketId, Option<u64>>>,
}

impl Default for Collector {
    fn default() -> Self {
        Self { service: Service::new("gc"), emptied: RefCell::default() }
    }
}

impl Collector {
    pub fn note_change(&self, id: BucketId) {
        self.emptied.borrow_mut().remove(&id);
    }

    pub fn forget(&self) {
        self.emptied.take();
    }
}

impl<H: Host> Storage<H> {
    /// The garbage buckets that have no rows, in order.
    fn emptied(&self) -> Vec<BucketId> {
        let (emptied, now) =
            (self.collector.emptied.borrow(), LazyCell::new(|| self.foreign_changes()));
        emptied.iter().filter(|(_, at)| at.is_none_or(|at| at == *now)).map(|(id, _)| *id).collect()
    }

    /// Whether these many garbage records all have no rows.
    pub(in crate::storage) fn is_emptied(&self, garbage: u32) -> bool {
        garbage == 0 || garbage as usize == self.emptied().len()
    }

    /// Grows when rows of an emptied bucket may have arrived.
    pub(in crate::storage) fn strays(&self) -> u64 {
        let is_provisional = self.collector.emptied.borrow().values().any(Option::is_some);
        if is_provisional { self.foreign_changes() } else { 0 }
    }

    /// Makes garbage of the sent buckets that nobody needs. Returns why another must wait.
    async fn give_up_sent(&self, reign: Reign) -> Result<Option<String>> {
        let (decisions, mut problem) = self.decide(&self.host.list(Status::Sent, usize::MAX)).await;
        if decisions.is_empty() {
            return Ok(problem);
        }
        let ids: Vec<_> = decisions.iter().map(|decision| decision.case.id).collect();
        let read_elsewhere = self.read_on_replicas(&ids, self.host.after(REPLICA_TIME)).await?;
        let mut free = Vec::new();
        for case in decisions.iter().map(|decision| &decision.case) {
            let id = case.id;
            if read_elsewhere.contains(&id) || self.host.references(id).reads > 0 {
                problem.get_or_insert(format!("bucket {id} stays 'sent': a call is reading it"));
            } else if case.record.status == Status::Sent && self.still_stands(case) {
                free.push(id);
            }
        }
        self.turn(reign, &free, Status::Garbage, None).await?;
        Ok(problem)
    }

    /// Deletes a bucket's rows, for as long as `check` passes before each transaction.
    pub(in crate::storage) async fn erase(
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
            let (erased, is_done) = self.write(self.host.erase_rows(&mut eraser)).await?;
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
            self.pace(pacer).await;
        }
    }

    /// Returns why a bucket could not be emptied, if one could not.
    async fn empty_garbage(&self, reign: Reign, ids: &[BucketId], pacer: &Pacer) -> Option<String> {
        let (mut problem, emptied) = (None, self.emptied());
        let mut ids = ids.to_vec();
        ids.retain(|id| emptied.binary_search(id).is_err() && !self.is_busy(*id));
        if !ids.is_empty()
            && let Err(error) = self.save_late_writes(&ids).await
        {
            return Some(self.host.describe(&error));
        }
        for id in ids {
            let check = || {
                self.check_custody(reign)?;
                let is_garbage = self.status(id) == Some(Status::Garbage);
                is_garbage
                    .then_some(())
                    .ok_or_else(|| refusal!(WrongBucket, id, "it is no longer garbage"))
            };
            let mark = (!self.is_caught_up()).then(|| self.foreign_changes());
            match self.erase(id, pacer, true, check).await.and_then(|()| check()) {
                Ok(()) => {
                    self.late_writes.release(id);
                    self.collector.emptied.borrow_mut().insert(id, mark);
                }
                Err(error) => _ = problem.get_or_insert_with(|| self.host.describe(&error)),
            }
            self.turns.changed.announce();
        }
        problem.or(self.late_writes.ask_owners().await.err().map(|e| self.host.describe(&e)))
    }

    async fn save_late_writes(&self, ids: &[BucketId]) -> Result {
        self.host.check_spaces(&[])?;
        self.late_writes.begin(&self.place(), ids).await
    }

    /// Returns why a bucket could not be emptied, if one could not.
    async fn delete_garbage(&self, reign: Reign) -> Result<Option<String>> {
        let (pacer, mut problem) = (Pacer::default(), None);
        let mut garbage = self.host.list(Status::Garbage, usize::MAX);
        // A wait for the replicas does not cover a record that is on its way to the log.
        garbage.retain(|&id| !self.host.is_pending(Some(id)));
        // Asked before the rows go, since replicas take a while over many deletions.
        let is_everywhere = !garbage.is_empty()
            && self.is_caught_up()
            && self.reach(self.host.after(RECORD_TIME)).await == Reach::All;
        for batch in garbage.chunks(BATCH) {
            problem = problem.or(self.empty_garbage(reign, batch, &pacer).await);
            if is_everywhere {
                let emptied = self.emptied();
                let ids = batch.iter().filter(|id| emptied.binary_search(id).is_ok());
                self.change(reign, ids.map(|&id| Change::Delete { id }).collect()).await?;
            }
        }
        Ok(problem)
    }

    /// A master that may delete nothing can still see which garbage has no rows, as after a
    /// restart. Map-reduce calls need not wait for that.
    async fn find_emptied(&self) -> Result {
        let (reign, emptied) = (self.reign(), self.emptied());
        self.host.check_spaces(&[])?;
        let garbage = self.host.list(Status::Garbage, usize::MAX);
        for id in garbage.into_iter().filter(|id| emptied.binary_search(id).is_err()) {
            let (mark, version) = (self.foreign_changes(), self.records.version.get());
            let is_empty = self.host.size(&[id], 0).await?.iter().all(|&rows| rows == 0);
            let is_same = reign == self.reign() && version == self.records.version.get();
            if is_empty && is_same && self.status(id) == Some(Status::Garbage) && !self.is_busy(id)
            {
                self.collector.emptied.borrow_mut().insert(id, Some(mark));
                self.turns.changed.announce();
            }
        }
        Ok(())
    }

    pub(in crate::storage) async fn collector_step(&self) -> Next {
        let has_work = || self.has_any(|status| matches!(status, Status::Sent | Status::Garbage));
        if !has_work() {
            return Next::after(FOREVER);
        }
        let Ok(reign) = self.custody() else {
            return Next::retry(self.find_emptied().await.err().map(|e| self.host.describe(&e)));
        };
        self.collector.service.set_activity("collecting");
        let as_text = |outcome: Result<_>| outcome.unwrap_or_else(|e| Some(self.host.describe(&e)));
        // What stops sent buckets must not keep the garbage.
        let obstacle = as_text(self.give_up_sent(reign).await);
        let problem = as_text(self.delete_garbage(reign).await).or(obstacle);
        // A bucket may stay `sent` for long, and the log's keys must not pile up meanwhile.
        let unsaved = as_text(self.save_late_writes(&[]).await.map(|()| None));
        let problem = problem.or(unsaved);
        Next { pause: (!has_work()).then_some(FOREVER), problem }
    }
}
