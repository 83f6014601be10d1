//! What operators do to single buckets.

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::storage::Storage;
use crate::storage::host::Host;
use crate::storage::replication::replicas::Pacer;
use crate::storage::transfer::source::SendOptions;

impl<H: Host> Storage<H> {
    pub async fn send_by_hand(
        &self,
        id: BucketId,
        destination: &str,
        options: SendOptions,
    ) -> Result {
        let sent = self.sender.send(&[id], destination, options).await;
        if let (true, Ok(destination)) = (sent.have_left, self.context.place().find(destination)) {
            self.mover.note_sent_by_hand(id, destination);
        }
        sent.error.map_or(Ok(()), Err)
    }

    pub async fn set_pin(&self, id: BucketId, is_pinned: bool) -> Result {
        self.ownership.await_opening().await?;
        self.records.check_writable(id)?;
        let epoch = self.role.await_authority().await?;
        // The wait may have let a transfer begin.
        self.records.check_writable(id)?;
        self.records
            .set_status(epoch, &[id], if is_pinned { Status::Pinned } else { Status::Active }, None)
            .await
    }

    /// Deletes the rows of a bucket that is garbage or has no record, or by force of any.
    pub async fn delete_rows(&self, id: BucketId, force: bool) -> Result {
        let status = self.records.status(id)?;
        if let Some(status) = status.filter(|status| *status != Status::Garbage && !force) {
            return Err(Error::plain(format!(
                "Bucket {id} is '{status}', not garbage: pass {{force = true}} to delete its rows"
            )));
        }
        let reason = "its status changed while its rows were deleted";
        let check = || {
            (self.records.status(id)? == status).then_some(()).ok_or(Error::WrongBucket {
                bucket_id: id,
                reason: reason.into(),
                destination: None,
            })
        };
        self.collector.erase(id, &Pacer::default(), false, check).await
    }
}
