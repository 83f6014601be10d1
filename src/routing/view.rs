//! What is known of one replicaset at one moment. A view is replaced whole, never edited.

use serde::{Deserialize, Serialize};

use crate::config::InstanceId;
use crate::protocol::wire::Life;

/// Why an instance cannot serve. The text completes a sentence that begins with its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{text}")]
pub struct Trouble {
    pub kind: TroubleKind,
    pub text: String,
    /// Present if the instance lacks the name that the config gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong_name: Option<WrongName>,
    /// Its machine has answered that nothing listens at its address.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_refused: bool,
}

/// What an instance said of itself when it last answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastWord {
    pub term: u64,
    pub life: Life,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct WrongName {
    /// Absent if it has none.
    pub found: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TroubleKind {
    /// No connection can be made, or it broke.
    Unreachable,
    /// It does not answer in time.
    Silent,
    /// It rejects the user or the password.
    Denied,
    /// Another instance answers at its address.
    Identity,
    /// What answers is not Tarantool's binary protocol.
    Protocol,
    /// It is connected, but its storage does not take calls.
    Disabled,
}

impl Trouble {
    pub fn new(kind: TroubleKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into(), wrong_name: None, is_refused: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct InstanceView {
    pub is_connected: bool,
    /// Absent both when all is well and before the first attempt ends.
    pub trouble: Option<Trouble>,
    /// What it last said of itself.
    pub is_master: bool,
    pub is_taking_over: bool,
    /// The number of the switchover in which it is handing the role over.
    pub switchover: Option<u64>,
    /// The instance that it has handed the role over to.
    pub successor: Option<InstanceId>,
    /// Present while it is connected, if it is one that announces its own stop.
    pub life: Option<Life>,
    /// It outlasts the connection.
    pub last_word: Option<LastWord>,
    /// It runs this implementation, and so understands its extra sub-commands.
    pub is_ours: bool,
    /// It serves `call_on_rows`.
    pub has_row_calls: bool,
    /// It serves `store_bucket_count`, and has no count stored.
    pub lacks_count: bool,
    /// Further behind its master than `failover_replica_lag_limit`.
    pub is_lagging: bool,
    /// `failover_sequential_fail_count` calls timed out since it last answered a check.
    pub is_slow: bool,
    /// From our storages: the count in their config, and the highest bucket that they hold.
    pub bucket_count: Option<u32>,
    pub highest_bucket: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ReplicasetView {
    pub master: Option<InstanceId>,
    pub rivals: Vec<InstanceId>,
    pub instances: Vec<(InstanceId, InstanceView)>,
    /// Connected instances in the order to try them for a read.
    pub readers: Vec<InstanceId>,
    /// How many of `readers`, from the first, are in good health.
    pub healthy_readers: usize,
    /// How many, from the first, are as healthy as the first. They share balanced reads.
    pub fittest_readers: usize,
    /// Who would be the first reader if all were well.
    pub best_reader: Option<InstanceId>,
}

impl InstanceView {
    /// 0 is healthy. The others are a last resort, in this order.
    fn health(&self) -> u8 {
        match self {
            Self { life: Some(life), .. } if *life != Life::Running => 4,
            Self { trouble: Some(_), .. } => 3,
            Self { is_slow: true, .. } => 2,
            Self { is_lagging: true, .. } => 1,
            _ => 0,
        }
    }
}

impl ReplicasetView {
    /// `instances` come with their distance from this router.
    pub fn new(
        master: Option<InstanceId>,
        rivals: Vec<InstanceId>,
        mut instances: Vec<(InstanceId, InstanceView, f64)>,
    ) -> Self {
        // The nearest first; among equals the master, whose data is newest.
        let is_replica = |id: &InstanceId| Some(id) != master.as_ref();
        instances.sort_by(|a, b| a.2.total_cmp(&b.2).then(is_replica(&a.0).cmp(&is_replica(&b.0))));
        let mut readers: Vec<_> = instances.iter().filter(|(_, i, _)| i.is_connected).collect();
        readers.sort_by_key(|(_, instance, _)| instance.health());
        let best = readers.first().map(|(_, instance, _)| instance.health());
        Self {
            fittest_readers: readers.iter().filter(|(_, i, _)| Some(i.health()) == best).count(),
            healthy_readers: readers.iter().filter(|(_, i, _)| i.health() == 0).count(),
            readers: readers.iter().map(|(id, ..)| id.clone()).collect(),
            best_reader: instances.first().map(|(id, ..)| id.clone()),
            instances: instances.into_iter().map(|(id, instance, _)| (id, instance)).collect(),
            master,
            rivals,
        }
    }
}
