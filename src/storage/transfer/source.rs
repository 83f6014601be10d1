//! The source's side of a transfer: the order of its steps, and the way out of each.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use serde::Deserialize;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::protocol::error::{Code, Error, Origin, Result};
use crate::protocol::peers::Peers;
use crate::protocol::time::{FOREVER, Instant, in_seconds, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{SealTerms, turn_order};
use crate::storage::host::Host;
use crate::storage::journal::keys::Backlog;
use crate::storage::role::Epoch;
use crate::storage::transfer::Volume;
use crate::storage::transfer::copy::Copy;
use crate::storage::transfer::outgoing::{Sender, TransferPhase};
use crate::storage::transfer::receiver::Receiver;

/// A destination's master is looked for this long.
const CONNECT_TIME: Duration = seconds(2.0);

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default)]
pub struct SendOptions {
    /// For the whole transfer.
    #[serde(with = "in_seconds")]
    pub timeout: Duration,
    /// For the writes that are under way.
    #[serde(with = "in_seconds")]
    pub drain_timeout: Duration,
    /// For map-reduce calls to make way.
    #[serde(with = "in_seconds")]
    pub turn_timeout: Duration,
    /// For one answer of the destination.
    #[serde(with = "in_seconds")]
    pub chunk_timeout: Duration,
    /// For one wait for replicas that are making progress.
    #[serde(with = "in_seconds")]
    pub sync_timeout: Duration,
    /// A live copy keeps to `rebalancer_max_bytes_per_second`.
    pub is_paced: bool,
}

impl Default for SendOptions {
    fn default() -> Self {
        Self {
            timeout: FOREVER,
            drain_timeout: seconds(300.0),
            turn_timeout: seconds(300.0),
            chunk_timeout: seconds(10.0),
            sync_timeout: seconds(60.0),
            is_paced: false,
        }
    }
}

pub struct Transfer {
    pub(super) buckets: Vec<BucketId>,
    pub(super) destination: ReplicasetId,
    pub(super) epoch: Epoch,
    pub(super) options: SendOptions,
    pub(super) deadline: Instant,
    pub(super) copied: Cell<Volume>,
    pub(super) schema_mark: u64,
    /// Since when its buckets take no writes.
    pub(super) locked_at: Cell<Option<Instant>>,
    /// The buckets whose writes did not end in time, or whose receipts keep them here.
    pub(super) held: RefCell<Vec<BucketId>>,
    /// The destination may have given a binding seal, so only recovery can take the buckets back.
    is_bound: Cell<bool>,
    /// This and what follows are for a large bucket.
    pub(super) total_rows: Cell<Option<u64>>,
    pub(super) is_counted: Cell<bool>,
    pub(super) phase: Cell<TransferPhase>,
    pub(super) locked_because: Cell<Option<&'static str>>,
    pub(super) backlog: RefCell<Weak<RefCell<Backlog>>>,
}

impl Transfer {
    pub(super) fn is_locked(&self) -> bool {
        self.locked_at.get().is_some()
    }
}

/// How a transfer ended.
#[derive(Debug, Default)]
pub struct Sent {
    /// The buckets have left, even if after an error their activation is up to recovery.
    pub have_left: bool,
    pub volume: Volume,
    /// The buckets whose writes did not end in time, or whose receipts keep them here.
    pub held: Vec<BucketId>,
    pub error: Option<Error>,
}

impl<H: Host> Sender<H> {
    /// Sends the buckets together.
    pub async fn send(
        &self,
        buckets: &[BucketId],
        destination: &str,
        options: SendOptions,
    ) -> Sent {
        let mut sent = Sent::default();
        sent.error = self.try_to_send(buckets, destination, options, &mut sent).await.err();
        if sent.error.is_none() {
            sent.volume.add_to(&self.totals);
        }
        sent
    }

    fn check_sendable(&self, ids: &[BucketId]) -> Result {
        ids.iter().try_for_each(|&id| match self.records.status(id)? {
            Some(Status::Pinned) if self.role.is_master() => {
                Err(Error::BucketIsPinned { bucket_id: id })
            }
            _ => self.records.check_writable(id).and_then(|()| self.ownership.check_sole_owner(id)),
        })
    }

