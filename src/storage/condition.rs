//! What the protocols are doing, and what is in their way: the one source of a storage's alerts,
//! for `vshard.storage.info` and for the cluster's status.

use std::collections::BTreeMap;

use serde::Serialize;

use super::host::{Host, Time};
use super::rebalancer::Progress;
use super::service::{Service, ServiceInfo};
use super::transfer::{LargeTransfer, Pauses, Volume};
use super::{Storage, Succession};
use crate::config::InstanceId;
use crate::rebalancer::balance::Counts;
use crate::rebalancer::by_hand::ByHand;

/// Instances that start together miss each other for a while, which is no cause for an alert.
const STARTING_TIME: Time = 5.0;

#[derive(Debug, Serialize)]
pub struct Condition {
    /// What keeps buckets from moving here.
    pub blocker: Option<String>,
    /// A bucket that has taken no writes for long, and why.
    pub locked_bucket: Option<String>,
    pub collector_problem: Option<String>,
    /// An unused map-reduce reference that a transfer or a switchover has waited for.
    pub idle_reference: Option<String>,
    /// The instance that this master has failed to catch up with.
    pub waits_for: Option<InstanceId>,
    pub succession: Succession,
    pub rebalancer: Option<RebalancerCondition>,
    pub sender: Option<Progress>,
    pub sent_by_hand: ByHand,
    pub services: BTreeMap<&'static str, ServiceInfo>,
    pub large_transfers: Vec<LargeTransfer>,
    pub pauses: Pauses,
    pub sent: Volume,
    pub received: Volume,
}

#[derive(Debug, Serialize)]
pub struct RebalancerCondition {
    pub is_paused: bool,
    pub blocker: Option<String>,
    pub ideal: Option<Counts>,
}

impl<H: Host> Storage<H> {
    pub(super) fn lasting_problem(&self, service: &Service) -> Option<String> {
        let now = self.host.now();
        service.lasting_problem(now).filter(|_| now > self.started_at.get() + STARTING_TIME)
    }

    pub fn condition(&self) -> Condition {
        let rebalancer = &self.rebalancer.service;
        let services = self.services().into_iter().filter_map(Service::info);
        Condition {
            blocker: self.blocker(),
            locked_bucket: self
                .lasting_problem(&self.recovery.service)
                .or_else(|| self.held_bucket()),
            collector_problem: self
                .lasting_problem(&self.collector.service)
                .or_else(|| self.map_obstacle()),
            idle_reference: self.idle_reference(),
            waits_for: self.catch_up_problem().map(|(instance, _)| instance),
            succession: self.succession(),
            rebalancer: rebalancer.is_running().then(|| RebalancerCondition {
                is_paused: !self.mover.is_enabled(),
                blocker: self.lasting_problem(rebalancer),
                ideal: self.rebalancer.ideal.borrow().clone(),
            }),
            sender: self.sender_progress(),
            sent_by_hand: self.mover.sent_by_hand(false),
            services: services.map(|info| (info.name, info)).collect(),
            large_transfers: self.outgoing.large(&self.place().replicaset),
            pauses: self.outgoing.pauses.get(),
            sent: self.outgoing.totals.get(),
            received: self.intakes.totals.get(),
        }
    }
}
