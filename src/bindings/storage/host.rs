//! [`Host`] on the functions of lua/vshard/storage/host.

use std::fmt::Display;
use std::time::Duration;

use mlua::{FromLua, IntoLuaMulti, LuaSerdeExt, LuaString, ObjectLike, Table, Value};

use super::log::{self, Log};
use super::network::{Functions, LuaLink, must};
use super::tasks;
use crate::bucket::BucketId;
use crate::bucket::state::{Record, References, Status};
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Level, Network, Task};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::{Wait, clean_up};
use crate::protocol::wire::{Found, Index, Rows, SnapshotFiles};
use crate::rebalancer::size::{Memory, Size};
use crate::schema::Schema;
use crate::storage::host::{
    Candidacy, Change, Checkpoints, Chunk, Election, Expiry, Key, LateRows, Logged, Loss, Receipt,
    ReceiptStore, RecordStore, Replication, RestoreMark, RoleControl, RoleState, RowReader,
    RowWriter, Scales, Space, StoredPlan, Stream, Tasks, Weighing, WriteLog,
};

/// Tarantool announces no progress of replication, so it is polled.
const POLL_PAUSE: Duration = seconds(0.001);

#[derive(Clone)]
pub struct LuaHost(pub Functions);

/// A Lua object that is closed when this is dropped.
pub struct Closing(Table);

impl Drop for Closing {
    fn drop(&mut self) {
        clean_up(|| _ = self.0.call_method::<()>("close", ()));
    }
}

fn chunk(table: &Table) -> mlua::Result<Chunk> {
    Ok(Chunk {
        space: table.get("space")?,
        bucket: table.get("bucket")?,
        count: table.get("count")?,
        rows: Rows::from(&*table.get::<LuaString>("bytes")?.as_bytes()),
        must_follow: table.get("must_follow")?,
        may_be_stale: table.get("may_be_stale")?,
    })
}

impl LuaHost {
    async fn effect<T: FromLua>(&self, name: &str, arguments: impl IntoLuaMulti) -> Result<T> {
        self.0.unpack(self.0.effect(name, arguments).await?)
    }

    fn fetch<T: serde::de::DeserializeOwned>(&self, name: &str, arguments: impl IntoLuaMulti) -> T {
        let value = self.0.read(self.0.call(name, arguments));
        value.unwrap_or_else(|error| panic!("{name}: {}", self.describe(&error)))
    }

    fn bytes(&self, rows: &Rows) -> LuaString {
        must(self.0.lua.create_string(rows))
    }
}

impl Network for LuaHost {
    type Link = LuaLink;

    fn now(&self) -> Instant {
        self.0.now()
    }

    async fn sleep_until(&self, time: Instant) {
        self.0.sleep_until(time).await;
    }

    async fn connect(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<LuaLink> {
        self.0.connect(replicaset, instance, deadline).await
    }

    fn recheck(&self, replicaset: &ReplicasetId) {
        self.0.recheck(replicaset);
    }

    fn describe(&self, error: &Error) -> String {
        self.0.describe(error)
    }

    fn log(&self, level: Level, format: &'static str, subjects: &[&dyn Display]) {
        self.0.log(level, format, subjects);
    }
}

impl Tasks for LuaHost {
    fn spawn(&self, name: &'static str, task: Task) {
        let task = async move {
            task.await;
            (Value::Nil, Value::Nil)
        };
        self.0.call("spawn", (name, tasks::add(self.0.get("wake"), Box::pin(task))))
    }

    fn may_wait(&self) -> bool {
        self.0.call("may_wait", ())
    }
}

impl RowReader for LuaHost {
    type Reader = Closing;

    fn spaces(&self) -> Vec<Space> {
        let encoded: LuaString = self.0.call("spaces", ());
        rmp_serde::from_slice(&encoded.as_bytes()).expect("the host lists its spaces")
    }

    fn check_spaces(&self, names: &[String]) -> Result {
        self.0.attempt::<Value>("check_spaces", self.0.value(&names)).map(drop)
    }

    async fn open_rows(&self, ids: &[BucketId], spaces: Option<&[String]>) -> Result<Closing> {
        self.effect("open_rows", (ids.to_vec(), spaces.map(<[_]>::to_vec))).await.map(Closing)
    }

    async fn read_rows(&self, reader: &mut Closing) -> Result<Option<Chunk>> {
        Ok(self
            .effect::<Option<Table>>("read_rows", &reader.0)
            .await?
            .as_ref()
            .map(chunk)
            .map(must))
    }

    async fn find_rows(
        &self,
        index: &Index,
        ids: &[BucketId],
        keys: &Rows,
    ) -> Result<Vec<Option<Found>>> {
        let arguments = (self.0.value(index), ids.to_vec(), self.bytes(keys));
        let table: Table = self.effect("find_rows", arguments).await?;
        let read = || -> mlua::Result<_> {
            let mut rows = vec![None; table.get("used")?];
            for found in table.sequence_values::<Table>() {
                let found = found?;
                let row = Rows::from(&*found.get::<LuaString>("bytes")?.as_bytes());
                let (position, bucket) = (found.get::<usize>("position")?, found.get("bucket")?);
                rows[position - 1] = Some(Found { bucket, row });
            }
            Ok(rows)
        };
        read().map_err(|error| Error::plain(error.to_string()))
    }

