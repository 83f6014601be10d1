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
    /// A peer that does not tell this may stop with no warning.
    pub life: Option<Life>,
}

/// How far an instance has got with stopping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Life {
    #[default]
    Running,
    /// It has been told to stop. It begins no transfer, and reads avoid it.
    Stopping,
    /// Nobody is to send it more calls.
    Closing,
    /// It refuses users' calls.
    Closed,
}

/// What a follower knows of the elected leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaderReport {
    /// For all that this follower can tell, the leader of the asker's term is gone.
    pub has_lost_it: bool,
    /// It may ask for an election itself.
    pub may_stand: bool,
    /// It has asked in that term.
    pub has_asked: bool,
    pub vclock: Vclock,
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
