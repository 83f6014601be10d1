//! The collector: deletes the rows and the records of buckets that have left. A `sent` bucket is
//! kept until its new owner is known to have it on every replica, and no call here is reading it.

use super::error::refusal;
use super::host::{Change, FOREVER, Host, Time};
use super::replicas::Pacer;
use super::role::Reign;
use super::service::{Next, Service};
use super::wait::Wait;
use super::{Result, Storage};
use crate::bucket::BucketId;
use crate::bucket::state::Status;

const REPLICA_TIME: Time = 10.0;
/// Records that are deleted in one transaction.
const BATCH: usize = 100;

pub struct Collector {
    pub service: Service,
}

impl Default for Collector {
    fn default() -> Self {
        Self { service: Service::new("gc") }
    }
}

impl<H: Host> Storage<H> {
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
    pub(super) async fn erase(
        &self,
        id: BucketId,
        pacer: &Pacer,
        check: impl Fn() -> Result,
    ) -> Result {
        self.host.check_spaces(&[])?;
        let mut eraser = self.host.open_eraser(id).await?;
        loop {
            check()?;
            if self.write_rows(self.host.erase_rows(&mut eraser)).await? {
                return Ok(());
            }
            self.pace(pacer).await;
        }
    }

    /// Returns why a bucket could not be deleted, if one could not.
    async fn delete_garbage(&self, reign: Reign) -> Result<Option<String>> {
        let (pacer, mut problem) = (Pacer::default(), None);
        let is_garbage = |id| self.status(id) == Some(Status::Garbage);
        for batch in self.host.list(Status::Garbage, usize::MAX).chunks(BATCH) {
            let mut emptied = Vec::new();
            for &id in batch.iter().filter(|&&id| !self.is_busy(id)) {
                let check = || {
                    self.check_authority(reign)?;
                    let refusal = || refusal!(WrongBucket, id, "it is no longer garbage");
                    is_garbage(id).then_some(()).ok_or_else(refusal)
                };
                match self.erase(id, &pacer, check).await {
                    Ok(()) => emptied.push(id),
                    Err(error) => _ = problem.get_or_insert_with(|| self.host.describe(&error)),
                }
            }
            let deletions = emptied.into_iter().filter(|&id| is_garbage(id));
            self.change(reign, deletions.map(|id| Change::Delete { id }).collect()).await?;
        }
        Ok(problem)
    }

    pub(super) async fn collector_step(&self) -> Next {
        let has_work = || self.has_any(|status| matches!(status, Status::Sent | Status::Garbage));
        let Some(reign) = self.authority().ok().filter(|_| has_work()) else {
            return Next::after(FOREVER);
        };
        self.collector.service.set_activity("collecting");
        let as_text = |outcome: Result<_>| outcome.unwrap_or_else(|e| Some(self.host.describe(&e)));
        // What stops sent buckets must not keep the garbage.
        let obstacle = as_text(self.give_up_sent(reign).await);
        let problem = as_text(self.delete_garbage(reign).await).or(obstacle);
        Next { pause: (!has_work()).then_some(FOREVER), problem }
    }
}
