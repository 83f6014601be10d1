//! Map-reduce calls and transfers take turns on a storage, by upstream vshard's scheme: while
//! both kinds wait, each goes as many times in a row as its quota says. A map-reduce reference
//! also needs every bucket with rows here to be writable, or the function would meet rows that another
//! replicaset owns.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Either, select};
use serde::{Deserialize, Serialize};

use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::storage::error::refusal;
use crate::storage::host::{Host, Session, Time};
use crate::storage::wait::{Finally, Signal, Wait};
use crate::storage::{Result, Storage};

/// References that their routers have forgotten are looked for this often.
const SWEEP_PAUSE: Time = 0.05;
/// A reference that no function has used ends after this long, whatever its timeout. Some clients
/// give that in nanoseconds.
const LONGEST_IDLE_TIME: Time = 300.0;
/// An unused reference that is in the way is reported at this age.
const REPORT_TIME: Time = 3.0;
/// After so many references in a row, buckets are taken not to be moving.
const QUIET_STREAK: u32 = 32;

/// Whoever needs turns in several replicasets takes them in this order, be it a transfer or a
/// map-reduce call, so that neither waits for the other in a circle.
pub fn order(one: &ReplicasetId, other: &ReplicasetId) -> std::cmp::Ordering {
    one.cmp(other)
}

/// What a router calls a reference. It is unique in its session.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ReferenceId {
    Number(i64),
    Text(String),
}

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
    expires_at: Time,
    /// `foreign_moves` when it was granted.
    foreign_moves: u64,
    is_read: bool,
    granted_at: Time,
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

#[derive(Default)]
pub struct Turns {
    references: Side,
    moves: Side,
    /// A session is listed from its first request until it ends.
    sessions: RefCell<BTreeMap<Session, BTreeMap<ReferenceId, Reference>>>,
    requests: RefCell<Vec<Rc<Request>>>,
    pub(in crate::storage) changed: Signal,
    swept_at: Cell<Time>,
    /// At that version of `_bucket`: how many buckets were garbage, if all others were writable.
    settled: Cell<Option<(u64, Option<u32>)>>,
}

impl Turns {
    fn leave(&self, side: &Side) {
        side.holding.update(|holding| holding - 1);
        if side.holding.get() == 0 {
            self.changed.announce();
        }
    }

    fn sweep(&self, now: Time) {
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

    pub(in crate::storage) fn end_session(&self, session: Session) {
        self.withdraw(|request| request.session == session);
        let references = self.sessions.borrow_mut().remove(&session).unwrap_or_default();
        references.values().for_each(|_| self.leave(&self.references));
    }
}

const NO_SUCH_REFERENCE: &str = "this connection has none with that id";
const MOVED_BEFORE: &str = "another master moved buckets before the function could run";

impl<H: Host> Storage<H> {
    pub(in crate::storage) fn is_settled(&self) -> bool {
        let version = self.records.version.get();
        let known = self.turns.settled.get().filter(|(at, _)| *at == version);
        let look = || {
            let is_astir = self.host.is_pending(None)
                || self.withholds_any()
                || self.has_any(|s| s.is_moving() || s == Status::Sent);
            (!is_astir).then(|| self.host.count(Some(Status::Garbage)))
        };
        let garbage = known.map_or_else(look, |(_, garbage)| garbage);
        self.turns.settled.set(Some((version, garbage)));
        garbage.is_some_and(|garbage| self.is_emptied(garbage))
    }

    /// Changes when another master's work on buckets arrives.
    fn foreign_moves(&self) -> u64 {
        self.records.foreign_moves.get() + self.strays()
    }

    /// A replica with no lease might not have learnt of another master's transfer.
    fn is_void(&self, reference: &Reference) -> bool {
        let needs_word = !self.is_master() && (reference.is_read || self.host.term().is_some());
        reference.foreign_moves != self.foreign_moves() || needs_word && !self.is_vouched_for()
    }

