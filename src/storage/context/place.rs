//! A config, and where this instance is in it.

use std::cell::OnceCell;
use std::sync::Arc;

use sha1::{Digest, Sha1};

use crate::config::{Config, InstanceId, Replicaset, ReplicasetId};
use crate::protocol::error::{Error, Result};

pub struct Place {
    pub config: Arc<Config>,
    pub replicaset: ReplicasetId,
    pub instance: InstanceId,
    roster_digest: OnceCell<String>,
}

impl Place {
    /// `None` if the config has no such instance.
    pub fn new(config: Arc<Config>, instance: &str) -> Option<Self> {
        let (replicaset, instance) = config.locate(instance)?;
        let (replicaset, instance) = (replicaset.clone(), instance.clone());
        Some(Self { config, replicaset, instance, roster_digest: OnceCell::new() })
    }

    pub fn own(&self) -> &Replicaset {
        &self.config.sharding[&self.replicaset]
    }

    /// A replicaset by the id that a peer or an old record gives it: its key, or its UUID.
    pub fn find(&self, id: &str) -> Result<&ReplicasetId> {
        let sharding = &self.config.sharding;
        let by_uuid = || {
            let uuid = id.parse().ok()?;
            sharding.iter().find(|(_, replicaset)| replicaset.uuid == Some(uuid))
        };
        let found = sharding.get_key_value(id).or_else(by_uuid);
        found.map(|(id, _)| id).ok_or_else(|| Error::NoSuchReplicaset { replicaset: id.into() })
    }

    /// Stands for the ids of the replicasets, and spares sending them.
    pub fn roster_digest(&self) -> &str {
        self.roster_digest.get_or_init(|| {
            let ids: Vec<_> = self.config.sharding.keys().map(ReplicasetId::as_str).collect();
            Sha1::digest(ids.join("\0")).iter().map(|byte| format!("{byte:02x}")).collect()
        })
    }
}
