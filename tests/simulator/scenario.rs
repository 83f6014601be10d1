//! One run: a small cluster that its seed shapes, some time of faults under load, then rest.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::LazyLock;

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::{Value, json};
use vshard::bucket::BucketId;
use vshard::config::{Config, MasterMode};

use crate::common::config;
use crate::database::covers;
use crate::faults::{self, Faults};
use crate::invariants::Invariant;
use crate::one_blow::{self, Blow};
use crate::operator::entry;
use crate::process::Process;
use crate::scheduler::{HostId, MS, Time};
use crate::world::{Outcome, SEATS, World, instance_id, number, replicaset_id, seats, trace};

const REPLICASETS: usize = 4;
/// In a bucket at the start. One with more than three is copied live.
pub const MOST_ROWS: usize = 5;
/// The longest pause of a service is half a minute.
const TIME_TO_REST: Time = 120.0;
/// Faults stop for a bootstrap that they have held up for so long.
const LONGEST_BOOTSTRAP: Time = 3.0;
/// A hundred times what a busy run takes.
pub const MOST_POLLS: u64 = 2_000_000;

/// Replicasets of three, with automatic masters.
pub fn cluster(replicasets: usize, buckets: usize) -> Config {
    let replicaset = |r| {
        let instances = seats(r).map(|host| (instance_id(host).to_string(), json!({})));
        let entry = json!({ "replicas": Value::from_iter(instances), "master": "auto" });
        (replicaset_id(r).to_string(), entry)
    };
    config(json!({
        "sharding": Value::from_iter((0..replicasets).map(replicaset)),
        "bucket_count": buckets,
    }))
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// With `SEATS` instances everywhere, every replicaset has elections and synchronous rows.
pub fn shape(rng: &mut Rng, least_instances: usize) -> World {
    static TEMPLATE: LazyLock<Config> = LazyLock::new(|| cluster(REPLICASETS, 1));
    let mut config = Config {
        bucket_count: rng.u32(1..=6),
        rebalancer_max_sending: rng.u32(1..=3),
        rebalancer_max_receiving: rng.u32(1..=4),
        rebalancer_disbalance_threshold: 0.0,
        ..TEMPLATE.clone()
    };
    config.failover.ping_timeout = pick(rng, &[1.0, 2.0]);
    let is_synchronous = least_instances == SEATS;
    let (may_elect, mut elect) = (rng.u32(..3) == 0 || is_synchronous, [false; REPLICASETS]);
    for (r, has_elections) in elect.iter_mut().enumerate() {
        let size = pick(rng, &[1, 2, 2, 3, 3]).max(least_instances);
        let replicaset = entry(&mut config, r);
        replicaset.instances.retain(|id, _| number(id.as_str()) % SEATS < size);
        *has_elections = may_elect && size == SEATS;
        if !*has_elections && rng.u32(..4) == 0 {
            replicaset.master = MasterMode::Fixed(Some(instance_id(r * SEATS)));
        }
    }
    let spares = rng.usize(2..=3)..REPLICASETS;
    let spares = spares.filter_map(|r| Some((r, config.sharding.remove(&replicaset_id(r))?)));
    let faults = Faults {
        are_on: Cell::new(true),
        spares: RefCell::new(spares.collect()),
        kinds: faults::ALL.into_iter().filter(|_| rng.bool()).collect(),
        slow_percent: pick(rng, &[0, 0, 1, 5]),
        failed_write_percent: pick(rng, &[0, 2, 10]),
        long_call_percent: pick(rng, &[0, 2, 20]),
        lost_chunk_percent: pick(rng, &[0, 0, 5]),
        lost_answer_percent: pick(rng, &[0, 0, 10]),
        yield_percent: pick(rng, &[0, 30]),
        aimed_percent: pick(rng, &[2, 10, 30]),
        longest: pick(rng, &[0.05, 0.05, 0.5, 0.5, 3.0]),
        hides_writes: rng.u32(..3) == 0,
        replicas_stay_writable: rng.bool(),
        is_bootstrapping: Cell::new(rng.u32(..10) == 0),
        ..Faults::default()
    };
    let mut world =
        World { faults, ..World::new(rng.fork(), config, REPLICASETS, rng.usize(1..=2)) };
    for (group, elects) in world.groups.iter_mut().zip(elect) {
        (group.has_elections, group.has_synchronous_rows) =
            (elects, elects && (rng.bool() || is_synchronous));
    }
    world
}

pub fn run(seed: u64, is_traced: bool) -> Outcome {
    let rng = &mut Rng::with_seed(seed);
    if rng.u32(..4) == 0 {
        return one_blow::run(rng.u64(..), Blow::any(rng), is_traced);
    }
    if rng.u32(..10) == 0 {
        return crate::stops::run(rng.u64(..), crate::stops::Blow::any(rng), is_traced);
    }
    let least_instances = if rng.u32(..10) == 0 { SEATS } else { 1 };
    let mut world = World { is_traced, ..shape(rng, least_instances) };
    if rng.u32(..6) == 0 {
        world.faults.has_jobs = true;
        world.faults.kinds.retain(|kind| crate::jobs::FAULTS.contains(kind));
    }
    let (time_of_faults, has_manual_moves) = (pick(rng, &[0.15, 0.4, 1.0]), rng.u32(..5) > 0);
    world.run(MOST_POLLS, async move |world| {
        world.start_cluster();
        if world.faults.is_bootstrapping.get() {
            world.bootstrap().await;
        } else {
            world.fill(MOST_ROWS);
        }
        world.make_trouble(world.now() + time_of_faults, has_manual_moves).await;
        world.finish(has_manual_moves).await;
    })
}

impl World {
    pub fn router(&self) -> Process {
        let host = self.routers().start + self.below(self.routers().len());
        self.process(host).expect("routers do not crash")
    }

    /// Every router does it at once, under faults.
    async fn bootstrap(self: &Rc<Self>) {
        let routers: Vec<_> = self.routers().filter_map(|router| self.process(router)).collect();
        self.after(LONGEST_BOOTSTRAP, |world| {
            if world.faults.is_bootstrapping.get() {
                world.faults.are_on.set(false);
            }
        });
        join_all(routers.iter().map(Process::bootstrap)).await;
        // It gives up on a replica that is far behind, and one master may then be all that has
        // them.
        let is_behind = |host: HostId| {
            let master = self.database(self.leader(host / SEATS)).vclock;
            !covers(self.database(host).vclock, master)
        };
        while self.newest().hosts().any(is_behind) {
            self.sleep(20.0 * MS).await;
        }
        self.faults.is_bootstrapping.set(false);
    }

    async fn make_trouble(self: &Rc<Self>, end: Time, has_manual_moves: bool) {
        while self.now() < end {
            let edition = self.newest();
            let r = self.choose(edition.replicasets()).expect("a config has a replicaset");
            let bucket = self.below(edition.config.bucket_count as usize) as BucketId + 1;
            match (self.below(24), self.process(self.leader(r))) {
                (0..=1, _) => self.strike(r),
                (2..=8, Some(master)) if has_manual_moves => {
                    master.start_task(Process::send_by_hand)
                }
                (9, _) => self.router().start_task(async |r| r.map_calls(false).await),
                (10..=11, _) => self.router().start_task(async |r| r.map_calls(true).await),
                (draw @ 21..=23, _) => {
                    self.router().start_task(async move |r| _ = r.scan_in_view(draw == 21).await)
                }
                (20, _) => self.router().start_task(async |r| _ = r.call_batch().await),
                (12, _) => self.router().start_task(async move |r| r.call_read(bucket).await),
                (13..=14, _) => {
                    self.router().start_task(async move |r| r.call_session_read(bucket).await)
                }
                (15..=17, _) => {
                    self.router().start_task(async move |r| r.call_session_write(bucket).await)
                }
                _ if self.is_all_synchronous() => {
                    self.router().start_task(async move |r| _ = r.call_once(bucket).await)
                }
                _ => self.router().start_task(async move |r| _ = r.call_write(bucket).await),
            }
            self.sleep(self.up_to(50.0 * MS)).await;
        }
    }

    /// Lets the faults end and the cluster come to rest, and then tries every kind of call.
    pub async fn finish(self: &Rc<Self>, has_manual_moves: bool) {
        self.faults.are_on.set(false);
        trace!(self, "faults stop");
        // The longest call, and the longest delay of a message.
        self.faults.last_until(self.now() + 1.0);
        while self.now() < self.faults.end.get() {
            self.sleep(self.faults.end.get() - self.now()).await;
        }
        self.come_to_rest(TIME_TO_REST, has_manual_moves).await;
        self.try_every_call(Invariant::CallsSucceed).await;
    }

    pub async fn try_every_call(&self, invariant: Invariant) {
        let router = self.router();
        let buckets = 1..=self.newest().config.bucket_count;
        let written = join_all(buckets.map(|bucket| router.call_write(bucket))).await;
        if let Some(position) = written.iter().position(|is_written| !is_written) {
            self.violate(invariant, format!("a write to bucket {} fails", position + 1));
        } else if !router.map_call(false, None).await {
            self.violate(invariant, "a map-reduce call fails".into());
        } else if router.scan_in_view(true).await.is_none() {
            self.violate(invariant, "a scan fails".into());
        } else if !router.call_batch().await {
            self.violate(invariant, "a call of a batch fails".into());
        }
    }

    /// Checks until all is as it should be, or the time is up. A rebalancer evens out what was
    /// moved by hand only if it is told to.
    pub async fn come_to_rest(self: &Rc<Self>, limit: Time, has_manual_moves: bool) {
        let (start, deadline) = (self.now(), self.now() + limit);
        let mut state = self.check_rest();
        while let Err(violation) = &state
            && self.now() < deadline
        {
            self.appoint_masters();
            if has_manual_moves && violation.invariant == Invariant::Balance {
                let rebalancers = self.rebalancers().into_iter().filter_map(|h| self.storage(h));
                rebalancers.for_each(|storage| storage.rebalancer.wake_rebalancer());
            }
            self.sleep(((self.now() - start) / 10.0).max(100.0 * MS)).await;
            state = self.check_rest();
        }
        if let Err(violation) = state.and_then(|()| self.check_rows()) {
            self.violate(violation.invariant, violation.text);
        }
    }
}
