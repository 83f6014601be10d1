//! The cluster's config as a value in which a bad config cannot be expressed.

mod parse;
mod reader;
pub mod role;
mod uri;

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use parse::{Parsed, parse};
pub use reader::{ConfigError, Remark, closest, label, shown};
pub use uri::{Address, Password, Uri, UriError};

macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(id: &str) -> Self {
                Self(id.to_owned())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&crate::text::printable(&self.0))
            }
        }
    };
}

id_type!(
    /// A replicaset's key in `sharding`, as written. Ids compare bytewise.
    ReplicasetId
);
id_type!(
    /// An instance's key in `replicas`, as written. Ids compare bytewise.
    InstanceId
);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Config {
    pub sharding: BTreeMap<ReplicasetId, Replicaset>,
    pub bucket_count: u32,
    pub shard_index: ShardIndex,
    pub rebalancer_mode: RebalancerMode,
    pub rebalancer_balance_by: BalanceBy,
    pub rebalancer_disbalance_threshold: f64,
    pub rebalancer_max_sending: u32,
    pub rebalancer_max_receiving: u32,
    pub rebalancer_bucket_send_timeout: Option<f64>,
    /// For each source, on average.
    pub rebalancer_max_bytes_per_second: Option<f64>,
    pub sync_timeout: f64,
    /// How long a new master waits for the others' changes before it takes writes.
    pub master_catch_up_timeout: f64,
    /// An elected leader that is told to stop hands over first.
    pub shutdown_switchover: bool,
    /// A candidate asks for an election once the leader's process is known to be gone.
    pub quick_election: bool,
    /// A router gives `retry` to crud's writes of one row.
    pub crud_retry: bool,
    pub idempotency_key_lifetime: f64,
    /// A router logs the routed calls that take longer.
    pub slow_call_threshold: f64,
    pub connection_outdate_delay: Option<f64>,
    pub connection_fetch_schema: bool,
    pub failover: Failover,
    pub discovery_mode: DiscoveryMode,
    pub sched_ref_quota: f64,
    pub sched_move_quota: f64,
    pub box_cfg_mode: BoxCfgMode,
    pub schema_management_mode: SchemaManagementMode,
    pub identification_mode: IdentificationMode,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Replicaset {
    pub instances: BTreeMap<InstanceId, Instance>,
    pub uuid: Option<Uuid>,
    pub master: MasterMode,
    /// Where Tarantool's cluster config decides who is writable. Only advice depends on it.
    pub failover_mode: Option<FailoverMode>,
    pub weight: f64,
    pub lock: bool,
    pub rebalancer: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "mode", content = "id", rename_all = "snake_case")]
pub enum MasterMode {
    Auto,
    /// The instance with `master = true`, if there is one.
    Fixed(Option<InstanceId>),
}

/// `replication.failover` of a Tarantool 3 cluster config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailoverMode {
    Off,
    Manual,
    Election,
    Supervised,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Instance {
    #[serde(flatten)]
    pub endpoint: Endpoint,
    /// The key where names are keys; otherwise a label that nothing checks.
    pub name: Option<String>,
    /// How far the instance's zone is from the router's. Infinite when that is not known.
    pub distance: f64,
    pub rebalancer: Option<bool>,
}

/// Where an instance listens, and who must answer there.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Endpoint {
    pub uri: Uri,
    pub uuid: Option<Uuid>,
    #[serde(skip)]
    pub expected_name: Option<String>,
    /// An anonymous replica: Tarantool gives it no name, and it cannot become master.
    pub is_anonymous: bool,
}

/// How instances are checked. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Failover {
    pub ping_timeout: f64,
    pub interval: f64,
    pub sequential_fail_count: u32,
    pub replica_lag_limit: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ShardIndex {
    Name(String),
    Id(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RebalancerMode {
    #[default]
    Auto,
    Manual,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BalanceBy {
    #[default]
    Buckets,
    Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiscoveryMode {
    #[default]
    On,
    Off,
    Once,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BoxCfgMode {
    #[default]
    Auto,
    Manual,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaManagementMode {
    #[default]
    Auto,
    ManualAccess,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IdentificationMode {
    #[default]
    UuidAsKey,
    NameAsKey,
}

impl Config {
    /// Finds an instance by its key, or by its UUID in either case where UUIDs are keys.
    pub fn locate(&self, id: &str) -> Option<(&ReplicasetId, &InstanceId)> {
        let by_uuid = self.identification_mode == IdentificationMode::UuidAsKey;
        self.sharding.iter().find_map(|(replicaset_id, replicaset)| {
            let is_it = |key: &&InstanceId| {
                key.as_str() == id || by_uuid && key.as_str().eq_ignore_ascii_case(id)
            };
            Some((replicaset_id, replicaset.instances.keys().find(is_it)?))
        })
    }

    /// Refuses to replace `running` if that would change where stored rows belong.
    pub fn check_succeeds(&self, running: &Config) -> Result<(), ConfigError> {
        let mut problems = Vec::new();
        let mut fixed = |path: &str, old: String, new: String| {
            if old != new {
                let text = format!("cannot be reconfigured: found {new}, but it is {old}");
                problems.push(Remark::new(path, text));
            }
        };
        let (old, new) = (running.bucket_count, self.bucket_count);
        fixed("bucket_count", old.to_string(), new.to_string());
        let (old, new) = (&running.shard_index, &self.shard_index);
        fixed("shard_index", old.to_string(), new.to_string());
        if problems.is_empty() {
            return Ok(());
        }
        Err(ConfigError { problems, warnings: Vec::new() })
    }
}

impl fmt::Display for ShardIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "'{}'", crate::text::printable(name)),
            Self::Id(id) => write!(f, "{id}"),
        }
    }
}
