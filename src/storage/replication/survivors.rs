//! Getting on without an instance that is gone. A master that has caught up with all the others
//! is a provisional master: it settles and collects what a transfer left, and begins none.
//!
//! Taking an instance for gone is never unsafe. It may come back at any time, with changes that
//! nobody has seen, and every verdict of `recovery` allows for that.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;

use crate::config::InstanceId;
use crate::protocol::error::Origin;
use crate::protocol::network::Session;
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::Info;
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::replication::replicas::Replicas;

/// An instance that no stream of replication reaches gets this long to answer.
const PROBE_TIME: Duration = seconds(0.2);
/// The last changes of a master may be applied this long after its connection has ended.
const STRAGGLING_TIME: Duration = seconds(2.0);
/// How far this instance's changes have spread, with none coming the other way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// To every instance that could become master without them.
    All,
    /// To all but those that are gone.
    Survivors,
    Unknown,
}

#[derive(Default)]
pub struct Survivors {
    /// Every instance of the replicaset was last seen to run this module. Upstream's master
    /// takes steps that a provisional master does not allow for, and its replica stops at a
    /// repeated step.
    are_ours: Cell<bool>,
    /// The connection of the master that said so, and when it ended.
    witness: Cell<Option<(Session, Instant)>>,
}

impl Survivors {
    pub fn are_ours(&self) -> bool {
        self.are_ours.get()
    }

    pub fn set_ours(&self, are_ours: bool) {
        self.are_ours.set(are_ours);
    }

    pub fn hear(&self, session: Session, are_ours: bool) {
        self.are_ours.set(are_ours);
        self.witness.set(Some((session, Instant::NEVER)));
    }

    pub fn end_session(&self, session: Session, now: Instant) {
        self.witness.update(|old| old.map(|(id, end)| (id, if id == session { now } else { end })));
    }

    /// A master of ours speaks to its replicas before each transfer, so this one is not ours.
    pub fn note_foreign_transfer(&self, now: Instant) {
        if self.witness.get().is_none_or(|(_, ended_at)| ended_at + STRAGGLING_TIME < now) {
            self.are_ours.set(false);
        }
    }
}

impl<H: RecordStore + Replication + RoleControl> Replicas<H> {
    async fn is_gone(&self, instance: &InstanceId) -> bool {
        let (host, deadline) = (&self.host, self.host.after(PROBE_TIME));
        let streams = host.confirmations(instance);
        let ask = async {
            let link =
                host.connect(&self.context.place().replicaset, Some(instance), deadline).await?;
            host.ask(&link, deadline, Info { options: None }).await
        };
        (streams.is_empty() || streams.contains(&None))
            && (host.is_down(instance) || ask.await.is_err_and(|e| e.origin() == Origin::Here))
    }

    /// The other instances that must be heard, and those that may be done without.
    pub async fn roll_call(&self) -> (Vec<InstanceId>, Vec<InstanceId>) {
        let mut present = self.others();
        if !self.survivors.are_ours() && self.host.election().is_none() {
            return (present, Vec::new());
        }
        let mut are_gone = join_all(present.iter().map(|id| self.is_gone(id))).await.into_iter();
        let gone = present.extract_if(.., |_| are_gone.next() == Some(true)).collect();
        (present, gone)
    }

    pub async fn reach(&self, deadline: Instant) -> Reach {
        let (outcome, reach) = if self.host.election().is_some() {
            (self.await_replicas(deadline).await, Reach::All)
        } else {
            let (present, gone) = self.roll_call().await;
            let outcome = self.await_each(&present, deadline, async |_| Ok(())).await.map(drop);
            (outcome, if gone.is_empty() { Reach::All } else { Reach::Survivors })
        };
        outcome.map_or(Reach::Unknown, |()| reach)
    }
}