    async fn enter(&self, kind: Kind, deadline: Time) -> bool {
        let (turns, host) = (&self.turns, &self.host);
        let (side, other) = match kind {
            Kind::Reference => (&turns.references, &turns.moves),
            Kind::Move => (&turns.moves, &turns.references),
        };
        let may_enter = || {
            let config = &self.place().config;
            let (quota, other_quota) = match kind {
                Kind::Reference => (config.sched_ref_quota, config.sched_move_quota),
                Kind::Move => (config.sched_move_quota, config.sched_ref_quota),
            };
            let has_had_its_share = f64::from(side.streak.get()) >= quota && other_quota > 0.0;
            let must_yield = other.waiting.get() > 0 && has_had_its_share;
            other.holding.get() == 0 && !must_yield && (kind == Kind::Move || self.is_settled())
        };
        turns.sweep(host.now());
        while !may_enter() {
            if kind == Kind::Move {
                turns.blame_references();
            }
            if host.now() >= deadline {
                turns.changed.announce();
                return false;
            }
            side.waiting.update(|waiting| waiting + 1);
            let _waiting = Finally(|| side.waiting.update(|waiting| waiting - 1));
            host.by(deadline.min(host.after(SWEEP_PAUSE)), turns.changed.next()).await;
            turns.sweep(host.now());
        }
        side.holding.update(|holding| holding + 1);
        side.streak.update(|streak| streak.saturating_add(1));
        other.streak.set(0);
        true
    }

    /// Whether every map-reduce call has ended in time.
    pub(in crate::storage) async fn await_no_references(&self, deadline: Time) -> bool {
        let (turns, host) = (&self.turns, &self.host);
        while turns.references.holding.get() > 0 && host.now() < deadline {
            turns.blame_references();
            host.by(deadline.min(host.after(SWEEP_PAUSE)), turns.changed.next()).await;
            turns.sweep(host.now());
        }
        turns.references.holding.get() == 0
    }

    pub(in crate::storage) async fn await_no_moves(&self, deadline: Time) {
        self.host
            .until(&self.turns.changed, deadline, || self.turns.moves.holding.get() == 0)
            .await;
    }

    /// A transfer's turn, which lasts until it is dropped.
    pub(in crate::storage) async fn begin_move(
        &self,
        deadline: Time,
    ) -> Result<impl Drop + use<H>> {
        if !self.enter(Kind::Move, deadline).await {
            return Err(refusal!(StorageIsReferenced));
        }
        let storage = self.handle();
        let turn = Finally(move || storage.turns.leave(&storage.turns.moves));
        if self.is_switching_over() { Err(self.not_master()) } else { Ok(turn) }
    }

    /// Runs the waits for a reference, unless the client gives it up or goes away meanwhile.
    pub(in crate::storage) async fn unless_withdrawn<T>(
        &self,
        session: Session,
        id: ReferenceId,
        waits: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let turns = &self.turns;
        let request = Rc::new(Request {
            session,
            id,
            is_withdrawn: false.into(),
            withdrawn: Signal::default(),
        });
        turns.requests.borrow_mut().push(request.clone());
        let _listed = Finally(|| turns.requests.borrow_mut().retain(|r| !Rc::ptr_eq(r, &request)));
        let withdrawal = async {
            while !request.is_withdrawn.get() {
                request.withdrawn.next().await;
            }
        };
        // The withdrawal is looked at first, so nothing is granted after it.
        match select(pin!(withdrawal), pin!(waits)).await {
            Either::Left(_) => {
                turns.changed.announce();
                Err(refusal!(StorageRefAdd, "the request was withdrawn"))
            }
            Either::Right((result, _)) => result,
        }
    }