    async fn try_to_send(
        &self,
        buckets: &[BucketId],
        destination: &str,
        options: SendOptions,
        sent: &mut Sent,
    ) -> Result {
        let deadline = self.host.after(options.timeout);
        self.ownership.await_answers().await;
        let _counted = self.snapshots.begin_transfer(deadline).await?;
        let (epoch, place) = (self.role.await_authority().await?, self.context.place());
        self.check_sendable(buckets)?;
        if place.own().lock {
            return Err(Error::ReplicasetIsLocked);
        }
        let destination = place.find(destination)?.clone();
        if destination == place.replicaset {
            return Err(Error::MoveToSelf {
                bucket_id: buckets.first().copied(),
                replicaset: destination.clone(),
            });
        }
        let _claim = self.records.claim(buckets)?;
        let transfer = Rc::new(Transfer {
            buckets: buckets.to_vec(),
            destination,
            epoch,
            options,
            deadline,
            copied: Cell::new(Volume::of_buckets(buckets.len())),
            schema_mark: self.host.schema_mark(),
            locked_at: Cell::default(),
            held: RefCell::default(),
            is_bound: Cell::default(),
            total_rows: Cell::default(),
            is_counted: Cell::default(),
            phase: Cell::default(),
            locked_because: Cell::default(),
            backlog: RefCell::default(),
        });
        let under_way = &self.under_way;
        under_way.borrow_mut().push(transfer.clone());
        let _listed = Finally(|| under_way.borrow_mut().retain(|t| !Rc::ptr_eq(t, &transfer)));
        let result = Box::pin(self.carry_out(&transfer, sent)).await;
        self.end_pause(&transfer);
        (sent.volume, sent.held) = (transfer.copied.get(), transfer.held.take());
        result
    }

    pub(super) fn within(&self, transfer: &Transfer, length: Duration) -> Instant {
        transfer.deadline.min(self.host.after(length))
    }

    async fn carry_out(&self, transfer: &Rc<Transfer>, sent: &mut Sent) -> Result {
        let Transfer { buckets, destination, epoch, options, .. } = &**transfer;
        // A missing replica is found before any write is refused for nothing.
        self.replicas.await_replicas(self.within(transfer, options.sync_timeout)).await?;
        transfer.total_rows.set(self.count_if_large(buckets).await?);
        let take_turn =
            async || self.turns.begin_move(self.within(transfer, options.turn_timeout)).await;
        let (_turn, mut receiver) =
            if turn_order(&self.context.place().replicaset, destination).is_lt() {
                (take_turn().await?, self.reserve(transfer).await?)
            } else {
                let receiver = self.reserve(transfer).await?;
                (take_turn().await?, receiver)
            };

        if let Err(error) = self.copy_and_seal(transfer, &mut receiver).await {
            // No master of either side can have taken the transfer forward. If this fails,
            // recovery reaches the same end.
            if transfer.is_locked() && !transfer.is_bound.get() {
                _ = self.unlock(transfer).await;
            }
            return Err(error);
        }

        // There is no way back from here. A write that failed may yet take effect, so after an
        // error it is recovery that decides.
        self.records.set_status(*epoch, buckets, Status::Sent, None).await?;
        sent.have_left = true;
        self.must_lock.borrow_mut().retain(|id, _| !buckets.contains(id));
        receiver.activate().await
    }

