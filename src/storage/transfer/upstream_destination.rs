//! `vshard.storage.bucket_recv`: the destination's side of a transfer from upstream's storage.
//! That source gives its rows up after any answer that may be the last, and goes on with a new
//! master here as if nothing had happened. So each answer waits until every replica has the rows.

use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::protocol::error::{Code, Error, Result};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Part, RecvOptions};
use crate::storage::host::Host;
use crate::storage::records::admission;
use crate::storage::transfer::Volume;
use crate::storage::transfer::destination::Intakes;

const DEFAULT_TIMEOUT: Duration = seconds(60.0);
const PROBE_TIMEOUT: Duration = seconds(1.0);
impl<H: Host> Intakes<H> {
    pub async fn receive_from_upstream(
        &self,
        id: BucketId,
        from: &str,
        parts: &[Part],
        options: RecvOptions,
    ) -> Result {
        self.role.await_authority().await?;
        let source = self.context.place().find(from)?.clone();
        let _claim = self.records.claim(&[id])?;
        let result = self.take_parts(id, &source, parts, options).await;
        self.records.set_arriving(
            id,
            result.is_ok() && self.records.status(id)? == Some(Status::Receiving),
        );
        result
    }

    async fn take_parts(
        &self,
        id: BucketId,
        source: &ReplicasetId,
        parts: &[Part],
        options: RecvOptions,
    ) -> Result {
        let (epoch, generation) = (self.role.epoch(), options.generation.unwrap_or(0));
        let deadline =
            self.host.after(options.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0));
        let is_last = options.is_last == Some(true);
        match self.host.record(id)? {
            None if !is_last => self.admit(id, source, generation, deadline).await?,
            Some(r) if r.status == Status::Receiving && r.generation == generation => {}
            _ => {
                let reason = "this transfer of it is not under way here";
                return Err(Error::WrongBucket {
                    bucket_id: id,
                    reason: reason.into(),
                    destination: Some(source.clone()),
                });
            }
        }
        for Part { space, rows, .. } in parts {
            self.host.check_spaces(std::slice::from_ref(space))?;
            self.role.check_authority(epoch)?;
            if !rows.is_empty() {
                let count = self.records.write(self.host.store_rows(space, id, rows, &[])).await?;
                Volume::of_rows(count, rows).add_to(&self.totals);
            }
        }
        if !parts.is_empty() || !is_last {
            self.replicas.await_replicas(deadline).await?;
        }
        self.role.check_authority(epoch)?;
        if is_last {
            self.records.set_status(epoch, &[id], Status::Active, None).await?;
            Volume::of_buckets(1).add_to(&self.totals);
        }
        Ok(())
    }

    async fn admit(
        &self,
        id: BucketId,
        source: &ReplicasetId,
        generation: u64,
        deadline: Instant,
    ) -> Result {
        let epoch = self.role.epoch();
        self.check_admission(1)?;
        // Releases that are too old send no generation. Neither does a call made by hand.
        if generation == 0
            && let Err(error) = self.host.link(source, None, self.host.after(PROBE_TIMEOUT)).await
            && error.code() == Code::PeerTooOld
        {
            return Err(error);
        }
        self.replicas.await_replicas(deadline).await?;
        let _turn = self.turns.begin_move(deadline).await?;
        self.check_admission(1)?;
        self.records.change(epoch, vec![admission(id, Some(source), generation)]).await
    }
}
