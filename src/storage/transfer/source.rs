//! The source's side of a transfer: the order of its steps, and the way out of each.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::Deserialize;

use super::Volume;
use super::receiver::Receiver;
use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::storage::error::refusal;
use crate::storage::host::{FOREVER, Host, Time};
use crate::storage::peers::Peers;
use crate::storage::role::Reign;
use crate::storage::turns;
use crate::storage::wait::{Finally, Wait};
use crate::storage::{Error, Result, Storage};

/// A destination's master is looked for this long.
const CONNECT_TIME: Time = 2.0;
/// A write that keeps a locked bucket waiting for this long is reported.
const HELD_TIME: Time = 2.0;

/// All in seconds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default)]
pub struct SendOptions {
    /// For the whole transfer.
    pub timeout: Time,
    /// For the writes that are under way.
    pub drain_timeout: Time,
    /// For map-reduce calls to make way.
    pub turn_timeout: Time,
    /// For one answer of the destination.
    pub chunk_timeout: Time,
    /// For one wait for replicas that are making progress.
    pub sync_timeout: Time,
}

impl Default for SendOptions {
    fn default() -> Self {
        Self {
            timeout: FOREVER,
            drain_timeout: 300.0,
            turn_timeout: 300.0,
            chunk_timeout: 10.0,
            sync_timeout: 60.0,
        }
    }
}

pub struct Transfer {
    pub(super) buckets: Vec<BucketId>,
    pub(super) destination: ReplicasetId,
    pub(super) reign: Reign,
    pub(super) options: SendOptions,
    pub(super) deadline: Time,
    pub(super) copied: Cell<Volume>,
    /// Set while it waits for writes to end.
    draining_since: Cell<Option<Time>>,
}

/// How a transfer ended.
#[derive(Debug, Default)]
pub struct Sent {
    /// The buckets have left, even if after an error their activation is up to recovery.
    pub have_left: bool,
    pub volume: Volume,
    /// The buckets whose writes did not end in time.
    pub held: Vec<BucketId>,
    pub error: Option<Error>,
}

#[derive(Default)]
pub struct Outgoing {
    under_way: RefCell<Vec<Rc<Transfer>>>,
    pub(super) last_key: Cell<u64>,
    pub totals: Cell<Volume>,
}

impl Outgoing {
    pub fn is_sending_to(&self, replicaset: &ReplicasetId) -> bool {
        self.under_way.borrow().iter().any(|transfer| transfer.destination == *replicaset)
    }
}

impl<H: Host> Storage<H> {
    /// Sends the buckets together.
    pub(in crate::storage) async fn send(
        &self,
        buckets: &[BucketId],
        destination: &str,
        options: SendOptions,
    ) -> Sent {
        let mut sent = Sent::default();
        sent.error = self.try_to_send(buckets, destination, options, &mut sent).await.err();
        if sent.error.is_none() {
            sent.volume.add_to(&self.outgoing.totals);
        }
        sent
    }

    fn check_sendable(&self, ids: &[BucketId]) -> Result {
        ids.iter().try_for_each(|&id| match self.status(id) {
            Some(Status::Pinned) if self.is_master() => Err(refusal!(BucketIsPinned, id)),
            _ => self.check_writable(id),
        })
    }

    async fn try_to_send(
        &self,
        buckets: &[BucketId],
        destination: &str,
        options: SendOptions,
        sent: &mut Sent,
    ) -> Result {
        let (reign, place) = (self.await_authority().await?, self.place());
        self.check_sendable(buckets)?;
        if place.own().lock {
            return Err(refusal!(ReplicasetIsLocked));
        }
        let destination = place.find(destination)?.clone();
        if destination == place.replicaset {
            return Err(refusal!(MoveToSelf, buckets.first().copied(), &destination));
        }
        let _claim = self.claim(buckets)?;
        let transfer = Rc::new(Transfer {
            buckets: buckets.to_vec(),
            destination,
            reign,
            options,
            deadline: self.host.after(options.timeout),
            copied: Cell::new(Volume::of_buckets(buckets.len())),
            draining_since: Cell::new(None),
        });
        let under_way = &self.outgoing.under_way;
        under_way.borrow_mut().push(transfer.clone());
        let _listed = Finally(|| under_way.borrow_mut().retain(|t| !Rc::ptr_eq(t, &transfer)));
        let result = self.carry_out(&transfer, sent).await;
        sent.volume = transfer.copied.get();
        result
    }

    pub(super) fn within(&self, transfer: &Transfer, seconds: Time) -> Time {
        transfer.deadline.min(self.host.after(seconds))
    }

