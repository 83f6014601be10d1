//! A router's calls, which follow the production [`decide`], its sessions and its map-reduce.

use std::rc::Rc;

use futures_util::future::join_all;
use vshard::bucket::BucketId;
use vshard::config::ReplicasetId;
use vshard::routing::retry::{Attempt, Failure, Next, decide};
use vshard::storage::bootstrap::bootstrap;
use vshard::storage::host::{Link, Network, Time};
use vshard::storage::map::{Granted, ReferenceOptions};
use vshard::storage::turns::{ReferenceId, order};
use vshard::storage::wait::Wait;
use vshard::storage::wire::{StorageRef, StorageUnref};
use vshard::storage::{Code, Origin, Result, Vclock};

use crate::network::Socket;
use crate::process::{Process, Storage};
use crate::scheduler::HostId;
use crate::world::{SEATS, replicaset_id, trace};

const CALL_TIMEOUT: Time = 0.5;
/// Under faults a call ends after so many, to keep a run cheap.
const MOST_ATTEMPTS: u32 = 8;

/// `None` stands for no answer in time.
fn classify<T>(answer: Option<Result<T>>) -> std::result::Result<T, Failure> {
    answer.ok_or(Failure::TimedOut)?.map_err(|error| match error.code() {
        _ if error.origin() == Origin::Here => Failure::Lost,
        Code::ReplicaIsBehind => Failure::Behind,
        Code::NonMaster => Failure::NotMaster,
        Code::WrongBucket | Code::TransferIsInProgress => Failure::WrongBucket,
        _ => Failure::Other,
    })
}

impl Process {
    /// The replicaset to try for a bucket. Trying each in turn stands for discovery.
    fn route(&self, bucket: BucketId) -> usize {
        let (edition, guess) =
            (self.edition(), *self.routes.borrow_mut().entry(bucket).or_default());
        let known = edition.replicasets().find(|&r| r >= guess).or(edition.replicasets().next());
        known.expect("a config has a replicaset")
    }

    fn any_member(&self, r: usize) -> Option<HostId> {
        self.world.choose(self.edition().members[r].iter().copied())
    }

    /// Returns the first answer that is no refusal. A read goes to any instance.
    pub async fn call<T>(
        &self,
        bucket: BucketId,
        is_write: bool,
        request: impl AsyncFn(Socket) -> Result<T>,
    ) -> Option<T> {
        let deadline = self.after(CALL_TIMEOUT);
        let may_try = |number: &u32| {
            self.now() < deadline && (*number <= MOST_ATTEMPTS || !self.world.faults.are_on.get())
        };
        for number in (1..).take_while(may_try) {
            let (r, edition) = (self.route(bucket), self.edition());
            let reader = (!is_write).then(|| self.any_member(r)).flatten();
            let failure = match self.socket(r, reader, deadline).await {
                Ok(socket) => match classify(self.by(deadline, request(socket)).await) {
                    Ok(answer) => return Some(answer),
                    Err(failure) => failure,
                },
                Err(_) => Failure::Unsent,
            };
            let is_auto = edition.fixed_masters[r].is_none();
            let decision = decide(Attempt { is_write, is_auto, failure, number });
            if decision.recheck {
                self.search_again(r);
            }
            match decision.next {
                Next::Return => break,
                Next::Reroute => _ = self.routes.borrow_mut().insert(bucket, r + 1),
                Next::Retry => {}
            }
            if !decision.pause.is_zero() {
                self.sleep(decision.pause.as_secs_f64()).await;
            }
        }
        None
    }

    /// Returns whether it was acknowledged.
    pub async fn call_write(&self, bucket: BucketId) -> bool {
        let call = self.world.ledger.borrow_mut().new_call();
        let write = async |socket: Socket| {
            socket.call(async move |storage, _| storage.host.write(bucket, call).await).await
        };
        self.call(bucket, true, write).await.is_some()
    }

    pub async fn call_read(&self, bucket: BucketId) {
        let read = async |socket: Socket| {
            socket.call(async move |storage, _| storage.host.read(bucket).await).await
        };
        self.call(bucket, false, read).await;
    }

