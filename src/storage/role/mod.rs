//! Whether this instance is master, and whether it may decide about buckets.

mod catch_up;
mod missing;
mod offer;
mod resign;
pub mod switchover;
mod take_over;
mod writers;

use std::cell::{Cell, RefCell};

pub use missing::{KnownRecords, RECORDS_AT_ONCE, Succession};

use self::switchover::Phase;
use super::error::refusal;
use super::host::{Host, Kind, Link, Standing, Time};
use super::peers::Peers;
use super::service::Service;
use super::wait::{Finally, Wait};
use super::wire::{Brief, Extended, Info, InfoOptions};
use super::{Error, Result, Storage};
use crate::config::InstanceId;

/// A new master usually catches up within milliseconds, which callers would rather wait out.
const CATCH_UP_PATIENCE: Time = 1.0;
const PUBLISH_PAUSE: Time = 0.5;

/// Grows at each change of role. Work that began under another is void.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reign(u64);

pub struct Role {
    is_master: Cell<bool>,
    /// It has all that its predecessors wrote.
    is_caught_up: Cell<bool>,
    is_resigning: Cell<bool>,
    reign: Cell<Reign>,
    take_over: take_over::TakeOver,
    missing: missing::Missing,
    switchover: switchover::Switchover,
    offer: Cell<offer::Offer>,
    writers: writers::Writers,
    pub(super) catch_up: Service,
    /// The instance that the last round failed to catch up with.
    waits_for: RefCell<Option<InstanceId>>,
}

impl Default for Role {
    fn default() -> Self {
        Self {
            is_master: Cell::default(),
            is_caught_up: Cell::default(),
            is_resigning: Cell::default(),
            reign: Cell::default(),
            take_over: Default::default(),
            missing: Default::default(),
            switchover: Default::default(),
            offer: Cell::default(),
            writers: Default::default(),
            catch_up: Service::new("master_sync"),
            waits_for: RefCell::default(),
        }
    }
}

impl<H: Host> Storage<H> {
    /// Voids the work of the last reign at once. `reconcile` starts that of the next.
    pub fn set_master(&self, is_master: bool) {
        let role = &self.role;
        if role.is_master.replace(is_master) != is_master {
            role.is_caught_up.set(false);
            role.switchover.successor.take();
            role.reign.update(|Reign(number)| Reign(number + 1));
            self.drop_work();
            self.end_serving();
            // What an elected leader lacks will never apply, so there is nothing to wait for.
            let must_take_over = is_master
                && self.host.term().is_none()
                && self.place().config.master_catch_up_timeout > 0.0
                && !self.is_being_handed_over_to()
                && !self.others().iter().all(|id| self.is_spent(id));
            role.take_over.is_under_way.set(must_take_over);
            if is_master && !must_take_over {
                self.begin_serving();
            }
            self.publish();
            self.start_take_over();
        }
    }

    pub fn is_master(&self) -> bool {
        self.role.is_master.get()
    }

    pub fn is_caught_up(&self) -> bool {
        self.role.is_caught_up.get()
    }

    pub(super) fn reign(&self) -> Reign {
        self.role.reign.get()
    }

    pub fn standing(&self) -> Standing {
        let (is_taking_over, phase) = (self.is_taking_over(), self.role.switchover.phase.get());
        let is_serving = self.is_master() && !is_taking_over;
        let is_draining = self.role.is_resigning.get() || phase == Phase::Closed;
        Standing {
            says_master: is_serving && phase < Phase::Announced,
            is_taking_over,
            takes_writes: is_serving && !is_draining,
            is_draining,
        }
    }

    fn publish(&self) {
        // If the host fails here, it would go on refusing or taking writes by the old standing.
        let is_published = Cell::new(false);
        let _retry = Finally(|| {
            if !is_published.get() {
                self.spawn("publish", async |storage| {
                    storage.host.sleep(PUBLISH_PAUSE).await;
                    storage.publish();
                });
            }
        });
        self.host.publish(self.standing());
        is_published.set(true);
        self.changed.announce();
    }

    /// The protocols' part of the answer to `info`.
    pub(super) fn brief(&self, options: Option<InfoOptions>) -> Brief {
        let Standing { says_master, is_taking_over, .. } = self.standing();
        let switchover = &self.role.switchover;
        let extended = Extended {
            is_taking_over: Some(is_taking_over),
            switchover: (switchover.phase.get() >= Phase::Announced)
                .then(|| switchover.number.get()),
            successor: switchover.successor.borrow().clone(),
        };
        let is_wanted = options.is_some_and(|options| options.extended);
        Brief { is_master: says_master, extended: is_wanted.then_some(extended) }
    }

    /// Whether the instance has the commands for a change of master.
    pub(super) async fn knows_succession(&self, link: &H::Link, deadline: Time) -> Result<bool> {
        if link.kind() != Some(Kind::Ours) {
            return Ok(false);
        }
        let options = Some(InfoOptions { extended: true });
        let brief = self.host.ask(link, deadline, Info { options }).await?;
        Ok(brief.extended.is_some_and(|extended| extended.is_taking_over.is_some()))
    }

    pub fn not_master(&self) -> Error {
        let place = self.place();
        let master = self.host.master_of(&place.replicaset).filter(|id| *id != place.instance);
        refusal!(NonMaster, &place.instance, &place.replicaset, master.as_ref())
    }

    pub(super) fn check_master(&self) -> Result {
        if self.is_master() { Ok(()) } else { Err(self.not_master()) }
    }

    /// Fails unless this instance may decide about buckets, and has been master all through
    /// `reign`.
    pub(super) fn check_authority(&self, reign: Reign) -> Result {
        if !self.is_master() || reign != self.reign() {
            return Err(self.not_master());
        }
        let place = self.place();
        if !self.is_caught_up() {
            return Err(refusal!(MasterNotSynced, &place.instance, &place.replicaset));
        }
        Ok(())
    }

    pub(super) fn authority(&self) -> Result<Reign> {
        self.check_authority(self.reign()).map(|()| self.reign())
    }

    /// Like `authority`, after giving a new master a moment to catch up.
    pub(super) async fn await_authority(&self) -> Result<Reign> {
        let is_decided = || !self.is_master() || self.is_caught_up() || !self.host.may_wait();
        self.host.until(&self.changed, self.host.after(CATCH_UP_PATIENCE), is_decided).await;
        self.authority()
    }
}
