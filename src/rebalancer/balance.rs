//! How many buckets each replicaset should hold.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::config::{Config, ReplicasetId};

/// What a replicaset holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// All the buckets that it owns, the pinned ones included.
    pub buckets: u32,
    #[serde(default)]
    pub pinned: u32,
}

pub type Loads = BTreeMap<ReplicasetId, Load>;
pub type Counts = BTreeMap<ReplicasetId, u32>;

/// The loads after moves, each of which is a source, a destination and a count.
pub fn shifted<'a>(
    loads: &Loads,
    moves: impl Iterator<Item = (&'a ReplicasetId, &'a ReplicasetId, u32)>,
) -> Loads {
    let mut gains = BTreeMap::<_, i64>::new();
    for (from, to, count) in moves.filter(|m| loads.contains_key(m.0) && loads.contains_key(m.1)) {
        *gains.entry(from).or_default() -= i64::from(count);
        *gains.entry(to).or_default() += i64::from(count);
    }
    let after = |id, load: &Load| {
        let buckets = i64::from(load.buckets) + gains.get(id).unwrap_or(&0);
        Load { buckets: buckets.try_into().unwrap_or(0), ..*load }
    };
    loads.iter().map(|(id, load)| (id.clone(), after(id, load))).collect()
}

/// The counts closest to the weights that leave pinned buckets and locked replicasets alone.
/// A replicaset that `loads` omits is empty.
pub fn ideal_counts(config: &Config, loads: &Loads) -> Counts {
    let mut ideal = Counts::new();
    let mut shares = Vec::new();
    for (id, replicaset) in &config.sharding {
        let load = loads.get(id).copied().unwrap_or_default();
        ideal.insert(id.clone(), load.buckets);
        if !replicaset.lock {
            shares.push(Share { id, weight: replicaset.weight, load });
        }
    }
    let total = shares.iter().map(|share| u64::from(share.load.buckets)).sum();
    ideal.extend(divide(total, shares));
    ideal
}

/// The counts of a new cluster. A lock keeps buckets from moving, not from being created.
pub fn initial_counts(config: &Config) -> Counts {
    by_weight(config, config.bucket_count.into(), |_| true)
}

/// Divides buckets among some replicasets, whatever those hold.
pub fn by_weight(config: &Config, total: u64, is_in: impl Fn(&ReplicasetId) -> bool) -> Counts {
    let shares = config.sharding.iter().filter(|(id, _)| is_in(id));
    let shares = shares.map(|(id, r)| Share { id, weight: r.weight, load: Load::default() });
    divide(total, shares.collect())
}

/// What a unit of weight gets of a total, given each one's weight and the least that it holds.
/// Whoever must hold more than its share keeps just that, which lowers the others' shares.
pub fn level(mut total: f64, mut shares: Vec<(f64, f64)>) -> f64 {
    let crowding = |&(weight, least): &(f64, f64)| match weight {
        0.0 => f64::INFINITY,
        weight => least / weight,
    };
    shares.sort_by(|a, b| crowding(a).total_cmp(&crowding(b)));
    let mut weight_up_to = Vec::with_capacity(shares.len());
    for (weight, _) in &shares {
        weight_up_to.push(weight_up_to.last().unwrap_or(&0.0) + weight);
    }
    while let [_, .., last] = &shares[..]
        && crowding(last) > total / weight_up_to[shares.len() - 1]
    {
        total -= last.1;
        shares.pop();
    }
    total / weight_up_to[shares.len() - 1]
}

struct Share<'a> {
    id: &'a ReplicasetId,
    weight: f64,
    load: Load,
}

/// Absorbs rounding, so that an exact share of 10 is never taken for 9.999...
const EPSILON: f64 = 1e-6;

/// Gives nothing if no share has any weight: there is nowhere to move buckets to.
fn divide(mut total: u64, mut shares: Vec<Share>) -> Counts {
    let mut counts = Counts::new();
    let heaviest = shares.iter().map(|share| share.weight).fold(0.0, f64::max);
    if heaviest == 0.0 {
        return counts;
    }
    for share in &mut shares {
        share.weight /= heaviest;
        share.load.pinned = share.load.pinned.min(share.load.buckets);
    }

    let pins = shares.iter().map(|share| (share.weight, f64::from(share.load.pinned)));
    let per_weight = level(total as f64, pins.collect());
    let mut rounded = Vec::new();
    for share in &shares {
        let exact = share.weight * per_weight;
        if share.weight == 0.0 || exact < f64::from(share.load.pinned) {
            counts.insert(share.id.clone(), share.load.pinned);
            total = total.saturating_sub(share.load.pinned.into());
            continue;
        }
        let floor = ((exact + EPSILON) as u32).max(share.load.pinned);
        let fraction = exact - f64::from(floor);
        // Rounding up a replicaset that holds the extra bucket already saves a move.
        let saves_move = fraction > EPSILON && share.load.buckets > floor;
        rounded.push((saves_move, fraction, share.id, floor));
        total = total.saturating_sub(floor.into());
    }
    rounded.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(a.2.cmp(b.2)));
    for (rank, (_, _, id, floor)) in (0..).zip(rounded) {
        counts.insert(id.clone(), floor + u32::from(rank < total));
    }
    counts
}
