//! A run in which one transfer meets one fault, at a chosen step. With nothing else wrong, more
//! is promised: no call waits for an instance that has died.

use std::cell::Cell;
use std::rc::Rc;

use Kind::*;
use fastrand::Rng;
use vshard::bucket::BucketId;
use vshard::bucket::state::Status;
use vshard::storage::host::RecordStore;

use crate::faults::Faults;
use crate::invariants::Invariant;
use crate::scenario::{MOST_POLLS, MOST_ROWS, pick, shape};
use crate::scheduler::{MS, Time};
use crate::world::{Outcome, World, replicaset_id, trace};

/// Counted by a run whose transfer had ended before the step.
pub const MISSED: &str = "blows that came too late";
/// From a promotion until every call succeeds.
pub const TIME_TO_SETTLE: Time = 2.0;
/// By then the masters have started, and a transfer with no fault has ended.
const QUIET_TIME: Time = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The master dies, a replica is promoted, and it returns much later.
    Death,
    /// The same, after its last changes have stopped reaching its replicas.
    UnseenDeath,
    /// The same, and it never returns.
    UnseenLoss,
    /// The connection of the transfer breaks, and then the master dies unseen.
    CutAndDeath,
    ReplicaDeath,
    ReplicaLag,
    /// The master is out of reach, while the bucket goes on to a third replicaset and the second
    /// forgets it.
    Relay,
    Restart,
    /// By `read_only`, a config or an election.
    Switch,
    /// The same, to a replica whose config does not have the other side yet.
    SwitchToOldConfig,
    Switchover,
}

pub const KINDS: [Kind; 11] = [
    Death,
    UnseenDeath,
    UnseenLoss,
    CutAndDeath,
    ReplicaDeath,
    ReplicaLag,
    Relay,
    Restart,
    Switch,
    SwitchToOldConfig,
    Switchover,
];

#[derive(Clone, Copy, Debug)]
pub struct Blow {
    pub kind: Kind,
    pub is_at_source: bool,
    /// A step is a message of the transfer, or a transaction on either side.
    pub step: u32,
}

impl Blow {
    pub fn any(rng: &mut Rng) -> Self {
        let most = pick(rng, &[20, 40]);
        Self { kind: pick(rng, &KINDS), is_at_source: rng.bool(), step: rng.u32(1..=most) }
    }
}

pub fn run(seed: u64, blow: Blow, is_traced: bool) -> Outcome {
    let rng = &mut Rng::with_seed(seed);
    let faults = Faults { are_on: Cell::new(true), longest: 20.0 * MS, ..Faults::default() };
    let world = World { faults, is_traced, ..shape(rng, 2) };
    world.run(MOST_POLLS, async move |world| {
        trace!(world, "{blow:?}");
        world.start_cluster();
        world.fill(MOST_ROWS);
        world.sleep(50.0 * MS).await;
        let (source, destination, bucket) = world.choose_transfer();
        let master = world.process(world.leader(source)).expect("it is up");
        // These leave leases behind.
        world.read_everywhere(source, bucket).await;
        world.faults.fatal_step.set(world.faults.steps.get() + blow.step);
        master
            .start_task(async move |master| master.send(bucket, replicaset_id(destination)).await);
        if master.by(master.after(QUIET_TIME), world.faults.fatal_moment.value()).await.is_some() {
            world.spawn(world.up_to(QUIET_TIME), async move |world| {
                world.router().call_session_write(bucket).await;
                world.read_everywhere(source, bucket).await;
            });
            let sides =
                if blow.is_at_source { [source, destination] } else { [destination, source] };
            world.deal(blow.kind, sides, bucket).await;
        } else {
            world.count(MISSED);
        }
        world.finish(true).await;
    })
}

impl World {
    fn choose_transfer(&self) -> (usize, usize, BucketId) {
        let edition = self.newest();
        let buckets = edition.replicasets().flat_map(|r| {
            let master = self.process(self.leader(r)).expect("it is up");
            master.list(Status::Active, usize::MAX).into_iter().flatten().map(move |id| (r, id))
        });
        let (source, bucket) = self.choose(buckets).expect("a cluster has a bucket");
        let destination = self.choose(edition.replicasets().filter(|&r| r != source));
        (source, destination.expect("a cluster has two replicasets"), bucket)
    }

    /// A read of the session on each instance of a replicaset.
    pub async fn read_everywhere(&self, r: usize, bucket: BucketId) {
        let token = self.ledger.borrow().token.position(replicaset_id(r).as_str()).cloned();
        for instance in self.newest().members[r].iter().filter_map(|&host| self.process(host)) {
            let (position, began_at) = (token.clone().unwrap_or_default(), self.now());
            instance
                .start_task(async move |i| _ = i.session_read(bucket, position, began_at).await);
        }
        self.sleep(10.0 * MS).await;
    }

    /// Has the master of `r` send the bucket on, if it can, and restart.
    async fn relay(self: &Rc<Self>, r: usize, third: usize, bucket: BucketId) {
        let master = self.process(self.leader(r)).expect("it is up");
        master.start_task(async move |master| master.send(bucket, replicaset_id(third)).await);
        self.sleep(QUIET_TIME).await;
        self.crash(master.id);
        self.restart(master.id);
    }

    async fn deal(self: &Rc<Self>, kind: Kind, [r, other]: [usize; 2], bucket: BucketId) {
        let (master, members) = (self.leader(r), self.newest().members[r].clone());
        let replicas = || members.iter().copied().filter(|&host| host != master);
        let replica = self.choose(replicas()).expect("each replicaset has one");
        let is_unseen = matches!(kind, UnseenDeath | UnseenLoss | CutAndDeath);
        if kind == CutAndDeath {
            self.disconnect(master, self.leader(other));
            self.disconnect(self.leader(other), master);
        }
        let delay = self.up_to(if is_unseen { 10.0 * MS } else { 3.0 * MS });
        for host in replicas().filter(|_| is_unseen) {
            self.machines[host].lagging_until.set(self.now() + delay);
        }
        self.sleep(delay).await;
        trace!(self, "FAULT {kind:?} in r{r}");
        let victim = if kind == ReplicaDeath { replica } else { master };
        match kind {
            Switch => return self.promote(replica),
            SwitchToOldConfig => {
                self.withhold_from(replica, |config| {
                    config.sharding.remove(&replicaset_id(other));
                });
                self.promote(replica);
                self.sleep(1.0).await;
                return self.reconfigure(|_| {});
            }
            Switchover => return self.switch_over(r, Some(replica)).unwrap_or_default(),
            Restart => {
                self.crash(master);
                self.sleep(self.up_to(100.0 * MS)).await;
                return self.restart(master);
            }
            ReplicaLag => return self.machines[replica].lagging_until.set(self.now() + 1.0),
            Relay => {
                self.isolate(master, 1.0);
                self.sleep(10.0 * MS).await;
                if let Some(third) = self.newest().replicasets().find(|t| ![r, other].contains(t)) {
                    self.relay(other, third, bucket).await;
                }
                return;
            }
            ReplicaDeath => self.crash(victim),
            Death | UnseenDeath | UnseenLoss | CutAndDeath => {
                self.crash(victim);
                self.promote(replica);
            }
        }
        self.faults.are_on.set(false);
        self.sleep(TIME_TO_SETTLE).await;
        self.try_every_call(Invariant::NoWaitForTheDead).await;
        if kind == UnseenLoss {
            self.lose(victim, replica);
        }
        self.restart(victim);
    }
}