    async fn match_deleted(
        &self,
        space: &str,
        keys: &Rows,
        rows: &Rows,
    ) -> Result<Vec<(usize, usize)>> {
        let arguments = (space.to_owned(), self.bytes(keys), self.bytes(rows));
        let pairs: Vec<[usize; 2]> = self.effect("match_deleted", arguments).await?;
        Ok(pairs.into_iter().map(|[key, row]| (key - 1, row - 1)).collect())
    }

    fn takes_single_rows(&self) -> bool {
        self.0.call("takes_single_rows", ())
    }

    fn schema(&self) -> Result<Schema> {
        self.0.read(self.0.attempt("schema", ())?)
    }

    fn schema_mark(&self) -> u64 {
        self.0.call("schema_mark", ())
    }

    fn keys_of(&self, space: &str, rows: &Rows) -> Result<Vec<Key>> {
        log::keys_of(&self.0, space, rows)
    }
}

impl RowWriter for LuaHost {
    type Eraser = Closing;

    fn slice_rows(&self, space: &str) -> usize {
        self.0.call("slice_rows", space)
    }

    async fn make_way(&self) -> Result {
        self.0.effect("make_way", ()).await.map(drop)
    }

    async fn store_rows(
        &self,
        space: &str,
        id: BucketId,
        rows: &Rows,
        replaceable: &[BucketId],
    ) -> Result<u32> {
        self.effect("store_rows", (space, id, self.bytes(rows), replaceable.to_vec())).await
    }

    async fn erase_keys(&self, index: &Index, ids: &[BucketId], keys: &Rows) -> Result<u32> {
        self.effect("erase_keys", (self.0.value(index), ids.to_vec(), self.bytes(keys))).await
    }

    async fn open_eraser(&self, id: BucketId) -> Result<Closing> {
        self.effect("open_eraser", id).await.map(Closing)
    }

    async fn erase_rows(&self, eraser: &mut Closing) -> Result<(Option<Chunk>, bool)> {
        let step: Table = self.effect("erase_rows", &eraser.0).await?;
        let read = || {
            let erased = step.get::<Option<Table>>("erased")?;
            Ok((erased.as_ref().map(chunk).transpose()?, step.get("is_done")?))
        };
        read().map_err(|error: mlua::Error| Error::plain(error.to_string()))
    }

    async fn save_late_rows(&self, rows: Vec<LateRows>) -> Result {
        self.0.effect("save_late_rows", self.0.value(&rows)).await.map(drop)
    }
}

impl WriteLog for LuaHost {
    type Log = Log;

    fn has_open_transactions(&self) -> bool {
        self.0.call("has_open_transactions", ())
    }

    fn log_position(&self) -> u64 {
        self.0.call("log_position", ())
    }

    async fn open_log(&self) -> Result<Option<(u64, Log)>> {
        Log::open(self).await
    }

    fn open_old_log(&self, files: usize) -> Result<Option<Log>> {
        Log::open_old(&self.0, files)
    }

    fn read_log(&self, log: &mut Log) -> Result<(u64, Vec<Logged>)> {
        log.read(&self.0)
    }

    async fn await_commits(&self) -> Result {
        self.0.effect("await_commits", ()).await.map(drop)
    }
}

impl RoleControl for LuaHost {
    fn publish(&self, role_state: RoleState) {
        self.0.call("publish", self.0.value(&role_state))
    }

    fn master_of(&self, replicaset: &ReplicasetId) -> Option<InstanceId> {
        self.fetch("master_of", replicaset.as_str())
    }

    fn term(&self) -> Option<u64> {
        self.0.call("term", ())
    }

    fn election(&self) -> Option<Election> {
        self.fetch("election", ())
    }

    async fn promote(&self) -> Result {
        self.0.effect("promote", ()).await.map(drop)
    }

    async fn ask_for_election(&self) -> Result {
        self.0.effect("ask_for_election", ()).await.map(drop)
    }

    fn candidacy(&self) -> Candidacy {
        self.fetch("candidacy", ())
    }

    fn leader(&self) -> Option<InstanceId> {
        self.fetch("leader", ())
    }

    fn is_candidate(&self) -> bool {
        self.0.call("is_candidate", ())
    }

    fn has_requests(&self) -> bool {
        self.0.call("has_requests", ())
    }

    async fn is_appointed(&self) -> Result<bool> {
        self.effect("is_appointed", ()).await
    }

