//! One map-reduce call: its attempts, and the steps of each.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::references::{Answer, PendingAnswer, References, Target};
use super::remedy::{Remedy, Setback, Situation, remedy};
use super::sharing::{SHARING_TIME, Sharing, Start};
use crate::bucket::{BucketId, may_be_all};
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Code, Error};
use crate::protocol::network::{Link, Network};
use crate::protocol::peers::Peers;
use crate::protocol::time::Instant;
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{Census, Info, ReferenceOptions, turn_order};
use crate::router::{Cluster, Failed, LinkOf, Mode, Peer};
use crate::routing::retry::{self, Failure};

/// A replica gets this part of the time to answer, and then another instance is asked.
const REPLICA_SHARE: f64 = 0.25;
/// A call that waits for a reference looks this often at the masters whose references it holds.
const HOLDING_PAUSE: Duration = Duration::from_millis(100);

pub struct Request {
    pub mode: Mode,
    /// Distinct. Absent if the call covers all.
    pub buckets: Option<Vec<BucketId>>,
    pub deadline: Instant,
}

/// The user's function with its arguments.
#[allow(async_fn_in_trait)]
pub trait Function<L> {
    type Results;

    /// Sends it to every target before the first yield, and waits for the results in their order,
    /// until the call's deadline. It gives the rest up at the first failure.
    async fn run(&self, references: &References<L>) -> Result<Self::Results, RunError>;
}

pub struct RunError {
    /// The index of the target. Absent if the host itself has failed.
    pub target: Option<usize>,
    pub cause: Failed,
}

#[derive(Clone, Debug)]
pub struct MapError {
    pub error: Error,
    /// Where it came from, if from one.
    pub replicaset: Option<ReplicasetId>,
}

/// Why an attempt has ended with no results.
enum Stop {
    StartOver,
    Fail(MapError),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(MapError { error, replicaset: None })
    }
}

struct Call<'a, C: Cluster> {
    cluster: &'a C,
    sharing: &'a Rc<Sharing<LinkOf<C>>>,
    request: &'a Request,
    prefers_master: bool,
    tried: BTreeMap<ReplicasetId, Vec<InstanceId>>,
    /// The last setback, which explains a timeout.
    cause: Option<MapError>,
    /// The last counts of buckets that did not add up, if masters gave them all.
    wrong_counts: Option<Vec<(InstanceId, u32)>>,
}

/// Dropping the future drops the call's references.
pub async fn map_reduce<C: Cluster, F: Function<LinkOf<C>>>(
    cluster: &C,
    sharing: &Rc<Sharing<LinkOf<C>>>,
    request: &Request,
    function: &F,
    mut start: Start<LinkOf<C>>,
) -> Result<F::Results, MapError> {
    let mut call = Call {
        cluster,
        sharing,
        request,
        prefers_master: false,
        tried: BTreeMap::new(),
        cause: None,
        wrong_counts: None,
    };
    let (network, mut attempts) = (cluster.network(), 0);
    // A host may have sent the function under the references that it joined, and is owed its end.
    while network.now() < request.deadline || matches!(start, Start::Join(_)) {
        match call.attempt(function, std::mem::replace(&mut start, Start::Alone)).await {
            Ok(results) => return Ok(results),
            Err(Stop::Fail(error)) => return Err(error),
            Err(Stop::StartOver) => attempts += 1,
        }
        network.sleep(retry::pause(retry::Next::Retry, attempts)).await;
    }
    Err(match call.cause {
        Some(cause) => MapError { error: Error::timeout(network.describe(&cause.error)), ..cause },
        None => MapError { error: Error::Timeout { reason: None }, replicaset: None },
    })
}

