//! The transfers that leave this instance, as others see them: callers who meet a locked bucket,
//! and the status.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::config::ReplicasetId;
use crate::protocol::error::Result;
use crate::protocol::time::{Instant, in_seconds, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::storage::collector::late::LateWrites;
use crate::storage::context::{Context, This};
use crate::storage::host::{Host, Weighing};
use crate::storage::journal::Journal;
use crate::storage::ownership::Ownership;
use crate::storage::reads::turns::Turns;
use crate::storage::records::Records;
use crate::storage::replication::lease::Leases;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;
use crate::storage::snapshot::Snapshots;
use crate::storage::transfer::Volume;
use crate::storage::transfer::source::Transfer;

/// A write that keeps a locked bucket waiting for this long is reported.
const HELD_TIME: Duration = seconds(2.0);
/// crud tries twice, and gives each try two seconds.
const HOLD_TIME: Duration = seconds(1.0);
/// Each of them takes one of the `net_msg_max` requests that the instance can work on.
const MOST_HELD_CALLS: u32 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TransferPhase {
    #[default]
    Preparing,
    Copying,
    CatchingUp,
    HandingOver,
}

/// The transfer of a large bucket, as the status shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LargeTransfer {
    pub bucket: BucketId,
    pub source: ReplicasetId,
    pub destination: ReplicasetId,
    pub phase: TransferPhase,
    /// Rows copied, of those that the bucket had when they were counted, or of 0 before that.
    pub rows: u64,
    pub total_rows: u64,
    /// Keys from the log, of any bucket, that have yet to be looked up.
    pub backlog: usize,
    /// Why it takes no writes while it is copied.
    #[serde(default)]
    pub locked_because: Option<String>,
}

/// The times for which transfers have kept their buckets from taking writes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Pauses {
    count: u64,
    #[serde(with = "in_seconds")]
    seconds: Duration,
    #[serde(with = "in_seconds")]
    longest: Duration,
}

/// The source's side of transfers.
pub struct Sender<H: Host> {
    pub(super) host: H,
    pub(super) this: This<Self>,
    pub(super) context: Rc<Context<H>>,
    pub(super) role: Rc<Role<H>>,
    pub(super) records: Rc<Records<H>>,
    pub(super) replicas: Rc<Replicas<H>>,
    pub(super) leases: Rc<Leases<H>>,
    pub(super) journal: Rc<Journal<H>>,
    pub(super) late_writes: Rc<LateWrites<H>>,
    pub(super) turns: Rc<Turns<H>>,
    pub(super) ownership: Rc<Ownership<H>>,
    pub snapshots: Rc<Snapshots<H>>,
    pub(super) under_way: RefCell<Vec<Rc<Transfer>>>,
    pub(super) last_key: Cell<u64>,
    /// Large buckets whose live copy has failed in a way that would repeat, and why.
    pub(super) must_lock: RefCell<BTreeMap<BucketId, &'static str>>,
    /// Until then, no transfer waits for open transactions.
    pub(super) impatient_until: Cell<Instant>,
    held_calls: Cell<u32>,
    pub totals: Cell<Volume>,
    pub pauses: Cell<Pauses>,
}

impl<H: Host> Sender<H> {
    #[expect(clippy::too_many_arguments, reason = "it is handed each part that it uses")]
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
        leases: &Rc<Leases<H>>,
        journal: &Rc<Journal<H>>,
        late_writes: &Rc<LateWrites<H>>,
        turns: &Rc<Turns<H>>,
        ownership: &Rc<Ownership<H>>,
        snapshots: &Rc<Snapshots<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            leases: leases.clone(),
            journal: journal.clone(),
            late_writes: late_writes.clone(),
            turns: turns.clone(),
            ownership: ownership.clone(),
            snapshots: snapshots.clone(),
            under_way: RefCell::default(),
            last_key: Cell::default(),
            must_lock: RefCell::default(),
            impatient_until: Cell::default(),
            held_calls: Cell::default(),
            totals: Cell::default(),
            pauses: Cell::default(),
        })
    }

    fn find(&self, id: BucketId) -> Option<Rc<Transfer>> {
        self.under_way.borrow().iter().find(|transfer| transfer.buckets.contains(&id)).cloned()
    }

    pub(super) fn is_locking(&self, id: BucketId) -> bool {
        self.find(id).is_some_and(|transfer| transfer.is_locked())
    }

    pub fn is_sending_to(&self, replicaset: &ReplicasetId) -> bool {
        self.under_way.borrow().iter().any(|transfer| transfer.destination == *replicaset)
    }

    fn count_rows(&self, transfer: Rc<Transfer>) {
        if transfer.total_rows.get() == Some(0) && !transfer.is_counted.replace(true) {
            self.this.spawn(&self.host, "count", async move |this| {
                let sizes = this.host.size(&transfer.buckets, u32::MAX.into()).await;
                transfer.total_rows.set(Some(sizes.unwrap_or_default().iter().sum()));
            });
        }
    }

    pub fn large(&self, source: &ReplicasetId) -> Vec<LargeTransfer> {
        let describe = |transfer: &Rc<Transfer>| {
            self.count_rows(transfer.clone());
            Some(LargeTransfer {
                total_rows: transfer.total_rows.get()?,
                bucket: transfer.buckets[0],
                source: source.clone(),
                destination: transfer.destination.clone(),
                phase: transfer.phase.get(),
                rows: transfer.copied.get().rows,
                backlog: transfer.backlog.borrow().upgrade().map_or(0, |it| it.borrow().count()),
                locked_because: transfer.locked_because.get().map(str::to_owned),
            })
        };
        self.under_way.borrow().iter().filter_map(describe).collect()
    }

    /// The transfer's buckets take writes again, here or at the destination, or are left to
    /// recovery.
    pub(super) fn end_pause(&self, transfer: &Transfer) {
        if let Some(pause) = transfer.locked_at.take().map(|at| self.host.now() - at) {
            self.pauses.update(|Pauses { count, seconds, longest }| Pauses {
                count: count + 1,
                seconds: seconds + pause,
                longest: longest.max(pause),
            });
            self.context.changed.announce();
        }
    }

    /// Holds a caller who was refused a locked bucket, and who may not try again and again as a
    /// router does. Returns whether the bucket's record now leads to an owner that takes writes.
    pub async fn await_hand_over(&self, id: BucketId) -> bool {
        let (held, is_over) = (&self.held_calls, || !self.is_locking(id));
        if !self.host.may_wait() || held.get() >= MOST_HELD_CALLS {
            return is_over();
        }
        held.update(|held| held + 1);
        let _end = Finally(|| held.update(|held| held - 1));
        self.host.until(&self.context.changed, self.host.after(HOLD_TIME), is_over).await
    }

    /// Names a locked bucket that a write has kept waiting for long.
    pub fn held_bucket(&self) -> Option<String> {
        self.under_way.borrow().iter().find_map(|transfer| {
            transfer.locked_at.get().filter(|&since| since + HELD_TIME < self.host.now())?;
            let id = transfer.buckets.iter().find(|&&id| self.host.references(id).writes > 0)?;
            let (from, to) = (&self.context.place().replicaset, &transfer.destination);
            Some(format!("replicaset {from} cannot send to {to}: a write is using bucket {id}"))
        })
    }

    /// The memory that buckets take here, and so will take at their destination.
    pub async fn memory_of(&self, ids: &[BucketId]) -> Result<u64> {
        Ok(self.host.weigh(ids, Weighing::Memory).await?.iter().map(|size| size.memory).sum())
    }
}
