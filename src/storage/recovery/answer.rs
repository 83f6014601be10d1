//! What this master tells another that is settling a bucket.

use serde::{Deserialize, Serialize};

use super::verdict::Sighting;
use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::storage::host::{Host, Time};
use crate::storage::replication::survivors::Reach;
use crate::storage::role::Reign;
use crate::storage::wait::Wait;
use crate::storage::{Result, Storage};

/// Replicas that need longer are reported as behind, and the asker comes back.
const REPLICA_TIME: Time = 1.0;

/// Only an asker that says this much can read an heir's answer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Asker {
    pub is_heir: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sightings {
    pub buckets: Vec<Sighting>,
    /// Those of the config here, if they are not the asker's.
    #[serde(default)]
    pub replicasets: Option<Vec<ReplicasetId>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpstreamStat {
    pub id: BucketId,
    pub status: Status,
    #[serde(default)]
    pub generation: u64,
    #[serde(default)]
    pub is_transfering: Option<bool>,
}

impl<H: Host> Storage<H> {
    /// A transfer that has not locked its bucket has changed nothing yet.
    fn is_in_flux(&self, id: BucketId) -> bool {
        let is_owned = self.status(id).is_some_and(Status::is_writable);
        if is_owned { self.host.is_pending(Some(id)) } else { self.is_busy(id) }
    }

    /// A deposed leader may have missed a whole transfer, and must not say that it has no record.
    async fn check_leadership(&self, reign: Reign) -> Result {
        if self.host.term().is_some() {
            self.await_replicas(self.host.after(REPLICA_TIME)).await?;
        }
        self.check_custody(reign)
    }

    /// Where the asker may decide a transfer on this answer, a verdict that this master is about
    /// to reach on older answers becomes void.
    fn give_word(&self, id: BucketId, seen: &mut Sighting, is_asker_heir: bool) {
        let is_decisive = match seen.record.as_ref().map(|record| record.status) {
            Some(Status::Sending) => true,
            Some(Status::Receiving) => is_asker_heir && self.recovery.is_own(id),
            _ => false,
        };
        if is_decisive && !seen.is_in_doubt && !seen.is_busy {
            seen.is_firsthand = self.recovery.is_own(id);
            self.recovery.open.borrow_mut().remove(&id);
        }
    }

    pub(in crate::storage) async fn give_sightings(
        &self,
        ids: &[BucketId],
        roster_digest: &str,
        asker: Option<Asker>,
    ) -> Result<Sightings> {
        let reign = match asker {
            Some(_) => self.await_custody().await?,
            None => self.await_authority().await?,
        };
        self.check_leadership(reign).await?;
        let is_heir = !self.is_caught_up();
        let look = |&id: &BucketId| Sighting {
            record: self.host.record(id),
            is_busy: self.is_in_flux(id),
            is_in_doubt: is_heir,
            deleted_generation: self.deleted(id).map_or(0, |record| record.generation),
            ..Sighting::default()
        };
        let mut buckets: Vec<_> = ids.iter().map(look).collect();
        if buckets.iter().any(|seen| seen.record.is_some() || seen.deleted_generation > 0) {
            let reach = self.reach(self.host.after(REPLICA_TIME)).await;
            self.check_custody(reign)?;
            for (&id, seen) in ids.iter().zip(&mut buckets) {
                seen.is_unreplicated = reach != Reach::All || seen.is_busy;
                seen.is_on_survivors = reach != Reach::Unknown && !seen.is_busy;
                seen.is_busy |= self.is_in_flux(id) || self.host.record(id) != seen.record;
                seen.is_in_doubt |= reach != Reach::All;
                self.give_word(id, seen, asker.is_some_and(|asker| asker.is_heir));
            }
        }
        let place = self.place();
        let differs = place.roster_digest() != roster_digest;
        let replicasets = differs.then(|| place.config.sharding.keys().cloned().collect());
        Ok(Sightings { buckets, replicasets })
    }

    /// The same for upstream's recovery, which asks about one bucket.
    pub(in crate::storage) async fn give_stat(&self, id: BucketId) -> Result<Option<UpstreamStat>> {
        self.check_leadership(self.authority()?).await?;
        Ok(self.host.record(id).map(|record| UpstreamStat {
            id,
            status: record.status,
            generation: record.generation,
            is_transfering: self.is_busy(id).then_some(true),
        }))
    }
}