impl<C: Cluster> Call<'_, C> {
    async fn attempt<F: Function<LinkOf<C>>>(
        &mut self,
        function: &F,
        start: Start<LinkOf<C>>,
    ) -> Result<F::Results, Stop> {
        let (sharing, Request { mode, deadline, .. }) = (self.sharing, self.request);
        let references = match &start {
            Start::Join(references) => references.clone(),
            Start::Alone | Start::Offer => {
                let targets = self.choose_targets().await?;
                Rc::new(References { id: sharing.new_id(), targets, is_shared: Cell::new(false) })
            }
        };
        let has_succeeded = Cell::new(false);
        let _release = Finally(|| {
            if !has_succeeded.get() {
                sharing.release(*mode, &references);
            }
        });
        if !matches!(start, Start::Join(_)) {
            self.take_references(&references, matches!(start, Start::Offer)).await?;
            if references.is_shared.get() {
                sharing.offer(self.cluster, *mode, references.clone(), *deadline);
            }
        }
        let outcome = function.run(&references).await;
        has_succeeded.set(outcome.is_ok());
        outcome.map_err(|RunError { target, cause }| {
            let Some(index) = target else { return cause.error.into() };
            if !references.is_shared.get() {
                references.targets[..index].iter().for_each(Target::forget_reference);
            }
            let setback = match cause.error.code() {
                Code::StorageRefUse => Setback::Voided,
                _ => Setback::NoResult(cause.failure),
            };
            self.recover(setback, &references.targets[index], cause.error)
        })
    }

    async fn choose_targets(&mut self) -> Result<Vec<Target<LinkOf<C>>>, Stop> {
        let Request { mode, buckets, deadline } = self.request;
        let mut parts: Vec<_> = match buckets {
            None => self.cluster.replicasets()?.into_iter().map(|id| (id, None)).collect(),
            Some(buckets) => {
                let groups = self.cluster.locate(buckets, mode.is_write, *deadline).await?;
                groups.into_iter().map(|(id, buckets)| (id, Some(buckets))).collect()
            }
        };
        parts.sort_by(|(one, _), (other, _)| turn_order(one, other));
        let mut targets = Vec::with_capacity(parts.len());
        for (replicaset, buckets) in parts {
            let peer = self.choose_peer(&replicaset).await.map_err(|error| {
                let error = match error.code() {
                    Code::Plain => Error::timeout(self.cluster.network().describe(&error)),
                    _ => error,
                };
                Stop::Fail(MapError { error, replicaset: Some(replicaset.clone()) })
            })?;
            targets.push(Target::new(replicaset, peer, buckets));
        }
        Ok(targets)
    }

    async fn choose_peer(&mut self, replicaset: &ReplicasetId) -> Result<Peer<LinkOf<C>>, Error> {
        let Request { mode, deadline, .. } = *self.request;
        if !mode.is_write {
            let mode = Mode { prefers_master: self.prefers_master, needs_reads: true, ..mode };
            let tried = self.tried.entry(replicaset.clone()).or_default();
            let peer = self.cluster.link(replicaset, mode, tried, deadline).await?;
            // Upstream's replica cannot tell whether its reference has held.
            if peer.is_ours {
                return Ok(peer);
            }
        }
        let to_master = Mode { is_write: true, ..Mode::default() };
        self.cluster.link(replicaset, to_master, &mut Vec::new(), deadline).await
    }

    /// All are asked for at once. If one is not free, the rest are taken one by one in the order
    /// in which transfers take their turns, so that neither waits for the other in a circle.
    async fn take_references(
        &mut self,
        references: &References<LinkOf<C>>,
        would_share: bool,
    ) -> Result<(), Stop> {
        let ask = |index| self.ask(references, index, false, would_share);
        let mut pending = (0..references.targets.len()).map(ask).collect::<Vec<_>>().into_iter();
        let (mut counts, mut is_placed, mut is_shared) = (Vec::new(), true, would_share);
        let mut digests = Vec::new();
        for (index, target) in references.targets.iter().enumerate() {
            let mut asked = (pending.next())
                .unwrap_or_else(|| self.ask(references, index, !target.peer.is_replica, false));
            loop {
                match self.await_answer(references, index, asked).await? {
                    Answer::Busy => target.forget_reference(),
                    Answer::Count { census, is_shared: has_agreed } => {
                        let (count, digest) = match census {
                            Census::Count(count) => (count, None),
                            Census::Digested { count, digest } => (count, Some(digest)),
                        };
                        digests.push(digest);
                        is_shared &= has_agreed;
                        break counts.push(count);
                    }
                    Answer::Moved(moved) if moved.is_empty() => break,
                    Answer::Moved(moved) => {
                        let routes: Vec<_> = moved.into_iter().map(|m| (m.id, m.dst)).collect();
                        is_placed = false;
                        break self.cluster.set_routes(&routes);
                    }
                }
                if remedy(Setback::Busy, self.situation(target)) != Remedy::Wait {
                    let text = format!("buckets are moving on {}", target.peer.link.label());
                    return Err(self.recover(Setback::Busy, target, Error::plain(text)));
                }
                pending = Vec::new().into_iter();
                references.release_from(index);
                asked = self.ask(references, index, true, false);
            }
        }
        let covered: i64 = counts.iter().copied().map(i64::from).sum();
        let missing = i64::from(self.cluster.bucket_count()) - covered;
        if !is_placed {
            self.use_masters();
            return Err(Stop::StartOver);
        } else if self.request.buckets.is_none() && missing != 0 {
            references.release_from(0);
            let error = Error::UnknownBuckets { not_discovered_cnt: missing };
            return Err(self.judge_counts(&references.targets, counts, error).await);
        } else if self.request.buckets.is_none()
            && !may_be_all(digests, self.cluster.bucket_count())
        {
            // A replicaset was restored, or two have swapped buckets unknown to one of these.
            references.release_from(0);
            let error = Error::plain(
                "the instances show some buckets twice, and others not at all: run `vshard doctor`",
            );
            return Err(self.judge_counts(&references.targets, counts, error).await);
        }
        references.is_shared.set(is_shared);
        Ok(())
    }

    /// Requests one reference. Returns the wait for the answer, and when to give that up.
    fn ask(
        &self,
        references: &References<LinkOf<C>>,
        index: usize,
        may_wait: bool,
        would_share: bool,
    ) -> (PendingAnswer, Instant) {
        let (now, Request { mode, deadline, .. }) = (self.cluster.network().now(), self.request);
        let timeout = *deadline - now + if would_share { SHARING_TIME } else { Duration::ZERO };
        let is_read = !mode.is_write;
        let options = ReferenceOptions { may_wait, is_read, would_share, wants_digest: true };
        let is_replica = references.targets[index].peer.is_replica;
        let until =
            if is_replica { now + (*deadline - now).mul_f64(REPLICA_SHARE) } else { *deadline };
        (references.request(index, timeout, options), until)
    }

    async fn await_answer(
        &mut self,
        references: &References<LinkOf<C>>,
        index: usize,
        (mut answer, until): (PendingAnswer, Instant),
    ) -> Result<Answer, Stop> {
        let (network, target) = (self.cluster.network(), &references.targets[index]);
        let outcome = loop {
            let outcome = network.by(until.min(network.after(HOLDING_PAUSE)), &mut answer).await;
            if outcome.is_some() || network.now() >= until {
                break outcome;
            }
            self.check_held(&references.targets[..index]).await?;
        };
        let (failure, error) = match outcome {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) => (self.cluster.failure_of(&error), error),
            None => {
                target.peer.link.probe();
                if target.peer.is_replica {
                    self.cluster.note_timeout(&target.peer.link);
                }
                (Failure::TimedOut, self.cluster.reply_timeout())
            }
        };
        Err(self.recover(Setback::NoReference(failure), target, error))
    }

    /// A master that hands over waits for its references, and meanwhile nobody can settle a
    /// transfer with its replicaset. A later reference may be waiting for just that, so the call
    /// gives way.
    async fn check_held(&mut self, held: &[Target<LinkOf<C>>]) -> Result<(), Stop> {
        let network = self.cluster.network();
        let deadline = self.request.deadline.min(network.after(HOLDING_PAUSE));
        let has_stepped_down = async |target: &Target<_>| {
            let ask = || network.ask(&target.peer.link, deadline, Info { options: None });
            let may_hand_over = target.peer.is_auto && !target.peer.is_replica;
            may_hand_over && ask().await.is_ok_and(|brief| !brief.is_master)
        };
        let answers = join_all(held.iter().map(has_stepped_down)).await;
        let Some((target, _)) = held.iter().zip(answers).find(|(_, has)| *has) else {
            return Ok(());
        };
        let error = Error::plain(format!("{} is no longer master", target.peer.link.label()));
        Err(self.recover(Setback::NoReference(Failure::NotMaster), target, error))
    }

    /// Counts that do not add up are the cluster's own only if masters gave them, and stayed
    /// masters: a bucket can move between two grants if either instance holds no transfer back.
    /// The router may be late with the news of a new master, so the instances are asked, and the
    /// call fails only once those that say they are masters have given the same counts twice.
    async fn judge_counts(
        &mut self,
        targets: &[Target<LinkOf<C>>],
        counts: Vec<u32>,
        error: Error,
    ) -> Stop {
        let (network, deadline) = (self.cluster.network(), self.request.deadline);
        let earlier = self.wrong_counts.take();
        self.cause = Some(MapError { error: error.clone(), replicaset: None });
        self.use_masters();
        if targets.iter().any(|target| target.peer.is_replica) {
            return Stop::StartOver;
        }
        let is_master = async |target: &Target<_>| {
            let brief = network.ask(&target.peer.link, deadline, Info { options: None }).await;
            brief.is_ok_and(|brief| brief.is_master)
        };
        let roles = join_all(targets.iter().map(is_master)).await;
        for (target, _) in targets.iter().zip(&roles).filter(|(_, is_master)| !**is_master) {
            network.recheck(&target.replicaset);
            self.pass_over(target);
        }
        let instances = targets.iter().map(|target| target.peer.link.instance());
        self.wrong_counts = (!roles.contains(&false)).then(|| instances.zip(counts).collect());
        if earlier.is_some() && earlier == self.wrong_counts {
            error.into()
        } else {
            Stop::StartOver
        }
    }

    fn situation(&self, target: &Target<LinkOf<C>>) -> Situation {
        let Peer { is_replica, is_auto, .. } = target.peer;
        Situation { is_write: self.request.mode.is_write, is_replica, is_auto }
    }

    /// Ends the attempt, and applies the remedy for its setback.
    fn recover(&mut self, setback: Setback, target: &Target<LinkOf<C>>, error: Error) -> Stop {
        let cause = MapError { error, replicaset: Some(target.replicaset.clone()) };
        match remedy(setback, self.situation(target)) {
            Remedy::Fail => return Stop::Fail(cause),
            Remedy::UseMasters => self.use_masters(),
            Remedy::PassOver => self.pass_over(target),
            Remedy::Wait => {}
        }
        if matches!(setback, Setback::NoReference(_) | Setback::NoResult(_)) {
            self.cluster.network().recheck(&target.replicaset);
        }
        self.cause = Some(cause);
        Stop::StartOver
    }

    fn use_masters(&mut self) {
        self.prefers_master = true;
        self.tried.clear();
    }

    fn pass_over(&mut self, target: &Target<LinkOf<C>>) {
        let tried = self.tried.entry(target.replicaset.clone()).or_default();
        let instance = target.peer.link.instance();
        if !tried.contains(&instance) {
            tried.push(instance);
        }
    }
}
