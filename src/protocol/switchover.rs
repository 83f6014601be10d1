//! What the caller of a switchover and the master that leads it agree on.

use std::time::Duration;

use crate::config::{FailoverMode, MasterMode, Replicaset};
use crate::protocol::time::seconds;

pub const DEFAULT_TIMEOUT: Duration = seconds(5.0);

/// A switchover may answer this long after its timeout: the last step is never cut short.
pub const GRACE: Duration = seconds(4.0);

/// A router that has said nothing for this long is taken to be frozen, or cut off.
pub const WRITER_SILENCE: Duration = seconds(1.0);

pub const LACKS_FEATURE: &str = "it runs a release that has no switchover";

/// Why a replicaset's master cannot be switched over by anyone, if it cannot.
pub fn obstacle(replicaset: &Replicaset) -> Option<&'static str> {
    match (&replicaset.master, replicaset.failover_mode) {
        (MasterMode::Fixed(_), _) => Some(
            "its master is fixed in the config. Move master = true there, and apply the config \
             on the old master, then on the new one, then everywhere; or use master = 'auto'",
        ),
        (_, Some(FailoverMode::Supervised)) => {
            Some("a failover coordinator appoints its master, so ask that to switch")
        }
        _ => None,
    }
}
