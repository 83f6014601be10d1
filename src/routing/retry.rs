//! What follows a failed attempt, for every kind of call. The caller's deadline ends the retries.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The request never left whole.
    Unsent,
    /// The connection broke after the request left, or the storage cannot tell what became of it.
    Lost,
    /// No reply in the time given to one attempt.
    TimedOut,
    /// The storage refused before running anything: it is not master.
    NotMaster,
    /// The same: the bucket is elsewhere, or on its way.
    WrongBucket,
    /// The same: the storage is disabled, not set up yet, or closed to this user.
    Unavailable,
    /// The same: it cannot tell that it has what a session has written.
    Behind,
    /// The function ran and raised an error, or the request itself is bad.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub is_write: bool,
    /// The replicaset has `master = 'auto'`.
    pub is_auto: bool,
    /// The write commits together with a receipt, so that it takes effect once.
    pub has_receipt: bool,
    pub failure: Failure,
    /// Counted from 1 within one call.
    pub number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Next {
    /// Give the error to the caller.
    Return,
    /// Try again in the same replicaset: its master by then, or for a read another instance.
    Retry,
    /// Find the bucket again.
    Reroute,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    pub next: Next,
    /// How long to wait first. News about the replicaset ends the wait early.
    pub pause: Duration,
    /// The instance is in doubt: have its replicaset checked now.
    pub recheck: bool,
}

pub fn decide(attempt: Attempt) -> Decision {
    use Failure::*;
    let next = match attempt.failure {
        Other => Next::Return,
        Lost | NotMaster if attempt.has_receipt => Next::Retry,
        // It may have run, and a write must not run twice.
        Lost | TimedOut if attempt.is_write => Next::Return,
        // Only a new config can name another master.
        NotMaster if !attempt.is_auto => Next::Return,
        WrongBucket => Next::Reroute,
        Unsent | Lost | TimedOut | NotMaster | Unavailable | Behind => Next::Retry,
    };
    Decision {
        next,
        pause: pause(next, attempt.number),
        recheck: !matches!(attempt.failure, Other | WrongBucket | Behind),
    }
}

/// The wait after the attempt with that number.
pub fn pause(next: Next, number: u32) -> Duration {
    // Buckets are locked for milliseconds; masters may be missing for seconds.
    let longest = if next == Next::Reroute { 0.02 } else { 0.1 };
    let seconds = match number {
        0 | 1 => 0.0,
        number => (0.001 * 1.5f64.powi(number.min(32) as i32 - 2)).min(longest),
    };
    Duration::from_secs_f64(seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(is_write: bool, failure: Failure, number: u32) -> Decision {
        decide(Attempt { is_write, is_auto: true, has_receipt: false, failure, number })
    }

    #[test]
    fn a_write_is_retried_only_if_it_cannot_have_run() {
        for failure in [Failure::Lost, Failure::TimedOut] {
            assert_eq!(attempt(true, failure, 1).next, Next::Return);
            assert_eq!(attempt(false, failure, 1).next, Next::Retry);
        }
        for failure in [Failure::Unsent, Failure::NotMaster, Failure::Unavailable] {
            assert_eq!(attempt(true, failure, 1).next, Next::Retry);
        }
    }

    #[test]
    fn a_hundred_refusals_take_more_than_two_seconds() {
        let pauses = (1..100).map(|number| attempt(true, Failure::NotMaster, number).pause);
        assert!(pauses.sum::<Duration>() > Duration::from_secs(2));
    }
}
