//! `Host` on the simulated Tarantool, as lua/vshard/storage/host has it on the real one. Other
//! tasks run, and faults strike, in the `async` methods and nowhere else.

use std::time::Duration;

use vshard::bucket::BucketId;
use vshard::bucket::state::{Record, References, Status};
use vshard::config::{InstanceId, ReplicasetId};
use vshard::protocol::error::Result;
use vshard::protocol::network::Task;
use vshard::protocol::time::Instant;
use vshard::protocol::vclock::Vclock;
use vshard::protocol::wire::{Found, Index, Rows, SnapshotFiles};
use vshard::rebalancer::size::{Memory, Size};
use vshard::storage::host::{
    Candidacy, Change, Checkpoints, Chunk, Election, Key, LateRows, Logged, Loss, RecordStore,
    Replication, RestoreMark, RoleControl, RoleState, RowReader, RowWriter, Scales, Space,
    StoredPlan, Stream, Tasks, Weighing, WriteLog,
};

use crate::database::{Author, Clock};
use crate::elections::QUORUM;
use crate::network::failure;
use crate::process::Process;
use crate::rows::{CHUNK_ROWS, FILE_ENTRIES, Log, Reader, SPACE, chunk};
use crate::scheduler::Time;
use crate::tables::{Row, Statement, Tables, decode, encode};
use crate::world::{SEATS, instance_id, number, trace};

const ELECTION_TIME: Time = 1.0;
const ROW_BYTES: u64 = 100;

fn vclock(clock: Clock) -> Vclock {
    (1..).zip(clock).collect()
}

impl Process {
    pub fn look<T>(&self, read: impl FnOnce(&Tables) -> T) -> T {
        read(&self.world.machines[self.id].database.borrow().tables)
    }

    /// Returns what a read has found: at once as from memtx, or later as from a disk.
    pub async fn deliver<T>(&self, found: T) -> Result<T> {
        if self.world.chance(self.world.faults.yield_percent) {
            self.world.tempt_fate(self.id);
            self.sleep(self.world.delay()).await;
        }
        Ok(found)
    }
}

impl Tasks for Process {
    fn spawn(&self, _: &'static str, task: Task) {
        if self.is_alive.get() {
            self.world.scheduler.spawn_at(self.id, self.now(), task);
        }
    }

    fn may_wait(&self) -> bool {
        true
    }
}

impl RowReader for Process {
    type Reader = Reader;

    const SMALL_ROWS: u64 = 3;

    fn spaces(&self) -> Vec<Space> {
        let hides_writes = self.world.faults.hides_writes;
        vec![Space {
            name: SPACE.to_owned(),
            is_logged: true,
            is_on_disk: false,
            hides_writes,
            has_receipts: false,
        }]
    }

    fn check_spaces(&self, _: &[String]) -> Result {
        Ok(())
    }

    async fn open_rows(&self, ids: &[BucketId], _: Option<&[String]>) -> Result<Reader> {
        let is_copy = self.storage().records.is_busy(ids[0]);
        if is_copy
            && self.storage().condition().large_transfers.iter().any(|t| t.bucket == ids[0])
            && self.allows(ids[0], true)
        {
            self.world.count("live copies");
            self.draw_writers(ids[0]);
        }
        ids.iter().filter(|_| is_copy).for_each(|&id| self.draw_jobs(id));
        let view =
            (self.world.faults.hides_writes && self.world.chance(50)).then(|| self.visible_rows());
        self.deliver(Reader { buckets: ids.iter().copied().collect(), next: 0, view }).await
    }

    async fn read_rows(&self, reader: &mut Reader) -> Result<Option<Chunk>> {
        self.deliver(()).await?;
        let chunk = self.next_chunk(reader);
        if chunk.is_none() {
            self.await_open_transactions().await?;
        }
        Ok(chunk)
    }

    async fn find_rows(
        &self,
        _: &Index,
        ids: &[BucketId],
        keys: &Rows,
    ) -> Result<Vec<Option<Found>>> {
        self.world.count("reads of changed keys");
        self.deliver(()).await.map(|()| self.find(ids, keys))
    }

    fn takes_single_rows(&self) -> bool {
        true
    }

    fn schema(&self) -> Result<vshard::schema::Schema> {
        Ok(Default::default())
    }

