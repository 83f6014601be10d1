//! Checks that every bucket has exactly one owner, and that all agree on how many there are.

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;

/// Counts the owners of each bucket over one listing of every replicaset.
pub struct Census {
    owners: Vec<u8>,
    highest: BucketId,
}

/// Replicasets are listed at different moments, so a moving bucket may show here in error.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Suspects {
    pub doubled: Vec<BucketId>,
    pub missing: Vec<BucketId>,
    pub doubled_count: usize,
    pub missing_count: usize,
    /// The highest id listed, within `bucket_count` or not; 0 if there was none.
    pub highest: BucketId,
}

impl Census {
    pub fn new(bucket_count: u32) -> Self {
        Self { owners: vec![0; bucket_count as usize], highest: 0 }
    }

    pub fn add(&mut self, bucket: BucketId) {
        self.highest = self.highest.max(bucket);
        if let Some(owners) = self.owners.get_mut((bucket as usize).wrapping_sub(1)) {
            *owners = owners.saturating_add(1);
        }
    }

    /// Names at most `most` buckets of each kind.
    pub fn suspects(&self, most: usize) -> Suspects {
        let with = |test: fn(u8) -> bool| {
            (1..).zip(&self.owners).filter(move |(_, owners)| test(**owners)).map(|(id, _)| id)
        };
        Suspects {
            doubled: with(|owners| owners > 1).take(most).collect(),
            missing: with(|owners| owners == 0).take(most).collect(),
            doubled_count: with(|owners| owners > 1).count(),
            missing_count: with(|owners| owners == 0).count(),
            highest: self.highest,
        }
    }
}

/// One master's record of a suspect.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Sighting {
    pub replicaset: ReplicasetId,
    pub status: Status,
    #[serde(default)]
    pub generation: u64,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "owners", rename_all = "snake_case")]
pub enum Finding {
    Sound,
    Doubled(Vec<ReplicasetId>),
    Lost,
}

/// Judges a suspect by two sweeps of all masters, one after the other. A record that is the
/// same in both held in between, since any transfer changes the generation.
pub fn confirm(first: &[Sighting], second: &[Sighting]) -> Finding {
    let steady = first.iter().filter(|seen| seen.status.is_writable() && second.contains(seen));
    let owners: Vec<_> = steady.map(|seen| seen.replicaset.clone()).collect();
    let is_gone = |seen: &Sighting| matches!(seen.status, Status::Sent | Status::Garbage);
    if owners.len() > 1 {
        Finding::Doubled(owners)
    } else if first == second && first.iter().all(is_gone) {
        Finding::Lost
    } else {
        Finding::Sound
    }
}

/// A router's `bucket_count` that disagrees with the cluster.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct CountMismatch {
    /// The count that the cluster appears to have.
    pub theirs: u32,
    /// Storages report that count, and the buckets bear it out or cannot be asked. This router's
    /// keys would go to the wrong buckets.
    pub refuses_calls: bool,
}

/// `reported` are the counts in our storages' configs, and `highest` is the cluster's highest
/// bucket, if that is known. It is 0 before the bootstrap.
pub fn check_count(
    ours: u32,
    reported: &[u32],
    highest: Option<BucketId>,
) -> Option<CountMismatch> {
    let mut others = reported.iter().copied().filter(|&count| count != ours);
    // Only the buckets can show that all the storages are wrong, and this router is right.
    let stands_alone = !reported.contains(&ours) && highest != Some(ours) && highest != Some(0);
    let borne_out = others.clone().find(|&count| Some(count) == highest);
    if let Some(theirs) = borne_out.or(others.clone().next().filter(|_| stands_alone)) {
        return Some(CountMismatch { theirs, refuses_calls: true });
    }
    let highest = highest.unwrap_or(0);
    // With storages that agree, buckets missing from the end are lost, not miscounted.
    let ends_early = reported.is_empty() && highest != 0 && highest < ours;
    let theirs = others.next().or((highest > ours || ends_early).then_some(highest))?;
    Some(CountMismatch { theirs, refuses_calls: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_stop_when_the_storages_are_against_the_router_and_the_buckets_are_not_for_it() {
        let verdict = |ours, reported: &[u32], highest| {
            check_count(ours, reported, Some(highest)).map(|m| (m.theirs, m.refuses_calls))
        };
        assert_eq!(verdict(300, &[300], 300), None);
        assert_eq!(verdict(300, &[300], 0), None);
        assert_eq!(verdict(200, &[300], 300), Some((300, true)));
        assert_eq!(verdict(400, &[300], 300), Some((300, true)));
        assert_eq!(verdict(300, &[300, 400], 300), Some((400, false)));
        assert_eq!(verdict(300, &[300], 999), Some((999, false)));
        assert_eq!(verdict(300, &[3000], 300), Some((3000, false)));
        assert_eq!(verdict(300, &[3000], 0), Some((3000, false)));
        assert_eq!(verdict(200, &[300], 250), Some((300, true)));
        assert!(check_count(200, &[300], None).is_some_and(|m| m.refuses_calls));
        assert_eq!(check_count(300, &[300], None), None);
        assert_eq!(verdict(200, &[], 300), Some((300, false)));
        assert_eq!(verdict(400, &[], 300), Some((300, false)));
    }

    #[test]
    fn a_bucket_seen_on_its_way_is_neither_doubled_nor_lost() {
        let seen =
            |id: &str, status, generation| Sighting { replicaset: id.into(), status, generation };
        let both = [seen("a", Status::Active, 0), seen("b", Status::Active, 1)];
        let after = [seen("a", Status::Sent, 1), seen("b", Status::Active, 1)];
        assert_eq!(confirm(&both, &after), Finding::Sound);
        assert_eq!(confirm(&[], &after), Finding::Sound);
        assert_eq!(confirm(&both, &both), Finding::Doubled(vec!["a".into(), "b".into()]));
        assert_eq!(confirm(&[], &[]), Finding::Lost);
    }
}
