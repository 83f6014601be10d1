//! One replicaset is restored from a backup that was taken while buckets moved. Until the repair,
//! no old copy may be served or moved and no partial one activated. After it, all must be well.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use vshard::bucket::BucketId;
use vshard::bucket::state::Status;
use vshard::config::{Config, RebalancerMode};
use vshard::protocol::error::Result;
use vshard::protocol::network::Session;
use vshard::status::audit::{Entry, Sweep};
use vshard::status::repair::{Action, Choices, Step, plan};

use crate::database::Database;
use crate::invariants::Invariant;
use crate::process::Process;
use crate::scenario::{MOST_POLLS, MOST_ROWS, cluster};
use crate::scheduler::{HostId, MS, Time};
use crate::tables::Tables;
use crate::world::{Outcome, World, number, replicaset_id, seats, trace};

/// What the runs count, and a thousand of them must have had.
pub const DEEDS: [&str; 6] = [
    "restores with the mark",
    "restores while an owner is away",
    "stale copies",
    "partial copies in a backup",
    "copies that a repair activates",
    "buckets that a repair creates",
];

const REPLICASETS: usize = 3;
const BUCKETS: BucketId = 5;
const RESTORED: usize = 0;
/// Longer than an instance with no mark waits for the others.
const ABSENCE: Time = 1.5;
/// In this time an instance hears of a master that has returned.
const HEARING_TIME: Time = 3.5;
const REPAIR_SESSION: Session = Session::MAX;

pub fn run(seed: u64, is_traced: bool) -> Outcome {
    let config = cluster(REPLICASETS, BUCKETS as usize);
    let config = Config {
        rebalancer_mode: RebalancerMode::Off,
        rebalancer_disbalance_threshold: 0.0,
        ..config
    };
    let world = World { is_traced, ..World::new(Rng::with_seed(seed), config, REPLICASETS, 1) };
    world.run(MOST_POLLS, async move |world| {
        world.start_cluster();
        world.fill(MOST_ROWS);
        world.shuffle(0.2).await;
        let backup = world.back_up().await;
        world.shuffle(0.3).await;
        // Otherwise the loss cuts transfers short.
        if world.chance(50) {
            world.sleep(0.5).await;
        }
        world.restore(backup).await;
        world.repair().await;
        world.reconfigure(|config| config.rebalancer_mode = RebalancerMode::Auto);
        world.finish(true).await;
    })
}

impl World {
    /// Has the masters send buckets to and fro, and returns while some are on their way.
    async fn shuffle(&self, longest: Time) {
        let end = self.now() + 50.0 * MS + self.up_to(longest);
        while self.now() < end {
            let master = self.process(self.leader(self.below(REPLICASETS)));
            master.inspect(|master| master.start_task(Process::send_by_hand));
            self.sleep(self.up_to(30.0 * MS)).await;
        }
    }

    /// A snapshot has only what is committed.
    async fn back_up(&self) -> Tables {
        while !self.database(self.leader(RESTORED)).open.is_empty() {
            self.sleep(0.05 * MS).await;
        }
        let backup = self.database(self.leader(RESTORED)).tables.clone();
        if backup.records.values().any(|record| record.is_partial) {
            self.count("partial copies in a backup");
        }
        backup
    }

    /// The highest generation with which another replicaset owns the bucket.
    fn generation_elsewhere(&self, id: BucketId) -> Option<u64> {
        let others = (0..REPLICASETS).filter(|&r| r != RESTORED);
        let records =
            others.filter_map(|r| self.database(self.leader(r)).tables.records.get(&id).cloned());
        records.filter(|record| record.status.is_writable()).map(|record| record.generation).max()
    }

    async fn restore(self: &Rc<Self>, backup: Tables) {
        let (is_marked, absent) = (self.chance(50), self.chance(40).then_some(1));
        trace!(self, "RESTORE {:?}, marked: {is_marked}, away: {absent:?}", backup.records);
        self.ledger.borrow_mut().is_restoring = true;
        seats(RESTORED).chain(absent.into_iter().flat_map(seats)).for_each(|host| self.crash(host));
        // `sending` has the generation of its transfer, and its rows are of the one before.
        let is_stale = |id: &BucketId| {
            let record = backup.records.get(id).filter(|record| record.status.is_readable());
            let own = record.map(|it| it.generation - u64::from(it.status == Status::Sending));
            own.is_some() && self.generation_elsewhere(*id) > own
        };
        let stale = Vec::from_iter((1..=BUCKETS).filter(is_stale));
        stale.iter().for_each(|_| self.count("stale copies"));
        for host in seats(RESTORED) {
            *self.database(host) = Database { tables: backup.clone(), ..Database::default() };
            self.machines[host].has_restore_mark.set(is_marked);
        }
        seats(RESTORED).for_each(|host| self.restart(host));
        if is_marked {
            self.count("restores with the mark");
        }
        // With no mark it serves after a while, and only then may it serve what it cannot know of.
        let started = self.now();
        let blind = if absent.is_some() && !is_marked {
            started + 0.9..started + ABSENCE + HEARING_TIME
        } else {
            0.0..0.0
        };
        if let Some(r) = absent {
            self.count("restores while an owner is away");
            self.after(ABSENCE, move |world| seats(r).for_each(|host| world.restart(host)));
        }
        let end = started + if absent.is_some() { ABSENCE + HEARING_TIME + 1.0 } else { 1.5 };
        while self.now() < end {
            for &id in &stale {
                seats(RESTORED)
                    .filter(|_| !blind.contains(&self.now()))
                    .for_each(|host| self.check_withheld(host, id, &backup));
                self.try_to_move(id, &backup);
            }
            self.check_whole();
            self.sleep(self.up_to(((self.now() - started) / 5.0).clamp(2.0 * MS, 0.2))).await;
        }
    }

