//! Plans by bytes, for any sizes, weights, locks and pins.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};
use vshard::config::{Config, ReplicasetId};
use vshard::rebalancer::balance::Load;
use vshard::rebalancer::bytes::{Holdings, Shipment, plan_bytes};
use vshard::rebalancer::plan::plan_drains;
use vshard::rebalancer::size::{BucketSize, Size, SizeList};

use crate::common::config;
use crate::seeded::cases;

const MB: f64 = 1e6;

#[derive(Clone, Debug)]
struct Member {
    weight: f64,
    lock: bool,
    /// Each one's bytes, and whether it is pinned.
    buckets: Vec<(u64, bool)>,
}

fn plain(sizes: impl IntoIterator<Item = f64>) -> Member {
    let buckets = sizes.into_iter().map(|bytes| (bytes as u64, false)).collect();
    Member { weight: 1.0, lock: false, buckets }
}

/// Some replicaset that is not locked has a weight.
fn members() -> impl Strategy<Value = Vec<Member>> {
    let weight = prop_oneof![3 => Just(1.0), 2 => (0..5).prop_map(f64::from), 1 => 0.01..100.0];
    let bytes =
        prop_oneof![Just(0), 0..2_000_000u64, (3.0..9.0).prop_map(|e| 10f64.powf(e) as u64)];
    let buckets = vec((bytes, prop::bool::weighted(0.1)), 0..30);
    let member = (weight, prop::bool::weighted(0.1), buckets);
    vec(member.prop_map(|(weight, lock, buckets)| Member { weight, lock, buckets }), 1..8)
        .prop_filter("someone takes buckets", |all| all.iter().any(|m| m.weight > 0.0 && !m.lock))
}

/// Equal numbers of buckets with sizes by a power law, and the largest on the first replicaset.
fn skewed(replicasets: usize, each: usize, exponent: f64) -> Vec<Member> {
    let size = |rank: usize| 1000.0 * MB / (rank as f64 + 1.0).powf(exponent);
    (0..replicasets).map(|i| plain((i * each..(i + 1) * each).map(size))).collect()
}

#[derive(Clone)]
struct Cluster {
    config: Config,
    holdings: Holdings,
}

impl Cluster {
    fn new(members: &[Member]) -> Self {
        let sharding = members.iter().enumerate().map(|(i, member)| {
            let replicas = json!({ format!("i{i}"): {} });
            let entry =
                json!({ "weight": member.weight, "lock": member.lock, "replicas": replicas });
            (format!("r{i:02}"), entry)
        });
        let (config, mut id) = (config(json!({ "sharding": Value::from_iter(sharding) })), 0);
        let mut bucket = |&(bytes, is_pinned): &(u64, bool)| {
            id += 1;
            BucketSize { id, is_pinned, size: Size { bytes, ..Size::default() } }
        };
        let lists = members.iter().map(|m| SizeList(m.buckets.iter().map(&mut bucket).collect()));
        Self { holdings: config.sharding.keys().cloned().zip(lists).collect(), config }
    }

    fn plan(&self) -> Vec<Shipment> {
        plan_bytes(&self.config, &self.holdings, |_| true).moves
    }

    /// Checks that each move may be made, and returns the bytes moved.
    fn carry_out(&mut self, moves: &[Shipment]) -> f64 {
        assert!(moves.iter().all(|one| moves.iter().all(|other| one.from != other.to)));
        let mut moved = 0.0;
        for Shipment { from, to, buckets, .. } in moves {
            let (source, destination) = (&self.config.sharding[from], &self.config.sharding[to]);
            assert!(from != to && !source.lock && !destination.lock && destination.weight > 0.0);
            let ids: BTreeSet<_> = buckets.iter().collect();
            let held = &mut self.holdings.get_mut(from).unwrap().0;
            let leaving: Vec<_> = held.extract_if(.., |bucket| ids.contains(&bucket.id)).collect();
            assert!(leaving.len() == buckets.len() && leaving.iter().all(|b| !b.is_pinned));
            moved += leaving.iter().map(|bucket| bucket.size.bytes as f64).sum::<f64>();
            self.holdings.get_mut(to).unwrap().0.extend(leaving);
        }
        moved
    }

    fn loads(&self) -> Vec<f64> {
        self.holdings.values().map(|list| list.bytes() as f64).collect()
    }

