//! A set of buckets, as ranges: a replicaset's buckets mostly have consecutive ids.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use super::BucketId;

/// The first and last id of each range, in order. No two ranges touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketSet(Vec<(BucketId, BucketId)>);

impl BucketSet {
    /// Adds a bucket whose id is higher than all that are here.
    pub fn push(&mut self, id: BucketId) {
        match self.0.last_mut() {
            Some((_, last)) if *last + 1 == id => *last = id,
            _ => self.0.push((id, id)),
        }
    }

    pub fn contains(&self, id: BucketId) -> bool {
        let range = self.0.get(self.0.partition_point(|&(_, last)| last < id));
        range.is_some_and(|&(first, _)| first <= id)
    }

    pub fn iter(&self) -> impl Iterator<Item = BucketId> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    /// The first and last id of each.
    pub fn ranges(&self) -> &[(BucketId, BucketId)] {
        &self.0
    }

    /// A short text that stands for these buckets on every instance.
    pub fn name(&self) -> String {
        let mut hash = Sha1::new();
        self.0.iter().flat_map(|&(a, b)| [a, b]).for_each(|id| hash.update(id.to_be_bytes()));
        BASE64_STANDARD_NO_PAD.encode(hash.finalize())
    }
}

/// The ids must come in order.
impl FromIterator<BucketId> for BucketSet {
    fn from_iter<I: IntoIterator<Item = BucketId>>(ids: I) -> Self {
        let mut set = Self::default();
        ids.into_iter().for_each(|id| set.push(id));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_has_the_buckets_that_it_was_given_and_is_named_by_them() {
        let ids = [1, 2, 3, 7, 9, 10];
        let set = BucketSet::from_iter(ids);
        assert_eq!(set.0, [(1, 3), (7, 7), (9, 10)]);
        assert_eq!(Vec::from_iter((0..12).filter(|&id| set.contains(id))), ids);
        assert_eq!(set.name(), BucketSet::from_iter(set.iter()).name());
        assert_ne!(set.name(), BucketSet::from_iter([1, 2, 3, 6, 9, 10]).name());
    }
}
