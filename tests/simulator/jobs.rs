//! Code that runs on every master and takes no reference, whatever the state of a bucket.

use vshard::bucket::BucketId;
use vshard::bucket::state::Status;

use crate::database::Author;
use crate::faults::Fault::{self, *};
use crate::process::Process;
use crate::scheduler::MS;
use crate::tables::{Row, Statement};

/// The faults of a run with jobs. A former master's job could conflict with its successor's
/// writes, which would be no fault of the protocols.
pub const FAULTS: [Fault; 6] =
    [LostConnection, LaggingReplica, NewWeight, NewLock, NewReplicaset, Pin];

impl Process {
    /// A transfer lasts milliseconds here, so jobs are drawn to both of its sides.
    pub fn draw_jobs(&self, bucket: BucketId) {
        let (world, span) = (&self.world, self.world.up_to(60.0 * MS));
        for _ in (0..world.below(3)).filter(|_| world.faults.has_jobs && world.faults.are_on.get())
        {
            self.spawn_at(self.after(world.up_to(span)), async move |process| {
                let mut rows: Vec<_> = process.look(|tables| tables.rows_of(bucket).collect());
                // Real receipts are in spaces that an application does not write to.
                rows.retain(|row| !process.world.ledger.borrow().receipts.contains_key(&row.key));
                let Some(row) = process.world.choose(rows) else { return };
                match process.look(|tables| tables.status(bucket)) {
                    Some(Status::Receiving) => process.spoil_arrival(row).await,
                    Some(status) => process.write_unannounced(row, status).await,
                    None => {}
                }
            });
        }
    }

    fn job_statement(&self, row: Row, version: u32) -> Statement {
        Statement::SetRow(row.key, self.world.chance(70).then_some(Row { version, ..row }))
    }

    /// Until the source has locked the bucket, its row is certain to overrule this one.
    async fn spoil_arrival(&self, row: Row) {
        let ledger = &self.world.ledger;
        let is_open = |&host| self.world.process(host).is_some_and(|p| p.allows(row.bucket, true));
        let source = ledger.borrow().owners[row.bucket as usize].clone();
        if source.iter().any(|host| self.world.is_writable(*host) && is_open(host)) {
            self.world.count("jobs' writes at a destination");
            _ = self.transact(vec![self.job_statement(row, u32::MAX)], Author::Job).await;
        }
    }

    /// Nothing writes to the row afterwards, since nobody knows whether it has moved.
    async fn write_unannounced(&self, row: Row, status: Status) {
        let (world, key) = (&self.world, row.key as usize);
        let fact = world.ledger.borrow().facts[key];
        let record = self.look(|tables| tables.records[&row.bucket].clone());
        let was_here = status != Status::Garbage || self.has_sent(row.bucket, record.generation);
        if fact.row != Some(row) || fact.is_changing || fact.may_be_late || !was_here {
            return;
        }
        let call = world.ledger.borrow_mut().new_call();
        world.ledger.borrow_mut().facts[key].may_be_late = !status.is_writable();
        world.count("jobs' writes at a source");
        _ = self.transact(vec![self.job_statement(row, call)], Author::Call(call)).await;
    }

    /// Whether garbage is that of a bucket that left, and not of one that failed to arrive.
    fn has_sent(&self, bucket: BucketId, generation: u64) -> bool {
        let database = self.world.database(self.id);
        let records = database.log.iter().flat_map(|entry| entry.statements()).rev();
        let mut records = records.filter_map(Statement::record).filter(|(id, _)| *id == bucket);
        let last = records.find_map(|(_, record)| record.filter(|r| r.status != Status::Garbage));
        last.is_some_and(|record| record.status == Status::Sent && record.generation == generation)
    }
}
