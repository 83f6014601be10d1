//! A running router or storage, and what lua/vshard/storage/setup does around the protocols:
//! it starts them, and tells them of configs and roles.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use vshard::bucket::BucketId;
use vshard::bucket::state::References;
use vshard::protocol::time::seconds;
use vshard::protocol::wait::{Finally, Signal};
use vshard::router::map::Sharing;
use vshard::storage::context::place::Place;
use vshard::storage::host::RoleState;

use crate::network::{Connection, Socket};
use crate::scheduler::{HostId, MS, Time};
use crate::search::Watch;
use crate::world::{Edition, SEATS, World, instance_id, trace};

/// A new master serves for this long before it starts its services.
const HEAD_START: Time = 5.0 * MS;

pub type Storage = vshard::storage::Storage<Process>;

/// What a crash loses.
pub struct Memory {
    pub world: Rc<World>,
    pub id: HostId,
    pub is_alive: Cell<bool>,
    pub edition: RefCell<Rc<Edition>>,
    is_configuring: Cell<bool>,
    pub connections: RefCell<BTreeMap<HostId, Rc<Connection>>>,
    pub watches: RefCell<BTreeMap<usize, Watch>>,
    /// A watch has found something, or the config has changed.
    pub news: Signal,
    /// A router's guess at each bucket's replicaset.
    pub routes: RefCell<BTreeMap<BucketId, usize>>,
    pub sharing: Rc<Sharing<Socket>>,
    pub view: RefCell<crate::views::View>,
    pub role_state: Cell<RoleState>,
    pub fenced: RefCell<Vec<BucketId>>,
    pub withheld: RefCell<Vec<BucketId>>,
    pub withholds_all: Cell<bool>,
    pub references: RefCell<BTreeMap<BucketId, References>>,
    /// A vclock in the replicaset has grown.
    pub progress: Signal,
    pub is_flushing: Cell<bool>,
    /// Commands of the operator that have not returned.
    pub commands: Cell<u32>,
    /// Whether changes are on their way from each seat.
    pub appliers: [Cell<bool>; SEATS],
}

#[derive(Clone)]
pub struct Process(pub Rc<Memory>);

impl std::ops::Deref for Process {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.0
    }
}

impl World {
    pub fn start(self: &Rc<Self>, host: HostId) {
        let machine = &self.machines[host];
        let process = Process(Rc::new(Memory {
            world: self.clone(),
            id: host,
            is_alive: Cell::new(true),
            edition: machine.edition.clone(),
            is_configuring: Cell::default(),
            connections: RefCell::default(),
            watches: RefCell::default(),
            news: Signal::default(),
            routes: RefCell::default(),
            sharing: Rc::default(),
            view: RefCell::default(),
            role_state: Cell::default(),
            fenced: RefCell::default(),
            withheld: RefCell::default(),
            withholds_all: Cell::default(),
            references: RefCell::default(),
            progress: Signal::default(),
            is_flushing: Cell::default(),
            commands: Cell::default(),
            appliers: Default::default(),
        }));
        machine.process.replace(Some(process.clone()));
        if self.routers().contains(&host) {
            return process.adopt(process.edition());
        }
        let storage = Storage::new(process.clone(), process.place());
        machine.storage.replace(Some(storage.clone()));
        process.adopt(process.edition());
        storage.open();
        storage.reconcile();
        if self.now() > 0.0 {
            trace!(self, "host {host} starts");
            self.note_repair(host);
        }
    }

    /// An instance may be within reach again.
    pub fn note_repair(&self, host: HostId) {
        self.wires.repaired.announce();
        if host < self.routers().start {
            self.announce(host, false);
            self.replicate(host / SEATS);
        }
    }

    pub fn crash(&self, host: HostId) {
        let Some(process) = self.process(host) else { return };
        trace!(self, "host {host} crashes");
        self.groups[host / SEATS].has_been_split.set(true);
        self.groups[host / SEATS].has_been_overruled.set(true);
        process.is_alive.set(false);
        for peer in 0..self.operator() {
            self.disconnect(host, peer);
            self.disconnect(peer, host);
        }
        let machine = &self.machines[host];
        drop((machine.process.take(), machine.storage.take()));
        self.scheduler.end_tasks(|owner| owner == host);
        self.scheduler.frozen_until[host].set(0.0);
        if self.chance(50) {
            self.write_log(host, usize::MAX);
        } else {
            self.fail_log(host);
        }
        if self.has_elections(host) {
            machine.is_leader.set(false);
            machine.is_read_only.set(false);
        }
        self.announce(host, false);
        self.replicate(host / SEATS);
    }

