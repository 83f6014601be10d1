//! Alerts about who owns the buckets: instances that have yet to compare theirs, stale copies, and
//! doubled and lost buckets whose counts cancel.

use super::alert::{Alert, Name, counted, list, some_of};
use super::health::labels;
use super::scene::{Member, Scene, Shard};
use crate::bucket::may_be_all;

/// Whether the buckets are as many as they should be, and yet not the right ones. While the
/// rebalancer moves buckets that means nothing, and it moves none in such a cluster.
pub fn needs_audit(scene: &Scene) -> bool {
    let digest = |shard: &Shard| shard.master_report()?.buckets.as_ref()?.digest;
    scene.total() > 0
        && scene.shards.iter().all(|shard| shard.master().is_some())
        && scene.routed() == 0
        && scene.is_total_plausible()
        && !may_be_all(scene.shards.iter().map(digest), scene.config.bucket_count)
}

pub fn alerts(scene: &Scene) -> Vec<Alert> {
    let unlisted = scene.survey.has_unlisted_faults.then(|| {
        let message = "the buckets add up to bucket_count, but some are doubled and others lost";
        Alert::new(Name::WrongBucketTotal, message, "`vshard doctor` names the buckets.")
    });
    let of_shard = |shard: &Shard| {
        let found = [unheard(shard, true), unheard(shard, false), stale(shard)];
        found.map(|alert| Some(alert?.at(shard.id)))
    };
    scene
        .shards
        .iter()
        .flat_map(of_shard)
        .flatten()
        .chain(scene.survey.misplaced.alerts())
        .chain(unlisted)
        .collect()
}

fn unheard(shard: &Shard, is_marked: bool) -> Option<Alert> {
    let awaited = |member: &Member| {
        let findings = &member.report()?.ownership;
        (findings.is_marked == is_marked && !findings.unheard.is_empty())
            .then(|| list(&findings.unheard))
    };
    let others = shard.members.iter().find_map(awaited)?;
    let members: Vec<_> = shard.members.iter().filter(|member| awaited(member).is_some()).collect();
    let each = if members.len() > 1 { "each of " } else { "" };
    let who = format!("{each}{}", labels(members.iter().copied()));
    let (name, message) = match is_marked {
        true => (
            Name::RestorePending,
            format!(
                "{who} was restored, and serves nothing until it has compared its buckets with those of {others}"
            ),
        ),
        false => (
            Name::BucketsUnverified,
            format!(
                "{who} has started and serves, but has not compared its buckets with those of {others}"
            ),
        ),
    };
    let advice = "Give each of those replicasets a master that can be reached from there. \
                  If one is gone for good, remove it from the config.";
    Some(Alert::new(name, message, advice).about(members.iter().map(|member| member.id)))
}

fn stale(shard: &Shard) -> Option<Alert> {
    let (master, findings) = (shard.master()?, &shard.master_report()?.ownership);
    let each = findings.stale.iter().map(|(id, rival)| format!("{id} ({rival})"));
    let message = format!(
        "{} withholds its old copies of {} that other replicasets have: {}",
        master.label,
        counted(findings.stale_count as u64, "bucket"),
        some_of(each, findings.stale_count, ", ")
    );
    let advice = "Its data is older than the cluster's. Map-reduce calls fail and no bucket moves, \
                  until `vshard doctor --repair` has saved and deleted those copies.";
    (findings.stale_count > 0)
        .then(|| Alert::new(Name::StaleBuckets, message, advice).about([master.id]))
}
