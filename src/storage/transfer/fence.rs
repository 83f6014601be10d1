//! With elections a transfer passes by an instance that is slow or out of reach. A call that began
//! while that instance led may still hold a write reference. If it leads again, the call must not
//! write to a bucket that has left.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::storage::Storage;
use crate::storage::host::Host;

/// The host's watcher of each bucket whose rows take no write.
#[derive(Default)]
pub struct Fences(RefCell<BTreeMap<BucketId, Box<dyn Any>>>);

impl Fences {
    pub(super) fn has(&self, id: BucketId) -> bool {
        self.0.borrow().contains_key(&id)
    }
}

impl<H: Host> Storage<H> {
    /// A change has given the bucket that status.
    pub(in crate::storage) fn fence(&self, id: BucketId, status: Option<Status>) {
        if status.is_some_and(|s| s.is_writable() || s == Status::Readonly) {
            self.fences.0.borrow_mut().remove(&id);
            return;
        }
        // An heir's calls are safe: what its predecessor did unseen had the same outcome.
        let is_passed_by = || self.host.term().is_some() || !self.is_master();
        if self.host.references(id).writes > 0 && is_passed_by() && !self.fences.has(id) {
            let watcher = Box::new(self.host.watch_writes(id));
            self.fences.0.borrow_mut().insert(id, watcher);
        }
    }

    /// Lifts the fences of the buckets that no call holds any more.
    pub(in crate::storage) fn lift_fences(&self) {
        self.fences.0.borrow_mut().retain(|&id, _| self.host.references(id).writes > 0);
    }
}
