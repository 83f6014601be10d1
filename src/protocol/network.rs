//! Time and the other instances, as a protocol sees them.

use std::fmt::Display;
use std::pin::Pin;

use serde::{Deserialize, Serialize};

use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Error, Result};
use crate::protocol::time::Instant;
use crate::protocol::wire::Command;

/// A connection to this instance, as Tarantool numbers them.
pub type Session = u64;

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// What runs at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Ours,
    Upstream,
    /// An upstream release that does not know `readonly`.
    Old,
}

/// One connection to one instance.
pub trait Link: Clone + 'static {
    fn instance(&self) -> InstanceId;
    /// How messages name the instance.
    fn label(&self) -> String;
    fn kind(&self) -> Option<Kind>;
    fn set_kind(&self, kind: Kind);
    fn is_ours(&self) -> bool {
        self.kind() == Some(Kind::Ours)
    }
    /// Starts a ping, and says whether an earlier one went unanswered.
    fn probe(&self) -> bool;
    /// The request is queued at once. Dropping the future withdraws it, if it has not left.
    fn ask<C: Command>(&self, command: C) -> impl Future<Output = Result<C::Answer>> + 'static;
    /// Like `ask`, where nobody waits for the answer.
    fn tell<C: Command>(&self, command: C);
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warn,
}

/// Time and the other instances: all that a router's side of a protocol needs.
#[allow(async_fn_in_trait)]
pub trait Network: Sized + 'static {
    type Link: Link;

    fn now(&self) -> Instant;
    /// Always yields, even if the time has passed.
    async fn sleep_until(&self, time: Instant);
    /// An open link to an instance, by default to the master once one is known.
    async fn connect(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<Self::Link>;
    /// Has the search for a master ask every instance again.
    fn recheck(&self, replicaset: &ReplicasetId);
    fn describe(&self, error: &Error) -> String;
    /// Each `%s` takes one subject. Lines are rationed by their format and first subject.
    fn log(&self, level: Level, format: &'static str, subjects: &[&dyn Display]);
}
