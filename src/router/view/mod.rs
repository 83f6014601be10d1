//! Scans that see each row once while buckets move, and hold no bucket back.
//!
//! A view says which replicaset answers for each bucket. The router makes one from the listings
//! of one instance of each replicaset, and every request of the scan names that replicaset's
//! buckets. The storage hides the rows of all others, and refuses unless it has had every row of
//! these for the whole request: see src/storage/views.
//!
//! The host keeps the last view, and sends the next scan's first requests under it with no
//! listing. It comes here only when a request has failed, or when it has no view.

mod assign;

use std::collections::BTreeMap;

use futures_util::future::join_all;

use self::assign::{Flaw, assign, show_no_buckets, stranger};
use crate::bucket::set::BucketSet;
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Code, Error, Origin};
use crate::protocol::network::{Link, Network};
use crate::protocol::time::Instant;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{ListBuckets, Listing};
use crate::router::map::RunError;
use crate::router::{Cluster, Failed, LinkOf, Mode, Peer};
use crate::routing::retry::{self, Failure, Next};

/// A replica gets this part of the time for its listing, and then another instance is asked.
const REPLICA_SHARE: f64 = 0.25;

/// One replicaset's part in a view.
pub struct Part<L> {
    pub replicaset: ReplicasetId,
    pub peer: Peer<L>,
    pub buckets: BucketSet,
}

/// The requests of a scan. An error of the scan's own function counts as a result.
#[allow(async_fn_in_trait)]
pub trait Reader<L> {
    type Results;

    /// Sends the first request to every part, and waits for the results until the deadline. It
    /// gives the rest up at the first failure.
    async fn begin(&self, view: &[Part<L>]) -> Result<Self::Results, RunError>;
    /// Sends a later request again, with the buckets that its replicaset had at the beginning.
    async fn resume(&self, link: &L) -> Result<Self::Results, Failed>;
}

pub enum ScanError<L> {
    /// That instance runs upstream, or a release without views.
    Unsupported(L),
    Failed {
        error: Error,
        replicaset: Option<ReplicasetId>,
    },
}

/// `None` has the scan try again.
type Stop<C> = Option<ScanError<LinkOf<C>>>;

pub struct Scan<'a, C: Cluster> {
    cluster: &'a C,
    mode: Mode,
    deadline: Instant,
    tried: BTreeMap<ReplicasetId, Vec<InstanceId>>,
    /// What the masters' last listings lacked.
    flaw: Option<Flaw>,
    /// The last setback, which is the error if time runs out.
    cause: (Error, Option<ReplicasetId>),
}

impl<'a, C: Cluster> Scan<'a, C> {
    pub fn new(cluster: &'a C, mode: Mode, deadline: Instant) -> Self {
        let cause = (cluster.reply_timeout(), None);
        Self { cluster, mode, deadline, tried: BTreeMap::new(), flaw: None, cause }
    }

    /// Takes a view and gets the first results under it. No row has been returned yet, so any
    /// setback can be met with another view.
    pub async fn begin<R: Reader<LinkOf<C>>>(
        self,
        replicasets: &[ReplicasetId],
        reader: &R,
    ) -> Result<R::Results, ScanError<LinkOf<C>>> {
        self.persist(async |scan| {
            let view = scan.take_view(replicasets).await?;
            reader.begin(&view).await.map_err(|RunError { target, cause }| match target {
                Some(index) => scan.recover(&view[index].replicaset, &view[index].peer, cause),
                None => Some(ScanError::Failed { error: cause.error, replicaset: None }),
            })
        })
        .await
    }

    /// Finds an instance that still has the rows for a later request. The other replicasets have
    /// answered under this view, so the scan cannot take another.
    pub async fn resume<R: Reader<LinkOf<C>>>(
        self,
        replicaset: &ReplicasetId,
        reader: &R,
    ) -> Result<R::Results, ScanError<LinkOf<C>>> {
        self.persist(async |scan| {
            let peer = scan.choose(replicaset).await?;
            reader.resume(&peer.link).await.map_err(|cause| match cause.error.code() {
                Code::ViewIsLost if !peer.is_replica => fail(cause.error, replicaset),
                _ => scan.recover(replicaset, &peer, cause),
            })
        })
        .await
    }

    async fn persist<T>(
        mut self,
        attempt: impl AsyncFn(&mut Self) -> Result<T, Stop<C>>,
    ) -> Result<T, ScanError<LinkOf<C>>> {
        let (network, mut attempts) = (self.cluster.network(), 0);
        while network.now() < self.deadline {
            match attempt(&mut self).await {
                Ok(results) => return Ok(results),
                Err(Some(error)) => return Err(error),
                Err(None) => attempts += 1,
            }
            let pause = retry::pause(Next::Retry, attempts);
            network.sleep_until(self.deadline.min(network.after(pause))).await;
        }
        let (error, replicaset) = self.cause;
        Err(ScanError::Failed { error, replicaset })
    }

    async fn choose(&mut self, replicaset: &ReplicasetId) -> Result<Peer<LinkOf<C>>, Stop<C>> {
        let tried = self.tried.entry(replicaset.clone()).or_default();
        let peer = self.cluster.link(replicaset, self.mode, tried, self.deadline).await;
        peer.map_err(|error| fail(error, replicaset))
    }

