//! What the protocols are doing, and what is in their way: the one source of a storage's alerts,
//! for `vshard.storage.info` and for the cluster's status.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::InstanceId;
use crate::rebalancer::balance::Counts;
use crate::rebalancer::by_hand::ByHand;
use crate::storage::Storage;
use crate::storage::context::service::{Service, ServiceInfo};
use crate::storage::host::Host;
use crate::storage::ownership::Findings;
use crate::storage::rebalancer::mover::SenderProgress;
use crate::storage::take_over::missing::Succession;
use crate::storage::transfer::Volume;
use crate::storage::transfer::outgoing::{LargeTransfer, Pauses};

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
    pub ownership: Findings,
    pub rebalancer: Option<RebalancerCondition>,
    pub sender: Option<SenderProgress>,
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
    pub fn condition(&self) -> Condition {
        let rebalancer = &self.rebalancer.service;
        let services = self.services().into_iter().filter_map(Service::info);
        Condition {
            blocker: self.loads.blocker(),
            locked_bucket: self
                .context
                .lasting_problem(&self.recovery.service)
                .or_else(|| self.sender.held_bucket()),
            collector_problem: self
                .context
                .lasting_problem(&self.collector.service)
                .or_else(|| self.map_requests.map_obstacle()),
            idle_reference: self.turns.idle_reference(),
            waits_for: self.catch_up.catch_up_problem().map(|(instance, _)| instance),
            ownership: self.ownership.findings(),
            succession: self.take_over.succession(),
            rebalancer: rebalancer.is_running().then(|| RebalancerCondition {
                is_paused: !self.mover.is_enabled(),
                blocker: self.context.lasting_problem(rebalancer),
                ideal: self.rebalancer.ideal.borrow().clone(),
            }),
            sender: self.mover.sender_progress(),
            sent_by_hand: self.mover.sent_by_hand(false),
            services: services.map(|info| (info.name, info)).collect(),
            large_transfers: self.sender.large(&self.context.place().replicaset),
            pauses: self.sender.pauses.get(),
            sent: self.sender.totals.get(),
            received: self.intakes.totals.get(),
        }
    }
}
