//! The fewest moves that bring a cluster to its ideal counts, and how a source groups them.

use serde::Serialize;

use super::balance::{Counts, Loads, by_weight, ideal_counts};
use crate::config::{Config, ReplicasetId};
use crate::limits;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Move {
    pub from: ReplicasetId,
    pub to: ReplicasetId,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    pub ideal: Counts,
    /// The largest distance of a replicaset from its ideal count, in percent of that count.
    pub disbalance: f64,
    /// Empty while the disbalance is within the threshold.
    pub moves: Vec<Move>,
}

impl Plan {
    /// For moves that do not aim at any counts: the ideal is what they leave.
    pub fn of_moves(config: &Config, loads: &Loads, moves: Vec<Move>) -> Self {
        let held = |id| loads.get(id).map_or(0, |load| load.buckets);
        let mut ideal: Counts = config.sharding.keys().map(|id| (id.clone(), held(id))).collect();
        for Move { from, to, count } in &moves {
            ideal.entry(from.clone()).and_modify(|held| *held = held.saturating_sub(*count));
            ideal.entry(to.clone()).and_modify(|held| *held = held.saturating_add(*count));
        }
        let gaps = ideal.iter().map(|(id, &wanted)| distance(held(id), wanted));
        Self { disbalance: gaps.fold(0.0, f64::max), ideal, moves }
    }
}

fn distance(held: u32, wanted: u32) -> f64 {
    match held.abs_diff(wanted) {
        0 => 0.0,
        gap => f64::from(gap) * 100.0 / f64::from(wanted),
    }
}

/// Pairs what some have to give with what others are to take.
fn pair(mut givers: Vec<(&ReplicasetId, u32)>, mut takers: Vec<(&ReplicasetId, u32)>) -> Vec<Move> {
    let (mut moves, mut giver, mut taker) = (Vec::new(), 0, 0);
    while let (Some(from), Some(to)) = (givers.get_mut(giver), takers.get_mut(taker)) {
        let count = from.1.min(to.1);
        moves.push(Move { from: from.0.clone(), to: to.0.clone(), count });
        from.1 -= count;
        to.1 -= count;
        giver += usize::from(from.1 == 0);
        taker += usize::from(to.1 == 0);
    }
    moves
}

pub fn plan(config: &Config, loads: &Loads) -> Plan {
    plan_among(config, loads, |_| true)
}

/// The part of the plan that the free replicasets can carry out by themselves.
pub fn plan_among(config: &Config, loads: &Loads, is_free: impl Fn(&ReplicasetId) -> bool) -> Plan {
    let ideal = ideal_counts(config, loads);
    let (mut givers, mut takers) = (Vec::new(), Vec::new());
    let mut disbalance = 0.0f64;
    for (id, &wanted) in ideal.iter().filter(|(id, _)| is_free(id)) {
        let held = loads.get(id).map_or(0, |load| load.buckets);
        let gap = held.abs_diff(wanted);
        if gap > 0 {
            disbalance = disbalance.max(distance(held, wanted));
            if held > wanted { &mut givers } else { &mut takers }.push((id, gap));
        }
    }
    let is_due = disbalance > config.rebalancer_disbalance_threshold;
    let moves = if is_due { pair(givers, takers) } else { Vec::new() };
    Plan { ideal, disbalance, moves }
}

/// How a report begins that `plan_drains` is all that can be done.
pub const DRAINS_ONLY: &str = "only drains go on";

/// Empties the replicasets of weight 0, and moves nothing else. The others share those buckets by
/// their weights: one that has few may have the large ones.
pub fn plan_drains(
    config: &Config,
    loads: &Loads,
    is_free: impl Fn(&ReplicasetId) -> bool,
) -> Plan {
    let is_open =
        |id: &ReplicasetId| config.sharding.get(id).is_some_and(|r| !r.lock) && is_free(id);
    let drained = loads.iter().filter(|(id, _)| is_open(id) && config.sharding[*id].weight == 0.0);
    let movable = drained.map(|(id, load)| (id, load.buckets.saturating_sub(load.pinned)));
    let givers: Vec<_> = movable.filter(|(_, count)| *count > 0).collect();
    let shares = by_weight(config, givers.iter().map(|(_, n)| u64::from(*n)).sum(), is_open);
    let takers = shares.iter().map(|(id, count)| (id, *count)).filter(|(_, count)| *count > 0);
    Plan::of_moves(config, loads, pair(givers, takers.collect()))
}

/// Whether one more bucket may join a batch, given the sizes that the batch would then have.
/// A batch shares its waits for replicas, so it holds small buckets only; a big one goes alone.
/// So does every bucket under a cap on the rate, which is kept by pauses between batches.
pub fn fits_batch(config: &Config, buckets: u32, rows: u64) -> bool {
    let most = config.rebalancer_max_sending.min(config.rebalancer_max_receiving);
    let is_capped = config.rebalancer_max_bytes_per_second.is_some();
    let is_small = rows <= limits::BATCH_ROWS && u64::from(buckets) * rows <= limits::BATCH_COST;
    buckets <= 1 || !is_capped && buckets <= most && is_small
}