    fn schema_mark(&self) -> u64 {
        0
    }

    async fn match_deleted(
        &self,
        space: &str,
        keys: &Rows,
        rows: &Rows,
    ) -> Result<Vec<(usize, usize)>> {
        let erased = self.keys_of(space, rows)?;
        let row_of = |key: &[u8]| erased.iter().position(|other| other == key);
        let keys = vshard::iproto::scan::values(keys).enumerate();
        Ok(keys.filter_map(|(position, key)| Some((position, row_of(key)?))).collect())
    }

    fn keys_of(&self, _: &str, rows: &Rows) -> Result<Vec<Key>> {
        Ok(decode(rows).map(|row: Row| encode(&[[row.key]]).into_vec()).collect())
    }
}

impl RowWriter for Process {
    type Eraser = BucketId;

    fn slice_rows(&self, _: &str) -> usize {
        if self.world.chance(30) { 1 } else { usize::MAX }
    }

    async fn make_way(&self) -> Result {
        if self.world.chance(30) {
            self.sleep(self.world.delay()).await;
        }
        Ok(())
    }

    async fn store_rows(
        &self,
        _: &str,
        _: BucketId,
        rows: &Rows,
        replaceable: &[BucketId],
    ) -> Result<u32> {
        let count = decode::<Row>(rows).count() as u32;
        self.transact(self.making_way(rows, replaceable), Author::Protocol).await.map(|()| count)
    }

    async fn erase_keys(&self, _: &Index, ids: &[BucketId], keys: &Rows) -> Result<u32> {
        let rows =
            decode(keys).filter_map(|[key]: [_; 1]| self.look(|t| t.rows.get(&key).copied()));
        let rows = rows.filter(|row| ids.contains(&row.bucket));
        let deletes: Vec<_> = rows.map(|row| Statement::SetRow(row.key, None)).collect();
        let count = deletes.len() as u32;
        if count > 0 {
            self.transact(deletes, Author::Protocol).await?;
        }
        Ok(count)
    }

    async fn open_eraser(&self, id: BucketId) -> Result<BucketId> {
        self.draw_jobs(id);
        self.deliver(id).await
    }

    async fn erase_rows(&self, id: &mut BucketId) -> Result<(Option<Chunk>, bool)> {
        let rows: Vec<_> = self.look(|tables| tables.rows_of(*id).take(2 * CHUNK_ROWS).collect());
        if !rows.is_empty() {
            let deletes = rows.iter().map(|row| Statement::SetRow(row.key, None));
            self.transact(deletes.collect(), Author::Protocol).await?;
        }
        Ok((Some(chunk(*id, &rows, false)), rows.len() < 2 * CHUNK_ROWS))
    }

    async fn save_late_rows(&self, late: Vec<LateRows>) -> Result {
        for LateRows { rows, .. } in late.iter().filter(|late| !late.is_deleted) {
            self.world.count("late writes saved");
            self.world.ledger.borrow_mut().saved.extend(decode::<Row>(rows));
        }
        self.deliver(()).await
    }
}

impl WriteLog for Process {
    type Log = Log;

    const MOST_CHANGED_KEYS: usize = 24;

    /// A transaction here is on its way to the log from its first statement on.
    fn has_open_transactions(&self) -> bool {
        false
    }

    fn log_position(&self) -> u64 {
        self.world.database(self.id).log.len() as u64
    }

    async fn open_log(&self) -> Result<Option<(u64, Log)>> {
        let position = self.log_position();
        let log = Log { position: position as usize, has_own_writes: false };
        self.deliver(Some((position, log))).await
    }

    fn open_old_log(&self, files: usize) -> Result<Option<Log>> {
        self.world.count("searches of the log");
        let position =
            (self.log_position() as usize).saturating_sub(files.saturating_mul(FILE_ENTRIES));
        Ok(Some(Log { position, has_own_writes: true }))
    }

    fn read_log(&self, log: &mut Log) -> Result<(u64, Vec<Logged>)> {
        let entries = self.next_entries(log);
        Ok((log.position as u64, entries))
    }

    async fn await_commits(&self) -> Result {
        self.await_open_transactions().await
    }
}