    async fn carry_out(&self, transfer: &Rc<Transfer>, sent: &mut Sent) -> Result {
        let Transfer { buckets, destination, reign, options, .. } = &**transfer;
        // A missing replica is found before any write is refused for nothing.
        self.await_replicas(self.within(transfer, options.sync_timeout)).await?;
        let take_turn = async || self.begin_move(self.within(transfer, options.turn_timeout)).await;
        let (_turn, mut receiver) = if turns::order(&self.place().replicaset, destination).is_lt() {
            (take_turn().await?, self.reserve(transfer).await?)
        } else {
            let receiver = self.reserve(transfer).await?;
            (take_turn().await?, receiver)
        };

        self.check_authority(*reign)?;
        self.check_sendable(buckets)?;
        self.turn(*reign, buckets, Status::Readonly, None).await?;
        if let Err(error) = self.copy_locked(transfer, &mut receiver, sent).await {
            // That is safe without asking anyone, since `sent` was never written. If it fails,
            // recovery reaches the same end.
            _ = self.turn(*reign, buckets, Status::Active, None).await;
            return Err(error);
        }

        // There is no way back from here. A write that failed may yet take effect, so after an
        // error it is recovery that decides.
        self.turn(*reign, buckets, Status::Sent, None).await?;
        sent.have_left = true;
        receiver.activate().await
    }

    /// Has the destination's master admit the buckets and hold its own turn.
    async fn reserve(&self, transfer: &Rc<Transfer>) -> Result<Receiver<'_, H>> {
        self.check_authority(transfer.reign)?;
        self.host.check_spaces(&[])?;
        let (place, deadline) = (self.place(), self.within(transfer, CONNECT_TIME));
        let reserve = async |link| Receiver::reserve(self, transfer.clone(), link).await;
        self.host.with_master(&place.config, &transfer.destination, deadline, reserve).await
    }

    /// Takes `readonly` buckets to where all replicas of the destination have all their rows.
    async fn copy_locked(
        &self,
        transfer: &Transfer,
        receiver: &mut Receiver<'_, H>,
        sent: &mut Sent,
    ) -> Result {
        let Transfer { buckets, destination, reign, options, .. } = transfer;
        transfer.draining_since.set(Some(self.host.now()));
        sent.held = self.drain(buckets, self.within(transfer, options.drain_timeout)).await;
        transfer.draining_since.set(None);
        if let Some(id) = sent.held.first() {
            return Err(Error::timeout(format!("a write is using bucket {id}")));
        }
        self.check_authority(*reign)?;
        let deadline = self.within(transfer, options.sync_timeout + options.drain_timeout);
        self.settle_replicas(buckets, options.drain_timeout, deadline).await?;

        self.turn(*reign, buckets, Status::Sending, Some(destination)).await?;
        // Whichever replica becomes master will now ask the destination before it takes the
        // buckets back, and will not use the generation again.
        self.await_replicas(self.within(transfer, options.sync_timeout)).await?;
        self.check_authority(*reign)?;
        let generation = |&id: &BucketId| self.host.record(id).map_or(0, |r| r.generation);
        receiver.open(buckets.iter().map(generation).collect()).await?;

        let counts = self.copy(transfer, receiver).await?;
        receiver.seal().await?;
        self.check_no_gain(buckets, &counts).await
    }

    /// Returns the rows copied, by space and bucket.
    async fn copy(&self, transfer: &Transfer, receiver: &mut Receiver<'_, H>) -> Result<Counts> {
        let mut counts = Counts::new();
        let mut reader = self.host.open_rows(&transfer.buckets).await?;
        while let Some(chunk) = self.host.read_rows(&mut reader).await? {
            self.check_authority(transfer.reign)?;
            *counts.entry((chunk.space.clone(), chunk.bucket)).or_default() +=
                u64::from(chunk.count);
            Volume::of_rows(chunk.count, &chunk.rows).add_to(&transfer.copied);
            receiver.store(chunk).await?;
        }
        receiver.flush(0).await?;
        Ok(counts)
    }

    /// Code that writes with no reference, or a change of the schema, may have added rows.
    async fn check_no_gain(&self, buckets: &[BucketId], counts: &Counts) -> Result {
        self.host.check_spaces(&[])?;
        for space in self.host.spaces() {
            for &id in buckets {
                let copied = counts.get(&(space.clone(), id)).copied().unwrap_or(0);
                if self.host.count_rows(&space, id).await? > copied {
                    let reason =
                        format!("bucket {id} gained rows in space {space} while it was copied");
                    return Err(refusal!(TransferFailed, reason));
                }
            }
        }
        Ok(())
    }

    /// Names a locked bucket that a write has kept waiting for long.
    pub(in crate::storage) fn held_bucket(&self) -> Option<String> {
        self.outgoing.under_way.borrow().iter().find_map(|transfer| {
            transfer.draining_since.get().filter(|since| since + HELD_TIME < self.host.now())?;
            let id = transfer.buckets.iter().find(|&&id| self.host.references(id).writes > 0)?;
            let (from, to) = (&self.place().replicaset, &transfer.destination);
            Some(format!("replicaset {from} cannot send to {to}: a write is using bucket {id}"))
        })
    }
}

pub(super) type Counts = BTreeMap<(String, BucketId), u64>;
