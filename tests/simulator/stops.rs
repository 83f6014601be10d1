//! Instances that stop or crash where every replicaset elects its leader. A run moves one bucket
//! under writes, and strikes one of the two leaders at a chosen step.

use std::cell::Cell;
use std::rc::Rc;

use Kind::*;
use fastrand::Rng;
use futures_util::future::{join, join_all};
use vshard::bucket::BucketId;
use vshard::protocol::wire::Life;
use vshard::storage::host::{Replication, RoleControl};

use crate::faults::Faults;
use crate::invariants::Invariant;
use crate::one_blow::MISSED;
use crate::process::Process;
use crate::scenario::{MOST_POLLS, MOST_ROWS, cluster, pick};
use crate::scheduler::{HostId, MS, Time};
use crate::world::{Outcome, SEATS, World, instance_id, number, replicaset_id, seats, trace};

const SHUTDOWN_TIMEOUT: Time = 3.0;
/// After this much silence, Tarantool elects a leader by itself.
const DEATH_TIMEOUT: Time = 4.0;
/// From a crash until another leader takes writes.
const QUICK_ELECTION_TIME: Time = 0.5;
const BUCKET: BucketId = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// No write fails, even without a receipt.
    Stop,
    Crash,
    /// The leader is told to stop at the start, and at the step it crashes.
    CrashWhileStopping,
    /// The same, and it is the first of the followers that crashes.
    SuccessorCrash,
    /// It has announced its stop and cannot hand over, and then its connections break.
    StopAndCut,
    Silence,
    Rejection,
    /// The quorum comes late, and the routers' connections break meanwhile.
    LateQuorum,
}

pub const KINDS: [Kind; 8] =
    [Stop, Crash, CrashWhileStopping, SuccessorCrash, StopAndCut, Silence, Rejection, LateQuorum];

#[derive(Clone, Copy, Debug)]
pub struct Blow {
    pub kind: Kind,
    pub is_at_source: bool,
    /// A step is a message of the transfer or of the hand-over, or a transaction.
    pub step: u32,
}

impl Blow {
    pub fn any(rng: &mut Rng) -> Self {
        Self { kind: pick(rng, &KINDS), is_at_source: rng.u32(..4) > 0, step: rng.u32(1..=25) }
    }
}

pub fn run(seed: u64, blow: Blow, is_traced: bool) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let (are_on, hides_writes) = (Cell::new(blow.kind != Stop), rng.bool());
    let faults = Faults { are_on, hides_writes, longest: 20.0 * MS, ..Faults::default() };
    let mut config = cluster(2, 2);
    config.failover.ping_timeout = 1.0;
    let mut world = World { faults, is_traced, ..World::new(rng, config, 2, 2) };
    for group in &mut world.groups {
        (group.has_elections, group.has_synchronous_rows) = (true, true);
    }
    world.run(MOST_POLLS, async move |world| {
        trace!(world, "{blow:?}");
        world.start_cluster();
        world.fill(MOST_ROWS);
        world.sleep(50.0 * MS).await;
        let (source, r) = (world.process(0).expect("it is up"), usize::from(!blow.is_at_source));
        world.faults.fatal_step.set(world.faults.steps.get() + blow.step);
        source.start_task(async |master| master.send(BUCKET, replicaset_id(1)).await);
        if matches!(blow.kind, CrashWhileStopping | SuccessorCrash) {
            world.stop(r * SEATS, DEATH_TIMEOUT);
        }
        let strike = async {
            let moment = world.faults.fatal_moment.value();
            match source.by(source.after(0.3), moment).await {
                Some(()) => world.deal_to_leader(blow.kind, r).await,
                None => world.count(MISSED),
            }
        };
        let writers = (0..4).map(|writer| world.keep_writing(writer % 2 + 1, blow.kind != Stop));
        join(strike, join_all(writers)).await;
        world.finish(true).await;
    })
}

impl World {
    pub fn is_all_synchronous(&self) -> bool {
        self.groups.iter().all(|group| group.has_synchronous_rows)
    }

    pub fn is_stopping(&self, host: HostId) -> bool {
        self.process(host).is_some_and(|process| process.role_state.get().life != Life::Running)
    }

    /// SIGTERM. The instance is started again so long after it has exited.
    pub fn stop(self: &Rc<Self>, host: HostId, absence: Time) -> Option<()> {
        let process = self.process(host).filter(|_| !self.is_stopping(host))?;
        let deadline = self.now() + SHUTDOWN_TIMEOUT;
        self.groups[host / SEATS].has_had_switchover.update(|had| had || self.has_elections(host));
        self.faults.last_until(deadline + absence);
        let exit = Rc::new(crate::scheduler::Promise::default());
        let exited = exit.clone();
        process.start_task(async move |process| {
            process.storage().stop.stop().await;
            exited.keep(());
        });
        self.spawn(0.0, async move |world| {
            let is_late = process.by(deadline, exit.value()).await.is_none();
            let was_frozen = world.scheduler.frozen_until[host].get() > deadline - SHUTDOWN_TIMEOUT;
            if process.is_alive.get() {
                if is_late && !was_frozen && world.faults.slow_percent == 0 {
                    world.violate(Invariant::StopsInTime, format!("host {host} has not stopped"));
                }
                world.count(if process.storage().role.is_master() {
                    "stops of a master"
                } else {
                    "stops"
                });
                world.crash(host);
            }
            world.sleep(absence).await;
            world.restart(host);
        });
        Some(())
    }

