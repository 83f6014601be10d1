//! All the state of one run: hosts, configs, and the chance that a seed stands for.

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use vshard::config::{Config, InstanceId, MasterMode, ReplicasetId};

use crate::database::Database;
use crate::faults::Faults;
use crate::invariants::{Invariant, Violation};
use crate::ledger::{Counts, Ledger};
use crate::network::Wires;
use crate::process::{Process, Storage};
use crate::scheduler::{HostId, MS, Scheduler, Time};

/// Replicaset `r` has the hosts from `r * SEATS` on. Routers follow, then the operator.
pub const SEATS: usize = 3;

/// Prints a line of the story of a run that `SEED` replays.
macro_rules! trace {
    ($world:expr, $($words:tt)*) => {
        if $world.is_traced {
            println!("{:>10.3} ms  {}", $world.now() * 1000.0, format_args!($($words)*));
        }
    };
}
pub(crate) use trace;

pub fn replicaset_id(replicaset: usize) -> ReplicasetId {
    id('r', replicaset).as_str().into()
}

pub fn instance_id(host: HostId) -> InstanceId {
    id('i', host).as_str().into()
}

/// Four digits, so that ids order as their numbers do.
fn id(letter: char, number: usize) -> String {
    let digits = [1000, 100, 10, 1].map(|unit| char::from(b'0' + (number / unit % 10) as u8));
    [letter].into_iter().chain(digits).collect()
}

/// The replicaset or the host that an id names.
pub fn number(id: &str) -> usize {
    id[1..].parse().expect("ids are a letter and a number")
}

pub fn seats(replicaset: usize) -> Range<HostId> {
    replicaset * SEATS..(replicaset + 1) * SEATS
}

/// One edition of the config, with its ids turned into numbers.
pub struct Edition {
    pub serial: u32,
    pub config: Arc<Config>,
    /// For each replicaset; empty where it is not in the config.
    pub members: Vec<Vec<HostId>>,
    pub fixed_masters: Vec<Option<HostId>>,
}

impl Edition {
    pub fn new(serial: u32, config: Config, replicasets: usize) -> Rc<Self> {
        let (mut members, mut fixed_masters) = (vec![vec![]; replicasets], vec![None; replicasets]);
        for (id, replicaset) in &config.sharding {
            let r = number(id.as_str());
            members[r] = replicaset.instances.keys().map(|id| number(id.as_str())).collect();
            if let MasterMode::Fixed(Some(master)) = &replicaset.master {
                fixed_masters[r] = Some(number(master.as_str()));
            }
        }
        Rc::new(Self { serial, config: Arc::new(config), members, fixed_masters })
    }

    pub fn replicasets(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&r| !self.members[r].is_empty())
    }

    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.members.iter().flatten().copied()
    }
}

/// What outlives a crash of the process on it.
pub struct Machine {
    /// The config file.
    pub edition: RefCell<Rc<Edition>>,
    pub database: RefCell<Database>,
    /// The option of `box.cfg`. With elections, only a leader is writable besides.
    pub is_read_only: Cell<bool>,
    pub is_leader: Cell<bool>,
    pub has_restore_mark: Cell<bool>,
    pub process: RefCell<Option<Process>>,
    pub storage: RefCell<Option<Rc<Storage>>>,
    pub isolated_until: Cell<Time>,
    /// It applies nothing from other instances before then.
    pub lagging_until: Cell<Time>,
}

pub struct Group {
    /// The instance that the operator means to be master.
    pub leader: Cell<HostId>,
    /// Its instances elect their master, and `_bucket` is synchronous.
    pub has_elections: bool,
    /// So is the sharded space.
    pub has_synchronous_rows: bool,
    /// Its instances have been out of each other's reach, so some may have been done without.
    pub has_been_split: Cell<bool>,
    /// A master has changed `_bucket` without an instance's changes, so steps may come twice.
    pub has_had_provisional_master: Cell<bool>,
    pub has_had_switchover: Cell<bool>,
    pub has_had_rejection: Cell<bool>,
    /// A crash or an operator has changed its master, which no switchover can allow for.
    pub has_been_overruled: Cell<bool>,
    /// The hosts that have watched it.
    pub watchers: RefCell<Vec<HostId>>,
}

pub struct World {
    pub rng: RefCell<Rng>,
    pub scheduler: Scheduler,
    pub wires: Wires,
    pub machines: Vec<Machine>,
    pub groups: Vec<Group>,
    pub faults: Faults,
    pub ledger: RefCell<Ledger>,
    pub violation: RefCell<Option<Violation>>,
    pub is_traced: bool,
}

/// What is left of a run.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub violation: Option<Violation>,
    pub counts: Counts,
    pub ended_at: Time,
}

