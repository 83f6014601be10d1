//! Getting on without an instance that is gone. A master that has caught up with all the others
//! is an *heir*: it settles and collects what a transfer left, and begins none.
//!
//! Taking an instance for gone is never unsafe. It may come back at any time, with changes that
//! nobody has seen, and every verdict of `recovery` allows for that.

use std::cell::Cell;

use futures_util::future::join_all;

use crate::config::InstanceId;
use crate::storage::error::Origin;
use crate::storage::host::{FOREVER, Host, Session, Time};
use crate::storage::peers::Peers;
use crate::storage::role::Reign;
use crate::storage::wait::Wait;
use crate::storage::wire::Info;
use crate::storage::{Result, Storage};

/// An instance that no stream of replication reaches gets this long to answer.
const PROBE_TIME: Time = 0.2;
/// The last changes of a master may be applied this long after its connection has ended.
const STRAGGLING_TIME: Time = 2.0;
/// A new master usually finds its footing within milliseconds, which askers would rather wait out.
const HEIR_PATIENCE: Time = 1.0;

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
    /// takes steps that an heir does not allow for, and its replica stops at a repeated step.
    are_ours: Cell<bool>,
    /// The connection of the master that said so, and when it ended.
    witness: Cell<Option<(Session, Time)>>,
    heir_in: Cell<Option<Reign>>,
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
        self.witness.set(Some((session, FOREVER)));
    }

    pub fn end_session(&self, session: Session, now: Time) {
        self.witness.update(|old| old.map(|(id, end)| (id, if id == session { now } else { end })));
    }

    /// A master of ours speaks to its replicas before each transfer, so this one is not ours.
    pub fn note_foreign_transfer(&self, now: Time) {
        if self.witness.get().is_none_or(|(_, ended_at)| ended_at + STRAGGLING_TIME < now) {
            self.are_ours.set(false);
        }
    }
}

impl<H: Host> Storage<H> {
    async fn is_gone(&self, instance: &InstanceId) -> bool {
        let (host, deadline) = (&self.host, self.host.after(PROBE_TIME));
        let streams = host.confirmations(instance);
        let ask = async {
            let link = host.connect(&self.place().replicaset, Some(instance), deadline).await?;
            host.ask(&link, deadline, Info { options: None }).await
        };
        (streams.is_empty() || streams.contains(&None))
            && (host.is_down(instance) || ask.await.is_err_and(|e| e.origin() == Origin::Here))
    }

    /// The other instances that must be heard, and those that may be done without.
    pub(in crate::storage) async fn roll_call(&self) -> (Vec<InstanceId>, Vec<InstanceId>) {
        let mut present = self.others();
        if !self.survivors.are_ours() && self.host.election().is_none() {
            return (present, Vec::new());
        }
        let mut are_gone = join_all(present.iter().map(|id| self.is_gone(id))).await.into_iter();
        let gone = present.extract_if(.., |_| are_gone.next() == Some(true)).collect();
        (present, gone)
    }

    pub(in crate::storage) async fn reach(&self, deadline: Time) -> Reach {
        let (outcome, reach) = if self.host.election().is_some() {
            (self.await_replicas(deadline).await, Reach::All)
        } else {
            let (present, gone) = self.roll_call().await;
            let outcome = self.await_each(&present, deadline, async |_| Ok(())).await.map(drop);
            (outcome, if gone.is_empty() { Reach::All } else { Reach::Survivors })
        };
        outcome.map_or(Reach::Unknown, |()| reach)
    }

    pub(in crate::storage) fn set_heir(&self, is_heir: bool) {
        let heir_in = is_heir.then(|| self.reign());
        if self.survivors.heir_in.replace(heir_in) != heir_in {
            self.note_buckets(true);
        }
    }

    /// Fails unless this instance has authority or is an heir, and has been master all through
    /// `reign`.
    pub(in crate::storage) fn check_custody(&self, reign: Reign) -> Result {
        let is_heir = reign == self.reign() && self.survivors.heir_in.get() == Some(reign);
        if is_heir { Ok(()) } else { self.check_authority(reign) }
    }

    pub(in crate::storage) fn custody(&self) -> Result<Reign> {
        self.check_custody(self.reign()).map(|()| self.reign())
    }

    pub(in crate::storage) async fn await_custody(&self) -> Result<Reign> {
        let is_decided = || !self.is_master() || self.custody().is_ok();
        self.host.until(&self.changed, self.host.after(HEIR_PATIENCE), is_decided).await;
        self.custody()
    }
}
