//! A router's direct writes, such as crud's, under the production lease. This router learns of a
//! switchover only when its lease is refused, which is the latest that any router does.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use vshard::config::{InstanceId, ReplicasetId};
use vshard::protocol::error::Error;
use vshard::protocol::switchover::WRITER_SILENCE;
use vshard::protocol::time::Instant;
use vshard::protocol::wait::Wait;
use vshard::router::switchover::{LEASE_TIME, Lease, Masters, Writes, keep_lease};

use crate::network::Socket;
use crate::process::Process;
use crate::scheduler::{MS, Time};
use crate::world::{instance_id, number};

const CALL_TIMEOUT: Time = 0.5;
/// The direct writes that a router makes one after another.
const BURST: usize = 6;

/// What a router keeps for one connection.
#[derive(Default)]
pub struct Writer {
    lease: RefCell<Weak<Grant>>,
    heard_of: Cell<u64>,
    /// For each write in flight, whether it is marked.
    running: RefCell<Vec<Rc<Cell<bool>>>>,
}

struct Grant {
    router: Process,
    writer: Rc<Writer>,
    is_revoked: Cell<bool>,
    used_at: Cell<Time>,
    valid_until: Cell<Time>,
    /// It counts from a late answer, so the master has promised less than it says.
    is_stretched: Cell<bool>,
}

impl Lease for Grant {
    fn is_revoked(&self) -> bool {
        // Renewals at rest would only make a run dearer.
        self.is_revoked.get()
            || self.router.now() > self.used_at.get() + WRITER_SILENCE.as_secs_f64()
    }

    fn used_at(&self) -> Instant {
        Instant::at(self.used_at.get())
    }

    fn extend(&self, until: Instant) {
        let until = until.as_secs();
        self.is_stretched.set(until >= self.router.after(LEASE_TIME.as_secs_f64()));
        self.valid_until.set(until);
        self.writer.heard_of.set(0);
        self.router.news.announce();
    }

    fn revoke(&self) {
        if !self.is_revoked.replace(true) {
            self.writer.lease.take();
            self.router.news.announce();
        }
    }
}

impl Writes for Writer {
    fn heard_of(&self) -> u64 {
        self.heard_of.get()
    }

    fn mark(&self, number: u64) {
        self.heard_of.set(number);
        self.running.borrow().iter().for_each(|is_marked| is_marked.set(true));
    }

    fn has_marked(&self) -> bool {
        self.running.borrow().iter().any(|is_marked| is_marked.get())
    }
}

impl Masters for Process {
    fn known_master(&self, replicaset: &ReplicasetId) -> Option<InstanceId> {
        self.master(number(replicaset.as_str())).map(instance_id)
    }

    /// The search here carries no word of a switchover, so it is the master that refuses a second.
    fn is_switching(&self, _: &ReplicasetId) -> bool {
        false
    }

    fn master_named_in(&self, error: &Error) -> Option<InstanceId> {
        match error.cause() {
            Error::SwitchoverFailed { master, .. } => master.clone(),
            _ => None,
        }
    }
}

impl Process {
    fn lease(&self, socket: &Socket) -> Rc<Grant> {
        let writer = socket.writer();
        if let Some(grant) = writer.lease.borrow().upgrade() {
            grant.used_at.set(self.now());
            return grant;
        }
        let grant = Rc::new(Grant {
            router: self.clone(),
            writer: writer.clone(),
            is_revoked: Cell::new(false),
            used_at: Cell::new(self.now()),
            valid_until: Cell::new(0.0),
            is_stretched: Cell::new(false),
        });
        writer.lease.replace(Rc::downgrade(&grant));
        let (socket, lease) = (socket.clone(), grant.clone());
        self.start_task(async move |router| {
            keep_lease(&router, &socket, &*lease, &*writer).await;
        });
        grant
    }

    /// The function changes no row: all that counts is whether its instance is writable.
    async fn write_directly(&self, r: usize) -> Option<()> {
        let deadline = self.after(CALL_TIMEOUT);
        let socket = self.socket(r, None, deadline).await.ok()?;
        let grant = self.lease(&socket);
        let is_decided = || grant.is_revoked.get() || self.now() < grant.valid_until.get();
        (self.until(&self.news, Instant::at(deadline), is_decided).await
            && !grant.is_revoked.get())
        .then_some(())?;

        let (writer, entry, link) = (socket.writer(), Rc::new(Cell::new(false)), socket.clone());
        let margin = if grant.is_stretched.get() {
            -LEASE_TIME.as_secs_f64()
        } else {
            (WRITER_SILENCE - LEASE_TIME).as_secs_f64()
        };
        let (safe_until, length) = (grant.valid_until.get() + margin, self.world.up_to(50.0 * MS));
        writer.running.borrow_mut().push(entry.clone());
        let call = socket.call(async move |storage, _| {
            let host = &storage.host;
            host.sleep(length).await;
            if host.now() < safe_until && !link.is_broken() {
                host.world.check_not_cut_short(host.id);
                host.world.count("direct writes");
            }
            Ok(())
        });
        let answer = call.await;
        writer.running.borrow_mut().retain(|other| !Rc::ptr_eq(other, &entry));
        answer.ok()
    }

    pub async fn call_direct_writes(&self, r: usize) {
        for _ in 0..BURST {
            if self.edition().fixed_masters.get(r) == Some(&None) {
                self.write_directly(r).await;
            }
        }
    }
}
