//! When this instance may serve a read that must see a session's writes.
//!
//! Two things can hide a write. This instance may not have received it, which the session's
//! position in this replicaset tells. Or it was made in another replicaset, after the bucket had
//! left, while an instance that is behind still shows the bucket as readable. No position tells
//! that, but the record does: a source gives a bucket away only once every instance that its
//! master waits for has locked it. So where it is still `active` or `pinned`, it has not left.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::storage::error::refusal;
use crate::storage::host::{Host, Time};
use crate::storage::wait::{Finally, Signal, Wait};
use crate::storage::{Error, Result, Storage, Vclock};

/// After a wait in vain, reads are turned away at once for this long, unless what was waited for
/// arrives. So a replica that is far behind costs a read one round trip, and no wait.
const GIVE_UP_TIME: Time = 1.0;

#[derive(Default)]
pub struct Reads {
    /// The position that the last wait did not reach, and when it ended.
    missed: RefCell<Option<(Vclock, Time)>>,
    /// The calls that wait, each with its position.
    waiting: RefCell<Vec<Rc<(Vclock, Signal)>>>,
    /// One of them is watching replication for all.
    is_watched: Cell<bool>,
}

impl<H: Host> Storage<H> {
    pub(super) fn behind(&self, reason: impl Into<String>) -> Error {
        refusal!(ReplicaIsBehind, &self.place().instance, reason.into())
    }

    /// Fails on an instance that no transfer waits for: its records prove nothing.
    pub(in crate::storage) fn check_waited_for(&self) -> Result {
        if self.host.is_anonymous(&self.place().instance) || self.host.number() == 0 {
            return Err(self.behind("it is anonymous, so buckets leave without its knowledge"));
        }
        Ok(())
    }

    /// Only the holder of a lease knows that transfers wait for it.
    pub(in crate::storage) async fn check_lease(&self, patience: Time) -> Result {
        if self.await_lease(patience).await {
            return Ok(());
        }
        Err(self.behind("it has no lease from a master"))
    }

    fn is_far_behind(&self) -> bool {
        self.reads.missed.borrow().as_ref().is_some_and(|(position, at)| {
            self.host.now() < at + GIVE_UP_TIME && !self.host.vclock().covers(position)
        })
    }

    /// Like `await_own`. Replication is polled, and many calls that each did that would keep this
    /// instance from catching up. So one polls, and wakes each of the others when its turn comes.
    async fn await_position(&self, position: &Vclock, deadline: Time) -> bool {
        let (reads, host) = (&self.reads, &self.host);
        let (own, is_watcher) = (Rc::new((position.clone(), Signal::default())), Cell::new(false));
        reads.waiting.borrow_mut().push(own.clone());
        let _leave = Finally(|| {
            reads.waiting.borrow_mut().retain(|other| !Rc::ptr_eq(other, &own));
            reads.is_watched.set(reads.is_watched.get() && !is_watcher.get());
            let next = reads.waiting.borrow().last().cloned();
            next.filter(|_| !reads.is_watched.get()).inspect(|next| next.1.announce());
        });
        loop {
            let reached = host.vclock();
            if is_watcher.get() {
                let waiting = reads.waiting.borrow().clone();
                waiting.iter().filter(|w| reached.covers(&w.0)).for_each(|w| w.1.announce());
            }
            if reached.covers(position) || host.now() >= deadline {
                return reached.covers(position);
            }
            is_watcher.set(is_watcher.get() || !reads.is_watched.replace(true));
            if is_watcher.get() {
                host.progress(deadline).await;
            } else {
                host.by(deadline, own.1.next()).await;
            }
        }
    }

    /// Succeeds once this instance has a session's writes to this replicaset. A master is no
    /// exception: its predecessor may have taken them.
    pub async fn await_session(&self, position: &Vclock, patience: Time) -> Result {
        if self.host.vclock().covers(position) {
            return Ok(());
        }
        if !self.is_far_behind() {
            if self.await_position(position, self.host.after(patience)).await {
                return Ok(());
            }
            self.reads.missed.replace(Some((position.clone(), self.host.now())));
        }
        Err(self.behind("it lacks writes of this session"))
    }

    /// Succeeds if a read of the bucket that begins now sees all that the session has written to
    /// it, here or anywhere else. The host then takes a read reference, with no yield between.
    pub async fn admit_read(&self, id: BucketId, position: &Vclock, patience: Time) -> Result {
        self.check_waited_for()?;
        self.await_session(position, patience).await?;
        self.check_lease(patience).await?;
        match self.status(id) {
            Some(status) if status.is_writable() && !self.host.is_pending(Some(id)) => Ok(()),
            // Its own transfer has locked the bucket, and has yet to tell the destination.
            Some(Status::Readonly) if self.authority().is_ok() && self.is_busy(id) => Ok(()),
            None | Some(Status::Sent | Status::Garbage) => Err(self.refusal(id, false)),
            _ if self.is_master() => Err(self.refusal(id, true)),
            _ => Err(self.behind(format!("it does not know who owns bucket {id} now"))),
        }
    }
}
