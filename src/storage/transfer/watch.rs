//! The primary keys that change in a bucket while it is copied. The host tells of each statement,
//! as a trigger sees it, and of the end of each transaction.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use crate::iproto::scan;
use crate::limits::CHANGED_KEY_BYTES;
use crate::storage::host::{Chunk, Rows};

type Key = Box<[u8]>;

/// Keys, by their space's name.
#[derive(Default)]
pub struct Keys {
    pub spaces: BTreeMap<String, BTreeSet<Key>>,
    count: usize,
    bytes: usize,
}

impl Keys {
    fn add(&mut self, space: &str, key: &[u8]) {
        if self.spaces.entry(space.to_owned()).or_default().insert(key.into()) {
            (self.count, self.bytes) = (self.count + 1, self.bytes + key.len());
        }
    }
}

/// Why a copy can no longer be exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Overflow,
    /// A change that could not be refused came after the last one was sent.
    LateChange,
}

pub struct Watch {
    most_keys: usize,
    changed: RefCell<Keys>,
    /// What each transaction that has not ended has changed. Until it ends, nobody can tell which
    /// of its rows will stay, so its keys count as changing all the time.
    open: RefCell<BTreeMap<u64, Keys>>,
    is_closed: Cell<bool>,
    pub flaw: Cell<Option<Flaw>>,
}

impl Watch {
    pub fn new(most_keys: usize) -> Self {
        Self {
            most_keys,
            changed: RefCell::default(),
            open: RefCell::default(),
            is_closed: Cell::new(false),
            flaw: Cell::new(None),
        }
    }

    pub fn backlog(&self) -> usize {
        self.changed.borrow().count
    }

    /// How much of its limit the backlog takes.
    pub fn fullness(&self) -> f64 {
        let Keys { count, bytes, .. } = *self.changed.borrow();
        (count as f64 / self.most_keys as f64).max(bytes as f64 / CHANGED_KEY_BYTES as f64)
    }

    /// Returns whether the statement may go on.
    pub fn note(&self, transaction: u64, space: &str, key: &[u8], can_refuse: bool) -> bool {
        let mut open = self.open.borrow_mut();
        if self.is_closed.get() && !open.contains_key(&transaction) {
            self.flaw.update(|flaw| if can_refuse { flaw } else { Some(Flaw::LateChange) });
            return !can_refuse;
        }
        if self.fullness() >= 1.0 {
            self.flaw.set(Some(Flaw::Overflow));
        } else {
            self.changed.borrow_mut().add(space, key);
            open.entry(transaction).or_default().add(space, key);
        }
        true
    }

    pub fn end_transaction(&self, transaction: u64) {
        self.open.borrow_mut().remove(&transaction);
    }

    /// From now on only the transactions that are open may write.
    pub fn close(&self) {
        self.is_closed.set(true);
    }

    pub fn has_open_transactions(&self) -> bool {
        !self.open.borrow().is_empty()
    }

    /// Takes the keys that have changed, and begins to collect the next.
    pub fn take(&self) -> Keys {
        let mut next = Keys::default();
        for (space, keys) in self.open.borrow().values().flat_map(|keys| &keys.spaces) {
            keys.iter().for_each(|key| next.add(space, key));
        }
        self.changed.replace(next)
    }

    pub fn has_changes_in(&self, space: &str) -> bool {
        self.changed.borrow().spaces.contains_key(space)
    }

    /// Leaves out the rows that have changed since `take`: the next round sends them. So all that
    /// the destination holds was in the bucket at one moment, and no unique index there conflicts.
    pub fn sift(&self, chunk: &mut Chunk, keys: &Rows) {
        let changed = self.changed.borrow();
        let Some(changed) = changed.spaces.get(&chunk.space) else { return };
        let (mut rows, mut keys, mut kept) = (&chunk.rows[..], &keys[..], Vec::new());
        while let Some((row, key)) = scan::value(&mut rows).zip(scan::value(&mut keys)) {
            if changed.contains(key) {
                chunk.count -= 1;
            } else {
                kept.extend_from_slice(row);
            }
        }
        chunk.rows = Rows::from(kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_stays_in_the_backlog_until_a_round_begins_after_its_transaction() {
        let watch = Watch::new(10);
        assert!(watch.note(1, "kv", &[0x91, 1], true));
        assert_eq!((watch.take().count, watch.backlog()), (1, 1));
        watch.end_transaction(1);
        assert_eq!((watch.take().count, watch.backlog()), (1, 0));
    }

    #[test]
    fn a_closed_watch_lets_only_open_transactions_go_on() {
        let watch = Watch::new(10);
        watch.note(1, "kv", &[0x91, 1], true);
        watch.close();
        assert!(watch.note(1, "kv", &[0x91, 2], true));
        assert!(!watch.note(2, "kv", &[0x91, 3], true));
        assert_eq!(watch.flaw.get(), None);
        assert!(watch.note(3, "kv", &[0x91, 3], false));
        assert_eq!(watch.flaw.get(), Some(Flaw::LateChange));
    }

    #[test]
    fn a_full_backlog_grows_no_more_and_spoils_the_copy() {
        let watch = Watch::new(2);
        (0..5).for_each(|key| assert!(watch.note(1, "kv", &[0x91, key], true)));
        assert_eq!((watch.backlog(), watch.flaw.get()), (2, Some(Flaw::Overflow)));
    }
}
