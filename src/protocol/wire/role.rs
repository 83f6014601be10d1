//! What an instance tells of its role and of its position in replication.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::InstanceId;
use crate::protocol::time::in_seconds;
use crate::protocol::vclock::Vclock;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InfoOptions {
    pub extended: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Brief {
    pub is_master: bool,
    /// Only our storages give this.
    pub extended: Option<Extended>,
}

impl Brief {
    pub fn is_ours(&self) -> bool {
        self.extended.as_ref().is_some_and(|extended| extended.is_taking_over.is_some())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Extended {
    /// A peer that does not tell this lacks many of our messages, and is treated as upstream's.
    pub is_taking_over: Option<bool>,
    /// The number of the switchover for which this instance has stopped saying that it is master.
    pub switchover: Option<u64>,
    /// The instance that took over in its last switchover, unless it has been master since.
    pub successor: Option<InstanceId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timeout {
    #[serde(with = "in_seconds")]
    pub timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Position {
    pub vclock: Vclock,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaPosition {
    /// Absent if the replica does not follow the asker.
    pub vclock: Option<Vclock>,
    pub is_master: bool,
    /// Its election term when it had that position.
    pub term: Option<u64>,
}
