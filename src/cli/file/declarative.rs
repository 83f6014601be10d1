//! Derives from a Tarantool 3 cluster config the sharding config that Tarantool would.

use rmpv::Value;
use vshard::config::{self, Address, ConfigError, Parsed, Remark, Uri};
use vshard::text::printable;

/// Options of the `sharding` section that are about one replicaset or instance.
const LOCAL_OPTIONS: [&str; 4] = ["roles", "lock", "weight", "zone"];

pub fn is_cluster_config(tree: &Value) -> bool {
    tree["groups"].is_map()
}

fn entries(table: &Value) -> impl Iterator<Item = (String, &Value)> {
    let name = |key: &Value| key.as_str().map_or_else(|| key.to_string(), str::to_owned);
    table.as_map().into_iter().flatten().map(move |(key, value)| (name(key), value))
}

fn table<const N: usize>(options: [(&str, Value); N]) -> Vec<(Value, Value)> {
    options.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// One instance's view of the file.
struct Scope<'a> {
    /// Its own section, its replicaset's, its group's, and the global one.
    sections: [&'a Value; 4],
    names: [&'a str; 3],
}

impl Scope<'_> {
    /// The innermost value of an option.
    fn get(&self, path: &[&str]) -> &Value {
        let mut values = self.sections.iter().map(|s| path.iter().fold(*s, |v, key| &v[*key]));
        values.find(|value| !value.is_nil()).unwrap_or(&Value::Nil)
    }

    fn has_role(&self, role: &str) -> bool {
        let roles = self.get(&["sharding", "roles"]).as_array();
        roles.is_some_and(|roles| roles.iter().any(|given| given.as_str() == Some(role)))
    }

    fn variable(&self, name: &str) -> Result<String, String> {
        let builtin = ["instance_name", "replicaset_name", "group_name"];
        if let Some(level) = builtin.iter().position(|known| *known == name) {
            return Ok(self.names[level].to_owned());
        }
        let key = name.strip_prefix("context.").unwrap_or_default();
        let field = |field| self.get(&["config", "context", key, field]);
        let failure = |what: &str, error: &dyn std::fmt::Display| {
            printable(format!("config.context.{key} comes from {what}: {error}"))
        };
        let value = match (field("from").as_str(), field("env").as_str(), field("file").as_str()) {
            (Some("env"), Some(variable), _) => std::env::var(variable)
                .map_err(|_| failure(&format!("${variable}"), &"it is not set"))?,
            (Some("file"), _, Some(file)) => {
                let directory = self.get(&["process", "work_dir"]).as_str().unwrap_or(".");
                super::read_bytes(&std::path::Path::new(directory).join(file))
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                    .map_err(|error| failure(file, &error))?
            }
            _ => return Err("has a {{ variable }} that nothing defines".to_owned()),
        };
        let is_stripped = field("rstrip").as_bool() == Some(true);
        Ok(if is_stripped { value.trim_end().to_owned() } else { value })
    }

    /// Fills in each `{{ variable }}` of a string.
    fn expand(&self, value: &Value) -> Result<Value, String> {
        let Some(mut rest) = value.as_str() else { return Ok(value.clone()) };
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("{{")
            && let Some((name, after)) = after.split_once("}}")
        {
            text = text + before + &self.variable(name.trim())?;
            rest = after;
        }
        Ok((text + rest).into())
    }

    /// The first address of `iproto.listen` that a client can connect to, with its parameters.
    fn listening(&self) -> Result<(Value, Value), String> {
        for listener in self.get(&["iproto", "listen"]).as_array().into_iter().flatten() {
            let uri = self.expand(&listener["uri"])?;
            let is_wildcard = match Uri::from_value(&uri).map(|uri| uri.address) {
                Ok(Address::Tcp { host, port }) => {
                    port == 0 || matches!(host.as_deref(), Some("0.0.0.0" | "::"))
                }
                _ => false,
            };
            if !is_wildcard {
                return Ok((uri, listener["params"].clone()));
            }
        }
        Err("has no address to connect to, in iproto.advertise or iproto.listen".to_owned())
    }

    fn uri(&self) -> Result<Value, String> {
        let is_dedicated = !self.get(&["iproto", "advertise", "sharding"]).is_nil();
        let kind = if is_dedicated { "sharding" } else { "peer" };
        let advertised = |field| self.expand(self.get(&["iproto", "advertise", kind, field]));
        let (uri, params) = match advertised("uri")? {
            Value::Nil => self.listening()?,
            uri => (uri, advertised("params")?),
        };
        let (login, mut password) = (advertised("login")?, advertised("password")?);
        if let Some(user) = login.as_str().filter(|user| *user != "guest" && password.is_nil()) {
            if self.get(&["credentials", "users", user]).is_nil() {
                return Err(format!("its user '{}' is not in credentials.users", printable(user)));
            }
            password = self.expand(self.get(&["credentials", "users", user, "password"]))?;
        }
        let parts = [("uri", uri), ("params", params), ("login", login), ("password", password)];
        Ok(Value::Map(table(parts)))
    }
}

#[derive(Default)]
struct Derivation {
    problems: Vec<Remark>,
    /// Paths in the derived config, and where in the file each comes from.
    origins: Vec<(String, String)>,
}

impl Derivation {
    fn replicaset(&mut self, outer: [&Value; 3], name: &str, group: &str) -> Option<Value> {
        let origin = printable(format!("groups.{group}.replicasets.{name}"));
        let path = printable(format!("sharding.{name}"));
        let (mut options, mut replicas) = (None, Vec::new());
        for (instance, section) in entries(&outer[0]["instances"]) {
            let sections = [section, outer[0], outer[1], outer[2]];
            let scope = Scope { sections, names: [&instance, name, group] };
            if !scope.has_role("storage") {
                continue;
            }
            let shown = printable(&instance);
            let origin = format!("{origin}.instances.{shown}");
            match scope.uri() {
                Ok(uri) => {
                    let uuid = scope.get(&["database", "instance_uuid"]).clone();
                    let options = table([("uri", uri), ("uuid", uuid)]);
                    replicas.push(((*instance).into(), Value::Map(options)));
                }
                Err(text) => self.problems.push(Remark::new(&origin, text)),
            }
            self.origins.push((format!("{path}.replicas.{shown}"), origin));
            options.get_or_insert_with(|| {
                table([
                    ("master", "auto".into()),
                    ("uuid", scope.get(&["database", "replicaset_uuid"]).clone()),
                    ("weight", scope.get(&["sharding", "weight"]).clone()),
                    ("lock", scope.get(&["sharding", "lock"]).clone()),
                    (
                        "rebalancer",
                        if scope.has_role("rebalancer") { true.into() } else { Value::Nil },
                    ),
                ])
            });
        }
        let mut options = options?;
        options.push(("replicas".into(), Value::Map(replicas)));
        self.origins.push((format!("{path}.rebalancer"), format!("{origin}.sharding.roles")));
        self.origins.push((path, format!("{origin}.sharding")));
        Some(Value::Map(options))
    }

    /// Makes remarks point into the file.
    fn relocate(&self, remarks: &mut [Remark]) {
        for remark in remarks {
            let moved = self.origins.iter().find_map(|(path, origin)| {
                let rest = remark.path.strip_prefix(path)?;
                (rest.is_empty() || rest.starts_with('.')).then(|| format!("{origin}{rest}"))
            });
            remark.path = match moved {
                Some(path) => path,
                None if remark.path == "sharding" => "groups".to_owned(),
                None => format!("sharding.{}", remark.path),
            };
        }
    }
}

pub fn parse(tree: &Value) -> Result<Parsed, ConfigError> {
    let mut derivation = Derivation::default();
    let mut sharding = Vec::new();
    for (group_name, group) in entries(&tree["groups"]) {
        for (name, section) in entries(&group["replicasets"]) {
            let replicaset = derivation.replicaset([section, group, tree], &name, &group_name);
            sharding.extend(replicaset.map(|replicaset| (name.into(), replicaset)));
        }
    }
    if sharding.is_empty() {
        let text = "no replicaset has 'storage' among its sharding.roles";
        derivation.problems.push(Remark::new("groups", text));
    }
    let mut root =
        table([("sharding", Value::Map(sharding)), ("identification_mode", "name_as_key".into())]);
    let global = entries(&tree["sharding"]).filter(|(name, _)| !LOCAL_OPTIONS.contains(&&**name));
    root.extend(global.map(|(name, value)| (name.into(), value.clone())));

    let (parsed, mut problems, mut warnings) = match config::parse(&Value::Map(root)) {
        Ok(mut parsed) => {
            let warnings = std::mem::take(&mut parsed.warnings);
            (Some(parsed), Vec::new(), warnings)
        }
        Err(ConfigError { problems, warnings }) => (None, problems, warnings),
    };
    derivation.relocate(&mut problems);
    derivation.relocate(&mut warnings);
    problems.append(&mut derivation.problems);
    if !tree["conditional"].is_nil() {
        warnings.push(Remark::new("conditional", "is not read, since it depends on the version"));
    }
    match parsed {
        Some(parsed) if problems.is_empty() => Ok(Parsed { warnings, ..parsed }),
        _ => Err(ConfigError { problems, warnings }),
    }
}
