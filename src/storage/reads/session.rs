//! When this instance may serve a read that must see a session's writes.
//!
//! Two things can hide a write. This instance may not have received it, which the session's
//! position in this replicaset tells. Or it was made in another replicaset, after the bucket had
//! left, while an instance that is behind still shows the bucket as readable. No position tells
//! that, but the record does: a source gives a bucket away only once every instance that its
//! master waits for has locked it. So where it is still `active` or `pinned`, it has not left.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::{Finally, Signal, Wait};
use crate::storage::context::Context;
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::records::Records;
use crate::storage::replication::lease::Leases;
use crate::storage::role::Role;

/// After a wait in vain, reads are turned away at once for this long, unless what was waited for
/// arrives. So a replica that is far behind costs a read one round trip, and no wait.
const GIVE_UP_TIME: Duration = seconds(1.0);

pub struct SessionReads<H: RecordStore + Replication + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    leases: Rc<Leases<H>>,
    /// The position that the last wait did not reach, and when it ended.
    missed: RefCell<Option<(Vclock, Instant)>>,
    /// The calls that wait, each with its position.
    waiting: RefCell<Vec<Rc<(Vclock, Signal)>>>,
    /// One of them is watching replication for all.
    is_watched: Cell<bool>,
}

impl<H: RecordStore + Replication + RoleControl> SessionReads<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        leases: &Rc<Leases<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            leases: leases.clone(),
            missed: RefCell::default(),
            waiting: RefCell::default(),
            is_watched: Cell::default(),
        })
    }

    pub fn behind(&self, reason: impl Into<String>) -> Error {
        Error::ReplicaIsBehind {
            replica: self.context.place().instance.clone(),
            reason: reason.into(),
        }
    }

    /// Fails on an instance that no transfer waits for: its records prove nothing.
    pub fn check_waited_for(&self) -> Result {
        if self.host.is_anonymous(&self.context.place().instance) || self.host.number() == 0 {
            return Err(self.behind("it is anonymous, so buckets leave without its knowledge"));
        }
        Ok(())
    }

    /// Only the holder of a lease knows that transfers wait for it.
    pub async fn check_lease(&self, patience: Duration) -> Result {
        if self.leases.await_lease(patience).await {
            return Ok(());
        }
        Err(self.behind("it has no lease from a master"))
    }

    fn is_far_behind(&self) -> bool {
        self.missed.borrow().as_ref().is_some_and(|(position, at)| {
            self.host.now() < *at + GIVE_UP_TIME && !self.host.vclock().covers(position)
        })
    }

    /// Like `await_own`. Replication is polled, and many calls that each did that would keep this
    /// instance from catching up. So one polls, and wakes each of the others when its turn comes.
    async fn await_position(&self, position: &Vclock, deadline: Instant) -> bool {
        let host = &self.host;
        let (own, is_watcher) = (Rc::new((position.clone(), Signal::default())), Cell::new(false));
        self.waiting.borrow_mut().push(own.clone());
        let _leave = Finally(|| {
            self.waiting.borrow_mut().retain(|other| !Rc::ptr_eq(other, &own));
            self.is_watched.set(self.is_watched.get() && !is_watcher.get());
            let next = self.waiting.borrow().last().cloned();
            next.filter(|_| !self.is_watched.get()).inspect(|next| next.1.announce());
        });
        loop {
            let reached = host.vclock();
            if is_watcher.get() {
                let waiting = self.waiting.borrow().clone();
                waiting.iter().filter(|w| reached.covers(&w.0)).for_each(|w| w.1.announce());
            }
            if reached.covers(position) || host.now() >= deadline {
                return reached.covers(position);
            }
            is_watcher.set(is_watcher.get() || !self.is_watched.replace(true));
            if is_watcher.get() {
                host.progress(deadline).await;
            } else {
                host.by(deadline, own.1.next()).await;
            }
        }
    }

    /// Succeeds once this instance has a session's writes to this replicaset. A master is no
    /// exception: its predecessor may have taken them.
    pub async fn await_session(&self, position: &Vclock, patience: Duration) -> Result {
        if self.host.vclock().covers(position) {
            return Ok(());
        }
        if !self.is_far_behind() {
            if self.await_position(position, self.host.after(patience)).await {
                return Ok(());
            }
            self.missed.replace(Some((position.clone(), self.host.now())));
        }
        Err(self.behind("it lacks writes of this session"))
    }

    /// Succeeds if a read of the bucket that begins now sees all that the session has written to
    /// it, here or anywhere else. The host then takes a read reference, with no yield between.
    pub async fn admit_read(&self, id: BucketId, position: &Vclock, patience: Duration) -> Result {
        self.check_waited_for()?;
        self.await_session(position, patience).await?;
        self.check_lease(patience).await?;
        self.records.check_not_withheld(id)?;
        match self.records.status(id)? {
            Some(status) if status.is_writable() && !self.host.is_pending(Some(id)) => Ok(()),
            // Its own transfer has locked the bucket, and has yet to tell the destination.
            Some(Status::Readonly) if self.role.authority().is_ok() && self.records.is_busy(id) => {
                Ok(())
            }
            None | Some(Status::Sent | Status::Garbage) => Err(self.records.refusal(id, false)),
            _ if self.role.is_master() => Err(self.records.refusal(id, true)),
            _ => Err(self.behind(format!("it does not know who owns bucket {id} now"))),
        }
    }
}
