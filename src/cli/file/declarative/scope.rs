//! One instance's view of a cluster config: the options that it inherits, with variables filled in.

use rmpv::Value;
use vshard::config::{Address, Uri, label};
use vshard::text::printable;

use super::tree::{entries, join, merge, table, texts};
use crate::file::read_bytes;

pub struct Scope<'a> {
    /// Its own section, its replicaset's, its group's, and the global one.
    pub sections: [&'a Value; 4],
    /// Its own name, its replicaset's and its group's.
    pub names: [String; 3],
}

/// Every instance, by the names of its group, its replicaset and its own.
pub fn instances(tree: &Value) -> Vec<Scope<'_>> {
    let mut scopes = Vec::new();
    for (group_name, group) in entries(&tree["groups"]) {
        for (replicaset_name, replicaset) in entries(&group["replicasets"]) {
            scopes.extend(entries(&replicaset["instances"]).map(|(name, instance)| Scope {
                sections: [instance, replicaset, group, tree],
                names: [name, replicaset_name.clone(), group_name.clone()],
            }));
        }
    }
    scopes.sort_by(|a, b| a.names.iter().rev().cmp(b.names.iter().rev()));
    scopes
}

impl Scope<'_> {
    /// Where the section of this number is in the file.
    pub fn path(&self, section: usize) -> String {
        let levels = ["instances", "replicasets", "groups"].into_iter().zip(&self.names);
        let outward = levels.skip(section);
        outward.rev().fold(String::new(), |path, (list, name)| join(&join(&path, list), name))
    }

    fn values(&self, path: &[&str]) -> [&Value; 4] {
        self.sections.map(|section| path.iter().fold(section, |value, key| &value[*key]))
    }

    /// The innermost value of an option.
    pub fn get(&self, path: &[&str]) -> &Value {
        self.values(path).into_iter().find(|value| !value.is_nil()).unwrap_or(&Value::Nil)
    }

    /// A map that each section may add to.
    pub fn merged(&self, path: &[&str]) -> Value {
        let mut merged = Value::Nil;
        self.values(path).into_iter().rev().for_each(|value| merge(&mut merged, value));
        merged
    }

    /// The path of the innermost section that has the option.
    pub fn origin(&self, path: &[&str]) -> String {
        self.path(self.values(path).iter().position(|value| !value.is_nil()).unwrap_or(3))
    }

    pub fn is_anonymous(&self) -> bool {
        self.get(&["replication", "anon"]).as_bool() == Some(true)
    }

    pub fn has_role(&self, role: &str) -> bool {
        texts(self.get(&["sharding", "roles"])).any(|given| given == role)
    }

    fn variable(&self, name: &str) -> Result<String, String> {
        let builtin = ["instance_name", "replicaset_name", "group_name"];
        if let Some(level) = builtin.iter().position(|known| *known == name) {
            return Ok(self.names[level].to_owned());
        }
        let key = name.strip_prefix("context.").unwrap_or_default();
        let given = self.get(&["config", "context", key]);
        if let Some(text) = label(given).or(given.as_bool().map(|flag| flag.to_string())) {
            return Ok(text);
        }
        let field = |field| self.get(&["config", "context", key, field]);
        let failure = |what: &str, error: &dyn std::fmt::Display| {
            printable(format!("config.context.{key} comes from {what}: {error}"))
        };
        let value = match (field("from").as_str(), field("env").as_str(), field("file").as_str()) {
            (Some("env"), Some(variable), _) => std::env::var(variable)
                .map_err(|_| failure(&format!("${variable}"), &"it is not set"))?,
            (Some("file"), _, Some(file)) => {
                let directory = self.get(&["process", "work_dir"]).as_str().unwrap_or(".");
                read_bytes(&std::path::Path::new(directory).join(file))
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                    .map_err(|error| failure(file, &error))?
            }
            _ => return Err("has a {{ variable }} that nothing defines".to_owned()),
        };
        let is_stripped = field("rstrip").as_bool() == Some(true);
        Ok(if is_stripped { value.trim_end().to_owned() } else { value })
    }

    /// Fills in each `{{ variable }}` of a string, or of the strings in a map.
    pub fn expand(&self, value: &Value) -> Result<Value, String> {
        if let Value::Map(pairs) = value {
            let pairs = pairs.iter().map(|(key, item)| Ok((key.clone(), self.expand(item)?)));
            return pairs.collect::<Result<_, _>>().map(Value::Map);
        }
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

    /// Where routers and other storages reach it, in the table form.
    pub fn uri(&self) -> Result<Value, String> {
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
        Ok(table(parts))
    }
}
