//! A master's side of `vshard snapshot`. The command holds the moves of every master, and then has
//! each take a snapshot. A hold only makes that likely to succeed: a snapshot counts if no bucket
//! came or went while it was taken, and the command checks that the buckets of all add up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::Session;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{HOLD_TIME, Snapshot};
use crate::storage::context::{Context, This};
use crate::storage::host::{Checkpoints, RecordStore, Replication, RoleControl};
use crate::storage::records::Records;
use crate::storage::role::Role;

/// One request waits this long for the transfers under way, well within its own hold.
const STILL_TIME: Duration = seconds(1.0);

pub struct Snapshots<H: Checkpoints + RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    /// When each command's hold runs out.
    holds: RefCell<BTreeMap<Session, Instant>>,
    /// The transfers from here that have begun and not ended.
    transfers: Cell<u32>,
    /// Grows whenever a bucket takes a step towards coming or going.
    steps: Cell<u64>,
}

impl<H: Checkpoints + RecordStore + Replication + RoleControl> Snapshots<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>, records: &Rc<Records<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            holds: RefCell::default(),
            transfers: Cell::default(),
            steps: Cell::default(),
        })
    }

    pub fn note_change(&self, old: Option<Status>, new: Option<Status>) {
        let [was, is] = [old, new].map(|status| status.is_some_and(Status::is_writable));
        self.steps.update(|steps| steps + u64::from(was != is));
    }

    pub fn end_session(&self, session: Session) {
        if self.holds.borrow_mut().remove(&session).is_some() {
            self.context.changed.announce();
        }
    }

    /// When the last hold runs out, while there is one.
    fn held_until(&self) -> Option<Instant> {
        self.holds.borrow().values().copied().max().filter(|end| self.host.now() < *end)
    }

    pub fn holds_moves(&self) -> bool {
        self.held_until().is_some()
    }

    /// Waits until no command holds the moves. The transfer counts until the result is dropped.
    /// Only sources wait, so a transfer that has begun can always end.
    pub async fn begin_transfer(&self, deadline: Instant) -> Result<impl Drop + use<H>> {
        while let Some(end) = self.held_until() {
            if self.host.now() >= deadline {
                return Err(Error::timeout("`vshard snapshot` is holding the moves"));
            }
            self.host.by(deadline.min(end), self.context.changed.next()).await;
        }
        self.transfers.update(|count| count + 1);
        let this = self.this.get();
        Ok(Finally(move || {
            this.transfers.update(|count| count - 1);
            this.context.changed.announce();
        }))
    }

    /// What is still on its way, if anything is.
    fn motion(&self) -> Result<Option<String>> {
        if let Some(&id) = self.host.list_by(Status::is_moving, 1)?.first() {
            return Ok(self.records.status(id)?.map(|status| format!("bucket {id} is '{status}'")));
        }
        Ok((self.transfers.get() > 0).then(|| "a bucket is being sent".to_owned()))
    }

    /// Begins or renews the session's hold, and says what has yet to come to rest.
    pub async fn hold_moves(&self, session: Session) -> Result<Option<String>> {
        self.role.check_master()?;
        self.holds.borrow_mut().insert(session, self.host.after(HOLD_TIME));
        let is_still = || self.motion().is_ok_and(|motion| motion.is_none());
        self.host.until(&self.context.changed, self.host.after(STILL_TIME), is_still).await;
        self.motion()
    }

    /// Tarantool keeps the snapshot's files for `keep`.
    pub async fn take(&self, keep: Duration) -> Result<Snapshot> {
        self.role.await_take_over().await;
        // An activation shows before it is committed, and may be undone.
        let is_committed = || !self.host.is_pending(None);
        let is_final =
            self.host.until(&self.context.changed, self.host.after(STILL_TIME), is_committed).await;
        self.role.check_master()?;
        self.records.check_open()?;
        if let Some(motion) =
            self.motion()?.or((!is_final).then(|| "a change of _bucket is not committed".into()))
        {
            return Err(Error::plain(motion));
        }
        let before = (self.role.epoch(), self.steps.get());
        let mut ids = self.host.list_by(Status::is_writable, usize::MAX)?;
        ids.sort_unstable();
        let files = self.host.take_checkpoint(keep).await?;
        if before != (self.role.epoch(), self.steps.get()) {
            return Err(Error::plain("its buckets or its role changed during the snapshot"));
        }
        Ok(Snapshot { buckets: ids.into_iter().collect(), files })
    }
}
