//! The references of one attempt, and the messages that take and drop them. A reference belongs
//! to the connection that took it.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::{FutureExt, LocalBoxFuture, TryFutureExt};

use crate::bucket::BucketId;
use crate::config::ReplicasetId;
use crate::protocol::error::Result;
use crate::protocol::network::Link;
use crate::protocol::wire::{
    Census, Departed, Granted, ReferenceId, ReferenceOptions, StorageRef, StorageRefBuckets,
    StorageUnref,
};
use crate::router::Peer;

/// The instance on which the function runs for one replicaset.
pub struct Target<L> {
    pub replicaset: ReplicasetId,
    pub peer: Peer<L>,
    /// Absent if the call covers all.
    pub buckets: Option<Vec<BucketId>>,
    /// A reference may exist there, and is ours to drop.
    is_held: Cell<bool>,
}

pub struct References<L> {
    pub id: i64,
    /// In the order of turns.
    pub targets: Vec<Target<L>>,
    /// Every storage has agreed that many functions may run under them.
    pub is_shared: Cell<bool>,
}

/// A storage's answer to a request for a reference.
pub(super) enum Answer {
    /// It has none to give now, and was told not to wait.
    Busy,
    /// To a call on all buckets.
    Count { census: Census, is_shared: bool },
    /// To a call on some buckets: those of them that have left.
    Moved(Vec<Departed>),
}

/// Dropping it withdraws the request, if that has not left.
pub(super) type PendingAnswer = LocalBoxFuture<'static, Result<Answer>>;

impl<L> Target<L> {
    pub fn new(replicaset: ReplicasetId, peer: Peer<L>, buckets: Option<Vec<BucketId>>) -> Self {
        Self { replicaset, peer, buckets, is_held: Cell::new(false) }
    }

    /// The storage has refused the reference, or a function has used it up.
    pub(super) fn forget_reference(&self) {
        self.is_held.set(false);
    }
}

impl<L: Link> References<L> {
    /// Sends the request at once. Upstream's storages take no options, and always wait.
    pub(super) fn request(
        &self,
        index: usize,
        timeout: Duration,
        options: ReferenceOptions,
    ) -> PendingAnswer {
        let Target { peer, buckets, is_held, .. } = &self.targets[index];
        let (id, options) = (ReferenceId::Number(self.id), peer.is_ours.then_some(options));
        is_held.set(true);
        match buckets.clone() {
            None => (peer.link.ask(StorageRef { id, timeout, options }))
                .map_ok(|granted| match granted {
                    Granted::Yes(census) => Answer::Count { census, is_shared: false },
                    Granted::Shared { shared: census } => Answer::Count { census, is_shared: true },
                    Granted::No(_) => Answer::Busy,
                })
                .boxed_local(),
            Some(ids) => (peer.link.ask(StorageRefBuckets { id, timeout, ids, options }))
                .map_ok(|granted| match granted {
                    Granted::Yes(left) | Granted::Shared { shared: left } => {
                        Answer::Moved(left.moved)
                    }
                    Granted::No(_) => Answer::Busy,
                })
                .boxed_local(),
        }
    }

    /// Drops the references from that target on. Requests leave in order, so a function that has
    /// been sent still finds its reference.
    pub(super) fn release_from(&self, first: usize) {
        for target in self.targets[first..].iter().filter(|target| target.is_held.take()) {
            target.peer.link.tell(StorageUnref { id: ReferenceId::Number(self.id) });
        }
    }
}
