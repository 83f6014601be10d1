//! A new master has no authority over buckets until it has all that the other instances of its
//! replicaset have: its predecessor may have given a bucket away in a change that is still on
//! its way here. `survivors` says what it may do while one of them is gone.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::config::InstanceId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::Level;
use crate::protocol::peers::Peers;
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Checkpoint, Position};
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::records::Records;
use crate::storage::replication::lease::Leases;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;

const ROUND_TIME: Duration = seconds(1.0);
const RETRY_PAUSE: Duration = seconds(0.05);

pub struct CatchUp<H: RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    leases: Rc<Leases<H>>,
    pub service: Rc<Service>,
    /// The instance that the last round failed to catch up with.
    waits_for: RefCell<Option<InstanceId>>,
}

impl<H: RecordStore + Replication + RoleControl> CatchUp<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
        leases: &Rc<Leases<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            leases: leases.clone(),
            service: Service::new("master_sync"),
            waits_for: RefCell::default(),
        })
    }

    /// This instance's position, once it can change `_bucket` no more, nor store or delete a
    /// bucket's rows. Deletions that arrived later could hit a bucket that has come back.
    pub async fn checkpoint(&self, timeout: Duration) -> Result<Position> {
        let is_writing = || self.host.is_pending(None) || self.records.is_writing();
        let is_final = || !self.role.is_master() && !is_writing();
        if !self.host.until(&self.context.changed, self.host.after(timeout), is_final).await {
            let reason =
                if self.role.is_master() { "it is master too" } else { "it is still writing" };
            return Err(Error::timeout(reason));
        }
        self.host.flush_log().await?;
        Ok(Position { vclock: self.host.vclock() })
    }

    pub async fn catch_up_with(&self, instance: &InstanceId) -> Result {
        let (host, deadline) = (&self.host, self.host.after(ROUND_TIME));
        let link = host.link(&self.context.place().replicaset, Some(instance), deadline).await?;
        let theirs =
            host.ask(&link, deadline + ROUND_TIME, Checkpoint { timeout: ROUND_TIME }).await?;
        if !self.replicas.await_own(&theirs.vclock, host.after(ROUND_TIME)).await {
            return Err(Error::plain("it has changes that have not arrived here"));
        }
        Ok(())
    }

    /// Returns the first instance that this one could not catch up with, and whether that leaves
    /// it a provisional master.
    async fn catch_up_with_all(&self) -> Option<(InstanceId, Error, bool)> {
        // A leader has all that a quorum had, and nothing else will ever apply.
        let (is_elected, deadline) = (self.host.election().is_some(), self.host.after(ROUND_TIME));
        if is_elected && self.replicas.await_replicas(deadline).await.is_ok() {
            return None;
        }
        let (present, gone) = self.replicas.roll_call().await;
        let results = join_all(present.iter().map(|id| self.catch_up_with(id))).await;
        let mut failures = present.into_iter().zip(results);
        failures.find_map(|(id, result)| Some((id, result.err()?, false))).or_else(|| {
            Some((gone.into_iter().next()?, Error::plain("it is out of reach"), !is_elected))
        })
    }

    async fn catch_up_step(&self) -> Next {
        let (epoch, place) = (self.role.epoch(), self.context.place());
        self.service.set_activity("catching up");
        let failure = self.catch_up_with_all().await;
        // An instance that has left the config may have passed on more since the others answered.
        if self.role.epoch() != epoch || !self.context.is_at(&place) {
            return Next::after(Duration::ZERO);
        }
        self.waits_for.replace(failure.as_ref().map(|(id, ..)| id.clone()));
        if let Some((id, error, is_provisional)) = failure {
            if self.role.set_provisional(is_provisional) {
                self.records.note_buckets(true);
            }
            let problem = format!(
                "master {} moves no bucket until it has caught up with instance {id}: {}. \
                 Bring that instance back as a replica, or remove it from the config",
                place.instance,
                self.host.describe(&error)
            );
            return Next { pause: Some(RETRY_PAUSE), problem: Some(problem) };
        }
        self.host.log(Level::Info, "this master has caught up with its replicaset", &[]);
        self.role.set_caught_up();
        if self.host.term().is_none() {
            // Only now is its predecessor known to have stepped down.
            self.leases.inherit_leases();
        }
        self.context.reconcile();
        Next::after(Duration::ZERO)
    }

    /// What keeps this master from catching up, once that is more than a matter of moments.
    pub fn catch_up_problem(&self) -> Option<(InstanceId, String)> {
        self.waits_for.borrow().clone().zip(self.context.lasting_problem(&self.service))
    }

    /// Starts, wakes or stops its service.
    pub fn run_if(&self, should_run: bool) {
        self.this.set_running(&self.host, &self.service, should_run, async |this| {
            this.catch_up_step().await
        });
    }
}
