//! Where the rebalancer runs, how far it has got, and what holds it up.

use std::collections::BTreeSet;

use serde::Serialize;

use super::alert::{Alert, Name, counted, some_of};
use super::health::{is_behind, labels};
use super::report::{Sender, Volume};
use super::scene::{Member, Scene, Shard};
use super::sizes::{self, Intent, MORE_MEMORY};
use crate::config::{InstanceId, ReplicasetId};
use crate::rebalancer::plan::{DRAINS_ONLY, Move};
use crate::rebalancer::select::{Placement, select};
use crate::storage::transfer::outgoing::LargeTransfer;
use crate::text::excerpt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Nothing is to move, and nothing that moved is left to clean up.
    Balanced,
    Moving,
    Blocked,
    /// Not every bucket is accounted for, or has been measured.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rebalancing {
    /// Where the config puts the rebalancer.
    #[serde(flatten)]
    pub placement: Placement,
    /// Our storages that say that they run it. Upstream's do not tell.
    pub running_on: Vec<InstanceId>,
    pub state: State,
    pub moves: Vec<Move>,
    pub progress: Option<Progress>,
    pub large_transfers: Vec<LargeTransfer>,
    pub blockers: Vec<String>,
    /// The balance is by bytes, and these have not told all of theirs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub awaits_sizes_of: Vec<ReplicasetId>,
    /// It is balanced but for what `bucket_send` has moved.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keeps_manual_moves: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Progress {
    pub buckets_left: u64,
    /// This and what follows are known only of our storages.
    pub moved: Option<Volume>,
    pub per_second: Option<Volume<f64>>,
    pub seconds_left: Option<f64>,
}

/// Whether a replicaset of weight 0 can be taken out of the config and switched off.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Removal {
    pub is_safe: bool,
    pub reason: String,
}

/// Adds its own alerts to `alerts`.
pub fn assess(scene: &Scene, intent: Option<&Intent>, alerts: &mut Vec<Alert>) -> Rebalancing {
    let placement = select(scene.config, &scene.masters());
    let runs_it = |member: &&Member| member.report().is_some_and(|r| r.rebalancer.is_some());
    let runners: Vec<_> = scene.members().filter(runs_it).collect();
    if runners.len() > 1 {
        let message = format!("the rebalancer runs on each of {}", labels(runners.iter().copied()));
        let advice = "Apply one config everywhere, and leave each replicaset one master. \
                      Until then buckets may move to and fro; no row is at risk.";
        let alert = Alert::new(Name::MultipleRebalancers, message, advice);
        alerts.push(alert.about(runners.iter().map(|member| member.id)));
    }

    let moves = intent.map(|intent| intent.plan.moves.clone()).unwrap_or_default();
    // Routes are carried out to their end, even once the disbalance is within the threshold.
    let left = moves.iter().map(|step| u64::from(step.count)).sum::<u64>().max(scene.routed());
    // A schema is worth an alert before it is in the way of any move.
    let is_involved = |id: &ReplicasetId| moves.iter().any(|m| m.from == *id || m.to == *id);
    let (mut obstacles, ahead): (Vec<_>, Vec<_>) = (scene.shards.iter())
        .filter_map(schema_obstacle)
        .partition(|alert| alert.replicaset.as_ref().is_some_and(is_involved));
    alerts.extend(ahead);
    alerts.extend(scene.shards.iter().filter_map(collector_problem));
    alerts.extend(scene.members().filter_map(idle_reference));
    alerts.extend(scene.shards.iter().flat_map(late_writes));
    if left > 0 {
        obstacles.extend(absent_rebalancer(scene, &placement, &runners, left));
        obstacles.extend(waits(scene, &moves));
        // What storages report is mostly the effect of the above, in other words.
        if obstacles.is_empty() {
            obstacles.extend(scene.members().flat_map(|member| complaints(scene, member)));
        }
    }
    let reports = || scene.members().filter_map(Member::report);
    let locked: Vec<_> = scene.members().filter_map(|m| locked_bucket(m, &obstacles)).collect();
    obstacles.extend(locked);
    let is_halted = !obstacles.is_empty();
    obstacles.extend(scene.shards.iter().filter_map(drain_obstacle));
    obstacles.extend(scene.shards.iter().filter_map(|shard| sizes::refusal(scene, shard)));
    let awaits_sizes_of = intent.map(|i| i.unsized_replicasets.clone()).unwrap_or_default();

    let state = match intent {
        None => State::Unknown,
        _ if is_halted => State::Blocked,
        _ if left > 0 || scene.unsettled() > 0 => State::Moving,
        _ if !obstacles.is_empty() => State::Blocked,
        _ if scene.is_complete() && awaits_sizes_of.is_empty() => State::Balanced,
        _ => State::Unknown,
    };
    let blockers = obstacles.iter().map(|alert| alert.message.clone()).collect();
    alerts.append(&mut obstacles);
    Rebalancing {
        placement,
        running_on: runners.iter().map(|member| member.id.clone()).collect(),
        progress: (left > 0).then(|| progress(scene, left, is_halted)),
        large_transfers: reports().flat_map(|r| r.large_transfers.iter().cloned()).collect(),
        state,
        moves,
        blockers,
        awaits_sizes_of,
        keeps_manual_moves: intent.is_some_and(|intent| intent.keeps_manual_moves),
    }
}

