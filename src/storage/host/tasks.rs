//! Fibers.

use crate::protocol::network::{Network, Task};

/// Runs tasks. Every other part of a host builds on it, and a clone is the same host.
#[allow(async_fn_in_trait)]
pub trait Tasks: Network + Clone {
    /// Runs a task in a fiber of its own, from the next yield on.
    fn spawn(&self, name: &'static str, task: Task);
    /// False inside a caller's transaction, which a yield would abort.
    fn may_wait(&self) -> bool;
}
