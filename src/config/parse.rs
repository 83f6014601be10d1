//! The options of a config, their defaults, and the rules that span several of them.

use std::collections::{BTreeMap, HashMap};

use rmpv::Value;
use uuid::Uuid;

use super::reader::{
    COUNT, ConfigError, FLAG, Kind, LABEL, NON_NEGATIVE, POSITIVE, Remark, Remarks, TEXT, Table,
    shown, variant, whole,
};
use super::{
    Address, Config, Endpoint, Failover, FailoverMode, IdentificationMode, Instance, InstanceId,
    MasterMode, Replicaset, ReplicasetId, ShardIndex, Uri,
};
use crate::limits;

#[derive(Clone, Debug)]
pub struct Parsed {
    pub config: Config,
    pub warnings: Vec<Remark>,
    /// Root keys that are not ours, and so belong to `box.cfg`.
    pub box_keys: Vec<String>,
    /// The same for each instance that has any.
    pub instance_box_keys: BTreeMap<InstanceId, Vec<String>>,
}

const WEIGHT: Kind<f64> = Kind {
    allowed: "a finite number, 0 or more",
    read: |value| (NON_NEGATIVE.read)(value).filter(|weight| weight.is_finite()),
};
const LIFETIME: Kind<f64> = Kind {
    allowed: "a number of seconds above 0, and at most a week",
    read: |value| (POSITIVE.read)(value).filter(|seconds| *seconds <= limits::KEY_SECONDS),
};
const AUTO: Kind<()> =
    Kind { allowed: "'auto'", read: |value| (value.as_str() == Some("auto")).then_some(()) };
const FAILOVER_MODE: Kind<FailoverMode> =
    Kind { allowed: "'off', 'manual', 'election' or 'supervised'", read: variant };
const UUID: Kind<Uuid> = Kind { allowed: "a UUID", read: |value| value.as_str()?.parse().ok() };
const SHARD_INDEX: Kind<ShardIndex> = Kind {
    allowed: "an index name or number",
    read: |value| match value.as_str() {
        Some(name) => (!name.is_empty()).then(|| ShardIndex::Name(name.to_owned())),
        None => whole(value).map(ShardIndex::Id),
    },
};

/// Checks a whole config, and reports all that is wrong with it at once.
pub fn parse(value: &Value) -> Result<Parsed, ConfigError> {
    let remarks = Remarks::default();
    let parsed = Table::open(String::new(), value, &remarks).map(|mut root| {
        if root.raw("sharding").is_none() {
            root.refuse("sharding", format!("must be specified{}", misplacement(&root)));
        }
        let parsed = read_root(&mut root);
        Parsed { box_keys: box_keys(&root), ..parsed }
    });
    let (problems, warnings) = (remarks.problems.take(), remarks.warnings.take());
    match parsed {
        Some(parsed) if problems.is_empty() => Ok(Parsed { warnings, ..parsed }),
        _ => Err(ConfigError { problems, warnings }),
    }
}

/// Where the replicasets are, in a table that has them at the wrong level. It ends a sentence.
fn misplacement(root: &Table) -> String {
    let having = |key: &str| root.entries().iter().find(|(_, value)| !value[key].is_nil());
    if let Some((key, _)) = having("sharding") {
        format!(", and is inside '{}'. Give that inner table itself as the config", shown(key))
    } else if let Some((key, _)) = having("replicas") {
        format!(". '{}' looks like a replicaset, and those belong inside 'sharding'", shown(key))
    } else {
        String::new()
    }
}

fn choice<T>(table: &mut Table, key: &'static str, allowed: &'static str) -> T
where
    T: serde::de::DeserializeOwned + Default,
{
    table.get(key, &Kind { allowed, read: variant }).unwrap_or_default()
}

fn count_up_to(table: &mut Table, key: &'static str, most: u32) -> Option<u32> {
    let count = table.get(key, &COUNT)?;
    if count > most {
        table.refuse(key, format!("found {count}, expected a whole number from 1 to {most}"));
    }
    Some(count)
}

