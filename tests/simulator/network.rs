//! Connections between hosts. As over TCP, messages keep their order, a partition delays them,
//! and only a reset loses them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};

use futures_util::future::select;
use vshard::config::{InstanceId, ReplicasetId};
use vshard::protocol::error::{Code, Error, Origin, Result};
use vshard::protocol::network::{Kind, Level, Link, Network, Session};
use vshard::protocol::time::Instant;
use vshard::protocol::wait::{Signal, Wait};
use vshard::protocol::wire::{Command, TransferRows};

use crate::leases::Writer;
use crate::process::{Memory, Process, Storage};
use crate::scheduler::{HostId, TICK, Time};
use crate::world::{SEATS, World, instance_id, number, trace};

/// The way between two hosts.
#[derive(Clone, Copy, Default)]
pub struct Path {
    pub stalled_until: Time,
    /// Replication has lost its connection, and makes another then.
    pub resumes_at: Time,
    /// While it is stalled, a firewall refuses connections on it until then.
    pub rejects_until: Time,
}

#[derive(Default)]
pub struct Wires {
    paths: RefCell<BTreeMap<(HostId, HostId), Path>>,
    last_session: Cell<Session>,
    /// A host has started, or a fault has ended.
    pub repaired: Signal,
    /// Requests that the shipped protocols have sent.
    pub requests: Cell<u64>,
}

pub struct Connection {
    from: HostId,
    to: HostId,
    session: Session,
    server: Weak<Memory>,
    kind: Cell<Option<Kind>>,
    broken_at: Cell<Option<Time>>,
    /// Once it is broken: requests that arrive by then are still read, and run.
    read_until: Cell<Time>,
    is_probing: Cell<bool>,
    is_silent: Cell<bool>,
    last_request_at: Cell<Time>,
    last_reply_at: Cell<Time>,
    replies: RefCell<Vec<Weak<Reply>>>,
    writer: Rc<Writer>,
}

#[derive(Default)]
struct Reply {
    arrives_at: Cell<Option<Time>>,
    waker: Cell<Option<Waker>>,
}

#[derive(Clone)]
pub struct Socket {
    world: Rc<World>,
    connection: Rc<Connection>,
}

/// An error of Tarantool's or of the connection's.
pub fn failure(reason: &str) -> Error {
    Error::Host { code: Code::Other, bucket_id: None, original: Rc::new(reason.to_owned()) }
}

impl World {
    pub fn path(&self, a: HostId, b: HostId) -> Path {
        self.wires.paths.borrow().get(&(a.min(b), a.max(b))).copied().unwrap_or_default()
    }

    pub fn edit_path(&self, a: HostId, b: HostId, edit: impl FnOnce(&mut Path)) {
        edit(self.wires.paths.borrow_mut().entry((a.min(b), a.max(b))).or_default());
    }

    /// From when on messages pass between two hosts.
    pub fn passable_at(&self, a: HostId, b: HostId) -> Time {
        if a == b {
            return self.now();
        }
        let isolated = |host: HostId| self.machines[host].isolated_until.get();
        self.now().max(self.path(a, b).stalled_until).max(isolated(a)).max(isolated(b))
    }

    /// From when on `to` answers `from`, if it is up.
    pub fn answers_at(&self, from: HostId, to: HostId) -> Time {
        self.passable_at(from, to).max(self.scheduler.frozen_until[to].get())
    }

    pub fn is_in_reach(&self, from: HostId, to: HostId) -> bool {
        self.is_up(to) && self.answers_at(from, to) <= self.now()
    }

    pub fn is_rejected(&self, a: HostId, b: HostId) -> bool {
        self.path(a, b).rejects_until > self.now()
    }

    /// An instance that is stopping keeps its connections, and accepts no more.
    pub fn refuses(&self, from: HostId, to: HostId) -> bool {
        let is_connected =
            || self.process(from).is_some_and(|p| p.connections.borrow().contains_key(&to));
        self.is_rejected(from, to) || self.is_stopping(to) && !is_connected()
    }

    /// When a message that leaves now arrives, behind the one that arrives at `last`.
    fn arrival(&self, from: HostId, to: HostId, last: &Cell<Time>) -> Time {
        last.set((self.passable_at(from, to) + self.delay()).max(last.get() + TICK));
        last.get()
    }

    /// Breaks the connection that `from` has made to `to`.
    pub fn disconnect(&self, from: HostId, to: HostId) {
        let connection = self.process(from).and_then(|p| p.connections.borrow_mut().remove(&to));
        let Some(connection) = connection else { return };
        connection.broken_at.set(Some(self.now()));
        let in_flight = (connection.last_request_at.get() - self.now()).max(0.0);
        connection.read_until.set(self.now() + self.up_to(2.0 * in_flight).min(in_flight));
        let replies = connection.replies.take().into_iter().filter_map(|reply| reply.upgrade());
        replies.filter_map(|reply| reply.waker.take()).for_each(Waker::wake);
        if let Some(server) = connection.server.upgrade().map(Process) {
            let noticed_at = connection.read_until.get().max(self.passable_at(from, to));
            let session = connection.session;
            server.spawn_at(noticed_at + self.delay(), async move |server| {
                server.storage().end_session(session);
            });
        }
    }
}

