//! Alerts about instances, masters, replication and configs.

use std::collections::BTreeMap;

use super::alert::{Alert, Name, counted, list, some_of};
use super::outline::Outline;
use super::scene::{Member, Scene, Shard};
use crate::config::{FailoverMode, MasterMode};
use crate::routing::view::TroubleKind;

pub fn alerts(scene: &Scene) -> Vec<Alert> {
    let mut alerts = troubles(scene);
    alerts.extend(drift(scene));
    for shard in &scene.shards {
        let found = [mastership(shard), catch_up(shard)].into_iter().flatten();
        let found = found.chain(replication(scene, shard)).chain(super::succession::alerts(shard));
        alerts.extend(found.map(|alert| alert.at(shard.id)));
    }
    alerts.extend(bucket_total(scene));
    alerts
}

pub fn labels<'a>(members: impl IntoIterator<Item = &'a Member<'a>>) -> String {
    list(members.into_iter().map(|member| &member.label))
}

/// One alert for all the instances that have the same trouble.
fn troubles(scene: &Scene) -> Vec<Alert> {
    let mut groups: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
    for member in scene.members() {
        if let Err(trouble) = member.answer {
            groups.entry(&trouble.text).or_insert((trouble.kind, Vec::new())).1.push(member);
        }
    }
    let alerts = groups.into_iter().map(|(text, (kind, members))| {
        let (name, advice) = match kind {
            TroubleKind::Denied => (
                Name::AuthenticationFailed,
                "Put the storage's user and password in the uri, as the storages' config has them.",
            ),
            TroubleKind::Identity => (
                Name::IdentityMismatch,
                "Check that each uri belongs to the instance that it is listed under.",
            ),
            TroubleKind::Protocol => {
                (Name::UnreachableInstance, "Check that the uri is Tarantool's binary port.")
            }
            TroubleKind::Silent => (
                Name::UnreachableInstance,
                "It may be frozen, busy with one long call, or cut off: check the process and \
                 the network. If an instance is gone for good, remove it from the config.",
            ),
            TroubleKind::Unreachable => (
                Name::UnreachableInstance,
                "Check the process and the network. \
                 If an instance is gone for good, remove it from the config.",
            ),
            TroubleKind::Disabled => (
                Name::StorageIsDisabled,
                "Check that vshard.storage.cfg() has finished there and that the user has its \
                 rights; after vshard.storage.disable(), call vshard.storage.enable().",
            ),
        };
        let each = if members.len() > 1 { "each of " } else { "" };
        let message = format!("{each}{} {text}", labels(members.iter().copied()));
        Alert::new(name, message, advice).about(members.iter().map(|member| member.id))
    });
    alerts.collect()
}

pub const APPLY_ONE_CONFIG: &str = "Apply one config everywhere: routers first, then storages.";

/// The instances that hold each config, by its digest.
fn config_holders<'a>(scene: &'a Scene) -> BTreeMap<&'a String, Vec<&'a Member<'a>>> {
    let mut holders: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in scene.members() {
        if let Some(digest) = member.report().and_then(|report| report.config_digest.as_ref()) {
            holders.entry(digest).or_default().push(member);
        }
    }
    holders
}

/// The observer's config, as the storages should have it.
pub fn expected_outline(scene: &Scene) -> Outline {
    let (own, holders) = (Outline::of(scene.config), config_holders(scene));
    let own_digest = own.digest();
    let typical = holders.iter().max_by_key(|(digest, all)| (***digest == own_digest, all.len()));
    match typical.and_then(|(digest, _)| scene.survey.outlines.get(*digest)) {
        Some(typical) => own.for_storages(typical),
        None => own,
    }
}

/// One alert for each config that is not the observer's.
fn drift(scene: &Scene) -> Vec<Alert> {
    let (holders, expected) = (config_holders(scene), expected_outline(scene));
    let alerts = holders.iter().filter_map(|(digest, members)| {
        let differences = scene.survey.outlines.get(*digest)?.differences(&expected);
        let message = format!(
            "the config on {} differs: {}",
            labels(members.iter().copied()),
            some_of(&differences, differences.len(), "; ")
        );
        let alert = Alert::new(Name::ConfigDrift, message, APPLY_ONE_CONFIG);
        (!differences.is_empty()).then(|| alert.about(members.iter().map(|member| member.id)))
    });
    alerts.collect()
}

/// Under a cluster config, the next reload would undo a change made with `box.cfg`.
fn how_to_appoint(mode: FailoverMode) -> &'static str {
    match mode {
        FailoverMode::Off => {
            "Give `database.mode: rw` to its most advanced instance alone, \
             and reload the cluster config on each of them."
        }
        FailoverMode::Manual => {
            "Name its most advanced instance as the replicaset's `leader`, \
             and reload the cluster config on each of them."
        }
        FailoverMode::Election => {
            "Its instances elect the master: see that a quorum of them runs and is connected. \
             box.info.election shows the vote, and box.ctl.promote() starts one."
        }
        FailoverMode::Supervised => {
            "The failover coordinator appoints the master: \
             see that it runs and reaches these instances."
        }
    }
}

