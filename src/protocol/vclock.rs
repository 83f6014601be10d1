//! Positions in replication: how many changes of each instance, by its number, have been applied.

use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Component 0 counts local changes, which are not replicated, and is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vclock(Vec<(u32, u64)>);

impl Vclock {
    pub fn get(&self, number: u32) -> u64 {
        self.0.iter().find(|(id, _)| *id == number).map_or(0, |(_, count)| *count)
    }

    pub fn covers(&self, wanted: &Self) -> bool {
        wanted.0.iter().all(|&(id, count)| self.get(id) >= count)
    }

    pub fn components(&self) -> &[(u32, u64)] {
        &self.0
    }

    /// Makes it cover the other too.
    pub fn merge(&mut self, other: &Self) {
        for &(number, count) in &other.0 {
            match self.0.iter_mut().find(|(id, _)| *id == number) {
                Some((_, own)) => *own = count.max(*own),
                None => self.0.push((number, count)),
            }
        }
    }

    /// How many of the changes up to `wanted` are missing.
    pub fn lacks(&self, wanted: &Self) -> u64 {
        let missing = wanted.0.iter().map(|&(id, count)| count.saturating_sub(self.get(id)));
        missing.fold(0, u64::saturating_add)
    }

    /// A number that grows whenever the position does.
    pub fn sum(&self) -> u64 {
        self.0.iter().fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }
}

impl FromIterator<(u32, u64)> for Vclock {
    fn from_iter<I: IntoIterator<Item = (u32, u64)>>(components: I) -> Self {
        Self(components.into_iter().filter(|&(id, count)| id != 0 && count != 0).collect())
    }
}

impl Serialize for Vclock {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}

/// Lua sends a vclock as a map or, where its keys allow, as an array with nulls for the gaps.
impl<'de> Deserialize<'de> for Vclock {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Components)
    }
}

struct Components;

impl<'de> Visitor<'de> for Components {
    type Value = Vclock;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a vclock")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vclock, A::Error> {
        let counts = std::iter::from_fn(|| list.next_element::<Option<u64>>().transpose());
        (1..).zip(counts).map(|(id, count)| Ok((id, count?.unwrap_or(0)))).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vclock, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