impl Socket {
    pub fn host(&self) -> HostId {
        self.connection.to
    }

    pub fn is_broken(&self) -> bool {
        self.connection.broken_at.get().is_some()
    }

    pub fn writer(&self) -> Rc<Writer> {
        self.connection.writer.clone()
    }

    /// Runs `handler` at the other end, where it goes on when the caller has given up.
    pub fn call<T: 'static, F: AsyncFnOnce(Rc<Storage>, Session) -> Result<T> + 'static>(
        &self,
        handler: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let Self { world, connection } = self.clone();
        let (reply, answer) = (Rc::new(Reply::default()), Rc::new(Cell::new(None)));
        let is_open = connection.broken_at.get().is_none();
        if let Some(server) = connection.server.upgrade().map(Process).filter(|_| is_open) {
            let mut replies = connection.replies.borrow_mut();
            replies.retain(|reply| reply.strong_count() > 0);
            replies.push(Rc::downgrade(&reply));
            let (from, to) = (connection.from, connection.to);
            let arrival = world.arrival(from, to, &connection.last_request_at);
            let (connection, reply, answer) = (connection.clone(), reply.clone(), answer.clone());
            server.spawn_at(arrival, async move |server| {
                if connection.broken_at.get().is_some() && arrival > connection.read_until.get() {
                    return;
                }
                let result = handler(server.storage(), connection.session).await;
                answer.set(Some(result.map_err(|error| error.from_peer(Origin::Refused))));
                let arrival = server.world.arrival(to, from, &connection.last_reply_at);
                reply.arrives_at.set(Some(arrival));
                if connection.broken_at.get().is_none()
                    && let Some(waker) = reply.waker.take()
                {
                    server.world.scheduler.wake_at(arrival, waker.clone());
                    reply.waker.set(Some(waker));
                }
            });
        }
        let mut is_first_poll = true;
        std::future::poll_fn(move |context| {
            let (broken_at, arrives_at) = (connection.broken_at.get(), reply.arrives_at.get());
            if arrives_at.is_some_and(|time| time <= broken_at.unwrap_or(world.now())) {
                return Poll::Ready(answer.take().expect("a reply is read once"));
            } else if broken_at.is_some() {
                return Poll::Ready(Err(failure("the connection is lost")));
            }
            reply.waker.set(Some(context.waker().clone()));
            if let Some(time) = arrives_at.filter(|_| is_first_poll) {
                world.scheduler.wake_at(time, context.waker().clone());
            }
            is_first_poll = false;
            Poll::Pending
        })
    }
}

impl Link for Socket {
    fn instance(&self) -> InstanceId {
        instance_id(self.connection.to)
    }

    fn label(&self) -> String {
        self.instance().as_str().to_owned()
    }

    fn kind(&self) -> Option<Kind> {
        self.connection.kind.get()
    }

    fn set_kind(&self, kind: Kind) {
        self.connection.kind.set(Some(kind));
    }

    fn probe(&self) -> bool {
        let (world, Connection { from, to, .. }) = (&self.world, &*self.connection);
        let deadline = world.now() + world.newest().config.failover.ping_timeout;
        if world.answers_at(*from, *to) > deadline
            && !self.connection.is_probing.replace(true)
            && let Some(client) = world.process(*from)
        {
            let connection = self.connection.clone();
            client.spawn_at(deadline, async move |client| {
                if connection.broken_at.get().is_none() {
                    connection.is_silent.set(true);
                    client.world.disconnect(connection.from, connection.to);
                }
            });
        }
        self.connection.is_silent.get()
    }

