//! A router: monitors that feed the production [`MasterSearch`], and writes that follow the
//! production [`decide`].

use std::collections::BTreeMap;
use std::time::Duration;

use vshard::bucket::BucketId;
use vshard::routing::retry::{Attempt, Failure, Next, decide};
use vshard::routing::search::{MasterSearch, Role};

use crate::bugs::Bug;
use crate::scheduler::{FOREVER, Host, HostId, MS, SECOND, Signal, Time};
use crate::world::{SEATS, World, trace};

const PING_TIMEOUT: Time = 2 * SECOND;
const CHECK_INTERVAL: Time = SECOND;
const CALL_TIMEOUT: Time = 500 * MS;

/// The search in one auto replicaset.
struct Watch {
    members: Vec<HostId>,
    search: MasterSearch,
    prompts: [bool; SEATS],
    /// Also tells this watch's tasks from those of the one that it replaced.
    signal: Signal,
}

#[derive(Default)]
pub struct Router {
    watches: BTreeMap<usize, Watch>,
    routes: BTreeMap<BucketId, usize>,
}

impl Watch {
    fn master(&self) -> Option<HostId> {
        self.search.master().map(|number| self.members[number])
    }
}

impl World {
    /// A storage finds masters by the same search, so it shares the findings of one router.
    fn router_of(&mut self, host: HostId) -> &mut Router {
        let number = host.checked_sub(self.storages.len()).unwrap_or(host) % self.routers.len();
        &mut self.routers[number]
    }

    pub fn router_hosts(&self) -> std::ops::Range<HostId> {
        self.storages.len()..self.operator()
    }

    fn watch(&mut self, host: HostId, replicaset: usize, signal: Signal) -> Option<&mut Watch> {
        self.router_of(host).watches.get_mut(&replicaset).filter(|watch| watch.signal == signal)
    }

    pub fn master_of(&mut self, host: HostId, replicaset: usize) -> Option<HostId> {
        let edition = self.editions[host].clone();
        let found = || self.router_of(host).watches.get(&replicaset)?.master();
        edition.fixed_masters[replicaset]
            .or_else(found)
            .filter(|m| edition.members[replicaset].contains(m))
    }

    /// Has `host`, if it is a router, check `instance` now.
    pub fn prompt_monitor(&mut self, host: HostId, instance: HostId) {
        if self.router_hosts().contains(&host)
            && let Some(watch) = self.router_of(host).watches.get_mut(&(instance / SEATS))
            && let Some(number) = watch.members.iter().position(|member| *member == instance)
        {
            watch.prompts[number] = true;
            let signal = watch.signal;
            self.scheduler.notify(signal);
        }
    }
}

impl Host {
    pub fn master_of(&self, replicaset: usize) -> Option<HostId> {
        self.world().master_of(self.id, replicaset)
    }

    /// A storage tells the routers that its role has changed. They do not always hear.
    pub fn announce_role(&self) {
        let (instance, routers) = (self.id, self.world().router_hosts());
        for router in routers {
            if self.world().rng.u32(..4) > 0 {
                self.tell(router, move |router| router.world().prompt_monitor(router.id, instance));
            }
        }
    }

    /// Brings a router's watches in line with its config.
    pub fn follow_config(&self) {
        let edition = self.edition();
        let mut old = std::mem::take(&mut self.world().router_of(self.id).watches);
        for r in edition.replicasets().filter(|&r| edition.fixed_masters[r].is_none()) {
            let members = edition.members[r].clone();
            let watch = match old.remove(&r) {
                Some(watch) if watch.members == members => watch,
                replaced => {
                    let master = replaced.and_then(|watch| watch.master());
                    let master = members.iter().position(|member| Some(*member) == master);
                    let now = Duration::from_micros(self.now());
                    let signal = self.world().scheduler.new_signal();
                    for (number, &instance) in members.iter().enumerate() {
                        self.spawn(async move |router| {
                            _ = router.monitor(instance, number, signal).await
                        });
                    }
                    self.spawn(async move |router| _ = router.keep_time(r, signal).await);
                    let search = MasterSearch::new(members.len(), master, now);
                    Watch { members, search, prompts: [false; SEATS], signal }
                }
            };
            self.world().router_of(self.id).watches.insert(r, watch);
        }
        self.publish(|_| true);
    }

    /// Tells the storages that depend on certain masters to look again.
    fn publish(&self, is_changed: impl Fn(&usize) -> bool) {
        let world = self.world();
        let depends = |host: &HostId| world.storages[*host].memory.watched.iter().any(&is_changed);
        let dependents: Vec<_> = (0..world.storages.len()).filter(depends).collect();
        drop(world);
        dependents.into_iter().for_each(|host| self.at(host).place_rebalancer());
    }

