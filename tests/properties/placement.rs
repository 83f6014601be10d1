//! Where the rebalancer runs, for any flags and any masters.

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};
use vshard::config::{Config, MasterMode};
use vshard::rebalancer::select::{Masters, deciding_replicasets, select};

use crate::common::config;
use crate::seeded::cases;

#[derive(Clone, Debug)]
struct Member {
    is_auto: bool,
    is_excluded: bool,
    excluded_instances: Vec<bool>,
    master: usize,
}

fn member() -> impl Strategy<Value = Member> {
    let excluded_instances = vec(any::<bool>(), 1..4);
    let parts =
        (prop::bool::weighted(0.85), prop::bool::weighted(0.15), excluded_instances, 0..6usize);
    parts.prop_map(|(is_auto, is_excluded, excluded_instances, master)| Member {
        is_auto,
        is_excluded,
        master: master % excluded_instances.len(),
        excluded_instances,
    })
}

/// The config, and the true master of each replicaset.
fn cluster(members: &[Member], chosen: Option<usize>) -> (Config, Masters) {
    let mut masters = Masters::new();
    let sharding = members.iter().enumerate().map(|(r, member)| {
        let name = |i: usize| format!("i{r}-{i}");
        masters.insert(format!("r{r}").as_str().into(), name(member.master).as_str().into());
        let replicas = member.excluded_instances.iter().enumerate().map(|(i, is_excluded)| {
            let master = (!member.is_auto).then_some(i == member.master);
            (name(i), json!({ "master": master, "rebalancer": is_excluded.then_some(false) }))
        });
        let flag = (chosen == Some(r)).then_some(true).or(member.is_excluded.then_some(false));
        let (replicas, master) = (Value::from_iter(replicas), member.is_auto.then_some("auto"));
        (format!("r{r}"), json!({ "replicas": replicas, "master": master, "rebalancer": flag }))
    });
    (config(json!({ "sharding": Value::from_iter(sharding) })), masters)
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn one_eligible_master_is_chosen_if_there_is_any(members in vec(member(), 1..7)) {
        let (config, masters) = cluster(&members, None);
        let eligible = members.iter().zip(masters.values());
        let eligible = eligible.filter(|(m, _)| !m.is_excluded && !m.excluded_instances[m.master]);
        let eligible: Vec<_> = eligible.map(|(_, id)| id).collect();
        match select(&config, &masters).instance {
            Some(chosen) => prop_assert!(eligible.contains(&&chosen)),
            None => prop_assert!(eligible.is_empty()),
        }
    }

    #[test]
    fn a_master_that_knows_only_the_deciding_masters_decides_as_if_it_knew_all(
        members in vec(member(), 1..7),
        chosen in prop::option::weighted(0.2, 0..6usize),
    ) {
        let (config, masters) = cluster(&members, chosen);
        let chosen = select(&config, &masters).instance;
        for (own, master) in &masters {
            let deciding = deciding_replicasets(&config, own);
            let mut known = masters.clone();
            known.retain(|id, _| id == own || deciding.contains(id));
            let takes_job = select(&config, &known).instance.as_ref() == Some(master);
            prop_assert_eq!(takes_job, chosen.as_ref() == Some(master));
            for id in &deciding {
                prop_assert!(id < own && config.sharding[id].master == MasterMode::Auto);
            }
        }
    }
}