    fn ask<C: Command>(&self, command: C) -> impl Future<Output = Result<C::Answer>> + 'static {
        let (world, from) = (&self.world, self.connection.from);
        world.wires.requests.update(|requests| requests + 1);
        let vanishes =
            C::NAME == TransferRows::NAME && world.misfortune(world.faults.lost_chunk_percent);
        self.call(async move |storage, session| {
            let (world, to) = (&storage.host.world, storage.host.id);
            if vanishes {
                trace!(world, "a chunk from host {from} to host {to} vanishes");
                return Ok(serde_json::from_value(true.into()).expect("the answer is a boolean"));
            }
            trace!(world, "  host {from} asks host {to}: {command:?}");
            let is_step = C::NAME.starts_with("transfer_") || C::NAME.starts_with("switchover_");
            if is_step {
                world.tempt_fate(to);
            }
            let answer = crate::dispatch::serve(storage.clone(), command, session).await;
            let shown = || answer.as_ref().map_err(|error| storage.host.describe(error));
            trace!(world, "  host {to} answers host {from}'s {}: {:?}", C::NAME, shown());
            if is_step && world.misfortune(world.faults.lost_answer_percent) {
                trace!(world, "FAULT: the connection breaks before that answer arrives");
                world.groups[to / SEATS].has_been_split.set(true);
                world.disconnect(from, to);
            }
            answer
        })
    }

    fn tell<C: Command>(&self, command: C) {
        // The tasks of a process that has crashed are dropped, and must say nothing then.
        if self.world.is_up(self.connection.from) {
            drop(self.ask(command));
        }
    }
}

impl Process {
    pub fn open_connection(&self, server: &Process) {
        if self.world.refuses(self.id, server.id) {
            return;
        }
        let session = &self.world.wires.last_session;
        session.update(|session| session + 1);
        self.connections.borrow_mut().entry(server.id).or_insert_with(|| {
            Rc::new(Connection {
                from: self.id,
                to: server.id,
                session: session.get(),
                server: Rc::downgrade(&server.0),
                kind: Cell::default(),
                broken_at: Cell::default(),
                read_until: Cell::default(),
                is_probing: Cell::default(),
                is_silent: Cell::default(),
                last_request_at: Cell::default(),
                last_reply_at: Cell::default(),
                replies: RefCell::default(),
                writer: Rc::default(),
            })
        });
    }

    /// An open connection to an instance, by default to the master.
    pub async fn socket(&self, r: usize, host: Option<HostId>, deadline: Time) -> Result<Socket> {
        let world = &self.world;
        loop {
            let edition = self.edition();
            if edition.members[r].is_empty() {
                return Err(Error::NoSuchReplicaset { replicaset: crate::world::replicaset_id(r) });
            } else if host.is_some_and(|host| !edition.members[r].contains(&host)) {
                return Err(Error::plain("the config has no such instance"));
            }
            let target = host.or_else(|| self.master(r));
            if let Some(connection) =
                target.and_then(|t| self.connections.borrow().get(&t).cloned())
            {
                return Ok(Socket { world: world.clone(), connection });
            } else if self.now() >= deadline {
                return Err(Error::UnreachableReplica {
                    replica: String::new(),
                    reason: String::new(),
                });
            }
            let accepts =
                |&to: &HostId| world.is_in_reach(self.id, to) && !world.refuses(self.id, to);
            if let Some(target) = target.filter(accepts) {
                self.sleep(world.delay()).await;
                world.process(target).inspect(|server| self.open_connection(server));
            } else {
                let (news, repair) = (pin!(self.news.next()), pin!(world.wires.repaired.next()));
                self.by(deadline, select(news, repair)).await;
            }
        }
    }
}

/// The model counts in plain seconds, so these stand in front of the protocols' methods.
impl Process {
    pub fn now(&self) -> Time {
        self.world.now()
    }

    pub fn after(&self, length: Time) -> Time {
        self.now() + length.max(0.0)
    }

    pub async fn sleep(&self, length: Time) {
        self.world.scheduler.sleep_until(self.after(length)).await;
    }

    pub async fn by<T>(&self, deadline: Time, work: impl Future<Output = T>) -> Option<T> {
        Wait::by(self, Instant::at(deadline), work).await
    }
}

impl Network for Process {
    type Link = Socket;

    fn now(&self) -> Instant {
        Instant::at(self.world.now())
    }

    async fn sleep_until(&self, time: Instant) {
        self.world.scheduler.sleep_until(time.as_secs()).await;
    }

    async fn connect(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<Socket> {
        let host = instance.map(|id| number(id.as_str()));
        if self.world.storage(self.id).is_some() {
            self.note_use(number(replicaset.as_str()));
        }
        self.socket(number(replicaset.as_str()), host, deadline.as_secs()).await
    }

    fn recheck(&self, replicaset: &ReplicasetId) {
        self.search_again(number(replicaset.as_str()));
    }

    /// Only a trace has a reader for it.
    fn describe(&self, error: &Error) -> String {
        if !self.world.is_traced {
            return String::new();
        }
        match error.cause() {
            Error::Host { original, .. } => original.downcast_ref().cloned().unwrap_or_default(),
            error => format!("{error:?}").replace('"', "'"),
        }
    }

    fn log(&self, _: Level, format: &'static str, subjects: &[&dyn Display]) {
        let fill =
            |text: String, subject: &&dyn Display| text.replacen("%s", &subject.to_string(), 1);
        trace!(self.world, "host {} logs: {}", self.id, subjects.iter().fold(format.into(), fill));
    }
}
