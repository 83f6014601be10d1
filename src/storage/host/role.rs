//! Who is master, and the means of changing that.

use serde::{Deserialize, Serialize};

use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::Result;
use crate::protocol::wire::Life;
use crate::storage::host::Tasks;

/// What users' calls need to know without asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct RoleState {
    /// What routers are told.
    pub says_master: bool,
    /// It is writable, and has yet to catch up. Writes that take no reference must be kept out.
    pub is_taking_over: bool,
    pub takes_writes: bool,
    /// Somebody waits for the writes under way, so the end of each must be announced.
    pub is_draining: bool,
    pub life: Life,
}

/// The standing of an elected leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Election {
    pub term: u64,
    /// A change that so many instances have, the leader among them, is on every later leader.
    pub quorum: usize,
}

/// This instance's part in Tarantool's elections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Candidacy {
    Off,
    Voter,
    Follower,
    Leader,
}

/// This instance's role in Tarantool.
#[allow(async_fn_in_trait)]
pub trait RoleControl: Tasks {
    /// Tells calls, routers and the guard on the sharded spaces what this instance is now.
    fn publish(&self, role_state: RoleState);
    /// The master of a replicaset as far as it is known. Asking starts the search for it.
    fn master_of(&self, replicaset: &ReplicasetId) -> Option<InstanceId>;
    /// The election term, where the unconfirmed changes of a deposed leader never apply.
    fn term(&self) -> Option<u64>;
    /// Present there on the leader.
    fn election(&self) -> Option<Election>;
    /// This instance's part in elections, by its own settings and state.
    fn candidacy(&self) -> Candidacy;
    /// The other instance that Tarantool takes for the leader of the present term.
    fn leader(&self) -> Option<InstanceId>;
    /// Whether Tarantool would have this instance stand for election by itself, and take writes if
    /// it won.
    fn is_candidate(&self) -> bool;
    /// Whether a client's request is being worked on, other than a wait for news of the role.
    fn has_requests(&self) -> bool;
    /// Whether the cluster config, if it were reloaded now, would make this instance writable.
    async fn is_appointed(&self) -> Result<bool>;
    /// In an auto replicaset, this and `promote` call `set_master` before they return.
    async fn set_read_only(&self, is_read_only: bool) -> Result;
    /// Makes this instance writable, by an election if need be. After an error it is not.
    async fn promote(&self) -> Result;
    /// Stands for election in a new term, whoever leads now. It fails unless this instance wins.
    async fn ask_for_election(&self) -> Result;
}
