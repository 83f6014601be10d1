//! Everything that goes wrong, and everything that people do to a cluster meanwhile.

use vshard::bucket::state::Status;
use vshard::config::{Config, Replicaset};

use crate::scheduler::{Host, HostId, MS, SECOND, Time};
use crate::world::{SEATS, World, instance_id, replicaset_id, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    LostConnection,
    Partition,
    Isolation,
    Crash,
    Freeze,
    LaggingReplica,
    MasterSwitch,
    /// An instance never comes back, and is taken out of the config.
    InstanceLost,
    /// A replica stops applying changes, and a little later is made master.
    LaggardPromoted,
    /// The same, and the former master is lost.
    LaggardInherits,
    NewWeight,
    NewLock,
    NewReplicaset,
    /// A drained replicaset is switched off and taken out of the config.
    ReplicasetRetired,
    NewRebalancerFlags,
    Pin,
}

use Fault::*;

pub const ALL: [Fault; 16] = [
    LostConnection,
    Partition,
    Isolation,
    Crash,
    Freeze,
    LaggingReplica,
    MasterSwitch,
    InstanceLost,
    LaggardPromoted,
    LaggardInherits,
    NewWeight,
    NewLock,
    NewReplicaset,
    ReplicasetRetired,
    NewRebalancerFlags,
    Pin,
];

/// Each run has its own mix: a rare coincidence is likelier where little else happens.
#[derive(Default)]
pub struct Faults {
    pub are_on: bool,
    pub kinds: Vec<Fault>,
    pub has_elections: bool,
    pub slow_percent: u32,
    pub failed_write_percent: u32,
    pub long_write_percent: u32,
    /// The chance that a step of a transfer or of recovery draws a fault on its replicaset.
    pub aimed_percent: u32,
    pub longest: Time,
    /// Replicasets that are not in the config yet.
    pub spares: Vec<(usize, Replicaset)>,
}

impl World {
    /// How long a user's function runs before it commits.
    pub fn write_duration(&mut self) -> Time {
        let is_long = self.faults.are_on && self.rng.u32(..100) < self.faults.long_write_percent;
        self.rng.u64(..if is_long { 800 * MS } else { 2 * MS })
    }

    pub fn disk_fails(&mut self) -> bool {
        self.faults.are_on && self.rng.u32(..100) < self.faults.failed_write_percent
    }
}

fn entry(config: &mut Config, replicaset: usize) -> &mut Replicaset {
    config.sharding.get_mut(&replicaset_id(replicaset)).expect("the replicaset is in the config")
}

impl Host {
    /// The moments that matter are milliseconds long, so faults are drawn to them.
    pub fn tempt_fate(&self) {
        let mut world = self.world();
        if world.faults.are_on && world.rng.u32(..100) < world.faults.aimed_percent {
            let (operator, delay, r) =
                (world.operator(), world.rng.u64(..5 * MS), self.replicaset());
            drop(world);
            self.at(operator).after(delay, move |operator| operator.strike(r));
        }
    }

