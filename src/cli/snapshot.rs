//! `vshard snapshot`: holds the moves, has every master take a snapshot, checks that each bucket is
//! in exactly one, and writes the manifest. src/storage/snapshot has the masters' side.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::try_join_all;
use indicatif::HumanDuration;
use serde::Serialize;
use vshard::bucket::BucketId;
use vshard::config::{Config, InstanceId, ReplicasetId};
use vshard::protocol::network::{Link, Network};
use vshard::protocol::wait::Wait;
use vshard::protocol::wire::{
    EngineFiles, HOLD_TIME, HoldMoves, Snapshot, SnapshotFiles, TakeSnapshot,
};
use vshard::routing::ownership::Census;
use vshard::runtime::survey::block_on;
use vshard::status::alert::{NAMED, counted, some_of};
use vshard::text::printable;

use crate::commands::{Failure, LOOK, Outcome, Output, create_file};
use crate::file::Source;
use crate::masters::Masters;

const RENEWAL_PAUSE: Duration = Duration::from_millis(500);
const NOTE: &str = "Every bucket is in exactly one snapshot. They are not one point in time: \
    each has what its replicaset had committed when it began.";

#[derive(Serialize)]
struct Manifest {
    note: &'static str,
    /// Unix time, like the next. The snapshots have all that was committed before it.
    began_at: u64,
    /// From then on Tarantool may delete the files.
    kept_until: u64,
    bucket_count: u32,
    replicasets: BTreeMap<ReplicasetId, Part>,
}

#[derive(Serialize)]
struct Part {
    instance: InstanceId,
    /// Without the password.
    uri: String,
    buckets: usize,
    memtx: EngineFiles,
    vinyl: EngineFiles,
    uuids: BTreeMap<String, String>,
}

/// Returns once no bucket is on its way anywhere.
async fn come_to_rest(
    holders: &Masters,
    config: &Config,
    timeout: Duration,
) -> Result<(), Failure> {
    let deadline = holders.after(timeout);
    loop {
        let hold = async |id| {
            let motion = holders.request(id, LOOK, HoldMoves {}).await?;
            Ok(motion.map(|motion| format!("on {id}, {}", printable(motion))))
        };
        let motions =
            try_join_all(config.sharding.keys().map(hold)).await.map_err(Failure::Refused)?;
        match motions.into_iter().flatten().next() {
            None => return Ok(()),
            Some(motion) if holders.now() >= deadline => {
                let advice =
                    "`vshard status` says whether it is stuck, or needs a longer --timeout";
                return Err(Failure::Unanswered(format!(
                    "a move has not ended: {motion}. {advice}"
                )));
            }
            Some(_) => {}
        }
    }
}

/// Never returns. A hold that is lost does no harm unless a bucket moves, which is noticed.
async fn keep_holding(holders: &Masters, config: &Config) {
    let renew = async |id| loop {
        holders.sleep(RENEWAL_PAUSE).await;
        _ = holders.request(id, HOLD_TIME, HoldMoves {}).await;
    };
    futures_util::future::join_all(config.sharding.keys().map(renew)).await;
    std::future::pending().await
}

fn check_buckets(config: &Config, snapshots: &[Snapshot]) -> Result<(), Failure> {
    let mut census = Census::new(config.bucket_count);
    snapshots.iter().flat_map(|snapshot| snapshot.buckets.iter()).for_each(|id| census.add(id));
    let suspects = census.suspects(NAMED);
    let name = |ids: &[BucketId], count, what| {
        (count > 0).then(|| format!("{what}: {}", some_of(ids, count, ", ")))
    };
    let faults = [
        name(&suspects.doubled, suspects.doubled_count, "buckets in several"),
        name(&suspects.missing, suspects.missing_count, "buckets in none"),
        (suspects.highest > config.bucket_count).then(|| "buckets beyond bucket_count".to_owned()),
    ];
    match Vec::from_iter(faults.into_iter().flatten()).join("; ") {
        faults if faults.is_empty() => Ok(()),
        faults => Err(Failure::Refused(format!(
            "the snapshots do not fit together ({faults}). Run `vshard doctor`"
        ))),
    }
}

async fn take(config: &Config, timeout: Duration, keep: Duration) -> Result<Manifest, Failure> {
    let began_at = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    // A snapshot occupies its connection, so the holds have their own.
    let (holders, takers) = (Masters::new(config), Masters::new(config));
    let connect = |id| takers.connect(id, None, takers.after(LOOK));
    let links = try_join_all(config.sharding.keys().map(connect)).await;
    let links = links.map_err(|error| Failure::Unanswered(takers.describe(&error)))?;
    come_to_rest(&holders, config, timeout).await?;
    let taking =
        config.sharding.keys().map(|id| takers.request(id, timeout, TakeSnapshot { keep }));
    let snapshots = tokio::select! {
        snapshots = try_join_all(taking) => snapshots.map_err(Failure::Refused)?,
        () = keep_holding(&holders, config) => unreachable!(),
    };
    check_buckets(config, &snapshots)?;
    let parts =
        config.sharding.iter().zip(links).zip(snapshots).map(|(((id, own), link), snapshot)| {
            let uri = own.instances[&link.instance()].endpoint.uri.to_string();
            let buckets = snapshot.buckets.iter().count();
            let SnapshotFiles { memtx, vinyl, uuids } = snapshot.files;
            let uuids = uuids.into_iter().collect();
            (id.clone(), Part { instance: link.instance(), uri, buckets, memtx, vinyl, uuids })
        });
    let (kept_until, bucket_count) = (began_at + keep.as_secs(), config.bucket_count);
    Ok(Manifest { note: NOTE, began_at, kept_until, bucket_count, replicasets: parts.collect() })
}

pub fn run(
    source: &Source,
    path: &Path,
    timeout: Duration,
    keep: Duration,
    output: &Output,
) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    // A path that cannot be written is found first, and no manifest is ever partial or replaced.
    drop(create_file(path)?);
    std::fs::remove_file(path)?;
    let manifest = block_on(take(&config, timeout, keep))??;
    let mut file = create_file(path)?;
    file.write_all(
        (serde_json::to_string_pretty(&manifest).map_err(std::io::Error::from)? + "\n").as_bytes(),
    )?;
    file.sync_all()?;
    output.show(&manifest, |page| {
        for (id, Part { instance, buckets, memtx, vinyl, .. }) in &manifest.replicasets {
            let count = memtx.files.len() + vinyl.files.len();
            let (buckets, files) =
                (counted(*buckets as u64, "bucket"), counted(count as u64, "file"));
            page.text(format!("{id}: {buckets} in {files} on {instance}."));
        }
        page.gap();
        page.text(NOTE);
        page.text(format!(
            "{} lists the files. Copy them within {}, after which Tarantool may delete them.",
            printable(path.display().to_string()),
            HumanDuration(keep)
        ));
    })?;
    Ok(Outcome::Well)
}
