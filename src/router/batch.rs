//! `callrw_many` and `callro_many`: many routed calls, in one request to each replicaset. The
//! requests run side by side, so a replicaset in trouble holds up no other. The calls to one
//! bucket stay together and in order, and only those that a storage has refused are sent again,
//! unless they have receipts. crud's batches are sent in the same way, with a row for a call.

use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::Deserialize;

use super::{Cluster, Failed, LinkOf, Mode, Peer};
use crate::config::ReplicasetId;
use crate::protocol::error::Error;
use crate::protocol::network::{Link, Network};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::routing::retry::{self, Attempt, Decision, Failure, Next};

/// A storage answers with what it has after this part of the time, so that the answer is in time.
const STORAGE_SHARE: f64 = 0.9;
/// Buckets with no route: how many are looked for at a time, and the pauses between two looks.
const SEARCHES_AT_ONCE: usize = 64;
const FIRST_SEARCH_PAUSE: Duration = seconds(0.002);
const LONGEST_SEARCH_PAUSE: Duration = seconds(0.05);

/// A call is known by its position in the caller's list.
pub type Position = u32;

/// Some calls, grouped by their routes. Each group keeps their order, and none is empty.
pub struct Routed<Calls> {
    pub groups: Vec<(ReplicasetId, Calls)>,
    pub unrouted: Option<Calls>,
}

/// What a storage has made of a request.
#[derive(Debug, Default, Deserialize)]
pub struct Answer {
    /// The number of calls with an error, the refused ones among them.
    pub failed: usize,
    /// The calls that it has not run. With each come all the later ones to its bucket.
    pub refused: Vec<(Position, Failure)>,
}

/// What a replicaset's statistics gain, in calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub ended: usize,
    pub failed: usize,
    pub retried: usize,
}

/// The caller's list, with the results and errors so far. A plain method never yields.
#[allow(async_fn_in_trait)]
pub trait Batch<L> {
    /// Some of the calls, in the order of the list.
    type Calls;

    fn calls_at(&self, positions: &[Position]) -> Self::Calls;
    fn count(&self, calls: &Self::Calls) -> usize;

    /// The calls that have a route lose their errors from earlier attempts.
    fn route(&self, calls: &Self::Calls) -> Result<Routed<Self::Calls>, Error>;
    /// Corrects the routes of refused calls by what their errors say.
    fn follow(&self, refused: &[Position], attempts: u32);
    /// Starts a search for the buckets of `count` calls from the index `first` on, going round.
    fn search(&self, calls: &Self::Calls, first: usize, count: usize);
    /// Has the router list the buckets of every replicaset.
    fn discover(&self);

    /// Whether that storage understands the request of [`Batch::send`].
    fn is_taken_by(&self, peer: &Peer<L>) -> bool {
        peer.is_ours
    }
    /// Sends one request, and records each call's result or error from the answer. A call whose
    /// arguments cannot be encoded fails, and leaves `calls`. Dropping the future withdraws the
    /// request, if it has not left.
    async fn send(
        &self,
        link: &L,
        calls: &mut Self::Calls,
        timeout: Duration,
    ) -> Result<Answer, Failed>;
    /// For a storage that takes no batches: makes single calls, in order within each bucket, and
    /// records how each has ended.
    async fn send_singly(&self, calls: Self::Calls);

    /// Gives that error to those of the calls that have no result.
    fn fail(&self, calls: &Self::Calls, error: &Error);
    /// Gives each call that has no error the best known reason why its bucket was not found.
    fn fail_unrouted(&self, calls: &Self::Calls);
    /// The error of a read that the instances of a replicaset have turned away until its deadline.
    fn backoff_error(&self, replicaset: &ReplicasetId, cause: &Error) -> Error;
    fn record(&self, replicaset: &ReplicasetId, counts: Counts);
}

/// Calls that are on their way together.
struct Part<Calls> {
    calls: Calls,
    /// Those made so far.
    attempts: u32,
    step: Step,
}

enum Step {
    Send(ReplicasetId),
    /// The buckets have no routes. `first` is the index of the call to go on from.
    Search {
        first: usize,
        pause: Duration,
    },
}