    async fn set_read_only(&self, is_read_only: bool) -> Result {
        self.0.effect("set_read_only", is_read_only).await.map(drop)
    }
}

impl Checkpoints for LuaHost {
    async fn take_checkpoint(&self, keep: Duration) -> Result<SnapshotFiles> {
        self.0.read(self.0.effect("take_checkpoint", keep.as_secs_f64()).await?)
    }
}

impl RestoreMark for LuaHost {
    fn has_restore_mark(&self) -> bool {
        self.0.call("has_restore_mark", ())
    }

    async fn remove_restore_mark(&self) -> Result {
        self.0.effect("remove_restore_mark", ()).await.map(drop)
    }
}

impl RecordStore for LuaHost {
    fn withhold(&self, ids: &[BucketId], is_all: bool) {
        self.0.call("withhold", (ids.to_vec(), is_all))
    }

    fn fence(&self, ids: &[BucketId]) {
        self.0.call("fence", ids.to_vec())
    }

    /// A record that no bucket can have, written with the protection off, counts as none.
    fn record(&self, id: BucketId) -> Result<Option<Record>> {
        Ok(self.0.lua.from_value(self.0.attempt("record", id)?).unwrap_or(None))
    }

    fn is_pending(&self, id: Option<BucketId>) -> bool {
        self.0.call("is_pending", id)
    }

    fn list(&self, status: Status, most: usize) -> Result<Vec<BucketId>> {
        self.0.attempt("list", (status.name(), most as f64))
    }

    fn count(&self, status: Option<Status>) -> Result<u32> {
        self.0.attempt("count", status.map(Status::name))
    }

    fn references(&self, id: BucketId) -> References {
        let (reads, writes) = self.0.call("references", id);
        References { reads, writes }
    }

    fn has_write_references(&self) -> bool {
        self.0.call("has_write_references", ())
    }

    fn stored_plan(&self) -> Result<Option<StoredPlan>> {
        self.0.read(self.0.attempt("stored_plan", ())?)
    }

    async fn commit(&self, changes: Vec<Change>) -> Result {
        self.0.effect("commit", self.0.value(&changes)).await.map(drop)
    }

    async fn ensure_schema(&self) -> Result {
        self.0.effect("ensure_schema", ()).await.map(drop)
    }

    fn list_served(&self, after: BucketId, most: usize) -> Result<Vec<BucketId>> {
        self.0.attempt("list_served", (after, most as f64))
    }
}

impl Replication for LuaHost {
    fn is_anonymous(&self, instance: &InstanceId) -> bool {
        self.0.call("is_anonymous", instance.as_str())
    }

    fn is_down(&self, instance: &InstanceId) -> bool {
        self.0.call("is_down", instance.as_str())
    }

    fn loss(&self, instance: &InstanceId) -> Option<Loss> {
        self.fetch("loss", instance.as_str())
    }

    fn number(&self) -> u32 {
        self.0.call("number", ())
    }

    fn member_count(&self) -> usize {
        self.0.call("member_count", ())
    }

    fn vclock(&self) -> Vclock {
        must(self.0.call::<Table>("vclock", ()).pairs().collect())
    }

    async fn flush_log(&self) -> Result {
        let (ticket, reply) = tasks::ticket();
        self.0.call::<()>("flush_log", ticket);
        self.0.result(reply.await).map(drop)
    }

    fn stream(&self, instance: &InstanceId) -> Stream {
        self.fetch("stream", instance.as_str())
    }

    async fn progress(&self, deadline: Instant) {
        self.sleep_until(deadline.min(self.after(POLL_PAUSE))).await;
    }

    fn is_following(&self, number: u32) -> bool {
        self.0.call("is_following", number)
    }

    fn confirmations(&self, instance: &InstanceId) -> Vec<Option<Vclock>> {
        self.fetch("confirmations", instance.as_str())
    }
}

impl ReceiptStore for LuaHost {
    fn wall_time(&self) -> f64 {
        self.0.call("wall_time", ())
    }

    async fn receipt(&self, bucket: BucketId, key: &[u8]) -> Result<Option<Receipt>> {
        self.0.read(self.0.effect("receipt", (bucket, must(self.0.lua.create_string(key)))).await?)
    }

    async fn buckets_with_receipts(&self, ids: &[BucketId]) -> Result<Vec<BucketId>> {
        self.effect("buckets_with_receipts", ids.to_vec()).await
    }

    async fn create_receipt_spaces(&self, names: &[String]) -> Result {
        self.0.effect("create_receipt_spaces", names.to_vec()).await.map(drop)
    }

    async fn expire_receipts(&self, time: f64) -> Result<Expiry> {
        self.0.read(self.0.effect("expire_receipts", time).await?)
    }
}

impl Scales for LuaHost {
    async fn size(&self, ids: &[BucketId], most: u64) -> Result<Vec<u64>> {
        self.effect("size", (ids.to_vec(), most)).await
    }

    async fn weigh(&self, ids: &[BucketId], what: Weighing) -> Result<Vec<Size>> {
        self.0.read(self.0.effect("weigh", (ids.to_vec(), self.0.value(&what))).await?)
    }

    fn memory(&self) -> Memory {
        self.fetch("memory", ())
    }
}
