//! A storage's side of views; src/router/view has the router's. A request of a scan names the
//! buckets that this instance is to answer for. It is served if all their rows are here from its
//! beginning to its end, and is told which other buckets may have rows here meanwhile.
//!
//! That check alone makes the answer right, on any instance. Keeping the rows of a bucket that
//! has left only lets the check pass.

mod holdings;
mod keeping;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use self::holdings::{Holdings, is_whole};
use self::keeping::Keeping;
use crate::bucket::BucketId;
use crate::bucket::set::BucketSet;
use crate::bucket::state::{Record, Status};
use crate::protocol::error::{Error, Result};
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Listing, RECORDS_AT_ONCE, Span, Ticket, Urgency};
use crate::storage::context::Context;
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::records::Records;
use crate::storage::role::{Epoch, Role};

/// The first view waits this long for a moment at which no change of `_bucket` is pending.
const COMMIT_TIME: Duration = seconds(1.0);

/// A request that is being served.
pub type RunId = u64;

struct Run {
    name: String,
    buckets: Rc<BucketSet>,
    /// It only grows: a row that was read before a yield may be judged after it.
    hidden: Vec<BucketId>,
    /// One of its buckets, whose rows may have been deleted under it.
    lost: Option<BucketId>,
}

/// What is here, at one version of `_bucket` and in one role.
struct Stock {
    moment: (u64, Epoch),
    listing: Listing,
    owned: Rc<BucketSet>,
    name: String,
    /// The other buckets that have a record.
    unowned: Vec<BucketId>,
}

pub struct Views<H: RecordStore + Replication + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    holdings: RefCell<Holdings>,
    stock: RefCell<Option<Rc<Stock>>>,
    keeping: RefCell<Keeping>,
    runs: RefCell<BTreeMap<RunId, Run>>,
    last_run: Cell<RunId>,
}

