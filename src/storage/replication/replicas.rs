//! The other instances of this replicaset: waits until they have what this one has written, and
//! gives the answers that such waits need. Ours are asked; upstream's are read off replication.

use std::collections::BTreeSet;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join_all, select};
use futures_util::stream::FuturesUnordered;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::InstanceId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{
    BucketTestGc, BucketTestSend, Checkpoint, InUse, Position, ReplicaPosition, ReplicaWait,
    Timeout,
};
use crate::storage::context::Context;
use crate::storage::host::{Election, RecordStore, Replication, RoleControl};
use crate::storage::records::Records;
use crate::storage::replication::survivors::Survivors;
use crate::storage::role::Role;

/// A replica that applies nothing for this long is given up on. One that is behind is waited for.
const STALL_TIME: Duration = seconds(3.0);
/// One request waits at most this long at the other end.
const ROUND_TIME: Duration = seconds(0.5);
/// One that is out of reach may only be starting up, or have been tried a moment too early.
const CONNECT_TIME: Duration = seconds(1.0);
/// Replication that has lost its connection is tried again every second.
const RESUME_TIME: Duration = seconds(1.5);
/// A `sync` with less time than this still gets it for this instance's own log.
const FLUSH_TIME: Duration = seconds(0.5);
const RESUME_PAUSE: Duration = seconds(0.02);
/// Bulk writes wait for the replicas after so many chunks, for this long at most.
const PACE_CHUNKS: u32 = 16;
const PACE_TIME: Duration = seconds(1.0);

fn blame(link: &impl Link, text: &str) -> Error {
    Error::UnreachableReplica { replica: link.label(), reason: text.into() }
}

/// Keeps the replicas close behind bulk writes: their backlog takes their memory.
#[derive(Default)]
pub struct Pacer {
    chunks: std::cell::Cell<u32>,
    position: std::cell::Cell<Option<Vclock>>,
}

pub struct Replicas<H: RecordStore + Replication + RoleControl> {
    pub(super) host: H,
    pub(super) context: Rc<Context<H>>,
    pub(super) role: Rc<Role<H>>,
    pub(super) records: Rc<Records<H>>,
    pub survivors: Survivors,
}

