//! A provisional master and the instance that came back apply each other's changes of a record in
//! opposite orders, and may end with different ones. Either may be master by then, and have
//! restarted. So a master compares its replicas' records with its own, and writes those that differ
//! once more.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::protocol::error::Result;
use crate::protocol::network::Link;
use crate::protocol::peers::Peers;
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BucketRecords, RECORDS_AT_ONCE};
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::{Change, RecordStore, Replication, RoleControl};
use crate::storage::records::Records;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;

const COMPARE_TIME: Duration = seconds(10.0);

pub struct Restater<H: RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    pub service: Rc<Service>,
    /// Since the replicas' records were compared, no other master has changed one.
    are_records_equal: Cell<bool>,
}

impl<H: RecordStore + Replication + RoleControl> Restater<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            service: Service::new("restate"),
            are_records_equal: Cell::default(),
        })
    }

    /// Another master has changed a record.
    pub fn note_foreign_change(&self) {
        if self.are_records_equal.replace(false) {
            self.service.wake();
        }
    }

    pub fn forget_comparison(&self) {
        self.are_records_equal.set(false);
    }

    /// The owned buckets whose record differs there. Others are written again in any case.
    async fn find_differences(&self, link: &H::Link, deadline: Instant) -> Result<Vec<BucketId>> {
        let mut differing = Vec::new();
        if link.is_ours() {
            let ids = self.host.list_by(Status::is_writable, usize::MAX)?;
            for page in ids.chunks(RECORDS_AT_ONCE) {
                let question = BucketRecords { ids: page.to_vec() };
                for (id, there) in self.host.ask(link, deadline, question).await?.records {
                    differing.extend((self.host.record(id)? != Some(there)).then_some(id));
                }
            }
        }
        Ok(differing)
    }

    /// Returns whether every record has been dealt with.
    async fn restate(&self) -> Result<bool> {
        let (epoch, deadline) = (self.role.authority()?, self.host.after(COMPARE_TIME));
        let compare = async |link: &H::Link| self.find_differences(link, deadline).await;
        let differing =
            self.replicas.await_each(&self.replicas.others(), deadline, compare).await?;
        let differing: BTreeSet<_> = differing.into_iter().flatten().collect();
        let rewrite = |&id: &BucketId| {
            let record = self.host.record(id).ok()??;
            (record.status.is_writable() && !self.records.is_busy(id))
                .then_some(Change::Replace { id, record })
        };
        let changes: Vec<_> = differing.iter().filter_map(rewrite).collect();
        let is_all = changes.len() == differing.len();
        self.records.change(epoch, changes).await.map(|()| is_all)
    }

    /// With elections, changes never cross.
    async fn restate_step(&self) -> Next {
        let are_equal = &self.are_records_equal;
        if are_equal.replace(true)
            || self.host.term().is_some()
            || Box::pin(self.restate()).await.unwrap_or(false)
        {
            return Next::after(FOREVER);
        }
        are_equal.set(false);
        Next::retry(None)
    }

    /// Starts, wakes or stops its service.
    pub fn run_if(&self, should_run: bool) {
        self.this.set_running(&self.host, &self.service, should_run, async |this| {
            this.restate_step().await
        });
    }
}
