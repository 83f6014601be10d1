//! Asks every instance of a cluster about itself, all at once and within one deadline.
//! It only reads. An instance that fails leaves its cause in place of its answer.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rmpv::Value;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use super::client::{Client, SERVICE, check_name, within};
use super::lock;
use super::monitor::{Info, info_args};
use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::{BalanceBy, Config, Endpoint, InstanceId, ReplicasetId};
use crate::rebalancer::size::SizeReport;
use crate::routing::view::{Trouble, TroubleKind};
use crate::schema::Schema;
use crate::status::alert::NAMED;
use crate::status::audit::{Audit, Entry, Ledger, StrayRows, Sweep, audit};
use crate::status::outline::Outline;
use crate::status::ownership;
use crate::status::report::{Buckets, Report, Survey};
use crate::status::scene::Scene;
use crate::status::top::{Query, Top, Usage, rank};

/// Connections open at a time: a quarter of the usual limit on descriptors.
const AT_ONCE: usize = 256;
/// A status waits this long for sizes that are being measured.
const SIZES_WAIT: Duration = Duration::from_millis(500);
/// A master watches this long for writes that take no reference to their bucket.
const WATCH_TIME: Duration = Duration::from_secs(1);

/// Runs a survey to its end, for a caller that may block.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    Ok(super::handle()?.block_on(work))
}

/// Instances beyond [`AT_ONCE`] wait their turn. Each turn gets an equal share of the time,
/// so frozen instances cannot use up that of the ones after them.
async fn ask_each<K, T, F>(
    targets: Vec<(K, Endpoint)>,
    timeout: Duration,
    ask: impl Fn(Endpoint, Duration) -> F,
) -> BTreeMap<K, Result<T, Trouble>>
where
    K: Ord + Send + 'static,
    T: Send + 'static,
    F: Future<Output = Result<T, Trouble>> + Send + 'static,
{
    let share = timeout / targets.len().div_ceil(AT_ONCE).max(1) as u32;
    let (mut targets, mut running, mut answers) =
        (targets.into_iter(), JoinSet::new(), BTreeMap::new());
    loop {
        for (key, endpoint) in targets.by_ref().take(AT_ONCE - running.len()) {
            let asking = ask(endpoint, share);
            running.spawn(async move { (key, within(share, asking).await) });
        }
        match running.join_next().await {
            Some(Ok((key, answer))) => _ = answers.insert(key, answer),
            Some(Err(error)) => std::panic::resume_unwind(error.into_panic()),
            None => return answers,
        }
    }
}

/// Connects, and learns whether the storage is ours.
async fn greet(endpoint: &Endpoint) -> Result<(Client, Info), Trouble> {
    let mut client = Client::connect(endpoint, &[]).await?;
    let info: Info = client.call(SERVICE, info_args("extended", 0.0)).await?;
    check_name(endpoint, info.name.as_deref())?;
    Ok((client, info))
}

fn report_args(part: &str, argument: Value) -> Vec<Value> {
    vec!["report".into(), Value::Map(vec![("part".into(), part.into()), ("arg".into(), argument)])]
}

/// A storage may decline one question and still answer the others.
fn unless_declined<T>(answer: Result<T, Trouble>) -> Result<Option<T>, Trouble> {
    match answer {
        Err(trouble) if trouble.kind == TroubleKind::Disabled => Ok(None),
        other => other.map(Some),
    }
}

/// One of the questions that only our storages answer. The error completes "it ...".
async fn ask_if_able<T: DeserializeOwned>(
    client: &mut Client,
    info: &Info,
    args: Vec<Value>,
) -> Result<Result<T, String>, Trouble> {
    if info.extended.is_none() {
        return Ok(Err("runs tarantool/vshard".to_owned()));
    }
    Ok(match client.call(SERVICE, args).await {
        Ok(answer) => Ok(answer),
        Err(trouble) if trouble.kind != TroubleKind::Disabled => return Err(trouble),
        Err(trouble) => Err(trouble.text.replacen("does not take calls", "failed", 1)),
    })
}

/// `None` from a replica. A master waits for so long at most until it has measured its buckets.
async fn sizes(
    client: &mut Client,
    info: &Info,
    wait: Duration,
) -> Result<Option<Result<SizeReport, String>>, Trouble> {
    let args = vec!["bucket_sizes".into(), wait.as_secs_f64().into()];
    Ok(if info.is_master { Some(ask_if_able(client, info, args).await?) } else { None })
}

fn instances(config: &Config) -> Vec<(InstanceId, Endpoint)> {
    let instances = config.sharding.values().flat_map(|replicaset| &replicaset.instances);
    instances.map(|(id, instance)| (id.clone(), instance.endpoint.clone())).collect()
}