impl World {
    /// `replicasets` counts those too that later editions add.
    pub fn new(rng: Rng, config: Config, replicasets: usize, routers: usize) -> Self {
        let hosts = replicasets * SEATS + routers + 1;
        let ledger = RefCell::new(Ledger::new(config.bucket_count));
        let edition = Edition::new(0, config, replicasets);
        let machine = |_| Machine {
            edition: RefCell::new(edition.clone()),
            database: RefCell::default(),
            is_read_only: Cell::default(),
            is_leader: Cell::default(),
            has_restore_mark: Cell::default(),
            process: RefCell::default(),
            storage: RefCell::default(),
            isolated_until: Cell::default(),
            lagging_until: Cell::default(),
        };
        let group = |r| Group {
            leader: Cell::new(r * SEATS),
            has_elections: false,
            has_synchronous_rows: false,
            has_been_split: Cell::default(),
            has_had_provisional_master: Cell::default(),
            has_had_switchover: Cell::default(),
            has_had_rejection: Cell::default(),
            has_been_overruled: Cell::default(),
            watchers: RefCell::default(),
        };
        Self {
            rng: RefCell::new(rng),
            scheduler: Scheduler::new(hosts),
            wires: Wires::default(),
            machines: (0..hosts).map(machine).collect(),
            groups: (0..replicasets).map(group).collect(),
            faults: Faults::default(),
            ledger,
            violation: RefCell::default(),
            is_traced: false,
        }
    }

    /// Runs until `main`, a task of the operator, ends or an invariant breaks.
    pub fn run(self, most_polls: u64, main: impl AsyncFnOnce(&Rc<Self>) + 'static) -> Outcome {
        let (world, is_over) = (Rc::new(self), Rc::new(Cell::new(false)));
        let flag = is_over.clone();
        world.spawn(0.0, async move |world| {
            main(&world).await;
            flag.set(true);
        });
        while !is_over.get() && world.violation.borrow().is_none() {
            world.scheduler.step();
            if world.scheduler.polls.get() > most_polls {
                world.violate(Invariant::NoBusyLoop, format!("tasks have run {most_polls} times"));
            }
        }
        let processes: Vec<_> = world.machines.iter().filter_map(|m| m.process.take()).collect();
        processes.iter().for_each(|process| process.is_alive.set(false));
        world.scheduler.end_tasks(|_| true);
        world.machines.iter().for_each(|machine| drop(machine.storage.take()));
        drop(processes);
        let world = Rc::into_inner(world).expect("nothing of a run outlives it");
        let mut counts = world.ledger.take().counts;
        counts.insert("runs of a task".into(), world.scheduler.polls.get());
        Outcome { violation: world.violation.take(), counts, ended_at: world.now() }
    }

    pub fn now(&self) -> Time {
        self.scheduler.now()
    }

    pub async fn sleep(&self, time: Time) {
        self.scheduler.sleep_until(self.now() + time).await;
    }

    /// Starts a task of the operator, whom no fault touches.
    pub fn spawn(self: &Rc<Self>, delay: Time, task: impl AsyncFnOnce(Rc<Self>) + 'static) {
        let world = self.clone();
        let task = Box::pin(async move { task(world).await });
        self.scheduler.spawn_at(self.operator(), self.now() + delay, task);
    }

    pub fn after(self: &Rc<Self>, delay: Time, action: impl FnOnce(&Rc<Self>) + 'static) {
        self.spawn(delay, async move |world| action(&world));
    }

    pub fn operator(&self) -> HostId {
        self.machines.len() - 1
    }

    pub fn routers(&self) -> Range<HostId> {
        self.groups.len() * SEATS..self.operator()
    }

    pub fn newest(&self) -> Rc<Edition> {
        self.machines[self.operator()].edition.borrow().clone()
    }

    pub fn leader(&self, replicaset: usize) -> HostId {
        self.groups[replicaset].leader.get()
    }

    pub fn has_elections(&self, host: HostId) -> bool {
        self.groups[host / SEATS].has_elections
    }

    pub fn database(&self, host: HostId) -> RefMut<'_, Database> {
        self.machines[host].database.borrow_mut()
    }

    pub fn is_up(&self, host: HostId) -> bool {
        self.machines[host].process.borrow().is_some()
    }

    pub fn is_writable(&self, host: HostId) -> bool {
        let machine = &self.machines[host];
        !machine.is_read_only.get() && (machine.is_leader.get() || !self.has_elections(host))
    }

    pub fn process(&self, host: HostId) -> Option<Process> {
        self.machines[host].process.borrow().clone()
    }

    pub fn storage(&self, host: HostId) -> Option<Rc<Storage>> {
        self.machines[host].storage.borrow().clone()
    }

    pub fn count(&self, what: &'static str) {
        *self.ledger.borrow_mut().counts.entry(what.into()).or_default() += 1;
    }

    pub fn chance(&self, percent: u32) -> bool {
        percent > 0 && self.rng.borrow_mut().u32(..100) < percent
    }

    pub fn below(&self, bound: usize) -> usize {
        self.rng.borrow_mut().usize(..bound)
    }

    pub fn up_to(&self, longest: Time) -> Time {
        self.rng.borrow_mut().f64() * longest
    }

    pub fn choose<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items: Vec<_> = items.into_iter().collect();
        self.rng.borrow_mut().choice(items)
    }

    /// The time that a message or a disk write takes: about a millisecond, with a long tail.
    pub fn delay(&self) -> Time {
        let is_slow = self.misfortune(self.faults.slow_percent);
        0.1 * MS + self.up_to(if is_slow { 300.0 * MS } else { 2.0 * MS })
    }
}