    /// `box.cfg{read_only = ...}`, which in an auto replicaset decides the role.
    pub fn set_read_only(&self, host: HostId, is_read_only: bool) {
        if self.machines[host].is_read_only.replace(is_read_only) != is_read_only {
            self.refresh_role(host);
        }
    }

    /// A storage's watcher notices a moment later that it has become writable or read-only.
    pub fn refresh_role(&self, host: HostId) {
        self.process(host).inspect(|p| p.start_task(async |process| process.follow_role()));
    }
}

impl Process {
    pub fn spawn_at(&self, time: Time, task: impl AsyncFnOnce(Process) + 'static) {
        if self.is_alive.get() {
            let process = self.clone();
            self.world.scheduler.spawn_at(self.id, time, Box::pin(async { task(process).await }));
        }
    }

    pub fn start_task(&self, task: impl AsyncFnOnce(Process) + 'static) {
        self.spawn_at(self.world.now(), task);
    }

    /// The cluster is not at rest until this is dropped.
    pub fn command(&self) -> impl Drop {
        self.commands.update(|commands| commands + 1);
        Finally(|| self.commands.update(|commands| commands - 1))
    }

    pub fn edition(&self) -> Rc<Edition> {
        self.edition.borrow().clone()
    }

    pub fn replicaset(&self) -> usize {
        self.id / SEATS
    }

    pub fn storage(&self) -> Rc<Storage> {
        self.world.storage(self.id).expect("only a running storage has tasks")
    }

    fn place(&self) -> Place {
        let place = Place::new(self.edition().config.clone(), instance_id(self.id).as_str());
        place.expect("an instance gets only configs that have it")
    }

    /// Applies the config file, once the `cfg` that is under way has ended.
    pub async fn reload(self) {
        if self.is_configuring.replace(true) {
            return;
        }
        let file = || self.world.machines[self.id].edition.borrow().clone();
        while self.edition().serial < file().serial {
            let edition = file();
            if let Some(storage) = self.world.storage(self.id)
                && storage.role.is_master()
                && edition.fixed_masters[self.replicaset()].is_some_and(|next| next != self.id)
                && !self.world.faults.replicas_stay_writable
            {
                trace!(self.world, "host {} resigns", self.id);
                self.world.count("resignations");
                storage
                    .resignation
                    .resign(seconds(edition.config.sync_timeout))
                    .await
                    .expect("box.cfg does not fail");
                storage.resignation.end_resignation();
            }
            trace!(self.world, "host {} takes edition {}", self.id, edition.serial);
            self.adopt(edition);
        }
        self.is_configuring.set(false);
    }

    fn adopt(&self, edition: Rc<Edition>) {
        self.edition.replace(edition.clone());
        let peers: Vec<_> = self.connections.borrow().keys().copied().collect();
        let gone = peers.into_iter().filter(|peer| !edition.members[peer / SEATS].contains(peer));
        gone.for_each(|peer| self.world.disconnect(self.id, peer));
        let watched: Vec<_> = self.watches.borrow().keys().copied().collect();
        watched.into_iter().for_each(|r| self.demand(r));
        self.news.announce();
        let Some(storage) = self.world.storage(self.id) else {
            return edition.replicasets().for_each(|r| self.demand(r));
        };
        if let Some(master) = edition.fixed_masters[self.replicaset()] {
            let is_read_only = master != self.id && !self.world.faults.replicas_stay_writable;
            self.world.machines[self.id].is_read_only.set(is_read_only);
        }
        storage.configure(self.place());
        self.demand(self.replicaset());
        self.follow_role();
        storage.reconcile();
    }

    pub fn follow_role(&self) {
        let (world, storage) = (&self.world, self.storage());
        let fixed = self.edition().fixed_masters[self.replicaset()];
        let is_master = fixed.map_or(world.is_writable(self.id), |m| m == self.id);
        if is_master == storage.role.is_master() {
            return;
        }
        trace!(world, "host {} is master: {is_master}", self.id);
        storage.set_master(is_master);
        if is_master {
            self.spawn_at(world.now() + HEAD_START, async |master| master.storage().reconcile());
        } else {
            storage.reconcile();
        }
    }
}
