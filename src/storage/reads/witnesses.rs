//! Map-reduce reads on a replica whose master is out of reach. That master may be dead, or may be
//! sending buckets without this replica. So the other replicasets are asked whether any bucket
//! that shows here has reached them, and the router's count and digest of the buckets
//! cover the rest.
//!
//! A session has no such count behind it, and is served under a lease only.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{select_ok, try_join_all};

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::Instant;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BucketRecords, RECORDS_AT_ONCE};
use crate::storage::context::Context;
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::reads::session::SessionReads;
use crate::storage::replication::lease::{LEASE_TIME, Leases};

pub struct Witnesses<H: RecordStore + Replication + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    leases: Rc<Leases<H>>,
    sessions: Rc<SessionReads<H>>,
    /// Their word is taken for as long as a lease would be.
    trusted_until: Cell<Instant>,
}

impl<H: RecordStore + Replication + RoleControl> Witnesses<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        leases: &Rc<Leases<H>>,
        sessions: &Rc<SessionReads<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            leases: leases.clone(),
            sessions: sessions.clone(),
            trusted_until: Cell::default(),
        })
    }

    /// The master of a replicaset, or any instance if it has none either.
    async fn find_witness(&self, replicaset: &ReplicasetId, deadline: Instant) -> Result<H::Link> {
        let (host, place) = (&self.host, self.context.place());
        let halfway = host.after((deadline - host.now()) / 2);
        let master = host.link(replicaset, None, halfway).await;
        let instances = place.config.sharding.get(replicaset).map(|entry| &entry.instances);
        let Some(instances) = instances.filter(|all| master.is_err() && !all.is_empty()) else {
            return master;
        };
        let links = instances.keys().map(|id| Box::pin(host.link(replicaset, Some(id), deadline)));
        select_ok(links).await.map(|(link, _)| link)
    }

    async fn ask_witness(
        &self,
        replicaset: &ReplicasetId,
        ids: &[BucketId],
        by: Instant,
    ) -> Result {
        let link = self.find_witness(replicaset, by).await?;
        if link.kind() != Some(Kind::Ours) {
            return Err(Error::plain(format!("{replicaset} cannot tell which buckets have left")));
        }

        for page in ids.chunks(RECORDS_AT_ONCE) {
            let answer = self.host.ask(&link, by, BucketRecords { ids: page.to_vec() }).await?;
            for (id, there) in answer.records {
                if self.host.record(id)?.is_some_and(|here| there.generation > here.generation) {
                    return Err(Error::plain(format!("bucket {id} has left for {replicaset}")));
                }
            }
        }
        Ok(())
    }

    async fn ask_witnesses(&self, deadline: Instant) -> Result {
        let (host, place) = (&self.host, self.context.place());
        let ids = host.list_by(Status::is_writable, usize::MAX)?;
        let others = place.config.sharding.keys().filter(|id| **id != place.replicaset);
        try_join_all(others.map(|id| self.ask_witness(id, &ids, deadline))).await?;
        self.trusted_until.set(host.after(LEASE_TIME));
        Ok(())
    }

    /// With elections a new leader is moments away.
    fn needs_witnesses(&self) -> bool {
        self.host.term().is_none() && self.leases.lacks_master()
    }

    /// Whether a map-reduce read may count on the records here, at this moment.
    pub fn is_vouched_for(&self) -> bool {
        self.leases.has_lease()
            || self.host.now() < self.trusted_until.get() && self.needs_witnesses()
    }

    /// Gets a lease, or with no master the word of the other replicasets.
    pub async fn await_vouching(&self, patience: Duration) -> Result {
        let deadline = self.host.after(patience);
        let lease = self
            .sessions
            .check_lease(if self.needs_witnesses() { Duration::ZERO } else { patience })
            .await;
        if lease.is_ok() || !self.needs_witnesses() {
            return lease;
        } else if self.host.after(LEASE_TIME / 2) < self.trusted_until.get() {
            return Ok(());
        }
        Box::pin(self.ask_witnesses(deadline)).await.map_err(|error| {
            self.trusted_until.set(Instant::LONG_AGO);
            self.sessions.behind(format!("it has no master, and {}", self.host.describe(&error)))
        })
    }
}
