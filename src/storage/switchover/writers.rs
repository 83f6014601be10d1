//! Connections whose writes a switchover would fail: direct calls such as crud's, which take no
//! reference. Such a connection holds a lease, and during a switchover reports that it has heard
//! of it, and then that its writes have ended. src/router/switchover.rs is the router's side.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::protocol::network::Session;
use crate::protocol::switchover::WRITER_SILENCE;
use crate::protocol::time::Instant;
use crate::protocol::wait::Wait;
use crate::storage::context::Context;
use crate::storage::host::RoleControl;
use crate::storage::role::Role;

#[derive(Default)]
struct Writer {
    /// The last switchover that it has heard of.
    heard_of: u64,
    is_done: bool,
    /// By then its lease has run out, and the last write under it has had time to run.
    quiet_at: Instant,
}

pub struct Writers<H: RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    all: RefCell<BTreeMap<Session, Writer>>,
}

impl<H: RoleControl> Writers<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            all: RefCell::default(),
        })
    }

    /// The number 0 asks for a lease. Returns false if that is refused.
    pub fn note_writer(&self, session: Session, number: u64, is_done: bool) -> bool {
        let is_granted = self.role.state().says_master;
        let mut writers = self.all.borrow_mut();
        let writer = writers.entry(session).or_default();
        if number != 0 {
            (writer.heard_of, writer.is_done) = (number, is_done);
            drop(writers);
            self.context.changed.announce();
            return true;
        } else if is_granted {
            writer.quiet_at = self.host.after(WRITER_SILENCE);
        }
        is_granted
    }

    pub fn forget_writer(&self, session: Session) {
        if self.all.borrow_mut().remove(&session).is_some() {
            self.context.changed.announce();
        }
    }

    /// Whether, in time, the writes of those that answer have ended, and the leases of the others.
    pub async fn await_writers(&self, number: u64, deadline: Instant) -> bool {
        let (host, writers) = (&self.host, &self.all);
        let quiet_at = || {
            let all = writers.borrow();
            all.values().filter(|w| w.heard_of != number).map(|w| w.quiet_at).reduce(Instant::max)
        };
        let are_done = || writers.borrow().values().all(|w| w.heard_of != number || w.is_done);
        // A router that holds no lease may still have writes running, so it too gets time to say
        // so.
        let patience = host.after(WRITER_SILENCE.min((deadline - host.now()) / 2));
        let patience = quiet_at().unwrap_or_default().max(patience).min(deadline);
        host.until(&self.context.changed, patience, || quiet_at().is_none()).await;
        quiet_at().is_none_or(|time| time <= host.now())
            && host.until(&self.context.changed, deadline, are_done).await
    }
}