    fn counts(&self) -> Vec<usize> {
        self.holdings.values().map(|list| list.0.len()).collect()
    }

    fn owners(&self) -> BTreeMap<u32, ReplicasetId> {
        let lists = self.holdings.iter();
        lists.flat_map(|(id, list)| list.0.iter().map(|bucket| (bucket.id, id.clone()))).collect()
    }

    fn is_drained(&self) -> bool {
        let mut drained = self.config.sharding.iter().filter(|(_, r)| r.weight == 0.0 && !r.lock);
        drained.all(|(id, _)| self.holdings[id].0.iter().all(|bucket| bucket.is_pinned))
    }
}

fn mean(loads: &[f64]) -> f64 {
    loads.iter().sum::<f64>() / loads.len() as f64
}

fn is_even(loads: &[f64]) -> bool {
    loads.iter().all(|load| (load / mean(loads) - 1.0).abs() <= 0.1)
}

/// No plan that ends within 10% of the mean can move less, even if it could split buckets.
fn least_to_move(loads: &[f64]) -> f64 {
    let over: f64 = loads.iter().map(|load| (load - 1.1 * mean(loads)).max(0.0)).sum();
    over.max(loads.iter().map(|load| (0.9 * mean(loads) - load).max(0.0)).sum())
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn plans_end_soon_and_keep_to_pins_locks_and_drains(members in members()) {
        let mut cluster = Cluster::new(&members);
        cluster.carry_out(&cluster.plan());
        prop_assert!(cluster.is_drained());
        for _ in 0..6 {
            cluster.carry_out(&cluster.plan());
        }
        prop_assert_eq!(cluster.plan(), []);
    }

    #[test]
    fn plans_never_go_back_and_forth(members in members()) {
        let mut cluster = Cluster::new(&members);
        let mut seen = BTreeSet::from([cluster.owners()]);
        while let moves @ [_, ..] = &cluster.plan()[..] {
            cluster.carry_out(moves);
            prop_assert!(seen.insert(cluster.owners()), "it has been so before");
        }
    }

    #[test]
    fn plans_that_are_cut_short_after_a_bucket_still_end(members in members(), seed: u64) {
        let (mut cluster, mut random) = (Cluster::new(&members), fastrand::Rng::with_seed(seed));
        let mut seen = BTreeSet::from([cluster.owners()]);
        while let Some(mut shipment) = random.choice(cluster.plan()) {
            shipment.buckets = random.choice(shipment.buckets).into_iter().collect();
            cluster.carry_out(&[shipment]);
            prop_assert!(seen.insert(cluster.owners()), "it has been so before");
        }
        prop_assert!(cluster.is_drained());
    }

    #[test]
    fn those_that_are_not_free_neither_give_nor_take(members in members(), stuck in 0..8usize) {
        let (cluster, stuck) = (Cluster::new(&members), format!("r{stuck:02}"));
        let moves = plan_bytes(&cluster.config, &cluster.holdings, |id| id.as_str() != stuck).moves;
        prop_assert!(moves.iter().all(|m| m.from.as_str() != stuck && m.to.as_str() != stuck));
    }

    #[test]
    fn without_sizes_drains_are_finished_and_nothing_else_moves(members in members()) {
        let Cluster { config, holdings } = Cluster::new(&members);
        let load = |list: &SizeList| Load {
            buckets: list.0.len() as u32,
            pinned: list.0.iter().filter(|bucket| bucket.is_pinned).count() as u32,
        };
        let loads = holdings.iter().map(|(id, list)| (id.clone(), load(list))).collect();
        let plan = plan_drains(&config, &loads, |_| true);
        prop_assert!(plan.moves.iter().all(|step| config.sharding[&step.from].weight == 0.0));
        for (id, replicaset) in config.sharding.iter().filter(|(_, r)| r.lock || r.weight == 0.0) {
            let Load { buckets, pinned } = loads[id];
            prop_assert_eq!(plan.ideal[id], if replicaset.lock { buckets } else { pinned });
        }
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn a_power_law_ends_within_a_tenth_for_little_more_than_the_least(
        replicasets in 2..12usize, each in 50..400usize, exponent in 0.3..1.3,
    ) {
        let mut cluster = Cluster::new(&skewed(replicasets, each, exponent));
        let least = least_to_move(&cluster.loads());
        // Such a bucket leaves no way to be even, and close to the line any margin is costly.
        prop_assume!(1000.0 * MB <= mean(&cluster.loads()) && least > 0.12 * mean(&cluster.loads()));
        let moved = cluster.carry_out(&cluster.plan());
        prop_assert!(is_even(&cluster.loads()), "{:?}", cluster.loads());
        prop_assert!(moved <= 1.2 * least, "{} times the least", moved / least);
        prop_assert_eq!(cluster.plan(), []);
    }

    #[test]
    fn it_rests_while_writes_make_every_size_waver(
        replicasets in 2..8usize, exponent in 0.3..2.0, seed: u64,
    ) {
        let mut cluster = Cluster::new(&skewed(replicasets, 100, exponent));
        while cluster.carry_out(&cluster.plan()) > 0.0 {}
        let (mut random, mut plans) = (fastrand::Rng::with_seed(seed), 0);
        for round in 0..20 {
            let mut now = cluster.clone();
            for bucket in now.holdings.values_mut().flat_map(|list| &mut list.0) {
                let factor = (1.0 + f64::from(round) / 10.0) * (0.995 + random.f64() / 100.0);
                bucket.size.bytes = (bucket.size.bytes as f64 * factor) as u64;
            }
            plans += u32::from(cluster.carry_out(&now.plan()) > 0.0);
        }
        // A large bucket may have left its new owner at the very edge, which is mended once.
        prop_assert!(plans <= u32::from(exponent > 1.0), "{plans} plans: {:?}", cluster.loads());
    }

    #[test]
    fn bytes_follow_the_weights(weights in vec(0.5..4.0, 2..6)) {
        let mut members = skewed(weights.len(), 300, 0.5);
        members.iter_mut().zip(&weights).for_each(|(member, weight)| member.weight = *weight);
        let mut cluster = Cluster::new(&members);
        cluster.carry_out(&cluster.plan());
        let per_weight = cluster.loads().iter().sum::<f64>() / weights.iter().sum::<f64>();
        for (load, weight) in cluster.loads().iter().zip(weights) {
            prop_assert!((load / weight / per_weight - 1.0).abs() <= 0.1);
        }
    }
}

#[test]
fn a_bucket_larger_than_a_share_stays_and_the_others_share_the_rest() {
    let small = || std::iter::repeat_n(MB, 100);
    let members = [plain(small().chain([900.0 * MB])), plain(small()), plain([])];
    let mut cluster = Cluster::new(&members);
    assert_eq!(cluster.carry_out(&cluster.plan()), 100.0 * MB);
    assert_eq!(cluster.loads(), [900.0 * MB, 100.0 * MB, 100.0 * MB]);
    // A few rows in a bucket beside it are not worth a plan.
    let newcomer =
        BucketSize { id: 999, size: Size { bytes: 1000, ..Size::default() }, is_pinned: false };
    cluster.holdings.get_mut("r00").unwrap().0.push(newcomer);
    assert_eq!(cluster.plan(), []);
}

#[test]
fn two_large_buckets_part_even_if_their_new_owner_must_pass_small_ones_on() {
    let small = || plain(std::iter::repeat_n(MB, 60));
    let mut cluster = Cluster::new(&[plain([90.0 * MB, 90.0 * MB]), small(), small()]);
    assert_eq!(cluster.carry_out(&cluster.plan()), 90.0 * MB);
    cluster.carry_out(&cluster.plan());
    assert!(is_even(&cluster.loads()), "{:?}", cluster.loads());
}

#[test]
fn an_empty_cluster_is_balanced_by_numbers_and_a_few_rows_move_nothing() {
    let empty = || plain([0.0; 10]);
    let mut cluster = Cluster::new(&[empty(), empty(), empty(), plain([])]);
    cluster.carry_out(&cluster.plan());
    assert!(cluster.counts().iter().all(|count| (7..=8).contains(count)), "{:?}", cluster.counts());
    assert_eq!(cluster.plan(), []);
    assert_eq!(Cluster::new(&[plain([1000.0; 10]), empty()]).plan(), []);
}

#[test]
fn the_empty_buckets_of_a_drain_are_spread() {
    let drained = Member { weight: 0.0, ..plain([0.0; 10]) };
    let mut cluster = Cluster::new(&[drained, plain([10.0 * MB]), plain([10.0 * MB])]);
    cluster.carry_out(&cluster.plan());
    assert_eq!(cluster.counts(), [0, 6, 6]);
}
