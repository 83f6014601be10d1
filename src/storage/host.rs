//! The things that only Tarantool can do. Lua implements them on `box`, and the simulator on
//! its world.
//!
//! A plain method never yields, so nothing changes between two of them. An `async` one begins at
//! once, in the state that its caller has just seen, and anything may happen before it returns.

use std::fmt::Display;
use std::pin::Pin;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::bootstrap::StoredPlan;
use super::wire::Command;
use super::{Error, Result, Vclock};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, References, Status};
use crate::config::{InstanceId, ReplicasetId};
use crate::rebalancer::size::{Memory, Size};

/// Seconds, since any fixed moment or between two.
pub type Time = f64;
pub const FOREVER: Time = 1e9;

/// A connection to this instance, as Tarantool numbers them.
pub type Session = u64;

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// What runs at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Ours,
    Upstream,
    /// An upstream release that does not know `readonly`.
    Old,
}

/// One connection to one instance.
pub trait Link: Clone + 'static {
    fn instance(&self) -> InstanceId;
    /// How messages name the instance.
    fn label(&self) -> String;
    fn kind(&self) -> Option<Kind>;
    fn set_kind(&self, kind: Kind);
    fn is_ours(&self) -> bool {
        self.kind() == Some(Kind::Ours)
    }
    /// Starts a ping, and says whether an earlier one went unanswered.
    fn probe(&self) -> bool;
    /// The request is queued at once. Dropping the future withdraws it, if it has not left.
    fn ask<C: Command>(&self, command: C) -> impl Future<Output = Result<C::Answer>> + 'static;
    /// Like `ask`, where nobody waits for the answer.
    fn tell<C: Command>(&self, command: C);
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warn,
}

/// Time and the other instances: all that a router's side of a protocol needs.
#[allow(async_fn_in_trait)]
pub trait Network: Sized + 'static {
    type Link: Link;

    fn now(&self) -> Time;
    /// Always yields, even if the time has passed.
    async fn sleep_until(&self, time: Time);
    /// An open link to an instance, by default to the master once one is known.
    async fn connect(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Time,
    ) -> Result<Self::Link>;
    /// Has the search for a master ask every instance again.
    fn recheck(&self, replicaset: &ReplicasetId);
    fn describe(&self, error: &Error) -> String;
    /// Each `%s` takes one subject. Lines are rationed by their format and first subject.
    fn log(&self, level: Level, format: &'static str, subjects: &[&dyn Display]);
}

/// One statement of a transaction.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Change {
    Insert { id: BucketId, record: Record },
    Replace { id: BucketId, record: Record },
    Delete { id: BucketId },
    Plan { stored: Option<StoredPlan> },
}

/// Rows as they are stored, one after another. The protocols never look into them.
pub type Rows = ByteBuf;

/// Some rows of one bucket in one space.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub space: String,
    pub bucket: BucketId,
    pub count: u32,
    pub rows: Rows,
    /// Every earlier chunk must be stored before this one is sent.
    pub must_follow: bool,
    /// The rows may be as they were at any moment since their reader was opened.
    pub may_be_stale: bool,
}

/// A sharded space.
#[derive(Clone, Debug, Deserialize)]
pub struct Space {
    pub name: String,
    pub is_logged: bool,
    /// Reads do not show a write until it is committed, which may be long after it was logged.
    pub hides_writes: bool,
}

/// A unique index of a sharded space.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Index {
    pub space: String,
    /// Absent for the primary one.
    #[serde(default)]
    pub name: Option<String>,
}

impl Index {
    pub fn primary(space: &str) -> Self {
        Self { space: space.to_owned(), name: None }
    }
}

/// A MessagePack array. Two that differ may still be equal to an index, as under a collation.
pub type Key = Vec<u8>;

/// Keys of rows, in any bucket, that the application has written or tried to.
#[derive(Clone, Debug)]
pub struct Keys {
    pub index: Index,
    pub keys: Vec<Key>,
    pub is_delete: bool,
    /// Users' triggers wrote them, in a transaction of the protocols.
    pub is_side_effect: bool,
}

impl Keys {
    pub fn of(index: Index, keys: Vec<Key>) -> Self {
        Self { index, keys, is_delete: false, is_side_effect: false }
    }
}