/// An option that is read here can be given through the role `roles.vshard` too.
pub(super) fn read_root(root: &mut Table) -> Parsed {
    let identification_mode = choice(root, "identification_mode", "'uuid_as_key' or 'name_as_key'");
    let mut topology = Topology {
        names_are_keys: identification_mode == IdentificationMode::NameAsKey,
        distances: read_distances(root),
        ..Topology::default()
    };
    let config = Config {
        sharding: topology.read_sharding(root),
        bucket_count: count_up_to(root, "bucket_count", limits::BUCKET_COUNT).unwrap_or(3000),
        shard_index: (root.get("shard_index", &SHARD_INDEX))
            .unwrap_or_else(|| ShardIndex::Name("bucket_id".to_owned())),
        rebalancer_mode: choice(root, "rebalancer_mode", "'auto', 'manual' or 'off'"),
        rebalancer_balance_by: choice(root, "rebalancer_balance_by", "'buckets' or 'bytes'"),
        rebalancer_disbalance_threshold: (root
            .get("rebalancer_disbalance_threshold", &NON_NEGATIVE))
        .unwrap_or(1.0),
        rebalancer_max_sending: count_up_to(
            root,
            "rebalancer_max_sending",
            limits::SENDING_BUCKETS,
        )
        .unwrap_or(limits::SENDING_BUCKETS),
        rebalancer_max_receiving: root.get("rebalancer_max_receiving", &COUNT).unwrap_or(100),
        rebalancer_bucket_send_timeout: root.get("rebalancer_bucket_send_timeout", &POSITIVE),
        rebalancer_max_bytes_per_second: root.get("rebalancer_max_bytes_per_second", &POSITIVE),
        sync_timeout: root.get("sync_timeout", &NON_NEGATIVE).unwrap_or(1.0),
        master_catch_up_timeout: root.get("master_catch_up_timeout", &NON_NEGATIVE).unwrap_or(10.0),
        shutdown_switchover: root.get("shutdown_switchover", &FLAG).unwrap_or(true),
        quick_election: root.get("quick_election", &FLAG).unwrap_or(true),
        crud_retry: root.get("crud_retry", &FLAG).unwrap_or(false),
        idempotency_key_lifetime: root.get("idempotency_key_lifetime", &LIFETIME).unwrap_or(600.0),
        slow_call_threshold: root.get("slow_call_threshold", &POSITIVE).unwrap_or(1.0),
        connection_outdate_delay: root.get("connection_outdate_delay", &NON_NEGATIVE),
        connection_fetch_schema: root.get("connection_fetch_schema", &FLAG).unwrap_or(true),
        failover: Failover {
            ping_timeout: root.get("failover_ping_timeout", &POSITIVE).unwrap_or(5.0),
            interval: root.get("failover_interval", &POSITIVE).unwrap_or(1.0),
            sequential_fail_count: root.get("failover_sequential_fail_count", &COUNT).unwrap_or(3),
            replica_lag_limit: root.get("failover_replica_lag_limit", &POSITIVE).unwrap_or(30.0),
        },
        discovery_mode: choice(root, "discovery_mode", "'on', 'off' or 'once'"),
        sched_ref_quota: root.get("sched_ref_quota", &NON_NEGATIVE).unwrap_or(300.0),
        sched_move_quota: root.get("sched_move_quota", &NON_NEGATIVE).unwrap_or(1.0),
        box_cfg_mode: choice(root, "box_cfg_mode", "'auto' or 'manual'"),
        schema_management_mode: choice(root, "schema_management_mode", "'auto' or 'manual_access'"),
        identification_mode,
    };
    for key in ["collect_bucket_garbage_interval", "collect_lua_garbage"] {
        if root.raw(key).is_some() {
            root.warn(key, "is deprecated and has no effect");
        }
    }
    Parsed {
        config,
        warnings: Vec::new(),
        box_keys: Vec::new(),
        instance_box_keys: topology.box_keys,
    }
}