/// Asks only for a schema that no other master has given.
async fn fetch_schema(
    client: &mut Client,
    report: &mut Report,
    schemas: &Mutex<BTreeMap<String, Schema>>,
) -> Result<(), Trouble> {
    if report.schema_digest.as_ref().is_some_and(|digest| !lock(schemas).contains_key(digest)) {
        // It may have changed between the two questions.
        let answer = client.call(SERVICE, report_args("schema", Value::Nil)).await;
        let answer: Option<(String, Schema)> = unless_declined(answer)?;
        report.schema_digest = answer.as_ref().map(|(digest, _)| digest.clone());
        lock(schemas).extend(answer);
    }
    Ok(())
}

/// The same for the configs of the routers that a master sees. It may not have been given them.
async fn fetch_outlines_of_routers(
    client: &mut Client,
    report: &Report,
    outlines: &Mutex<BTreeMap<String, Outline>>,
) -> Result<(), Trouble> {
    let cards = report.routers.iter().filter_map(|router| router.card.as_ref());
    for digest in BTreeSet::from_iter(cards.map(|card| card.digest.as_str())) {
        if !lock(outlines).contains_key(digest) {
            let answer = client.call(SERVICE, report_args("router_config", digest.into())).await;
            let outline = unless_declined::<Outline>(answer)?;
            lock(outlines).extend(outline.map(|outline| (outline.digest(), outline)));
        }
    }
    Ok(())
}

/// Asks for the sizes of buckets only if the balance is by them.
pub async fn survey(config: &Config, timeout: Duration) -> Survey {
    let is_by_bytes = config.rebalancer_balance_by == BalanceBy::Bytes;
    survey_with_sizes(config, timeout, is_by_bytes.then_some(SIZES_WAIT)).await
}

/// Masters get `sizes_wait`, and no more than half of their time, to measure their buckets.
pub async fn survey_with_sizes(
    config: &Config,
    timeout: Duration,
    sizes_wait: Option<Duration>,
) -> Survey {
    let targets = instances(config);
    let (own, started) = (Outline::of(config), Instant::now());
    let outlines = Arc::new(Mutex::new(BTreeMap::from([(own.digest(), own)])));
    let schemas = Arc::new(Mutex::new(BTreeMap::new()));
    let answers: BTreeMap<InstanceId, _> = ask_each(targets, timeout, |endpoint, share| {
        let (outlines, schemas) = (outlines.clone(), schemas.clone());
        async move {
            let (mut client, info) = greet(&endpoint).await?;
            let sizes = match sizes_wait {
                Some(wait) => sizes(&mut client, &info, wait.min(share / 2)).await?,
                None => None,
            };
            let Some(extended) = &info.extended else {
                let report = upstream_report(&mut client, info.is_master, share).await?;
                return Ok(Report { sizes, ..report });
            };
            let mut report: Report = client.call(SERVICE, report_args("state", Value::Nil)).await?;
            (report.term, report.lag) = (extended.term, info.lag());
            report.is_master = info.is_master || info.is_taking_over();
            if report.config_digest.as_ref().is_some_and(|d| !lock(&outlines).contains_key(d)) {
                let outline: Outline =
                    client.call(SERVICE, report_args("config", Value::Nil)).await?;
                // It may have been given another config between the two questions.
                let digest = outline.digest();
                report.config_digest = Some(digest.clone());
                lock(&outlines).insert(digest, outline);
            }
            fetch_schema(&mut client, &mut report, &schemas).await?;
            fetch_outlines_of_routers(&mut client, &report, &outlines).await?;
            Ok(Report { sizes, ..report })
        }
    })
    .await;
    let outlines = std::mem::take(&mut *lock(&outlines));
    let schemas = std::mem::take(&mut *lock(&schemas));
    let seconds = started.elapsed().as_secs_f64();
    let mut survey = Survey { answers, outlines, schemas, seconds, ..Survey::default() };
    let scene = Scene::new(config, &survey);
    if ownership::needs_audit(&scene) {
        let time = timeout.saturating_sub(started.elapsed()) / 2;
        let sweep = async || {
            let ledgers = ledgers(&scene, time).await.into_iter();
            ledgers.filter_map(|(id, ledger)| Some((id, ledger.ok()?))).collect()
        };
        let sweeps: [Sweep; 2] = [sweep().await, sweep().await];
        let Audit { doubled, lost, .. } = audit(config, &sweeps[0], &sweeps[1]);
        let is_cut_short = sweeps.iter().any(|sweep| sweep.len() < config.sharding.len());
        survey.has_unlisted_faults = is_cut_short && scene.unsettled() == 0;
        survey.misplaced = Audit { doubled, lost, ..Audit::default() };
    }
    survey
}

