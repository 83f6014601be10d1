//! A survey laid over its config: who is master, and who holds how many buckets.

use std::collections::BTreeMap;

use super::audit::Audit;
use super::report::{Buckets, Report, Sender, Survey};
use crate::bucket::state::Status;
use crate::config::{Config, InstanceId, MasterMode, Replicaset, ReplicasetId};
use crate::rebalancer::balance::Loads;
use crate::routing::view::Trouble;
use crate::text::printable;

#[derive(Clone)]
pub struct Member<'a> {
    pub id: &'a InstanceId,
    /// Its name, or else its id, fit to print.
    pub label: String,
    pub is_anonymous: bool,
    pub answer: Result<&'a Report, &'a Trouble>,
}

pub struct Shard<'a> {
    pub id: &'a ReplicasetId,
    pub config: &'a Replicaset,
    pub members: Vec<Member<'a>>,
}

pub struct Scene<'a> {
    pub config: &'a Config,
    pub survey: &'a Survey,
    pub shards: Vec<Shard<'a>>,
}

impl<'a> Member<'a> {
    pub fn report(&self) -> Option<&'a Report> {
        self.answer.ok()
    }

    pub fn is_master(&self) -> bool {
        self.answer.is_ok_and(|report| report.is_master)
    }
}

impl<'a> Shard<'a> {
    /// The instances that say that they are master.
    pub fn claimants(&self) -> impl Iterator<Item = &Member<'a>> {
        self.members.iter().filter(|member| member.is_master())
    }

    pub fn master(&self) -> Option<&Member<'a>> {
        let term = |member: &Member| member.report().map(|report| report.term);
        match &self.config.master {
            MasterMode::Fixed(id) => self.claimants().find(|member| Some(member.id) == id.as_ref()),
            MasterMode::Auto => self.claimants().min_by_key(|m| std::cmp::Reverse(term(m))),
        }
    }

    pub fn master_report(&self) -> Option<&'a Report> {
        self.master()?.report()
    }

    pub fn member(&self, id: &InstanceId) -> Option<&Member<'a>> {
        self.members.iter().find(|member| member.id == id)
    }

    /// `id` may come from a storage whose config has more instances.
    pub fn label_of(&self, id: &InstanceId) -> String {
        self.member(id).map_or(id.to_string(), |member| member.label.clone())
    }

    /// The master's records, or else a replica's copy of them.
    pub fn buckets(&self) -> Option<&'a Buckets> {
        let mut members = self.master().into_iter().chain(&self.members);
        members.find_map(|member| member.report()?.buckets.as_ref())
    }
}

impl<'a> Scene<'a> {
    /// `survey` must be of `config`.
    pub fn new(config: &'a Config, survey: &'a Survey) -> Self {
        let shards = config.sharding.iter().map(|(id, replicaset)| {
            let members = replicaset.instances.iter().map(|(id, instance)| Member {
                id,
                label: printable(instance.name.as_deref().unwrap_or(id.as_str())),
                is_anonymous: instance.endpoint.is_anonymous,
                answer: survey.answers[id].as_ref(),
            });
            Shard { id, config: replicaset, members: members.collect() }
        });
        Self { config, survey, shards: shards.collect() }
    }

    pub fn members(&self) -> impl Iterator<Item = &Member<'a>> {
        self.shards.iter().flat_map(|shard| &shard.members)
    }

    pub fn masters(&self) -> BTreeMap<ReplicasetId, InstanceId> {
        let masters = self.shards.iter().map(|s| Some((s.id.clone(), s.master()?.id.clone())));
        masters.flatten().collect()
    }

    /// Buckets that the replicasets which answered own between them.
    pub fn total(&self) -> u64 {
        self.shards.iter().filter_map(Shard::buckets).map(|b| u64::from(b.load().buckets)).sum()
    }

    pub fn is_complete(&self) -> bool {
        self.shards.iter().all(|shard| shard.buckets().is_some())
    }

    pub fn senders(&self) -> impl Iterator<Item = &'a Sender> {
        self.shards.iter().filter_map(|shard| shard.master_report()?.sender.as_ref())
    }

    /// Buckets that sources have been told to send and have not sent yet.
    pub fn routed(&self) -> u64 {
        self.senders().map(|sender| u64::from(sender.left)).sum()
    }

    pub fn unsettled(&self) -> u64 {
        self.shards.iter().filter_map(Shard::buckets).map(|b| u64::from(b.unsettled())).sum()
    }

    /// Whether the total is `bucket_count`, give or take what may have moved between the
    /// moments at which replicasets answered.
    pub fn is_total_plausible(&self) -> bool {
        let gap = self.total().abs_diff(self.config.bucket_count.into());
        let recent = self.senders().filter(|sender| sender.idle <= self.survey.seconds);
        let moved = recent.fold(0, |sum, sender| sender.moved.buckets.saturating_add(sum));
        gap <= moved.saturating_add(self.unsettled() + self.routed())
    }

    /// What each replicaset holds, if every bucket is accounted for. Then one that did not
    /// answer holds none, which is how a replicaset that is yet to start gets its share.
    pub fn loads(&self) -> Option<Loads> {
        let gap = i64::from(self.config.bucket_count) - self.total() as i64;
        let is_off = gap != 0 && !(self.is_complete() && self.is_total_plausible());
        if is_off || self.survey.has_unlisted_faults || self.survey.misplaced != Audit::default() {
            return None;
        }
        let known = || self.shards.iter().filter_map(|shard| Some((shard, shard.buckets()?)));
        let mut loads: Loads = known().map(|(shard, b)| (shard.id.clone(), b.load())).collect();
        // The buckets seen twice or not at all are given to the likeliest destination, so that
        // ideal counts hold still during a transfer.
        let (taker, _) = known().max_by_key(|(shard, buckets)| {
            let receiving = buckets.count(|status| status == Status::Receiving);
            (!shard.config.lock, i64::from(receiving) * gap.max(0), buckets.load().buckets)
        })?;
        let load = loads.get_mut(taker.id)?;
        load.buckets = u32::try_from(i64::from(load.buckets) + gap).ok()?;
        Some(loads)
    }
}
