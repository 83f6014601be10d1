//! How long the rows of a bucket that has left are kept for scans. Nobody tells a storage that a
//! scan was abandoned, so each use of a view keeps its buckets for a while.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::set::BucketSet;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wire::Urgency;

/// After a listing, for the scan's first request.
pub const LISTING_TIME: Duration = seconds(0.25);
/// After a page that is not the last.
pub const LIFETIME: Duration = seconds(60.0);
/// A view that is not among these many must come with its buckets again.
const MOST_NAMES: usize = 16;

/// A view that has been idle for this long gives way. Each is well within what its waiter allows.
fn idle_time(urgency: Urgency) -> Duration {
    match urgency {
        Urgency::Return => seconds(0.5),
        Urgency::MapReduce => seconds(0.1),
    }
}

#[derive(Clone, Copy, Default)]
struct Use {
    at: Instant,
    keeps_until: Instant,
}

impl Use {
    fn merge(&mut self, other: Self) {
        (self.at, self.keeps_until) =
            (self.at.max(other.at), self.keeps_until.max(other.keeps_until));
    }

    fn keeps(self, urgency: Option<Urgency>, now: Instant) -> bool {
        now < self.keeps_until && urgency.is_none_or(|urgency| now < self.at + idle_time(urgency))
    }
}

struct Named {
    name: String,
    buckets: Rc<BucketSet>,
    used: Use,
}

#[derive(Default)]
pub struct Keeping {
    /// The latest first.
    named: VecDeque<Named>,
    /// What is left of the views whose names are forgotten.
    by_bucket: BTreeMap<BucketId, Use>,
}

impl Keeping {
    pub fn find(&self, name: &str) -> Option<Rc<BucketSet>> {
        self.named.iter().find(|view| view.name == name).map(|view| view.buckets.clone())
    }

    pub fn keep(&mut self, name: &str, buckets: &Rc<BucketSet>, now: Instant, time: Duration) {
        let position = self.named.iter().position(|view| view.name == name);
        let mut view =
            position.and_then(|position| self.named.remove(position)).unwrap_or_else(|| Named {
                name: name.to_owned(),
                buckets: buckets.clone(),
                used: Use::default(),
            });
        view.used.merge(Use { at: now, keeps_until: now + time });
        self.named.push_front(view);
        if self.named.len() > MOST_NAMES
            && let Some(Named { buckets, used, .. }) = self.named.pop_back()
        {
            self.by_bucket.retain(|_, used| used.keeps(None, now));
            if used.keeps(None, now) {
                buckets.iter().for_each(|id| self.by_bucket.entry(id).or_default().merge(used));
            }
        }
    }

    pub fn keeps(&self, id: BucketId, urgency: Option<Urgency>, now: Instant) -> bool {
        let named = self.named.iter().filter(|view| view.buckets.contains(id));
        named.map(|view| &view.used).chain(self.by_bucket.get(&id)).any(|u| u.keeps(urgency, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_keeps_its_buckets_for_its_lifetime_unless_it_is_idle_and_in_the_way() {
        let (mut keeping, start) = (Keeping::default(), Instant::at(0.0));
        let only = |id| Rc::new(BucketSet::from_iter([id]));
        keeping.keep("first", &only(1), start, LIFETIME);
        for is_forgotten in [false, true] {
            assert_eq!(keeping.find("first").is_none(), is_forgotten);
            let keeps = |id, urgency, at| keeping.keeps(id, urgency, Instant::at(at));
            assert!(keeps(1, None, 59.0) && !keeps(1, None, 61.0) && !keeps(3, None, 0.0));
            assert!(keeps(1, Some(Urgency::Return), 0.3));
            assert!(!keeps(1, Some(Urgency::MapReduce), 0.3));
            (0..MOST_NAMES).for_each(|n| keeping.keep(&n.to_string(), &only(2), start, LIFETIME));
        }
    }
}
