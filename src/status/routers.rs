//! The routers that the masters see, and those among them whose config is not the cluster's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alert::{Alert, Name, list, some_of};
use super::health::{APPLY_ONE_CONFIG, expected_outline};
use super::scene::Scene;
use crate::text::excerpt;

/// What a router says of itself in each of its checks of a storage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Random, and the same for every storage.
    pub id: String,
    /// Empty for the static router of a process that has no instance name.
    pub name: String,
    pub pid: u32,
    pub version: String,
    /// Of its config's outline.
    pub digest: String,
    /// Seconds between two checks.
    pub interval: f64,
}

/// One router in a master's report.
#[derive(Clone, Debug, Deserialize)]
pub struct SeenRouter {
    pub host: String,
    /// Seconds since the master last heard from it.
    pub age: f64,
    /// Upstream's routers have none, nor do those of release 0.2.
    pub card: Option<Card>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RouterStatus {
    /// As the storages see it.
    pub host: String,
    /// This and what follows are absent for a router that does not introduce itself.
    pub name: Option<String>,
    pub pid: Option<u32>,
    pub version: Option<String>,
    pub config_differs: Option<bool>,
}

impl RouterStatus {
    pub fn label(&self) -> String {
        let place = match self.pid {
            Some(pid) => format!("pid {pid} at {}", self.host),
            None => self.host.clone(),
        };
        match &self.name {
            Some(name) => format!("{name} ({place})"),
            None => place,
        }
    }
}

/// Such a router cannot be told from another on its host, so the master that sees most is believed.
fn unnamed(scene: &Scene) -> Vec<RouterStatus> {
    let mut most: BTreeMap<&str, usize> = BTreeMap::new();
    for report in scene.shards.iter().filter_map(|shard| shard.master_report()) {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        for router in report.routers.iter().filter(|router| router.card.is_none()) {
            let count = counts.entry(&router.host).or_default();
            *count += 1;
            most.entry(&router.host).and_modify(|most| *most = (*count).max(*most)).or_insert(1);
        }
    }
    let status = |host| RouterStatus {
        host: excerpt(host, 80),
        name: None,
        pid: None,
        version: None,
        config_differs: None,
    };
    most.into_iter().flat_map(|(host, count)| vec![status(host); count]).collect()
}

/// Adds one alert to `alerts` for each way in which routers' configs differ.
pub fn assess(scene: &Scene, alerts: &mut Vec<Alert>) -> Vec<RouterStatus> {
    let reports = scene.shards.iter().filter_map(|shard| shard.master_report());
    let mut latest: BTreeMap<&str, (&SeenRouter, &Card)> = BTreeMap::new();
    for seen in reports.flat_map(|report| &report.routers) {
        if let Some(card) = &seen.card
            && latest.get(card.id.as_str()).is_none_or(|(known, _)| seen.age < known.age)
        {
            latest.insert(&card.id, (seen, card));
        }
    }
    let expected = expected_outline(scene);
    let judge = |digest: &str| match scene.survey.outlines.get(digest) {
        Some(outline) => outline.clone().of_router(&expected).differences(&expected),
        None => vec!["it is not the storages' config".to_owned()],
    };
    let (mut verdicts, mut routers) = (BTreeMap::new(), Vec::new());
    for (seen, card) in latest.into_values() {
        let differences = verdicts.entry(&card.digest).or_insert_with(|| judge(&card.digest));
        let status = RouterStatus {
            host: excerpt(&seen.host, 80),
            name: (!card.name.is_empty()).then(|| excerpt(&card.name, 80)),
            pid: Some(card.pid),
            version: Some(excerpt(&card.version, 40)),
            config_differs: Some(!differences.is_empty()),
        };
        routers.push((status, &card.digest));
    }
    routers.sort_by_cached_key(|(status, _)| status.label());
    for (digest, differences) in verdicts.into_iter().filter(|(_, all)| !all.is_empty()) {
        let holders = routers.iter().filter(|(_, held)| *held == digest);
        let labels: Vec<_> = holders.map(|(status, _)| status.label()).collect();
        let message = format!(
            "the config on the router{} {} differs: {}",
            if labels.len() > 1 { "s" } else { "" },
            list(&labels),
            some_of(&differences, differences.len(), "; ")
        );
        alerts.push(Alert::new(Name::ConfigDrift, message, APPLY_ONE_CONFIG));
    }
    routers.into_iter().map(|(status, _)| status).chain(unnamed(scene)).collect()
}
