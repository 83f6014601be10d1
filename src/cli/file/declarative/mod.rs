//! Reads a Tarantool 3 cluster config. Where a Tarantool 3 is at hand it judges the file; otherwise
//! the parts that sharding depends on are checked here, and the rest is named as unchecked.

mod derive;
mod include;
mod rules;
mod scope;
pub mod tarantool;
mod tree;

use rmpv::Value;
use serde::Serialize;
use vshard::config::{ConfigError, Parsed, Remark, closest};
use vshard::text::excerpt;

use super::{LoadError, Source};

/// How far a verdict on a file goes.
#[derive(Default, Serialize)]
pub struct Coverage {
    /// The version of the Tarantool that judged it.
    pub tarantool: Option<String>,
    pub not_checked: Vec<String>,
}

pub fn is_cluster_config(tree: &Value) -> bool {
    tree["groups"].is_map() || !tree["include"].is_nil() || !tree["conditional"].is_nil()
}

/// What is wrong with a file that only Tarantool 3 would read, but that lists no instances.
pub fn lacks_groups(tree: &Value) -> Option<Remark> {
    const SECTIONS: [&str; 9] = [
        "groups",
        "replicasets",
        "instances",
        "credentials",
        "iproto",
        "app",
        "roles",
        "roles_cfg",
        "config",
    ];
    let keys = || tree.as_map().into_iter().flatten().filter_map(|(key, _)| key.as_str());
    let mut replicasets = tree["sharding"].as_map().into_iter().flatten();
    let has_options = ["bucket_count", "roles"].iter().any(|key| !tree["sharding"][*key].is_nil());
    if replicasets.any(|(_, replicaset)| !replicaset["replicas"].is_nil())
        || !(has_options || keys().any(|key| SECTIONS.contains(&key)))
        || !tree["config"]["sharding"].is_nil()
    {
        return None;
    }
    let source = ["etcd", "storage"].into_iter().find(|key| !tree["config"][*key].is_nil());
    let misplaced = keys().find(|key| ["replicasets", "instances"].contains(key));
    let slip = keys().find(|key| closest(key, &["groups"]).is_some());
    let cause = match (source, misplaced, slip) {
        (Some(source), ..) => {
            format!("They are in config.{source}: save that config to a file, and give that file")
        }
        (_, Some(key), _) => {
            format!("'{key}' is at the top, and belongs in groups.GROUP.replicasets.NAME.instances")
        }
        (.., Some("groups")) => "It must be a map of groups by their names".to_owned(),
        (.., Some(key)) => format!("Is '{}' meant to be 'groups'?", excerpt(key, 40)),
        _ => "They belong in groups.GROUP.replicasets.NAME.instances".to_owned(),
    };
    let text = format!("this is a Tarantool 3 cluster config that lists no instances. {cause}");
    Some(Remark::new("groups", text))
}

/// `coverage` is given by a caller that wants the whole file judged. For the others Tarantool is
/// run only if the file cannot be understood without it, since it may not be the cluster's release.
pub fn parse(
    source: &Source,
    tree: Value,
    warnings: &mut Vec<Remark>,
    coverage: Option<&mut Coverage>,
) -> Result<Parsed, LoadError> {
    let own = include::follow(&source.file, tree, warnings)?;
    let (is_named, is_conditional) =
        (source.judge.tarantool.is_some(), !own["conditional"].is_nil());
    let asked = (coverage.is_some() || is_named || is_conditional)
        .then(|| tarantool::ask(&source.judge, &source.file));
    let (verdict, excuse) = match asked {
        Some(Err(why)) if is_named => {
            return Err(LoadError::Unreadable(format!("cannot use --tarantool: {why}")));
        }
        Some(Ok(verdict)) => (Some(verdict), None),
        Some(Err(why)) => (None, Some(why)),
        None => (None, None),
    };
    let verdict = verdict.as_ref();
    let judged = verdict.and_then(|verdict| verdict.tree.as_ref());
    if is_conditional && judged.is_none() {
        warnings.push(Remark::new("conditional", "is not read, since it depends on the version"));
    }
    let scopes = scope::instances(judged.unwrap_or(&own));
    if let Some(coverage) = coverage {
        coverage.tarantool = verdict.map(|verdict| verdict.version.clone());
        let omission = verdict.and_then(|verdict| verdict.omission.as_ref());
        coverage.not_checked.extend(omission.map(|text| excerpt(text, 200)));
        coverage.not_checked.extend(excuse.map(|why| {
            let mut parts = Vec::from_iter(rules::unread_keys(&scopes));
            parts.push("whether your release has each option".to_owned());
            let advice = "A Tarantool 3 would judge those, on PATH or given with --tarantool";
            format!("{}. {advice} ({why})", parts.join(", "))
        }));
    }

    let refusals = verdict.map(|verdict| verdict.problems(&scopes)).unwrap_or_default();
    // A later release may accept more than the rules here do.
    let is_accepted = refusals.is_empty() && verdict.is_some_and(|v| v.omission.is_none());
    let mut problems = Vec::from_iter(rules::problems(if is_accepted { &[] } else { &scopes }));
    match derive::derive(&scopes, verdict) {
        Ok(parsed) if problems.is_empty() && refusals.is_empty() => return Ok(parsed),
        Ok(mut parsed) => warnings.append(&mut parsed.warnings),
        Err(mut error) => {
            problems.append(&mut error.problems);
            warnings.append(&mut error.warnings);
        }
    }
    problems.extend(refusals);
    Err(LoadError::Invalid(ConfigError { problems, warnings: Vec::new() }))
}
