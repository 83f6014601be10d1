//! A deterministic simulator of a whole cluster. The decisions come from the production state
//! machines; the files here stand for Tarantool, the network and the Lua that carries them out.
//! docs/testing.md says how to run it and what it assumes.

#[path = "../common/mod.rs"]
mod common;

mod bugs;
mod destination;
mod faults;
mod invariants;
mod network;
mod operator;
mod rebalancer;
mod recovery;
mod replication;
mod router;
mod scale;
mod scenario;
mod scheduler;
mod source;
mod storage;
mod world;

use bugs::Bug;
use invariants::{Counts, Invariant};
use scale::Job;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

#[test]
fn every_seed_keeps_every_invariant() {
    if let Some(seed) = setting("SEED") {
        return assert_eq!(scenario::run(seed, None, true).violation, None);
    }
    let first = setting("FIRST_SEED").unwrap_or(0);
    let seeds = first..first + setting("SEEDS").unwrap_or(5000);
    let (mut counts, mut failures) = (Counts::new(), 0);
    for seed in seeds.clone() {
        let world = scenario::run(seed, None, false);
        if let Some(violation) = world.violation {
            println!("SEED={seed} breaks {:?}: {}", violation.invariant, violation.text);
            failures += 1;
        }
        for (what, count) in world.ledger.counts {
            *counts.entry(what).or_default() += count;
        }
    }
    println!("seeds {seeds:?}");
    counts.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    assert_eq!(failures, 0, "seeds that break an invariant");
    if seeds.count() >= 1000 {
        let faults = faults::ALL.map(|fault| format!("faults: {fault:?}"));
        for what in faults.iter().map(String::as_str).chain(["buckets moved", "writes"]) {
            assert!(counts.contains_key(what), "no run had {what}");
        }
    }
}

#[test]
fn a_seed_replays_the_same_run() {
    let outcome = |seed| {
        let mut world = scenario::run(seed, None, false);
        (world.scheduler.now, world.network.messages, world.rng.u64(..), world.ledger.counts)
    };
    for seed in 0..20 {
        assert_eq!(outcome(seed), outcome(seed));
        assert_ne!(outcome(seed), outcome(seed + 1));
    }
}

fn assert_caught(bugs: &[(Bug, Invariant)], seeds: u64) {
    for &(bug, harm) in bugs {
        let shows_harm = |seed: &u64| {
            let violation = scenario::run(*seed, Some(bug), false).violation;
            violation.is_some_and(|violation| violation.invariant == harm)
        };
        let seed = (0..seeds).find(shows_harm).unwrap_or_else(|| panic!("{bug:?} is missed"));
        assert_eq!(scenario::run(seed, None, false).violation, None, "{bug:?} is not the cause");
        println!("{bug:?} breaks {harm:?} at seed {seed}");
    }
}

#[test]
fn every_planted_bug_is_caught() {
    assert_caught(bugs::PLANTED, 20_000);
}

#[test]
#[ignore = "it takes minutes: docs/testing.md has the command"]
fn a_long_search_catches_the_bugs_that_seldom_do_harm() {
    assert_caught(bugs::SELDOM_HARMFUL, 1_000_000);
}

#[test]
fn an_idle_instance_is_no_busier_in_a_larger_cluster() {
    let [small, large] = [4, 40].map(|size| scale::run(size, size * 40, Job::AddOne));
    assert_eq!((small.moved, large.moved), (40, 40));
    assert!(large.idle_messages < small.idle_messages * 1.1, "{small:?} {large:?}");
}

#[test]
#[ignore = "it takes a minute and a gigabyte: `make scale` runs it"]
fn a_thousand_replicasets_with_a_million_buckets_converge() {
    for replicasets in [10, 100, 1000] {
        let buckets = replicasets * 1000;
        let (planning, placing) = scale::decision_times(replicasets, buckets);
        println!("{replicasets} replicasets of three, {buckets} buckets");
        println!("  a plan takes {planning:.1?}, placing the rebalancer {placing:.1?}");
        for job in [Job::AddOne, Job::AddATenth, Job::DrainOne] {
            let scale::Cost { idle_messages, moved, seconds, messages } =
                scale::run(replicasets, buckets, job);
            println!(
                "  {job:?}: {moved} buckets move in {seconds:.1} simulated seconds, \
                 {messages:.1} messages each; idle, {idle_messages:.2} a second for each instance"
            );
            let least = if matches!(job, Job::AddATenth) { buckets / 10 } else { 1000 };
            assert_eq!(moved, least as u64);
        }
    }
}