fn box_keys(table: &Table) -> Vec<String> {
    let mut keys = Vec::new();
    for (key, meant) in table.unknown_keys() {
        if let Some(meant) = meant {
            table.warn(key, format!("is unknown and goes to box.cfg; did you mean '{meant}'?"));
        }
        keys.push(key.to_owned());
    }
    keys
}

/// The distance from the router's own zone to each zone for which that is known.
fn read_distances(root: &mut Table) -> HashMap<String, f64> {
    let own_zone = root.get("zone", &LABEL);
    let mut distances: HashMap<_, _> = own_zone.iter().map(|zone| (zone.clone(), 0.0)).collect();
    let Some(weights) = root.raw("weights").and_then(|value| root.child("weights", value)) else {
        return distances;
    };
    for (from, row) in weights.entries() {
        let Some(row) = weights.child(from, row) else { continue };
        for (to, value) in row.entries() {
            let Some(distance) = row.convert(to, value, &NON_NEGATIVE) else { continue };
            if from == to && distance != 0.0 {
                row.refuse(to, format!("found {distance}, but a zone is at 0 from itself"));
            }
            if own_zone.as_ref() == Some(from) {
                distances.insert(to.clone(), distance);
            }
        }
    }
    distances
}

/// Reads `sharding`, remembering where each thing that must be unique was first seen.
#[derive(Default)]
struct Topology {
    names_are_keys: bool,
    distances: HashMap<String, f64>,
    box_keys: BTreeMap<InstanceId, Vec<String>>,
    rebalancer_path: Option<String>,
    id_paths: HashMap<String, String>,
    uri_paths: HashMap<String, String>,
    address_paths: HashMap<Address, String>,
    name_paths: HashMap<String, String>,
}

impl Topology {
    fn read_sharding(&mut self, root: &mut Table) -> BTreeMap<ReplicasetId, Replicaset> {
        let mut sharding = BTreeMap::new();
        let Some(table) = root.raw("sharding").and_then(|v| root.child("sharding", v)) else {
            return sharding;
        };
        for (id, value) in table.entries() {
            if let Some(replicaset) = table.child(id, value) {
                sharding.insert(id.as_str().into(), self.read_replicaset(id, replicaset));
            }
        }
        if !sharding.is_empty() && sharding.values().all(|r: &Replicaset| r.weight == 0.0) {
            table.refuse("", "at least one replicaset must have a weight above 0");
        }
        sharding
    }

    fn read_replicaset(&mut self, id: &str, mut table: Table) -> Replicaset {
        let is_auto = table.get("master", &AUTO).is_some();
        let mut replicaset = Replicaset {
            instances: BTreeMap::new(),
            uuid: self.read_identity("replicaset", id, &mut table),
            master: if is_auto { MasterMode::Auto } else { MasterMode::Fixed(None) },
            failover_mode: table.get("failover_mode", &FAILOVER_MODE),
            weight: table.get("weight", &WEIGHT).unwrap_or(1.0),
            lock: table.get("lock", &FLAG).unwrap_or(false),
            rebalancer: self.read_rebalancer(&mut table),
        };
        if let Some(members) = table.required("replicas").and_then(|v| table.child("replicas", v)) {
            for (id, value) in members.entries() {
                if let Some(instance) = members.child(id, value) {
                    self.read_instance(id, instance, &mut replicaset);
                }
            }
        }
        for (key, meant) in table.unknown_keys() {
            let hint = meant.map(|meant| format!("; did you mean '{meant}'?")).unwrap_or_default();
            table.warn(key, format!("is unknown and has no effect{hint}"));
        }
        replicaset
    }

