//! Creating a new cluster's buckets. A router's plan is stored on our masters before the first
//! bucket and cleared after the last, so that a second call finishes what a first one began.
//! This file is the master's side.

mod router;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

pub use router::bootstrap;

use super::error::refusal;
use super::host::{Change, Host, Time};
use super::records::admission;
use super::wait::Wait;
use super::{Error, Result, Storage};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;

/// Buckets in one transaction.
const CHUNK: u32 = 1000;
/// For the replicas, where the router sets no limit of its own.
const REPLICA_TIME: Time = 5.0;
/// For a chunk that another router is creating.
const COMMIT_TIME: Time = 5.0;

/// One replicaset's part of the plan: its id, its first bucket, and their number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share(pub ReplicasetId, pub BucketId, pub u32);

/// What `_schema` holds, under a key that upstream ignores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredPlan {
    pub plan: Vec<Share>,
    /// This replicaset has created its part.
    pub is_done: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BootstrapState {
    /// Its buckets, in any state.
    pub count: u32,
    pub is_ours: bool,
    pub plan: Option<Vec<Share>>,
    pub is_done: bool,
}

/// Upstream's replicas accept a new record only as `receiving`.
fn creation(first: BucketId, count: u32) -> Vec<Change> {
    let record = Record { status: Status::Active, destination: None, generation: 0 };
    let create = |id| [admission(id, None, 0), Change::Replace { id, record: record.clone() }];
    (first..first.saturating_add(count)).flat_map(create).collect()
}

impl<H: Host> Storage<H> {
    pub async fn force_create(&self, first: BucketId, count: u32) -> Result {
        for done in (0..count).step_by(CHUNK as usize) {
            self.host.commit(creation(first.saturating_add(done), CHUNK.min(count - done))).await?;
        }
        Ok(())
    }

    /// The buckets that are missing here may be on an instance that was master before. One that
    /// has never joined the replicaset was not, so a new cluster need not wait for it.
    async fn await_predecessors(&self) -> Result {
        let (reign, mut members) = (self.reign(), self.others());
        members.retain(|id| !self.host.confirmations(id).is_empty());
        if members.len() == self.others().len() {
            return self.await_authority().await.map(drop);
        }
        let is_level = self.is_caught_up()
            || try_join_all(members.iter().map(|id| self.catch_up_with(id))).await.is_ok();
        if is_level && reign == self.reign() { Ok(()) } else { self.check_authority(reign) }
    }

    pub(super) async fn bootstrap_state(&self) -> Result<BootstrapState> {
        self.check_master()?;
        self.host.ensure_schema().await?;
        let is_unfinished = self.host.stored_plan().is_some_and(|stored| !stored.is_done);
        if is_unfinished || self.host.count(None) == 0 {
            self.await_predecessors().await?;
        }
        // Buckets that another router is creating show already, and may still be rolled back.
        let is_final = || self.host.stored_plan().is_none() || !self.host.is_pending(None);
        if !self.host.until(&self.changed, self.host.after(COMMIT_TIME), is_final).await {
            return Err(Error::timeout("the buckets of another bootstrap are not committed yet"));
        }
        let (plan, is_done) = self.host.stored_plan().map(|s| (s.plan, s.is_done)).unzip();
        let count = self.host.count(None);
        Ok(BootstrapState { count, is_ours: true, plan, is_done: is_done == Some(true) })
    }

    pub(super) async fn store_plan(&self, plan: Vec<Share>) -> Result {
        let now = self.bootstrap_state().await?;
        if now.count > 0 || now.is_done && now.plan.as_ref() != Some(&plan) {
            return Err(refusal!(NonEmpty));
        }
        let stored = Some(StoredPlan { plan, is_done: false });
        self.host.commit(vec![Change::Plan { stored }]).await
    }

    /// Creates the next buckets of this replicaset's share. Returns whether it is complete. Until
    /// then the cluster lacks buckets, so no rebalancer moves any, and the count tells the progress.
    /// It is read anew for each chunk, since another router may be carrying out the same plan.
    pub(super) async fn create_share(
        &self,
        plan: Vec<Share>,
        most: u32,
        timeout: Option<Time>,
    ) -> Result<bool> {
        let (place, deadline) = (self.place(), self.host.after(timeout.unwrap_or(REPLICA_TIME)));
        let is_own = |share: &&Share| place.find(share.0.as_str()).ok() == Some(&place.replicaset);
        for _ in (0..most).step_by(CHUNK as usize) {
            let now = self.bootstrap_state().await?;
            if now.plan.as_ref() != Some(&plan) {
                return Err(refusal!(NonEmpty));
            } else if now.is_done {
                // A replica that is promoted right after the bootstrap must have the buckets.
                self.favour_replicas(&self.host.vclock(), deadline).await;
                return Ok(true);
            }
            let Share(_, first, count) = plan
                .iter()
                .find(is_own)
                .ok_or_else(|| refusal!(NoSuchReplicaset, &place.replicaset))?;
            let left = count.saturating_sub(now.count);
            let mut changes = creation(first.saturating_add(now.count), left.min(CHUNK));
            let stored = Some(StoredPlan { plan: plan.clone(), is_done: left <= CHUNK });
            changes.push(Change::Plan { stored });
            self.host.commit(changes).await?;
        }
        Ok(false)
    }

    pub(super) async fn clear_plan(&self) -> Result {
        self.bootstrap_state().await?;
        self.host.commit(vec![Change::Plan { stored: None }]).await
    }
}
