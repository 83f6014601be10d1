//! The other instances of this replicaset, as replication shows them.

use serde::Deserialize;

use crate::config::InstanceId;
use crate::protocol::error::Result;
use crate::protocol::time::Instant;
use crate::protocol::vclock::Vclock;
use crate::routing::view::LastWord;
use crate::storage::host::Tasks;

/// The replication from another instance to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Flowing,
    /// There is none now, and it may come back by itself.
    Absent,
    /// It has failed for good, as on a conflict.
    Stopped,
}

/// How this instance's connection to another has been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Loss {
    /// The latest attempt to connect again was refused, and did not merely go unanswered.
    pub is_refused: bool,
    pub last_word: LastWord,
}

/// Positions in replication, and who is within its reach.
#[allow(async_fn_in_trait)]
pub trait Replication: Tasks {
    /// This instance's component of a vclock.
    fn number(&self) -> u32;
    /// It leaves out what is on its way to the log.
    fn vclock(&self) -> Vclock;
    /// Returns once `vclock` covers what was on its way to the log at the call.
    async fn flush_log(&self) -> Result;
    /// Returns when a vclock here may have grown, and at the deadline at the latest.
    async fn progress(&self, deadline: Instant);
    /// The state of the replication from that instance to this one.
    fn stream(&self, instance: &InstanceId) -> Stream;
    /// Whether the changes of the instance with that number arrive here, by any way.
    fn is_following(&self, number: u32) -> bool;
    /// What each member that may be this instance has confirmed; `None` for one that does not
    /// receive changes from here. An instance that is no member cannot become master as it is.
    fn confirmations(&self, instance: &InstanceId) -> Vec<Option<Vclock>>;
    /// The instances that have joined this replicaset, whatever the config lists.
    fn member_count(&self) -> usize;
    /// An instance of this replicaset that can never become master.
    fn is_anonymous(&self, instance: &InstanceId) -> bool;
    /// An instance of this replicaset that has been tried, and is out of reach.
    fn is_down(&self, instance: &InstanceId) -> bool;
    /// Present if such an instance has answered before, and is one that announces its own stop.
    fn loss(&self, instance: &InstanceId) -> Option<Loss>;

    /// How many changes of other instances have been applied here.
    fn foreign_changes(&self) -> u64 {
        let vclock = self.vclock();
        vclock.sum() - vclock.get(self.number())
    }
}
