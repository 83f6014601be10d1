//! A master that a new config replaces lets its writes and map-reduce calls end, and its successor
//! receive them.

use crate::storage::host::{Host, Time};
use crate::storage::wait::Wait;
use crate::storage::{Result, Storage};

impl<H: Host> Storage<H> {
    /// Leaves the instance read-only, and refusing writes until `end_resignation`.
    pub async fn resign(&self, timeout: Time) -> Result {
        let deadline = self.host.after(timeout);
        self.role.is_resigning.set(true);
        self.publish();
        self.await_calls(deadline).await;
        self.host.set_read_only(true).await?;
        // The successor catches up by itself with what does not arrive in time.
        _ = self.sync(deadline - self.host.now()).await;
        Ok(())
    }

    /// Whether the writes and map-reduce calls under way have ended in time.
    pub(super) async fn await_calls(&self, deadline: Time) -> bool {
        self.host.until(&self.changed, deadline, || !self.host.has_write_references()).await
            && self.await_no_references(deadline).await
    }

    pub fn end_resignation(&self) {
        self.role.is_resigning.set(false);
        self.publish();
    }
}