    /// Gives the search an event. `None` once the watch has been replaced.
    fn feed(
        &self,
        replicaset: usize,
        signal: Signal,
        event: impl FnOnce(&mut MasterSearch, Duration),
    ) -> Option<()> {
        let now = Duration::from_micros(self.now());
        let mut world = self.world();
        let watch = world.watch(self.id, replicaset, signal)?;
        let (before, deadline) = (watch.master(), watch.search.deadline());
        event(&mut watch.search, now);
        let (after, questions) = (watch.master(), watch.search.take_questions());
        questions.iter().for_each(|&number| watch.prompts[number] = true);
        if !questions.is_empty() || after != before || watch.search.deadline() != deadline {
            world.scheduler.notify(signal);
        }
        drop(world);
        if after != before {
            trace!(self.world(), "router {} takes {after:?} for master of r{replicaset}", self.id);
            self.publish(|r| *r == replicaset);
        }
        Some(())
    }

    async fn keep_time(&self, replicaset: usize, signal: Signal) -> Option<()> {
        let deadline = |world: &mut World| {
            let deadline = world.watch(self.id, replicaset, signal)?.search.deadline();
            Some(deadline.map(|deadline| deadline.as_nanos().div_ceil(1000) as Time))
        };
        loop {
            let known = deadline(&mut self.world())?;
            let timeout = known.map_or(FOREVER, |known| known.saturating_sub(self.now()));
            self.wait(Some(signal), timeout, |world| deadline(world) != Some(known)).await;
            self.feed(replicaset, signal, MasterSearch::tick)?;
        }
    }

    async fn monitor(&self, instance: HostId, number: usize, signal: Signal) -> Option<()> {
        let (replicaset, mut backoff) = (instance / SEATS, 20 * MS);
        loop {
            self.world().watch(self.id, replicaset, signal)?.prompts[number] = false;
            let connection = self.world().link(self.id, instance).resets;
            let asked_at = Duration::from_micros(self.now());
            let answer = self.call(instance, PING_TIMEOUT, async |instance| {
                let storage = instance.storage();
                Ok(Role {
                    is_master: storage.memory.is_master,
                    is_taking_over: false,
                    term: storage.term,
                })
            });
            if let Ok(role) = answer.await {
                if role.is_master || !self.has(Bug::ResignationIgnored) {
                    self.feed(replicaset, signal, |s, now| {
                        s.answered(number, role, asked_at, now)
                    })?;
                }
                let is_prompted = |world: &mut World| {
                    world
                        .watch(self.id, replicaset, signal)
                        .is_none_or(|watch| watch.prompts[number])
                };
                self.wait(Some(signal), CHECK_INTERVAL, is_prompted).await;
                backoff = 20 * MS;
                if self.world().link(self.id, instance).resets == connection {
                    continue;
                }
            }
            self.feed(replicaset, signal, |search, now| search.lost(number, now))?;
            self.sleep(backoff).await;
            backoff = (backoff * 2).min(500 * MS);
        }
    }

    /// A user's `callrw` that inserts a new row. Returns whether it was acknowledged.
    pub async fn call_write(&self, bucket: BucketId) -> bool {
        let (deadline, row) = (self.now() + CALL_TIMEOUT, self.world().ledger.new_row());
        for number in 1.. {
            let Some(timeout) = deadline.checked_sub(self.now()) else { break };
            let edition = self.edition();
            let guess = *self.world().router_of(self.id).routes.entry(bucket).or_default();
            // Trying each replicaset in turn stands for discovery.
            let known =
                edition.replicasets().find(|&r| r >= guess).or(edition.replicasets().next());
            let replicaset = known.expect("a config has a replicaset");
            let result = match self.master_of(replicaset) {
                Some(master) => {
                    self.call(master, timeout, async move |m| m.write(bucket, row).await).await
                }
                None => Err(Failure::Unsent),
            };
            let Err(failure) = result else { return true };
            let is_auto = edition.fixed_masters[replicaset].is_none();
            let is_write = !self.has(Bug::WritesRetriedLikeReads);
            let decision = decide(Attempt { is_write, is_auto, failure, number });
            let signal = self.world().router_of(self.id).watches.get(&replicaset).map(|w| w.signal);
            // With no master a search is on already.
            if let Some(signal) = signal.filter(|_| decision.recheck && failure != Failure::Unsent)
            {
                self.feed(replicaset, signal, MasterSearch::start_round);
            }
            match decision.next {
                Next::Return => break,
                Next::Reroute => {
                    _ = self.world().router_of(self.id).routes.insert(bucket, replicaset + 1)
                }
                Next::Retry => {}
            }
            self.sleep(decision.pause.as_micros() as Time).await;
        }
        false
    }
}
