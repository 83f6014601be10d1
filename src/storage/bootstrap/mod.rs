//! Creating a new cluster's buckets. A router's plan is stored on our masters before the first
//! bucket and cleared after the last, so that a second call finishes what a first one began.
//! This is the master's side, and src/router/bootstrap.rs the router's.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::protocol::error::{Error, Result};
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BootstrapState, Share};
use crate::storage::context::Context;
use crate::storage::host::{Change, RecordStore, Replication, RoleControl, StoredPlan};
use crate::storage::records::admission;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;
use crate::storage::take_over::catch_up::CatchUp;

/// Buckets in one transaction.
const CHUNK: u32 = 1000;
/// For a chunk that another router is creating.
const COMMIT_TIME: Duration = seconds(5.0);

/// Upstream's replicas accept a new record only as `receiving`.
fn creation(first: BucketId, count: u32) -> Vec<Change> {
    let record = Record::new(Status::Active, 0);
    let create = |id| [admission(id, None, 0), Change::Replace { id, record: record.clone() }];
    (first..first.saturating_add(count)).flat_map(create).collect()
}

pub struct Bootstrap<H: RecordStore + Replication + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    replicas: Rc<Replicas<H>>,
    catch_up: Rc<CatchUp<H>>,
}

impl<H: RecordStore + Replication + RoleControl> Bootstrap<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        replicas: &Rc<Replicas<H>>,
        catch_up: &Rc<CatchUp<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            replicas: replicas.clone(),
            catch_up: catch_up.clone(),
        })
    }

    pub async fn force_create(&self, first: BucketId, count: u32) -> Result {
        for done in (0..count).step_by(CHUNK as usize) {
            self.host.commit(creation(first.saturating_add(done), CHUNK.min(count - done))).await?;
        }
        Ok(())
    }

    /// The buckets that are missing here may be on an instance that was master before. One that
    /// has never joined the replicaset was not, so a new cluster need not wait for it.
    async fn await_predecessors(&self) -> Result {
        let (epoch, mut members) = (self.role.epoch(), self.replicas.others());
        members.retain(|id| !self.host.confirmations(id).is_empty());
        if members.len() == self.replicas.others().len() {
            return self.role.await_authority().await.map(drop);
        }
        let is_level = self.role.is_caught_up()
            || try_join_all(members.iter().map(|id| self.catch_up.catch_up_with(id))).await.is_ok();
        if is_level && epoch == self.role.epoch() {
            Ok(())
        } else {
            self.role.check_authority(epoch)
        }
    }

    pub async fn bootstrap_state(&self) -> Result<BootstrapState> {
        self.role.check_master()?;
        self.host.ensure_schema().await?;
        let is_unfinished = self.host.stored_plan()?.is_some_and(|stored| !stored.is_done);
        if is_unfinished || self.host.count(None)? == 0 {
            self.await_predecessors().await?;
        }
        // Buckets that another router is creating show already, and may still be rolled back.
        let is_final =
            || self.host.stored_plan().is_ok_and(|it| it.is_none()) || !self.host.is_pending(None);
        if !self.host.until(&self.context.changed, self.host.after(COMMIT_TIME), is_final).await {
            return Err(Error::timeout("the buckets of another bootstrap are not committed yet"));
        }
        let (plan, is_done) = self.host.stored_plan()?.map(|s| (s.plan, s.is_done)).unzip();
        let count = self.host.count(None)?;
        Ok(BootstrapState { count, is_ours: true, plan, is_done: is_done == Some(true) })
    }

    pub async fn store_plan(&self, plan: Vec<Share>) -> Result {
        let now = self.bootstrap_state().await?;
        if now.count > 0 || now.is_done && now.plan.as_ref() != Some(&plan) {
            return Err(Error::NonEmpty);
        }
        let stored = Some(StoredPlan { plan, is_done: false });
        self.host.commit(vec![Change::Plan { stored }]).await
    }

    /// Creates the next buckets of this replicaset's share. Returns whether it is complete. Until
    /// then the cluster lacks buckets, so no rebalancer moves any, and the count tells the
    /// progress. It is read anew for each chunk, since another router may be carrying out the same
    /// plan.
    pub async fn create_share(
        &self,
        plan: Vec<Share>,
        most: u32,
        timeout: Duration,
    ) -> Result<bool> {
        let (place, deadline) = (self.context.place(), self.host.after(timeout));
        let is_own = |share: &&Share| place.find(share.0.as_str()).ok() == Some(&place.replicaset);
        for _ in (0..most).step_by(CHUNK as usize) {
            let now = self.bootstrap_state().await?;
            if now.plan.as_ref() != Some(&plan) {
                return Err(Error::NonEmpty);
            } else if now.is_done {
                // A replica that is promoted right after the bootstrap must have the buckets.
                self.replicas.favour_replicas(&self.host.vclock(), deadline).await;
                return Ok(true);
            }
            let Share(_, first, count) = plan
                .iter()
                .find(is_own)
                .ok_or_else(|| Error::NoSuchReplicaset { replicaset: place.replicaset.clone() })?;
            let left = count.saturating_sub(now.count);
            let mut changes = creation(first.saturating_add(now.count), left.min(CHUNK));
            let stored = Some(StoredPlan { plan: plan.clone(), is_done: left <= CHUNK });
            changes.push(Change::Plan { stored });
            let total: u64 = plan.iter().map(|share| u64::from(share.2)).sum();
            if left <= CHUNK && total == u64::from(place.config.bucket_count) {
                changes.push(Change::Count { count: place.config.bucket_count });
            }
            self.host.commit(changes).await?;
        }
        Ok(false)
    }

    /// For a replicaset that the bootstrap gave no count. A router has found that the masters of
    /// so many replicasets all have this one, and that their buckets are exactly 1 to it.
    pub async fn store_count(&self, count: u32, replicasets: usize) -> Result {
        self.role.authority()?;
        let config = self.context.place().config.clone();
        if (count, replicasets) != (config.bucket_count, config.sharding.len()) {
            return Err(Error::InvalidCfg { reason: "the router's is not this storage's".into() });
        }
        self.host.commit(vec![Change::Count { count }]).await
    }

    pub async fn clear_plan(&self) -> Result {
        self.bootstrap_state().await?;
        self.host.commit(vec![Change::Plan { stored: None }]).await
    }
}
