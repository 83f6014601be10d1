//! Bucket ids as an operator types and reads them: `7,12-15`.

use std::fmt;
use std::str::FromStr;

use vshard::bucket::BucketId;
use vshard::bucket::set::BucketSet;
use vshard::limits::BUCKET_COUNT;

#[derive(Clone, Debug)]
pub struct Ids(Vec<(BucketId, BucketId)>);

impl Ids {
    /// The ids must come in order.
    pub fn of(ids: impl IntoIterator<Item = BucketId>) -> Self {
        Self(BucketSet::from_iter(ids).ranges().to_vec())
    }

    pub fn iter(&self) -> impl Iterator<Item = BucketId> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn contains(&self, id: BucketId) -> bool {
        self.0.iter().any(|&(first, last)| (first..=last).contains(&id))
    }
}

impl FromStr for Ids {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = |text: &str| text.trim().parse().ok().filter(|id| (1..=BUCKET_COUNT).contains(id));
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            id(first).zip(id(last)).filter(|(first, last)| first <= last)
        };
        let ranges = text.split(',').map(range).collect::<Option<_>>();
        ranges.map(Self).ok_or("expected bucket ids, such as 7,12-15")
    }
}

impl fmt::Display for Ids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |&(first, last): &(BucketId, BucketId)| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        };
        f.write_str(&Vec::from_iter(self.0.iter().map(range)).join(","))
    }
}
