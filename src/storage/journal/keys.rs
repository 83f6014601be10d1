//! The keys that a follower has yet to deal with, and the search for their rows.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::bucket::BucketId;
use crate::iproto::scan;
use crate::limits::CHANGED_KEY_BYTES;
use crate::protocol::error::Result;
use crate::protocol::wire::{Found, Index, Rows};
use crate::storage::host::{Key, Keys, Logged, WriteLog};
use crate::storage::journal::blind;

/// Keys that are looked up without a pause.
const KEYS_AT_ONCE: usize = 500;

pub struct Backlog {
    most_keys: usize,
    lists: Vec<Rc<Keys>>,
    count: usize,
    bytes: usize,
    /// Why it lacks some keys.
    flaw: Option<String>,
}

impl Backlog {
    pub fn new(most_keys: usize) -> Self {
        Self { most_keys, lists: Vec::new(), count: 0, bytes: 0, flaw: None }
    }

    /// A key counts each time that it was written.
    pub fn count(&self) -> usize {
        self.count
    }

    /// How much of its limit it takes. Above 1 it has overflowed.
    pub fn fullness(&self) -> f64 {
        let by_count = self.count as f64 / self.most_keys as f64;
        by_count.max(self.bytes as f64 / CHANGED_KEY_BYTES as f64)
    }

    pub fn add(&mut self, entry: &Logged) {
        match entry {
            _ if self.flaw.is_some() => {}
            Logged::Keys(list) => {
                self.lists.push(list.clone());
                self.count += list.keys.len();
                self.bytes += list.keys.iter().map(|key| key.len()).sum::<usize>();
                if self.fullness() > 1.0 {
                    self.spoil("more rows changed than a transfer can keep track of");
                }
            }
            Logged::Record { .. } => {}
            Logged::Unknown(cause) => self.spoil(cause),
        }
    }

    pub fn extend(&mut self, lists: Vec<Rc<Keys>>) {
        lists.into_iter().for_each(|list| self.add(&Logged::Keys(list)));
    }

    fn spoil(&mut self, cause: &str) {
        (self.lists, self.flaw) = (Vec::new(), Some(cause.to_owned()));
    }

    /// Fails unless it has every key that has changed.
    pub fn check(&self) -> Result {
        self.flaw.as_ref().map_or(Ok(()), |cause| Err(blind(cause)))
    }

    /// Forgets the keys, and that there were too many. A log that could not be read stays a flaw.
    pub fn clear(&mut self) -> Result {
        if self.fullness() <= 1.0 {
            self.check()?;
        }
        *self = Self::new(self.most_keys);
        Ok(())
    }

    pub fn take(&mut self) -> Result<Vec<Rc<Keys>>> {
        self.check()?;
        Ok(std::mem::replace(self, Self::new(self.most_keys)).lists)
    }
}

pub struct Finding {
    pub key: Key,
    /// Absent if none of the buckets has a row with that key.
    pub row: Option<Found>,
}

/// Looks up the rows of changed keys, each key once.
pub struct Search<'a> {
    ids: &'a [BucketId],
    /// The last is next.
    lists: Vec<(Index, Vec<Key>)>,
}

impl<'a> Search<'a> {
    /// Secondary keys come first, and then each space after those that it refers to.
    pub fn new(host: &impl WriteLog, ids: &'a [BucketId], changed: &[Rc<Keys>]) -> Self {
        let mut distinct = BTreeMap::<_, BTreeSet<_>>::new();
        for list in changed {
            distinct.entry(&list.index).or_default().extend(&list.keys);
        }
        let spaces = if distinct.is_empty() { Vec::new() } else { host.spaces() };
        let rank = |index: &Index| {
            Some((index.name.is_none(), spaces.iter().position(|s| s.name == index.space)?))
        };
        let lists = distinct.into_iter().filter(|(index, _)| rank(index).is_some());
        let mut lists: Vec<(Index, Vec<Key>)> = lists
            .map(|(index, keys)| (index.clone(), keys.into_iter().cloned().collect()))
            .collect();
        lists.sort_by_key(|(index, _)| std::cmp::Reverse(rank(index)));
        Self { ids, lists }
    }

    /// Some keys of one index, with what a read shows now. That may not be committed yet.
    pub async fn glance(&mut self, host: &impl WriteLog) -> Result<Option<(Index, Vec<Finding>)>> {
        self.lists.retain(|(_, keys)| !keys.is_empty());
        let Some((index, keys)) = self.lists.last_mut() else { return Ok(None) };
        let next = keys.iter().rev().take(KEYS_AT_ONCE);
        let next = Rows::from(next.flat_map(|key| key.iter().copied()).collect::<Vec<_>>());
        let rows = host.find_rows(index, self.ids, &next).await?;
        let keys = keys.drain(keys.len() - rows.len()..).rev();
        Ok(Some((index.clone(), keys.zip(rows).map(|(key, row)| Finding { key, row }).collect())))
    }

    /// The same, once what was read is known to be committed.
    pub async fn next(&mut self, host: &impl WriteLog) -> Result<Option<(Index, Vec<Finding>)>> {
        let found = self.glance(host).await?;
        if found.is_some() {
            host.await_commits().await?;
        }
        Ok(found)
    }
}

/// The rows that the buckets have for those keys.
pub async fn find_all(
    host: &impl WriteLog,
    index: Index,
    ids: &[BucketId],
    keys: &Rows,
) -> Result<Vec<Found>> {
    let keys = Keys::of(index, scan::values(keys).map(Key::from).collect());
    let (mut search, mut rows) = (Search::new(host, ids, &[Rc::new(keys)]), Vec::new());
    while let Some((_, findings)) = search.glance(host).await? {
        rows.extend(findings.into_iter().flat_map(|finding| finding.row));
    }
    Ok(rows)
}
