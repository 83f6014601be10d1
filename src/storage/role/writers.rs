//! Connections whose writes a refusal would fail: direct calls such as crud's, which take no
//! reference, and calls that their router cannot repeat. Such a connection enrols, and during a
//! switchover reports that it has heard of it, and then that its writes have ended.
//! lua/vshard/cluster/writer.lua is the router's side.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::storage::Storage;
use crate::storage::host::{Host, Session, Time};
use crate::storage::wait::Wait;

/// A router that has said nothing for this long is taken to be frozen, or cut off.
const SILENCE: Time = 1.0;

/// For each, the last switchover that it has heard of, and whether it is done.
#[derive(Default)]
pub struct Writers(RefCell<BTreeMap<Session, (u64, bool)>>);

impl<H: Host> Storage<H> {
    /// A connection enrols with the number 0.
    pub(in crate::storage) fn note_writer(&self, session: Session, number: u64, is_done: bool) {
        self.role.writers.0.borrow_mut().insert(session, (number, is_done));
        self.changed.announce();
    }

    pub(in crate::storage) fn forget_writer(&self, session: Session) {
        if self.role.writers.0.borrow_mut().remove(&session).is_some() {
            self.changed.announce();
        }
    }

    /// Whether the writes of those that answer have ended in time.
    pub(super) async fn await_writers(&self, deadline: Time) -> bool {
        let (host, number) = (&self.host, self.role.switchover.number.get());
        let writers = &self.role.writers.0;
        let have_heard = || writers.borrow().values().all(|(heard, _)| *heard == number);
        let are_done = || writers.borrow().values().all(|report| *report != (number, false));
        let patience = SILENCE.min((deadline - host.now()) / 2.0);
        host.until(&self.changed, host.after(patience), || have_heard() && are_done()).await;
        host.until(&self.changed, deadline, are_done).await
    }
}
