//! The fewest moves that bring a cluster to its ideal counts, and how a source groups them.

use serde::Serialize;

use super::balance::{Counts, Loads, ideal_counts};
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
            disbalance = disbalance.max(f64::from(gap) * 100.0 / f64::from(wanted));
            if held > wanted { &mut givers } else { &mut takers }.push((id, gap));
        }
    }
    let mut moves = Vec::new();
    if disbalance > config.rebalancer_disbalance_threshold {
        let (mut giver, mut taker) = (0, 0);
        while let (Some(from), Some(to)) = (givers.get_mut(giver), takers.get_mut(taker)) {
            let count = from.1.min(to.1);
            moves.push(Move { from: from.0.clone(), to: to.0.clone(), count });
            from.1 -= count;
            to.1 -= count;
            giver += usize::from(from.1 == 0);
            taker += usize::from(to.1 == 0);
        }
    }
    Plan { ideal, disbalance, moves }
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
