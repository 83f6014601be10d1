//! The sizes of the buckets that a master serves. They are measured in the background by reading
//! every row, and only when somebody asks for them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included};

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::rebalancer::size::{BucketSize, SizeList, SizeReport};
use crate::storage::host::{Host, Time, Weighing};
use crate::storage::wait::{Finally, Signal, Wait};
use crate::storage::{Error, Result, Storage};

/// Buckets that are measured between two looks at those that have arrived.
const PAGE: usize = 32;
/// After a pass over all buckets, none begins for so many times as long as it took.
const REST: f64 = 10.0;
/// Sizes that could have been measured again this long ago are too old to give.
const STALE_TIME: Time = 300.0;
const LONGEST_WAIT: Time = 60.0;

#[derive(Clone, Copy)]
struct Pass {
    began_at: Time,
    next_at: Time,
}

#[derive(Default)]
pub struct Sizes {
    known: RefCell<BTreeMap<BucketId, BucketSize>>,
    /// Buckets that have arrived, and have no size yet.
    arrived: RefCell<BTreeSet<BucketId>>,
    /// When somebody first asked.
    wanted_since: Cell<Option<Time>>,
    /// The last one that ended.
    pass: Cell<Option<Pass>>,
    is_working: Cell<bool>,
    failure: RefCell<Option<Error>>,
    ended: Signal,
}

impl Sizes {
    /// A change that is then rolled back is put right by the next pass.
    pub(in crate::storage) fn note_change(&self, id: BucketId, status: Option<Status>) {
        let mut known = self.known.borrow_mut();
        if !status.is_some_and(Status::is_readable) {
            known.remove(&id);
            self.arrived.borrow_mut().remove(&id);
        } else if let Some(bucket) = known.get_mut(&id) {
            bucket.is_pinned = status == Some(Status::Pinned);
        } else if self.wanted_since.get().is_some() {
            self.arrived.borrow_mut().insert(id);
        }
    }
}

impl<H: Host> Storage<H> {
    async fn measure(&self, ids: &[BucketId]) -> Result {
        let sizes = self.host.weigh(ids, Weighing::Everything).await?;
        for (&id, size) in ids.iter().zip(sizes) {
            self.sizes.known.borrow_mut().insert(id, BucketSize { id, is_pinned: false, size });
            self.sizes.arrived.borrow_mut().remove(&id);
            self.sizes.note_change(id, self.status(id));
        }
        Ok(())
    }

    async fn measure_arrivals(&self) -> Result {
        loop {
            let ids: Vec<_> = self.sizes.arrived.borrow().iter().take(PAGE).copied().collect();
            if ids.is_empty() {
                return Ok(());
            }
            self.measure(&ids).await?;
        }
    }

    async fn measure_all(&self) -> Result {
        let (sizes, began_at, mut after) = (&self.sizes, self.host.now(), 0);
        while after < BucketId::MAX {
            self.check_master()?;
            let ids = self.host.list_served(after, PAGE);
            let last = ids.last().copied().unwrap_or(BucketId::MAX);
            let listed: Vec<_> = (sizes.known.borrow().range((Excluded(after), Included(last))))
                .map(|(id, _)| *id)
                .collect();
            for id in listed.iter().filter(|id| !ids.contains(id)) {
                sizes.known.borrow_mut().remove(id);
            }
            self.measure(&ids).await?;
            self.measure_arrivals().await?;
            after = last;
        }
        let next_at = self.host.after((self.host.now() - began_at) * REST);
        sizes.pass.set(Some(Pass { began_at, next_at }));
        Ok(())
    }

    /// Starts whatever measuring is due.
    fn refresh_sizes(&self) {
        let (sizes, now) = (&self.sizes, self.host.now());
        if sizes.is_working.get() {
            return;
        }
        if sizes.pass.get().is_none_or(|pass| now > pass.next_at + STALE_TIME) {
            sizes.known.take();
            sizes.arrived.take();
            sizes.pass.take();
            sizes.wanted_since.set(Some(now));
        }
        let arrived = sizes.arrived.borrow().len();
        let is_due = sizes.pass.get().is_none_or(|pass| now >= pass.next_at)
            || sizes.known.borrow().len() + arrived != self.served() as usize;
        if is_due || arrived > 0 {
            sizes.is_working.set(true);
            self.spawn("sizes", async move |storage| {
                let _end = Finally(|| {
                    storage.sizes.is_working.set(false);
                    storage.sizes.ended.announce();
                });
                let result = match is_due {
                    true => storage.measure_all().await,
                    false => storage.measure_arrivals().await,
                };
                storage.sizes.failure.replace(result.err());
            });
        }
    }

    /// Answers once the sizes are as fresh as they will get, or after the timeout with those
    /// that there are.
    pub(in crate::storage) async fn await_sizes(&self, timeout: Time) -> Result<SizeReport> {
        self.check_master()?;
        self.refresh_sizes();
        let (sizes, deadline) = (&self.sizes, self.host.after(timeout.min(LONGEST_WAIT)));
        self.host.until(&sizes.ended, deadline, || !sizes.is_working.get()).await;
        self.check_master()?;
        if let Some(error) = sizes.failure.borrow().clone() {
            return Err(error);
        }
        let (buckets, now) =
            (sizes.known.borrow().values().copied().collect::<Vec<_>>(), self.host.now());
        let since = sizes.pass.get().map(|pass| pass.began_at).or(sizes.wanted_since.get());
        Ok(SizeReport {
            is_complete: buckets.len() == self.served() as usize,
            buckets: SizeList(buckets),
            age: now - since.unwrap_or(now),
        })
    }
}
