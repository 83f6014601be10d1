//! Whoever runs the cluster: starts instances, switches masters, and hands out configs that
//! arrive at different times.

use vshard::bucket::state::{Record, Status};
use vshard::config::{Config, MasterMode};
use vshard::rebalancer::balance::initial_counts;

use crate::replication::Change;
use crate::scheduler::{Host, HostId, MS, SECOND, Time};
use crate::storage::Memory;
use crate::world::{Edition, SEATS, instance_id, number, replicaset_id, trace};

impl Host {
    pub fn start_cluster(&self) {
        let edition = self.edition();
        let mut buckets = 1..;
        for (id, count) in initial_counts(&edition.config) {
            for bucket in buckets.by_ref().take(count as usize) {
                let record = Record { status: Status::Active, destination: None, generation: 0 };
                for &host in &edition.members[number(id.as_str())] {
                    self.world().apply(host, &Change::Record(bucket, Some(record.clone())));
                }
            }
        }
        let routers = self.world().router_hosts();
        let storages = 0..routers.start;
        storages.for_each(|host| self.world().scheduler.processes[host].is_down = true);
        routers.for_each(|router| self.at(router).follow_config());
        edition.replicasets().for_each(|r| self.start_replicaset(r));
    }

    pub fn start_replicaset(&self, replicaset: usize) {
        let edition = self.edition();
        for &host in &edition.members[replicaset] {
            self.world().editions[host] = edition.clone();
            self.at(host).storage().is_writable = host % SEATS == 0;
            self.start(host);
        }
    }

    pub fn start(&self, host: HostId) {
        if self.edition().members[host / SEATS].contains(&host) {
            trace!(self.world(), "host {host} starts");
            self.world().scheduler.processes[host].is_down = false;
            self.at(host).take_role();
            self.at(host).replicate();
        }
    }

    pub fn crash(&self, host: HostId) {
        let mut world = self.world();
        trace!(world, "host {host} crashes");
        let process = &mut world.scheduler.processes[host];
        (process.is_down, process.frozen_until) = (true, 0);
        process.crashes += 1;
        world.storages[host].memory = Memory::default();
        (0..world.operator()).for_each(|peer| world.reset(host, peer));
    }

    /// Does something after the time that an order takes to reach a host: now and then, seconds.
    fn soon(&self, action: impl FnOnce(&Host) + 'static) {
        let is_late = self.world().faults.are_on && self.world().rng.u32(..4) == 0;
        let delay = self.world().rng.u64(..if is_late { 3 * SECOND } else { 20 * MS });
        self.after(delay, action);
    }

    pub fn after(&self, delay: Time, action: impl FnOnce(&Host) + 'static) {
        self.spawn(async move |host| {
            host.sleep(delay).await;
            action(&host);
        });
    }

    /// Each host takes the editions in order, though it may skip some.
    pub fn reconfigure(&self, edit: impl FnOnce(&mut Config)) {
        let old = self.edition();
        let mut config = old.config.clone();
        edit(&mut config);
        let new = Edition::new(old.serial + 1, config, old.members.len());
        trace!(self.world(), "edition {} has members {:?}", new.serial, new.members);
        self.world().editions[self.id] = new.clone();
        let routers = self.world().router_hosts();
        for host in new.members.iter().flatten().copied().chain(routers.clone()) {
            let (new, is_router) = (new.clone(), routers.contains(&host));
            self.soon(move |operator| {
                let host = operator.at(host);
                if host.edition().serial < new.serial {
                    trace!(host.world(), "host {} takes edition {}", host.id, new.serial);
                    host.world().editions[host.id] = new;
                    if is_router { host.follow_config() } else { host.take_role() }
                }
            });
        }
    }

    /// The old master and the new one learn of it in either order.
    pub fn promote(&self, leader: HostId) {
        let r = leader / SEATS;
        trace!(self.world(), "host {leader} is to be master");
        self.world().leaders[r] = leader;
        if self.edition().fixed_masters[r].is_some() {
            return self.reconfigure(|config| {
                let replicaset =
                    config.sharding.get_mut(&replicaset_id(r)).expect("it has members");
                replicaset.master = MasterMode::Fixed(Some(instance_id(leader)));
            });
        }
        for host in self.edition().members[r].clone() {
            self.soon(move |operator| {
                let mut world = operator.world();
                let is_leader = world.leaders[r] == host;
                if is_leader && world.faults.has_elections {
                    let terms = world.storages[r * SEATS..][..SEATS].iter().map(|s| s.term);
                    world.storages[host].term = terms.max().unwrap_or(0) + 1;
                }
                world.storages[host].is_writable = is_leader;
                drop(world);
                operator.at(host).take_role();
            });
        }
    }
}
