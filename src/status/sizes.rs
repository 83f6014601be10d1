//! Bytes and memory: the plan that the config's kind of balance gives, and the alerts about them.

use super::alert::{Alert, Name, list};
use super::health::labels;
use super::scene::{Member, Scene, Shard};
use crate::config::{BalanceBy, ReplicasetId};
use crate::rebalancer::balance::Loads;
use crate::rebalancer::by_hand::is_balanced_but_for;
use crate::rebalancer::bytes::{BytePlan, Holdings, plan_bytes};
use crate::rebalancer::plan::{DRAINS_ONLY, Plan, plan, plan_drains};
use crate::rebalancer::size::{FULL_PERCENT, Memory, SizeReport};
use crate::text::{bytes, excerpt};

pub const MORE_MEMORY: &str = "Raise memtx_memory on each instance of that replicaset, which needs \
    no restart, or lower its weight.";

/// What the rebalancer will make of a cluster in which every bucket is accounted for.
pub struct Intent {
    pub plan: Plan,
    /// Present where the balance is by bytes, and all sizes are known.
    pub by_bytes: Option<BytePlan>,
    /// The balance is by bytes, and the sizes of these are not all known. Only drains are planned.
    pub unsized_replicasets: Vec<ReplicasetId>,
    /// The plan is empty because all that is amiss was moved by hand.
    pub keeps_manual_moves: bool,
}

impl<'a> Shard<'a> {
    /// Its master's answer, if it was asked and gave one.
    pub fn sizes(&self) -> Option<&'a SizeReport> {
        self.master_report()?.sizes.as_ref()?.as_ref().ok()
    }

    pub fn complete_sizes(&self) -> Option<&'a SizeReport> {
        self.sizes().filter(|sizes| sizes.is_complete)
    }

    /// As measured, or else by Tarantool's totals for its sharded spaces.
    pub fn bytes(&self) -> Option<u64> {
        let mut members = self.master().into_iter().chain(&self.members);
        (self.complete_sizes().map(|sizes| sizes.buckets.bytes()))
            .or_else(|| members.find_map(|member| member.report()?.bytes))
    }

    /// That of the instance which has the least room.
    pub fn memory(&self) -> Option<Memory> {
        let all = self.members.iter().filter_map(|member| member.report()?.memory);
        all.min_by_key(|memory| (memory.room(), std::cmp::Reverse(memory.percent())))
    }
}

pub fn intent(scene: &Scene, loads: &Loads) -> Intent {
    let config = scene.config;
    let (mut holdings, mut unsized_replicasets, mut by_bytes) = (None, Vec::new(), None);
    let mut next = match config.rebalancer_balance_by {
        BalanceBy::Buckets => plan(config, loads),
        BalanceBy::Bytes => {
            let mut known = Holdings::new();
            // One that gave no answer at all has no buckets.
            for shard in scene.shards.iter().filter(|s| !s.config.lock && s.buckets().is_some()) {
                match shard.complete_sizes() {
                    Some(sizes) => _ = known.insert(shard.id.clone(), sizes.buckets.clone()),
                    None => unsized_replicasets.push(shard.id.clone()),
                }
            }
            if unsized_replicasets.is_empty() {
                let known = holdings.insert(known);
                by_bytes.insert(plan_bytes(config, known, |_| true)).in_counts(config, loads)
            } else {
                plan_drains(config, loads, |_| true)
            }
        }
    };
    let sources =
        scene.shards.iter().filter_map(|s| Some((s.id, &s.master_report()?.sent_by_hand)));
    let keeps_manual_moves = !next.moves.is_empty()
        && unsized_replicasets.is_empty()
        && is_balanced_but_for(&sources.collect(), config, loads, holdings.as_ref());
    if keeps_manual_moves {
        next.moves.clear();
    }
    Intent { plan: next, by_bytes, unsized_replicasets, keeps_manual_moves }
}

/// Where the balance is by bytes, a master that cannot tell them.
pub fn refusal(scene: &Scene, shard: &Shard) -> Option<Alert> {
    if scene.config.rebalancer_balance_by != BalanceBy::Bytes || shard.config.lock {
        return None;
    }
    let (master, report) = (shard.master()?, shard.master_report()?);
    let reason = excerpt(report.sizes.as_ref()?.as_ref().err()?, 400);
    let advice = match report.is_ours() {
        false => "Upgrade it to this release, or set rebalancer_balance_by = 'buckets'.",
        true => "Its log may say more. It is asked again every few seconds.",
    };
    let message = format!("{DRAINS_ONLY}, since {} cannot report sizes: it {reason}", master.label);
    Some(Alert::new(Name::SizesUnknown, message, advice).at(shard.id).about([master.id]))
}

pub fn low_memory(scene: &Scene, shard: &Shard) -> Option<Alert> {
    let memory = |member: &Member| member.report()?.memory.filter(|memory| memory.room() == 0);
    let full: Vec<_> = shard.members.iter().filter(|member| memory(member).is_some()).collect();
    let uses = full.iter().filter_map(|member| memory(member));
    let message = format!(
        "memtx is at least {FULL_PERCENT}% full on {} ({}), and refuses writes once it is full",
        labels(full.iter().copied()),
        list(uses.map(|memory| format!("{} of {}", bytes(memory.used), bytes(memory.limit)))),
    );
    let advice = match scene.config.rebalancer_balance_by {
        BalanceBy::Bytes => MORE_MEMORY.to_owned(),
        BalanceBy::Buckets => format!(
            "{MORE_MEMORY} If it holds more bytes than the others, \
             set rebalancer_balance_by = 'bytes'."
        ),
    };
    let alert = Alert::new(Name::LowMemory, message, advice).at(shard.id);
    (!full.is_empty()).then(|| alert.about(full.iter().map(|member| member.id)))
}
