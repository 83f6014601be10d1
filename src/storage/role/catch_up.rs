//! A new master has no authority over buckets until it has all that the other instances of its
//! replicaset have: its predecessor may have given a bucket away in a change that is still on
//! its way here. `survivors` says what it may do while one of them is gone.

use futures_util::future::join_all;

use crate::config::InstanceId;
use crate::storage::host::{Host, Level, Time};
use crate::storage::peers::Peers;
use crate::storage::service::Next;
use crate::storage::wait::Wait;
use crate::storage::wire::{Checkpoint, Position};
use crate::storage::{Error, Result, Storage};

const ROUND_TIME: Time = 1.0;
const RETRY_PAUSE: Time = 0.05;

impl<H: Host> Storage<H> {
    /// This instance's position, once it can change `_bucket` no more, nor store or delete a
    /// bucket's rows. Deletions that arrived later could hit a bucket that has come back.
    pub(in crate::storage) async fn checkpoint(&self, timeout: Time) -> Result<Position> {
        let is_writing = || self.host.is_pending(None) || self.records.writes.get() > 0;
        let is_final = || !self.is_master() && !is_writing();
        if !self.host.until(&self.changed, self.host.after(timeout), is_final).await {
            let reason = if self.is_master() { "it is master too" } else { "it is still writing" };
            return Err(Error::timeout(reason));
        }
        self.host.flush_log().await?;
        Ok(Position { vclock: self.host.vclock() })
    }

    pub(in crate::storage) async fn catch_up_with(&self, instance: &InstanceId) -> Result {
        let (host, deadline) = (&self.host, self.host.after(ROUND_TIME));
        let link = host.link(&self.place().replicaset, Some(instance), deadline).await?;
        let theirs =
            host.ask(&link, deadline + ROUND_TIME, Checkpoint { timeout: ROUND_TIME }).await?;
        if !self.await_own(&theirs.vclock, host.after(ROUND_TIME)).await {
            return Err(Error::plain("it has changes that have not arrived here"));
        }
        Ok(())
    }

    /// Returns the first instance that this one could not catch up with, and whether that leaves
    /// it an heir.
    async fn catch_up_with_all(&self) -> Option<(InstanceId, Error, bool)> {
        // A leader has all that a quorum had, and nothing else will ever apply.
        let (is_elected, deadline) = (self.host.election().is_some(), self.host.after(ROUND_TIME));
        if is_elected && self.await_replicas(deadline).await.is_ok() {
            return None;
        }
        let (present, gone) = self.roll_call().await;
        let results = join_all(present.iter().map(|id| self.catch_up_with(id))).await;
        let mut failures = present.into_iter().zip(results);
        failures.find_map(|(id, result)| Some((id, result.err()?, false))).or_else(|| {
            Some((gone.into_iter().next()?, Error::plain("it is out of reach"), !is_elected))
        })
    }

    pub(in crate::storage) async fn catch_up_step(&self) -> Next {
        let (reign, place) = (self.reign(), self.place());
        self.role.catch_up.set_activity("catching up");
        let failure = self.catch_up_with_all().await;
        // An instance that has left the config may have passed on more since the others answered.
        if self.reign() != reign || !self.is_at(&place) {
            return Next::after(0.0);
        }
        self.role.waits_for.replace(failure.as_ref().map(|(id, ..)| id.clone()));
        if let Some((id, error, is_heir)) = failure {
            self.set_heir(is_heir);
            let problem = format!(
                "master {} moves no bucket until it has caught up with instance {id}: {}. \
                 Bring that instance back as a replica, or remove it from the config",
                place.instance,
                self.host.describe(&error)
            );
            return Next { pause: Some(RETRY_PAUSE), problem: Some(problem) };
        }
        self.host.log(Level::Info, "this master has caught up with its replicaset", &[]);
        self.role.is_caught_up.set(true);
        if self.host.term().is_none() {
            // Only now is its predecessor known to have stepped down.
            self.inherit_leases();
        }
        self.reconcile();
        Next::after(0.0)
    }

    /// What keeps this master from catching up, once that is more than a matter of moments.
    pub(in crate::storage) fn catch_up_problem(&self) -> Option<(InstanceId, String)> {
        self.role.waits_for.borrow().clone().zip(self.lasting_problem(&self.role.catch_up))
    }
}
