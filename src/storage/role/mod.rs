//! Whether this instance is master, and whether it may decide about buckets.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::protocol::error::{Error, Result};
use crate::protocol::time::seconds;
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::Life;
use crate::storage::context::{Context, This};
use crate::storage::host::{RoleControl, RoleState};

/// A new master usually catches up within milliseconds, which callers would rather wait out.
const CATCH_UP_PATIENCE: Duration = seconds(1.0);
/// A take-over may ask its last question this long after its timeout.
const TAKE_OVER_GRACE: Duration = seconds(1.0);
const PUBLISH_PAUSE: Duration = seconds(0.5);

/// Grows at each change of role. Work that began under another is void.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SwitchoverPhase {
    #[default]
    Idle,
    /// No transfer begins.
    Preparing,
    /// Routers are told that this is not the master, and what they have sent is still served.
    Announced,
    /// New writes are refused.
    Closed,
}

pub struct Role<H: RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    is_master: Cell<bool>,
    epoch: Cell<Epoch>,
    /// It is master, and takes no writes until it has what the reachable instances have.
    is_taking_over: Cell<bool>,
    /// It has all that its predecessors wrote.
    is_caught_up: Cell<bool>,
    /// The epoch in which it was found to lack only what dead instances had.
    provisional_in: Cell<Option<Epoch>>,
    is_being_handed_over_to: Cell<bool>,
    is_resigning: Cell<bool>,
    switchover_phase: Cell<SwitchoverPhase>,
    life: Cell<Life>,
}

impl<H: RoleControl> Role<H> {
    pub fn new(context: &Rc<Context<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            is_master: Cell::default(),
            epoch: Cell::default(),
            is_taking_over: Cell::default(),
            is_caught_up: Cell::default(),
            provisional_in: Cell::default(),
            is_being_handed_over_to: Cell::default(),
            is_resigning: Cell::default(),
            switchover_phase: Cell::default(),
            life: Cell::default(),
        })
    }

    /// Returns whether that begins a new epoch, which voids the work of the last.
    pub fn change_to(&self, is_master: bool) -> bool {
        let is_new = self.is_master.replace(is_master) != is_master;
        if is_new {
            self.is_caught_up.set(false);
            self.epoch.update(|Epoch(number)| Epoch(number + 1));
        }
        is_new
    }

    pub fn set_taking_over(&self, is_taking_over: bool) {
        self.is_taking_over.set(is_taking_over);
        self.publish();
    }

    pub fn set_caught_up(&self) {
        self.is_caught_up.set(true);
    }

    /// Returns whether that is news.
    pub fn set_provisional(&self, is_provisional: bool) -> bool {
        let provisional_in = is_provisional.then(|| self.epoch());
        self.provisional_in.replace(provisional_in) != provisional_in
    }

    pub fn set_resigning(&self, is_resigning: bool) {
        self.is_resigning.set(is_resigning);
        self.publish();
    }

    pub fn set_life(&self, life: Life) {
        self.life.set(life);
        self.publish();
    }

    pub fn is_stopping(&self) -> bool {
        self.life.get() != Life::Running
    }

    /// It is being made master by one that has waited for it to have everything.
    pub fn is_being_handed_over_to(&self) -> bool {
        self.is_being_handed_over_to.get()
    }

    pub fn set_being_handed_over_to(&self, is_so: bool) {
        self.is_being_handed_over_to.set(is_so);
    }

    pub fn switchover_phase(&self) -> SwitchoverPhase {
        self.switchover_phase.get()
    }

    pub fn is_master(&self) -> bool {
        self.is_master.get()
    }

    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up.get()
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch.get()
    }

    pub fn state(&self) -> RoleState {
        let (is_taking_over, phase) = (self.is_taking_over(), self.switchover_phase.get());
        let is_serving = self.is_master() && !is_taking_over;
        let is_draining = self.is_resigning.get() || phase == SwitchoverPhase::Closed;
        let life = self.life.get();
        RoleState {
            life,
            says_master: is_serving && phase < SwitchoverPhase::Announced && life < Life::Closing,
            is_taking_over,
            takes_writes: is_serving && !is_draining,
            is_draining,
        }
    }

    fn publish(&self) {
        // If the host fails here, it would go on refusing or taking writes by the old state.
        let is_published = Cell::new(false);
        let _retry = Finally(|| {
            if !is_published.get() {
                self.this.spawn(&self.host, "publish", async |this| {
                    this.host.sleep(PUBLISH_PAUSE).await;
                    this.publish();
                });
            }
        });
        self.host.publish(self.state());
        is_published.set(true);
        self.context.changed.announce();
    }

    pub fn not_master(&self) -> Error {
        let place = self.context.place();
        let master = self.host.master_of(&place.replicaset).filter(|id| *id != place.instance);
        Error::NonMaster {
            replica: place.instance.clone(),
            replicaset: place.replicaset.clone(),
            master: master.clone(),
        }
    }

    pub fn check_master(&self) -> Result {
        if self.is_master() { Ok(()) } else { Err(self.not_master()) }
    }

    /// Fails unless this instance may decide about buckets, and has been master all through
    /// `epoch`.
    pub fn check_authority(&self, epoch: Epoch) -> Result {
        if !self.is_master() || epoch != self.epoch() {
            return Err(self.not_master());
        }
        let place = self.context.place();
        if !self.is_caught_up() {
            return Err(Error::MasterNotSynced {
                replica: place.instance.clone(),
                replicaset: place.replicaset.clone(),
            });
        }
        Ok(())
    }

    pub fn authority(&self) -> Result<Epoch> {
        self.check_authority(self.epoch()).map(|()| self.epoch())
    }

    /// Like `authority`, after giving a new master a moment to catch up.
    pub async fn await_authority(&self) -> Result<Epoch> {
        let is_decided = || !self.is_master() || self.is_caught_up() || !self.host.may_wait();
        self.host
            .until(&self.context.changed, self.host.after(CATCH_UP_PATIENCE), is_decided)
            .await;
        self.authority()
    }

    /// It is master, and takes no writes yet.
    pub fn is_taking_over(&self) -> bool {
        self.is_taking_over.get()
    }

    /// Holds a call that has come too early, where that is possible.
    pub async fn await_take_over(&self) {
        let deadline = self
            .host
            .after(seconds(self.context.place().config.master_catch_up_timeout) + TAKE_OVER_GRACE);
        let is_over = || !self.is_taking_over() || !self.host.may_wait();
        self.host.until(&self.context.changed, deadline, is_over).await;
    }

    /// Fails unless this instance has authority or is a provisional master, and has been master all
    /// through `epoch`.
    pub fn check_may_settle(&self, epoch: Epoch) -> Result {
        let is_provisional = epoch == self.epoch() && self.provisional_in.get() == Some(epoch);
        if is_provisional { Ok(()) } else { self.check_authority(epoch) }
    }

    pub fn right_to_settle(&self) -> Result<Epoch> {
        self.check_may_settle(self.epoch()).map(|()| self.epoch())
    }

    pub async fn await_right_to_settle(&self) -> Result<Epoch> {
        let is_decided = || !self.is_master() || self.right_to_settle().is_ok();
        self.host
            .until(&self.context.changed, self.host.after(CATCH_UP_PATIENCE), is_decided)
            .await;
        self.right_to_settle()
    }

    pub fn is_switching_over(&self) -> bool {
        self.switchover_phase.get() != SwitchoverPhase::Idle
    }

    pub fn enter_phase(&self, phase: SwitchoverPhase) {
        self.switchover_phase.set(phase);
        self.publish();
    }
}