fn progress(scene: &Scene, buckets_left: u64, is_halted: bool) -> Progress {
    let busy = scene.senders().filter(|sender| sender.left > 0);
    let Some(age) = busy.map(|sender| sender.age).max_by(f64::total_cmp) else {
        return Progress { buckets_left, moved: None, per_second: None, seconds_left: None };
    };
    // A source that has finished counts if it did so since the busy ones began.
    let mut moved = Volume::<u64>::default();
    for sender in scene.senders().filter(|sender| sender.left > 0 || sender.idle <= age) {
        moved.buckets = moved.buckets.saturating_add(sender.moved.buckets);
        moved.rows = moved.rows.saturating_add(sender.moved.rows);
        moved.bytes = moved.bytes.saturating_add(sender.moved.bytes);
    }
    let per_second = (moved.buckets > 0 && age > 0.0 && !is_halted).then(|| Volume {
        buckets: moved.buckets as f64 / age,
        rows: moved.rows as f64 / age,
        bytes: moved.bytes as f64 / age,
    });
    let seconds_left = per_second.map(|rate| buckets_left as f64 / rate.buckets);
    Progress { buckets_left, moved: Some(moved), per_second, seconds_left }
}

fn absent_rebalancer(
    scene: &Scene,
    placement: &Placement,
    runners: &[&Member],
    left: u64,
) -> Option<Alert> {
    if !runners.is_empty() {
        return None;
    }
    let (why, advice) = match &placement.instance {
        None if placement.replicaset.is_none() => (
            placement.reason.clone(),
            "Set rebalancer_mode = 'auto' and leave a master eligible, or 'manual' with one \
             rebalancer = true. `vshard check` shows who would run it.",
        ),
        // It is a missing master's job, and that has an alert of its own.
        None => return None,
        Some(id) => {
            let chosen = scene.members().find(|member| member.id == id)?;
            match chosen.report() {
                Some(report) if !report.is_ours() => return None,
                Some(_) => (
                    format!("this config puts it on {}, which does not run it", chosen.label),
                    "Apply this config on that instance.",
                ),
                None => (
                    format!("it belongs on {}, which gives no answer", chosen.label),
                    "Start that instance, or move the rebalancer with rebalancer = true.",
                ),
            }
        }
    };
    let message = format!("{} should move, but no rebalancer runs: {why}", counted(left, "bucket"));
    Some(Alert::new(Name::NoRebalancer, message, advice))
}

fn blocked(shard: &Shard, what: String, advice: impl Into<String>) -> Alert {
    let message = format!("rebalancing waits for {what}");
    Alert::new(Name::RebalancingBlocked, message, advice).at(shard.id)
}

