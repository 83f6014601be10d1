//! A router's part in a switchover: asking for one, and keeping its own writes out of the way.
//! The master does the rest, in src/storage/role/switchover.rs.
//!
//! A direct write, such as crud's, runs whatever the instance's role, so nothing would refuse one
//! that came too late. It is sent only under a lease, which the master renews until it announces a
//! switchover. The master then waits until the router reports that its writes have ended, or until
//! the lease has run out. A router that has heard nothing therefore stops writing in time.

use std::time::Duration;

use crate::config::{Config, InstanceId, ReplicasetId};
use crate::protocol::error::{Code, Error, Origin, Result};
use crate::protocol::network::{Link, Network};
use crate::protocol::peers::Peers;
use crate::protocol::switchover::{GRACE, LACKS_FEATURE, WRITER_SILENCE, obstacle};
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{Extended, Info, InfoOptions, RequestSwitchover, WriterReport};

/// Counted from the request. The rest of the master's wait is for the last write to arrive and run.
pub const LEASE_TIME: Duration = seconds(0.7 * WRITER_SILENCE.as_secs_f64());
const RENEWAL_PAUSE: Duration = seconds(0.2 * WRITER_SILENCE.as_secs_f64());
/// A lease that has let no write through for this long is not renewed.
const IDLE_TIME: Duration = seconds(10.0);
/// After the master's answer, the router gets this long to see the master that it names.
const NEWS_TIME: Duration = seconds(1.0);
const SHORTEST_POLL: Duration = seconds(0.001);
const LONGEST_POLL: Duration = seconds(0.1);

/// What a router's master search has found.
pub trait Masters: Network {
    /// The instance that gets the replicaset's writes now.
    fn known_master(&self, replicaset: &ReplicasetId) -> Option<InstanceId>;
    /// Whether the replicaset has no master because of a switchover.
    fn is_switching(&self, replicaset: &ReplicasetId) -> bool;
    /// The field `master` of a `SWITCHOVER_FAILED`.
    fn master_named_in(&self, error: &Error) -> Option<InstanceId>;
}

/// The permission to send direct writes over one link. It allows nothing until it is extended.
pub trait Lease {
    /// Whether it has been revoked. The router does that once it takes the instance for a replica.
    fn is_revoked(&self) -> bool;
    /// When a write last asked for it.
    fn used_at(&self) -> Instant;
    fn extend(&self, until: Instant);
    /// No direct write leaves after this. It does nothing the second time.
    fn revoke(&self);
}

/// The direct writes that have been sent over one link.
pub trait Writes {
    /// The switchover that is being reported on, or 0. Extending a lease sets it to 0.
    fn heard_of(&self) -> u64;
    /// Sets that number, and marks the writes that are in flight now.
    fn mark(&self, number: u64);
    /// Whether a marked write is still in flight.
    fn has_marked(&self) -> bool;
}

/// Has a replicaset's master hand over, and returns once this router knows the outcome.
pub async fn switch_over(
    router: &impl Masters,
    config: &Config,
    replicaset: &ReplicasetId,
    to: Option<InstanceId>,
    timeout: Duration,
) -> Result {
    let answer = ask_master(router, config, replicaset, to, router.after(timeout)).await;
    let master = match &answer {
        Ok(master) => Some(master.clone()),
        Err(error) if error.code() == Code::SwitchoverFailed => router.master_named_in(error),
        Err(error) => {
            let (master, reason) = (router.known_master(replicaset), router.describe(error));
            return Err(Error::SwitchoverFailed { replicaset: replicaset.clone(), master, reason });
        }
    };
    let deadline = router.after(NEWS_TIME);
    while master.is_some() && router.known_master(replicaset) != master && router.now() < deadline {
        router.sleep(SHORTEST_POLL).await;
    }
    answer.map(drop)
}

async fn ask_master(
    router: &impl Masters,
    config: &Config,
    replicaset: &ReplicasetId,
    to: Option<InstanceId>,
    deadline: Instant,
) -> Result<InstanceId> {
    if let Some(text) = config.sharding.get(replicaset).and_then(obstacle) {
        return Err(Error::plain(text));
    } else if router.is_switching(replicaset) {
        return Err(Error::plain("another switchover is under way"));
    }
    let link = router.connect(replicaset, None, deadline).await?;
    if ask_role(router, &link, deadline).await?.is_taking_over.is_none() {
        return Err(Error::plain(format!("{} cannot hand over: {LACKS_FEATURE}", link.instance())));
    }
    router
        .ask(&link, deadline + GRACE, RequestSwitchover { to, timeout: deadline - router.now() })
        .await
}

async fn ask_role<N: Network>(network: &N, link: &N::Link, deadline: Instant) -> Result<Extended> {
    let options = Some(InfoOptions { extended: true });
    Ok(network.ask(link, deadline, Info { options }).await?.extended.unwrap_or_default())
}

/// Gets a lease and renews it, for as long as it is in use and the instance stays master. The
/// first request is queued at once, so it reaches the master ahead of any write.
pub async fn keep_lease<N: Network>(
    network: &N,
    link: &N::Link,
    lease: &impl Lease,
    writes: &impl Writes,
) {
    let is_first_to_know = {
        let _end = Finally(|| lease.revoke());
        renew(network, link, lease).await && !lease.is_revoked()
    };
    // The master search may be slow to tell of the switchover, or never tell.
    if is_first_to_know
        && let Ok(role) = ask_role(network, link, network.after(WRITER_SILENCE)).await
        && let Some(number) = role.switchover
    {
        report(network, link, writes, number).await;
    }
}

/// Returns whether it was the master that ended the lease.
async fn renew<N: Network>(network: &N, link: &N::Link, lease: &impl Lease) -> bool {
    let mut was_late = false;
    while !lease.is_revoked() && network.now() < lease.used_at() + IDLE_TIME {
        let (asked_at, request) = (network.now(), WriterReport { number: 0, is_done: false });
        match network.ask(link, network.after(FOREVER), request).await {
            Ok(false) => return true,
            Err(error) if error.origin() == Origin::Here => return false,
            _ if lease.is_revoked() => return false,
            // A storage that turns this request away would do the same to one for a switchover.
            Ok(true) | Err(_) => {}
        }
        // One late answer may have lain unread while this process stood still. Two in a row show
        // a master that is far away or overloaded, and it must still get writes.
        let is_late = network.now() >= asked_at + LEASE_TIME;
        if !is_late {
            lease.extend(asked_at + LEASE_TIME);
        } else if was_late {
            lease.extend(network.after(LEASE_TIME));
        }
        was_late = is_late;
        network.sleep_until(asked_at + RENEWAL_PAUSE).await;
    }
    false
}

/// Tells a master that has announced a switchover that the router has heard, and then that its
/// direct writes have ended. The link's lease must have been revoked. A routed call needs no wait
/// here: it has its reference before the report is read.
pub async fn report<N: Network>(network: &N, link: &N::Link, writes: &impl Writes, number: u64) {
    if writes.heard_of() == number {
        return;
    }
    writes.mark(number);
    if writes.has_marked() {
        link.tell(WriterReport { number, is_done: false });
    }
    let began_at = network.now();
    while writes.heard_of() == number && writes.has_marked() {
        network.sleep(((network.now() - began_at) / 50).clamp(SHORTEST_POLL, LONGEST_POLL)).await;
    }
    if writes.heard_of() == number {
        link.tell(WriterReport { number, is_done: true });
    }
}
