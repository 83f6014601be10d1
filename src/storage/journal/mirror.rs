//! Stands in for the log where a space has none: it keeps a checksum for each row that has been
//! dealt with, and finds the changes by reading all the rows again.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::bucket::BucketId;
use crate::iproto::scan;
use crate::protocol::error::Result;
use crate::protocol::wire::{Index, Rows};
use crate::storage::host::{Key, Keys, WriteLog};

#[derive(Default)]
pub struct Mirror {
    /// By the names of the spaces that are not logged: each row's bucket and checksum.
    spaces: BTreeMap<String, BTreeMap<Key, (BucketId, u32)>>,
}

impl Mirror {
    pub fn new(host: &impl WriteLog) -> Self {
        let unlogged = host.spaces().into_iter().filter(|space| !space.is_logged);
        Self { spaces: unlogged.map(|space| (space.name, BTreeMap::new())).collect() }
    }

    pub fn note(&mut self, host: &impl WriteLog, space: &str, id: BucketId, rows: &Rows) -> Result {
        if let Some(known) = self.spaces.get_mut(space) {
            let sums = scan::values(rows).map(|row| (id, crc32c::crc32c(row)));
            known.extend(host.keys_of(space, rows)?.into_iter().zip(sums));
        }
        Ok(())
    }

    pub fn forget<'a>(&mut self, space: &str, keys: impl IntoIterator<Item = &'a [u8]>) {
        if let Some(known) = self.spaces.get_mut(space) {
            keys.into_iter().for_each(|key| _ = known.remove(key));
        }
    }

    /// Whether the space has no log, and the row is not the one that was noted.
    pub fn differs(&self, space: &str, key: &[u8], row: &[u8]) -> bool {
        let known = self.spaces.get(space);
        known.is_some_and(|known| known.get(key).is_none_or(|it| it.1 != crc32c::crc32c(row)))
    }

    pub fn covers(&self, space: &str) -> bool {
        self.spaces.contains_key(space)
    }

    pub fn merge(&mut self, other: Self) {
        for (space, known) in other.spaces {
            self.spaces.entry(space).or_default().extend(known);
        }
    }

    /// The rows of those buckets as they are now.
    pub async fn read(host: &impl WriteLog, ids: &[BucketId]) -> Result<Self> {
        let mut now = Self::new(host);
        if !now.spaces.is_empty() {
            let names: Vec<_> = now.spaces.keys().cloned().collect();
            let mut reader = host.open_rows(ids, Some(&names)).await?;
            while let Some(chunk) = host.read_rows(&mut reader).await? {
                now.note(host, &chunk.space, chunk.bucket, &chunk.rows)?;
            }
        }
        Ok(now)
    }

    /// The keys whose rows in those buckets have been added, changed or deleted in `now`.
    pub fn changes(&self, now: &Self, ids: &[BucketId]) -> Vec<Rc<Keys>> {
        let none = BTreeMap::new();
        let lists = now.spaces.iter().map(|(space, now)| {
            let known = self.spaces.get(space).unwrap_or(&none);
            let changed = now.iter().filter(|(key, row)| known.get(*key) != Some(row));
            let gone =
                known.iter().filter(|(k, row)| ids.contains(&row.0) && !now.contains_key(*k));
            let keys = changed.chain(gone).map(|(key, _)| key.clone()).collect();
            Keys::of(Index::primary(space), keys)
        });
        lists.filter(|list| !list.keys.is_empty()).map(Rc::new).collect()
    }
}
