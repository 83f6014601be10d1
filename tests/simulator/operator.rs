//! Whoever runs the cluster: starts instances, switches masters, and hands out configs that
//! arrive at different times.

use std::rc::Rc;

use vshard::bucket::state::{Record, Status};
use vshard::config::{Config, MasterMode, Replicaset};
use vshard::protocol::time::seconds;
use vshard::rebalancer::balance::initial_counts;
use vshard::router::switchover::switch_over;

use crate::process::Process;
use crate::scheduler::{HostId, MS};
use crate::tables::{Row, Statement};
use crate::world::{Edition, SEATS, World, instance_id, number, replicaset_id, trace};

pub fn entry(config: &mut Config, replicaset: usize) -> &mut Replicaset {
    config.sharding.get_mut(&replicaset_id(replicaset)).expect("the replicaset is in the config")
}

impl World {
    /// Gives the instances what a bootstrap would, and up to so many rows in each bucket.
    pub fn fill(&self, most_rows: usize) {
        let (edition, mut buckets) = (self.newest(), 1..);
        for (id, count) in initial_counts(&edition.config) {
            let r = number(id.as_str());
            for bucket in buckets.by_ref().take(count as usize) {
                let record = Record::new(Status::Active, 0);
                let mut statements = vec![Statement::InsertRecord(bucket, record)];
                for _ in 0..most_rows.min(1 + self.below(most_rows + 1)) {
                    let mut ledger = self.ledger.borrow_mut();
                    let key = ledger.new_key();
                    let row = Row { key, unique: key, bucket, version: 0 };
                    ledger.facts[key as usize].row = Some(row);
                    statements.push(Statement::InsertRow(row));
                }
                for &host in &edition.members[r] {
                    statements.iter().for_each(|s| _ = self.database(host).tables.apply(s));
                    self.note_status(host, bucket, Some(Status::Active));
                }
                for router in self.routers().filter_map(|router| self.process(router)) {
                    router.routes.borrow_mut().insert(bucket, r);
                }
            }
        }
    }

    pub fn start_cluster(self: &Rc<Self>) {
        let edition = self.newest();
        let elections = || self.groups.iter().map(|g| g.has_elections).collect::<Vec<_>>();
        trace!(self, "members {:?}, fixed {:?}", edition.members, edition.fixed_masters);
        trace!(self, "elections {:?}, {} buckets", elections(), edition.config.bucket_count);
        edition.replicasets().for_each(|r| self.start_replicaset(r));
        self.routers().for_each(|router| self.start(router));
    }

    pub fn start_replicaset(self: &Rc<Self>, replicaset: usize) {
        let edition = self.newest();
        for &host in &edition.members[replicaset] {
            let (machine, is_first) = (&self.machines[host], host % SEATS == 0);
            machine.edition.replace(edition.clone());
            machine.is_read_only.set(!is_first && !self.has_elections(host));
            machine.is_leader.set(is_first && self.has_elections(host));
            self.start(host);
        }
    }

    /// Starts an instance that has crashed, unless it has left the config since.
    pub fn restart(self: &Rc<Self>, host: HostId) {
        if self.newest().members[host / SEATS].contains(&host) && !self.is_up(host) {
            self.start(host);
            if self.has_elections(host) {
                self.campaign(host);
            }
        }
    }

    /// Does something after the time that an order takes to reach a host: now and then, seconds.
    fn soon(self: &Rc<Self>, action: impl FnOnce(&Rc<Self>) + 'static) {
        let longest = if self.misfortune(25) { self.faults.longest } else { 20.0 * MS };
        let delay = self.up_to(longest);
        self.faults.last_until(self.now() + delay);
        self.after(delay, action);
    }

    /// Each host takes the editions in order, though it may skip some.
    pub fn reconfigure(self: &Rc<Self>, edit: impl FnOnce(&mut Config)) {
        let old = self.newest();
        let mut config = Config::clone(&old.config);
        edit(&mut config);
        let new = Edition::new(old.serial + 1, config, old.members.len());
        trace!(self, "edition {}: {:?}, fixed {:?}", new.serial, new.members, new.fixed_masters);
        self.machines[self.operator()].edition.replace(new.clone());
        for host in new.hosts().chain(self.routers()) {
            let new = new.clone();
            self.soon(move |world| {
                let file = &world.machines[host].edition;
                if file.borrow().serial < new.serial {
                    file.replace(new);
                    world.process(host).inspect(|process| process.start_task(Process::reload));
                }
            });
        }
    }

    /// Until the next edition, that host's config lacks what `remove` takes out.
    pub fn withhold_from(self: &Rc<Self>, host: HostId, remove: impl FnOnce(&mut Config)) {
        self.reconfigure(|_| {});
        let newest = self.newest();
        let mut config = Config::clone(&newest.config);
        remove(&mut config);
        let edition = Edition::new(newest.serial, config, newest.members.len());
        self.machines[host].edition.replace(edition);
        self.process(host).inspect(|process| process.start_task(Process::reload));
    }

    /// `vshard switchover` or a router's, to an instance or by default to the most advanced.
    pub fn switch_over(&self, r: usize, to: Option<HostId>) -> Option<()> {
        let master = self.process(self.leader(r))?;
        self.newest().fixed_masters[r].is_none().then_some(())?;
        self.groups[r].has_had_switchover.set(true);
        let timeout = seconds(self.choose([0.05, 0.5, 5.0])?);
        if self.chance(50) {
            self.router().start_task(async move |router| router.call_direct_writes(r).await);
        }
        if self.chance(25) {
            self.router().start_task(async move |router| {
                let (config, to) = (&router.edition().config, to.map(instance_id));
                if switch_over(&router, config, &replicaset_id(r), to, timeout).await.is_ok() {
                    router.world.count("switchovers through a router");
                }
            });
            return Some(());
        }
        master.start_task(async move |master| {
            let _command = master.command();
            if master.storage().switchover.switch_over(to.map(instance_id), timeout).await.is_ok() {
                master.world.count("switchovers");
            }
        });
        Some(())
    }

    /// A switchover that was interfered with may leave no master or two, for an operator to mend.
    pub fn appoint_masters(self: &Rc<Self>) {
        for (r, group) in self.groups.iter().enumerate() {
            if group.has_had_switchover.get() && group.has_been_overruled.get() {
                for &host in &self.newest().members[r] {
                    self.set_read_only(host, !group.has_elections && host != self.leader(r));
                }
            }
        }
    }

    /// With no elections, the old master and the new one learn of it in either order.
    pub fn promote(self: &Rc<Self>, leader: HostId) {
        let r = leader / SEATS;
        trace!(self, "host {leader} is to be master");
        self.groups[r].leader.set(leader);
        self.groups[r].has_been_overruled.set(true);
        if self.has_elections(leader) {
            return self.campaign(leader);
        } else if self.newest().fixed_masters[r].is_some() {
            let master = MasterMode::Fixed(Some(instance_id(leader)));
            return self.reconfigure(|config| entry(config, r).master = master);
        }
        for &host in &self.newest().members[r] {
            self.soon(move |world| world.set_read_only(host, world.leader(r) != host));
        }
    }
}
