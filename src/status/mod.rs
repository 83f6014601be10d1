//! Turns a survey of the cluster into what an operator needs to know.
//! `vshard.router.cluster_status()` and the `vshard` command both show this value.

pub mod alert;
pub mod audit;
pub mod forecast;
mod health;
pub mod outline;
pub mod ownership;
pub mod rebalancing;
pub mod repair;
pub mod report;
pub mod routers;
pub mod scene;
pub mod schemas;
pub mod sizes;
mod succession;
pub mod top;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::bucket::state::Status;
use crate::config::{Config, InstanceId, ReplicasetId};
use crate::rebalancer::size::Memory;
use crate::routing::view::Trouble;
use alert::Alert;
use rebalancing::{Rebalancing, Removal};
use report::Survey;
use routers::RouterStatus;
use scene::{Member, Scene, Shard};

#[derive(Clone, Debug, Serialize)]
pub struct ClusterStatus {
    pub bucket_count: u32,
    pub replicasets: BTreeMap<ReplicasetId, ReplicasetStatus>,
    pub routers: Vec<RouterStatus>,
    pub rebalancer: Rebalancing,
    pub alerts: Vec<Alert>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ReplicasetStatus {
    pub master: Option<InstanceId>,
    pub weight: f64,
    pub lock: bool,
    /// The buckets that it owns; absent if no instance told.
    pub buckets: Option<u32>,
    /// Absent unless every bucket is accounted for.
    pub ideal: Option<u32>,
    pub bucket_states: Option<BTreeMap<Status, u32>>,
    /// Of its rows; absent if no instance told.
    pub bytes: Option<u64>,
    /// Present where the balance is by bytes, and they are all known.
    pub ideal_bytes: Option<u64>,
    /// That of its instance with the least room.
    pub memory: Option<Memory>,
    /// Present where the weight is 0.
    pub removal: Option<Removal>,
    pub instances: BTreeMap<InstanceId, InstanceStatus>,
}

#[derive(Clone, Debug, Serialize)]
pub struct InstanceStatus {
    /// Its name, or else its id.
    pub name: String,
    /// Without the password.
    pub uri: String,
    pub role: Role,
    /// It cannot become master, so no transfer waits for it.
    pub is_anonymous: bool,
    pub health: Health,
    /// Why it is down.
    pub cause: Option<Trouble>,
    /// Seconds behind its master, while it follows one.
    pub lag: Option<f64>,
    pub memory: Option<Memory>,
    /// Of this implementation; absent for upstream's storages.
    pub version: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Master,
    Replica,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    Behind,
    Down,
}

fn instance_status(scene: &Scene, shard: &Shard, member: &Member) -> InstanceStatus {
    let (role, health) = match member.answer {
        Err(_) => (Role::Unknown, Health::Down),
        Ok(report) if report.is_master => (Role::Master, Health::Ok),
        Ok(_) if health::is_behind(scene, shard, member) => (Role::Replica, Health::Behind),
        Ok(_) => (Role::Replica, Health::Ok),
    };
    let lag = member.report().and_then(|report| report.lag);
    InstanceStatus {
        name: member.label.clone(),
        uri: shard.config.instances[member.id].endpoint.uri.to_string(),
        role,
        is_anonymous: member.is_anonymous,
        health,
        cause: member.answer.err().map(|it| Trouble { is_refused: false, ..it.clone() }),
        lag: lag.filter(|lag| role == Role::Replica && lag.is_finite()),
        memory: member.report().and_then(|report| report.memory),
        version: member.report().and_then(|report| report.version.clone()),
    }
}

/// `survey` must be of `config`.
pub fn assess(config: &Config, survey: &Survey) -> ClusterStatus {
    let scene = Scene::new(config, survey);
    let intent = scene.loads().map(|loads| sizes::intent(&scene, &loads));
    let mut alerts = health::alerts(&scene);
    alerts.extend(ownership::alerts(&scene));
    alerts.extend(schemas::alerts(&scene));
    let routers = routers::assess(&scene, &mut alerts);
    alerts.extend(scene.shards.iter().filter_map(|shard| sizes::low_memory(&scene, shard)));
    let rebalancer = rebalancing::assess(&scene, intent.as_ref(), &mut alerts);
    alerts.sort_by_key(|alert| alert.name);
    let replicasets = scene.shards.iter().map(|shard| {
        let members = shard.members.iter();
        let status = ReplicasetStatus {
            master: shard.master().map(|master| master.id.clone()),
            weight: shard.config.weight,
            lock: shard.config.lock,
            buckets: shard.buckets().map(|buckets| buckets.load().buckets),
            ideal: intent.as_ref().map(|intent| intent.plan.ideal[shard.id]),
            bytes: shard.bytes(),
            ideal_bytes: intent.as_ref().and_then(|i| Some(i.by_bytes.as_ref()?.ideal[shard.id])),
            memory: shard.memory(),
            bucket_states: shard.buckets().map(|buckets| {
                Status::ALL.map(|status| (status, buckets.count(|s| s == status))).into()
            }),
            removal: rebalancing::removal(&scene, shard, &alerts),
            instances: members.map(|m| (m.id.clone(), instance_status(&scene, shard, m))).collect(),
        };
        (shard.id.clone(), status)
    });
    ClusterStatus {
        bucket_count: config.bucket_count,
        replicasets: replicasets.collect(),
        routers,
        rebalancer,
        alerts,
    }
}

#[cfg(test)]
mod tests {
    use super::alert::Name;
    use super::report::{Buckets, Report, Sender, Volume};
    use super::*;

    /// The alerts when `b` answers just before, and `a` just after, 5 buckets go from `a` to `b`.
    fn alerts_after_a_move(seconds_ago: f64) -> Vec<Name> {
        let tree = serde_json::from_str(
            r#"{"identification_mode": "name_as_key", "bucket_count": 20, "sharding": {
                "a": {"master": "auto", "replicas": {"a1": {"uri": "u:p@a:1"}}},
                "b": {"master": "auto", "replicas": {"b1": {"uri": "u:p@b:1"}}}}}"#,
        );
        let config = crate::config::parse(&tree.unwrap()).unwrap().config;
        let master = |active, sender| {
            let counts = [(Status::Active, active)].into();
            let buckets = Some(Buckets { counts, ..Buckets::default() });
            Ok(Report { is_master: true, buckets, sender, ..Report::default() })
        };
        let moved = Volume { buckets: 5, ..Volume::default() };
        let sender = Sender { moved, idle: seconds_ago, ..Sender::default() };
        let answers = [("a1".into(), master(10, Some(sender))), ("b1".into(), master(5, None))];
        let survey = Survey { answers: answers.into(), seconds: 1.0, ..Survey::default() };
        assess(&config, &survey).alerts.iter().map(|alert| alert.name).collect()
    }

    #[test]
    fn buckets_that_moved_between_two_answers_are_not_missed() {
        assert_eq!(alerts_after_a_move(0.5), []);
        assert_eq!(alerts_after_a_move(2.0), [Name::WrongBucketTotal]);
    }
}
