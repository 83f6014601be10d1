//! The storage's protocols, as sequential code with waits. They reach the world only through
//! [`Host`], so production and the simulator run the same code.
//!
//! All runs in one thread. A task is undisturbed between two `await`s, and holds no borrow
//! across one.

pub mod bootstrap;
mod by_hand;
mod condition;
mod error;
pub mod host;
mod journal;
pub mod peers;
mod place;
mod reads;
mod rebalancer;
mod records;
mod recovery;
mod replication;
mod role;
mod service;
pub mod transfer;
pub mod wait;
pub mod wire;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

pub use condition::Condition;
pub use error::{Code, Details, Error, Field, Origin, Result};
pub use host::Host;
pub use place::Place;
pub use reads::{map, turns};
pub use replication::vclock::Vclock;
pub use role::{Succession, switchover};

use host::{Session, Time};
use service::Service;

pub struct Storage<H: Host> {
    pub host: H,
    this: Weak<Self>,
    place: RefCell<Rc<Place>>,
    /// The first `cfg` has ended.
    is_open: Cell<bool>,
    started_at: Cell<Time>,
    /// Announces a change of the role or of `_bucket`, and the end of what others wait for.
    changed: wait::Signal,
    role: role::Role,
    survivors: replication::survivors::Survivors,
    leases: replication::lease::Leases,
    records: records::Records,
    turns: turns::Turns,
    witnesses: reads::witnesses::Witnesses,
    reads: reads::session::Reads,
    outgoing: transfer::Outgoing,
    journal: Rc<journal::Journal<H>>,
    late_writes: recovery::late::LateWrites<H>,
    intakes: transfer::Intakes<H>,
    fences: transfer::Fences,
    recovery: recovery::Recovery,
    collector: recovery::collector::Collector,
    rebalancer: rebalancer::Rebalancer,
    mover: rebalancer::Mover,
    room: transfer::room::Room,
    sizes: rebalancer::sizes::Sizes,
}

impl<H: Host> Storage<H> {
    /// No service runs before `open`.
    pub fn new(host: H, place: Place) -> Rc<Self> {
        let journal = Rc::new(journal::Journal::new(host.clone()));
        Rc::new_cyclic(|this| Self {
            late_writes: recovery::late::LateWrites::new(host.clone(), journal.clone()),
            journal,
            host,
            this: this.clone(),
            place: RefCell::new(Rc::new(place)),
            is_open: Cell::new(false),
            started_at: Cell::new(0.0),
            changed: Default::default(),
            role: Default::default(),
            survivors: Default::default(),
            leases: Default::default(),
            records: Default::default(),
            turns: Default::default(),
            witnesses: Default::default(),
            reads: Default::default(),
            outgoing: Default::default(),
            intakes: Default::default(),
            fences: Default::default(),
            recovery: Default::default(),
            collector: Default::default(),
            rebalancer: Default::default(),
            mover: Default::default(),
            room: Default::default(),
            sizes: Default::default(),
        })
    }

    pub fn open(&self) {
        if !self.is_open.replace(true) {
            self.started_at.set(self.host.now());
            self.start_take_over();
        }
    }

    /// The host goes on with `reconcile`.
    pub fn configure(&self, place: Place) {
        let old = self.place.replace(Rc::new(place));
        let new = self.place();
        let (old, new) = (&old.own().instances, &new.own().instances);
        if !old.keys().eq(new.keys()) {
            self.recovery.forget();
            self.survivors
                .set_ours(self.survivors.are_ours() && new.keys().all(|id| old.contains_key(id)));
        }
        self.mover.start_afresh();
        self.void_plan();
        self.turns.changed.announce();
    }

    /// Starts, wakes or stops each service, in the order in which they depend on one another.
    /// The host calls this after a change of the config, of the role or of any master.
    pub fn reconcile(&self) {
        self.count_late_changes();
        let is_master = self.is_open.get() && self.is_master() && !self.is_taking_over();
        let is_behind = is_master && !self.is_caught_up();
        self.set_running(|s| &s.role.catch_up, is_behind, async |s| s.catch_up_step().await);
        self.set_running(|s| &s.recovery.service, is_master, async |s| s.recovery_step().await);
        self.set_running(|s| &s.collector.service, is_master, async |s| s.collector_step().await);
        let has_all = is_master && !is_behind;
        self.set_running(|s| &s.recovery.restater, has_all, async |s| s.restate_step().await);
        self.run_mover();
        self.place_rebalancer(self.is_open.get());
        self.changed.announce();
    }

    /// Gives up what an earlier reign had under way.
    fn drop_work(&self) {
        self.intakes.end(None);
        self.recovery.forget();
        self.collector.forget();
        self.inherit_leases();
        self.late_writes.forget();
        self.mover.start_afresh();
    }

    /// A connection to this instance has ended.
    pub fn end_session(&self, session: Session) {
        self.intakes.end(Some(session));
        self.turns.end_session(session);
        self.survivors.end_session(session, self.host.now());
        self.forget_writer(session);
    }

    fn services(&self) -> [&Service; 5] {
        let Self { role, recovery, collector, mover, rebalancer, .. } = self;
        [&role.catch_up, &recovery.service, &collector.service, &mover.service, &rebalancer.service]
    }

    /// Has the service of that name take its next step now.
    pub fn wake(&self, name: &str) {
        self.services().into_iter().filter(|s| s.name() == name).for_each(Service::wake);
    }

    pub fn is_rebalancing(&self) -> bool {
        self.mover.is_busy()
    }

    pub fn place(&self) -> Rc<Place> {
        self.place.borrow().clone()
    }

    /// Whether no other config has been applied since.
    fn is_at(&self, place: &Rc<Place>) -> bool {
        Rc::ptr_eq(&self.place.borrow(), place)
    }

    fn handle(&self) -> Rc<Self> {
        self.this.upgrade().expect("a storage is made in an Rc, and this one is borrowed")
    }

    fn spawn(&self, name: &'static str, task: impl AsyncFnOnce(Rc<Self>) + 'static) {
        let storage = self.handle();
        self.host.spawn(name, Box::pin(async move { task(storage).await }));
    }
}
