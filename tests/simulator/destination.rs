//! Answers a source as the production [`Receipt`] allows.

use vshard::bucket::BucketId;
use vshard::bucket::receipt::{Leftover, Receipt, ReceiptError, Tally};
use vshard::bucket::state::{Record, Status};
use vshard::routing::retry::Failure;

use crate::bugs::Bug;
use crate::invariants::Row;
use crate::replication::Change;
use crate::scheduler::{Host, HostId, SECOND, Time};
use crate::storage::TIMEOUT;
use crate::world::{SEATS, replicaset_id};

const SILENCE: Time = 2 * SECOND;

#[derive(Clone)]
pub struct Intake {
    pub buckets: Vec<BucketId>,
    receipt: Receipt,
    source: HostId,
    reign: u32,
    heard_at: Time,
}

pub fn tally_of(chunk: &[(BucketId, Row)]) -> Tally {
    let bytes: Vec<_> = chunk.iter().flat_map(|(_, row)| row.to_be_bytes()).collect();
    Tally::of_chunk(chunk.len() as u32, &bytes)
}

impl Host {
    pub fn reserve(&self, id: u64, source: HostId, buckets: Vec<BucketId>) -> Result<(), Failure> {
        let (reign, heard_at) = (self.reign()?, self.now());
        let most = self.edition().config.rebalancer_max_receiving as usize;
        let mut storage = self.storage();
        let admitted: usize = storage.memory.intakes.values().map(|i| i.buckets.len()).sum();
        let is_known =
            |bucket: &BucketId| storage.status(*bucket).is_some() || storage.is_busy(*bucket);
        if buckets.iter().any(is_known) {
            return Err(Failure::Other);
        } else if admitted + buckets.len() > most {
            return Err(Failure::Unavailable);
        }
        let intake = Intake { buckets, receipt: Receipt::default(), source, reign, heard_at };
        storage.memory.intakes.insert(id, intake);
        drop(storage);
        self.spawn(move |host| host.guard(id, source, reign));
        Ok(())
    }

    /// Closes the receipt on a disconnect, on silence, or when this instance steps down.
    async fn guard(self, id: u64, source: HostId, reign: u32) {
        let connection = self.world().link(source, self.id).resets;
        let is_over = |world: &mut crate::world::World| {
            let storage = &world.storages[self.id];
            let is_live = |intake: &Intake| world.scheduler.now < intake.heard_at + SILENCE;
            !storage.memory.intakes.get(&id).is_some_and(is_live)
                || !storage.rules(reign)
                || world.link(source, self.id).resets != connection
        };
        while !self.until(SILENCE / 2, is_over).await {}
        _ = self.close(id).await;
    }

    fn with_receipt(
        &self,
        id: u64,
        step: impl FnOnce(&mut Receipt) -> Result<(), ReceiptError>,
    ) -> Result<Intake, Failure> {
        let (reign, now) = (self.reign()?, self.now());
        let intakes = &mut self.storage().memory.intakes;
        let intake = intakes.get_mut(&id).filter(|i| i.reign == reign).ok_or(Failure::Other)?;
        intake.heard_at = now;
        step(&mut intake.receipt).map_err(|_| Failure::Other)?;
        Ok(intake.clone())
    }

    pub async fn open(&self, id: u64, generations: Vec<u64>) -> Result<(), Failure> {
        let intake = self.with_receipt(id, Receipt::open)?;
        let changes = intake.buckets.iter().zip(generations).map(|(bucket, generation)| {
            let destination = Some(replicaset_id(intake.source / SEATS));
            Change::Record(
                *bucket,
                Some(Record { status: Status::Receiving, destination, generation }),
            )
        });
        self.change(intake.reign, changes.collect()).await
    }

    pub async fn store(&self, id: u64, chunk: Vec<(BucketId, Row)>) -> Result<(), Failure> {
        self.with_receipt(id, Receipt::accept)?;
        self.tempt_fate();
        self.commit(chunk.iter().map(|(bucket, row)| Change::Copy(*bucket, *row)).collect()).await;
        let stored = |receipt: &mut Receipt| {
            receipt.stored(tally_of(&chunk));
            Ok(())
        };
        self.with_receipt(id, stored).map(drop)
    }

    pub async fn seal(&self, id: u64, sent: Tally) -> Result<(), Failure> {
        if !self.has(Bug::DestinationIgnoresReplicas) && !self.await_replicas(TIMEOUT).await {
            return Err(Failure::Other);
        }
        if self.has(Bug::TallyNotChecked) {
            let agree = |receipt: &mut Receipt| {
                *receipt = Receipt::default();
                receipt.open().and_then(|()| receipt.seal(Tally::default()))
            };
            return self.with_receipt(id, agree).map(drop);
        }
        self.with_receipt(id, |receipt| receipt.seal(sent)).map(drop)
    }

    pub async fn activate(&self, id: u64) -> Result<(), Failure> {
        let intake = self.with_receipt(id, Receipt::activate)?;
        let result = self.turn(intake.reign, &intake.buckets, Status::Active, None).await;
        self.close(id).await?;
        result
    }

    pub async fn close(&self, id: u64) -> Result<(), Failure> {
        let Some(mut intake) = self.storage().memory.intakes.remove(&id) else { return Ok(()) };
        self.notify();
        let is_receiving =
            |bucket: &BucketId| self.storage().status(*bucket) == Some(Status::Receiving);
        let discards = match intake.receipt.close() {
            Leftover::Nothing => false,
            Leftover::Discard => true,
            Leftover::Recover => self.has(Bug::SealedCopyDiscarded),
        };
        if discards && intake.buckets.iter().all(is_receiving) {
            self.turn(intake.reign, &intake.buckets, Status::Garbage, None).await?;
        }
        Ok(())
    }
}
