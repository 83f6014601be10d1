//! Moves that operators have made. The rebalancer does not plan merely because of them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::balance::{Loads, shifted};
use super::bytes::{Holdings, plan_bytes};
use super::plan::plan;
use crate::bucket::BucketId;
use crate::config::{Config, ReplicasetId};

/// What `bucket_send` has taken from one master since the cluster was last levelled.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ByHand {
    /// How many buckets went where.
    counts: Vec<(ReplicasetId, u32)>,
    buckets: BTreeSet<BucketId>,
}

impl ByHand {
    pub fn note(&mut self, id: BucketId, destination: &ReplicasetId) {
        self.buckets.insert(id);
        match self.counts.iter_mut().find(|(to, _)| to == destination) {
            Some((_, count)) => *count = count.saturating_add(1),
            None => self.counts.push((destination.clone(), 1)),
        }
    }
}

type Sources<'a> = BTreeMap<&'a ReplicasetId, &'a ByHand>;

/// Puts each bucket back where it came from, unless it has come back by itself.
fn undone(holdings: &Holdings, sources: &Sources) -> Holdings {
    let sent = sources.iter().flat_map(|(from, sent)| sent.buckets.iter().map(|id| (*id, *from)));
    let origins: BTreeMap<_, _> = sent.collect();
    let mut before: Holdings = holdings.keys().map(|id| (id.clone(), Default::default())).collect();
    for (holder, list) in holdings {
        let has_returned = |id| sources.get(holder).is_some_and(|sent| sent.buckets.contains(id));
        for bucket in &list.0 {
            let origin = origins.get(&bucket.id).filter(|_| !has_returned(&bucket.id));
            before.get_mut(*origin.unwrap_or(&holder)).into_iter().for_each(|l| l.0.push(*bucket));
        }
    }
    before
}

/// Whether there have been such moves, and nothing would have to move without them. With
/// `holdings` the balance is by bytes.
pub fn is_balanced_but_for(
    sources: &Sources,
    config: &Config,
    loads: &Loads,
    holdings: Option<&Holdings>,
) -> bool {
    if sources.values().all(|sent| sent.counts.is_empty()) {
        return false;
    } else if let Some(holdings) = holdings {
        return plan_bytes(config, &undone(holdings, sources), |_| true).moves.is_empty();
    }
    let back = (sources.iter())
        .flat_map(|(from, sent)| sent.counts.iter().map(move |(to, count)| (to, *from, *count)));
    plan(config, &shifted(loads, back)).moves.is_empty()
}
