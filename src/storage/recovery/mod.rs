//! The recovery service: settles the buckets that a broken transfer left `readonly`, `sending` or
//! `receiving`. It runs on a master that has authority, or is a provisional master.

pub mod answer;
pub mod ask;
pub mod restate;
pub mod verdict;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use ask::Decision;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::Result;
use crate::protocol::network::Level;
use crate::protocol::time::{FOREVER, seconds};
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RestoreMark, RoleControl};
use crate::storage::records::Records;
use crate::storage::recovery::ask::Inquiry;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;

/// A source that falls silent announces nothing.
const WATCH_PAUSE: Duration = seconds(0.5);

pub struct Recovery<H: RecordStore + Replication + RestoreMark + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    inquiry: Rc<Inquiry<H>>,
    pub service: Rc<Service>,
    /// Buckets that the running step may still decide.
    pub(super) open: RefCell<BTreeSet<BucketId>>,
}

impl<H: RecordStore + Replication + RestoreMark + RoleControl> Recovery<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
        inquiry: &Rc<Inquiry<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            inquiry: inquiry.clone(),
            service: Service::new("recovery"),
            open: RefCell::default(),
        })
    }

    async fn recovery_step(&self) -> Next {
        self.settle_all().await.unwrap_or_else(|e| Next::retry(Some(self.host.describe(&e))))
    }

    async fn settle_all(&self) -> Result<Next> {
        let mut ids = self.host.list_by(Status::is_moving, usize::MAX)?;
        let Some(epoch) = self.role.right_to_settle().ok().filter(|_| !ids.is_empty()) else {
            return Ok(Next::after(FOREVER));
        };
        ids.retain(|&id| !self.records.is_busy(id) && !self.records.is_arriving(id));
        if ids.is_empty() {
            return Ok(Next::after(WATCH_PAUSE));
        }
        self.service.set_activity("recovering");
        self.open.replace(ids.iter().copied().collect());
        let (decisions, mut problem) = self.inquiry.decide(&ids).await?;
        // A destination's word rules out only dropping the copy. If it voided keeping it too, a
        // source that asks again and again could hold the bucket up for ever.
        let is_open = |Decision { case, status, .. }: &&Decision| {
            let keeps_copy = case.record.status == Status::Receiving && *status == Status::Active;
            (keeps_copy || self.open.borrow().contains(&case.id)) && self.inquiry.still_stands(case)
        };
        for decision in decisions.iter().filter(is_open) {
            let (id, was, status) =
                (decision.case.id, decision.case.record.status, decision.status);
            match self.records.set_status(epoch, &[id], status, decision.owner.as_ref()).await {
                Ok(()) => {
                    let format = "recovery: a '%s' bucket, %s, is now '%s'";
                    self.host.log(Level::Info, format, &[&was, &id, &status]);
                }
                Err(error) => _ = problem.get_or_insert_with(|| self.host.describe(&error)),
            }
        }
        Ok(Next::retry(problem))
    }

    /// Starts, wakes or stops its service.
    pub fn run_if(&self, should_run: bool) {
        self.this.set_running(&self.host, &self.service, should_run, async |this| {
            this.recovery_step().await
        });
    }
}