    /// A write of the session, and at its acknowledgement a read through any router.
    pub async fn call_session_write(&self, bucket: BucketId) {
        let (world, call) = (&self.world, self.world.ledger.borrow_mut().new_call());
        let write = async |socket: Socket| {
            let (id, position) = self.position_at(&socket);
            let job =
                async move |s: Rc<Storage>, _| s.host.session_write(bucket, call, position).await;
            Ok((id, socket.call(job).await?))
        };
        if let Some((id, reached)) = self.call(bucket, true, write).await {
            world.ledger.borrow_mut().token.advance(id.as_str(), &reached);
            world.ledger.borrow_mut().acknowledged.insert(call, self.now());
            world.router().call_session_read(bucket).await;
        }
    }

    /// A router that has not heard of a move asks where the bucket was.
    pub async fn call_session_read(&self, bucket: BucketId) {
        if self.world.chance(50) {
            self.routes.borrow_mut().insert(bucket, self.world.below(self.world.groups.len()));
        }
        let began_at = self.now();
        let read = async |socket: Socket| {
            let (_, position) = self.position_at(&socket);
            socket
                .call(async move |s, _| s.host.session_read(bucket, position, began_at).await)
                .await
        };
        self.call(bucket, false, read).await;
    }

    fn position_at(&self, socket: &Socket) -> (ReplicasetId, Vclock) {
        let id = replicaset_id(socket.host() / SEATS);
        let position = self.world.ledger.borrow().token.position(id.as_str()).cloned();
        (id, position.unwrap_or_default())
    }

    /// `map_callrw`, or `map_callro` on any instances. Returns whether it succeeded.
    pub async fn map_call(&self, is_read: bool) -> bool {
        let id = ReferenceId::Number(self.world.ledger.borrow_mut().new_call().into());
        let (deadline, mut sockets) = (self.after(CALL_TIMEOUT), Vec::new());
        let outcome =
            self.by(deadline, self.map(&id, is_read, deadline, &mut sockets)).await.flatten();
        if outcome.is_none() {
            sockets.iter().for_each(|socket| socket.tell(StorageUnref { id: id.clone() }));
        }
        outcome.is_some()
    }

    /// Takes a reference in each replicaset in the order of turns, and then runs the function on all.
    async fn map(
        &self,
        id: &ReferenceId,
        is_read: bool,
        deadline: Time,
        sockets: &mut Vec<Socket>,
    ) -> Option<()> {
        let edition = self.edition();
        let (mut replicasets, mut covered): (Vec<_>, _) = (edition.replicasets().collect(), 0);
        replicasets.sort_by(|a, b| order(&replicaset_id(*a), &replicaset_id(*b)));
        for r in replicasets {
            let socket = self
                .socket(r, is_read.then(|| self.any_member(r)).flatten(), deadline)
                .await
                .ok()?;
            sockets.push(socket.clone());
            let (timeout, options) = (
                deadline - self.now(),
                Some(ReferenceOptions { may_wait: true, is_read, ..Default::default() }),
            );
            match socket.ask(StorageRef { id: id.clone(), timeout, options }).await.ok()? {
                Granted::Yes(count) | Granted::Shared { shared: count } => covered += count,
                Granted::No(_) => return None,
            }
        }
        (covered == edition.config.bucket_count).then_some(())?;
        let parts = sockets.iter().map(|socket| {
            let id = id.clone();
            socket.call(async move |storage, session| {
                let mark = storage.begin_map(session, &id)?;
                let rows = storage.host.scan().await;
                storage.end_map(mark).map(|()| rows)
            })
        });
        let parts = join_all(parts).await.into_iter().collect::<Result<Vec<_>>>().ok()?;
        let hosts = || sockets.iter().map(Socket::host).collect::<Vec<_>>();
        trace!(self.world, "router {} has mapped over hosts {:?}", self.id, hosts());
        self.world.check_map(&parts.concat());
        self.world.count(if is_read { "map-reduce reads" } else { "map-reduce calls" });
        Some(())
    }

    /// Calls `bootstrap` until the cluster has its buckets.
    pub async fn bootstrap(&self) {
        loop {
            match bootstrap(self, &self.edition().config, CALL_TIMEOUT, None).await {
                Ok(_) => return self.world.count("bootstraps"),
                Err(error) if error.code() == Code::NonEmpty && error.origin() == Origin::Here => {
                    return;
                }
                Err(_) => self.sleep(self.world.up_to(CALL_TIMEOUT)).await,
            }
        }
    }
}
