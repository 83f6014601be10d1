//! Map-reduce calls and transfers take turns on a storage, by upstream vshard's scheme: while
//! both kinds wait, each goes as many times in a row as its quota says. A map-reduce reference
//! also needs every bucket with rows here to be writable, or the function would meet rows that
//! another replicaset owns.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{Either, select};

use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::Session;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Signal, Wait};
use crate::protocol::wire::ReferenceId;
use crate::storage::collector::Collector;
use crate::storage::context::{Context, This};
use crate::storage::host::Host;
use crate::storage::reads::witnesses::Witnesses;
use crate::storage::records::Records;
use crate::storage::role::Role;

/// References that their routers have forgotten are looked for this often.
const SWEEP_PAUSE: Duration = seconds(0.05);
/// A reference that no function has used ends after this long, whatever its timeout. Some clients
/// give that in nanoseconds.
const LONGEST_IDLE_TIME: Duration = seconds(300.0);
/// An unused reference that is in the way is reported at this age.
const REPORT_TIME: Duration = seconds(3.0);
/// After so many references in a row, buckets are taken not to be moving.
const QUIET_STREAK: u32 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Reference,
    Move,
}

#[derive(Default)]
struct Side {
    holding: Cell<u32>,
    waiting: Cell<u32>,
    /// Turns since the other side's last.
    streak: Cell<u32>,
}

struct Reference {
    expires_at: Instant,
    /// `foreign_moves` when it was granted.
    foreign_moves: u64,
    is_read: bool,
    granted_at: Instant,
    /// A transfer or a switchover has had to wait for it.
    is_in_the_way: bool,
}

/// A request for a reference that has not been answered yet.
struct Request {
    session: Session,
    id: ReferenceId,
    is_withdrawn: Cell<bool>,
    withdrawn: Signal,
}

pub struct Turns<H: Host> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    collector: Rc<Collector<H>>,
    witnesses: Rc<Witnesses<H>>,
    references: Side,
    moves: Side,
    /// A session is listed from its first request until it ends.
    sessions: RefCell<BTreeMap<Session, BTreeMap<ReferenceId, Reference>>>,
    requests: RefCell<Vec<Rc<Request>>>,
    swept_at: Cell<Instant>,
    /// At that version of `_bucket`: how many buckets were garbage, if all others were writable.
    settled: Cell<Option<(u64, Option<u32>)>>,
}

const NO_SUCH_REFERENCE: &str = "this connection has none with that id";
const MOVED_BEFORE: &str = "another master moved buckets before the function could run";

