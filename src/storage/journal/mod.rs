//! Which rows the application changes, as Tarantool's log tells it. No application can bypass the
//! log, and reading it disturbs none.
//!
//! The log names keys and not buckets, so a follower gets the keys of every bucket, and looks
//! them up. One reader serves all followers, and runs only while there is one.

pub mod keys;
pub mod mirror;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use crate::protocol::error::{Error, Result};
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::storage::host::{Keys, Logged, WriteLog};
use crate::storage::journal::keys::Backlog;

/// The log is read at least this often, so that no file is collected before its turn.
const POLL_PAUSE: Duration = seconds(0.05);

struct Reader<H: WriteLog> {
    host: H,
    /// Absent where there is no log, and after a failure.
    log: RefCell<Option<H::Log>>,
    position: Cell<u64>,
    backlogs: RefCell<Vec<Weak<RefCell<Backlog>>>>,
}

impl<H: WriteLog> Reader<H> {
    fn step(&self) {
        let Some(mut log) = self.log.take() else { return };
        self.backlogs.borrow_mut().retain(|backlog| backlog.strong_count() > 0);
        let backlogs: Vec<_> = self.backlogs.borrow().iter().filter_map(Weak::upgrade).collect();
        let entries = match self.host.read_log(&mut log) {
            Ok((position, entries)) => {
                self.position.set(position);
                self.log.replace(Some(log));
                entries
            }
            Err(error) => vec![Logged::Unknown(self.host.describe(&error))],
        };
        for entry in &entries {
            backlogs.iter().for_each(|backlog| backlog.borrow_mut().add(entry));
        }
    }

    async fn catch_up(&self) {
        let goal = self.host.log_position();
        let is_behind = || self.position.get() < goal && self.log.borrow().is_some();
        while is_behind() {
            self.step();
            if is_behind() {
                self.host.sleep(Duration::ZERO).await;
            }
        }
    }
}

pub struct Journal<H: WriteLog> {
    host: H,
    /// The lock keeps two followers from opening a reader each.
    reader: tokio::sync::Mutex<Weak<Reader<H>>>,
}

impl<H: WriteLog> Journal<H> {
    pub fn new(host: H) -> Rc<Self> {
        Rc::new(Self { host, reader: Default::default() })
    }

    async fn reader(&self) -> Result<Rc<Reader<H>>> {
        let mut shared = self.reader.lock().await;
        if let Some(reader) = shared.upgrade() {
            reader.catch_up().await;
            if reader.log.borrow().is_some() {
                return Ok(reader);
            }
        }
        let opened = self.host.open_log().await.map_err(|e| blind(self.host.describe(&e)))?;
        let (position, log) = opened.unzip();
        let reader = Rc::new(Reader {
            host: self.host.clone(),
            log: RefCell::new(log),
            position: Cell::new(position.unwrap_or(0)),
            backlogs: RefCell::default(),
        });
        *shared = Rc::downgrade(&reader);
        let (host, weak) = (self.host.clone(), shared.clone());
        let poll = async move {
            while let Some(reader) = weak.upgrade() {
                reader.catch_up().await;
                drop(reader);
                host.sleep(POLL_PAUSE).await;
            }
        };
        self.host.spawn("journal", Box::pin(poll));
        Ok(reader)
    }

    /// Collects the keys that change from now on, until it is dropped.
    pub async fn follow(&self) -> Result<Follower<H>> {
        let reader = self.reader().await?;
        let backlog = Rc::new(RefCell::new(Backlog::new(H::MOST_CHANGED_KEYS)));
        reader.backlogs.borrow_mut().push(Rc::downgrade(&backlog));
        Ok(Follower { reader, backlog })
    }
}

/// The error of a transfer that cannot prove that it has seen every change.
pub fn blind(cause: impl std::fmt::Display) -> Error {
    Error::TransferFailed {
        reason: format!("the log does not tell which rows have changed: {cause}"),
    }
}

#[derive(Clone)]
pub struct Follower<H: WriteLog> {
    reader: Rc<Reader<H>>,
    pub backlog: Rc<RefCell<Backlog>>,
}

impl<H: WriteLog> Follower<H> {
    /// Reads all that is in the log now.
    pub async fn catch_up(&self) {
        self.reader.catch_up().await;
    }

    /// Takes the keys that have changed up to now. Their rows then show those changes, unless
    /// these were rolled back: vinyl and MVCC hide a change that is logged until it has its quorum.
    pub async fn take(&self) -> Result<Vec<Rc<Keys>>> {
        self.catch_up().await;
        let taken = self.backlog.borrow_mut().take()?;
        if !taken.is_empty() {
            await_visible(&self.reader.host).await?;
        }
        Ok(taken)
    }

    /// Forgets the keys so far, for a caller who is about to read every row.
    pub async fn begin_afresh(&self) -> Result {
        self.catch_up().await;
        self.backlog.borrow_mut().clear()?;
        await_visible(&self.reader.host).await
    }
}

/// Waits until reads show every change that is in the log now and is not rolled back.
pub async fn await_visible(host: &impl WriteLog) -> Result {
    let is_hiding = host.spaces().iter().any(|space| space.hides_writes);
    if is_hiding { host.await_commits().await } else { Ok(()) }
}
