//! All the state of one run: hosts, configs, and the chance that a seed stands for.

use std::cell::RefMut;
use std::rc::Rc;

use vshard::config::{Config, InstanceId, MasterMode, ReplicasetId};

use crate::bugs::Bug;
use crate::faults::Faults;
use crate::invariants::{Ledger, Violation};
use crate::network::Network;
use crate::router::Router;
use crate::scheduler::{Host, HostId, MS, SECOND, Scheduler, Time};
use crate::storage::Storage;

/// Replicaset `r` has the hosts from `r * SEATS` on. Routers follow, then the operator.
pub const SEATS: usize = 3;

/// Prints a line of the story of a run that `SEED` replays.
macro_rules! trace {
    ($world:expr, $($words:tt)*) => {{
        let (is_traced, now) = { let world = &$world; (world.is_traced, world.scheduler.now) };
        if is_traced {
            println!("{:>10.3} ms  {}", now as f64 / 1000.0, format_args!($($words)*));
        }
    }};
}
pub(crate) use trace;

pub fn replicaset_id(replicaset: usize) -> ReplicasetId {
    format!("r{replicaset:04}").as_str().into()
}

pub fn instance_id(host: HostId) -> InstanceId {
    format!("i{host:04}").as_str().into()
}

/// The replicaset or the host that an id names.
pub fn number(id: &str) -> usize {
    id[1..].parse().expect("ids are a letter and a number")
}

/// One edition of the config, with its ids turned into numbers.
pub struct Edition {
    pub serial: u32,
    pub config: Config,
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
        Rc::new(Self { serial, config, members, fixed_masters })
    }

    pub fn replicasets(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&r| !self.members[r].is_empty())
    }
}

pub struct World {
    pub rng: fastrand::Rng,
    pub scheduler: Scheduler,
    pub network: Network,
    pub storages: Vec<Storage>,
    pub routers: Vec<Router>,
    /// What each host is configured with. The operator's is the newest.
    pub editions: Vec<Rc<Edition>>,
    /// The instance of each replicaset that the operator means to be master.
    pub leaders: Vec<HostId>,
    /// How long a rebalancer rests after it has found balance.
    pub idle_pause: Time,
    pub faults: Faults,
    pub ledger: Ledger,
    pub bug: Option<Bug>,
    pub violation: Option<Violation>,
    pub is_traced: bool,
}

impl World {
    /// `replicasets` counts those too that later editions add.
    pub fn new(rng: fastrand::Rng, config: Config, replicasets: usize, routers: usize) -> Self {
        let hosts = replicasets * SEATS + routers + 1;
        Self {
            rng,
            scheduler: Scheduler::new(hosts),
            network: Network::default(),
            storages: (0..replicasets * SEATS).map(|_| Storage::default()).collect(),
            routers: (0..routers).map(|_| Router::default()).collect(),
            ledger: Ledger::new(config.bucket_count),
            editions: vec![Edition::new(0, config, replicasets); hosts],
            leaders: (0..replicasets).map(|r| r * SEATS).collect(),
            idle_pause: 30 * SECOND,
            faults: Faults::default(),
            bug: None,
            violation: None,
            is_traced: false,
        }
    }

    pub fn operator(&self) -> HostId {
        self.editions.len() - 1
    }

    pub fn newest(&self) -> Rc<Edition> {
        self.editions[self.operator()].clone()
    }

    /// The other instances of a storage's replicaset, as its own config has them.
    pub fn replicas(&self, host: HostId) -> impl Iterator<Item = HostId> {
        self.editions[host].members[host / SEATS].iter().copied().filter(move |&peer| peer != host)
    }

    /// The time that a message or a disk write takes: about a millisecond, with a long tail.
    pub fn delay(&mut self) -> Time {
        let is_slow = self.faults.are_on && self.rng.u32(..100) < self.faults.slow_percent;
        self.rng.u64(MS / 10..if is_slow { 300 * MS } else { 2 * MS })
    }
}

impl Host {
    pub fn storage(&self) -> RefMut<'_, Storage> {
        RefMut::map(self.world(), |world| &mut world.storages[self.id])
    }

    pub fn edition(&self) -> Rc<Edition> {
        self.world().editions[self.id].clone()
    }

    pub fn replicaset(&self) -> usize {
        self.id / SEATS
    }

    pub fn has(&self, bug: Bug) -> bool {
        self.world().bug == Some(bug)
    }

    pub async fn pause(&self) {
        let delay = self.world().delay();
        self.sleep(delay).await;
    }
}
