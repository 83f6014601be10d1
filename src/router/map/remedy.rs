//! What follows each setback of a map-reduce call at one instance.

use crate::routing::retry::{self, Attempt, Failure, Next};

/// What kept an attempt from its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    /// Buckets are moving on an instance, so it has no reference to give now.
    Busy,
    /// The request for a reference failed.
    NoReference(Failure),
    /// Buckets moved under a reference.
    Voided,
    /// The request to run the function failed.
    NoResult(Failure),
}

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub is_write: bool,
    /// The instance is not its replicaset's master.
    pub is_replica: bool,
    /// The replicaset has `master = 'auto'`.
    pub is_auto: bool,
}

/// All but `Wait` begin by dropping every reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    use Failure::{NotMaster, Other, TimedOut, Unavailable};
    let Situation { is_write, is_replica, is_auto } = situation;
    match setback {
        Setback::Busy if is_replica => Remedy::PassOver,
        Setback::Busy => Remedy::Wait,
        Setback::NoReference(_) if is_replica && !is_write => Remedy::PassOver,
        // A master that is handing over refuses reads too, and another instance can serve them.
        Setback::NoReference(NotMaster) if !is_write => Remedy::PassOver,
        // The function may have run somewhere, and a write must not run twice.
        Setback::Voided | Setback::NoResult(_) if is_write => Remedy::Fail,
        Setback::Voided => Remedy::UseMasters,
        Setback::NoReference(Unavailable) if is_write => Remedy::Fail,
        Setback::NoReference(TimedOut) | Setback::NoResult(TimedOut | Other) => Remedy::Fail,
        // Taking a reference is like a read: it can be repeated.
        Setback::NoReference(failure) | Setback::NoResult(failure) => {
            let attempt =
                Attempt { is_write: false, is_auto, has_receipt: false, failure, number: 0 };
            match retry::decide(attempt).next {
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
