//! Ranks buckets by size or by traffic, for `vshard.router.top_buckets()` and `vshard top`.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::config::{Config, InstanceId, ReplicasetId};
use crate::rebalancer::size::SizeReport;
use crate::routing::view::Trouble;
use crate::text::{excerpt, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum By {
    Bytes,
    Rows,
    Reads,
    Writes,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Query {
    pub by: By,
    pub limit: usize,
}

/// Reads or writes by bucket, from lua/vshard/storage/bucket/traffic.lua. Rates add up.
#[derive(Clone, Debug, Deserialize)]
pub struct Tally {
    pub is_write: bool,
    pub counts: BTreeMap<BucketId, f64>,
    pub seconds: f64,
}

/// What one instance tells. Each error completes "it ...".
pub struct Usage {
    pub traffic: Result<Vec<Tally>, String>,
    /// From a master.
    pub sizes: Option<Result<SizeReport, String>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    pub id: BucketId,
    pub replicaset: ReplicasetId,
    /// These two and `age` are absent for a bucket that has not been measured.
    pub rows: Option<u64>,
    pub bytes: Option<u64>,
    /// The size was exact at some moment within so many seconds.
    pub age: Option<f64>,
    pub reads: f64,
    pub writes: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Top {
    pub buckets: Vec<Entry>,
    /// What may have kept a bucket out of the list.
    pub not_checked: Vec<String>,
}

#[derive(Clone, Copy)]
struct Figures<'a> {
    replicaset: &'a ReplicasetId,
    /// Rows, bytes and age.
    size: Option<(u64, u64, f64)>,
    reads: f64,
    writes: f64,
}

impl Figures<'_> {
    fn of(&self, by: By) -> f64 {
        let (rows, bytes, _) = self.size.unwrap_or_default();
        match by {
            By::Bytes => bytes as f64,
            By::Rows => rows as f64,
            By::Reads => self.reads,
            By::Writes => self.writes,
        }
    }
}

/// Why an instance's buckets cannot be ranked so.
fn gap(usage: &Usage, by: By) -> Option<&str> {
    match (by, &usage.sizes) {
        (By::Reads, _) | (By::Writes, Some(_)) => usage.traffic.as_ref().err().map(String::as_str),
        (_, Some(Err(reason))) => Some(reason),
        (_, Some(Ok(sizes))) if !sizes.is_complete => Some("is still measuring; ask again"),
        _ => None,
    }
}

/// `answers` must be of `config`.
pub fn rank(
    config: &Config,
    answers: &BTreeMap<InstanceId, Result<Usage, Trouble>>,
    Query { by, limit }: Query,
) -> Top {
    let (mut all, mut not_checked) = (HashMap::new(), Vec::new());
    for (replicaset, members) in &config.sharding {
        let blank = Figures { replicaset, size: None, reads: 0.0, writes: 0.0 };
        let mut has_master = false;
        for (id, instance) in &members.instances {
            // An instance that is down serves nothing.
            let Ok(usage) = &answers[id] else { continue };
            has_master |= usage.sizes.is_some();
            let label = printable(instance.name.as_deref().unwrap_or(id.as_str()));
            not_checked.extend(gap(usage, by).map(|why| format!("{label} {}", excerpt(why, 400))));
            for sizes in usage.sizes.iter().flatten() {
                for bucket in &sizes.buckets.0 {
                    let figures = all.entry(bucket.id).or_insert(blank);
                    figures.replicaset = replicaset;
                    figures.size = Some((bucket.size.rows, bucket.size.bytes, sizes.age));
                }
            }
            for tally in usage.traffic.iter().flatten().filter(|tally| tally.seconds > 0.0) {
                for (bucket, count) in &tally.counts {
                    let Figures { reads, writes, .. } = all.entry(*bucket).or_insert(blank);
                    *if tally.is_write { writes } else { reads } += count / tally.seconds;
                }
            }
        }
        if !has_master {
            not_checked
                .push(format!("no master of {replicaset} answers; `vshard status` says why"));
        }
    }
    let mut ranked: Vec<_> = all.into_iter().collect();
    let order = |(a_id, a): &(BucketId, Figures), (b_id, b): &(BucketId, Figures)| {
        let larger_first = |by| b.of(by).total_cmp(&a.of(by));
        larger_first(by).then_with(|| larger_first(By::Bytes)).then(a_id.cmp(b_id))
    };
    if limit < ranked.len() {
        ranked.select_nth_unstable_by(limit, order);
        ranked.truncate(limit);
    }
    ranked.sort_unstable_by(order);
    let entry = |(id, Figures { replicaset, size, reads, writes }): (_, Figures)| Entry {
        id,
        replicaset: replicaset.clone(),
        rows: size.map(|size| size.0),
        bytes: size.map(|size| size.1),
        age: size.map(|size| size.2),
        reads,
        writes,
    };
    Top { buckets: ranked.into_iter().map(entry).collect(), not_checked }
}