/// What the log tells.
#[derive(Clone, Debug)]
pub enum Logged {
    Keys(Rc<Keys>),
    /// A record of `_bucket` got that status.
    Record {
        id: BucketId,
        status: Status,
    },
    /// Rows may have changed whose keys cannot be told, for that reason.
    Unknown(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    pub bucket: BucketId,
    pub row: Rows,
}

/// Rows that were written to a bucket after it was given away.
#[derive(Clone, Debug, Serialize)]
pub struct LateRows {
    pub space: String,
    pub bucket: BucketId,
    pub count: usize,
    pub rows: Rows,
    /// They were deleted, and these are the new owner's.
    pub is_deleted: bool,
}

impl LateRows {
    pub fn changed(space: &str, bucket: BucketId, rows: Rows) -> Self {
        let count = crate::iproto::scan::values(&rows).count();
        Self { space: space.to_owned(), bucket, count, rows, is_deleted: false }
    }

    pub fn deleted(space: &str, bucket: BucketId, rows: Rows) -> Self {
        Self { is_deleted: true, ..Self::changed(space, bucket, rows) }
    }
}

/// What is wanted of a bucket's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Weighing {
    /// All spaces, at a pace that leaves most of the time to calls.
    Everything,
    /// Only the spaces that are in memory, at full speed.
    Memory,
}

/// What users' calls need to know without asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Standing {
    /// What routers are told.
    pub says_master: bool,
    /// It is writable, and has yet to catch up. Writes that take no reference must be kept out.
    pub is_taking_over: bool,
    pub takes_writes: bool,
    /// Somebody waits for the writes under way, so the end of each must be announced.
    pub is_draining: bool,
}

/// The replication from another instance to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Flowing,
    /// There is none now, and it may come back by itself.
    Absent,
    /// It has failed for good, as on a conflict.
    Stopped,
}

/// The standing of an elected leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Election {
    pub term: u64,
    /// A change that so many instances have, the leader among them, is on every later leader.
    pub quorum: usize,
}

/// This instance's part in Tarantool's elections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Candidacy {
    Off,
    Voter,
    Follower,
    Leader,
}

#[allow(async_fn_in_trait)]
pub trait Host: Network + Clone {
    /// Dropping one of these closes it.
    type Reader;
    type Eraser;
    type Log: 'static;

    /// A bucket with no more rows than this is locked while it is copied.
    const SMALL_ROWS: u64 = 2000;
    /// The limit of the keys that a follower of the log holds.
    const MOST_CHANGED_KEYS: usize = crate::limits::CHANGED_KEYS;

