//! An alert: what is wrong, where, and what to do next. docs/runbook.md explains each.

use std::fmt::Display;

use serde::Serialize;

use crate::config::{InstanceId, ReplicasetId};

macro_rules! names {
    ($($name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        pub enum Name {
            $($name,)*
        }

        impl Name {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

names! {
    // Causes come before their effects, and alerts are listed in this order.
    AuthenticationFailed,
    IdentityMismatch,
    UnreachableInstance,
    StorageIsDisabled,
    ConfigDrift,
    SchemaDrift,
    MissingMaster,
    MultipleMasters,
    InstancesDiverged,
    UnreplicatedWrites,
    BrokenReplication,
    MasterNotSynced,
    RestorePending,
    BucketsUnverified,
    StaleBuckets,
    NotBootstrapped,
    WrongBucketTotal,
    LowMemory,
    NoRebalancer,
    MultipleRebalancers,
    SizesUnknown,
    NoRoom,
    IdleReference,
    RebalancingBlocked,
    DrainBlocked,
    BucketGcError,
    LateWrites,
    // Those of an audit come last.
    DoubledBuckets,
    LostBuckets,
    StuckTransfer,
    StrayBuckets,
    StrayRows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Warning,
    /// Calls fail, or data is at risk.
    Critical,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Alert {
    pub name: Name,
    pub severity: Severity,
    pub message: String,
    pub advice: String,
    pub replicaset: Option<ReplicasetId>,
    pub instances: Vec<InstanceId>,
}

impl Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Display for Severity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Name {
    pub fn severity(self) -> Severity {
        use Name::*;
        match self {
            MissingMaster | MultipleMasters | NotBootstrapped | WrongBucketTotal
            | InstancesDiverged | UnreplicatedWrites | DoubledBuckets | LostBuckets
            | RestorePending | StaleBuckets => Severity::Critical,
            _ => Severity::Warning,
        }
    }

    /// It does not take `vshard doctor` to find.
    pub fn is_of_status(self) -> bool {
        self <= Self::LostBuckets
    }

    /// `vshard doctor` looks for it.
    pub fn is_of_audit(self) -> bool {
        self >= Self::DoubledBuckets
    }
}

impl Alert {
    pub fn new(name: Name, message: impl Into<String>, advice: impl Into<String>) -> Self {
        let severity = name.severity();
        let (message, advice) = (message.into(), advice.into());
        Self { name, severity, message, advice, replicaset: None, instances: Vec::new() }
    }

    pub fn at(self, replicaset: &ReplicasetId) -> Self {
        Self { replicaset: Some(replicaset.clone()), ..self }
    }

    pub fn about<'a>(self, instances: impl IntoIterator<Item = &'a InstanceId>) -> Self {
        Self { instances: instances.into_iter().cloned().collect(), ..self }
    }
}

/// How many items a message names before it only counts.
pub const NAMED: usize = 10;

/// The first few of `items`, and how many more there are among `total`.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, total: usize, gap: &str) -> String {
    let named: Vec<_> = items.into_iter().take(NAMED).map(|item| item.to_string()).collect();
    match total.saturating_sub(named.len()) {
        0 => named.join(gap),
        more => format!("{} and {more} more", named.join(gap)),
    }
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    some_of(&items, items.len(), ", ")
}

/// "1 bucket", "2 buckets".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