fn mastership(shard: &Shard) -> Option<Alert> {
    let claimants: Vec<_> = shard.claimants().collect();
    let id = shard.id;
    if claimants.len() > 1 {
        let names = labels(claimants.iter().copied());
        let message = format!("replicaset {id} has {} masters: {names}", claimants.len());
        let advice = match shard.config.failover_mode {
            Some(mode) => how_to_appoint(mode),
            None => {
                "Leave one: box.cfg{read_only = true} on the others, or, where masters are \
                 fixed, the same master flags in every config."
            }
        };
        let alert = Alert::new(Name::MultipleMasters, message, advice);
        return Some(alert.about(claimants.iter().map(|member| member.id)));
    }
    let is_writable = |member: &Member| member.report().and_then(|r| r.is_read_only) != Some(true);
    if shard.master().is_some_and(is_writable) {
        return None;
    }
    let states = shard.members.iter().map(|member| {
        let state = match member.answer {
            Err(trouble) if trouble.kind == TroubleKind::Denied => "refuses the login",
            _ if member.is_anonymous => "is an anonymous replica",
            Err(_) => "gives no answer",
            Ok(_) if !is_writable(member) => "is read-only",
            Ok(report) if report.is_master => "says that it is master",
            Ok(_) => "is a replica",
        };
        format!("{} {state}", member.label)
    });
    let advice = match (&shard.config.master, shard.config.failover_mode) {
        _ if shard.members.iter().all(|member| member.is_anonymous || member.answer.is_err()) => {
            "Mend what keeps its instances from answering."
        }
        (MasterMode::Auto, Some(mode)) => how_to_appoint(mode),
        (MasterMode::Auto, None) => {
            "Make its most advanced instance writable: box.cfg{read_only = false}, \
             or box.ctl.promote() with elections."
        }
        (MasterMode::Fixed(_), _) => {
            "Give master = true to one running, writable instance, in every config."
        }
    };
    let message = format!("replicaset {id} has no master: {}", list(states));
    Some(Alert::new(Name::MissingMaster, message, advice))
}

/// Whether a running replica has stopped following its master, or is too far behind.
pub fn is_behind(scene: &Scene, shard: &Shard, member: &Member) -> bool {
    let (Some(report), Some(master)) = (member.report(), shard.master_report()) else {
        return false;
    };
    let is_late = report.lag.is_some_and(|lag| lag > scene.config.failover.replica_lag_limit);
    !report.is_master && (is_late || master.stalled_replicas.contains(member.id))
}

fn replication(scene: &Scene, shard: &Shard) -> Vec<Alert> {
    let Some((master, report)) = shard.master().zip(shard.master_report()) else {
        return Vec::new();
    };
    let has_stopped = |member: &&Member| {
        let follows_none = member.report().and_then(|r| r.lag).is_some_and(f64::is_infinite);
        follows_none || report.stalled_replicas.contains(member.id)
    };
    let behind = shard.members.iter().filter(|member| is_behind(scene, shard, member));
    let (stopped, late): (Vec<_>, Vec<_>) = behind.partition(has_stopped);
    let limit = scene.config.failover.replica_lag_limit;
    let cases = [
        (
            stopped,
            "has stopped".to_owned(),
            "Read box.info.replication on the replica; its upstream says why.",
        ),
        (
            late,
            format!("is more than {limit} s behind"),
            "Check the replica's load, disk and clock, and the network. It is still following.",
        ),
    ];
    let alerts =
        cases.into_iter().filter(|case| !case.0.is_empty()).map(|(members, how, advice)| {
            let replicas = labels(members.iter().copied());
            let message = format!("replication from {} to {replicas} {how}", master.label);
            Alert::new(Name::BrokenReplication, message, advice).about(members.iter().map(|m| m.id))
        });
    alerts.collect()
}

fn catch_up(shard: &Shard) -> Option<Alert> {
    let id = shard.master_report()?.waits_for.as_ref()?;
    let (master, awaited) = (&shard.master()?.label, shard.label_of(id));
    let message =
        format!("the new master {master} moves no bucket until it has caught up with {awaited}");
    let advice = match shard.member(id).and_then(Member::report) {
        Some(_) => format!("{awaited} runs: box.info.replication on {master} says what is amiss."),
        None => format!("Start {awaited}. If it is gone for good, remove it from the config."),
    };
    Some(Alert::new(Name::MasterNotSynced, message, advice))
}

fn bucket_total(scene: &Scene) -> Option<Alert> {
    if !scene.is_complete() || scene.is_total_plausible() {
        return None;
    }
    let (total, count) = (scene.total(), scene.config.bucket_count);
    Some(match total {
        0 => Alert::new(
            Name::NotBootstrapped,
            "no replicaset has any bucket",
            "For a new cluster, run `vshard bootstrap`, or call vshard.router.bootstrap() on a router.",
        ),
        _ => Alert::new(
            Name::WrongBucketTotal,
            format!(
                "the replicasets own {}, but bucket_count is {count}",
                counted(total, "bucket")
            ),
            "Check bucket_count, and that the config lists every replicaset that holds buckets. \
             `vshard doctor` names the buckets.",
        ),
    })
}