impl<H: Host> Turns<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        collector: &Rc<Collector<H>>,
        witnesses: &Rc<Witnesses<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            collector: collector.clone(),
            witnesses: witnesses.clone(),
            references: Side::default(),
            moves: Side::default(),
            sessions: RefCell::default(),
            requests: RefCell::default(),
            swept_at: Cell::default(),
            settled: Cell::default(),
        })
    }

    fn leave(&self, side: &Side) {
        side.holding.update(|holding| holding - 1);
        if side.holding.get() == 0 {
            self.context.unblocked.announce();
        }
    }

    fn sweep(&self, now: Instant) {
        if now >= self.swept_at.get() + SWEEP_PAUSE {
            self.swept_at.set(now);
            for references in self.sessions.borrow_mut().values_mut() {
                let before = references.len();
                references.retain(|_, reference| reference.expires_at >= now);
                (references.len()..before).for_each(|_| self.leave(&self.references));
            }
        }
    }

    fn remove(&self, session: Session, id: &ReferenceId) -> Option<Reference> {
        self.sessions.borrow_mut().get_mut(&session)?.remove(id)
    }

    /// Whether there was such a request.
    fn withdraw(&self, is_meant: impl Fn(&Request) -> bool) -> bool {
        let meant: Vec<_> =
            self.requests.borrow().iter().filter(|r| is_meant(r)).cloned().collect();
        for request in &meant {
            request.is_withdrawn.set(true);
            request.withdrawn.announce();
        }
        !meant.is_empty()
    }

    fn blame_references(&self) {
        let mut sessions = self.sessions.borrow_mut();
        sessions.values_mut().flat_map(BTreeMap::values_mut).for_each(|r| r.is_in_the_way = true);
    }

    pub fn end_session(&self, session: Session) {
        self.withdraw(|request| request.session == session);
        let references = self.sessions.borrow_mut().remove(&session).unwrap_or_default();
        references.values().for_each(|_| self.leave(&self.references));
    }

    pub fn is_settled(&self) -> bool {
        let version = self.records.version.get();
        let known = self.settled.get().filter(|(at, _)| *at == version);
        let look = || -> Result<_> {
            let is_astir = self.host.is_pending(None)
                || self.records.any_refusal().is_some()
                || self.records.has_any(|s| s.is_moving() || s == Status::Sent)?;
            (!is_astir).then(|| self.host.count(Some(Status::Garbage))).transpose()
        };
        let Ok(garbage) = known.map_or_else(look, |(_, garbage)| Ok(garbage)) else { return false };
        self.settled.set(Some((version, garbage)));
        garbage.is_some_and(|garbage| self.collector.is_emptied(garbage))
    }

    /// Changes when another master's work on buckets arrives.
    fn foreign_moves(&self) -> u64 {
        self.records.foreign_moves.get() + self.collector.strays()
    }

    /// A replica with no lease might not have learnt of another master's transfer.
    fn is_void(&self, reference: &Reference) -> bool {
        let needs_word =
            !self.role.is_master() && (reference.is_read || self.host.term().is_some());
        reference.foreign_moves != self.foreign_moves()
            || needs_word && !self.witnesses.is_vouched_for()
    }

    async fn enter(&self, kind: Kind, deadline: Instant) -> bool {
        let host = &self.host;
        let (side, other) = match kind {
            Kind::Reference => (&self.references, &self.moves),
            Kind::Move => (&self.moves, &self.references),
        };
        let may_enter = || {
            let config = &self.context.place().config;
            let (quota, other_quota) = match kind {
                Kind::Reference => (config.sched_ref_quota, config.sched_move_quota),
                Kind::Move => (config.sched_move_quota, config.sched_ref_quota),
            };
            let has_had_its_share = f64::from(side.streak.get()) >= quota && other_quota > 0.0;
            let must_yield = other.waiting.get() > 0 && has_had_its_share;
            other.holding.get() == 0 && !must_yield && (kind == Kind::Move || self.is_settled())
        };
        self.sweep(host.now());
        while !may_enter() {
            if kind == Kind::Move {
                self.blame_references();
            } else {
                self.collector.hurry(None, deadline.min(host.after(2 * SWEEP_PAUSE)));
            }
            if host.now() >= deadline {
                self.context.unblocked.announce();
                return false;
            }
            side.waiting.update(|waiting| waiting + 1);
            let _waiting = Finally(|| side.waiting.update(|waiting| waiting - 1));
            host.by(deadline.min(host.after(SWEEP_PAUSE)), self.context.unblocked.next()).await;
            self.sweep(host.now());
        }
        side.holding.update(|holding| holding + 1);
        side.streak.update(|streak| streak.saturating_add(1));
        other.streak.set(0);
        true
    }

    /// Whether every map-reduce call has ended in time.
    pub async fn await_no_references(&self, deadline: Instant) -> bool {
        let host = &self.host;
        while self.references.holding.get() > 0 && host.now() < deadline {
            self.blame_references();
            host.by(deadline.min(host.after(SWEEP_PAUSE)), self.context.unblocked.next()).await;
            self.sweep(host.now());
        }
        self.references.holding.get() == 0
    }

    pub async fn await_no_moves(&self, deadline: Instant) {
        self.host.until(&self.context.unblocked, deadline, || self.moves.holding.get() == 0).await;
    }

    /// A transfer's turn, which lasts until it is dropped.
    pub async fn begin_move(&self, deadline: Instant) -> Result<impl Drop + use<H>> {
        if !self.enter(Kind::Move, deadline).await {
            return Err(Error::StorageIsReferenced);
        }
        let this = self.this.get();
        let turn = Finally(move || this.leave(&this.moves));
        let is_leaving = self.role.is_switching_over() || self.role.is_stopping();
        if is_leaving { Err(self.role.not_master()) } else { Ok(turn) }
    }

    /// Runs the waits for a reference, unless the client gives it up or goes away meanwhile.
    pub async fn unless_withdrawn<T>(
        &self,
        session: Session,
        id: ReferenceId,
        waits: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let request = Rc::new(Request {
            session,
            id,
            is_withdrawn: false.into(),
            withdrawn: Signal::default(),
        });
        self.requests.borrow_mut().push(request.clone());
        let _listed = Finally(|| self.requests.borrow_mut().retain(|r| !Rc::ptr_eq(r, &request)));
        let withdrawal = async {
            while !request.is_withdrawn.get() {
                request.withdrawn.next().await;
            }
        };
        // The withdrawal is looked at first, so nothing is granted after it.
        match select(pin!(withdrawal), pin!(waits)).await {
            Either::Left(_) => {
                self.context.unblocked.announce();
                Err(Error::StorageRefAdd { reason: "the request was withdrawn".into() })
            }
            Either::Right((result, _)) => result,
        }
    }

    /// Describes the oldest reference that is in the way, although no function is using it.
    pub fn idle_reference(&self) -> Option<String> {
        let (now, sessions) = (self.host.now(), self.sessions.borrow());
        let all = sessions.iter().flat_map(|(id, held)| held.values().map(move |r| (id, r)));
        let (session, oldest) = all
            .filter(|(_, r)| {
                r.is_in_the_way && (r.granted_at + REPORT_TIME..r.expires_at).contains(&now)
            })
            .min_by_key(|(_, r)| r.granted_at)?;
        let (age, left) = (now - oldest.granted_at, oldest.expires_at - now);
        Some(format!(
            "session {session} took it {:.0} s ago, and it ends in {:.0} s",
            age.as_secs_f64(),
            left.as_secs_f64()
        ))
    }

    /// False if the turn has not come by `wait_until`.
    pub async fn add_reference(
        &self,
        session: Session,
        id: ReferenceId,
        is_read: bool,
        expires_at: Instant,
        wait_until: Instant,
    ) -> Result<bool> {
        self.sessions.borrow_mut().entry(session).or_default();
        self.collector.delay.note_map_call();
        if !self.enter(Kind::Reference, wait_until).await {
            return Ok(false);
        }
        let granted_at = self.host.now();
        let reference = Reference {
            expires_at: expires_at.min(granted_at + LONGEST_IDLE_TIME),
            foreign_moves: self.foreign_moves(),
            is_read,
            granted_at,
            is_in_the_way: false,
        };
        let reason = match self.sessions.borrow_mut().get_mut(&session) {
            None => "the connection has ended",
            Some(references) if references.contains_key(&id) => "that id is taken",
            Some(references) => {
                references.insert(id, reference);
                return Ok(true);
            }
        };
        self.leave(&self.references);
        Err(Error::StorageRefAdd { reason: reason.into() })
    }

    pub fn check_reference(&self, session: Session, id: &ReferenceId) -> Result {
        let sessions = self.sessions.borrow();
        let is_held = sessions.get(&session).is_some_and(|held| held.contains_key(id));
        if is_held {
            Ok(())
        } else {
            Err(Error::StorageRefUse { reason: NO_SUCH_REFERENCE.into() })
        }
    }

    /// Ends a reference, or withdraws the request for it.
    pub fn drop_reference(&self, session: Session, id: &ReferenceId) -> Result {
        if self.remove(session, id).is_some() {
            self.leave(&self.references);
        } else if !self.withdraw(|request| request.session == session && request.id == *id) {
            return Err(Error::StorageRefDel { reason: NO_SUCH_REFERENCE.into() });
        }
        Ok(())
    }

    /// Uses a reference up: from now on neither its timeout, nor its router, nor a lost
    /// connection ends it. The host runs the function, and gives `end_map` the number.
    pub fn begin_map(&self, session: Session, id: &ReferenceId) -> Result<u64> {
        let reference = self.remove(session, id);
        let granted =
            reference.ok_or_else(|| Error::StorageRefUse { reason: NO_SUCH_REFERENCE.into() })?;
        // Another master's transfers take no turn here: they arrive by replication, at any moment.
        if self.is_void(&granted) {
            self.leave(&self.references);
            return Err(Error::StorageRefUse { reason: MOVED_BEFORE.into() });
        }
        Ok(granted.foreign_moves)
    }

    /// Like `begin_map`, but the reference stays, for more functions.
    pub fn join_map(&self, session: Session, id: &ReferenceId) -> Result<u64> {
        let sessions = self.sessions.borrow();
        let reference = sessions.get(&session).and_then(|held| held.get(id));
        let granted =
            reference.ok_or_else(|| Error::StorageRefUse { reason: NO_SUCH_REFERENCE.into() })?;
        if self.is_void(granted) {
            return Err(Error::StorageRefUse { reason: MOVED_BEFORE.into() });
        }
        self.references.holding.update(|holding| holding + 1);
        self.references.streak.update(|streak| streak.saturating_add(1));
        Ok(granted.foreign_moves)
    }

    /// No transfer waits for its turn, or has had one lately.
    pub fn is_quiet(&self) -> bool {
        self.moves.waiting.get() == 0 && self.references.streak.get() >= QUIET_STREAK
    }

    pub fn end_map(&self, foreign_moves: u64) -> Result {
        self.leave(&self.references);
        if foreign_moves != self.foreign_moves() {
            let reason = "another master moved buckets while the function ran";
            return Err(Error::StorageRefUse { reason: reason.into() });
        }
        Ok(())
    }
}
