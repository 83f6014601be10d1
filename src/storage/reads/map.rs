//! A storage's side of map-reduce: the commands that take a reference. src/router/map has the
//! router's side, and says why each row is seen once.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::storage::host::{Host, Session, Time};
use crate::storage::turns::ReferenceId;
use crate::storage::wait::Wait;
use crate::storage::{Error, Result, Storage};

/// A wait for a bucket that is known to be stuck ends after this part of the timeout, so that
/// the caller hears the cause rather than its own timeout.
const PATIENCE_WHEN_STUCK: f64 = 0.9;

/// Our routers give these. They can take `false` for an answer, and can look for the master.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReferenceOptions {
    pub may_wait: bool,
    /// The function only reads, so a replica will do.
    pub is_read: bool,
    /// The router would run many functions under this reference, and drop it within moments.
    pub would_share: bool,
}

/// `false` tells a router that would not wait that the turn is not free.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Granted<T> {
    Yes(T),
    /// Many functions may run under it: see `join_map`.
    Shared {
        shared: T,
    },
    No(bool),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departed {
    pub id: BucketId,
    pub dst: Option<ReplicasetId>,
    pub status: Option<Status>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departures {
    pub moved: Vec<Departed>,
    /// A reference is held.
    pub is_done: Option<bool>,
}

impl<H: Host> Storage<H> {
    /// What keeps every map-reduce call waiting, on a master that may settle no bucket.
    pub(in crate::storage) fn map_obstacle(&self) -> Option<String> {
        let (instance, _) = self.catch_up_problem()?;
        (self.custody().is_err() && !self.is_settled()).then(|| {
            format!(
                "map-reduce calls wait for what a transfer has left here, and this master \
                 settles nothing until it has caught up with instance {instance}"
            )
        })
    }

    async fn take_reference(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Time,
        options: Option<ReferenceOptions>,
    ) -> Result<bool> {
        let waits = self.await_reference(session, id.clone(), timeout, options);
        self.unless_withdrawn(session, id, waits).await
    }

    async fn await_reference(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Time,
        options: Option<ReferenceOptions>,
    ) -> Result<bool> {
        let check_role = || match (options, self.standing()) {
            (_, standing) if standing.is_draining => Err(self.not_master()),
            (Some(options), _) if options.is_read => self.check_waited_for(),
            (_, standing) if standing.takes_writes => Ok(()),
            // Upstream gives references on a replica too, and its routers expect no refusal.
            (None, _) if !self.is_master() => Ok(()),
            _ => Err(self.not_master()),
        };
        let is_read = options.is_some_and(|options| options.is_read);
        if is_read {
            self.check_waited_for()?;
            self.await_vouching(timeout / 2.0).await?;
        } else {
            self.await_take_over().await;
        }
        check_role()?;
        let obstacle = || {
            let problem = self.recovery.service.problem().or(self.collector.service.problem());
            problem.or_else(|| self.map_obstacle())
        };
        let may_wait = options.is_none_or(|options| options.may_wait);
        let share = if obstacle().is_some() { PATIENCE_WHEN_STUCK } else { 1.0 };
        let wait_until = if may_wait { self.host.after(timeout * share) } else { 0.0 };
        let expires_at = self.host.after(timeout);
        let is_taken =
            self.add_reference(session, id.clone(), is_read, expires_at, wait_until).await?;
        check_role().inspect_err(|_| _ = is_taken.then(|| self.drop_reference(session, &id)))?;
        if !is_taken && may_wait {
            return Err(Error::timeout(obstacle().unwrap_or("buckets are moving".to_owned())));
        }
        Ok(is_taken)
    }

    /// Those of the buckets that have left, and where to if that is known.
    fn departed(&self, ids: &[BucketId]) -> Vec<Departed> {
        let departure = |&id: &BucketId| {
            let record = self.host.record(id);
            let status = record.as_ref().map(|record| record.status);
            matches!(status, None | Some(Status::Sent | Status::Garbage)).then(|| {
                let dst = record.or_else(|| self.deleted(id)).and_then(|last| last.destination);
                Departed { id, dst, status }
            })
        };
        ids.iter().filter_map(departure).collect()
    }

    /// Answers with the number of buckets here.
    pub(in crate::storage) async fn reference_all(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Time,
        options: Option<ReferenceOptions>,
    ) -> Result<Granted<u32>> {
        if !self.take_reference(session, id, timeout, options).await? {
            return Ok(Granted::No(false));
        }
        let (count, would_share) = (self.served(), options.is_some_and(|o| o.would_share));
        if would_share && self.is_quiet() && !self.standing().is_draining {
            return Ok(Granted::Shared { shared: count });
        }
        Ok(Granted::Yes(count))
    }

    /// Keeps no reference if all the buckets have left.
    pub(in crate::storage) async fn reference_buckets(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Time,
        ids: &[BucketId],
        options: Option<ReferenceOptions>,
    ) -> Result<Granted<Departures>> {
        let (mut moved, version) = (self.departed(ids), self.records.version.get());
        if moved.len() < ids.len() {
            if !self.take_reference(session, id.clone(), timeout, options).await? {
                return Ok(Granted::No(false));
            }
            if version != self.records.version.get() {
                moved = self.departed(ids);
            }
            if moved.len() == ids.len() {
                self.drop_reference(session, &id)?;
            }
        }
        Ok(Granted::Yes(Departures { is_done: (moved.len() < ids.len()).then_some(true), moved }))
    }

    pub(in crate::storage) fn check_buckets(
        &self,
        session: Session,
        id: &ReferenceId,
        ids: &[BucketId],
    ) -> Result<Departures> {
        self.check_reference(session, id)?;
        Ok(Departures { moved: self.departed(ids), is_done: None })
    }
}