/// The largest or the hottest buckets.
pub async fn top(config: &Config, query: Query, timeout: Duration) -> Top {
    let ask = |endpoint, share: Duration| async move {
        let (mut client, info) = greet(&endpoint).await?;
        let watch = WATCH_TIME.min(share / 4).as_secs_f64();
        let traffic = ask_if_able(&mut client, &info, report_args("traffic", watch.into())).await?;
        Ok(Usage { traffic, sizes: sizes(&mut client, &info, share / 2).await? })
    };
    rank(config, &ask_each(instances(config), timeout, ask).await, query)
}

async fn upstream_report(
    client: &mut Client,
    is_master: bool,
    time: Duration,
) -> Result<Report, Trouble> {
    let mut report = Report { is_master, ..Report::default() };
    if is_master {
        report.buckets = Some(upstream_buckets(client).await?);
    } else {
        // With no master in sight, it searches for as long as it is allowed to.
        let args = info_args("with_health", (time.as_secs_f64() / 4.0).min(1.0));
        let health = unless_declined(client.call::<Info>(SERVICE, args).await)?;
        report.lag = health.and_then(|info| info.lag());
    }
    Ok(report)
}

/// Upstream gives counts only while it is at rest; otherwise every record has to be fetched.
async fn upstream_buckets(client: &mut Client) -> Result<Buckets, Trouble> {
    #[derive(Deserialize)]
    struct AtRest {
        bucket_active_count: u32,
        bucket_pinned_count: u32,
    }
    let state = client.call::<AtRest>("vshard.storage.rebalancer_request_state", Vec::new()).await;
    let records: u32 = client.call("vshard.storage.buckets_count", Vec::new()).await?;
    if let Some(AtRest { bucket_active_count, bucket_pinned_count: 0 }) = unless_declined(state)?
        && bucket_active_count == records
    {
        return Ok(Buckets { counts: [(Status::Active, records)].into(), ..Buckets::default() });
    }
    let (mut buckets, mut peers) = (Buckets::default(), BTreeSet::new());
    for (id, entry) in upstream_ledger(client).await? {
        *buckets.counts.entry(entry.status).or_default() += 1;
        if entry.status == Status::Pinned && buckets.pinned.len() < NAMED {
            buckets.pinned.push(id);
        }
        peers.extend(entry.destination.filter(|_| !entry.status.is_writable()));
    }
    Ok(Buckets { peers: peers.into_iter().collect(), ..buckets })
}

async fn upstream_ledger(client: &mut Client) -> Result<Ledger, Trouble> {
    client.call("vshard.storage.buckets_info", Vec::new()).await
}

fn masters(scene: &Scene) -> Vec<(ReplicasetId, Endpoint)> {
    let masters = scene.shards.iter().filter_map(|shard| {
        Some((shard.id.clone(), shard.config.instances[shard.master()?.id].endpoint.clone()))
    });
    masters.collect()
}

/// Every master's bucket records.
pub async fn ledgers(
    scene: &Scene<'_>,
    timeout: Duration,
) -> BTreeMap<ReplicasetId, Result<Ledger, Trouble>> {
    let ask = |endpoint, _| async move {
        let (mut client, info) = greet(&endpoint).await?;
        if info.extended.is_none() {
            return upstream_ledger(&mut client).await;
        }
        let mut ledger = Ledger::new();
        loop {
            let after = ledger.keys().next_back().map_or(Value::Nil, |id| (*id).into());
            let page: Vec<(BucketId, Entry)> =
                client.call(SERVICE, report_args("buckets", after)).await?;
            if page.is_empty() {
                return Ok(ledger);
            }
            ledger.extend(page);
        }
    };
    ask_each(masters(scene), timeout, ask).await
}

/// Every master's stray rows; `None` from upstream's, which cannot be asked for them.
pub async fn stray_rows(
    scene: &Scene<'_>,
    timeout: Duration,
) -> BTreeMap<ReplicasetId, Result<Option<Vec<StrayRows>>, Trouble>> {
    let ask = |endpoint, share: Duration| async move {
        let (mut client, info) = greet(&endpoint).await?;
        if info.extended.is_none() {
            return Ok(None);
        }
        client.call(SERVICE, report_args("stray_rows", share.as_secs_f64().into())).await.map(Some)
    };
    ask_each(masters(scene), timeout, ask).await
}