/// The rebalancer needs every master, and a transfer every replica on both of its sides.
fn waits(scene: &Scene, moves: &[Move]) -> Vec<Alert> {
    let involved: BTreeSet<_> = moves.iter().flat_map(|step| [&step.from, &step.to]).collect();
    let mut alerts = Vec::new();
    for shard in &scene.shards {
        let id = shard.id;
        let Some(master) = shard.master_report() else {
            let what = format!("replicaset {id} to have a master");
            alerts.push(blocked(shard, what, "Give it one: see its MISSING_MASTER alert."));
            continue;
        };
        let is_awaited = |member: &&Member| {
            if member.is_anonymous && master.is_ours() {
                return false;
            }
            // Our master knows better than an observer, who may just be unable to connect.
            let is_absent = match master.is_ours() {
                true => master.stalled_replicas.contains(member.id),
                false => member.answer.is_err(),
            };
            master.waits_for.as_ref() == Some(member.id)
                || involved.contains(id) && (is_absent || is_behind(scene, shard, member))
        };
        for member in shard.members.iter().filter(is_awaited) {
            let label = &member.label;
            let (state, advice) = match member.answer {
                Err(trouble) => (
                    trouble.text.as_str(),
                    format!(
                        "Bring {label} back. If it is gone for good, remove it from the config."
                    ),
                ),
                Ok(_) => (
                    "runs, but is not keeping up with its replicaset",
                    format!("Read box.info.replication on {label} and on its master."),
                ),
            };
            let what = format!("{label} of replicaset {id}, which {state}");
            alerts.push(blocked(shard, what, advice).about([member.id]));
        }
    }
    alerts
}

fn complaints(scene: &Scene, member: &Member) -> Vec<Alert> {
    let Some(report) = member.report() else { return Vec::new() };
    let label = &member.label;
    let blocked = |message, advice| Alert::new(Name::RebalancingBlocked, message, advice);
    let mut found = Vec::new();
    if let Some(rebalancer) = &report.rebalancer {
        let is_news = |text: &&String| {
            scene.senders().all(|sender| sender.blocker.as_ref() != Some(text))
                && !text.starts_with(DRAINS_ONLY)
        };
        if rebalancer.is_paused {
            let advice = "Call vshard.storage.rebalancer_enable() there.";
            found.push(blocked(format!("the rebalancer on {label} is disabled"), advice));
        } else if let Some(blocker) = rebalancer.blocker.as_ref().filter(is_news) {
            let message = format!("the rebalancer on {label} waits: {}", excerpt(blocker, 400));
            let advice = "vshard.storage.info() on the master that this names says more. \
                          The rebalancer goes on by itself once the cause has gone.";
            found.push(blocked(message, advice));
        }
    }
    if let Some(Sender { blocker: Some(blocker), full, .. }) = &report.sender {
        let message = format!("{label} cannot send buckets: {}", excerpt(blocker, 400));
        found.push(match full {
            Some(destination) => Alert::new(Name::NoRoom, message, MORE_MEMORY).at(destination),
            None => blocked(
                message,
                "End the call, or mend the instance or the space, that this names. \
                 The source keeps serving, and tries again by itself.",
            ),
        });
    }
    found.into_iter().map(|alert| alert.about([member.id])).collect()
}

fn schema_obstacle(shard: &Shard) -> Option<Alert> {
    let (master, reason) = (shard.master()?, shard.master_report()?.schema_obstacle.as_ref()?);
    let message =
        format!("no bucket can reach or leave {}: {}", master.label, excerpt(reason, 400));
    let advice = "Change that space. Moves then go on by themselves.";
    Some(Alert::new(Name::RebalancingBlocked, message, advice).at(shard.id).about([master.id]))
}

/// It is an outage for that bucket, whether or not any move is planned.
fn locked_bucket(member: &Member, known: &[Alert]) -> Option<Alert> {
    let reason = excerpt(member.report()?.locked_bucket.as_ref()?, 400);
    let advice = "End the call, or bring back the instance, that this names. \
                  Until then that bucket takes no writes.";
    let message = format!("a bucket is locked on {}: {reason}", member.label);
    let is_news = known.iter().all(|alert| !alert.message.contains(&*reason));
    is_news.then(|| Alert::new(Name::RebalancingBlocked, message, advice).about([member.id]))
}

fn idle_reference(member: &Member) -> Option<Alert> {
    let reason = excerpt(member.report()?.idle_reference.as_ref()?, 400);
    let message = format!(
        "an unused map-reduce reference holds up transfers and switchovers on {}: {reason}",
        member.label
    );
    let advice = "Have that client drop it or disconnect, or wait for its end. \
                  box.session.peer(session) on that instance gives the client's address.";
    Some(Alert::new(Name::IdleReference, message, advice).about([member.id]))
}

