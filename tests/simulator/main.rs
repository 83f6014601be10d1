//! A deterministic simulator of a whole cluster. Each storage in it is the shipped
//! `vshard::storage::Storage`; the files here stand for Tarantool, the network and the Lua around
//! it. docs/testing.md says how to run it and what it assumes.

#[path = "../common/mod.rs"]
mod common;

mod batch;
mod calls;
mod coincidences;
mod database;
mod dispatch;
mod elections;
mod faults;
mod host;
mod invariants;
mod jobs;
mod leases;
mod ledger;
mod map;
mod network;
mod one_blow;
mod operator;
mod process;
mod receipts;
mod replication;
mod restores;
mod router;
mod rows;
mod scale;
mod scenario;
mod scheduler;
mod search;
mod stops;
mod tables;
mod views;
mod world;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use invariants::{Invariant, Violation};
use ledger::Counts;
use one_blow::{Blow, MISSED};
use scale::Job;
use world::Outcome;

/// What a thousand seeds must have done, or they have tested nothing of it.
const DEEDS: &[&str] = &[
    "batches",
    "bootstraps",
    "buckets moved",
    "buckets taken back",
    "changes by a provisional master",
    "direct writes",
    "elections",
    "jobs' writes at a destination",
    "jobs' writes at a source",
    "late writes saved",
    "live copies",
    "map-reduce reads",
    "reads of changed keys",
    "rows that gave way to a unique value",
    "scans under a shared view",
    "scans under a view",
    "searches of the log",
    "session reads",
    "map-reduce calls",
    "map-reduce calls on some buckets",
    "map-reduce calls under shared references",
    "refused calls of batches",
    "quick elections",
    "reads",
    "repeats answered from a receipt",
    "stops",
    "stops of a master",
    "resignations",
    "switchovers",
    "switchovers through a router",
    "transactions rolled back",
    "writes",
];

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// Runs the seeds on `JOBS` threads until `MOST_FAILURES` of them have failed, and counts those.
fn run_seeds(seeds: Range<u64>, run: fn(u64, bool) -> Outcome) -> (Counts, u64) {
    let (next, failures, totals) =
        (AtomicU64::new(seeds.start), AtomicU64::new(0), Mutex::default());
    let most_failures = setting("MOST_FAILURES").unwrap_or(20);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|seed| *seed < seeds.end && failures.load(Relaxed) < most_failures);
        for seed in seeds {
            let outcome = std::panic::catch_unwind(|| run(seed, false));
            let Outcome { violation, counts, .. } = outcome.unwrap_or_else(|_| {
                let panic = Violation { invariant: Invariant::NoPanic, text: "see above".into() };
                Outcome { violation: Some(panic), counts: Counts::new(), ended_at: 0.0 }
            });
            if let Some(Violation { invariant, text }) = violation {
                println!("SEED={seed} breaks {invariant:?}: {text}");
                failures.fetch_add(1, Relaxed);
            }
            let totals: &mut Counts = &mut totals.lock().expect("no thread panics with it");
            counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_default() += count);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    std::thread::scope(|s| (0..setting("JOBS").unwrap_or(cores)).for_each(|_| _ = s.spawn(work)));
    (totals.into_inner().expect("no thread panics with it"), failures.into_inner())
}

/// Runs the seeds that the environment asks for. A thousand or more must have done all the `deeds`.
fn check_seeds(run: fn(u64, bool) -> Outcome, deeds: &[&str]) {
    if let Some(seed) = setting("SEED") {
        return assert_eq!(run(seed, true).violation, None);
    }
    let first = setting("FIRST_SEED").unwrap_or(0);
    let seeds = first..first + setting("SEEDS").unwrap_or(2000);
    let (counts, failures) = run_seeds(seeds.clone(), run);
    println!("seeds {seeds:?}");
    counts.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    assert_eq!(failures, 0, "seeds that break an invariant");
    if seeds.count() >= 1000 {
        deeds.iter().for_each(|&what| assert!(counts.contains_key(what), "no run had {what}"));
    }
}

#[test]
fn every_seed_keeps_every_invariant() {
    let faults = faults::ALL.map(|fault| format!("faults: {fault:?}"));
    check_seeds(scenario::run, &[DEEDS, &faults.each_ref().map(String::as_str)].concat());
}

