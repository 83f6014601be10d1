//! How often a monitor asks an instance about itself when nothing prompts it.

use std::time::Duration;

use crate::config::Failover;
use crate::protocol::time::seconds;

/// The search's safety net stays in place however rare the health checks are.
const LONGEST_SEARCH_INTERVAL: Duration = Duration::from_secs(5);
/// A storage that hears of every change asks this many times less often.
const STORAGE_FACTOR: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watcher {
    /// It needs each instance's lag, and must know of a frozen one before a call goes there.
    Router,
    /// It prompts the checks of a replicaset for as long as it is using that one.
    Storage,
}

/// `is_searching` is true in an auto replicaset, and `is_told` if the instance would announce
/// whatever the search needs to hear.
pub fn pause(watcher: Watcher, failover: &Failover, is_searching: bool, is_told: bool) -> Duration {
    let interval = seconds(failover.interval);
    let interval = if is_searching { interval.min(LONGEST_SEARCH_INTERVAL) } else { interval };
    if watcher == Watcher::Storage && is_told { interval * STORAGE_FACTOR } else { interval }
}