impl RoleControl for Process {
    fn publish(&self, role_state: RoleState) {
        let old = self.role_state.replace(role_state);
        if (old.says_master, old.is_taking_over, old.life)
            != (role_state.says_master, role_state.is_taking_over, role_state.life)
        {
            trace!(self.world, "host {} is now {role_state:?}", self.id);
            self.world.announce(self.id, false);
            if old.is_taking_over && role_state.says_master && self.is_alive.get() {
                self.world.check_take_over(self.id);
            }
        }
    }

    fn master_of(&self, replicaset: &ReplicasetId) -> Option<InstanceId> {
        self.master(number(replicaset.as_str())).map(instance_id)
    }

    fn term(&self) -> Option<u64> {
        self.world.has_elections(self.id).then(|| self.world.database(self.id).term)
    }

    fn election(&self) -> Option<Election> {
        let term = self.term().filter(|_| self.world.machines[self.id].is_leader.get())?;
        Some(Election { term, quorum: QUORUM })
    }

    async fn set_read_only(&self, is_read_only: bool) -> Result {
        self.world.set_read_only(self.id, is_read_only);
        self.deliver(()).await?;
        self.follow_role();
        Ok(())
    }

    async fn promote(&self) -> Result {
        let (world, deadline) = (&self.world, self.after(ELECTION_TIME));
        let was_read_only = world.machines[self.id].is_read_only.get();
        world.set_read_only(self.id, false);
        while world.has_elections(self.id) && world.elect(self.id).is_none() {
            if self.now() >= deadline {
                world.set_read_only(self.id, was_read_only);
                return Err(failure("it has not won the election"));
            }
            self.progress(Instant::at(deadline)).await;
        }
        world.groups[self.replicaset()].leader.set(self.id);
        world.check_promotion(self.id);
        self.deliver(()).await?;
        self.follow_role();
        if world.is_writable(self.id) { Ok(()) } else { Err(failure("it stays read-only")) }
    }

    async fn ask_for_election(&self) -> Result {
        self.check_leader_is_gone();
        self.world.count("quick elections");
        self.world.groups[self.replicaset()].has_been_overruled.set(true);
        self.promote().await
    }

    fn leader(&self) -> Option<InstanceId> {
        let leader = self.replicaset() * SEATS + self.world.database(self.id).leader_seat;
        (leader != self.id).then(|| instance_id(leader))
    }

    fn is_candidate(&self) -> bool {
        self.world.has_elections(self.id) && !self.world.machines[self.id].is_read_only.get()
    }

    fn has_requests(&self) -> bool {
        self.references.borrow().values().any(|it| it.reads + it.writes > 0)
    }

    fn candidacy(&self) -> Candidacy {
        match self.election() {
            Some(_) => Candidacy::Leader,
            None if self.world.has_elections(self.id) => Candidacy::Follower,
            None => Candidacy::Off,
        }
    }

    async fn is_appointed(&self) -> Result<bool> {
        Err(failure("there is no cluster config"))
    }
}

impl Checkpoints for Process {
    async fn take_checkpoint(&self, _: Duration) -> Result<SnapshotFiles> {
        Err(failure("there are no files"))
    }
}

impl RestoreMark for Process {
    fn has_restore_mark(&self) -> bool {
        self.world.machines[self.id].has_restore_mark.get()
    }

    async fn remove_restore_mark(&self) -> Result {
        self.world.machines[self.id].has_restore_mark.set(false);
        self.deliver(()).await
    }
}

impl RecordStore for Process {
    fn withhold(&self, ids: &[BucketId], is_all: bool) {
        self.withholds_all.set(is_all);
        self.withheld.replace(ids.to_vec());
    }

    fn fence(&self, ids: &[BucketId]) {
        self.fenced.replace(ids.to_vec());
    }

    fn record(&self, id: BucketId) -> Result<Option<Record>> {
        self.look(|tables| Ok(tables.records.get(&id).cloned()))
    }

    fn is_pending(&self, id: Option<BucketId>) -> bool {
        self.world.database(self.id).replaced().any(|(other, _)| id.is_none_or(|id| id == other))
    }

    fn list(&self, status: Status, most: usize) -> Result<Vec<BucketId>> {
        self.look(|tables| Ok(tables.list(status).take(most).collect()))
    }

    fn count(&self, status: Option<Status>) -> Result<u32> {
        Ok(self.look(|tables| status.map_or(tables.records.len() as u32, |s| tables.count(s))))
    }