    fn read_instance(&mut self, id: &str, mut table: Table, replicaset: &mut Replicaset) {
        match (table.get("master", &FLAG), &replicaset.master) {
            (Some(flag), MasterMode::Auto) => table.refuse(
                "master",
                format!(
                    "found {flag}, but a replicaset with master = 'auto' takes no master flags"
                ),
            ),
            (Some(true), MasterMode::Fixed(Some(first))) => table.refuse(
                "master",
                format!(
                    "a replicaset has only one master, and {} is marked already",
                    shown(first.as_str())
                ),
            ),
            (Some(true), _) => replicaset.master = MasterMode::Fixed(Some(id.into())),
            _ => {}
        }
        let rebalancer = self.read_rebalancer(&mut table);
        if rebalancer == Some(true) && replicaset.rebalancer == Some(false) {
            table.refuse("rebalancer", "found true, but its replicaset has rebalancer = false");
        }
        let uuid = self.read_identity("instance", id, &mut table);
        let name = self.read_name(id, &mut table);
        let zone = table.get("zone", &LABEL);
        let uri = self.read_uri(&mut table);
        // Its forms are those of box.cfg, which checks it.
        let has_listen = table.raw("listen").is_some();
        let is_anonymous = table.get("replication_anon", &FLAG);
        let mut keys = box_keys(&table);
        keys.extend(has_listen.then(|| "listen".to_owned()));
        keys.extend(is_anonymous.map(|_| "replication_anon".to_owned()));
        if !keys.is_empty() {
            self.box_keys.insert(id.into(), keys);
        }
        let Some(uri) = uri else { return };
        let expected_name = self.names_are_keys.then(|| id.to_owned());
        let distance = zone.and_then(|zone| self.distances.get(&zone).copied());
        let instance = Instance {
            endpoint: Endpoint {
                uri,
                uuid,
                expected_name,
                is_anonymous: is_anonymous == Some(true),
            },
            name,
            distance: distance.unwrap_or(f64::INFINITY),
            rebalancer,
        };
        replicaset.instances.insert(id.into(), instance);
    }

    fn read_rebalancer(&mut self, table: &mut Table) -> Option<bool> {
        let flag = table.get("rebalancer", &FLAG);
        if flag == Some(true)
            && let Some(first) = self.rebalancer_path.replace(table.path_of("rebalancer"))
        {
            let text = format!("found true, but only one may be true and so is {first}");
            table.refuse("rebalancer", text);
        }
        flag
    }

    fn read_identity(&mut self, what: &str, id: &str, table: &mut Table) -> Option<Uuid> {
        let (uuid, identity) = if self.names_are_keys {
            // A replicaset and an instance may share a name.
            (table.get("uuid", &UUID), format!("{what} {id}"))
        } else {
            if table.raw("uuid").is_some() {
                table.refuse("uuid", "is allowed only with identification_mode = 'name_as_key'");
            }
            let uuid = id.parse::<Uuid>().ok();
            if uuid.is_none() {
                table.warn(
                    "",
                    "the key is not a UUID; names need identification_mode = 'name_as_key'",
                );
            }
            (uuid, uuid.map_or(id.to_owned(), |uuid| uuid.to_string()))
        };
        if let Some(first) = self.id_paths.insert(identity, table.path_of("")) {
            table.refuse("", format!("duplicate id: {first} has it too"));
        }
        uuid
    }

    fn read_name(&mut self, id: &str, table: &mut Table) -> Option<String> {
        let name = table.get("name", &TEXT);
        if self.names_are_keys {
            if name.is_some() {
                table.refuse("name", "is allowed only with identification_mode = 'uuid_as_key'");
            }
            return Some(id.to_owned());
        }
        let name = name?;
        if let Some(first) = self.name_paths.insert(name.clone(), table.path_of("")) {
            table.warn("name", format!("duplicate name '{}': {first} has it too", shown(&name)));
        }
        Some(name)
    }

    fn read_uri(&mut self, table: &mut Table) -> Option<Uri> {
        let value = table.required("uri")?;
        let uri = Uri::from_value(value).map_err(|e| table.refuse("uri", e.to_string())).ok()?;
        let path = table.path_of("uri");
        let same_text = (LABEL.read)(value).and_then(|t| self.uri_paths.insert(t, path.clone()));
        let same_address = self.address_paths.insert(uri.address.clone(), path);
        if let Some(first) = same_text {
            table.refuse("uri", format!("duplicate URI {uri}: {first} has it too"));
        } else if let Some(first) = same_address {
            table.warn("uri", format!("{first} has the same address"));
        }
        Some(uri)
    }
}