    /// Describes the oldest reference that is in the way, although no function is using it.
    pub(in crate::storage) fn idle_reference(&self) -> Option<String> {
        let (now, sessions) = (self.host.now(), self.turns.sessions.borrow());
        let all = sessions.iter().flat_map(|(id, held)| held.values().map(move |r| (id, r)));
        let (session, oldest) = all
            .filter(|(_, r)| {
                r.is_in_the_way && (r.granted_at + REPORT_TIME..r.expires_at).contains(&now)
            })
            .min_by(|(_, a), (_, b)| a.granted_at.total_cmp(&b.granted_at))?;
        let (age, left) = (now - oldest.granted_at, oldest.expires_at - now);
        Some(format!("session {session} took it {age:.0} s ago, and it ends in {left:.0} s"))
    }

    /// False if the turn has not come by `wait_until`.
    pub(in crate::storage) async fn add_reference(
        &self,
        session: Session,
        id: ReferenceId,
        is_read: bool,
        expires_at: Time,
        wait_until: Time,
    ) -> Result<bool> {
        let turns = &self.turns;
        turns.sessions.borrow_mut().entry(session).or_default();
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
        let reason = match turns.sessions.borrow_mut().get_mut(&session) {
            None => "the connection has ended",
            Some(references) if references.contains_key(&id) => "that id is taken",
            Some(references) => {
                references.insert(id, reference);
                return Ok(true);
            }
        };
        turns.leave(&turns.references);
        Err(refusal!(StorageRefAdd, reason))
    }

    pub(in crate::storage) fn check_reference(&self, session: Session, id: &ReferenceId) -> Result {
        let sessions = self.turns.sessions.borrow();
        let is_held = sessions.get(&session).is_some_and(|held| held.contains_key(id));
        if is_held { Ok(()) } else { Err(refusal!(StorageRefUse, NO_SUCH_REFERENCE)) }
    }

    /// Ends a reference, or withdraws the request for it.
    pub(in crate::storage) fn drop_reference(&self, session: Session, id: &ReferenceId) -> Result {
        let turns = &self.turns;
        if turns.remove(session, id).is_some() {
            turns.leave(&turns.references);
        } else if !turns.withdraw(|request| request.session == session && request.id == *id) {
            return Err(refusal!(StorageRefDel, NO_SUCH_REFERENCE));
        }
        Ok(())
    }

    /// Uses a reference up: from now on neither its timeout, nor its router, nor a lost
    /// connection ends it. The host runs the function, and gives `end_map` the number.
    pub fn begin_map(&self, session: Session, id: &ReferenceId) -> Result<u64> {
        let reference = self.turns.remove(session, id);
        let granted = reference.ok_or_else(|| refusal!(StorageRefUse, NO_SUCH_REFERENCE))?;
        // Another master's transfers take no turn here: they arrive by replication, at any moment.
        if self.is_void(&granted) {
            self.turns.leave(&self.turns.references);
            return Err(refusal!(StorageRefUse, MOVED_BEFORE));
        }
        Ok(granted.foreign_moves)
    }

    /// Like `begin_map`, but the reference stays, for more functions.
    pub fn join_map(&self, session: Session, id: &ReferenceId) -> Result<u64> {
        let sessions = self.turns.sessions.borrow();
        let reference = sessions.get(&session).and_then(|held| held.get(id));
        let granted = reference.ok_or_else(|| refusal!(StorageRefUse, NO_SUCH_REFERENCE))?;
        if self.is_void(granted) {
            return Err(refusal!(StorageRefUse, MOVED_BEFORE));
        }
        self.turns.references.holding.update(|holding| holding + 1);
        self.turns.references.streak.update(|streak| streak.saturating_add(1));
        Ok(granted.foreign_moves)
    }

    /// No transfer waits for its turn, or has had one lately.
    pub(in crate::storage) fn is_quiet(&self) -> bool {
        self.turns.moves.waiting.get() == 0 && self.turns.references.streak.get() >= QUIET_STREAK
    }

    pub fn end_map(&self, foreign_moves: u64) -> Result {
        self.turns.leave(&self.turns.references);
        if foreign_moves != self.foreign_moves() {
            let reason = "another master moved buckets while the function ran";
            return Err(refusal!(StorageRefUse, reason));
        }
        Ok(())
    }
}