    fn references(&self, id: BucketId) -> References {
        self.references.borrow().get(&id).copied().unwrap_or_default()
    }

    fn has_write_references(&self) -> bool {
        self.references.borrow().values().any(|references| references.writes > 0)
    }

    fn stored_plan(&self) -> Result<Option<StoredPlan>> {
        Ok(self.look(|tables| tables.plan.clone()))
    }

    async fn commit(&self, changes: Vec<Change>) -> Result {
        let statement = |change| match change {
            Change::Insert { id, record } => Some(Statement::InsertRecord(id, record)),
            Change::Replace { id, record } => Some(Statement::SetRecord(id, Some(record))),
            Change::Delete { id } => Some(Statement::SetRecord(id, None)),
            Change::Plan { stored } => Some(Statement::SetPlan(stored)),
            // No process here is started with another count.
            Change::Count { .. } => None,
        };
        if !self.storage().role.is_caught_up() && !self.world.faults.is_bootstrapping.get() {
            self.world.count("changes by a provisional master");
            self.world.groups[self.replicaset()].has_had_provisional_master.set(true);
        }
        self.transact(changes.into_iter().filter_map(statement).collect(), Author::Protocol).await
    }

    async fn ensure_schema(&self) -> Result {
        self.deliver(()).await
    }

    fn list_served(&self, after: BucketId, most: usize) -> Result<Vec<BucketId>> {
        self.look(|tables| {
            let served = tables.records.range(after + 1..).filter(|(_, r)| r.status.is_readable());
            Ok(served.map(|(id, _)| *id).take(most).collect())
        })
    }
}

impl Replication for Process {
    fn is_anonymous(&self, _: &InstanceId) -> bool {
        false
    }

    fn is_down(&self, instance: &InstanceId) -> bool {
        self.has_lost(number(instance.as_str()))
    }

    fn loss(&self, instance: &InstanceId) -> Option<Loss> {
        self.loss_of(number(instance.as_str()))
    }

    fn number(&self) -> u32 {
        (self.id % SEATS) as u32 + 1
    }

    fn member_count(&self) -> usize {
        self.world.newest().members[self.replicaset()].len()
    }

    fn vclock(&self) -> Vclock {
        vclock(self.world.database(self.id).vclock)
    }

    async fn flush_log(&self) -> Result {
        let position = self.world.database(self.id).received;
        while self.world.database(self.id).queue.front().is_some_and(|e| e.is_in(position)) {
            self.progress.next().await;
        }
        self.deliver(()).await
    }

    fn stream(&self, instance: &InstanceId) -> Stream {
        let (world, peer) = (&self.world, number(instance.as_str()));
        if world.database(self.id).stopped[peer % SEATS] {
            return Stream::Stopped;
        }
        let is_heard = world.is_streaming(peer, self.id) && world.is_in_reach(self.id, peer);
        if is_heard { Stream::Flowing } else { Stream::Absent }
    }

    async fn progress(&self, deadline: Instant) {
        self.by(deadline.as_secs(), self.progress.next()).await;
    }

    fn is_following(&self, number: u32) -> bool {
        self.world.is_streaming(self.replicaset() * SEATS + number as usize - 1, self.id)
    }

    fn confirmations(&self, instance: &InstanceId) -> Vec<Option<Vclock>> {
        let (world, peer) = (&self.world, number(instance.as_str()));
        let is_heard = world.is_streaming(self.id, peer) && world.is_in_reach(self.id, peer);
        vec![is_heard.then(|| vclock(world.database(peer).vclock))]
    }
}

impl Scales for Process {
    async fn size(&self, ids: &[BucketId], _: u64) -> Result<Vec<u64>> {
        let size = |&id: &BucketId| self.look(|tables| tables.rows_of(id).count() as u64);
        self.deliver(ids.iter().map(size).collect()).await
    }

    async fn weigh(&self, ids: &[BucketId], _: Weighing) -> Result<Vec<Size>> {
        let size = |rows| Size { rows, bytes: rows * ROW_BYTES, memory: rows * ROW_BYTES };
        Ok(self.size(ids, u64::MAX).await?.into_iter().map(size).collect())
    }

    fn memory(&self) -> Memory {
        Memory { used: self.look(|tables| tables.rows.len() as u64) * ROW_BYTES, limit: 1 << 30 }
    }
}
