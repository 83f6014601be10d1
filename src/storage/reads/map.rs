//! A storage's side of map-reduce: the commands that take a reference. src/router/map has the
//! router's side, and says why each row is seen once.

use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::Session;
use crate::protocol::time::Instant;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Census, Departed, Departures, Granted, ReferenceId, ReferenceOptions};
use crate::storage::collector::Collector;
use crate::storage::context::Context;
use crate::storage::host::Host;
use crate::storage::reads::session::SessionReads;
use crate::storage::reads::turns::Turns;
use crate::storage::reads::witnesses::Witnesses;
use crate::storage::records::Records;
use crate::storage::recovery::Recovery;
use crate::storage::role::Role;
use crate::storage::take_over::catch_up::CatchUp;

/// A wait for a bucket that is known to be stuck ends after this part of the timeout, so that
/// the caller hears the cause rather than its own timeout.
const PATIENCE_WHEN_STUCK: f64 = 0.9;

/// Gives map-reduce calls their references.
pub struct MapRequests<H: Host> {
    host: H,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    catch_up: Rc<CatchUp<H>>,
    recovery: Rc<Recovery<H>>,
    collector: Rc<Collector<H>>,
    sessions: Rc<SessionReads<H>>,
    witnesses: Rc<Witnesses<H>>,
    turns: Rc<Turns<H>>,
}

impl<H: Host> MapRequests<H> {
    #[expect(clippy::too_many_arguments, reason = "it is handed each part that it uses")]
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        catch_up: &Rc<CatchUp<H>>,
        recovery: &Rc<Recovery<H>>,
        collector: &Rc<Collector<H>>,
        sessions: &Rc<SessionReads<H>>,
        witnesses: &Rc<Witnesses<H>>,
        turns: &Rc<Turns<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            role: role.clone(),
            records: records.clone(),
            catch_up: catch_up.clone(),
            recovery: recovery.clone(),
            collector: collector.clone(),
            sessions: sessions.clone(),
            witnesses: witnesses.clone(),
            turns: turns.clone(),
        })
    }

    /// What keeps every map-reduce call waiting, on a master that may settle no bucket.
    pub fn map_obstacle(&self) -> Option<String> {
        let (instance, _) = self.catch_up.catch_up_problem()?;
        (self.role.right_to_settle().is_err() && !self.turns.is_settled()).then(|| {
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
        timeout: Duration,
        options: Option<ReferenceOptions>,
    ) -> Result<bool> {
        let waits = self.await_reference(session, id.clone(), timeout, options);
        self.turns.unless_withdrawn(session, id, waits).await
    }

    async fn await_reference(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Duration,
        options: Option<ReferenceOptions>,
    ) -> Result<bool> {
        let check_role = || match (options, self.role.state()) {
            (_, role_state) if role_state.is_draining => Err(self.role.not_master()),
            (Some(options), _) if options.is_read => self.sessions.check_waited_for(),
            (_, role_state) if role_state.takes_writes => Ok(()),
            // Upstream gives references on a replica too, and its routers expect no refusal.
            (None, _) if !self.role.is_master() => Ok(()),
            _ => Err(self.role.not_master()),
        };
        let is_read = options.is_some_and(|options| options.is_read);
        if is_read {
            self.sessions.check_waited_for()?;
            self.witnesses.await_vouching(timeout / 2).await?;
        } else {
            self.role.await_take_over().await;
        }
        check_role()?;
        let obstacle = || {
            let problem = self.recovery.service.problem().or(self.collector.service.problem());
            let withheld = self.records.any_refusal().map(|it| self.host.describe(&it));
            withheld.or(problem).or_else(|| self.map_obstacle())
        };
        let may_wait = options.is_none_or(|options| options.may_wait);
        let share = if obstacle().is_some() { PATIENCE_WHEN_STUCK } else { 1.0 };
        let wait_until =
            if may_wait { self.host.after(timeout.mul_f64(share)) } else { Instant::LONG_AGO };
        let expires_at = self.host.after(timeout);
        let is_taken =
            self.turns.add_reference(session, id.clone(), is_read, expires_at, wait_until).await?;
        check_role()
            .inspect_err(|_| _ = is_taken.then(|| self.turns.drop_reference(session, &id)))?;
        if !is_taken && may_wait {
            return Err(Error::timeout(obstacle().unwrap_or("buckets are moving".to_owned())));
        }
        Ok(is_taken)
    }

    /// Those of the buckets that have left, and where to if that is known.
    fn departed(&self, ids: &[BucketId]) -> Result<Vec<Departed>> {
        let mut departed = Vec::new();
        for &id in ids {
            let record = self.host.record(id)?;
            let status = record.as_ref().map(|record| record.status);
            if let Some(Error::WrongBucket { destination, .. }) = self.records.own_refusal(id) {
                departed.push(Departed { id, dst: destination, status: None });
            } else if matches!(status, None | Some(Status::Sent | Status::Garbage)) {
                let last = record.or_else(|| self.records.deleted(id));
                departed.push(Departed { id, dst: last.and_then(|last| last.destination), status });
            }
        }
        Ok(departed)
    }

    /// Answers with the number of buckets here.
    pub async fn reference_all(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Duration,
        options: Option<ReferenceOptions>,
    ) -> Result<Granted<Census>> {
        if !self.take_reference(session, id, timeout, options).await? {
            return Ok(Granted::No(false));
        }
        let (count, options) = (self.records.served()?, options.unwrap_or_default());
        let census = match options.wants_digest {
            true => Census::Digested { count, digest: self.records.digest()? },
            false => Census::Count(count),
        };
        if options.would_share && self.turns.is_quiet() && !self.role.state().is_draining {
            return Ok(Granted::Shared { shared: census });
        }
        Ok(Granted::Yes(census))
    }

    /// Keeps no reference if all the buckets have left.
    pub async fn reference_buckets(
        &self,
        session: Session,
        id: ReferenceId,
        timeout: Duration,
        ids: &[BucketId],
        options: Option<ReferenceOptions>,
    ) -> Result<Granted<Departures>> {
        let (mut moved, version) = (self.departed(ids)?, self.records.version.get());
        if moved.len() < ids.len() {
            if !self.take_reference(session, id.clone(), timeout, options).await? {
                return Ok(Granted::No(false));
            }
            if version != self.records.version.get() {
                moved = self.departed(ids)?;
            }
            if moved.len() == ids.len() {
                self.turns.drop_reference(session, &id)?;
            }
        }
        Ok(Granted::Yes(Departures { is_done: (moved.len() < ids.len()).then_some(true), moved }))
    }

    pub fn check_buckets(
        &self,
        session: Session,
        id: &ReferenceId,
        ids: &[BucketId],
    ) -> Result<Departures> {
        self.turns.check_reference(session, id)?;
        Ok(Departures { moved: self.departed(ids)?, is_done: None })
    }
}