impl<H: RecordStore + Replication + RoleControl> Replicas<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>, records: &Rc<Records<H>>) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            survivors: Survivors::default(),
        })
    }

    /// The instances that could succeed this one.
    pub fn others(&self) -> Vec<InstanceId> {
        let place = self.context.place();
        let ids = place.own().instances.keys();
        ids.filter(|id| **id != place.instance && !self.host.is_anonymous(id)).cloned().collect()
    }

    async fn link_to(&self, instance: &InstanceId, deadline: Instant) -> Result<H::Link> {
        let connect_by = deadline.min(self.host.after(CONNECT_TIME));
        let link =
            self.host.link(&self.context.place().replicaset, Some(instance), connect_by).await?;
        self.survivors.set_ours(self.survivors.are_ours() && link.kind() == Some(Kind::Ours));
        Ok(link)
    }

    /// Runs `job` on a link to each of the instances at once.
    async fn on_each<T>(
        &self,
        instances: &[InstanceId],
        deadline: Instant,
        job: impl AsyncFn(&H::Link) -> Result<T>,
    ) -> Result<Vec<T>> {
        let links = join_all(instances.iter().map(|id| self.link_to(id, deadline))).await;
        let links = links.into_iter().collect::<Result<Vec<_>>>()?;
        if instances == self.others() {
            self.survivors.set_ours(links.iter().all(|link| link.kind() == Some(Kind::Ours)));
        }
        join_all(links.iter().map(|link| job(link))).await.into_iter().collect()
    }

    /// Waits until this instance has reached a position.
    pub async fn await_own(&self, position: &Vclock, deadline: Instant) -> bool {
        while !self.host.vclock().covers(position) {
            if self.host.now() >= deadline {
                return false;
            }
            select(pin!(self.context.changed.next()), pin!(self.host.progress(deadline))).await;
        }
        true
    }

    /// A replica's side of the wait: answers with its own position.
    pub async fn answer_wait(
        &self,
        wanted: Vclock,
        master: u32,
        timeout: Duration,
    ) -> ReplicaPosition {
        let (host, deadline) = (&self.host, self.host.after(timeout.min(ROUND_TIME)));
        let is_following = host.is_following(master);
        if is_following {
            self.await_own(&wanted, deadline).await;
        }
        // What it began to write as master is not in its position yet.
        let is_final =
            host.until(&self.context.changed, deadline, || !self.records.is_writing()).await;
        let vclock = (is_following && is_final).then(|| host.vclock());
        ReplicaPosition { vclock, is_master: self.role.is_master(), term: host.term() }
    }

    /// What an instance has confirmed of `wanted`, or `None` if it receives nothing from here.
    fn confirmed(&self, instance: &InstanceId, wanted: &Vclock) -> Option<Vclock> {
        let mut streams = self.host.confirmations(instance).into_iter();
        let lagging = streams.find(|stream| stream.as_ref().is_none_or(|has| !has.covers(wanted)));
        lagging.unwrap_or_else(|| Some(wanted.clone()))
    }

    /// A replica's position, after a short wait for `wanted`.
    async fn position_of(
        &self,
        link: &H::Link,
        wanted: &Vclock,
        deadline: Instant,
    ) -> Result<ReplicaPosition> {
        let host = &self.host;
        if link.kind() != Some(Kind::Ours) {
            host.progress(deadline.min(host.after(RESUME_PAUSE))).await;
            return Ok(ReplicaPosition {
                vclock: self.confirmed(&link.instance(), wanted),
                ..ReplicaPosition::default()
            });
        }
        let answer_by = deadline.min(host.after(STALL_TIME));
        let question = ReplicaWait {
            wanted: wanted.clone(),
            master: host.number(),
            timeout: (answer_by - host.now()) / 2,
            are_ours: self.survivors.are_ours(),
        };
        let answer = host.ask(link, answer_by, question).await?;
        if answer.is_master {
            return Err(blame(link, "it says that it is master too"));
        }
        Ok(answer)
    }

    /// Waits until this instance has what a replica has. It may have been master meanwhile.
    async fn await_changes_of(&self, link: &H::Link, theirs: &Vclock, deadline: Instant) -> Result {
        if self.await_own(theirs, deadline.min(self.host.after(STALL_TIME))).await {
            return Ok(());
        }
        Err(blame(link, "it has changes that this instance does not receive"))
    }

    /// Waits until the replica has `wanted`, and this instance all that the replica has. Returns
    /// the replica's election term.
    async fn await_replica(
        &self,
        link: &H::Link,
        wanted: &Vclock,
        deadline: Instant,
    ) -> Result<Option<u64>> {
        let host = &self.host;
        let (mut progress, mut progressed_at) = (None, host.now());
        loop {
            let ReplicaPosition { vclock, term, .. } =
                self.position_of(link, wanted, deadline).await?;
            match vclock {
                Some(position) if position.covers(wanted) => {
                    return self.await_changes_of(link, &position, deadline).await.map(|()| term);
                }
                Some(position) if Some(position.sum()) != progress => {
                    (progress, progressed_at) = (Some(position.sum()), host.now());
                }
                Some(_) => {}
                None if host.now() >= deadline.min(progressed_at + RESUME_TIME) => {
                    return Err(blame(link, "its replication from this instance has stopped"));
                }
                None => host.sleep(RESUME_PAUSE).await,
            }
            if host.now() >= deadline.min(progressed_at + STALL_TIME) {
                return Err(blame(link, "it is behind, and has not caught up in time"));
            }
        }
    }

    /// Waits until each instance has all that this one has now, and then runs `job` for it.
    pub async fn await_each<T>(
        &self,
        instances: &[InstanceId],
        deadline: Instant,
        job: impl AsyncFn(&H::Link) -> Result<T>,
    ) -> Result<Vec<T>> {
        let wanted = self.host.vclock();
        let job = async |link: &H::Link| {
            self.await_replica(link, &wanted, deadline).await?;
            job(link).await
        };
        self.on_each(instances, deadline, job).await
    }

    /// The same, until a quorum has passed. An instance in a later term may have voted before it
    /// had the changes, and does not count.
    async fn await_quorum(
        &self,
        election: Election,
        deadline: Instant,
        job: impl AsyncFn(&H::Link) -> Result,
    ) -> Result {
        let (wanted, others) = (self.host.vclock(), self.others());
        let hear = async |id| {
            let link = self.link_to(id, deadline).await?;
            let term = self.await_replica(&link, &wanted, deadline).await?;
            job(&link).await.map(|()| term)
        };
        let mut answers: FuturesUnordered<_> = others.iter().map(hear).collect();
        let (mut votes, mut failure) = (1, None);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(term) => votes += usize::from(term == Some(election.term)),
                Err(error) => _ = failure.get_or_insert(error),
            }
            if votes >= election.quorum {
                return Ok(());
            }
        }
        failure.map_or(Ok(()), Err)
    }

    async fn await_replicas_and(
        &self,
        deadline: Instant,
        job: impl AsyncFn(&H::Link) -> Result,
    ) -> Result {
        match self.host.election() {
            Some(election) => self.await_quorum(election, deadline, job).await,
            None => self.await_each(&self.others(), deadline, job).await.map(drop),
        }
    }

    /// Waits until whichever instance becomes master next has all that this one has now.
    pub async fn await_replicas(&self, deadline: Instant) -> Result {
        Box::pin(self.await_replicas_and(deadline, async |_| Ok(()))).await
    }

    /// Gives the replicas that are within reach the time to get to `wanted`.
    pub async fn favour_replicas(&self, wanted: &Vclock, deadline: Instant) {
        let mut instances = self.others();
        instances.retain(|id| !self.host.is_down(id));
        let job = async |link: &H::Link| self.await_replica(link, wanted, deadline).await;
        _ = self.on_each(&instances, deadline, job).await;
    }

    /// Called for each chunk that is stored or deleted. It guards no row, so it cannot fail.
    pub async fn pace(&self, pacer: &Pacer) {
        pacer.chunks.update(|chunks| chunks.wrapping_add(1));
        if pacer.chunks.get().is_multiple_of(PACE_CHUNKS)
            && let Some(wanted) = pacer.position.replace(Some(self.host.vclock()))
        {
            self.favour_replicas(&wanted, self.host.after(PACE_TIME)).await;
        }
    }

    /// A replica's side of `settle_replicas`.
    pub async fn answer_settle(&self, ids: &[BucketId], timeout: Duration) -> Result<Position> {
        let own = &self.context.place().instance;
        if let Some(&id) = self.records.select(ids, |it| it != Some(Status::Readonly))?.first() {
            return Err(Error::WrongBucket {
                bucket_id: id,
                reason: format!("it is not locked on {own}"),
                destination: None,
            });
        }
        if let Some(&id) = self.records.drain(ids, self.host.after(timeout)).await.first() {
            return Err(Error::WrongBucket {
                bucket_id: id,
                reason: format!("a write is using it on {own}"),
                destination: None,
            });
        }
        Ok(Position { vclock: self.host.vclock() })
    }

    /// Waits until no replica can write to the locked buckets, and this instance has what they
    /// wrote: a former master may still be running a write.
    pub async fn settle_replicas(
        &self,
        ids: &[BucketId],
        timeout: Duration,
        deadline: Instant,
    ) -> Result {
        let host = &self.host;
        let settle = async |link: &H::Link| {
            let answer_by = deadline.min(host.after(timeout + STALL_TIME));
            let question = BucketTestSend { ids: ids.to_vec(), options: Timeout { timeout } };
            let theirs = match host.ask(link, answer_by, question).await? {
                Some(position) => position,
                None => host.ask(link, answer_by, Checkpoint { timeout: Duration::ZERO }).await?,
            };
            self.await_changes_of(link, &theirs.vclock, answer_by).await
        };
        self.await_replicas_and(deadline, settle).await
    }

    /// Those of the buckets that are not given up here yet, or that calls are still reading.
    pub fn in_use(&self, mut ids: Vec<BucketId>) -> Result<Vec<BucketId>> {
        let is_given_up = |it| matches!(it, None | Some(Status::Sent | Status::Garbage));
        let given_up = BTreeSet::from_iter(self.records.select(&ids, is_given_up)?);
        ids.retain(|&id| {
            let references = self.host.references(id);
            !given_up.contains(&id)
                || references.reads > 0
                || references.writes > 0
                || self.records.is_busy(id)
        });
        Ok(ids)
    }

    /// Which of some sent buckets are in use on each replica that is present.
    pub async fn ask_in_use(
        &self,
        question: BucketTestGc,
        deadline: Instant,
    ) -> Result<Vec<InUse>> {
        let ask = async |link: &H::Link| self.host.ask(link, deadline, question.clone()).await;
        let (present, _) = self.roll_call().await;
        self.await_each(&present, deadline, ask).await
    }

    /// `vshard.storage.sync`. It needs nothing of the replicas but their replication.
    pub async fn sync(&self, timeout: Duration) -> Result {
        let (others, deadline) = (self.others(), self.host.after(timeout));
        if !others.is_empty() && self.host.may_wait() {
            let flushed =
                self.host.by(self.host.after(timeout.max(FLUSH_TIME)), self.host.flush_log());
            flushed.await.ok_or_else(|| Error::Timeout { reason: None })??;
        }
        let wanted = self.host.vclock();
        for id in others {
            while !self.confirmed(&id, &wanted).is_some_and(|has| has.covers(&wanted)) {
                if self.host.now() >= deadline {
                    return Err(Error::Timeout { reason: None });
                }
                self.host.progress(deadline).await;
            }
        }
        Ok(())
    }
}