    /// Once in a run, so that no majority is ever refused by a leader that lives.
    pub fn reject(self: &Rc<Self>, a: HostId, b: HostId, duration: Time) -> Option<()> {
        let (group, end) = (&self.groups[a / SEATS], self.now() + duration);
        (!group.has_had_rejection.replace(true)).then_some(())?;
        group.has_been_split.set(true);
        self.faults.last_until(end + 2.0 * MS);
        self.edit_path(a, b, |path| {
            path.rejects_until = end;
            path.stalled_until = path.stalled_until.max(end);
        });
        self.sever(a, b, duration);
        self.cut_off(a, b, duration);
        Some(())
    }

    /// Breaks every connection between two instances, and keeps replication away for a while.
    fn sever(self: &Rc<Self>, a: HostId, b: HostId, duration: Time) {
        self.disconnect(a, b);
        self.disconnect(b, a);
        self.edit_path(a, b, |path| path.resumes_at = path.resumes_at.max(self.now() + duration));
        [a, b].into_iter().for_each(|host| self.announce(host, false));
        self.after(duration + MS, move |world| world.replicate(a / SEATS));
    }

    async fn keep_writing(&self, bucket: BucketId, has_receipt: bool) {
        for _ in 0..4 {
            let router = self.router();
            let is_done = if has_receipt {
                router.call_once(bucket).await
            } else {
                router.call_write(bucket).await
            };
            if !is_done {
                self.violate(Invariant::CallsSucceed, format!("a write to bucket {bucket} fails"));
            }
            self.sleep(self.up_to(5.0 * MS)).await;
        }
    }

    fn has_leader(&self, r: usize) -> bool {
        seats(r).any(|host| self.is_up(host) && self.is_writable(host))
    }

    async fn deal_to_leader(self: &Rc<Self>, kind: Kind, r: usize) {
        let (leader, followers) = (r * SEATS, [r * SEATS + 1, r * SEATS + 2]);
        self.sleep(self.up_to(3.0 * MS)).await;
        trace!(self, "FAULT {kind:?} in r{r}");
        let victim = if kind == SuccessorCrash { followers[0] } else { leader };
        let lag = |time| followers.map(|f| self.machines[f].lagging_until.set(self.now() + time));
        self.groups[r].has_been_split.set(true);
        match kind {
            Stop => return self.stop(leader, 0.1).unwrap_or_default(),
            Rejection => {
                return self.reject(leader, followers[self.below(2)], 1.0).unwrap_or_default();
            }
            Silence => self.isolate(leader, DEATH_TIMEOUT - 1.0),
            LateQuorum => {
                lag(100.0 * MS);
                self.sleep(self.up_to(50.0 * MS)).await;
                return self.routers().for_each(|router| self.disconnect(router, leader));
            }
            StopAndCut => {
                lag(1.0);
                self.stop(leader, 0.1);
                self.sleep(20.0 * MS).await;
                followers.into_iter().for_each(|follower| self.sever(leader, follower, 2.0));
            }
            Crash | CrashWhileStopping | SuccessorCrash => self.crash(victim),
        }
        self.sleep(QUICK_ELECTION_TIME).await;
        if kind == Crash && !self.has_leader(r) {
            self.violate(Invariant::NoWaitForTheDead, format!("r{r} has no leader yet"));
        }
        self.restart(victim);
        self.sleep(DEATH_TIMEOUT).await;
        if !self.has_leader(r) {
            let position = |&host: &HostId| self.database(host).received.iter().sum::<u64>();
            self.promote(seats(r).max_by_key(position).expect("it has seats"));
        }
    }
}

impl Process {
    /// A leader that is stopping cannot be told from a dead one by a follower whose connection broke
    /// before the announcement.
    pub fn check_leader_is_gone(&self) {
        let (world, Some(leader)) = (&self.world, self.leader()) else { return };
        let leader = number(leader.as_str());
        let leads = world.machines[leader].is_leader.get()
            && world.database(leader).term == world.database(self.id).term;
        let loss = self.loss(&instance_id(leader));
        let is_unheard = world.is_stopping(leader)
            && loss.is_some_and(|loss| loss.is_refused && loss.last_word.life == Life::Running);
        if leads && world.is_up(leader) && !is_unheard {
            let text = format!("host {} asks for an election while host {leader} leads", self.id);
            world.violate(Invariant::NoLeaderDeposed, text);
        }
    }
}
