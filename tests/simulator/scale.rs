//! Large clusters with no faults: what planning, idling and rebalancing cost as they grow.

use std::cell::Cell;
use std::hint::black_box;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use vshard::rebalancer::balance::{Load, Loads};
use vshard::rebalancer::plan::plan;
use vshard::rebalancer::select::{Masters, deciding_replicasets, select};

use crate::process::Process;
use crate::scenario::cluster;
use crate::scheduler::{HostId, Time};
use crate::world::{SEATS, World, replicaset_id};

/// Two rounds of an idle rebalancer.
const IDLE_TIME: Time = 60.0;
const LONGEST: Time = 3600.0;

#[derive(Clone, Copy, Debug)]
pub enum Job {
    AddOne,
    AddATenth,
    DrainOne,
}

/// What the storages' own code does. The monitors' checks are a model here, and are not counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// For each idle instance in a minute: the requests that it sends, and how often a task runs.
    pub idle_requests: f64,
    pub idle_wakeups: f64,
    /// For each idle instance, the other replicasets that it keeps its monitors on.
    pub watched: f64,
    pub moved: u64,
    pub seconds: f64,
    /// For each bucket moved.
    pub requests: f64,
}

impl World {
    fn watched(&self) -> usize {
        let ids: Vec<_> = self.newest().replicasets().map(replicaset_id).collect();
        let storages = (0..self.routers().start).filter_map(|host| self.storage(host));
        storages.map(|storage| ids.iter().filter(|id| storage.needs(id)).count()).sum()
    }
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
    let cost = Rc::new(Cell::new(Cost::default()));
    let result = cost.clone();
    let world = World::new(Rng::with_seed(0), first, replicasets, 0);
    let outcome = world.run(u64::MAX, async move |world| {
        let instances = world.newest().hosts().count() as f64;
        world.start_cluster();
        world.fill(0);
        world.sleep(5.0).await;
        let (requests, polls) = (&world.wires.requests, &world.scheduler.polls);
        requests.set(0);
        polls.set(0);
        world.sleep(IDLE_TIME).await;
        let [idle_requests, idle_wakeups, watched] =
            [requests.take(), polls.get(), world.watched() as u64].map(|n| n as f64 / instances);

        let start = world.now();
        world.reconfigure(|config| *config = last);
        added.for_each(|r| world.start_replicaset(r));
        world.come_to_rest(LONGEST, false).await;
        let moved = world.ledger.borrow().counts.get("buckets moved").copied().unwrap_or(0);
        let (seconds, requests) = (world.now() - start, requests.get() as f64 / moved as f64);
        result.set(Cost { idle_requests, idle_wakeups, watched, moved, seconds, requests });
    });
    assert_eq!(outcome.violation, None);
    cost.get()
}

/// The checks that the busiest instance of an idle cluster gets in a second, from the routers and
/// from the storages.
pub fn idle_checks(replicasets: usize, routers: usize) -> (f64, f64) {
    let rates = Rc::new(Cell::new((0.0, 0.0)));
    let result = rates.clone();
    let config = cluster(replicasets, replicasets);
    let world = World::new(Rng::with_seed(0), config, replicasets, routers);
    let outcome = world.run(u64::MAX, async move |world| {
        world.start_cluster();
        world.sleep(5.0).await;
        let rate = |r: usize, hosts: Range<HostId>| -> f64 {
            let is_watching = |watcher: &Process| {
                let storage = world.storage(watcher.id);
                watcher.id / SEATS == r || storage.is_none_or(|it| it.needs(&replicaset_id(r)))
            };
            let watchers = hosts.filter_map(|host| world.process(host)).filter(is_watching);
            watchers.map(|watcher| watcher.check_pause(r).recip()).sum()
        };
        let most = |hosts: Range<HostId>| {
            (0..replicasets).map(|r| rate(r, hosts.clone())).fold(0.0, f64::max)
        };
        result.set((most(world.routers()), most(0..world.routers().start)));
    });
    assert_eq!(outcome.violation, None);
    rates.get()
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
