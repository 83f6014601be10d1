//! Large clusters with no faults: what planning, idling and rebalancing cost as they grow.

use std::cell::Cell;
use std::hint::black_box;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use vshard::config::Config;
use vshard::rebalancer::balance::{Load, Loads};
use vshard::rebalancer::plan::plan;
use vshard::rebalancer::select::{Masters, deciding_replicasets, select};

use crate::common::config;
use crate::scenario::replicaset;
use crate::scheduler::{Host, MS, SECOND, Time};
use crate::world::{SEATS, World, replicaset_id};

/// One for the users, and one that stands for the rebalancer's own view of the masters.
const ROUTERS: usize = 2;
const IDLE_TIME: Time = 20 * SECOND;
const LONGEST: Time = 3600 * SECOND;

#[derive(Clone, Copy, Debug)]
pub enum Job {
    AddOne,
    AddATenth,
    DrainOne,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// For each instance, in one second.
    pub idle_messages: f64,
    pub moved: u64,
    pub seconds: f64,
    /// For each bucket moved, beyond the messages of an idle cluster.
    pub messages: f64,
}

fn cluster(replicasets: usize, buckets: usize) -> Config {
    config(json!({
        "sharding": Value::from_iter((0..replicasets).map(|r| replicaset(r, SEATS, true))),
        "bucket_count": buckets,
    }))
}

/// `replicasets` counts those too that the job adds or drains.
pub fn run(replicasets: usize, buckets: usize, job: Job) -> Cost {
    let mut last = cluster(replicasets, buckets);
    let mut first = last.clone();
    let added = match job {
        Job::AddOne => replicasets - 1..replicasets,
        Job::AddATenth => replicasets - replicasets / 10..replicasets,
        Job::DrainOne => {
            last.sharding.values_mut().last().expect("there are replicasets").weight = 0.0;
            0..0
        }
    };
    added.clone().for_each(|r| _ = first.sharding.remove(&replicaset_id(r)));
    let instances = first.sharding.len() * SEATS;
    let world = World::new(Rng::with_seed(0), first, replicasets, ROUTERS);
    let (operator, cost) = (world.operator(), Rc::new(Cell::new(Cost::default())));
    let result = cost.clone();
    let world = Host::run(world, operator, async move |operator| {
        let take_messages = || std::mem::take(&mut operator.world().network.messages) as f64;
        operator.start_cluster();
        operator.sleep(2 * SECOND).await;
        take_messages();
        operator.sleep(IDLE_TIME).await;
        let (idle_rate, start) = (take_messages() / (IDLE_TIME / SECOND) as f64, operator.now());

        operator.reconfigure(|config| *config = last);
        added.for_each(|r| operator.start_replicaset(r));
        operator.come_to_rest(LONGEST, 100 * MS).await;
        let seconds = (operator.now() - start) as f64 / SECOND as f64;
        let moved = operator.world().ledger.counts.get("buckets moved").copied().unwrap_or(0);
        let messages = (take_messages() - idle_rate * seconds) / moved as f64;
        result.set(Cost { idle_messages: idle_rate / instances as f64, moved, seconds, messages });
    });
    assert_eq!(world.violation, None);
    cost.get()
}

fn best_time<T>(work: impl Fn() -> T) -> Duration {
    let times = (0..20).map(|_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    });
    times.min().expect("it ran")
}

/// Real time for a plan, and for a storage to learn whether it runs the rebalancer. Both get
/// their worst case: all counts differ, and every replicaset has an excluded instance.
pub fn decision_times(replicasets: usize, buckets: usize) -> (Duration, Duration) {
    let (mut config, mut rng) = (cluster(replicasets, buckets), Rng::with_seed(0));
    let mut loads = Loads::new();
    for (id, replicaset) in &mut config.sharding {
        replicaset.weight = 1.0 + rng.f64();
        replicaset.instances.values_mut().take(1).for_each(|i| i.rebalancer = Some(false));
        let buckets = rng.usize(..=2 * buckets / replicasets) as u32;
        loads.insert(id.clone(), Load { buckets, pinned: rng.u32(..=buckets) });
    }
    let own = replicaset_id(replicasets - 1);
    let place = || (deciding_replicasets(&config, &own), select(&config, &Masters::new()));
    (best_time(|| plan(&config, &loads)), best_time(place))
}
