//! How long the rows of a bucket that has left are kept for scans. Nobody tells a storage that a
//! scan was abandoned, so each use of a view keeps its buckets for a while.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::set::BucketSet;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wire::Urgency;

/// After a listing, unless the scan's first request comes sooner.
const LISTING_TIME: Duration = seconds(0.25);
/// After a page that is not the last.
const LIFETIME: Duration = seconds(60.0);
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
    /// By pages that were not the last.
    used: Use,
    /// By listings, for as long as `awaited` of them have been followed by no request.
    listed: Use,
    awaited: u32,
}

impl Named {
    fn uses(&self) -> impl Iterator<Item = Use> {
        [Some(self.used), (self.awaited > 0).then_some(self.listed)].into_iter().flatten()
    }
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

    /// Makes the view the latest.
    fn touch(&mut self, name: &str, buckets: &Rc<BucketSet>, now: Instant) -> &mut Named {
        let position = self.named.iter().position(|view| view.name == name);
        let view =
            position.and_then(|position| self.named.remove(position)).unwrap_or_else(|| Named {
                name: name.to_owned(),
                buckets: buckets.clone(),
                used: Use::default(),
                listed: Use::default(),
                awaited: 0,
            });
        self.named.push_front(view);
        if self.named.len() > MOST_NAMES
            && let Some(oldest) = self.named.pop_back()
        {
            self.by_bucket.retain(|_, used| used.keeps(None, now));
            for used in oldest.uses().filter(|used| used.keeps(None, now)) {
                let buckets = oldest.buckets.iter();
                buckets.for_each(|id| self.by_bucket.entry(id).or_default().merge(used));
            }
        }
        &mut self.named[0]
    }

    pub fn note_listing(&mut self, name: &str, buckets: &Rc<BucketSet>, now: Instant) {
        let view = self.touch(name, buckets, now);
        view.awaited = if view.listed.keeps(None, now) { view.awaited + 1 } else { 1 };
        view.listed = Use { at: now, keeps_until: now + LISTING_TIME };
    }

    /// The request that follows a listing has come, and keeps the buckets itself.
    pub fn note_first_request(&mut self, name: &str) {
        if let Some(view) = self.named.iter_mut().find(|view| view.name == name) {
            view.awaited = view.awaited.saturating_sub(1);
        }
    }

    /// The scan may ask for another page.
    pub fn note_page(&mut self, name: &str, buckets: &Rc<BucketSet>, now: Instant) {
        self.touch(name, buckets, now).used = Use { at: now, keeps_until: now + LIFETIME };
    }

    pub fn keeps(&self, id: BucketId, urgency: Option<Urgency>, now: Instant) -> bool {
        let named = self.named.iter().filter(|view| view.buckets.contains(id));
        let mut uses = named.flat_map(Named::uses).chain(self.by_bucket.get(&id).copied());
        uses.any(|used| used.keeps(urgency, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_keeps_its_buckets_for_its_lifetime_unless_it_is_idle_and_in_the_way() {
        let (mut keeping, start) = (Keeping::default(), Instant::at(0.0));
        let only = |id| Rc::new(BucketSet::from_iter([id]));
        keeping.note_page("first", &only(1), start);
        for is_forgotten in [false, true] {
            assert_eq!(keeping.find("first").is_none(), is_forgotten);
            let keeps = |id, urgency, at| keeping.keeps(id, urgency, Instant::at(at));
            assert!(keeps(1, None, 59.0) && !keeps(1, None, 61.0) && !keeps(3, None, 0.0));
            assert!(keeps(1, Some(Urgency::Return), 0.3));
            assert!(!keeps(1, Some(Urgency::MapReduce), 0.3));
            (0..MOST_NAMES).for_each(|n| keeping.note_page(&n.to_string(), &only(2), start));
        }
    }

    #[test]
    fn listings_keep_their_buckets_only_until_each_is_followed_by_its_request() {
        let (mut keeping, buckets) = (Keeping::default(), Rc::new(BucketSet::from_iter([1])));
        keeping.note_listing("view", &buckets, Instant::at(0.0));
        let later = Instant::at(1.0);
        assert!(!keeping.keeps(1, None, later));
        (0..2).for_each(|_| keeping.note_listing("view", &buckets, later));
        for is_kept in [true, false] {
            keeping.note_first_request("view");
            assert_eq!(keeping.keeps(1, None, later), is_kept);
        }
    }
}
