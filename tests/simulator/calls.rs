//! Users' functions on a storage, under the references that lua/vshard/storage/call takes.

use vshard::bucket::BucketId;
use vshard::bucket::state::{Record, Status};
use vshard::config::ReplicasetId;
use vshard::protocol::error::Result;
use vshard::protocol::time::seconds;
use vshard::protocol::vclock::Vclock;
use vshard::protocol::wait::Finally;
use vshard::storage::host::{RecordStore, Replication, RoleControl};

use crate::database::Author;
use crate::invariants::Invariant;
use crate::process::Process;
use crate::scheduler::{MS, Time};
use crate::tables::{Row, Statement};
use crate::world::{SEATS, replicaset_id};

/// How long a call waits for a session's position.
const PATIENCE: Time = 20.0 * MS;

impl Process {
    /// Until a change is committed, a bucket takes only what each of its records allows.
    pub fn allows(&self, id: BucketId, is_write: bool) -> bool {
        let rule = if is_write { Status::is_writable } else { Status::is_readable };
        let allows = |record: Option<&Record>| record.is_some_and(|record| rule(record.status));
        let database = self.world.database(self.id);
        allows(database.tables.records.get(&id))
            && !self.withholds_all.get()
            && !self.withheld.borrow().contains(&id)
            && database.replaced().all(|(other, old)| other != id || allows(old))
    }

    fn add_references(&self, id: BucketId, is_write: bool, more: i32) -> u32 {
        let mut all = self.references.borrow_mut();
        let references = all.entry(id).or_default();
        let count = if is_write { &mut references.writes } else { &mut references.reads };
        *count = count.wrapping_add_signed(more);
        *count
    }

    /// The reference lasts until it is dropped.
    pub fn refer(&self, id: BucketId, is_write: bool) -> Result<impl Drop> {
        let storage = self.storage();
        if !self.allows(id, is_write) {
            return Err(storage.records.refusal(id, is_write));
        } else if is_write && !self.role_state.get().takes_writes {
            return Err(storage.role.not_master());
        }
        self.add_references(id, is_write, 1);
        Ok(Finally(move || {
            let is_awaited = self.role_state.get().is_draining || !self.allows(id, is_write);
            if self.add_references(id, is_write, -1) == 0 && is_awaited {
                storage.records.note_buckets(true);
            }
        }))
    }

    /// The rows of a bucket that can be written here without a conflict with another master's
    /// write, which would be no fault of the protocols. They must be as they were last written.
    fn free_rows(&self, bucket: BucketId) -> Vec<Row> {
        // Nothing that a deposed leader writes is kept.
        let is_deposed = self.term().is_some_and(|t| t < self.world.term_of(self.replicaset()));
        // The rows of a bucket that has left are stale, and the call inserts one instead.
        let status = self.look(|tables| tables.status(bucket));
        let has_left = !status.is_some_and(|s| s.is_writable() || s == Status::Readonly);
        if is_deposed || has_left || !self.world.is_writable(self.id) {
            return Vec::new();
        }
        let (ledger, database) = (self.world.ledger.borrow(), self.world.database(self.id));
        let has_arrived = |(origin, lsn): (usize, u64)| {
            origin / SEATS != self.replicaset() || database.received[origin % SEATS] >= lsn
        };
        let facts = ledger.facts.iter().filter(|fact| {
            !fact.is_changing && fact.is_certain() && fact.written.is_none_or(has_arrived)
        });
        let is_free = |row: &Row| row.bucket == bucket && !ledger.receipts.contains_key(&row.key);
        let rows: Vec<_> = facts.filter_map(|f| f.row).filter(is_free).collect();
        if let Some(row) = rows.iter().find(|row| database.tables.rows.get(&row.key) != Some(row)) {
            let text = format!("host {} takes a write, but lacks {row:?}", self.id);
            self.world.violate(Invariant::NoRowLost, text);
        }
        rows
    }

