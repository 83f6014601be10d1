//! The recovery service: settles the buckets that a broken transfer left `readonly`, `sending` or
//! `receiving`. It runs on a master that has authority, or is an heir.

mod answer;
mod ask;
pub mod collector;
pub mod late;
mod restate;
mod verdict;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

pub use answer::{Asker, Sightings, UpstreamStat};
use ask::Decision;

use super::Storage;
use super::host::{FOREVER, Host, Level, Time};
use super::service::{Next, Service};
use crate::bucket::BucketId;
use crate::bucket::state::Status;

/// A source that falls silent announces nothing.
const WATCH_PAUSE: Time = 0.5;

pub struct Recovery {
    pub service: Service,
    /// Buckets whose present record a transfer of this reign wrote, with the replicaset as it is.
    own: RefCell<BTreeSet<BucketId>>,
    /// Buckets that the running step may still decide.
    open: RefCell<BTreeSet<BucketId>>,
    pub restater: Service,
    /// Since the replicas' records were compared, no other master has changed one.
    are_records_equal: Cell<bool>,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            service: Service::new("recovery"),
            own: RefCell::default(),
            open: RefCell::default(),
            restater: Service::new("restate"),
            are_records_equal: Cell::new(false),
        }
    }
}

impl Recovery {
    pub fn set_own(&self, ids: &[BucketId], is_own: bool) {
        let mut own = self.own.borrow_mut();
        ids.iter().for_each(|id| _ = if is_own { own.insert(*id) } else { own.remove(id) });
    }

    pub fn is_own(&self, id: BucketId) -> bool {
        self.own.borrow().contains(&id)
    }

    pub fn note_change(&self, id: BucketId, is_replicated: bool) {
        self.set_own(&[id], false);
        if is_replicated && self.are_records_equal.replace(false) {
            self.restater.wake();
        }
    }

    pub fn forget(&self) {
        self.own.take();
        self.are_records_equal.set(false);
    }
}

impl<H: Host> Storage<H> {
    pub(super) async fn recovery_step(&self) -> Next {
        let moving = Status::ALL.into_iter().filter(|status| status.is_moving());
        let mut ids: Vec<_> = moving.flat_map(|s| self.host.list(s, usize::MAX)).collect();
        let Some(reign) = self.custody().ok().filter(|_| !ids.is_empty()) else {
            return Next::after(FOREVER);
        };
        ids.retain(|&id| !self.is_busy(id) && !self.is_arriving(id));
        if ids.is_empty() {
            return Next::after(WATCH_PAUSE);
        }
        self.recovery.service.set_activity("recovering");
        self.recovery.open.replace(ids.iter().copied().collect());
        let (decisions, mut problem) = self.decide(&ids).await;
        // A destination's word rules out only dropping the copy. If it voided keeping it too, a
        // source that asks again and again could hold the bucket up for ever.
        let is_open = |Decision { case, status, .. }: &&Decision| {
            let keeps_copy = case.record.status == Status::Receiving && *status == Status::Active;
            (keeps_copy || self.recovery.open.borrow().contains(&case.id))
                && self.still_stands(case)
        };
        for decision in decisions.iter().filter(is_open) {
            let (id, was, status) =
                (decision.case.id, decision.case.record.status, decision.status);
            match self.turn(reign, &[id], status, decision.owner.as_ref()).await {
                Ok(()) => {
                    let format = "recovery: a '%s' bucket, %s, is now '%s'";
                    self.host.log(Level::Info, format, &[&was, &id, &status]);
                }
                Err(error) => _ = problem.get_or_insert_with(|| self.host.describe(&error)),
            }
        }
        Next::retry(problem)
    }
}
