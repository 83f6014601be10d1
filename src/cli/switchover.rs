//! `vshard switchover`: finds a replicaset's master, and has it hand over.

use std::time::Duration;

use rmpv::Value;
use serde::Deserialize;
use serde_json::json;
use vshard::config::{Config, InstanceId, ReplicasetId};
use vshard::protocol::switchover::{GRACE, LACKS_FEATURE, obstacle};
use vshard::runtime::client::{Client, SERVICE, within};
use vshard::runtime::survey::{self, block_on};
use vshard::status::alert::list;
use vshard::status::scene::{Member, Scene};
use vshard::text::printable;

use crate::commands::{Failure, Outcome, Output};
use crate::file::{LoadError, Source};

/// A silent replica holds the search for the master up for this long.
const LOOK: Duration = Duration::from_secs(2);

/// What the master says when it refuses.
#[derive(Deserialize)]
struct Refusal {
    master: Option<InstanceId>,
    reason: Option<String>,
    message: String,
}

struct Verdict {
    outcome: Outcome,
    master: Option<InstanceId>,
    error: Option<String>,
}

impl Verdict {
    fn failed(outcome: Outcome, master: Option<InstanceId>, error: String) -> Self {
        Self { outcome, master, error: Some(error) }
    }
}

/// `config` has only that replicaset.
async fn switch(config: &Config, to: Option<&InstanceId>, timeout: Duration) -> Verdict {
    let survey = survey::survey(config, LOOK).await;
    let scene = Scene::new(config, &survey);
    let shard = &scene.shards[0];
    let master = shard.master().filter(|_| shard.claimants().count() == 1);
    let refuse = |text| Verdict::failed(Outcome::Problem, master.map(|m| m.id.clone()), text);
    if let Some(text) = obstacle(shard.config) {
        return refuse(text.to_owned());
    }
    let Some(Member { id, label, .. }) = master else {
        return refuse("it does not have exactly one master; `vshard status` says more".to_owned());
    };
    if shard.master_report().is_none_or(|report| !report.is_ours()) {
        return refuse(format!("{label} cannot hand over: {LACKS_FEATURE}"));
    }
    let to = to.map_or(Value::Nil, |id| id.as_str().into());
    let asking = async {
        let endpoint = &shard.config.instances[*id].endpoint;
        let arguments = vec!["switchover".into(), to, timeout.as_secs_f64().into()];
        Client::connect_verified(endpoint, &[]).await?.try_call(SERVICE, arguments).await
    };
    match within(timeout.saturating_add(GRACE), asking).await {
        Ok(Ok(master)) => Verdict { outcome: Outcome::Well, master: Some(master), error: None },
        Ok(Err(Refusal { master, reason, message })) => {
            Verdict::failed(Outcome::Problem, master, reason.unwrap_or(message))
        }
        Err(trouble) => Verdict::failed(Outcome::NoVerdict, None, format!("{label} {trouble}")),
    }
}

fn unknown(text: String) -> Failure {
    LoadError::Unreadable(text).into()
}

pub fn run(
    source: &Source,
    replicaset: &str,
    to: Option<&str>,
    timeout: Duration,
    output: &Output,
) -> Result<Outcome, Failure> {
    let mut config = source.load(None)?.config;
    let id = ReplicasetId::from(replicaset);
    let Some(own) = config.sharding.get(&id).cloned() else {
        let known = list(config.sharding.keys());
        return Err(unknown(format!("the config has no replicaset {id}; it has {known}")));
    };
    config.sharding.retain(|other, _| *other == id);
    let label = |id: &InstanceId| {
        let name = own.instances.get(id).and_then(|instance| instance.name.as_deref());
        printable(name.unwrap_or(id.as_str()))
    };
    let find = |wanted: &str| {
        let by_name = || own.instances.iter().find(|(_, i)| i.name.as_deref() == Some(wanted));
        own.instances.get_key_value(wanted).or_else(by_name).map(|(id, _)| id).ok_or_else(|| {
            let known = list(own.instances.keys().map(label));
            unknown(format!("{id} has no instance {}; it has {known}", printable(wanted)))
        })
    };
    let Verdict { outcome, master, error } =
        block_on(switch(&config, to.map(find).transpose()?, timeout))?;
    let value = json!({ "replicaset": id, "master": master, "error": error });
    output.show(&value, |page| {
        if let Some(error) = &error {
            page.text(format!("The switchover failed: {}.", printable(error)));
        }
        let master = master.as_ref().map_or("not known".to_owned(), label);
        page.text(format!("The master of {id} is {master}."));
    })?;
    Ok(outcome)
}
