//! Derives from a cluster config the sharding config that its storages will run with.

use std::collections::BTreeSet;

use rmpv::Value;
use vshard::config::{self, ConfigError, Parsed, Remark, role, shown};

use super::rules::GLOBAL_OPTIONS;
use super::scope::Scope;
use super::tarantool::Verdict;
use super::tree::{join, merge, table, texts};

const DURATIONS: [&str; 3] = ["connection_outdate_delay", "failover_ping_timeout", "sync_timeout"];

/// The seconds in a text such as `1.5m`.
fn duration(text: &str) -> Option<f64> {
    const DAY: f64 = 86_400.0;
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &text[number.len()..] {
        "ms" => 0.001,
        "" | "s" => 1.0,
        "m" => 60.0,
        "h" => 3600.0,
        "d" => DAY,
        "w" => 7.0 * DAY,
        "M" => 30.0 * DAY,
        "y" => 365.0 * DAY,
        _ => return None,
    };
    let number = Some(number.trim_end()).filter(|n| n.chars().all(|c| "0123456789.".contains(c)));
    Some(number?.parse::<f64>().ok()? * unit)
}

#[derive(Default)]
struct Derivation {
    problems: BTreeSet<Remark>,
    warnings: BTreeSet<Remark>,
    /// Paths in the derived config, and where in the file each comes from. The longer come first.
    origins: Vec<(String, String)>,
}

impl Derivation {
    fn expanded(&mut self, scope: &Scope, path: &[&str]) -> Value {
        scope.expand(&scope.merged(path)).unwrap_or_else(|text| {
            let path = path.iter().fold(scope.origin(path), |path, key| join(&path, key));
            self.problems.insert(Remark::new(&path, text));
            Value::Nil
        })
    }

    /// `members` are the storages of one replicaset.
    fn replicaset(&mut self, members: &[&Scope]) -> (Value, Value) {
        let (first, mut replicas) = (members[0], Vec::new());
        let path = join("sharding", &first.names[1]);
        for scope in members {
            let name = scope.names[0].as_str();
            self.origins.push((join(&join(&path, "replicas"), name), scope.path(0)));
            let uuid = self.expanded(scope, &["database", "instance_uuid"]);
            let zone = scope.get(&["sharding", "zone"]).clone();
            let anon = scope.get(&["replication", "anon"]).clone();
            match scope.uri() {
                Ok(uri) => replicas.push((
                    name.into(),
                    table([
                        ("uri", uri),
                        ("uuid", uuid),
                        ("zone", zone),
                        ("replication_anon", anon),
                    ]),
                )),
                Err(text) => _ = self.problems.insert(Remark::new(&scope.path(0), text)),
            }
        }
        let mut failover = Value::from("off");
        merge(&mut failover, first.get(&["replication", "failover"]));
        let origin = first.path(1);
        self.origins.extend([
            (format!("{path}.rebalancer"), format!("{origin}.sharding.roles")),
            (format!("{path}.failover_mode"), format!("{origin}.replication.failover")),
            (format!("{path}.uuid"), format!("{origin}.database.replicaset_uuid")),
            (path, format!("{origin}.sharding")),
        ]);
        let options = table([
            ("master", "auto".into()),
            ("failover_mode", failover),
            ("uuid", self.expanded(first, &["database", "replicaset_uuid"])),
            ("weight", first.get(&["sharding", "weight"]).clone()),
            ("lock", first.get(&["sharding", "lock"]).clone()),
            ("rebalancer", if first.has_role("rebalancer") { true.into() } else { Value::Nil }),
            ("replicas", Value::Map(replicas)),
        ]);
        (first.names[1].as_str().into(), options)
    }

    /// The root options that Tarantool passes, where there is none at hand to ask.
    fn root_options(&mut self, scope: &Scope) -> Value {
        let mut options = table([
            ("identification_mode", "name_as_key".into()),
            ("box_cfg_mode", "manual".into()),
            ("schema_management_mode", "manual_access".into()),
            // Its other defaults are ours too.
            ("rebalancer_max_sending", 1.into()),
        ]);
        for name in GLOBAL_OPTIONS {
            // Tarantool checks types first, so only an option that is free text can have variables.
            let value = match name {
                "shard_index" => self.expanded(scope, &["sharding", name]),
                _ => scope.get(&["sharding", name]).clone(),
            };
            let seconds = value.as_str().filter(|_| DURATIONS.contains(&name)).and_then(duration);
            merge(&mut options, &table([(name, seconds.map_or(value, Value::from))]));
        }
        options
    }

