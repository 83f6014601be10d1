//! A master that a new config replaces lets its writes and map-reduce calls end, and its successor
//! receive them.

use std::rc::Rc;
use std::time::Duration;

use crate::protocol::error::Result;
use crate::protocol::time::Instant;
use crate::protocol::wait::Wait;
use crate::storage::context::Context;
use crate::storage::host::Host;
use crate::storage::reads::turns::Turns;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;

pub struct Resignation<H: Host> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    replicas: Rc<Replicas<H>>,
    turns: Rc<Turns<H>>,
}

impl<H: Host> Resignation<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        replicas: &Rc<Replicas<H>>,
        turns: &Rc<Turns<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            replicas: replicas.clone(),
            turns: turns.clone(),
        })
    }

    /// Leaves the instance read-only, and refusing writes until `end_resignation`.
    pub async fn resign(&self, timeout: Duration) -> Result {
        let deadline = self.host.after(timeout);
        self.role.set_resigning(true);
        self.await_calls(deadline).await;
        self.host.set_read_only(true).await?;
        // The successor catches up by itself with what does not arrive in time.
        _ = self.replicas.sync(deadline - self.host.now()).await;
        Ok(())
    }

    /// Whether the writes and map-reduce calls under way have ended in time.
    pub async fn await_calls(&self, deadline: Instant) -> bool {
        self.host.until(&self.context.changed, deadline, || !self.host.has_write_references()).await
            && self.turns.await_no_references(deadline).await
    }

    pub fn end_resignation(&self) {
        self.role.set_resigning(false);
    }
}
