//! What a master tells a rebalancer: how many buckets it has, and whether that number is final.

use serde::{Deserialize, Serialize};

use super::{Choice, Routes};
use crate::bucket::state::Status;
use crate::rebalancer::by_hand::ByHand;
use crate::storage::host::{Host, Time};
use crate::storage::wait::Wait;
use crate::storage::{Error, Result, Storage};

const LONGEST_WAIT: Time = 5.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadReport {
    /// Those that it serves, the pinned ones included.
    pub buckets: u32,
    pub pinned: u32,
    /// Its buckets are moving, or something stops them.
    pub is_busy: bool,
    /// It is busy with something that does not end, and its count will not change meanwhile.
    pub is_stuck: bool,
    pub blocker: Option<String>,
    /// What it has yet to send.
    pub routes: Routes,
    pub sent_by_hand: ByHand,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UpstreamLoad {
    pub bucket_active_count: u32,
    pub bucket_pinned_count: u32,
}

impl<H: Host> Storage<H> {
    fn is_moving(&self) -> bool {
        self.mover.is_busy() || self.host.is_pending(None) || self.has_any(Status::is_moving)
    }

    pub(in crate::storage) fn served(&self) -> u32 {
        let served = Status::ALL.into_iter().filter(|status| status.is_readable());
        served.map(|status| self.host.count(Some(status))).sum()
    }

    /// What keeps buckets from moving here, if anything does.
    pub fn blocker(&self) -> Option<String> {
        (self.catch_up_problem().map(|(_, text)| text))
            .or_else(|| self.lasting_problem(&self.recovery.service))
            .or_else(|| self.sender_blocker())
    }

    /// Answers as soon as nothing is moving here, or after the timeout.
    pub(in crate::storage) async fn await_load(
        &self,
        timeout: Time,
        is_levelling: bool,
    ) -> Result<LoadReport> {
        let is_busy = || !self.is_caught_up() || self.is_moving();
        let deadline = self.host.after(timeout.min(LONGEST_WAIT));
        self.host.until(&self.changed, deadline, || !self.is_master() || !is_busy()).await;
        self.check_master()?;
        let is_enabled = self.mover.is_enabled();
        let blocker = if is_enabled {
            self.blocker()
        } else {
            Some(format!("rebalancer_disable() was called on instance {}", self.place().instance))
        };
        Ok(LoadReport {
            buckets: self.served(),
            pinned: self.host.count(Some(Status::Pinned)),
            is_busy: is_busy() || !is_enabled,
            is_stuck: is_enabled && self.is_caught_up() && blocker.is_some(),
            blocker,
            routes: self.mover.routes(),
            sent_by_hand: self.mover.sent_by_hand(is_levelling),
        })
    }

    /// Takes routes, unless another rebalancer has moved buckets since they were planned.
    pub(in crate::storage) fn accept_routes(
        &self,
        routes: Routes,
        planned_from: u32,
        choice: Choice,
    ) -> Result<bool> {
        if self.is_moving() || !self.mover.is_enabled() || self.served() != planned_from {
            return Ok(false);
        }
        self.apply_routes(routes)?;
        self.mover.choose(choice);
        Ok(true)
    }

    /// The answer that upstream's rebalancer expects.
    pub(in crate::storage) fn load_for_upstream(&self) -> Result<UpstreamLoad> {
        self.authority()?;
        if !self.mover.is_enabled() {
            return Err(Error::plain("Rebalancing is disabled here"));
        } else if self.is_moving() {
            return Err(Error::plain("Buckets are moving"));
        }
        Ok(UpstreamLoad {
            bucket_active_count: self.host.count(Some(Status::Active)),
            bucket_pinned_count: self.host.count(Some(Status::Pinned)),
        })
    }
}
