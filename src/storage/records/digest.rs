//! The digest of the buckets that are served here. Map-reduce calls, the rebalancer and the status
//! ask for it while buckets move, so it is kept up to date without reading every record again.

use std::collections::BTreeMap;

use crate::bucket::state::{Record, Status};
use crate::bucket::{BucketId, digest};
use crate::protocol::error::Result;
use crate::storage::host::RecordStore;

pub struct Digest {
    pub value: u32,
    pub count: u32,
    /// The buckets whose records may have changed, and whether each is in the value.
    touched: BTreeMap<BucketId, bool>,
}

fn is_served(record: Option<&Record>) -> bool {
    record.is_some_and(|record| record.status.is_readable())
}

impl Digest {
    /// It can be kept up to date only if no change was pending.
    pub fn read(host: &impl RecordStore) -> Result<Self> {
        let ids = host.list_by(Status::is_readable, usize::MAX)?;
        Ok(Self { count: ids.len() as u32, value: digest(ids), touched: BTreeMap::new() })
    }

    /// A statement has replaced that record. It may yet be undone.
    pub fn note_statement(&mut self, id: BucketId, old: Option<&Record>) {
        self.touched.entry(id).or_insert(is_served(old));
    }

    pub fn update(&mut self, host: &impl RecordStore) -> Result {
        for (id, was_served) in std::mem::take(&mut self.touched) {
            let is_served = is_served(host.record(id)?.as_ref());
            let change = i32::from(is_served) - i32::from(was_served);
            self.value = self.value.wrapping_add(digest([id]).wrapping_mul(change as u32));
            self.count = self.count.wrapping_add_signed(change);
            self.touched.extend(host.is_pending(Some(id)).then_some((id, is_served)));
        }
        Ok(())
    }
}