fn collector_problem(shard: &Shard) -> Option<Alert> {
    let (master, reason) = (shard.master()?, shard.master_report()?.collector_problem.as_ref()?);
    let message =
        format!("{} cannot delete buckets that have left: {}", master.label, excerpt(reason, 400));
    let advice = "Mend the cause; the collector tries again by itself. \
                  Until then those buckets cannot come back to this replicaset.";
    Some(Alert::new(Name::BucketGcError, message, advice).at(shard.id).about([master.id]))
}

fn late_writes<'a>(shard: &'a Shard) -> impl Iterator<Item = Alert> + 'a {
    shard.members.iter().filter_map(|member| {
        let late = member.report()?.late_writes.as_ref()?;
        let (saved, path) = (counted(late.saved, "row"), excerpt(&late.path, 400));
        let mut message = format!(
            "code that takes no bucket reference wrote to buckets that had left {}: {saved} saved in {path}",
            member.label
        );
        if late.unsaved > 0 {
            message += &format!(", and {} more did not fit", late.unsaved);
        }
        let advice = "Read vshard.storage.late_writes() there, apply what matters through a router, \
                      and remove the file.";
        Some(Alert::new(Name::LateWrites, message, advice).at(shard.id).about([member.id]))
    })
}

/// What no amount of rebalancing takes off a replicaset of weight 0.
fn drain_obstacle(shard: &Shard) -> Option<Alert> {
    let buckets = shard.buckets().filter(|_| shard.config.weight == 0.0)?;
    let load = buckets.load();
    let (why, advice) = if shard.config.lock && load.buckets > 0 {
        ("it has lock = true".to_owned(), "Remove the lock from the config.")
    } else if load.pinned > 0 {
        let mut why = format!("it has {}", counted(load.pinned, "pinned bucket"));
        if !buckets.pinned.is_empty() {
            why += &format!(": {}", some_of(&buckets.pinned, load.pinned as usize, ", "));
        }
        (why, "Call vshard.storage.bucket_unpin(id) on its master for each.")
    } else {
        return None;
    };
    let message = format!("replicaset {} has weight 0 but cannot be emptied: {why}", shard.id);
    Some(Alert::new(Name::DrainBlocked, message, advice).at(shard.id))
}

/// `alerts` are the cluster's.
pub fn removal(scene: &Scene, shard: &Shard, alerts: &[Alert]) -> Option<Removal> {
    if shard.config.weight != 0.0 {
        return None;
    }
    let records = |shard: &Shard<'_>| shard.master_report()?.buckets.clone();
    let refers = |id: &ReplicasetId| id.as_str().eq_ignore_ascii_case(shard.id.as_str());
    let has_alert = |name| alerts.iter().any(|alert| alert.name == name);
    let is_storages_drift = |it: &Alert| it.name == Name::ConfigDrift && !it.instances.is_empty();
    let obstacle = match records(shard) {
        None => Some("its master gives no answer".to_owned()),
        Some(own) if own.load().buckets > 0 => {
            Some(format!("it still owns {}", counted(own.load().buckets, "bucket")))
        }
        Some(own) if own.unsettled() > 0 => {
            Some(format!("it is still clearing {}", counted(own.unsettled(), "bucket")))
        }
        // An instance that still gives it a weight could send buckets back.
        _ if alerts.iter().any(is_storages_drift) => Some("configs differ".to_owned()),
        _ if has_alert(Name::MultipleMasters) => Some("a replicaset has two masters".to_owned()),
        _ if has_alert(Name::WrongBucketTotal) => Some("buckets are unaccounted for".to_owned()),
        // Recovery elsewhere may need to ask it how a transfer ended.
        _ => scene.shards.iter().find_map(|other| match records(other) {
            None => Some(format!("the master of {} gives no answer", other.id)),
            Some(theirs) => (theirs.peers.iter().any(refers))
                .then(|| format!("{} has an unfinished transfer with it", other.id)),
        }),
    };
    Some(Removal {
        is_safe: obstacle.is_none(),
        reason: obstacle.unwrap_or("it has no buckets, and no transfer involves it".to_owned()),
    })
}