    async fn list(&self, peer: &Peer<LinkOf<C>>) -> Result<Listing, Failed> {
        let (cluster, now) = (self.cluster, self.cluster.network().now());
        let share = if peer.is_replica { REPLICA_SHARE } else { 1.0 };
        let until = now + (self.deadline - now).mul_f64(share);
        let answer = peer.link.ask(ListBuckets { needs_master: self.mode.is_write });
        let Some(answer) = cluster.network().by(until, answer).await else {
            peer.link.probe();
            return Err(Failed { failure: Failure::TimedOut, error: cluster.reply_timeout() });
        };
        answer.map_err(|error| Failed { failure: cluster.failure_of(&error), error })
    }

    async fn take_view(&mut self, asked: &[ReplicasetId]) -> Result<Vec<Part<LinkOf<C>>>, Stop<C>> {
        let (mut peers, mut listings) = (Vec::new(), Vec::new());
        for replicaset in asked {
            peers.push(self.choose(replicaset).await?);
        }
        let answers = join_all(peers.iter().map(|peer| self.list(peer))).await;
        for ((replicaset, peer), answer) in asked.iter().zip(&peers).zip(answers) {
            listings.push(answer.map_err(|cause| match cause.failure {
                Failure::Other if cause.error.origin() == Origin::Raised => {
                    Some(ScanError::Unsupported(peer.link.clone()))
                }
                _ => self.recover(replicaset, peer, cause),
            })?);
        }
        let are_masters = peers.iter().all(|peer| !peer.is_replica);
        let sets = match assign(self.cluster.bucket_count(), asked, &listings) {
            Ok(sets) => sets,
            // The only buckets may have slipped between the listings, so once is not enough.
            Err(flaw) if self.flaw.as_ref() == Some(&flaw) && show_no_buckets(asked, &listings) => {
                vec![BucketSet::default(); asked.len()]
            }
            Err(flaw) => return Err(self.judge(flaw, asked, &listings, are_masters)),
        };
        let parts = asked.iter().cloned().zip(peers).zip(sets);
        Ok(parts.map(|((replicaset, peer), buckets)| Part { replicaset, peer, buckets }).collect())
    }

    /// A bucket can slip between two listings, and a replica can be behind. So the config is
    /// blamed only once the masters have shown the same flaw twice.
    fn judge(
        &mut self,
        flaw: Flaw,
        asked: &[ReplicasetId],
        listings: &[Listing],
        are_masters: bool,
    ) -> Stop<C> {
        let error = explain(&flaw, self.cluster.bucket_count(), asked, listings);
        let earlier = std::mem::replace(&mut self.flaw, are_masters.then_some(flaw));
        if error.code() == Code::InvalidCfg && earlier.is_some() && earlier == self.flaw {
            return Some(ScanError::Failed { error, replicaset: None });
        }
        self.cause = (error, None);
        self.use_masters();
        None
    }

    fn recover(&mut self, id: &ReplicasetId, peer: &Peer<LinkOf<C>>, cause: Failed) -> Stop<C> {
        match cause.failure {
            _ if cause.error.code() == Code::ViewIsLost => self.use_masters(),
            Failure::Other => return fail(cause.error, id),
            failure => {
                if failure == Failure::TimedOut {
                    self.cluster.note_timeout(&peer.link);
                }
                self.cluster.network().recheck(id);
                let tried = self.tried.entry(id.clone()).or_default();
                if !self.mode.is_write && !tried.contains(&peer.link.instance()) {
                    tried.push(peer.link.instance());
                }
            }
        }
        self.cause = (cause.error, Some(id.clone()));
        None
    }

    fn use_masters(&mut self) {
        self.mode.prefers_master = true;
        self.tried.clear();
    }
}

fn fail<L>(error: Error, replicaset: &ReplicasetId) -> Option<ScanError<L>> {
    Some(ScanError::Failed { error, replicaset: Some(replicaset.clone()) })
}

fn explain(flaw: &Flaw, own_count: u32, asked: &[ReplicasetId], listings: &[Listing]) -> Error {
    let other_count = listings.iter().map(|l| l.bucket_count).find(|&count| count != own_count);
    let reason = match (flaw, stranger(asked, listings), other_count) {
        (Flaw::Doubled(id), ..) => return Error::DoubledBuckets { buckets: id.to_string() },
        (Flaw::OutOfRange(id), ..) => {
            format!("this router has bucket_count = {own_count}, and a storage has bucket {id}")
        }
        (Flaw::Missing { count, .. }, Some(id), _) => {
            format!("this router lacks replicaset {id}, and cannot find {count} buckets")
        }
        (Flaw::Missing { .. }, None, Some(count)) => {
            format!("this router has bucket_count = {own_count}, and a storage has {count}")
        }
        (&Flaw::Missing { count, .. }, None, None) => {
            return Error::UnknownBuckets { not_discovered_cnt: count.into() };
        }
    };
    Error::InvalidCfg { reason }
}
