//! A router's single calls, which follow the production [`decide`], and its sessions. Map-reduce
//! and batches are the shipped code, on the routes and the choice of instances that are here.

use std::collections::BTreeMap;
use std::rc::Rc;

use vshard::bucket::BucketId;
use vshard::config::{InstanceId, ReplicasetId};
use vshard::protocol::error::{Code, Error, Origin, Result};
use vshard::protocol::network::Task;
use vshard::protocol::time::{Instant, seconds};
use vshard::protocol::vclock::Vclock;
use vshard::router::bootstrap::bootstrap;
use vshard::router::{Cluster, Mode, Peer};
use vshard::routing::retry::{Attempt, Failure, Next, decide};
use vshard::storage::host::Tasks;

use crate::network::Socket;
use crate::process::{Process, Storage};
use crate::scheduler::{HostId, MS, Time};
use crate::world::{SEATS, instance_id, number, replicaset_id};

pub const CALL_TIMEOUT: Time = 0.5;
/// Under faults a call ends after so many, to keep a run cheap.
const MOST_ATTEMPTS: u32 = 8;
/// A read gives an instance this part of its time to accept a connection, then tries another.
const CONNECT_SHARE: f64 = 0.25;

pub fn failure_of(error: &Error) -> Failure {
    match error.code() {
        _ if error.origin() == Origin::Here => Failure::Lost,
        Code::OutcomeUnknown => Failure::Lost,
        Code::ReplicaIsBehind => Failure::Behind,
        Code::NonMaster => Failure::NotMaster,
        Code::StorageIsDisabled => Failure::Unavailable,
        Code::WrongBucket | Code::TransferIsInProgress => Failure::WrongBucket,
        _ => Failure::Other,
    }
}

/// `None` stands for no answer in time.
fn classify<T>(answer: Option<Result<T>>) -> std::result::Result<T, Failure> {
    answer.ok_or(Failure::TimedOut)?.map_err(|error| failure_of(&error))
}

impl Process {
    /// The replicaset to try for a bucket. Trying each in turn stands for discovery.
    pub fn route(&self, bucket: BucketId) -> usize {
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
        self.pursue(bucket, is_write, false, self.after(CALL_TIMEOUT), request).await
    }

    pub async fn pursue<T>(
        &self,
        bucket: BucketId,
        is_write: bool,
        has_receipt: bool,
        deadline: Time,
        request: impl AsyncFn(Socket) -> Result<T>,
    ) -> Option<T> {
        let is_thrifty = || !has_receipt && self.world.faults.are_on.get();
        let may_try =
            |number: &u32| self.now() < deadline && (*number <= MOST_ATTEMPTS || !is_thrifty());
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
            let decision = decide(Attempt { is_write, is_auto, has_receipt, failure, number });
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

    /// Calls `bootstrap` until the cluster has its buckets.
    pub async fn bootstrap(&self) {
        loop {
            match bootstrap(self, &self.edition().config, seconds(CALL_TIMEOUT), None).await {
                Ok(_) => return self.world.count("bootstraps"),
                Err(error) if error.code() == Code::NonEmpty && error.origin() == Origin::Here => {
                    return;
                }
                Err(_) => self.sleep(self.world.up_to(CALL_TIMEOUT)).await,
            }
        }
    }
}

impl Cluster for Process {
    type Network = Self;

    fn network(&self) -> &Self {
        self
    }

    fn spawn(&self, name: &'static str, task: Task) {
        Tasks::spawn(self, name, task);
    }

    fn bucket_count(&self) -> u32 {
        self.edition().config.bucket_count
    }

    fn replicasets(&self) -> Result<Vec<ReplicasetId>> {
        Ok(self.edition().replicasets().map(replicaset_id).collect())
    }

    /// A read that has no preference for the master goes to any instance.
    async fn link(
        &self,
        replicaset: &ReplicasetId,
        mode: Mode,
        tried: &mut Vec<InstanceId>,
        deadline: Instant,
    ) -> Result<Peer<Socket>> {
        let (r, deadline) = (number(replicaset.as_str()), deadline.as_secs());
        let link = loop {
            let members = self.edition().members[r].clone();
            if mode.is_write || members.is_empty() {
                break self.socket(r, None, deadline).await?;
            }
            let is_new = |host: &HostId| !tried.contains(&instance_id(*host));
            let master = self.master(r).filter(|_| mode.prefers_master).filter(is_new);
            let Some(host) = master.or(self.world.choose(members.into_iter().filter(is_new)))
            else {
                tried.clear();
                continue;
            };
            let patience = self.after((deadline - self.now()) * CONNECT_SHARE + MS);
            match self.socket(r, Some(host), patience.min(deadline)).await {
                Err(_) if self.now() < deadline => tried.push(instance_id(host)),
                result => break result?,
            }
        };
        let is_replica = !mode.is_write && self.master(r) != Some(link.host());
        let is_auto = self.edition().fixed_masters[r].is_none();
        Ok(Peer { link, is_replica, is_auto, is_ours: true })
    }

    async fn await_news(&self, _: &ReplicasetId, until: Instant) {
        self.by(until.as_secs(), self.news.next()).await;
    }

    fn note_timeout(&self, _: &Socket) {}

    async fn locate(
        &self,
        buckets: &[BucketId],
        _: bool,
        _: Instant,
    ) -> Result<BTreeMap<ReplicasetId, Vec<BucketId>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &bucket in buckets {
            groups.entry(replicaset_id(self.route(bucket))).or_default().push(bucket);
        }
        Ok(groups)
    }

    fn set_routes(&self, routes: &[(BucketId, Option<ReplicasetId>)]) {
        for (bucket, to) in routes {
            let guess = to.as_ref().map_or(self.route(*bucket) + 1, |id| number(id.as_str()));
            self.routes.borrow_mut().insert(*bucket, guess);
        }
    }

    fn failure_of(&self, error: &Error) -> Failure {
        failure_of(error)
    }

    fn reply_timeout(&self) -> Error {
        Error::timeout("no reply has come")
    }
}