#[test]
fn every_coincidence_keeps_every_invariant() {
    check_seeds(coincidences::run, &coincidences::STAGED);
}

#[test]
fn every_restore_keeps_every_invariant() {
    check_seeds(restores::run, &restores::DEEDS);
}

#[test]
fn a_transfer_survives_every_blow_at_every_step() {
    for (seed, kind) in (0..4).flat_map(|seed| one_blow::KINDS.map(|kind| (seed, kind))) {
        for is_at_source in [true, false] {
            let blows = (1..).map(|step| Blow { kind, is_at_source, step });
            let outcomes = blows.map(|blow| (blow, one_blow::run(seed, blow, false)));
            let struck = outcomes.take_while(|(_, outcome)| !outcome.counts.contains_key(MISSED));
            let check = |(blow, outcome): &(Blow, Outcome)| {
                if outcome.violation.is_some() {
                    panic!("{blow:?}: {:?}", one_blow::run(seed, *blow, true).violation);
                }
            };
            assert!(struck.inspect(check).count() >= 10, "a transfer has more steps than that");
        }
    }
}

#[test]
fn no_write_fails_at_whichever_step_an_elected_leader_stops_or_crashes() {
    for (seed, kind) in (0..2).flat_map(|seed| stops::KINDS.map(|kind| (seed, kind))) {
        for is_at_source in [true, false] {
            let blows = (1..).map(|step| stops::Blow { kind, is_at_source, step });
            let outcomes = blows.map(|blow| (blow, stops::run(seed, blow, false)));
            let struck = outcomes.take_while(|(_, outcome)| !outcome.counts.contains_key(MISSED));
            let check = |(blow, outcome): &(stops::Blow, Outcome)| {
                if outcome.violation.is_some() {
                    panic!("{blow:?}: {:?}", stops::run(seed, *blow, true).violation);
                }
            };
            assert!(struck.inspect(check).count() >= 10, "the writes alone have more steps");
        }
    }
}

#[test]
fn a_seed_replays_the_same_run_with_or_without_a_trace() {
    for seed in 0..20 {
        assert_eq!(scenario::run(seed, false), scenario::run(seed, seed < 3));
        assert_ne!(scenario::run(seed, false), scenario::run(seed + 1, false));
    }
}

#[test]
fn an_idle_storage_is_no_busier_in_a_larger_cluster() {
    let [small, large] = [4, 40].map(|size| scale::run(size, size * 40, Job::AddOne));
    assert_eq!((small.moved, large.moved), (40, 40));
    let is_no_more =
        |of: fn(&scale::Cost) -> f64| 0.0 < of(&large) && of(&large) < of(&small) * 1.1;
    assert!(is_no_more(|cost| cost.idle_requests), "{small:?} {large:?}");
    assert!(is_no_more(|cost| cost.idle_wakeups), "{small:?} {large:?}");
    assert!(is_no_more(|cost| cost.watched), "{small:?} {large:?}");
}

#[test]
fn an_idle_instance_gets_a_check_a_second_from_each_router_and_few_from_storages() {
    for (replicasets, routers) in [(4, 1), (100, 100)] {
        let (from_routers, from_storages) = scale::idle_checks(replicasets, routers);
        assert_eq!(from_routers, routers as f64);
        // Three instances of its own replicaset, and the one that runs the rebalancer.
        assert!((from_storages - 0.4).abs() < 1e-9, "{from_storages}");
    }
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
            let cost = scale::run(replicasets, buckets, job);
            let scale::Cost { idle_requests, idle_wakeups, watched, moved, seconds, requests } =
                cost;
            println!(
                "  {job:?}: {moved} buckets move in {seconds:.1} simulated seconds, \
                 {requests:.1} requests each; an idle instance sends {idle_requests:.2} requests \
                 and wakes {idle_wakeups:.2} times a minute, and watches {watched:.2} replicasets"
            );
            let least = if matches!(job, Job::AddATenth) { buckets / 10 } else { 1000 };
            assert_eq!(cost.moved, least as u64);
        }
    }
}
