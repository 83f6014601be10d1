//! Plans for any weights, locks, pins and starting counts.

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};
use vshard::config::Config;
use vshard::rebalancer::balance::{Load, Loads, initial_counts};
use vshard::rebalancer::plan::{Move, plan};

use crate::common::config;
use crate::seeded::cases;

#[derive(Clone, Copy, Debug)]
struct Member {
    weight: f64,
    lock: bool,
    load: Load,
}

/// Some replicaset that is not locked has a weight.
fn members(most: usize, buckets: u32) -> impl Strategy<Value = Vec<Member>> {
    let weight = prop_oneof![2 => Just(1.0), 3 => (0..5).prop_map(f64::from), 2 => 0.001..1000.0];
    let load = (prop_oneof![0..=buckets.min(12), 0..=buckets], 0.0..1.0, 0..8u8).prop_map(
        |(buckets, part, kind): (u32, f64, u8)| {
            let some = (f64::from(buckets) * part) as u32;
            Load { buckets, pinned: *[buckets, some, some].get(usize::from(kind)).unwrap_or(&0) }
        },
    );
    let member = (weight, prop::bool::weighted(0.15), load);
    vec(member.prop_map(|(weight, lock, load)| Member { weight, lock, load }), 1..=most)
        .prop_filter("someone takes buckets", |all| all.iter().any(|m| m.weight > 0.0 && !m.lock))
}

fn cluster(members: &[Member], threshold: f64) -> (Config, Loads) {
    let sharding = members.iter().enumerate().map(|(i, member)| {
        let replicas = json!({ format!("i{i}"): {} });
        let entry = json!({ "weight": member.weight, "lock": member.lock, "replicas": replicas });
        (format!("r{i:02}"), entry)
    });
    let config = config(json!({
        "sharding": Value::from_iter(sharding),
        "rebalancer_disbalance_threshold": threshold,
    }));
    let loads = config.sharding.keys().cloned().zip(members.iter().map(|m| m.load)).collect();
    (config, loads)
}

fn carry_out(loads: &Loads, moves: &[Move]) -> Loads {
    let mut loads = loads.clone();
    for Move { from, to, count } in moves {
        let source = loads.get_mut(from).unwrap();
        source.buckets = source.buckets.checked_sub(*count).expect("the source has that many");
        loads.get_mut(to).unwrap().buckets += count;
    }
    loads
}

fn counts(loads: &Loads) -> Vec<u32> {
    loads.values().map(|load| load.buckets).collect()
}

fn moved(moves: &[Move]) -> u32 {
    moves.iter().map(|step| step.count).sum()
}

/// The fair shares as fractions, found another way than the planner's: by raising one level
/// for all until the buckets run out.
fn fair_shares(members: &[Member]) -> Vec<f64> {
    let at = |level: f64| {
        members.iter().map(move |member| match member {
            Member { lock: true, load, .. } => f64::from(load.buckets),
            Member { weight, load, .. } => (weight * level).max(load.pinned.into()),
        })
    };
    let total: f64 = members.iter().map(|member| f64::from(member.load.buckets)).sum();
    let (mut low, mut high) = (0.0, 1e12);
    for _ in 0..100 {
        let middle = (low + high) / 2.0;
        *if at(middle).sum::<f64>() < total { &mut low } else { &mut high } = middle;
    }
    at(high).collect()
}

