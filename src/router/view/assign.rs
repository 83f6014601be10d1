//! Decides from the storages' listings which replicaset answers for each bucket.

use std::cmp::Ordering;

use crate::bucket::BucketId;
use crate::bucket::set::BucketSet;
use crate::config::ReplicasetId;
use crate::protocol::wire::Listing;

/// Why the listings make no view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A replicaset has a bucket beyond the router's `bucket_count`.
    OutOfRange(BucketId),
    /// Two replicasets own it at one generation.
    Doubled(BucketId),
    Missing {
        first: BucketId,
        count: u32,
    },
}

#[derive(Clone, Copy)]
struct Claim {
    lister: usize,
    generation: u64,
    is_tied: bool,
}

/// A replicaset that some storage's config has, and that was not asked.
pub fn stranger<'a>(asked: &[ReplicasetId], listings: &'a [Listing]) -> Option<&'a ReplicasetId> {
    listings.iter().flat_map(|listing| &listing.replicasets).find(|id| !asked.contains(id))
}

/// The buckets of each replicaset, in the order of `asked` and of `listings`.
pub fn assign(
    bucket_count: u32,
    asked: &[ReplicasetId],
    listings: &[Listing],
) -> Result<Vec<BucketSet>, Flaw> {
    let mut claims: Vec<Option<Claim>> = vec![None; bucket_count as usize];
    let position = |id: BucketId| {
        (1..=bucket_count).contains(&id).then(|| id as usize - 1).ok_or(Flaw::OutOfRange(id))
    };
    // The listings are of different moments, so a bucket that has moved may be in two.
    for (lister, listing) in listings.iter().enumerate() {
        for span in &listing.owned {
            let new = Claim { lister, generation: span.generation, is_tied: false };
            for id in span.first..=span.last {
                let claim = &mut claims[position(id)?];
                *claim = Some(claim.map_or(new, |old| match new.generation.cmp(&old.generation) {
                    Ordering::Greater => new,
                    Ordering::Equal => Claim { is_tied: true, ..old },
                    Ordering::Less => old,
                }));
            }
        }
    }
    // The rows of a bucket that has left are the latest for as long as it is still arriving.
    for (lister, listing) in listings.iter().enumerate() {
        for (id, destination) in &listing.leaving {
            let there = asked.iter().position(|other| other == destination);
            let arrival = (*id, asked[lister].clone());
            if there.is_some_and(|there| listings[there].arriving.contains(&arrival)) {
                let claim = Claim { lister, generation: 0, is_tied: false };
                claims[position(*id)?].get_or_insert(claim);
            }
        }
    }
    let (mut sets, mut missing) = (vec![BucketSet::default(); asked.len()], Vec::new());
    for (id, claim) in (1..).zip(claims) {
        match claim {
            Some(Claim { is_tied: true, .. }) => return Err(Flaw::Doubled(id)),
            Some(Claim { lister, .. }) => sets[lister].push(id),
            None => missing.push(id),
        }
    }
    match missing.first() {
        Some(&first) => Err(Flaw::Missing { first, count: missing.len() as u32 }),
        None => Ok(sets),
    }
}

/// Whether the listings are those of a cluster that has yet to be bootstrapped.
pub fn show_no_buckets(asked: &[ReplicasetId], listings: &[Listing]) -> bool {
    stranger(asked, listings).is_none()
        && listings.iter().all(|l| l.owned.len() + l.leaving.len() + l.arriving.len() == 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::Span;

    fn owning(spans: &[(BucketId, BucketId, u64)]) -> Listing {
        let span = |&(first, last, generation)| Span { first, last, generation };
        Listing { owned: spans.iter().map(span).collect(), ..Listing::default() }
    }

    fn decide(a: Listing, b: Listing) -> Result<Vec<Vec<BucketId>>, Flaw> {
        let sets = assign(4, &["a".into(), "b".into()], &[a, b])?;
        Ok(sets.iter().map(|set| set.iter().collect()).collect())
    }

    #[test]
    fn a_bucket_in_two_listings_goes_to_the_later_generation() {
        let (old, new) = (|| owning(&[(1, 3, 0)]), || owning(&[(3, 4, 1)]));
        assert_eq!(decide(old(), new()), Ok(vec![vec![1, 2], vec![3, 4]]));
        assert_eq!(decide(new(), old()), Ok(vec![vec![3, 4], vec![1, 2]]));
        assert_eq!(decide(old(), owning(&[(3, 4, 0)])), Err(Flaw::Doubled(3)));
    }

    #[test]
    fn rows_that_have_left_count_only_while_their_destination_awaits_them() {
        let source = || Listing { leaving: vec![(3, "b".into())], ..owning(&[(1, 2, 0)]) };
        let from = |id: &str| Listing { arriving: vec![(3, id.into())], ..owning(&[(4, 4, 0)]) };
        assert_eq!(decide(source(), from("a")), Ok(vec![vec![1, 2, 3], vec![4]]));
        assert_eq!(decide(source(), from("c")), Err(Flaw::Missing { first: 3, count: 1 }));
        assert_eq!(decide(source(), owning(&[(3, 4, 1)])), Ok(vec![vec![1, 2], vec![3, 4]]));
    }

    #[test]
    fn only_a_cluster_with_no_buckets_may_lack_some() {
        assert_eq!(decide(owning(&[]), owning(&[])), Err(Flaw::Missing { first: 1, count: 4 }));
        assert!(show_no_buckets(&[], &[owning(&[]), owning(&[])]));
        let knows_more = Listing { replicasets: vec!["c".into()], ..owning(&[]) };
        assert!(!show_no_buckets(&[], &[owning(&[]), knows_more]));
        assert_eq!(decide(owning(&[(1, 5, 0)]), owning(&[])), Err(Flaw::OutOfRange(5)));
    }
}
