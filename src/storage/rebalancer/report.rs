//! What a master tells a rebalancer: how many buckets it has, and whether that number is final.

use std::rc::Rc;
use std::time::Duration;

use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Choice, LoadReport, Routes, UpstreamLoad};
use crate::storage::context::Context;
use crate::storage::host::Host;
use crate::storage::rebalancer::mover::Mover;
use crate::storage::records::Records;
use crate::storage::recovery::Recovery;
use crate::storage::role::Role;
use crate::storage::take_over::catch_up::CatchUp;

const LONGEST_WAIT: Duration = seconds(5.0);

pub struct LoadReporter<H: Host> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    catch_up: Rc<CatchUp<H>>,
    recovery: Rc<Recovery<H>>,
    mover: Rc<Mover<H>>,
}

impl<H: Host> LoadReporter<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        catch_up: &Rc<CatchUp<H>>,
        recovery: &Rc<Recovery<H>>,
        mover: &Rc<Mover<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            catch_up: catch_up.clone(),
            recovery: recovery.clone(),
            mover: mover.clone(),
        })
    }

    fn is_moving(&self) -> Result<bool> {
        Ok(self.mover.is_busy()
            || self.host.is_pending(None)
            || self.records.has_any(Status::is_moving)?)
    }

    /// What keeps buckets from moving here, if anything does.
    pub fn blocker(&self) -> Option<String> {
        (self.catch_up.catch_up_problem().map(|(_, text)| text))
            .or_else(|| self.context.lasting_problem(&self.recovery.service))
            .or_else(|| self.mover.sender_blocker())
    }

    /// Answers as soon as nothing is moving here, or after the timeout.
    pub async fn await_load(&self, timeout: Duration, is_levelling: bool) -> Result<LoadReport> {
        let is_busy = || !self.role.is_caught_up() || self.is_moving().unwrap_or(true);
        let deadline = self.host.after(timeout.min(LONGEST_WAIT));
        self.host
            .until(&self.context.changed, deadline, || !self.role.is_master() || !is_busy())
            .await;
        self.role.check_master()?;
        let is_enabled = self.mover.is_enabled();
        let blocker = if is_enabled {
            self.blocker()
        } else {
            Some(format!(
                "rebalancer_disable() was called on instance {}",
                self.context.place().instance
            ))
        };
        Ok(LoadReport {
            buckets: self.records.served()?,
            pinned: self.host.count(Some(Status::Pinned))?,
            digest: Some(self.records.digest()?),
            is_busy: is_busy() || !is_enabled,
            is_stuck: is_enabled && self.role.is_caught_up() && blocker.is_some(),
            blocker,
            routes: self.mover.routes(),
            sent_by_hand: self.mover.sent_by_hand(is_levelling),
        })
    }

    /// Takes routes, unless another rebalancer has moved buckets since they were planned.
    pub fn accept_routes(&self, routes: Routes, planned_from: u32, choice: Choice) -> Result<bool> {
        if self.is_moving()? || !self.mover.is_enabled() || self.records.served()? != planned_from {
            return Ok(false);
        }
        self.mover.apply_routes(routes)?;
        self.mover.choose(choice);
        Ok(true)
    }

    /// The answer that upstream's rebalancer expects.
    pub fn load_for_upstream(&self) -> Result<UpstreamLoad> {
        self.role.authority()?;
        if !self.mover.is_enabled() {
            return Err(Error::plain("Rebalancing is disabled here"));
        } else if self.is_moving()? {
            return Err(Error::plain("Buckets are moving"));
        }
        Ok(UpstreamLoad {
            bucket_active_count: self.host.count(Some(Status::Active))?,
            bucket_pinned_count: self.host.count(Some(Status::Pinned))?,
        })
    }
}
