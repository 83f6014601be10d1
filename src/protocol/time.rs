//! Moments on the host's clock. A length of time is the standard `Duration`.

use std::cmp::Ordering;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Longer than any wait, and short enough to add to and to multiply.
pub const FOREVER: Duration = Duration::from_secs(1_000_000_000);

/// Users and peers may give any number. One that is not positive is no time at all.
pub const fn seconds(count: f64) -> Duration {
    let count = if count > 0.0 { count.min(FOREVER.as_secs_f64()) } else { 0.0 };
    Duration::from_nanos((count * 1e9 + 0.5) as u64)
}

/// A reading of a clock that never goes back. The standard `Instant` cannot be simulated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instant(f64);

impl Instant {
    /// Before every reading, by any length of time.
    pub const LONG_AGO: Self = Self(f64::NEG_INFINITY);
    pub const NEVER: Self = Self(f64::INFINITY);

    /// The moment at which the host's clock shows that many seconds.
    pub const fn at(seconds: f64) -> Self {
        Self(seconds)
    }

    pub const fn as_secs(self) -> f64 {
        self.0
    }
}

impl Default for Instant {
    fn default() -> Self {
        Self::LONG_AGO
    }
}

impl Eq for Instant {}

impl Ord for Instant {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Instant {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        Self(self.0 + length.as_secs_f64())
    }
}

/// The time from the other moment until this one, and zero if that one is later.
impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        seconds(self.0 - earlier.0)
    }
}

/// A length of time as Lua and the wire have it: a number of seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seconds(pub Duration);

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.as_secs_f64().serialize(to)
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        f64::deserialize(from).map(|count| Self(seconds(count)))
    }
}

/// For `#[serde(with = "in_seconds")]` on a `Duration`.
pub mod in_seconds {
    use super::*;

    pub fn serialize<S: Serializer>(length: &Duration, to: S) -> Result<S::Ok, S::Error> {
        Seconds(*length).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        Seconds::deserialize(from).map(|length| length.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_seconds_is_a_length_of_time() {
        let lengths = [-1.0, f64::NAN, 0.3, f64::INFINITY].map(seconds);
        assert_eq!(lengths, [Duration::ZERO, Duration::ZERO, Duration::from_millis(300), FOREVER]);
        assert_eq!(Instant::at(1.0) - Instant::at(2.0), Duration::ZERO);
        assert_eq!(Instant::at(1.0) - Instant::LONG_AGO, FOREVER);
    }
}