    fn check_withheld(&self, host: HostId, id: BucketId, backup: &Tables) {
        let generation = self.database(host).tables.records.get(&id).map(|it| it.generation);
        let is_old = generation == Some(backup.records[&id].generation);
        if is_old && self.process(host).is_some_and(|process| process.allows(id, false)) {
            self.violate(Invariant::NoStaleCopy, format!("host {host} serves bucket {id}"));
        }
    }

    /// An operator keeps trying to send an old copy away.
    fn try_to_move(self: &Rc<Self>, id: BucketId, backup: &Tables) {
        let master = self.process(self.leader(RESTORED)).expect("it is up");
        let generation = master.look(|tables| tables.records.get(&id).map(|it| it.generation));
        if backup.records[&id].status == Status::Active
            && generation != Some(backup.records[&id].generation)
        {
            self.violate(Invariant::NoStaleCopy, format!("the old copy of bucket {id} has moved"));
        } else if master.commands.get() == 0 {
            let to = replicaset_id(1 + self.below(REPLICASETS - 1));
            master.start_task(async move |master| master.send(id, to).await);
        }
    }

    /// Nobody writes in these runs, so a bucket has the rows that it began with.
    fn check_whole(&self) {
        for host in (0..REPLICASETS).map(|r| self.leader(r)) {
            for row in self.untouched_rows() {
                let is_owned =
                    self.database(host).tables.status(row.bucket).is_some_and(Status::is_writable);
                if is_owned && !self.database(host).tables.rows.contains_key(&row.key) {
                    self.violate(Invariant::NoPartialBucket, format!("host {host} lacks {row:?}"));
                }
            }
        }
    }

    fn sweep(&self) -> Sweep {
        let ledger = |r| {
            let (records, storage) = (
                self.database(self.leader(r)).tables.records.clone(),
                self.storage(self.leader(r)),
            );
            let entries = records.into_iter().map(|(id, record)| {
                let is_busy = storage.as_ref().is_some_and(|it| it.records.is_busy(id));
                (id, Entry::of(record, is_busy))
            });
            (replicaset_id(r), entries.collect())
        };
        (0..REPLICASETS).map(ledger).collect()
    }

    /// The steps of src/cli/repair.rs. The rows that it would save are thrown away.
    async fn carry_out(&self, step: Step) -> Result {
        let master =
            |id: &str| self.storage(self.leader(number(id))).expect("it is up").repairs.clone();
        let keeper = master(step.owner.replicaset.as_str());
        let keep = || keeper.keep(step.bucket, step.owner.record.clone(), step.generation);
        for doomed in &step.delete {
            let repairs = master(doomed.replicaset.as_str());
            repairs.set_aside(REPAIR_SESSION, step.bucket, doomed.record.clone()).await?;
            while !repairs.read(REPAIR_SESSION).await?.is_last {}
        }
        if step.action != Action::Create {
            keep().await?;
        }
        for doomed in &step.delete {
            while !master(doomed.replicaset.as_str()).erase(REPAIR_SESSION).await?.is_last {}
        }
        if step.action == Action::Create { keep().await } else { Ok(()) }
    }

    /// The operator creates the buckets that are lost, and in a tie trusts the side that has run on.
    async fn repair(self: &Rc<Self>) {
        self.sleep(3.0).await;
        let (config, first) = (self.newest().config.clone(), self.sweep());
        self.sleep(0.5).await;
        let second = self.sweep();
        let make = |choices| {
            plan(&config, [&first, &second], &BTreeMap::new(), &choices).expect("the choices fit")
        };
        let open = make(Choices::default());
        let keep =
            open.tied.into_iter().filter_map(|(id, holders)| Some((id, holders.last()?.clone())));
        for step in
            make(Choices { keep: keep.collect(), create: open.lost.into_keys().collect() }).steps
        {
            trace!(self, "REPAIR {step:?}");
            if step.action == Action::Create {
                self.count("buckets that a repair creates");
                let facts = &mut self.ledger.borrow_mut().facts;
                facts
                    .iter_mut()
                    .for_each(|fact| _ = fact.row.take_if(|row| row.bucket == step.bucket));
            } else if step.action == Action::Activate {
                self.count("copies that a repair activates");
            }
            if let Err(error) = self.carry_out(step).await {
                self.violate(Invariant::BucketsSettle, format!("the repair fails: {error:?}"));
            }
        }
        self.sleep(0.5).await;
        self.check_whole();
        self.ledger.borrow_mut().is_restoring = false;
        self.ledger.borrow_mut().owners.iter_mut().for_each(Vec::clear);
        for (host, id) in
            self.newest().hosts().flat_map(|host| (1..=BUCKETS).map(move |id| (host, id)))
        {
            let status = self.database(host).tables.status(id);
            self.note_status(host, id, status);
        }
        self.sleep(3.0).await;
        if let Some(host) = seats(RESTORED).find(|&host| self.machines[host].has_restore_mark.get())
        {
            self.violate(Invariant::BucketsSettle, format!("host {host} still has its mark"));
        }
    }
}