impl<H: RecordStore + Replication + RoleControl> Views<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>, records: &Rc<Records<H>>) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            holdings: RefCell::default(),
            stock: RefCell::default(),
            keeping: RefCell::default(),
            runs: RefCell::default(),
            last_run: Cell::default(),
        })
    }

    /// A record comes before its bucket's rows, and becomes `garbage` before they go.
    pub fn note_change(&self, id: BucketId, old: Option<&Record>, new: Option<&Record>) {
        self.holdings.borrow_mut().note_change(id, old, new);
        for run in self.runs.borrow_mut().values_mut() {
            if !run.buckets.contains(id) {
                run.hidden.extend(old.is_none().then_some(id));
            } else if !new.is_some_and(|record| is_whole(record.status)) {
                run.lost = Some(id);
            }
        }
    }

    /// Reads `_bucket` for the first view, a page at a time.
    pub async fn prepare(&self) -> Result {
        let (host, holdings) = (&self.host, &self.holdings);
        let may_read = || holdings.borrow().is_following() || !host.is_pending(None);
        if !host.until(&self.context.changed, host.after(COMMIT_TIME), may_read).await {
            return Err(lost("a change of _bucket has not been committed"));
        } else if !holdings.borrow().is_following() {
            holdings.replace(Holdings::follow(host.list_by(|_| true, usize::MAX)?));
        }
        loop {
            holdings.borrow_mut().read_some(RECORDS_AT_ONCE, |id| host.record(id))?;
            if !holdings.borrow().is_following() || holdings.borrow().is_ready() {
                return Ok(());
            }
            host.sleep(Duration::ZERO).await;
        }
    }

    /// Whether no other replicaset can have taken a write to the bucket. A replica is behind in
    /// any case. A master that is not running the transfer cannot tell how it ended.
    fn is_owned(&self, id: BucketId, status: Status) -> bool {
        match status {
            Status::Sending if self.role.is_master() => {
                self.role.authority().is_ok() && self.records.is_busy(id)
            }
            _ => status.is_readable(),
        }
    }

    fn take_stock(&self, moment: (u64, Epoch)) -> Stock {
        let (mut listing, mut owned) = (Listing::default(), BucketSet::default());
        let mut unowned = Vec::new();
        for (&id, Record { status, destination, generation, .. }) in
            self.holdings.borrow().records()
        {
            let is_withheld = self.records.is_withheld(id);
            if is_withheld || !self.is_owned(id, *status) {
                unowned.push(id);
                let entry = destination.clone().map(|peer| (id, peer));
                if *status == Status::Receiving {
                    listing.arriving.extend(entry);
                } else if is_whole(*status) && !is_withheld {
                    listing.leaving.extend(entry);
                }
                continue;
            }
            owned.push(id);
            // `sending` has the generation that the destination's copy will have.
            let generation = generation.saturating_sub((*status == Status::Sending).into());
            match listing.owned.last_mut() {
                Some(span) if span.last + 1 == id && span.generation == generation => {
                    span.last = id
                }
                _ => listing.owned.push(Span { first: id, last: id, generation }),
            }
        }
        Stock { moment, listing, name: owned.name(), owned: Rc::new(owned), unowned }
    }

    /// `None` until `prepare` has run.
    fn stock(&self) -> Result<Option<Rc<Stock>>> {
        let host = &self.host;
        // The host begins to tell of changes only once it is asked after `_bucket` was created.
        if self.holdings.borrow().records().is_empty() {
            host.count(None)?;
        }
        let moment = (self.records.version.get(), self.role.epoch());
        if let Some(stock) = self.stock.borrow().as_ref().filter(|stock| stock.moment == moment) {
            return Ok(Some(stock.clone()));
        } else if !self.holdings.borrow().is_ready() {
            return Ok(None);
        }
        let is_pending = |id| host.is_pending(Some(id));
        let is_settled = self.holdings.borrow_mut().settle(is_pending, |id| host.record(id))?;
        // Nor does it tell of a truncation.
        if is_settled && host.count(None)? as usize != self.holdings.borrow().records().len() {
            self.holdings.take();
            return Ok(None);
        }
        let stock = Rc::new(self.take_stock(moment));
        self.stock.replace(Some(stock.clone()));
        Ok(Some(stock))
    }

    /// A master that is still taking over may lack writes that its predecessor acknowledged.
    fn check_role(&self, needs_master: bool) -> Result {
        let is_master = self.role.is_master() && !self.role.is_taking_over();
        if needs_master && !is_master { Err(self.role.not_master()) } else { Ok(()) }
    }

    pub async fn list(&self, needs_master: bool) -> Result<Listing> {
        self.prepare().await?;
        self.check_role(needs_master)?;
        let stock = self.stock()?.ok_or_else(|| lost("_bucket was replaced"))?;
        self.keeping.borrow_mut().note_listing(&stock.name, &stock.owned, self.host.now());
        let config = &self.context.place().config;
        let replicasets = config.sharding.keys().cloned().collect();
        Ok(Listing { bucket_count: config.bucket_count, replicasets, ..stock.listing.clone() })
    }

    /// The buckets to hide from a view that is not simply what this instance owns.
    fn check_whole(&self, buckets: &BucketSet) -> Result<Vec<BucketId>> {
        let holdings = self.holdings.borrow();
        let is_here = |id| holdings.records().get(&id).is_some_and(|r| is_whole(r.status));
        match buckets.iter().find(|&id| !is_here(id) || self.records.is_withheld(id)) {
            Some(id) => Err(lost(format!("the rows of bucket {id} are not here"))),
            None => {
                Ok(holdings.records().keys().copied().filter(|&id| !buckets.contains(id)).collect())
            }
        }
    }

    /// The host serves the request, and then calls `end`. `None` has it call `prepare` first.
    pub fn begin(&self, ticket: Ticket) -> Result<Option<RunId>> {
        let Ticket { name, buckets, is_shared, needs_master } = ticket;
        self.check_role(needs_master)?;
        let Some(stock) = self.stock()? else { return Ok(None) };
        if buckets.is_some() {
            self.keeping.borrow_mut().note_first_request(&name);
        }
        let (buckets, hidden) = if name == stock.name {
            (stock.owned.clone(), stock.unowned.clone())
        } else if is_shared {
            return Err(lost("buckets have moved since it was taken"));
        } else {
            let known = self.keeping.borrow().find(&name);
            let given = || buckets.filter(|buckets| buckets.name() == name).map(Rc::new);
            let buckets = known.or_else(given).ok_or_else(|| lost("it is not known here"))?;
            let hidden = self.check_whole(&buckets)?;
            (buckets, hidden)
        };
        self.last_run.update(|id| id + 1);
        self.runs
            .borrow_mut()
            .insert(self.last_run.get(), Run { name, buckets, hidden, lost: None });
        Ok(Some(self.last_run.get()))
    }

    /// The buckets whose rows the request must leave out, but for the first `known` of them.
    pub fn hidden(&self, run: RunId, known: usize) -> Vec<BucketId> {
        let runs = self.runs.borrow();
        runs.get(&run).and_then(|run| run.hidden.get(known..)).unwrap_or_default().to_vec()
    }

    pub fn shows(&self, run: RunId, id: BucketId) -> bool {
        self.runs.borrow().get(&run).is_some_and(|run| run.buckets.contains(id))
    }

    /// Fails if the answer must not be used. `has_more` is set if the scan may ask again.
    pub fn end(&self, run: RunId, has_more: bool) -> Result {
        let run = self.runs.borrow_mut().remove(&run).ok_or_else(|| lost("it has ended"))?;
        if let Some(id) = run.lost {
            return Err(lost(format!("the rows of bucket {id} were deleted while they were read")));
        } else if has_more {
            self.keeping.borrow_mut().note_page(&run.name, &run.buckets, self.host.now());
        }
        Ok(())
    }

    /// Whether the rows of a bucket that has left should stay for now.
    pub fn keeps(&self, id: BucketId, urgency: Option<Urgency>) -> bool {
        self.runs.borrow().values().any(|run| run.buckets.contains(id))
            || self.keeping.borrow().keeps(id, urgency, self.host.now())
    }
}

fn lost(reason: impl Into<String>) -> Error {
    Error::ViewIsLost { reason: reason.into() }
}
