//! Judges the masters' bucket records: doubled and lost buckets, stuck transfers, stray rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alert::{Alert, Name, counted, list};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::{Config, ReplicasetId};
use crate::routing::ownership::{Census, Finding, Sighting, confirm};
use crate::text::excerpt;

/// A master's record of one bucket.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Entry {
    pub status: Status,
    pub destination: Option<ReplicasetId>,
    #[serde(default)]
    pub generation: u64,
    /// See `Record`.
    #[serde(default)]
    pub is_partial: bool,
    /// A transfer is at work on it. Only our storages tell.
    #[serde(default)]
    pub is_busy: bool,
}

impl Entry {
    pub fn of(record: Record, is_busy: bool) -> Self {
        let Record { status, destination, generation, is_partial } = record;
        Self { status, destination, generation, is_partial, is_busy }
    }

    pub fn record(&self) -> Record {
        let Self { status, destination, generation, is_partial, .. } = self.clone();
        Record { status, destination, generation, is_partial }
    }
}

pub type Ledger = BTreeMap<BucketId, Entry>;

/// One listing of the masters that answered.
pub type Sweep = BTreeMap<ReplicasetId, Ledger>;

/// Rows of a bucket of which their replicaset has no record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StrayRows {
    pub space: String,
    /// As text: a row may hold anything there.
    pub bucket: String,
    pub rows: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Stuck {
    pub bucket: BucketId,
    pub status: Status,
    pub peer: Option<ReplicasetId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Audit {
    /// Each bucket with its owners.
    pub doubled: BTreeMap<BucketId, Vec<ReplicasetId>>,
    pub lost: Vec<BucketId>,
    pub stuck: BTreeMap<ReplicasetId, Vec<Stuck>>,
    /// Records of buckets beyond `bucket_count`.
    pub stray_buckets: BTreeMap<ReplicasetId, Vec<BucketId>>,
    pub stray_rows: BTreeMap<ReplicasetId, Vec<StrayRows>>,
}

/// Buckets that have no writable record or several.
fn suspects(config: &Config, sweep: &Sweep) -> Vec<BucketId> {
    let mut census = Census::new(config.bucket_count);
    let entries = sweep.values().flatten();
    entries.filter(|(_, entry)| entry.status.is_writable()).for_each(|(id, _)| census.add(*id));
    let suspects = census.suspects(usize::MAX);
    [suspects.doubled, suspects.missing].concat()
}

/// A sweep in which nothing is amiss or under way needs no second one.
pub fn is_conclusive(config: &Config, sweep: &Sweep) -> bool {
    let is_settled = sweep.values().flatten().all(|(_, entry)| entry.status.is_writable());
    is_settled && suspects(config, sweep).is_empty()
}

/// Only what two sweeps agree on is a finding; the rest was seen on its way.
pub fn audit(config: &Config, first: &Sweep, second: &Sweep) -> Audit {
    let mut audit = Audit::default();
    let index = |sweep: &Sweep| {
        let mut sightings: BTreeMap<_, Vec<_>> =
            suspects(config, first).into_iter().map(|id| (id, Vec::new())).collect();
        for (replicaset, ledger) in sweep {
            for (id, &Entry { status, generation, is_partial, .. }) in ledger {
                // A partial copy never becomes an owner.
                if let Some(seen) = sightings.get_mut(id).filter(|_| !is_partial) {
                    seen.push(Sighting { replicaset: replicaset.clone(), status, generation });
                }
            }
        }
        sightings
    };
    // A bucket that nobody lists may be on a master that did not answer.
    let is_whole = [first, second].iter().all(|sweep| sweep.len() == config.sharding.len());
    for ((id, before), after) in index(first).into_iter().zip(index(second).values()) {
        match confirm(&before, after) {
            Finding::Doubled(owners) => _ = audit.doubled.insert(id, owners),
            Finding::Lost if is_whole => audit.lost.push(id),
            _ => {}
        }
    }
    for (replicaset, ledger) in second {
        for (&id, entry) in ledger {
            let is_unchanged = first.get(replicaset).and_then(|l| l.get(&id)) == Some(entry);
            if !(1..=config.bucket_count).contains(&id) {
                audit.stray_buckets.entry(replicaset.clone()).or_default().push(id);
            } else if is_unchanged && !entry.status.is_writable() && !entry.is_busy {
                let peer = entry.destination.clone();
                let stuck = Stuck { bucket: id, status: entry.status, peer };
                audit.stuck.entry(replicaset.clone()).or_default().push(stuck);
            }
        }
    }
    audit
}

impl Audit {
    pub fn alerts(&self) -> Vec<Alert> {
        let mut alerts = Vec::new();
        if !self.doubled.is_empty() {
            let each = self.doubled.iter().map(|(id, owners)| format!("{id} ({})", list(owners)));
            alerts.push(Alert::new(
                Name::DoubledBuckets,
                format!("buckets with more than one owner: {}", list(each)),
                "`vshard doctor --repair` keeps one copy of each, and saves the others' rows.",
            ));
        }
        if !self.lost.is_empty() {
            alerts.push(Alert::new(
                Name::LostBuckets,
                format!("buckets with no owner: {}", list(&self.lost)),
                "Check bucket_count, and that the config lists every replicaset. Otherwise \
                 `vshard doctor --repair` brings back a copy that is left, or creates them empty.",
            ));
        }
        for (id, stuck) in &self.stuck {
            let each = stuck.iter().map(|Stuck { bucket, status, peer }| match peer {
                Some(peer) => format!("{bucket} ({status}, with {peer})"),
                None => format!("{bucket} ({status})"),
            });
            let message = format!("buckets on {id} that are not moving on: {}", list(each));
            let advice = "Recovery and collection need both masters and all their replicas, and \
                          wait for calls that use the bucket. `vshard status` shows who is missing.";
            alerts.push(Alert::new(Name::StuckTransfer, message, advice).at(id));
        }
        for (id, buckets) in &self.stray_buckets {
            let message = format!("{id} has buckets beyond bucket_count: {}", list(buckets));
            let advice = "Check that bucket_count is the one that the cluster was created with.";
            alerts.push(Alert::new(Name::StrayBuckets, message, advice).at(id));
        }
        for (id, strays) in &self.stray_rows {
            let each = strays.iter().map(|StrayRows { space, bucket, rows }| {
                let (space, bucket) = (excerpt(space, 80), excerpt(bucket, 40));
                format!("{} of bucket {bucket} in '{space}'", counted(*rows, "row"))
            });
            let message = format!("{id} has rows of buckets that it does not own: {}", list(each));
            let advice = "Routers look for them elsewhere. Find the code that wrote them. \
                          `vshard doctor --repair` saves them to a file, and deletes them here.";
            alerts.push(Alert::new(Name::StrayRows, message, advice).at(id));
        }
        alerts
    }
}