    /// What an instance's `roles.vshard` puts in force.
    fn role_options(&mut self, scope: &Scope, verdict: Option<&Verdict>) -> Value {
        let path = ["roles_cfg", role::NAME];
        if !texts(scope.get(&["roles"])).any(|name| name == role::NAME) {
            if !scope.get(&path).is_nil() && (scope.has_role("storage") || scope.has_role("router"))
            {
                let text = format!("has no effect where `roles` lacks {}", role::NAME);
                let path = join(&join(&scope.origin(&path), path[0]), path[1]);
                self.warnings.insert(Remark::new(&path, text));
            }
            return Value::Nil;
        }
        // Releases differ in how they merge it, and in whether they fill in its variables.
        let judged = verdict.and_then(|verdict| verdict.role_options(&scope.names[0]));
        let options = judged.cloned().unwrap_or_else(|| self.expanded(scope, &path));
        let Err(error) = role::check(&options) else {
            return if options.is_map() { options } else { Value::Nil };
        };
        let prefix = format!("{}.{}.", path[0], path[1]);
        for Remark { path: found, text } in error.problems {
            let key = found.strip_prefix(&prefix).and_then(|rest| rest.split('.').next());
            let origin = scope.origin(&[&path[..], key.as_slice()].concat());
            self.problems.insert(Remark::new(&join(&origin, &found), text));
        }
        Value::Nil
    }

    /// Makes a remark point into the file.
    fn relocate(&self, remark: Remark) -> Remark {
        let moved = self.origins.iter().find_map(|(path, origin)| {
            let rest = remark.path.strip_prefix(path)?;
            (rest.is_empty() || rest.starts_with('.')).then(|| format!("{origin}{rest}"))
        });
        let path = match moved {
            Some(path) => path,
            None if remark.path == "sharding" => "groups".to_owned(),
            None => format!("sharding.{}", remark.path),
        };
        Remark { path, ..remark }
    }
}

pub fn derive(scopes: &[Scope], verdict: Option<&Verdict>) -> Result<Parsed, ConfigError> {
    let mut derivation = Derivation::default();
    let storages: Vec<_> = scopes.iter().filter(|scope| scope.has_role("storage")).collect();
    let Some(first) = storages.first() else {
        let text = "no replicaset has 'storage' among its sharding.roles";
        let problems = vec![Remark::new("groups", text)];
        return Err(ConfigError { problems, warnings: Vec::new() });
    };
    let mut root = match verdict.and_then(Verdict::root_options) {
        Some(options) => options.clone(),
        None => derivation.root_options(first),
    };
    let in_force = derivation.role_options(first, verdict);
    let sorted = |options: &Value| {
        let pairs = options.as_map().into_iter().flatten();
        pairs.map(|(key, value)| format!("{key}={value}")).collect::<BTreeSet<_>>()
    };
    let mut dissenter = None;
    for scope in scopes {
        let options = derivation.role_options(scope, verdict);
        if scope.has_role("storage") && sorted(&options) != sorted(&in_force) {
            dissenter = dissenter.or(Some(scope));
        }
    }
    if let Some(scope) = dissenter.filter(|_| derivation.problems.is_empty()) {
        let (role, name) = (role::NAME, shown(&first.names[0]));
        let text = format!("has other options of {role} than {name}, whose options are used here");
        derivation.warnings.insert(Remark::new(&scope.path(0), text));
    }
    merge(&mut root, &in_force);
    let replicasets = storages.chunk_by(|a, b| a.names[1..] == b.names[1..]);
    let sharding = replicasets.map(|members| derivation.replicaset(members)).collect();
    merge(&mut root, &table([("sharding", Value::Map(sharding))]));

    let (parsed, problems, warnings) = match config::parse(&root) {
        Ok(parsed) => (Some(parsed.clone()), Vec::new(), parsed.warnings),
        Err(ConfigError { problems, warnings }) => (None, problems, warnings),
    };
    let all = |parsers: Vec<Remark>, own: &BTreeSet<Remark>| -> Vec<_> {
        let relocated = parsers.into_iter().map(|remark| derivation.relocate(remark));
        relocated.chain(own.iter().cloned()).collect()
    };
    let (problems, warnings) =
        (all(problems, &derivation.problems), all(warnings, &derivation.warnings));
    match parsed {
        Some(parsed) if problems.is_empty() => Ok(Parsed { warnings, ..parsed }),
        _ => Err(ConfigError { problems, warnings }),
    }
}
