//! Carries out the steps that the production [`Transfer`] asks of a source.

use vshard::bucket::BucketId;
use vshard::bucket::receipt::Tally;
use vshard::bucket::state::Status;
use vshard::bucket::transfer::{Outcome, Step, Transfer};
use vshard::routing::retry::Failure;

use crate::bugs::Bug;
use crate::destination::tally_of;
use crate::replication::covers;
use crate::scheduler::{Host, HostId};
use crate::storage::TIMEOUT;
use crate::world::{replicaset_id, trace};

const CHUNK_ROWS: usize = 4;

struct Sending {
    source: Host,
    reign: u32,
    id: u64,
    buckets: Vec<BucketId>,
    destination: usize,
    /// The instance that was asked to admit the buckets. The transfer is tied to it.
    receiver: Option<HostId>,
    tally: Tally,
}

fn require(is_true: bool) -> Result<(), Failure> {
    if is_true { Ok(()) } else { Err(Failure::Other) }
}

impl Host {
    /// Returns the failure of the first step that went wrong.
    pub async fn send(&self, buckets: Vec<BucketId>, destination: usize) -> Result<(), Failure> {
        let (reign, mut result) = (self.reign()?, Ok(()));
        self.storage().memory.outgoing.extend(&buckets);
        let mut transfer =
            Transfer::new(&replicaset_id(self.replicaset()), &replicaset_id(destination));
        let (source, id, tally) = (self.clone(), self.world().rng.u64(..), Tally::default());
        let mut sending =
            Sending { source, reign, id, buckets, destination, receiver: None, tally };
        while let Some(step) = transfer.step() {
            let outcome = if step != Step::Abort && !self.storage().rules(reign) {
                result = result.and(Err(Failure::NotMaster));
                Outcome::Deposed
            } else {
                let taken = sending.take(step).await;
                result = result.and(taken);
                if taken.is_ok() { Outcome::Done } else { Outcome::Failed }
            };
            let (id, buckets) = (self.id, &sending.buckets);
            trace!(
                self.world(),
                "host {id} sends {buckets:?} to r{destination}: {step:?} {outcome:?}"
            );
            transfer.advance(outcome);
        }
        self.storage().memory.outgoing.retain(|bucket| !sending.buckets.contains(bucket));
        self.notify();
        self.world().ledger.count_transfer(transfer.failed_at(), sending.buckets.len());
        result
    }
}

impl Sending {
    async fn take(&mut self, step: Step) -> Result<(), Failure> {
        let (source, id, tally) = (self.source.clone(), self.id, self.tally);
        let bug = source.world().bug;
        match (step, bug) {
            (Step::SettleReplicas, Some(Bug::NoSettling))
            | (Step::SettleReplicas | Step::AwaitReplicas, Some(Bug::SourceIgnoresReplicas)) => {
                Ok(())
            }
            (Step::MarkSent, Some(Bug::ActivateBeforeSent)) => {
                let activated = self.ask(async move |receiver| receiver.activate(id).await).await;
                self.turn(if activated.is_ok() { Status::Sent } else { Status::Active }).await
            }
            (Step::CheckReplicas, _) => require(source.await_replicas(TIMEOUT).await),
            (Step::TakeTurn, _) => {
                source.pause().await;
                require(!source.world().disk_fails())
            }
            (Step::Reserve, _) => {
                self.receiver = source.master_of(self.destination);
                let (buckets, from) = (self.buckets.clone(), source.id);
                self.ask(async move |receiver| receiver.reserve(id, from, buckets)).await
            }
            (Step::Lock, _) => self.turn(Status::Readonly).await,
            (Step::Drain, _) => require(source.drain(&self.buckets, TIMEOUT).await),
            (Step::SettleReplicas, _) => self.settle_replicas().await,
            (Step::MarkSending, _) => self.turn(Status::Sending).await,
            (Step::AwaitReplicas, _) => require(source.await_replicas(TIMEOUT).await),
            (Step::Open, _) => {
                let generation = |bucket| source.storage().disk.records[bucket].generation;
                let generations = self.buckets.iter().map(generation).collect();
                self.ask(async move |receiver| receiver.open(id, generations).await).await
            }
            (Step::Copy, _) => self.copy().await,
            (Step::Seal, _) => self.ask(async move |receiver| receiver.seal(id, tally).await).await,
            (Step::MarkSent, _) => self.turn(Status::Sent).await,
            (Step::Activate, _) => {
                self.ask(async move |receiver| receiver.activate(id).await).await
            }
            (Step::Revert, _) => self.turn(Status::Active).await,
            (Step::Abort, _) => self.ask(async move |receiver| receiver.close(id).await).await,
        }
    }

    async fn turn(&self, goal: Status) -> Result<(), Failure> {
        let destination = replicaset_id(self.destination);
        self.source.turn(self.reign, &self.buckets, goal, Some(&destination)).await
    }

    async fn ask(
        &self,
        request: impl AsyncFnOnce(Host) -> Result<(), Failure> + 'static,
    ) -> Result<(), Failure> {
        self.source.call(self.receiver.ok_or(Failure::Unsent)?, TIMEOUT, request).await
    }

    async fn settle_replicas(&self) -> Result<(), Failure> {
        let source = &self.source;
        let locked = source.storage().disk.vclock;
        let replicas: Vec<_> = source.world().replicas(source.id).collect();
        for replica in replicas {
            let buckets = self.buckets.clone();
            let theirs = source.call(replica, TIMEOUT, async move |replica| {
                let id = replica.id;
                require(
                    replica.until(TIMEOUT, |w| covers(w.storages[id].disk.vclock, locked)).await,
                )?;
                require(replica.drain(&buckets, TIMEOUT).await)?;
                Ok(replica.storage().disk.vclock)
            });
            let (theirs, id) = (theirs.await?, source.id);
            require(source.until(TIMEOUT, |w| covers(w.storages[id].disk.vclock, theirs)).await)?;
        }
        Ok(())
    }

    async fn copy(&mut self) -> Result<(), Failure> {
        let mut rows = Vec::new();
        for &bucket in &self.buckets {
            rows.extend(self.source.storage().disk.rows_of(bucket).map(|row| (bucket, row)));
        }
        for chunk in rows.chunks(CHUNK_ROWS) {
            let (id, chunk) = (self.id, chunk.to_vec());
            self.tally.add(tally_of(&chunk));
            // Only the tally can tell of a chunk that goes astray with no error.
            if !self.source.world().disk_fails() {
                self.ask(async move |receiver| receiver.store(id, chunk).await).await?;
            }
        }
        Ok(())
    }
}
