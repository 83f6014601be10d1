//! The sizes of the buckets that a master serves. They are measured in the background by reading
//! every row, and only when somebody asks for them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included};
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Signal, Wait};
use crate::rebalancer::size::{BucketSize, SizeList, SizeReport};
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RoleControl, Scales, Weighing};
use crate::storage::records::Records;
use crate::storage::role::Role;

/// Buckets that are measured between two looks at those that have arrived.
const PAGE: usize = 32;
/// After a pass over all buckets, none begins for so many times as long as it took.
const REST: u32 = 10;
/// Sizes that could have been measured again this long ago are too old to give.
const STALE_TIME: Duration = seconds(300.0);
const LONGEST_WAIT: Duration = seconds(60.0);

#[derive(Clone, Copy)]
struct Pass {
    began_at: Instant,
    next_at: Instant,
}

pub struct Sizes<H: RecordStore + Replication + RoleControl + Scales> {
    host: H,
    this: This<Self>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    known: RefCell<BTreeMap<BucketId, BucketSize>>,
    /// Buckets that have arrived, and have no size yet.
    arrived: RefCell<BTreeSet<BucketId>>,
    /// When somebody first asked.
    wanted_since: Cell<Option<Instant>>,
    /// The last one that ended.
    pass: Cell<Option<Pass>>,
    is_working: Cell<bool>,
    failure: RefCell<Option<Error>>,
    ended: Signal,
}

impl<H: RecordStore + Replication + RoleControl + Scales> Sizes<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>, records: &Rc<Records<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            role: role.clone(),
            records: records.clone(),
            known: RefCell::default(),
            arrived: RefCell::default(),
            wanted_since: Cell::default(),
            pass: Cell::default(),
            is_working: Cell::default(),
            failure: RefCell::default(),
            ended: Signal::default(),
        })
    }

    /// A change that is then rolled back is put right by the next pass.
    pub fn note_change(&self, id: BucketId, status: Option<Status>) {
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

    async fn measure(&self, ids: &[BucketId]) -> Result {
        let sizes = self.host.weigh(ids, Weighing::Everything).await?;
        for (&id, size) in ids.iter().zip(sizes) {
            self.known.borrow_mut().insert(id, BucketSize { id, is_pinned: false, size });
            self.arrived.borrow_mut().remove(&id);
            self.note_change(id, self.records.status(id)?);
        }
        Ok(())
    }

    async fn measure_arrivals(&self) -> Result {
        loop {
            let ids: Vec<_> = self.arrived.borrow().iter().take(PAGE).copied().collect();
            if ids.is_empty() {
                return Ok(());
            }
            self.measure(&ids).await?;
        }
    }

    async fn measure_all(&self) -> Result {
        let (began_at, mut after) = (self.host.now(), 0);
        while after < BucketId::MAX {
            self.role.check_master()?;
            let ids = self.host.list_served(after, PAGE)?;
            let last = ids.last().copied().unwrap_or(BucketId::MAX);
            let listed: Vec<_> = (self.known.borrow().range((Excluded(after), Included(last))))
                .map(|(id, _)| *id)
                .collect();
            for id in listed.iter().filter(|id| !ids.contains(id)) {
                self.known.borrow_mut().remove(id);
            }
            self.measure(&ids).await?;
            self.measure_arrivals().await?;
            after = last;
        }
        let next_at = self.host.after((self.host.now() - began_at) * REST);
        self.pass.set(Some(Pass { began_at, next_at }));
        Ok(())
    }

    /// Starts whatever measuring is due.
    fn refresh_sizes(&self) -> Result {
        let now = self.host.now();
        if self.is_working.get() {
            return Ok(());
        }
        if self.pass.get().is_none_or(|pass| now > pass.next_at + STALE_TIME) {
            self.known.take();
            self.arrived.take();
            self.pass.take();
            self.wanted_since.set(Some(now));
        }
        let arrived = self.arrived.borrow().len();
        let is_due = self.pass.get().is_none_or(|pass| now >= pass.next_at)
            || self.known.borrow().len() + arrived != self.records.served()? as usize;
        if is_due || arrived > 0 {
            self.is_working.set(true);
            self.this.spawn(&self.host, "sizes", async move |this| {
                let _end = Finally(|| {
                    this.is_working.set(false);
                    this.ended.announce();
                });
                let result = match is_due {
                    true => this.measure_all().await,
                    false => this.measure_arrivals().await,
                };
                this.failure.replace(result.err());
            });
        }
        Ok(())
    }

    /// Answers once the sizes are as fresh as they will get, or after the timeout with those
    /// that there are.
    pub async fn await_sizes(&self, timeout: Duration) -> Result<SizeReport> {
        self.role.check_master()?;
        self.refresh_sizes()?;
        let deadline = self.host.after(timeout.min(LONGEST_WAIT));
        self.host.until(&self.ended, deadline, || !self.is_working.get()).await;
        self.role.check_master()?;
        if let Some(error) = self.failure.borrow().clone() {
            return Err(error);
        }
        let (buckets, now) =
            (self.known.borrow().values().copied().collect::<Vec<_>>(), self.host.now());
        let since = self.pass.get().map(|pass| pass.began_at).or(self.wanted_since.get());
        Ok(SizeReport {
            is_complete: buckets.len() == self.records.served()? as usize,
            buckets: SizeList(buckets),
            age: (now - since.unwrap_or(now)).as_secs_f64(),
        })
    }
}
