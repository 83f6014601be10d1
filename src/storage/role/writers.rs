//! Connections whose writes a switchover would fail: direct calls such as crud's, which take no
//! reference. Such a connection holds a lease, and during a switchover reports that it has heard
//! of it, and then that its writes have ended. src/router/switchover.rs is the router's side.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::switchover::WRITER_SILENCE;
use crate::storage::Storage;
use crate::storage::host::{Host, Session, Time};
use crate::storage::wait::Wait;

#[derive(Default)]
struct Writer {
    /// The last switchover that it has heard of.
    heard_of: u64,
    is_done: bool,
    /// By then its lease has run out, and the last write under it has had time to run.
    quiet_at: Time,
}

#[derive(Default)]
pub struct Writers(RefCell<BTreeMap<Session, Writer>>);

impl<H: Host> Storage<H> {
    /// The number 0 asks for a lease. Returns false if that is refused.
    pub(in crate::storage) fn note_writer(
        &self,
        session: Session,
        number: u64,
        is_done: bool,
    ) -> bool {
        let is_granted = self.standing().says_master;
        let mut writers = self.role.writers.0.borrow_mut();
        let writer = writers.entry(session).or_default();
        if number != 0 {
            (writer.heard_of, writer.is_done) = (number, is_done);
            drop(writers);
            self.changed.announce();
            return true;
        } else if is_granted {
            writer.quiet_at = self.host.after(WRITER_SILENCE);
        }
        is_granted
    }

    pub(in crate::storage) fn forget_writer(&self, session: Session) {
        if self.role.writers.0.borrow_mut().remove(&session).is_some() {
            self.changed.announce();
        }
    }

    /// Whether, in time, the writes of those that answer have ended, and the leases of the others.
    pub(super) async fn await_writers(&self, deadline: Time) -> bool {
        let (host, number) = (&self.host, self.role.switchover.number.get());
        let writers = &self.role.writers.0;
        let quiet_at = || {
            let all = writers.borrow();
            all.values().filter(|w| w.heard_of != number).map(|w| w.quiet_at).reduce(Time::max)
        };
        let are_done = || writers.borrow().values().all(|w| w.heard_of != number || w.is_done);
        // A router that holds no lease may still have writes running, so it too gets time to say so.
        let patience = host.after(WRITER_SILENCE.min((deadline - host.now()) / 2.0));
        let patience = quiet_at().unwrap_or_default().max(patience).min(deadline);
        host.until(&self.changed, patience, || quiet_at().is_none()).await;
        quiet_at().is_none_or(|time| time <= host.now())
            && host.until(&self.changed, deadline, are_done).await
    }
}
