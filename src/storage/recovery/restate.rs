//! An heir and the instance that came back apply each other's changes of a record in opposite
//! orders, and may end with different ones. Either may be master by then, and have restarted. So
//! a master compares its replicas' records with its own, and writes those that differ once more.

use std::collections::BTreeSet;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::storage::host::{Change, FOREVER, Host, Time};
use crate::storage::peers::Peers;
use crate::storage::role::RECORDS_AT_ONCE;
use crate::storage::service::Next;
use crate::storage::wait::Wait;
use crate::storage::wire::BucketRecords;
use crate::storage::{Result, Storage};

const COMPARE_TIME: Time = 10.0;

impl<H: Host> Storage<H> {
    /// The owned buckets whose record differs there. Others are written again in any case.
    async fn find_differences(&self, link: &H::Link, deadline: Time) -> Result<Vec<BucketId>> {
        let mut differing = Vec::new();
        if self.knows_succession(link, deadline).await? {
            let owned = Status::ALL.into_iter().filter(|status| status.is_writable());
            let ids: Vec<_> = owned.flat_map(|status| self.host.list(status, usize::MAX)).collect();
            for page in ids.chunks(RECORDS_AT_ONCE) {
                let question = BucketRecords { ids: page.to_vec() };
                let theirs = self.host.ask(link, deadline, question).await?.records.into_iter();
                let theirs =
                    theirs.filter(|(id, there)| self.host.record(*id).as_ref() != Some(there));
                differing.extend(theirs.map(|(id, _)| id));
            }
        }
        Ok(differing)
    }

    /// Returns whether every record has been dealt with.
    async fn restate(&self) -> Result<bool> {
        let (reign, deadline) = (self.authority()?, self.host.after(COMPARE_TIME));
        let compare = async |link: &H::Link| self.find_differences(link, deadline).await;
        let differing = self.await_each(&self.others(), deadline, compare).await?;
        let differing: BTreeSet<_> = differing.into_iter().flatten().collect();
        let rewrite = |&id: &BucketId| {
            let record = self.host.record(id)?;
            (record.status.is_writable() && !self.is_busy(id))
                .then_some(Change::Replace { id, record })
        };
        let changes: Vec<_> = differing.iter().filter_map(rewrite).collect();
        let is_all = changes.len() == differing.len();
        self.change(reign, changes).await.map(|()| is_all)
    }

    /// With elections, changes never cross.
    pub(in crate::storage) async fn restate_step(&self) -> Next {
        let are_equal = &self.recovery.are_records_equal;
        if are_equal.replace(true)
            || self.host.term().is_some()
            || Box::pin(self.restate()).await.unwrap_or(false)
        {
            return Next::after(FOREVER);
        }
        are_equal.set(false);
        Next::retry(None)
    }
}
