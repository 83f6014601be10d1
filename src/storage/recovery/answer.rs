//! What this master tells another that is settling a bucket.

use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::Result;
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Asker, BucketReport, BucketReports, UpstreamStat};
use crate::storage::host::{RecordStore, Replication, RestoreMark, RoleControl};
use crate::storage::recovery::Recovery;
use crate::storage::replication::survivors::Reach;
use crate::storage::role::Epoch;

/// Replicas that need longer are reported as behind, and the asker comes back.
const REPLICA_TIME: Duration = seconds(1.0);

impl<H: RecordStore + Replication + RestoreMark + RoleControl> Recovery<H> {
    /// A transfer that has not locked its bucket has changed nothing yet.
    fn is_in_flux(&self, id: BucketId) -> Result<bool> {
        let is_owned = self.records.status(id)?.is_some_and(Status::is_writable);
        Ok(if is_owned { self.host.is_pending(Some(id)) } else { self.records.is_busy(id) })
    }

    /// A deposed leader may have missed a whole transfer, and must not say that it has no record.
    async fn check_leadership(&self, epoch: Epoch) -> Result {
        if self.host.term().is_some() {
            self.replicas.await_replicas(self.host.after(REPLICA_TIME)).await?;
        }
        self.role.check_may_settle(epoch)
    }

    /// Where the asker may decide a transfer on this answer, a verdict that this master is about
    /// to reach on older answers becomes void.
    fn give_word(&self, id: BucketId, seen: &mut BucketReport, is_asker_provisional: bool) {
        let is_decisive = match seen.record.as_ref().map(|record| record.status) {
            Some(Status::Sending) => true,
            Some(Status::Receiving) => is_asker_provisional && self.records.is_own(id),
            _ => false,
        };
        if is_decisive && !seen.is_in_doubt && !seen.is_busy {
            seen.is_firsthand = self.records.is_own(id);
            self.open.borrow_mut().remove(&id);
        }
    }

    pub async fn give_reports(
        &self,
        ids: &[BucketId],
        roster_digest: &str,
        asker: Asker,
    ) -> Result<BucketReports> {
        let epoch = self.role.await_right_to_settle().await?;
        self.check_leadership(epoch).await?;
        let is_provisional = !self.role.is_caught_up();
        let look = |&id: &BucketId| {
            Ok(BucketReport {
                record: self.host.record(id)?,
                is_busy: self.is_in_flux(id)?,
                is_in_doubt: is_provisional,
                deleted_generation: self.records.deleted(id).map_or(0, |record| record.generation),
                ..BucketReport::default()
            })
        };
        let mut buckets = ids.iter().map(look).collect::<Result<Vec<_>>>()?;
        if buckets.iter().any(|seen| seen.record.is_some() || seen.deleted_generation > 0) {
            let reach = self.replicas.reach(self.host.after(REPLICA_TIME)).await;
            self.role.check_may_settle(epoch)?;
            for (&id, seen) in ids.iter().zip(&mut buckets) {
                seen.is_unreplicated = reach != Reach::All || seen.is_busy;
                seen.is_on_survivors = reach != Reach::Unknown && !seen.is_busy;
                seen.is_busy |= self.is_in_flux(id)? || self.host.record(id)? != seen.record;
                seen.is_in_doubt |= reach != Reach::All;
                self.give_word(id, seen, asker.is_provisional);
            }
        }
        let place = self.context.place();
        let differs = place.roster_digest() != roster_digest;
        let replicasets = differs.then(|| place.config.sharding.keys().cloned().collect());
        Ok(BucketReports { buckets, replicasets })
    }

    /// The same for upstream's recovery, which asks about one bucket.
    pub async fn give_stat(&self, id: BucketId) -> Result<Option<UpstreamStat>> {
        self.check_leadership(self.role.authority()?).await?;
        Ok(self.host.record(id)?.map(|record| UpstreamStat {
            id,
            status: record.status,
            generation: record.generation,
            is_transfering: self.records.is_busy(id).then_some(true),
        }))
    }
}
