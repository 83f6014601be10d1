//! One run: a small cluster that its seed shapes, some seconds of faults under load, then rest.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::bugs::Bug;
use crate::common::config;
use crate::faults::{self, Faults};
use crate::invariants::Invariant;
use crate::scheduler::{Host, MS, SECOND, Time};
use crate::world::{SEATS, World, instance_id, replicaset_id, trace};

const TIME_OF_FAULTS: Time = 3 * SECOND;
/// The last fault has ended, and the last config has arrived, this long after it began.
const AFTERMATH: Time = 3 * SECOND;
const TIME_TO_REST: Time = 60 * SECOND;

pub fn replicaset(r: usize, size: usize, is_auto: bool) -> (String, Value) {
    let instances = (0..size).map(|seat| {
        let master = if is_auto { Value::Null } else { (seat == 0).into() };
        (instance_id(r * SEATS + seat).to_string(), json!({ "master": master }))
    });
    let entry =
        json!({ "replicas": Value::from_iter(instances), "master": is_auto.then_some("auto") });
    (replicaset_id(r).to_string(), entry)
}

fn shape(mut rng: Rng) -> World {
    let (first, all) = (rng.usize(2..=3), 4);
    let sharding = (0..all).map(|r| {
        let size = [1, 2, 2, 3, 3, 3][rng.usize(..6)];
        replicaset(r, size, rng.u32(..4) > 0)
    });
    let mut config = config(json!({
        "sharding": Value::from_iter(sharding.collect::<Vec<_>>()),
        "bucket_count": rng.u32(1..=6),
        "rebalancer_max_sending": rng.u32(1..=3),
        "rebalancer_max_receiving": rng.u32(1..=4),
        "rebalancer_disbalance_threshold": 0,
    }));
    let spares = (first..all).filter_map(|r| Some((r, config.sharding.remove(&replicaset_id(r))?)));
    let faults = Faults {
        are_on: true,
        spares: spares.collect(),
        kinds: faults::ALL.into_iter().filter(|_| rng.bool()).collect(),
        has_elections: rng.bool(),
        slow_percent: [0, 1, 5][rng.usize(..3)],
        failed_write_percent: [0, 2, 10][rng.usize(..3)],
        long_write_percent: [0, 2, 20][rng.usize(..3)],
        aimed_percent: [2, 10, 30][rng.usize(..3)],
        longest: faults::DURATIONS[rng.usize(..3)],
    };
    let routers = rng.usize(1..=2);
    World { faults, idle_pause: 2 * SECOND, ..World::new(rng, config, all, routers) }
}

pub fn run(seed: u64, bug: Option<Bug>, is_traced: bool) -> World {
    let world = World { bug, is_traced, ..shape(Rng::with_seed(seed)) };
    let operator = world.operator();
    Host::run(world, operator, async |operator| {
        trace!(operator.world(), "the replicasets have members {:?}", operator.edition().members);
        operator.start_cluster();
        operator.make_trouble().await;
        operator.world().faults.are_on = false;
        trace!(operator.world(), "faults stop");
        operator.sleep(AFTERMATH).await;
        operator.come_to_rest(TIME_TO_REST, 500 * MS).await;
        operator.write_to_each_bucket().await;
    })
}

impl Host {
    async fn make_trouble(&self) {
        while self.now() < TIME_OF_FAULTS {
            let edition = self.edition();
            let r = self.choose(edition.replicasets()).expect("a config has a replicaset");
            let leader = self.world().leaders[r];
            let routers = self.world().router_hosts();
            let choice = self.world().rng.u32(..10);
            match choice {
                0 => self.strike(r),
                1..=4 => _ = self.at(leader).spawn(Host::send_by_hand),
                _ => {
                    let router = self.world().rng.usize(routers);
                    let bucket = self.world().rng.u32(1..=edition.config.bucket_count);
                    self.at(router).spawn(async move |router| _ = router.call_write(bucket).await);
                }
            }
            let pause = self.world().rng.u64(..60 * MS);
            self.sleep(pause).await;
        }
    }

    /// Checks at each `step` until all is as it should be, or the time is up.
    pub async fn come_to_rest(&self, limit: Time, step: Time) {
        let deadline = self.now() + limit;
        while self.world().check_rest().is_err() && self.now() < deadline {
            self.sleep(step).await;
        }
        let mut world = self.world();
        if let Err(violation) = world.check_rest().and_then(|()| world.check_rows()) {
            world.violate(violation.invariant, violation.text);
        }
    }

    async fn write_to_each_bucket(&self) {
        let router = self.at(self.world().router_hosts().start);
        for bucket in 1..=self.edition().config.bucket_count {
            if !router.call_write(bucket).await {
                let text = format!("a write to bucket {bucket} fails with the cluster at rest");
                self.world().violate(Invariant::WritesSucceed, text);
            }
        }
    }
}