    /// Has the destination's master admit the buckets and hold its own turn.
    async fn reserve(&self, transfer: &Rc<Transfer>) -> Result<Receiver<'_, H>> {
        self.role.check_authority(transfer.epoch)?;
        self.host.check_spaces(&[])?;
        let (place, deadline) = (self.context.place(), self.within(transfer, CONNECT_TIME));
        let reserve = async |link| Receiver::reserve(self, transfer.clone(), link).await;
        self.host.with_master(&place.config, &transfer.destination, deadline, reserve).await
    }

    /// Whether it is one large bucket, and nothing demands that it be locked while it is copied.
    fn is_live(&self, transfer: &Transfer, receiver: &Receiver<'_, H>) -> bool {
        let reason = if transfer.total_rows.get().is_none() {
            return false;
        } else if !receiver.takes_changes() {
            Some("the destination runs an earlier release, or upstream")
        } else if !self.host.takes_single_rows() {
            Some("a space has foreign keys, or a bitset for its shard index")
        } else {
            self.must_lock.borrow().get(&transfer.buckets[0]).copied()
        };
        transfer.locked_because.set(reason);
        reason.is_none()
    }

    /// Records `readonly`, and waits for the writes under way here.
    pub(super) async fn lock(&self, transfer: &Transfer) -> Result {
        let Transfer { buckets, epoch, options, .. } = transfer;
        self.role.check_authority(*epoch)?;
        self.check_sendable(buckets)?;
        transfer.locked_at.set(Some(self.host.now()));
        self.records.set_status(*epoch, buckets, Status::Readonly, None).await?;
        transfer.held.replace(
            self.records.drain(buckets, self.within(transfer, options.drain_timeout)).await,
        );
        let held = transfer.held.borrow().first().copied();
        held.map_or(Ok(()), |id| Err(Error::timeout(format!("a write is using bucket {id}"))))
    }

    pub(super) async fn unlock(&self, transfer: &Transfer) -> Result {
        let is_locked = |it| matches!(it, Some(Status::Readonly | Status::Sending));
        let ids = self.records.select(&transfer.buckets, is_locked)?;
        self.records.set_status(transfer.epoch, &ids, Status::Active, None).await?;
        self.end_pause(transfer);
        Ok(())
    }

    /// Takes locked buckets to `sending`, on every instance that could become master.
    pub(super) async fn mark(&self, transfer: &Transfer) -> Result {
        let Transfer { buckets, destination, epoch, options, .. } = transfer;
        self.role.check_authority(*epoch)?;
        let deadline = self.within(transfer, options.sync_timeout + options.drain_timeout);
        self.replicas.settle_replicas(buckets, options.drain_timeout, deadline).await?;
        self.leases.outwait_leases().await;
        // A provisional master may have unlocked them, and taken writes.
        if let Some(&id) = self.records.select(buckets, |it| it != Some(Status::Readonly))?.first()
        {
            return Err(Error::WrongBucket {
                bucket_id: id,
                reason: "another master has changed its record".into(),
                destination: None,
            });
        }
        let changes = self.records.path(buckets, Status::Sending, Some(destination))?;
        self.records.change_as_own(*epoch, buckets, changes).await?;
        // Whichever replica becomes master will now ask the destination before it takes the
        // buckets back, and will not use the generation again.
        self.replicas.await_replicas(self.within(transfer, options.sync_timeout)).await?;
        self.records.check_untouched(*epoch, buckets)
    }

    pub(super) fn generations(&self, transfer: &Transfer) -> Result<Vec<u64>> {
        transfer
            .buckets
            .iter()
            .map(|&id| Ok(self.host.record(id)?.map_or(0, |r| r.generation)))
            .collect()
    }

    /// Takes the buckets to where all replicas of the destination have all their rows.
    async fn copy_and_seal(&self, transfer: &Transfer, receiver: &mut Receiver<'_, H>) -> Result {
        let is_live = self.is_live(transfer, receiver);
        let (follower, mirror) = Box::pin(Copy::run(self, transfer, receiver, is_live)).await?;
        // Whatever becomes of the seal, recovery may yet record `sent`.
        self.late_writes.watch(&transfer.buckets, &transfer.destination, follower, mirror);
        self.seal(transfer, receiver, self.generations(transfer)?.pop().filter(|_| is_live)).await
    }

    /// A binding seal lets a successor of this master finish the transfer.
    async fn seal(
        &self,
        transfer: &Transfer,
        receiver: &mut Receiver<'_, H>,
        generation: Option<u64>,
    ) -> Result {
        self.records.check_untouched(transfer.epoch, &transfer.buckets)?;
        let may_have_successor = self.host.term().is_none() && !self.replicas.others().is_empty();
        let is_binding = may_have_successor && receiver.is_ours();
        transfer.phase.set(TransferPhase::HandingOver);
        transfer.is_bound.set(is_binding);
        receiver.seal(SealTerms { is_binding, generation }).await.inspect_err(|error| {
            // Any other error may be that of a caller's fiber, which left the work running.
            let is_refusal = !matches!(error.code(), Code::Plain | Code::Other);
            transfer.is_bound.set(is_binding && !(is_refusal && error.origin() == Origin::Refused));
        })
    }
}
