//! What a plan would do to bytes and memory, for `vshard plan`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::alert::{Alert, Name};
use super::scene::{Scene, Shard};
use super::sizes::{Intent, MORE_MEMORY};
use crate::config::ReplicasetId;
use crate::rebalancer::plan::Move;
use crate::rebalancer::size::{FULL_PERCENT, Memory, Size};
use crate::text::bytes;

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    #[serde(flatten)]
    pub route: Move,
    /// Absent if the source tells no sizes.
    pub bytes: Option<u64>,
}

/// Each field is absent if an instance has not told what it takes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outlook {
    pub bytes: Option<u64>,
    pub bytes_after: Option<u64>,
    /// On the instance with the least room.
    pub memory_after: Option<Memory>,
    pub fits: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Forecast {
    pub moves: Vec<Step>,
    pub bytes: Option<u64>,
    pub replicasets: BTreeMap<ReplicasetId, Outlook>,
    pub alerts: Vec<Alert>,
}

/// By counts, a source sends its lowest buckets, unless writes hold those up.
fn sizes_of_moves(scene: &Scene, intent: &Intent) -> Vec<Option<Size>> {
    if let Some(plan) = &intent.by_bytes {
        return plan.moves.iter().map(|shipment| Some(shipment.size)).collect();
    }
    let mut queues: BTreeMap<_, _> = (scene.shards.iter())
        .filter_map(|shard| Some((shard.id, shard.complete_sizes()?)))
        .map(|(id, sizes)| (id, sizes.buckets.0.iter().filter(|bucket| !bucket.is_pinned)))
        .collect();
    let size = |step: &Move| {
        let buckets = queues.get_mut(&step.from)?.take(step.count as usize);
        Some(buckets.fold(Size::default(), |sum, bucket| sum.plus(bucket.size)))
    };
    intent.plan.moves.iter().map(size).collect()
}

/// What leaves and what arrives.
type Flow = [Option<Size>; 2];
const NO_FLOW: Flow = [Some(Size { rows: 0, bytes: 0, memory: 0 }); 2];

fn outlook(shard: &Shard, [leaving, arriving]: Flow, alerts: &mut Vec<Alert>) -> Outlook {
    let held = if shard.buckets().is_some() { shard.bytes() } else { Some(0) };
    let Some((leaving, arriving)) = leaving.zip(arriving) else {
        return Outlook { bytes: held, ..Outlook::default() };
    };
    let after = |now: u64, out: u64, more: u64| now.saturating_add(more).saturating_sub(out);
    let (memory, need) = (shard.memory(), arriving.memory.saturating_sub(leaving.memory));
    if let Some(memory) = memory.filter(|memory| need > memory.room()) {
        let message = format!(
            "replicaset {} would need {} more, and has {} left below {FULL_PERCENT}% of its \
             memtx_memory of {}",
            shard.id,
            bytes(need),
            bytes(memory.room()),
            bytes(memory.limit)
        );
        alerts.push(Alert::new(Name::NoRoom, message, MORE_MEMORY).at(shard.id));
    }
    Outlook {
        bytes: held,
        bytes_after: held.map(|held| after(held, leaving.bytes, arriving.bytes)),
        memory_after: memory
            .map(|m| Memory { used: after(m.used, leaving.memory, arriving.memory), ..m }),
        fits: memory.map(|memory| need <= memory.room()),
    }
}

pub fn forecast(scene: &Scene, intent: &Intent) -> Forecast {
    let (mut flows, mut forecast) = (BTreeMap::new(), Forecast::default());
    for (route, size) in intent.plan.moves.iter().zip(sizes_of_moves(scene, intent)) {
        for (side, id) in [&route.from, &route.to].into_iter().enumerate() {
            let sum = &mut flows.entry(id).or_insert(NO_FLOW)[side];
            *sum = sum.zip(size).map(|(sum, size)| sum.plus(size));
        }
        forecast.moves.push(Step { route: route.clone(), bytes: size.map(|size| size.bytes) });
    }
    forecast.bytes = forecast.moves.iter().try_fold(0u64, |sum, step| sum.checked_add(step.bytes?));
    for shard in &scene.shards {
        let flow = flows.get(shard.id).copied().unwrap_or(NO_FLOW);
        forecast.replicasets.insert(shard.id.clone(), outlook(shard, flow, &mut forecast.alerts));
    }
    forecast
}
