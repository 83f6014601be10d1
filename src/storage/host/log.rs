//! Tarantool's write-ahead log, and the transactions that are on their way to it.

use std::rc::Rc;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::Result;
use crate::protocol::wire::Index;
use crate::storage::host::{Key, RowReader};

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

/// Tells which keys have been written, and when a write is final.
#[allow(async_fn_in_trait)]
pub trait WriteLog: RowReader {
    /// A place in the log, from which `read_log` goes on.
    type Log: 'static;

    /// The limit of the keys that a follower of the log holds.
    const MOST_CHANGED_KEYS: usize = crate::limits::CHANGED_KEYS;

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
    /// Some transaction of the application, on any space, has written what is not visible yet.
    fn has_open_transactions(&self) -> bool;
}
