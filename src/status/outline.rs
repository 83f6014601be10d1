//! The part of a config on which a whole cluster must agree, and how two of those differ.
//! An outline holds no login and no password, so it may travel and be printed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use crate::config::{BalanceBy, Config, IdentificationMode, MasterMode, RebalancerMode};
use crate::text::excerpt;

/// Options by name, for the root (under `""`), each replicaset and each instance by its path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline(BTreeMap<String, Section>);

type Section = BTreeMap<String, String>;

const AUTO: &str = "'auto'";

fn section<const N: usize>(options: [(&str, String); N]) -> Section {
    options.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn optional(value: Option<impl ToString>) -> String {
    value.map_or("absent".to_owned(), |value| value.to_string())
}

impl Outline {
    /// Whether both have the same replicasets and the same `bucket_count`.
    pub fn has_same_roster(&self, other: &Self) -> bool {
        let roster = |outline: &Self| {
            let paths = outline.0.keys().filter(|path| !path.contains(".replicas."));
            let count = outline.0.get("").and_then(|root| root.get("bucket_count"));
            (Vec::from_iter(paths.cloned()), count.cloned())
        };
        roster(self) == roster(other)
    }

    pub fn of(config: &Config) -> Self {
        let key = |id: &str| match config.identification_mode {
            IdentificationMode::UuidAsKey => id.to_ascii_lowercase(),
            IdentificationMode::NameAsKey => id.to_owned(),
        };
        let mode = match config.rebalancer_mode {
            RebalancerMode::Auto => AUTO,
            RebalancerMode::Manual => "'manual'",
            RebalancerMode::Off => "'off'",
        };
        let balance_by = match config.rebalancer_balance_by {
            BalanceBy::Buckets => "'buckets'",
            BalanceBy::Bytes => "'bytes'",
        };
        let root = section([
            ("rebalancer_balance_by", balance_by.to_owned()),
            ("bucket_count", config.bucket_count.to_string()),
            ("shard_index", config.shard_index.to_string()),
            ("rebalancer_mode", mode.to_owned()),
            ("rebalancer_disbalance_threshold", config.rebalancer_disbalance_threshold.to_string()),
        ]);
        let mut sections = BTreeMap::from([(String::new(), root)]);
        for (id, replicaset) in &config.sharding {
            let path = format!("sharding.{}", key(id.as_str()));
            for (id, instance) in &replicaset.instances {
                let options = section([
                    ("uri", instance.endpoint.uri.address.to_string()),
                    ("rebalancer", optional(instance.rebalancer)),
                ]);
                sections.insert(format!("{path}.replicas.{}", key(id.as_str())), options);
            }
            let master = match &replicaset.master {
                MasterMode::Auto => AUTO.to_owned(),
                MasterMode::Fixed(master) => optional(master.as_ref().map(|id| key(id.as_str()))),
            };
            let options = section([
                ("master", master),
                ("weight", replicaset.weight.to_string()),
                ("lock", replicaset.lock.to_string()),
                ("rebalancer", optional(replicaset.rebalancer)),
            ]);
            sections.insert(path, options);
        }
        Self(sections)
    }

    /// Equal for equal outlines, so that a survey fetches each one once.
    pub fn digest(&self) -> String {
        let encoded = rmp_serde::to_vec(self).expect("strings in maps can be encoded");
        Sha1::digest(encoded).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// What storages are compared with. An observer may reach them at other addresses, and may
    /// search for masters that they have fixed, so there they only have to match `typical`.
    pub fn for_storages(mut self, typical: &Self) -> Self {
        for (path, options) in &mut self.0 {
            for (name, value) in options {
                if (name == "uri" || name == "master" && value == AUTO)
                    && let Some(theirs) = typical.0.get(path).and_then(|options| options.get(name))
                {
                    value.clone_from(theirs);
                }
            }
        }
        self
    }

    /// A router's, to be compared with `expected`. It may differ as an observer's may, and in the
    /// root options that only storages read: a cluster config may give those to storages alone.
    pub fn of_router(mut self, expected: &Self) -> Self {
        if let Some(root) = self.0.get_mut("") {
            root.retain(|name, _| name == "bucket_count");
        }
        self.for_storages(expected)
    }

    /// One phrase for each way in which this is not `expected`.
    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let mut phrases = Vec::new();
        let mut one_sided: Vec<String> = Vec::new();
        for path in self.0.keys().chain(expected.0.keys()).collect::<BTreeSet<_>>() {
            let shown = excerpt(path, 200);
            match (self.0.get(path), expected.0.get(path)) {
                (Some(found), Some(wanted)) => {
                    let dot = if path.is_empty() { "" } else { "." };
                    for (name, wanted) in wanted {
                        if let Some(found) = found.get(name).filter(|found| *found != wanted) {
                            let (found, wanted) = (excerpt(found, 120), excerpt(wanted, 120));
                            phrases.push(format!("{shown}{dot}{name} is {found}, not {wanted}"));
                        }
                    }
                }
                // The instances of a replicaset that one side lacks go without saying.
                _ if one_sided.iter().any(|parent| path.starts_with(parent)) => {}
                (found, _) => {
                    let verdict = if found.is_some() { "extra" } else { "missing" };
                    phrases.push(format!("{shown} is {verdict}"));
                    one_sided.push(format!("{path}.replicas."));
                }
            }
        }
        phrases
    }
}
