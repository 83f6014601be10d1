//! What operators do to single buckets.

use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::BucketTestGc;
use crate::storage::Storage;
use crate::storage::host::{Change, Host};
use crate::storage::replication::replicas::Pacer;
use crate::storage::transfer::source::SendOptions;

/// A bucket that is dropped by force waits this long for the calls that read it.
const DROP_PATIENCE: Duration = seconds(1.0);
const DROP_PAUSE: Duration = seconds(0.01);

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
        self.records.check_writable(id)?;
        let epoch = self.role.await_authority().await?;
        // The wait may have let a transfer begin.
        self.records.check_writable(id)?;
        self.records
            .set_status(epoch, &[id], if is_pinned { Status::Pinned } else { Status::Active }, None)
            .await
    }

    /// Deletes a bucket's record, and leaves its rows. Replicas accept that only step by step.
    pub async fn force_drop(&self, id: BucketId) -> Result {
        let Some(status) = self.records.status(id)? else { return Ok(()) };
        let _claim = self.records.claim(&[id])?;
        if !matches!(status, Status::Garbage | Status::Receiving) {
            self.host.commit(self.records.path(&[id], Status::Sent, None)?).await?;
            let deadline = self.host.after(DROP_PATIENCE);
            while self.is_read(id, deadline).await && self.host.now() < deadline {
                self.host.by(self.host.after(DROP_PAUSE), self.context.changed.next()).await;
            }
        }
        let mut changes = self.records.path(&[id], Status::Garbage, None)?;
        changes.push(Change::Delete { id });
        self.host.commit(changes).await
    }

    /// Whether a call is reading a sent bucket, here or on a replica that answers in time.
    async fn is_read(&self, id: BucketId, deadline: Instant) -> bool {
        let question = BucketTestGc { ids: vec![id], urgent: None };
        let answers = self.replicas.ask_in_use(question, deadline).await.unwrap_or_default();
        answers.iter().any(|answer| answer.is_read(id)) || self.host.references(id).reads > 0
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
