//! Coincidences that chance hardly ever brings about. Each is staged, and a seed varies its timing.

use std::rc::Rc;

use fastrand::Rng;
use vshard::bucket::BucketId;
use vshard::bucket::state::Status;
use vshard::config::Config;

use crate::database::covers;
use crate::invariants::Invariant;
use crate::one_blow::TIME_TO_SETTLE;
use crate::operator::entry;
use crate::scenario::{MOST_POLLS, MOST_ROWS, cluster};
use crate::scheduler::{HostId, MS, Time};
use crate::world::{Outcome, World, instance_id, replicaset_id, seats};

/// What the runs count once their coincidence has come about.
pub const STAGED: [&str; 5] = [
    "unseen owners",
    "eager collectors",
    "late hand-downs",
    "unlisted replicas",
    "second bootstraps",
];

/// The first replicaset's bucket, and the first masters of the two replicasets.
const BUCKET: BucketId = 1;
const SOURCE: HostId = 0;
const DESTINATION: HostId = 3;
/// Shorter than any message or write to the log.
const GLANCE: Time = 0.05 * MS;

pub fn run(seed: u64, is_traced: bool) -> Outcome {
    let which = seed as usize % STAGED.len();
    // A take-over would wait for the same changes as the catch-up, and hide a fault in that.
    let config = Config { master_catch_up_timeout: 0.0, ..cluster(2, 2) };
    let world = World { is_traced, ..World::new(Rng::with_seed(seed), config, 2, 1) };
    world.run(MOST_POLLS, async move |world| {
        world.start_cluster();
        if STAGED[which] != "second bootstraps" {
            world.fill(MOST_ROWS);
        }
        world.sleep(50.0 * MS).await;
        let is_staged = match which {
            0 => world.unseen_owner().await,
            1 => world.eager_collector().await,
            2 => world.late_hand_down().await,
            3 => world.unlisted_replica().await,
            _ => world.second_bootstrap().await,
        };
        is_staged.inspect(|()| world.count(STAGED[which]));
        world.finish(true).await;
    })
}

impl World {
    /// The destination's master owns the bucket for seconds, unknown to its replicas, and dies.
    /// Only the source's `sent` record can then tell the provisional master that its copy is whole.
    async fn unseen_owner(self: &Rc<Self>) -> Option<()> {
        self.begin_transfer();
        self.await_status(Status::Active).await?;
        self.hold_back_replicas(1.0 + self.up_to(1.5)).await;
        self.bury_destination().await;
        Some(())
    }

    /// The collector takes a step while a `garbage` record is on its way to the log, and the
    /// replicas fall behind just then.
    async fn eager_collector(self: &Rc<Self>) -> Option<()> {
        self.begin_transfer();
        self.await_status(Status::Receiving).await?;
        self.sleep(self.up_to(10.0 * MS)).await;
        self.disconnect(SOURCE, DESTINATION);
        self.await_status(Status::Garbage).await?;
        self.storage(DESTINATION)?.wake("gc");
        self.hold_back_replicas(100.0 * MS).await;
        let status = |host| self.database(host).tables.status(BUCKET);
        let is_receiving = |&host: &HostId| status(host) == Some(Status::Receiving);
        if let (None, Some(replica)) = (status(DESTINATION), seats(1).find(is_receiving)) {
            let text = format!("the record is deleted while host {replica} has `receiving`");
            self.violate(Invariant::GarbageFirst, text);
        }
        self.bury_destination().await;
        Some(())
    }