    pub fn choose<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items: Vec<_> = items.into_iter().collect();
        self.world().rng.choice(items)
    }

    pub fn strike(&self, replicaset: usize) {
        let kinds = self.world().faults.kinds.clone();
        let is_open = self.world().faults.are_on && !self.edition().members[replicaset].is_empty();
        if let Some(fault) = self.choose(kinds).filter(|_| is_open)
            && self.inflict(fault, replicaset).is_some()
        {
            self.world().ledger.count(&format!("faults: {fault:?}"), 1);
        }
    }

    /// `None` if the fault cannot happen there now.
    fn inflict(&self, fault: Fault, r: usize) -> Option<()> {
        let (edition, leader) = (self.edition(), self.world().leaders[r]);
        let members = || edition.members[r].clone().into_iter();
        let victim = self.choose(members().chain([leader; 2]))?;
        let heir = self.choose(members().filter(|&member| member != victim));
        let peer = self.world().rng.usize(..self.id);
        let longest = self.world().faults.longest;
        let duration = self.world().rng.u64(..longest);
        let end = self.now() + duration;
        trace!(self.world(), "{fault:?} at host {victim}, for {} ms", duration / MS);
        let fail_over = || {
            if victim == leader && self.world().rng.bool() {
                heir.into_iter().for_each(|heir| self.promote(heir));
            }
        };
        match fault {
            LostConnection => (0..self.id).for_each(|peer| {
                if self.world().rng.bool() {
                    self.world().reset(victim, peer);
                }
            }),
            Partition => self.world().link(victim, peer).stalled_until = end,
            Isolation => {
                (0..self.id).for_each(|peer| self.world().link(victim, peer).stalled_until = end);
                fail_over();
            }
            Crash => {
                self.crash(victim);
                self.after(duration, move |operator| operator.start(victim));
                fail_over();
            }
            Freeze => {
                self.world().scheduler.processes[victim].frozen_until = end;
                fail_over();
            }
            LaggingReplica => self.at(heir?).storage().lagging_until = end,
            MasterSwitch => self.promote(heir?),
            InstanceLost => self.lose(victim, heir?),
            LaggardPromoted | LaggardInherits => {
                let heir = heir.filter(|_| victim == leader)?;
                self.at(heir).storage().lagging_until = end;
                let delay = self.world().rng.u64(..=duration.min(100 * MS));
                self.after(delay, move |operator| {
                    let is_unchanged = operator.edition().members[r] == edition.members[r];
                    if is_unchanged && fault == LaggardInherits {
                        operator.lose(victim, heir);
                    } else if is_unchanged {
                        operator.promote(heir);
                    }
                });
            }
            NewWeight => {
                let has_weight =
                    |other: usize| edition.config.sharding[&replicaset_id(other)].weight > 0.0;
                let may_drain = edition.replicasets().any(|other| other != r && has_weight(other));
                let weight = self.choose([0.0, 0.0, 1.0, 3.0]).filter(|w| may_drain || *w > 0.0)?;
                self.reconfigure(|config| entry(config, r).weight = weight);
            }
            NewLock => self.reconfigure(|config| entry(config, r).lock ^= true),
            NewReplicaset => {
                let (new, replicaset) = self.world().faults.spares.pop()?;
                self.reconfigure(|config| {
                    _ = config.sharding.insert(replicaset_id(new), replicaset)
                });
                self.start_replicaset(new);
            }
            ReplicasetRetired => {
                let drained = self.choose(edition.replicasets().filter(|&r| self.is_drained(r)))?;
                (edition.replicasets().count() > 2).then_some(())?;
                edition.members[drained].iter().for_each(|&host| self.crash(host));
                self.reconfigure(|config| _ = config.sharding.remove(&replicaset_id(drained)));
            }
            NewRebalancerFlags => self.flag(victim),
            Pin => self.at(leader).toggle_pin()?,
        }
        Some(())
    }

    fn lose(&self, victim: HostId, heir: HostId) {
        let r = victim / SEATS;
        self.crash(victim);
        let mut survivors = self.edition().members[r].clone();
        survivors.retain(|&host| host != victim);
        self.world().note_loss(victim, &survivors);
        if self.world().leaders[r] == victim {
            self.promote(heir);
        }
        self.reconfigure(|config| _ = entry(config, r).instances.remove(&instance_id(victim)));
    }

    fn is_drained(&self, r: usize) -> bool {
        let is_empty = |&host: &HostId| {
            let storage = &self.world().storages[host];
            storage.disk.records.is_empty() && storage.memory.wal.is_empty()
        };
        let edition = self.edition();
        edition.config.sharding[&replicaset_id(r)].weight == 0.0
            && edition.members[r].iter().all(is_empty)
    }

    /// Leaves one flag at most, so that the rebalancer has somewhere to run.
    fn flag(&self, host: HostId) {
        let is_on_instance = self.world().rng.bool();
        let flag = self.choose([true, false]);
        self.reconfigure(|config| {
            for replicaset in config.sharding.values_mut() {
                replicaset.rebalancer = None;
                replicaset.instances.values_mut().for_each(|instance| instance.rebalancer = None);
            }
            let replicaset = entry(config, host / SEATS);
            match replicaset.instances.get_mut(&instance_id(host)).filter(|_| is_on_instance) {
                Some(instance) => instance.rebalancer = flag,
                None => replicaset.rebalancer = flag,
            }
        });
    }

    fn any_bucket(&self) -> Option<u32> {
        let buckets: Vec<_> = self.storage().disk.records.keys().copied().collect();
        self.choose(buckets)
    }

    fn toggle_pin(&self) -> Option<()> {
        let (reign, bucket) = (self.reign().ok()?, self.any_bucket()?);
        self.spawn(async move |master| {
            let status = master.storage().status(bucket);
            let goal = if status == Some(Status::Pinned) { Status::Active } else { Status::Pinned };
            if status.is_some_and(Status::is_writable) && !master.storage().is_busy(bucket) {
                _ = master.turn(reign, &[bucket], goal, None).await;
            }
        });
        Some(())
    }

    /// `vshard.storage.bucket_send`, which does not wait for the cluster to be at rest.
    pub async fn send_by_hand(self) {
        let edition = self.edition();
        let destination = self.choose(edition.replicasets().filter(|&r| r != self.replicaset()));
        if let (Some(bucket), Some(destination)) = (self.any_bucket(), destination)
            && self.storage().may_send(bucket)
        {
            _ = self.send(vec![bucket], destination).await;
        }
    }
}

/// The longest that a fault lasts, in runs of different tempers.
pub const DURATIONS: [Time; 3] = [50 * MS, 500 * MS, 3 * SECOND];
