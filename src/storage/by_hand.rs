//! What operators do to single buckets.

use super::error::refusal;
use super::host::{Change, Host, Time};
use super::replication::replicas::Pacer;
use super::transfer::SendOptions;
use super::wait::Wait;
use super::{Error, Result, Storage};
use crate::bucket::BucketId;
use crate::bucket::state::Status;

/// A bucket that is dropped by force waits this long for the calls that read it.
const DROP_PATIENCE: Time = 1.0;
const DROP_PAUSE: Time = 0.01;

impl<H: Host> Storage<H> {
    pub async fn send_by_hand(
        &self,
        id: BucketId,
        destination: &str,
        options: SendOptions,
    ) -> Result {
        let sent = self.send(&[id], destination, options).await;
        if let (true, Ok(destination)) = (sent.have_left, self.place().find(destination)) {
            self.mover.note_sent_by_hand(id, destination);
        }
        sent.error.map_or(Ok(()), Err)
    }

    pub async fn set_pin(&self, id: BucketId, is_pinned: bool) -> Result {
        self.check_writable(id)?;
        let reign = self.await_authority().await?;
        // The wait may have let a transfer begin.
        self.check_writable(id)?;
        self.turn(reign, &[id], if is_pinned { Status::Pinned } else { Status::Active }, None).await
    }

    /// Deletes a bucket's record, and leaves its rows. Replicas accept that only step by step.
    pub async fn force_drop(&self, id: BucketId) -> Result {
        let Some(status) = self.status(id) else { return Ok(()) };
        let _claim = self.claim(&[id])?;
        if !matches!(status, Status::Garbage | Status::Receiving) {
            self.host.commit(self.path(&[id], Status::Sent, None)?).await?;
            let deadline = self.host.after(DROP_PATIENCE);
            while self.is_read(id, deadline).await && self.host.now() < deadline {
                self.host.by(self.host.after(DROP_PAUSE), self.changed.next()).await;
            }
        }
        let mut changes = self.path(&[id], Status::Garbage, None)?;
        changes.push(Change::Delete { id });
        self.host.commit(changes).await
    }

    /// Whether a call is reading a sent bucket, here or on a replica that answers in time.
    async fn is_read(&self, id: BucketId, deadline: Time) -> bool {
        let elsewhere = self.read_on_replicas(&[id], deadline).await;
        elsewhere.is_ok_and(|ids| ids.contains(&id)) || self.host.references(id).reads > 0
    }

    /// Deletes the rows of a bucket that is garbage or has no record, or by force of any.
    pub async fn delete_rows(&self, id: BucketId, force: bool) -> Result {
        let status = self.status(id);
        if let Some(status) = status.filter(|status| *status != Status::Garbage && !force) {
            return Err(Error::plain(format!(
                "Bucket {id} is '{status}', not garbage: pass {{force = true}} to delete its rows"
            )));
        }
        let reason = "its status changed while its rows were deleted";
        let check =
            || (self.status(id) == status).then_some(()).ok_or(refusal!(WrongBucket, id, reason));
        self.erase(id, &Pacer::default(), false, check).await
    }
}