    /// One of the kinds of write. It may move a row to the bucket `other`.
    pub fn compose(&self, bucket: BucketId, other: BucketId, version: u32) -> Vec<Statement> {
        let (world, mut rows) = (&self.world, self.free_rows(bucket));
        let set = |row: Row| Statement::SetRow(row.key, Some(Row { version, ..row }));
        let mut take = || (!rows.is_empty()).then(|| rows.swap_remove(world.below(rows.len())));
        match (world.below(8), take(), take()) {
            (0 | 1, Some(row), _) => vec![set(Row { bucket: other, ..row })],
            (2 | 3, Some(row), Some(_)) => vec![Statement::SetRow(row.key, None)],
            (4, Some(a), Some(b)) => vec![
                Statement::SetRow(a.key, None),
                set(Row { unique: a.unique, ..b }),
                Statement::InsertRow(Row { unique: b.unique, version, ..a }),
            ],
            _ => {
                let key = world.ledger.borrow_mut().new_key();
                vec![Statement::InsertRow(Row { key, unique: key, bucket, version })]
            }
        }
    }

    /// It holds its reference while it runs, and may outlive a loss of the role.
    pub async fn write(&self, bucket: BucketId, call: u32) -> Result {
        self.storage().ownership.await_opening().await?;
        self.storage().role.await_take_over().await;
        let (world, _reference) = (&self.world, self.refer(bucket, true)?);
        let other = world.below(self.edition().config.bucket_count as usize) as BucketId + 1;
        let second =
            (world.chance(50) && self.allows(other, true)).then(|| self.refer(other, true));
        self.think().await;
        let other = if second.as_ref().is_some_and(Result::is_ok) { other } else { bucket };
        world.check_not_cut_short(self.id);
        if [bucket, other].iter().any(|id| self.fenced.borrow().contains(id)) {
            return Err(crate::network::failure("the bucket is fenced"));
        }
        self.transact(self.compose(bucket, other, call), Author::Call(call)).await
    }

    pub async fn read(&self, bucket: BucketId) -> Result {
        let _reference = self.refer(bucket, false)?;
        self.think().await;
        self.world.check_read(self.id, bucket);
        self.world.count("reads");
        Ok(())
    }

    /// Returns the position that covers the write.
    pub async fn session_write(
        &self,
        bucket: BucketId,
        call: u32,
        position: Vclock,
    ) -> Result<Vclock> {
        if self.storage().role.is_master() {
            self.storage().sessions.await_session(&position, seconds(PATIENCE)).await?;
        }
        self.write(bucket, call).await.map(|()| self.vclock())
    }

    pub async fn session_read(&self, bucket: BucketId, position: Vclock, began_at: Time) -> Result {
        self.storage().sessions.admit_read(bucket, &position, seconds(PATIENCE)).await?;
        let _reference = self.refer(bucket, false)?;
        self.world.check_session_read(self.id, bucket, began_at);
        self.world.count("session reads");
        Ok(())
    }

    /// A live copy lasts milliseconds here, so writers are drawn to it.
    pub fn draw_writers(&self, bucket: BucketId) {
        let (world, span) = (&self.world, self.world.up_to(60.0 * MS));
        for _ in (0..world.below(8).pow(2) / 3).filter(|_| world.faults.are_on.get()) {
            let call = world.ledger.borrow_mut().new_call();
            self.spawn_at(self.after(world.up_to(span)), async move |process| {
                _ = process.write(bucket, call).await;
            });
        }
    }

    /// What a user's function does before it gets to its rows.
    pub async fn think(&self) {
        let world = &self.world;
        if world.misfortune(world.faults.long_call_percent) {
            world.tempt_fate(self.id);
            self.sleep(world.up_to(0.8)).await;
        } else if world.chance(50) {
            self.sleep(world.delay()).await;
        }
    }

    /// Every row here, read in two parts.
    pub async fn scan(&self) -> Vec<Row> {
        let part = |parity| -> Vec<Row> {
            self.look(|t| t.rows.values().filter(|row| row.key % 2 == parity).copied().collect())
        };
        let first = part(0);
        self.think().await;
        [first, part(1)].concat()
    }

    /// `vshard.storage.bucket_send`, which does not wait for the cluster to be at rest.
    pub async fn send_by_hand(self) {
        let (world, edition) = (&self.world, self.edition());
        let destination = world.choose(edition.replicasets().filter(|&r| r != self.replicaset()));
        if let Some((bucket, to)) =
            world.choose(self.list(Status::Active, 10).unwrap_or_default()).zip(destination)
        {
            self.send(bucket, replicaset_id(to)).await;
        }
    }

    pub async fn send(&self, bucket: BucketId, to: ReplicasetId) {
        let _command = self.command();
        _ = self.storage().send_by_hand(bucket, to.as_str(), Default::default()).await;
    }
}
