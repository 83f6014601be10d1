//! The router's side of the bootstrap.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use crate::config::{Config, ReplicasetId};
use crate::protocol::error::{Code, Error, Result};
use crate::protocol::network::{Kind, Link, Network};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{
    BootstrapClear, BootstrapCreate, BootstrapPlan, BootstrapState, BucketForceCreate,
    BucketsCount, Command, GetBootstrapState, RecoveryBucketStat, Share, Sync,
};
use crate::rebalancer::balance::initial_counts;

const BUCKETS_PER_CALL: u32 = 50_000;
/// For upstream's master, which refuses at once where ours would wait.
const CATCH_UP_TIME: Duration = seconds(3.0);
const RETRY_PAUSE: Duration = seconds(0.05);

struct Attempt<'a, N> {
    network: &'a N,
    config: &'a Config,
    /// For each request.
    timeout: Duration,
    states: BTreeMap<ReplicasetId, BootstrapState>,
}

fn new_plan(config: &Config) -> Vec<Share> {
    let mut next = 1;
    let share = |(id, count)| {
        next += count;
        Share(id, next - count, count)
    };
    initial_counts(config).into_iter().map(share).collect()
}

/// Returns the plan if it is new, so that the buckets are where it says. `objection` is a reason
/// not to bootstrap a cluster that is empty.
pub async fn bootstrap(
    network: &impl Network,
    config: &Config,
    timeout: Duration,
    objection: Option<&str>,
) -> Result<Option<Vec<Share>>> {
    let mut job = Attempt { network, config, timeout, states: BTreeMap::new() };
    let answers = join_all(config.sharding.keys().map(|id| job.read_state(id))).await;
    let has_buckets = answers.iter().flatten().any(|state| state.count > 0);
    let begun =
        answers.iter().flatten().find_map(|state| state.plan.clone()).filter(|_| has_buckets);
    if has_buckets && begun.is_none() {
        return Err(Error::NonEmpty);
    }
    for (id, answer) in config.sharding.keys().zip(answers) {
        job.states.insert(id.clone(), answer?);
    }
    if let Some(reason) =
        config.sharding.is_empty().then_some("it has no replicasets").or(objection)
    {
        return Err(Error::InvalidCfg { reason: reason.into() });
    }
    if let Some(plan) = begun {
        // A master may have answered just before another router stored the plan there.
        for id in config.sharding.keys() {
            if job.states[id].is_ours && job.states[id].plan.is_none() {
                job.states.insert(id.clone(), job.read_state(id).await?);
            }
        }
        return job.carry_out(&plan).await.map(|()| None);
    }
    let plan = new_plan(config);
    for Share(id, ..) in &plan {
        if job.states[id].is_ours {
            job.ask(id, BootstrapPlan { plan: plan.clone() }).await?;
            let state =
                BootstrapState { is_ours: true, plan: Some(plan.clone()), ..Default::default() };
            job.states.insert(id.clone(), state);
        }
    }
    job.carry_out(&plan).await.map(|()| Some(plan))
}

impl<N: Network> Attempt<'_, N> {
    async fn ask<C: Command>(&self, id: &ReplicasetId, command: C) -> Result<C::Answer> {
        let (network, deadline) = (self.network, self.network.after(self.timeout));
        let ask = async |link: N::Link| network.ask(&link, deadline, command.clone()).await;
        network.with_any_master(self.config, id, deadline, ask).await
    }

    async fn read_state(&self, id: &ReplicasetId) -> Result<BootstrapState> {
        let (network, deadline) = (self.network, self.network.after(self.timeout));
        let read = async |link: N::Link| {
            if link.kind() == Some(Kind::Ours) {
                return network.ask(&link, deadline, GetBootstrapState {}).await;
            }
            let mut count = network.ask(&link, deadline, BucketsCount {}).await?;
            if count == 0 {
                self.await_upstream(&link, deadline).await?;
                count = network.ask(&link, deadline, BucketsCount {}).await?;
            }
            Ok(BootstrapState { count, ..BootstrapState::default() })
        };
        network.with_any_master(self.config, id, deadline, read).await
    }

    /// Upstream's master counts its buckets even while it lacks its predecessor's. Its answers to
    /// recovery tell whether it has caught up.
    async fn await_upstream(&self, link: &N::Link, deadline: Instant) -> Result {
        let give_up_at = self.network.after(CATCH_UP_TIME.min(self.timeout / 2));
        loop {
            match self.network.ask(link, deadline, RecoveryBucketStat { id: 1 }).await {
                Err(error) if error.code() == Code::MasterNotSynced => {
                    if self.network.now() >= give_up_at {
                        return Err(error);
                    }
                    self.network.sleep(RETRY_PAUSE).await;
                }
                answer => return answer.map(drop),
            }
        }
    }

    async fn carry_out(&self, plan: &[Share]) -> Result {
        let state_of = |id: &ReplicasetId| {
            self.states.get(id).ok_or_else(|| Error::NoSuchReplicaset { replicaset: id.clone() })
        };
        let shares: Vec<_> =
            plan.iter().map(|s| Ok((s, state_of(&s.0)?))).collect::<Result<_>>()?;
        let replica_time = self.timeout / 2;
        // Upstream's storages keep no plan, so they go first: once one of ours has begun, they
        // are known to be complete, whatever the rebalancer has done since.
        let have_ours_begun = shares.iter().any(|(_, s)| s.is_ours && (s.is_done || s.count > 0));
        for (Share(id, first, count), state) in &shares {
            if !state.is_ours && !have_ours_begun {
                for done in (state.count..*count).step_by(BUCKETS_PER_CALL as usize) {
                    let (first, count) = (first + done, Some(BUCKETS_PER_CALL.min(count - done)));
                    self.ask(id, BucketForceCreate { first, count }).await?;
                }
                // A replica that is out of reach must not fail the bootstrap.
                _ = self
                    .ask(id, Sync { timeout: replica_time.min(seconds(self.config.sync_timeout)) })
                    .await;
            }
        }
        let planned = || shares.iter().filter(|(_, state)| state.plan.is_some()).map(|(s, _)| &s.0);
        let (most, timeout) = (BUCKETS_PER_CALL, replica_time);
        for id in planned() {
            while !self.ask(id, BootstrapCreate { plan: plan.to_vec(), most, timeout }).await? {}
        }
        for id in planned() {
            self.ask(id, BootstrapClear {}).await?;
        }
        Ok(())
    }
}
