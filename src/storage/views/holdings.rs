//! A copy of `_bucket` in native memory, from which views are made and checked without reading
//! every record again. While a change is uncommitted it shows the record that promises less.

use std::collections::{BTreeMap, BTreeSet};

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::protocol::error::Result;

/// Whether every row of a bucket with that status is here.
pub fn is_whole(status: Status) -> bool {
    status.is_readable() || status == Status::Sent
}

#[derive(Default)]
pub struct Holdings {
    /// Changes are noted only from the first view on.
    is_following: bool,
    records: BTreeMap<BucketId, Record>,
    /// Those that were here when it began to follow, and have not been read since.
    unread: BTreeSet<BucketId>,
    /// Those whose change may be undone.
    changed: BTreeSet<BucketId>,
}

impl Holdings {
    /// No change of `_bucket` may be pending.
    pub fn follow(ids: Vec<BucketId>) -> Self {
        Self { is_following: true, unread: BTreeSet::from_iter(ids), ..Self::default() }
    }

    pub fn is_following(&self) -> bool {
        self.is_following
    }

    pub fn is_ready(&self) -> bool {
        self.is_following && self.unread.is_empty()
    }

    pub fn records(&self) -> &BTreeMap<BucketId, Record> {
        &self.records
    }

    /// Reads up to `most` of the records that it began with.
    pub fn read_some(
        &mut self,
        most: usize,
        read: impl Fn(BucketId) -> Result<Option<Record>>,
    ) -> Result {
        for id in Vec::from_iter(self.unread.iter().copied().take(most)) {
            self.records.extend(read(id)?.map(|record| (id, record)));
            self.unread.remove(&id);
        }
        Ok(())
    }

    /// Readers may not see the rows of an earlier transaction, or their deletion, before this
    /// one is committed. So until then no bucket becomes whole, and none is forgotten.
    pub fn note_change(&mut self, id: BucketId, old: Option<&Record>, new: Option<&Record>) {
        if !self.is_following {
            return;
        }
        self.unread.remove(&id);
        self.changed.insert(id);
        let known = self.records.get(&id).or(old);
        let was_whole = known.is_some_and(|record| is_whole(record.status));
        let record = match new {
            Some(new) if was_whole || !is_whole(new.status) => new.clone(),
            Some(new) => {
                known.cloned().unwrap_or(Record { status: Status::Garbage, ..new.clone() })
            }
            None => Record::new(Status::Garbage, 0),
        };
        self.records.insert(id, record);
    }

    /// Reads the records whose changes have ended. Returns whether all have.
    pub fn settle(
        &mut self,
        is_pending: impl Fn(BucketId) -> bool,
        read: impl Fn(BucketId) -> Result<Option<Record>>,
    ) -> Result<bool> {
        for id in Vec::from_iter(self.changed.iter().copied().filter(|&id| !is_pending(id))) {
            match read(id)? {
                Some(record) => self.records.insert(id, record),
                None => self.records.remove(&id),
            };
            self.changed.remove(&id);
        }
        Ok(self.changed.is_empty())
    }
}
