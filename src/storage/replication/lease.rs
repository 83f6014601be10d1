//! Leases on `_bucket`, for replicasets with elections. There a transfer waits only for a quorum,
//! so an instance that is cut off could show a bucket as `active` long after it has left. One that
//! serves a read on the strength of its record first takes a lease from the leader, and no bucket
//! leaves until each holder has locked it or its lease has run out.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::config::InstanceId;
use crate::storage::Result;
use crate::storage::Storage;
use crate::storage::error::refusal;
use crate::storage::host::{FOREVER, Host, Time};
use crate::storage::peers::Peers;
use crate::storage::wait::Wait;
use crate::storage::wire::{Position, TakeLease};

const LEASE_TIME: Time = 0.5;
/// A holder counts on this part of it, since two clocks may not run at quite the same rate.
const TRUSTED_PART: f64 = 0.9;

#[derive(Default)]
pub struct Leases {
    own_until: Cell<Time>,
    is_asking: Cell<bool>,
    granted: RefCell<BTreeMap<InstanceId, Time>>,
    /// Any instance may hold an earlier leader's lease until then.
    inherited_until: Cell<Time>,
}

impl Leases {
    pub fn begin_reign(&self, now: Time) {
        self.inherited_until.set(now + LEASE_TIME);
    }
}

impl<H: Host> Storage<H> {
    /// The holder must reach the position before it counts on the lease.
    pub(in crate::storage) async fn grant_lease(&self, holder: InstanceId) -> Result<Position> {
        let reign = self.await_authority().await?;
        self.await_replicas(self.host.after(LEASE_TIME)).await?;
        // The position leaves out a lock that is on its way to the log.
        let deadline = self.host.after(LEASE_TIME);
        let is_final =
            self.host.until(&self.changed, deadline, || !self.host.is_pending(None)).await;
        self.check_authority(reign)?;
        if !is_final {
            return Err(refusal!(Timeout));
        } else if self.others().contains(&holder) {
            self.leases.granted.borrow_mut().insert(holder, self.host.after(LEASE_TIME));
        }
        Ok(Position { vclock: self.host.vclock() })
    }

    async fn renew_lease(&self) -> Result {
        let (host, place, asked_at) = (&self.host, self.place(), self.host.now());
        let (holder, until) = (place.instance.clone(), asked_at + LEASE_TIME * TRUSTED_PART);
        let granted = if self.is_master() {
            self.grant_lease(holder).await?
        } else {
            let link = host.link(&place.replicaset, None, until).await?;
            host.ask(&link, until, TakeLease { holder }).await?
        };
        if self.await_own(&granted.vclock, until).await {
            self.leases.own_until.set(until);
        }
        Ok(())
    }

    /// Whether a bucket that is `active` here cannot have left, at this moment.
    pub(in crate::storage) fn has_lease(&self) -> bool {
        self.host.term().is_none() || self.host.now() < self.leases.own_until.get()
    }

    /// Returns `has_lease`. It renews one that is half over, without waiting for that.
    /// A master waits for as long as it takes, since a reader has nobody else to turn to.
    pub(in crate::storage) async fn await_lease(&self, patience: Time) -> bool {
        let deadline = self.host.after(if self.is_master() { FOREVER } else { patience });
        let leases = &self.leases;
        let is_due = self.host.after(LEASE_TIME / 2.0) > leases.own_until.get();
        if self.host.term().is_some() && is_due && !leases.is_asking.replace(true) {
            self.spawn("lease", async |storage| {
                _ = storage.renew_lease().await;
                storage.leases.is_asking.set(false);
                storage.changed.announce();
            });
        }
        self.host
            .until(&self.changed, deadline, || self.has_lease() || !leases.is_asking.get())
            .await;
        self.has_lease()
    }

    /// Waits until no instance counts on a lease without having what this one has now.
    pub(in crate::storage) async fn outwait_leases(&self) {
        if self.host.term().is_none() {
            return;
        }
        let (host, leases) = (&self.host, &self.leases);
        let outwait = async |id: InstanceId| {
            let granted = leases.granted.borrow().get(&id).copied().unwrap_or(0.0);
            let until = granted.max(leases.inherited_until.get());
            if host.now() < until && self.await_each(&[id], until, async |_| Ok(())).await.is_err()
            {
                host.sleep_until(until).await;
            }
        };
        join_all(self.others().into_iter().map(outwait)).await;
    }
}
