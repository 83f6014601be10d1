//! What this master tells another that is settling a bucket.

use serde::{Deserialize, Serialize};

use super::verdict::Sighting;
use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::storage::host::{Host, Time};
use crate::storage::wait::Wait;
use crate::storage::{Result, Storage};

/// Replicas that need longer are reported as behind, and the asker comes back.
const REPLICA_TIME: Time = 1.0;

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
    pub(in crate::storage) async fn give_sightings(
        &self,
        ids: &[BucketId],
        roster_digest: &str,
    ) -> Result<Sightings> {
        let reign = self.await_authority().await?;
        let look = |&id: &BucketId| Sighting {
            record: self.host.record(id),
            is_busy: self.is_busy(id),
            deleted_generation: self.deleted(id).map_or(0, |record| record.generation),
            ..Sighting::default()
        };
        let mut buckets: Vec<_> = ids.iter().map(look).collect();
        if buckets.iter().any(|seen| seen.record.is_some() || seen.deleted_generation > 0) {
            let is_replicated = self.await_replicas(self.host.after(REPLICA_TIME)).await.is_ok();
            self.check_authority(reign)?;
            for (&id, seen) in ids.iter().zip(&mut buckets) {
                seen.is_unreplicated = !is_replicated || seen.is_busy;
                seen.is_busy |= self.is_busy(id) || self.host.record(id) != seen.record;
            }
        }
        let place = self.place();
        let differs = place.roster_digest() != roster_digest;
        let replicasets = differs.then(|| place.config.sharding.keys().cloned().collect());
        Ok(Sightings { buckets, replicasets })
    }

    /// The same for upstream's recovery, which asks about one bucket.
    pub(in crate::storage) fn give_stat(&self, id: BucketId) -> Result<Option<UpstreamStat>> {
        self.authority()?;
        Ok(self.host.record(id).map(|record| UpstreamStat {
            id,
            status: record.status,
            generation: record.generation,
            is_transfering: self.is_busy(id).then_some(true),
        }))
    }
}
