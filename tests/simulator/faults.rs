//! Everything that goes wrong, and everything that people do to a cluster meanwhile.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use Fault::*;
use vshard::bucket::state::Status;
use vshard::config::Replicaset;

use crate::elections::QUORUM;
use crate::operator::entry;
use crate::scheduler::{HostId, MS, Promise, Time};
use crate::world::{SEATS, World, instance_id, replicaset_id, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    LostConnection,
    Partition,
    Isolation,
    Crash,
    /// It is told to stop, and is started again.
    Stop,
    /// A firewall refuses the connections between the leader and one follower.
    Rejection,
    Freeze,
    LaggingReplica,
    /// By `read_only`, a config or an election, with no regard for what is under way.
    MasterSwitch,
    Switchover,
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

pub const ALL: [Fault; 19] = [
    LostConnection,
    Partition,
    Isolation,
    Crash,
    Stop,
    Rejection,
    Freeze,
    LaggingReplica,
    MasterSwitch,
    Switchover,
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
    pub are_on: Cell<bool>,
    pub kinds: Vec<Fault>,
    pub slow_percent: u32,
    pub failed_write_percent: u32,
    pub long_call_percent: u32,
    pub lost_chunk_percent: u32,
    /// The chance that a connection breaks just after a step of a transfer or a switchover.
    pub lost_answer_percent: u32,
    /// The chance that a read of rows yields.
    pub yield_percent: u32,
    /// The chance that a write or a yield draws a fault on its replicaset.
    pub aimed_percent: u32,
    pub longest: Time,
    /// Reads of rows show only what is committed, as with vinyl or MVCC.
    pub hides_writes: bool,
    pub has_jobs: bool,
    /// A config with fixed masters says `read_only = false` for all, so nobody resigns.
    pub replicas_stay_writable: bool,
    /// Replicasets that are not in the config yet.
    pub spares: RefCell<Vec<(usize, Replicaset)>>,
    /// Until the cluster is bootstrapped, its config and its masters stay as they are.
    pub is_bootstrapping: Cell<bool>,
    /// The moments so far that could draw a fault, and the one that a scenario waits for.
    pub steps: Cell<u32>,
    pub fatal_step: Cell<u32>,
    pub fatal_moment: Promise<()>,
    /// By then every fault so far has ended, and every order has arrived.
    pub end: Cell<Time>,
}

impl Faults {
    pub fn last_until(&self, time: Time) {
        self.end.update(|end| end.max(time));
    }
}

impl World {
    pub fn misfortune(&self, percent: u32) -> bool {
        self.faults.are_on.get() && self.chance(percent)
    }

    /// The moments that matter are milliseconds long, so faults are drawn to them.
    pub fn tempt_fate(self: &Rc<Self>, host: HostId) {
        self.faults.steps.update(|steps| steps + 1);
        if self.faults.steps.get() == self.faults.fatal_step.get() {
            self.faults.fatal_moment.keep(());
        }
        if self.misfortune(self.faults.aimed_percent) {
            self.after(self.up_to(5.0 * MS), move |world| world.strike(host / SEATS));
        }
    }

    pub fn strike(self: &Rc<Self>, replicaset: usize) {
        let is_open = self.faults.are_on.get() && !self.newest().members[replicaset].is_empty();
        if let Some(&fault) = self.choose(&self.faults.kinds).filter(|_| is_open)
            && self.inflict(fault, replicaset).is_some()
        {
            let name = format!("faults: {fault:?}").into();
            *self.ledger.borrow_mut().counts.entry(name).or_default() += 1;
        }
    }

    /// Two hosts, or with one the same as the other all hosts, cannot hear each other for a while.
    pub fn cut_off(self: &Rc<Self>, victim: HostId, peer: HostId, duration: Time) {
        let notice = move |world: &Self, is_quiet| {
            let storages = [victim, peer].into_iter().filter(|&host| host < world.routers().start);
            storages.for_each(|host| world.announce(host, is_quiet));
            if let Some(process) = world.process(victim).filter(|_| victim == peer) {
                (0..world.routers().start).for_each(|host| process.prompt(host, false));
            }
        };
        if duration > self.newest().config.failover.ping_timeout {
            notice(self, true);
        }
        self.after(duration + MS, move |world| {
            notice(world, false);
            world.note_repair(victim);
        });
    }

    pub fn isolate(self: &Rc<Self>, host: HostId, duration: Time) {
        let end = self.now() + duration;
        self.machines[host].isolated_until.update(|until| until.max(end));
        self.groups[host / SEATS].has_been_split.set(true);
        self.faults.last_until(end + 2.0 * MS);
        self.cut_off(host, host, duration);
    }

    /// `None` if the fault cannot happen there now.
    fn inflict(self: &Rc<Self>, fault: Fault, r: usize) -> Option<()> {
        let (edition, leader) = (self.newest(), self.leader(r));
        let members = || edition.members[r].iter().copied();
        let victim = self.choose(members().chain([leader; 2]))?;
        let successor = self.choose(members().filter(|&member| member != victim));
        let duration = self.up_to(self.faults.longest);
        let end = self.now() + duration;
        let extend = |until: &Cell<Time>| until.update(|until| until.max(end));
        let is_passing = matches!(
            fault,
            LostConnection | Partition | Isolation | Crash | Freeze | LaggingReplica
        );
        let is_bootstrapping = self.faults.is_bootstrapping.get();
        (is_passing || !is_bootstrapping).then_some(())?;
        trace!(self, "FAULT {fault:?} at host {victim}, for {:.0} ms", duration / MS);
        self.faults.last_until(end + 2.0 * MS);
        if matches!(fault, LostConnection | Partition | Freeze) {
            self.groups[r].has_been_split.set(true);
        }
        let fail_over = || {
            if victim == leader && !is_bootstrapping && self.chance(50) {
                successor.into_iter().for_each(|successor| self.promote(successor));
            }
        };
        match fault {
            LostConnection => {
                for peer in (0..self.operator()).filter(|_| self.chance(50)) {
                    self.disconnect(victim, peer);
                    self.disconnect(peer, victim);
                    if peer / SEATS == r && peer != victim {
                        self.edit_path(victim, peer, |p| p.resumes_at = p.resumes_at.max(end));
                    }
                }
                self.after(duration + MS, move |world| world.replicate(r));
            }
            Partition => {
                let peer = self.below(self.operator());
                trace!(self, "host {victim} is cut off from host {peer}");
                self.edit_path(victim, peer, |path| {
                    path.stalled_until = path.stalled_until.max(end)
                });
                self.cut_off(victim, peer, duration);
            }
            Isolation => {
                self.isolate(victim, duration);
                fail_over();
            }
            Crash => {
                self.crash(victim);
                self.after(duration, move |world| world.restart(victim));
                fail_over();
            }
            Stop => self.stop(victim, duration)?,
            Rejection => self.reject(victim, successor?, duration)?,
            Freeze => {
                extend(&self.scheduler.frozen_until[victim]);
                self.cut_off(victim, victim, duration);
                fail_over();
            }
            LaggingReplica => extend(&self.machines[successor?].lagging_until),
            MasterSwitch => self.promote(successor?),
            Switchover => self.switch_over(r, successor.filter(|_| self.chance(50)))?,
            InstanceLost => self.lose(victim, successor?)?,
            LaggardPromoted | LaggardInherits => {
                let successor = successor.filter(|_| victim == leader)?;
                extend(&self.machines[successor].lagging_until);
                self.after(self.up_to(duration.min(100.0 * MS)), move |world| {
                    let is_unchanged = world.newest().members[r] == edition.members[r];
                    if is_unchanged && fault == LaggardInherits {
                        world.lose(victim, successor);
                    } else if is_unchanged {
                        world.promote(successor);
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
                let (new, replicaset) = self.faults.spares.borrow_mut().pop()?;
                self.reconfigure(|c| _ = c.sharding.insert(replicaset_id(new), replicaset));
                self.start_replicaset(new);
            }
            ReplicasetRetired => {
                let drained = self.choose(edition.replicasets().filter(|&r| self.is_drained(r)))?;
                (edition.replicasets().count() > 2).then_some(())?;
                edition.members[drained].iter().for_each(|&host| self.crash(host));
                self.reconfigure(|config| _ = config.sharding.remove(&replicaset_id(drained)));
            }
            NewRebalancerFlags => self.flag(victim),
            Pin => {
                let bucket = self.choose(self.database(leader).tables.records.keys().copied())?;
                let is_pinned = self.database(leader).tables.status(bucket) == Some(Status::Pinned);
                self.process(leader)?.start_task(async move |master| {
                    _ = master.storage().set_pin(bucket, !is_pinned).await;
                });
            }
        }
        Some(())
    }

    pub fn lose(self: &Rc<Self>, victim: HostId, successor: HostId) -> Option<()> {
        let r = victim / SEATS;
        let mut survivors = self.newest().members[r].clone();
        survivors.retain(|&host| host != victim);
        (!self.has_elections(victim) || survivors.len() >= QUORUM).then_some(())?;
        trace!(self, "host {victim} is lost for good");
        self.crash(victim);
        self.note_loss(victim, &survivors);
        if self.leader(r) == victim {
            self.promote(successor);
        }
        self.reconfigure(|config| _ = entry(config, r).instances.remove(&instance_id(victim)));
        Some(())
    }

    fn is_drained(&self, r: usize) -> bool {
        let is_empty = |&host: &HostId| {
            let database = self.database(host);
            database.tables.records.is_empty() && database.open.is_empty()
        };
        let edition = self.newest();
        edition.config.sharding[&replicaset_id(r)].weight == 0.0
            && edition.members[r].iter().all(is_empty)
    }

    /// Leaves one flag at most, so that the rebalancer has somewhere to run.
    fn flag(self: &Rc<Self>, host: HostId) {
        let (is_on_instance, flag) = (self.chance(50), Some(self.chance(50)));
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
}