struct Sender<'a, C, B> {
    cluster: &'a C,
    batch: &'a B,
    mode: Mode,
    deadline: Instant,
}

/// Returns once each of the calls has ended. Dropping the future sends no more of them.
pub async fn call_many<C: Cluster, B: Batch<LinkOf<C>>>(
    cluster: &C,
    batch: &B,
    calls: B::Calls,
    mode: Mode,
    deadline: Instant,
) {
    let sender = Sender { cluster, batch, mode, deadline };
    let advance = |part| sender.advance(part);
    let mut running: FuturesUnordered<_> =
        sender.dispatch(calls, 0).into_iter().map(advance).collect();
    while let Some(parts) = running.next().await {
        running.extend(parts.into_iter().map(advance));
    }
}

impl<C: Cluster, B: Batch<LinkOf<C>>> Sender<'_, C, B> {
    /// Takes a part's step, and returns the parts that it leaves.
    async fn advance(&self, Part { calls, attempts, step }: Part<B::Calls>) -> Vec<Part<B::Calls>> {
        match step {
            Step::Send(replicaset) => self.send(&replicaset, calls, attempts).await,
            Step::Search { first, pause } => self.search(calls, attempts, first, pause).await,
        }
    }

    /// Splits calls by their routes. A search for those that have none comes last.
    fn split(&self, calls: B::Calls, attempts: u32) -> Vec<Part<B::Calls>> {
        let Routed { groups, unrouted } = self.batch.route(&calls).unwrap_or_else(|error| {
            self.batch.fail(&calls, &error);
            Routed { groups: Vec::new(), unrouted: None }
        });
        let groups = groups.into_iter().map(|(replicaset, calls)| (calls, Step::Send(replicaset)));
        let search = unrouted.map(|c| (c, Step::Search { first: 0, pause: FIRST_SEARCH_PAUSE }));
        groups.chain(search).map(|(calls, step)| Part { calls, attempts, step }).collect()
    }

    fn dispatch(&self, calls: B::Calls, attempts: u32) -> Vec<Part<B::Calls>> {
        let parts = self.split(calls, attempts);
        if let Some(Part { calls, step: Step::Search { .. }, .. }) = parts.last()
            && self.batch.count(calls) > SEARCHES_AT_ONCE
        {
            self.batch.discover();
        }
        parts
    }

    /// One look for some of the buckets. The pause grows while none is found.
    async fn search(
        &self,
        calls: B::Calls,
        attempts: u32,
        first: usize,
        pause: Duration,
    ) -> Vec<Part<B::Calls>> {
        let (network, before) = (self.cluster.network(), self.batch.count(&calls));
        if network.after(pause) >= self.deadline || self.cluster.replicasets().is_err() {
            self.batch.fail_unrouted(&calls);
            return Vec::new();
        }
        let count = before.min(SEARCHES_AT_ONCE);
        self.batch.search(&calls, first, count);
        network.sleep(pause).await;
        let mut parts = self.split(calls, attempts);
        if let Some(Part { calls, step: step @ Step::Search { .. }, .. }) = parts.last_mut() {
            let has_found = self.batch.count(calls) < before;
            let pause = if has_found { FIRST_SEARCH_PAUSE } else { pause * 2 };
            let first = (first + count) % before;
            *step = Step::Search { first, pause: pause.min(LONGEST_SEARCH_PAUSE) };
        }
        parts
    }

    /// Carries one request through its attempts in one replicaset.
    async fn send(
        &self,
        replicaset: &ReplicasetId,
        mut calls: B::Calls,
        mut attempts: u32,
    ) -> Vec<Part<B::Calls>> {
        let (cluster, network, deadline) = (self.cluster, self.cluster.network(), self.deadline);
        // A replica that is behind may go on refusing a bucket that has arrived.
        let mode = Mode { prefers_master: self.mode.prefers_master || attempts > 0, ..self.mode };
        let (mut tried, mut earlier) = (Vec::new(), None);
        let error = loop {
            let peer = match cluster.link(replicaset, mode, &mut tried, deadline).await {
                Ok(peer) => peer,
                Err(_) if network.now() < deadline && self.has_left_config(replicaset) => {
                    network.sleep(Duration::ZERO).await;
                    return self.dispatch(calls, attempts + 1);
                }
                Err(error) => break error,
            };
            if !self.batch.is_taken_by(&peer) {
                self.batch.send_singly(calls).await;
                return Vec::new();
            }
            attempts += 1;
            let Failed { failure, error } = match self.attempt(&peer.link, &mut calls).await {
                Ok(answer) => {
                    return self.resend(replicaset, &peer, &calls, answer, attempts).await;
                }
                Err(failed) => failed,
            };
            let Decision { next, pause, recheck } = self.decide(&peer, failure, attempts);
            if recheck {
                network.recheck(replicaset);
            }
            if next != Next::Retry {
                break error;
            } else if !mode.is_write {
                tried.push(peer.link.instance());
            }
            cluster.await_news(replicaset, network.after(pause).min(deadline)).await;
            // An attempt with no time left could only turn a known refusal into an unknown outcome.
            if network.after(pause) >= deadline {
                break match failure {
                    Failure::Unavailable if !mode.is_write => {
                        self.batch.backoff_error(replicaset, &error)
                    }
                    Failure::TimedOut => earlier.unwrap_or(error),
                    _ => error,
                };
            }
            self.batch.record(replicaset, Counts { retried: 1, ..Counts::default() });
            earlier = Some(error);
        };
        let count = self.batch.count(&calls);
        self.batch.fail(&calls, &error);
        self.batch.record(replicaset, Counts { ended: count, failed: count, retried: 0 });
        Vec::new()
    }

    fn has_left_config(&self, replicaset: &ReplicasetId) -> bool {
        self.cluster.replicasets().is_ok_and(|all| !all.contains(replicaset))
    }

    async fn attempt(&self, link: &LinkOf<C>, calls: &mut B::Calls) -> Result<Answer, Failed> {
        let network = self.cluster.network();
        let timeout = (self.deadline - network.now()).mul_f64(STORAGE_SHARE);
        network.by(self.deadline, self.batch.send(link, calls, timeout)).await.unwrap_or_else(
            || {
                link.probe();
                self.cluster.note_timeout(link);
                Err(Failed { failure: Failure::TimedOut, error: self.cluster.reply_timeout() })
            },
        )
    }

    fn decide(&self, peer: &Peer<LinkOf<C>>, failure: Failure, number: u32) -> Decision {
        let (is_write, is_auto) = (self.mode.is_write, peer.is_auto);
        let has_receipt = self.mode.has_receipts;
        retry::decide(Attempt { is_write, is_auto, has_receipt, failure, number })
    }

    /// Sends the calls that an answer refuses again, if there is time. The others have ended.
    async fn resend(
        &self,
        replicaset: &ReplicasetId,
        peer: &Peer<LinkOf<C>>,
        calls: &B::Calls,
        answer: Answer,
        attempts: u32,
    ) -> Vec<Part<B::Calls>> {
        let network = self.cluster.network();
        let (mut again, mut moved, mut longest, mut is_in_doubt) =
            (vec![], vec![], Duration::ZERO, false);
        let time_left = self.deadline - network.now();
        for (position, failure) in answer.refused {
            let Decision { next, pause, recheck } = self.decide(peer, failure, attempts);
            is_in_doubt |= recheck;
            if next == Next::Reroute {
                moved.push(position);
            }
            if next != Next::Return && pause * 2 < time_left {
                again.push(position);
                longest = pause.max(longest);
            }
        }
        if !moved.is_empty() {
            self.batch.follow(&moved, attempts);
        }
        if is_in_doubt {
            network.recheck(replicaset);
        }
        let retried = again.len();
        let [ended, failed] =
            [self.batch.count(calls), answer.failed].map(|count| count.saturating_sub(retried));
        self.batch.record(replicaset, Counts { ended, failed, retried });
        if again.is_empty() {
            return Vec::new();
        }
        again.sort_unstable();
        network.sleep(longest).await;
        self.dispatch(self.batch.calls_at(&again), attempts)
    }
}