    /// A former master's change reaches a replica that the new master has already heard. Then the
    /// former master leaves the config.
    async fn late_hand_down(self: &Rc<Self>) -> Option<()> {
        let [successor, witness] = [SOURCE + 1, SOURCE + 2];
        let (handed_down_at, end) = (self.now() + self.up_to(0.5), self.now() + 2.0);
        self.machines[witness].lagging_until.set(handed_down_at);
        self.machines[successor].lagging_until.set(end);
        self.storage(SOURCE)?.set_pin(BUCKET, true).await.ok()?;
        self.promote(successor);
        self.sleep(handed_down_at - self.now() + 50.0 * MS).await;
        self.lose(SOURCE, successor)?;
        self.sleep(end - self.now() - MS).await;
        let is_behind = !covers(self.database(successor).vclock, self.database(witness).vclock);
        if is_behind && self.storage(successor)?.role.is_caught_up() {
            let text = format!("host {successor} has authority without what host {witness} has");
            self.violate(Invariant::AuthorityLast, text);
        }
        is_behind.then_some(())
    }

    /// A replica that holds a lease falls behind, and the master's config alone loses it. The
    /// bucket leaves, and a session writes to it.
    async fn unlisted_replica(self: &Rc<Self>) -> Option<()> {
        let replica = SOURCE + 1;
        self.sleep(self.up_to(1.0)).await;
        self.read_everywhere(0, BUCKET).await;
        self.machines[replica].lagging_until.set(self.now() + 3.0);
        self.withhold_from(SOURCE, |config| {
            entry(config, 0).instances.remove(&instance_id(replica));
        });
        // Nobody may make it master now.
        self.note_status(replica, BUCKET, None);
        // It may ask for its lease again.
        self.sleep(self.up_to(0.6)).await;
        self.read_everywhere(0, BUCKET).await;
        self.process(SOURCE)?.send(BUCKET, replicaset_id(1)).await;
        self.router().call_session_write(BUCKET).await;
        self.read_everywhere(0, BUCKET).await;
        let status = |host| self.database(host).tables.status(BUCKET);
        let is_passed_by = [replica, DESTINATION].map(status) == [Some(Status::Active); 2];
        self.reconfigure(|_| {});
        self.faults.last_until(self.machines[replica].lagging_until.get());
        is_passed_by.then_some(())
    }

    /// One replicaset gets all the buckets, and a replica that lacks them is promoted. Then the
    /// weights change, and a router bootstraps again.
    async fn second_bootstrap(self: &Rc<Self>) -> Option<()> {
        let successor = SOURCE + 1;
        self.reconfigure(|config| entry(config, 1).weight = 0.0);
        self.sleep(100.0 * MS).await;
        self.machines[successor].lagging_until.set(self.now() + 4.0 + self.up_to(2.0));
        self.router().bootstrap().await;
        self.promote(successor);
        self.sleep(100.0 * MS).await;
        self.reconfigure(|config| entry(config, 1).weight = 1.0);
        self.sleep(100.0 * MS).await;
        let is_behind = self.database(successor).tables.records.is_empty();
        self.router().bootstrap().await;
        is_behind.then_some(())
    }

    fn begin_transfer(&self) {
        let master = self.process(SOURCE).expect("it is up");
        master.start_task(async |master| master.send(BUCKET, replicaset_id(1)).await);
    }

    /// Until the destination's master shows that status, committed or not.
    async fn await_status(&self, status: Status) -> Option<()> {
        let deadline = self.now() + 0.3;
        while self.database(DESTINATION).tables.status(BUCKET) != Some(status) {
            (self.now() < deadline).then_some(())?;
            self.sleep(GLANCE).await;
        }
        Some(())
    }

    /// Returns just before the destination's replicas apply changes again.
    async fn hold_back_replicas(&self, time: Time) {
        for replica in seats(1).filter(|&host| host != DESTINATION) {
            self.machines[replica].lagging_until.set(self.now() + time);
        }
        self.sleep(time).await;
    }

    /// Its master dies, is done without, and returns.
    async fn bury_destination(self: &Rc<Self>) {
        self.crash(DESTINATION);
        self.promote(DESTINATION + 1);
        self.sleep(TIME_TO_SETTLE).await;
        self.try_every_call(Invariant::NoWaitForTheDead).await;
        self.restart(DESTINATION);
    }
}
