//! With elections a transfer passes by an instance that is slow or out of reach. A call that began
//! while that instance led may still hold a write reference. If it leads again, the call must not
//! write to a bucket that has left.

use std::collections::BTreeSet;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::records::Records;

impl<H: RecordStore + Replication + RoleControl> Records<H> {
    fn edit_fences(&self, edit: impl FnOnce(&mut BTreeSet<BucketId>)) {
        let mut ids = self.fenced.borrow().clone();
        edit(&mut ids);
        if self.fenced.replace(ids.clone()) != ids {
            self.host.fence(&Vec::from_iter(ids));
        }
    }

    /// A change has given the bucket that status.
    pub fn fence(&self, id: BucketId, status: Option<Status>) {
        // A provisional master's calls are safe: what its predecessor did unseen had the same
        // outcome.
        let is_passed_by = || self.host.term().is_some() || !self.role.is_master();
        if status.is_some_and(|s| s.is_writable() || s == Status::Readonly) {
            self.edit_fences(|ids| _ = ids.remove(&id));
        } else if self.host.references(id).writes > 0 && is_passed_by() {
            self.edit_fences(|ids| _ = ids.insert(id));
        }
    }

    /// Lifts the fences of the buckets that no call holds any more.
    pub fn lift_fences(&self) {
        self.edit_fences(|ids| ids.retain(|&id| self.host.references(id).writes > 0));
    }
}