/// A share rounded down and rounded up.
fn roundings(share: f64) -> [u32; 2] {
    [(share + 1e-6).floor() as u32, (share - 1e-6).ceil() as u32]
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn a_plan_conserves_buckets_and_ends_at_its_ideal_counts(members in members(12, 1_000_000)) {
        let (config, loads) = cluster(&members, 0.0);
        let plan = plan(&config, &loads);
        prop_assert_eq!(plan.ideal.values().sum::<u32>(), counts(&loads).iter().sum::<u32>());
        let ideal: Vec<_> = plan.ideal.into_values().collect();
        prop_assert_eq!(counts(&carry_out(&loads, &plan.moves)), ideal);
    }

    #[test]
    fn pinned_buckets_and_locked_replicasets_are_left_alone(members in members(12, 3000)) {
        let (config, loads) = cluster(&members, 0.0);
        let moves = plan(&config, &loads).moves;
        for Move { from, to, .. } in &moves {
            prop_assert!(!config.sharding[from].lock && !config.sharding[to].lock);
        }
        prop_assert!(carry_out(&loads, &moves).values().all(|load| load.buckets >= load.pinned));
    }

    #[test]
    fn an_ideal_count_is_the_fair_share_rounded(members in members(12, 1_000_000)) {
        let (config, loads) = cluster(&members, 0.0);
        for (count, share) in plan(&config, &loads).ideal.values().zip(fair_shares(&members)) {
            prop_assert!(roundings(share).contains(count), "{count} for a share of {share}");
        }
    }

    #[test]
    fn no_other_rounding_or_route_takes_fewer_moves(members in members(7, 40)) {
        let (config, loads) = cluster(&members, 0.0);
        let (held, shares) = (counts(&loads), fair_shares(&members));
        let costs = (0..1 << members.len()).filter_map(|choice: usize| {
            let goal = shares.iter().enumerate().map(|(i, s)| roundings(*s)[choice >> i & 1]);
            let given = held.iter().zip(goal.clone()).map(|(held, goal)| held.saturating_sub(goal));
            (goal.sum::<u32>() == held.iter().sum::<u32>()).then(|| given.sum::<u32>())
        });
        let moves = plan(&config, &loads).moves;
        prop_assert_eq!(Some(moved(&moves)), costs.min());
        prop_assert!(moves.len() < members.len() && moves.iter().all(|step| step.count > 0));
    }

    #[test]
    fn plans_that_are_cut_short_converge_with_no_wasted_move(
        members in members(8, 200),
        cuts in vec((any::<prop::sample::Index>(), 1..60u32), 1..20),
    ) {
        let (config, mut loads) = cluster(&members, 0.0);
        let mut left = moved(&plan(&config, &loads).moves);
        for (which, most) in cuts.iter().cycle() {
            let moves = plan(&config, &loads).moves;
            prop_assert_eq!(moved(&moves), left);
            if left == 0 {
                break;
            }
            let step = which.get(&moves);
            let part = Move { count: step.count.min(*most), ..step.clone() };
            left -= part.count;
            loads = carry_out(&loads, &[part]);
        }
    }

    #[test]
    fn buckets_move_only_when_someone_is_beyond_the_threshold(
        members in members(5, 300),
        threshold in 0..150u32,
    ) {
        let (config, loads) = cluster(&members, threshold.into());
        let plan = plan(&config, &loads);
        let mut pairs = counts(&loads).into_iter().zip(plan.ideal.into_values());
        let is_beyond = pairs.any(|(held, ideal)| held.abs_diff(ideal) * 100 > ideal * threshold);
        prop_assert_eq!(!plan.moves.is_empty(), is_beyond);
    }

    #[test]
    fn a_new_cluster_has_all_its_buckets_and_nothing_to_move(
        members in members(12, 0),
        bucket_count in prop_oneof![1..20u32, 1..=vshard::limits::BUCKET_COUNT],
    ) {
        let members: Vec<_> = members.iter().map(|m| Member { lock: false, ..*m }).collect();
        let config = Config { bucket_count, ..cluster(&members, 0.0).0 };
        let initial = initial_counts(&config);
        prop_assert_eq!(initial.values().sum::<u32>(), bucket_count);
        let loads = initial.into_iter().map(|(id, buckets)| (id, Load { buckets, pinned: 0 }));
        prop_assert_eq!(plan(&config, &loads.collect()).moves, []);
    }
}
