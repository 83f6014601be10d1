//! What every Tarantool 3 refuses in the parts of a cluster config that sharding depends on.
//! The rest of its schema is left to Tarantool.

use std::collections::{BTreeMap, BTreeSet};

use rmpv::Value;
use vshard::config::{Remark, closest, role, shown};

use super::scope::Scope;
use super::tree::{entries, join, texts};

/// The options of `sharding` that Tarantool passes on for the whole cluster.
pub const GLOBAL_OPTIONS: [&str; 13] = [
    "bucket_count",
    "connection_outdate_delay",
    "discovery_mode",
    "failover_ping_timeout",
    "rebalancer_bucket_send_timeout",
    "rebalancer_disbalance_threshold",
    "rebalancer_max_receiving",
    "rebalancer_max_sending",
    "rebalancer_mode",
    "sched_move_quota",
    "sched_ref_quota",
    "shard_index",
    "sync_timeout",
];
const REPLICASET_OPTIONS: [&str; 3] = ["lock", "roles", "weight"];
const SHARDING_ROLES: [&str; 3] = ["router", "storage", "rebalancer"];
/// The keys that are read in full. Of the others, only what sharding takes from them is.
const READ_IN_FULL: [&str; 6] =
    ["groups", "include", "instances", "leader", "replicasets", "sharding"];

/// The maps of a section that sharding reads from. The first is the section itself.
const MAPS: [&str; 11] = [
    "",
    "credentials",
    "credentials.users",
    "database",
    "iproto",
    "iproto.advertise",
    "iproto.advertise.peer",
    "iproto.advertise.sharding",
    "replication",
    "roles_cfg",
    "sharding",
];
const URI_PARTS: [&str; 4] = ["login", "params", "password", "uri"];

/// Each section once, by its path, with its number in a scope.
fn sections<'a>(scopes: &[Scope<'a>]) -> BTreeMap<String, (usize, &'a Value)> {
    let of = |scope: &Scope<'a>| [0, 1, 2, 3].map(|n| (scope.path(n), (n, scope.sections[n])));
    scopes.iter().flat_map(of).collect()
}

pub fn unread_keys(scopes: &[Scope]) -> BTreeSet<String> {
    let keys = sections(scopes).into_values().flat_map(|(_, section)| entries(section));
    keys.filter(|(key, _)| !READ_IN_FULL.contains(&&**key)).map(|(key, _)| shown(&key)).collect()
}

fn unknown(key: &str, known: &[&'static str]) -> String {
    let hint = closest(key, known).map(|meant| format!("; did you mean '{meant}'?"));
    format!("is unknown to Tarantool{}", hint.unwrap_or_default())
}

/// What would otherwise be read as if it were absent.
fn shape_problems(path: &str, section: &Value) -> Vec<Remark> {
    let mut problems = Vec::new();
    for map in MAPS {
        let keys = map.split_terminator('.');
        let (path, value) = keys
            .fold((path.to_owned(), section), |(path, value), key| (join(&path, key), &value[key]));
        if !value.is_nil() && !value.is_map() && *value != Value::Array(Vec::new()) {
            problems.push(Remark::new(&path, "expected a map of options; an empty one is {}"));
        } else if map.starts_with("iproto.advertise.") {
            let strangers = entries(value).filter(|(key, _)| !URI_PARTS.contains(&&**key));
            problems.extend(
                strangers
                    .map(|(key, _)| Remark::new(&join(&path, &key), unknown(&key, &URI_PARTS))),
            );
        }
    }
    problems
}

fn option_problem(key: &str, value: &Value, section: usize) -> Option<String> {
    let known = [&GLOBAL_OPTIONS[..], &REPLICASET_OPTIONS, &["zone"]].concat();
    let has = |wanted| texts(value).any(|role| role == wanted);
    let is_role = |role: &Value| role.as_str().is_some_and(|role| SHARDING_ROLES.contains(&role));
    Some(match key {
        _ if !known.contains(&key) && role::takes(key) => {
            format!("is unknown to Tarantool; give it in the roles_cfg of the role {}", role::NAME)
        }
        _ if !known.contains(&key) => unknown(key, &known),
        _ if value.is_nil() => return None,
        _ if section < 3 && GLOBAL_OPTIONS.contains(&key) => {
            "is for the whole cluster; give it at the top of the file".to_owned()
        }
        _ if section == 0 && REPLICASET_OPTIONS.contains(&key) => {
            "is for a whole replicaset, not for one instance".to_owned()
        }
        "roles" if !value.as_array().is_some_and(|roles| roles.iter().all(is_role)) => {
            "expected a list of 'router', 'storage' and 'rebalancer'".to_owned()
        }
        "roles" if has("rebalancer") && !has("storage") => {
            "has 'rebalancer', which needs 'storage' too".to_owned()
        }
        "shard_index" if !value.is_str() => "expected the name of an index".to_owned(),
        "zone" if !value.as_f64().is_some_and(|zone| zone.fract() == 0.0) => {
            "expected a whole number".to_owned()
        }
        _ => return None,
    })
}

/// Whether one of `roles` is `sharding` or `super`, or has been granted one.
fn grants_sharding<'a>(scope: &'a Scope, roles: &'a Value) -> bool {
    let (mut pending, mut seen): (Vec<_>, _) = (texts(roles).collect(), BTreeSet::new());
    while let Some(role) = pending.pop() {
        if seen.insert(role) {
            pending.extend(texts(scope.get(&["credentials", "roles", role, "roles"])));
        }
    }
    seen.contains("sharding") || seen.contains("super")
}

fn user_problem(scope: &Scope) -> Option<Remark> {
    let uri = scope.uri().ok().filter(|_| scope.has_role("storage"))?;
    let user = ["credentials", "users", uri["login"].as_str().unwrap_or("guest")];
    // One that the file does not describe may have been created by other means.
    if scope.get(&user).is_nil()
        || grants_sharding(scope, scope.get(&[&user[..], &["roles"]].concat()))
    {
        return None;
    }
    let path = user.iter().fold(scope.origin(&user), |path, key| join(&path, key));
    let text = "lacks 'sharding', which the user that storages are reached as must have";
    Some(Remark::new(&join(&path, "roles"), text))
}

fn leader_problem(scope: &Scope) -> Option<Remark> {
    let replicaset = scope.sections[1];
    let leader = Some(&replicaset["leader"]).filter(|leader| !leader.is_nil())?;
    let text = match leader.as_str() {
        None => "expected the name of an instance".to_owned(),
        Some(name) if !entries(&replicaset["instances"]).any(|(known, _)| known == name) => {
            format!("found '{}', but the replicaset has no such instance", shown(name))
        }
        Some(name) if name == scope.names[0] && scope.is_anonymous() => {
            format!("found '{}', which is an anonymous replica", shown(name))
        }
        _ if scope.get(&["replication", "failover"]).as_str() != Some("manual") => {
            "needs replication.failover: manual".to_owned()
        }
        _ => return None,
    };
    Some(Remark::new(&join(&scope.path(1), "leader"), text))
}

pub fn problems(scopes: &[Scope]) -> BTreeSet<Remark> {
    let mut problems = BTreeSet::new();
    for (path, (number, section)) in sections(scopes) {
        problems.extend(shape_problems(&path, section));
        let (path, options) = (join(&path, "sharding"), &section["sharding"]);
        problems.extend(entries(options).filter_map(|(key, value)| {
            Some(Remark::new(&join(&path, &key), option_problem(&key, value, number)?))
        }));
    }
    problems.extend(scopes.iter().flat_map(|s| [user_problem(s), leader_problem(s)]).flatten());
    problems
}
