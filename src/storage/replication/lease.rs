//! Leases on `_bucket`. A transfer waits only for the instances in its master's config, and with
//! elections only for a quorum of them. So an instance that is cut off could show a bucket as
//! `active` long after it has left, and nothing in its own settings tells it so. One that serves a
//! read on the strength of its record first takes a lease from the master, and no bucket leaves
//! until each holder has locked it or its lease has run out.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::config::InstanceId;
use crate::protocol::error::{Error, Origin, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{Position, TakeLease};
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;

pub const LEASE_TIME: Duration = seconds(0.5);
/// A holder counts on this part of it, since two clocks may not run at quite the same rate.
const TRUSTED_PART: f64 = 0.9;

pub struct Leases<H: RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    replicas: Rc<Replicas<H>>,
    own_until: Cell<Instant>,
    is_asking: Cell<bool>,
    /// The last request for one got no answer.
    is_master_silent: Cell<bool>,
    granted: RefCell<BTreeMap<InstanceId, Instant>>,
    has_lent: Cell<bool>,
    /// Any instance may hold an earlier master's lease until then.
    inherited_until: Cell<Instant>,
    /// A position that covers the lock of every bucket that has left.
    last_lock: RefCell<Vclock>,
}

impl<H: RecordStore + Replication + RoleControl> Leases<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        replicas: &Rc<Replicas<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            replicas: replicas.clone(),
            own_until: Cell::default(),
            is_asking: Cell::default(),
            is_master_silent: Cell::default(),
            granted: RefCell::default(),
            has_lent: Cell::default(),
            inherited_until: Cell::default(),
            last_lock: RefCell::default(),
        })
    }

    /// An earlier master may have granted leases, and sent buckets, until now.
    pub fn inherit_leases(&self) {
        self.inherited_until.set(self.host.after(LEASE_TIME));
        self.last_lock.replace(self.host.vclock());
    }

    /// A leader may have been deposed without knowing it, so it asks a quorum first.
    async fn confirm_leadership(&self) -> Result {
        let epoch = self.role.await_authority().await?;
        self.replicas.await_replicas(self.host.after(LEASE_TIME)).await?;
        // The position leaves out a lock that is on its way to the log.
        let deadline = self.host.after(LEASE_TIME);
        let is_final =
            self.host.until(&self.context.changed, deadline, || !self.host.is_pending(None)).await;
        self.role.check_authority(epoch)?;
        if is_final { Ok(()) } else { Err(Error::Timeout { reason: None }) }
    }

    /// The holder must reach the position before it counts on the lease.
    pub async fn grant_lease(&self, holder: InstanceId) -> Result<Position> {
        let vclock = if self.host.term().is_some() {
            self.confirm_leadership().await?;
            self.host.vclock()
        } else {
            // No other master sends a bucket before this one has stepped down.
            self.role.check_master()?;
            self.last_lock.borrow().clone()
        };
        if self.replicas.others().contains(&holder) {
            self.has_lent.set(true);
            self.granted.borrow_mut().insert(holder, self.host.after(LEASE_TIME));
        } else if holder != self.context.place().instance {
            return Err(Error::ReplicaIsBehind {
                replica: holder.clone(),
                reason: "its master does not wait for it".into(),
            });
        }
        Ok(Position { vclock })
    }

    /// Whether a replica has taken a lease from this instance since it started.
    pub fn has_lent(&self) -> bool {
        self.has_lent.get()
    }

    async fn ask_for_lease(&self, holder: InstanceId, deadline: Instant) -> Result<Position> {
        let link =
            self.host.identified_link(&self.context.place().replicaset, None, deadline).await?;
        if link.kind() != Some(Kind::Ours) {
            return Err(Error::plain("upstream grants no leases").from_peer(Origin::Refused));
        }
        self.host.ask(&link, deadline, TakeLease { holder }).await
    }

    async fn renew_lease(&self) -> Result {
        let holder = self.context.place().instance.clone();
        let until = self.host.after(LEASE_TIME.mul_f64(TRUSTED_PART));
        let answer = if self.role.is_master() {
            self.grant_lease(holder).await
        } else {
            self.ask_for_lease(holder, until).await
        };
        let is_silent = answer.as_ref().is_err_and(|error| error.origin() == Origin::Here);
        self.is_master_silent.set(is_silent);
        if self.replicas.await_own(&answer?.vclock, until).await {
            self.own_until.set(until);
        }
        Ok(())
    }

    /// Without elections, no bucket leaves behind a master's back.
    fn needs_lease(&self) -> bool {
        !self.role.is_master() || self.host.term().is_some()
    }

    /// Whether a bucket that is `active` here cannot have left, at this moment.
    pub fn has_lease(&self) -> bool {
        !self.needs_lease() || self.host.now() < self.own_until.get()
    }

    /// Whether this replica has nobody to ask for a lease.
    pub fn lacks_master(&self) -> bool {
        let master = self.host.master_of(&self.context.place().replicaset);
        !self.role.is_master()
            && (self.is_master_silent.get() || master.is_none_or(|id| self.host.is_down(&id)))
    }

    /// Returns `has_lease`. It renews one that is half over, without waiting for that.
    /// A master waits for as long as it takes, since a reader has nobody else to turn to.
    pub async fn await_lease(&self, patience: Duration) -> bool {
        let deadline = self.host.after(if self.role.is_master() { FOREVER } else { patience });
        let is_due = self.host.after(LEASE_TIME / 2) > self.own_until.get();
        if self.needs_lease() && is_due && !self.is_asking.replace(true) {
            self.this.spawn(&self.host, "lease", async |this| {
                let _end = Finally(|| {
                    this.is_asking.set(false);
                    this.context.changed.announce();
                });
                _ = this.renew_lease().await;
            });
        }
        self.host
            .until(&self.context.changed, deadline, || self.has_lease() || !self.is_asking.get())
            .await;
        self.has_lease()
    }

    /// Whether the replicaset has a member that the config here lacks.
    fn has_unlisted_member(&self) -> bool {
        let has_joined = |id: &InstanceId| !self.host.confirmations(id).is_empty();
        self.host.member_count() > 1 + self.replicas.others().into_iter().filter(has_joined).count()
    }

    /// Waits until no instance counts on a lease without having what this one has now.
    pub async fn outwait_leases(&self) {
        let (host, others) = (&self.host, self.replicas.others());
        self.last_lock.replace(host.vclock());
        self.granted.borrow_mut().retain(|_, until| host.now() < *until);
        let (granted, inherited) = (self.granted.borrow().clone(), self.inherited_until.get());
        let outwait = async |id: &InstanceId| {
            let until = granted.get(id).map_or(inherited, |&until| until.max(inherited));
            let has_lock = async || {
                let holder = std::slice::from_ref(id);
                others.contains(id)
                    && self.replicas.await_each(holder, until, async |_| Ok(())).await.is_ok()
            };
            if host.now() < until && !has_lock().await {
                host.sleep_until(until).await;
            }
        };
        let holders: BTreeSet<_> = others.iter().chain(granted.keys()).collect();
        join_all(holders.into_iter().map(outwait)).await;
        if host.now() < inherited && self.has_unlisted_member() {
            host.sleep_until(inherited).await;
        }
    }
}