    /// Runs a task in a fiber of its own, from the next yield on.
    fn spawn(&self, name: &'static str, task: Task);
    /// False inside a caller's transaction, which a yield would abort.
    fn may_wait(&self) -> bool;
    fn publish(&self, standing: Standing);
    /// These buckets, and no others, take no calls whatever their records say.
    fn withhold(&self, ids: &[BucketId]);
    /// The rows of these buckets, and of no others, refuse the writes of clients and of code that
    /// holds a reference.
    fn fence(&self, ids: &[BucketId]);

    /// The master of a replicaset as far as it is known. Asking starts the search for it.
    fn master_of(&self, replicaset: &ReplicasetId) -> Option<InstanceId>;
    /// An instance of this replicaset that can never become master.
    fn is_anonymous(&self, instance: &InstanceId) -> bool;
    /// An instance of this replicaset that has been tried, and is out of reach.
    fn is_down(&self, instance: &InstanceId) -> bool;

    /// A memtx write shows here before it is committed, and may still be undone.
    fn record(&self, id: BucketId) -> Option<Record>;
    /// A change of that record, or of any, is not committed yet.
    fn is_pending(&self, id: Option<BucketId>) -> bool;
    fn list(&self, status: Status, most: usize) -> Vec<BucketId>;
    fn count(&self, status: Option<Status>) -> u32;
    fn references(&self, id: BucketId) -> References;
    fn has_write_references(&self) -> bool;
    fn stored_plan(&self) -> Option<StoredPlan>;
    /// One transaction. After an error it may have taken effect all the same.
    async fn commit(&self, changes: Vec<Change>) -> Result;
    async fn ensure_schema(&self) -> Result;

    /// The sharded spaces, each after those that it refers to.
    fn spaces(&self) -> Vec<Space>;
    /// Fails unless rows can be moved here, those of the named spaces among them.
    fn check_spaces(&self, names: &[String]) -> Result;
    /// The rows of each bucket in turn, counted until their total passes `most`.
    async fn size(&self, ids: &[BucketId], most: u64) -> Result<Vec<u64>>;
    /// Reads the named spaces, or all.
    async fn open_rows(&self, ids: &[BucketId], spaces: Option<&[String]>) -> Result<Self::Reader>;
    /// Like `find_rows`, it may show what is not committed, and then has not yielded since.
    async fn read_rows(&self, reader: &mut Self::Reader) -> Result<Option<Chunk>>;
    /// For each of the first few keys, its row if that is in one of the buckets.
    async fn find_rows(
        &self,
        index: &Index,
        ids: &[BucketId],
        keys: &Rows,
    ) -> Result<Vec<Option<Found>>>;
    /// Stores rows in one transaction, and counts them. A row of the `replaceable` buckets gives
    /// way: to one with its primary key, or by a deletion that the log tells as a side effect.
    async fn store_rows(
        &self,
        space: &str,
        id: BucketId,
        rows: &Rows,
        replaceable: &[BucketId],
    ) -> Result<u32>;
    /// Deletes the buckets' rows that have those keys, and counts them.
    async fn erase_keys(&self, index: &Index, ids: &[BucketId], keys: &Rows) -> Result<u32>;
    async fn open_eraser(&self, id: BucketId) -> Result<Self::Eraser>;
    /// Deletes some rows in one transaction. Returns them, and whether none is left.
    async fn erase_rows(&self, eraser: &mut Self::Eraser) -> Result<(Option<Chunk>, bool)>;
    /// Keeps rows where an operator finds them, or counts them if there is no more room.
    async fn save_late_rows(&self, rows: Vec<LateRows>) -> Result;
    /// Whether rows can be stored in any order, and read while they change.
    fn takes_single_rows(&self) -> bool;
    /// Some transaction of the application, on any space, has written what is not visible yet.
    fn has_open_transactions(&self) -> bool;
    /// Changes when a sharded space is created, altered, truncated or dropped.
    fn schema_mark(&self) -> u64;
    /// The primary key of each row.
    fn keys_of(&self, space: &str, rows: &Rows) -> Result<Vec<Key>>;

    /// How many changes the log has.
    fn log_position(&self) -> u64;
    /// The log from its end on, and that position. `None` if this instance keeps none. The
    /// protocols' own writes to rows are left out of it.
    async fn open_log(&self) -> Result<Option<(u64, Self::Log)>>;
    /// The log from the beginning of its newest few files on, with nothing left out.
    fn open_old_log(&self, files: usize) -> Result<Option<Self::Log>>;
    /// The next few entries, and the position after them. It fails rather than skip a change.
    fn read_log(&self, log: &mut Self::Log) -> Result<(u64, Vec<Logged>)>;
    /// Returns once all that was on its way to the log or to a quorum at the call has been
    /// committed. Fails if any of it is rolled back.
    async fn await_commits(&self) -> Result;

    /// The first few readable buckets with a higher id than `after`, in order.
    fn list_served(&self, after: BucketId, most: usize) -> Vec<BucketId>;
    async fn weigh(&self, ids: &[BucketId], what: Weighing) -> Result<Vec<Size>>;
    fn memory(&self) -> Memory;

    /// This instance's component of a vclock.
    fn number(&self) -> u32;
    /// The instances that have joined this replicaset, whatever the config lists.
    fn member_count(&self) -> usize;
    /// It leaves out what is on its way to the log.
    fn vclock(&self) -> Vclock;
    /// Returns once `vclock` covers what was on its way to the log at the call.
    async fn flush_log(&self) -> Result;
    fn stream(&self, instance: &InstanceId) -> Stream;
    /// Returns when a vclock here may have grown, and at the deadline at the latest.
    async fn progress(&self, deadline: Time);
    /// Whether the changes of the instance with that number arrive here, by any way.
    fn is_following(&self, number: u32) -> bool;
    /// What each member that may be this instance has confirmed; `None` for one that does not
    /// receive changes from here. An instance that is no member cannot become master as it is.
    fn confirmations(&self, instance: &InstanceId) -> Vec<Option<Vclock>>;
    /// The election term, where the unconfirmed changes of a deposed leader never apply.
    fn term(&self) -> Option<u64>;
    /// Present there on the leader.
    fn election(&self) -> Option<Election>;
    /// In an auto replicaset, this and `promote` call `set_master` before they return.
    async fn set_read_only(&self, is_read_only: bool) -> Result;
    /// Makes this instance writable, by an election if need be. After an error it is not.
    async fn promote(&self) -> Result;
    fn candidacy(&self) -> Candidacy;
    /// Whether the cluster config, if it were reloaded now, would make this instance writable.
    async fn is_appointed(&self) -> Result<bool>;
}
