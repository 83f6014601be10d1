//! A router's decisions in a map-reduce call.
//!
//! It takes a reference on one instance of each replicaset, and only then runs the function.
//! An instance grants one only while all its buckets are `active` or `pinned`, which on any
//! instance that transfers wait for means that none has left. So at the moment when all the
//! references are held no bucket is shown twice, and if the counts add up none is missing. A
//! reference on a replica holds no transfer back: one that reaches the replica voids it.

use serde::{Deserialize, Serialize};

use super::retry::{self, Attempt, Failure, Next};

/// What kept an attempt from its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setback {
    /// Buckets are moving on an instance, so it has no reference to give now.
    Busy,
    /// The request for a reference failed.
    NoReference(Failure),
    /// A bucket that the call names is not where the route leads.
    Misplaced,
    /// The counts of buckets do not add up to `bucket_count`.
    Uncovered,
    /// Buckets moved under a reference.
    Voided,
    /// The request to run the function failed.
    NoResult(Failure),
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Situation {
    pub is_write: bool,
    /// The instance is not its replicaset's master. For `Misplaced` and `Uncovered`: one is not.
    pub is_replica: bool,
    /// The replicaset has `master = 'auto'`.
    pub is_auto: bool,
}

/// All but `Wait` begin by dropping every reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// Drop the references that come later in the order of turns, and wait for this one.
    Wait,
    /// Start over, on another instance of that replicaset if the call is a read.
    PassOver,
    /// Start over on the masters, where references hold transfers back.
    UseMasters,
    Fail,
}

pub fn remedy(setback: Setback, situation: Situation) -> Remedy {
    use Failure::{Other, TimedOut, Unavailable};
    let Situation { is_write, is_replica, is_auto } = situation;
    match setback {
        Setback::Busy if is_replica => Remedy::PassOver,
        Setback::Busy => Remedy::Wait,
        Setback::Misplaced => Remedy::UseMasters,
        Setback::Uncovered if is_replica => Remedy::UseMasters,
        Setback::Uncovered => Remedy::Fail,
        Setback::NoReference(_) if is_replica && !is_write => Remedy::PassOver,
        // The function may have run somewhere, and a write must not run twice.
        Setback::Voided | Setback::NoResult(_) if is_write => Remedy::Fail,
        Setback::Voided => Remedy::UseMasters,
        Setback::NoReference(Unavailable) if is_write => Remedy::Fail,
        Setback::NoReference(TimedOut) | Setback::NoResult(TimedOut | Other) => Remedy::Fail,
        // Taking a reference is like a read: it can be repeated.
        Setback::NoReference(failure) | Setback::NoResult(failure) => {
            match retry::decide(Attempt { is_write: false, is_auto, failure, number: 0 }).next {
                Next::Retry => Remedy::PassOver,
                _ => Remedy::Fail,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_may_have_run_is_never_repeated() {
        use Failure::*;
        let failures = [Unsent, Lost, TimedOut, NotMaster, WrongBucket, Unavailable, Behind, Other];
        for setback in failures.map(Setback::NoResult).into_iter().chain([Setback::Voided]) {
            for is_replica in [false, true] {
                let situation = Situation { is_write: true, is_replica, is_auto: true };
                assert_eq!(remedy(setback, situation), Remedy::Fail);
            }
        }
    }
}
