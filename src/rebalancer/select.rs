//! Decides where the rebalancer runs. Every storage asks this and takes the job if it is named.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::{Config, InstanceId, MasterMode, RebalancerMode, Replicaset, ReplicasetId};

/// The current masters of auto replicasets, as far as they are known.
pub type Masters = BTreeMap<ReplicasetId, InstanceId>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Placement {
    /// Absent where the rebalancer runs nowhere.
    pub replicaset: Option<ReplicasetId>,
    /// Absent too while that replicaset's master is unknown.
    pub instance: Option<InstanceId>,
    pub reason: String,
}

impl Placement {
    fn nowhere(reason: impl Into<String>) -> Self {
        Self { replicaset: None, instance: None, reason: reason.into() }
    }

    fn on(replicaset: &ReplicasetId, instance: Option<&InstanceId>, reason: &str) -> Self {
        let pending = if instance.is_none() { "; that master is not known yet" } else { "" };
        Self {
            replicaset: Some(replicaset.clone()),
            instance: instance.cloned(),
            reason: format!("{reason}{pending}"),
        }
    }
}

fn may_run(replicaset: &Replicaset, id: &InstanceId) -> bool {
    let flag = replicaset.instances.get(id).map(|instance| instance.rebalancer);
    replicaset.rebalancer != Some(false) && matches!(flag, Some(None | Some(true)))
}

fn has_candidates(replicaset: &Replicaset) -> bool {
    replicaset.instances.keys().any(|id| may_run(replicaset, id))
}

fn master_of<'a>(
    id: &ReplicasetId,
    replicaset: &'a Replicaset,
    masters: &'a Masters,
) -> Option<&'a InstanceId> {
    match &replicaset.master {
        MasterMode::Fixed(master) => master.as_ref(),
        MasterMode::Auto => masters.get(id).filter(|m| replicaset.instances.contains_key(*m)),
    }
}

pub fn select(config: &Config, masters: &Masters) -> Placement {
    if config.rebalancer_mode == RebalancerMode::Off {
        return Placement::nowhere("rebalancer_mode is 'off'");
    }
    flagged(config, masters).unwrap_or_else(|| match config.rebalancer_mode {
        RebalancerMode::Auto => automatic(config, masters),
        _ => Placement::nowhere("rebalancer_mode is 'manual' and nothing has rebalancer = true"),
    })
}

fn flagged(config: &Config, masters: &Masters) -> Option<Placement> {
    config.sharding.iter().find_map(|(id, replicaset)| {
        let mut instances = replicaset.instances.iter();
        if let Some((instance, _)) = instances.find(|(_, i)| i.rebalancer == Some(true)) {
            return Some(Placement::on(id, Some(instance), "the instance has rebalancer = true"));
        }
        if replicaset.rebalancer != Some(true) {
            return None;
        }
        let unfit = |why| Placement::nowhere(format!("{id} has rebalancer = true, but {why}"));
        Some(match master_of(id, replicaset, masters) {
            Some(master) if !may_run(replicaset, master) => {
                unfit("its master has rebalancer = false")
            }
            None if replicaset.master != MasterMode::Auto => unfit("it has no master"),
            None if !has_candidates(replicaset) => unfit("none of its instances may run it"),
            master => Placement::on(id, master, "master of the replicaset with rebalancer = true"),
        })
    })
}

fn autos_in_line(config: &Config) -> impl Iterator<Item = (&ReplicasetId, &Replicaset)> {
    config.sharding.iter().filter(|(_, r)| r.master == MasterMode::Auto && has_candidates(r))
}

fn automatic(config: &Config, masters: &Masters) -> Placement {
    let fixed = config.sharding.iter().filter_map(|(id, replicaset)| match &replicaset.master {
        MasterMode::Fixed(Some(master)) if may_run(replicaset, master) => Some((master, id)),
        _ => None,
    });
    if let Some((master, id)) = fixed.min() {
        return Placement::on(id, Some(master), "the eligible fixed master with the lowest id");
    }
    for (id, replicaset) in autos_in_line(config) {
        let master = master_of(id, replicaset, masters);
        if master.is_none_or(|master| may_run(replicaset, master)) {
            return Placement::on(
                id,
                master,
                "master of the eligible replicaset with the lowest id",
            );
        }
    }
    Placement::nowhere("no master is eligible: each is missing or has rebalancer = false")
}

/// The other replicasets whose masters decide whether the job falls to `own`.
/// Storages watch these, and no others, to place the rebalancer.
pub fn deciding_replicasets(config: &Config, own: &ReplicasetId) -> Vec<ReplicasetId> {
    let unknown = Masters::new();
    let is_open =
        matches!(select(config, &unknown), Placement { replicaset: Some(_), instance: None, .. });
    if !is_open || flagged(config, &unknown).is_some() {
        return Vec::new();
    }
    let mut ahead = Vec::new();
    for (id, replicaset) in autos_in_line(config) {
        if id == own {
            return ahead;
        }
        // The job passes a replicaset only when that has a master that is excluded.
        if replicaset.instances.keys().all(|instance| may_run(replicaset, instance)) {
            break;
        }
        ahead.push(id.clone());
    }
    Vec::new()
}
