//! A bucket's record in `_bucket`, and the changes to it that every replica accepts.
//! Upstream's replicas stop replicating at any other change.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::ReplicasetId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Active,
    Pinned,
    Readonly,
    Sending,
    Sent,
    Receiving,
    Garbage,
}

use Status::{Active, Garbage, Pinned, Readonly, Receiving, Sending, Sent};

impl Status {
    pub const ALL: [Self; 7] = [Active, Pinned, Readonly, Sending, Sent, Receiving, Garbage];

    pub fn name(self) -> &'static str {
        match self {
            Active => "active",
            Pinned => "pinned",
            Readonly => "readonly",
            Sending => "sending",
            Sent => "sent",
            Receiving => "receiving",
            Garbage => "garbage",
        }
    }

    pub fn is_writable(self) -> bool {
        matches!(self, Active | Pinned)
    }

    pub fn is_readable(self) -> bool {
        matches!(self, Active | Pinned | Readonly | Sending)
    }

    /// A transfer has begun, and its outcome is not recorded here yet.
    pub fn is_moving(self) -> bool {
        matches!(self, Readonly | Sending | Receiving)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub status: Status,
    /// The other side of a transfer: for a `receiving` bucket, its source.
    #[serde(default)]
    pub destination: Option<ReplicasetId>,
    /// How many transfers of this bucket have begun, anywhere in the cluster.
    #[serde(default)]
    pub generation: u64,
    /// A `receiving` copy that has not been sealed, and may lack rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
}

/// What may follow a status; `None` is the absence of a record.
fn successors(status: Option<Status>) -> &'static [Option<Status>] {
    match status {
        None => &[Some(Receiving)],
        Some(Active) => &[Some(Pinned), Some(Readonly), Some(Sending)],
        Some(Pinned) => &[Some(Active)],
        Some(Readonly) => &[Some(Active), Some(Sending)],
        Some(Sending) => &[Some(Active), Some(Sent)],
        Some(Sent) => &[Some(Garbage)],
        Some(Receiving) => &[Some(Active), Some(Garbage)],
        Some(Garbage) => &[None],
    }
}

/// Calls that are using a bucket on this instance.
#[derive(Clone, Copy, Debug, Default)]
pub struct References {
    pub reads: u32,
    pub writes: u32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadChange {
    #[error("it cannot go from {} to {}", name(*.0), name(*.1))]
    Transition(Option<Status>, Option<Status>),
    #[error("calls are still using it")]
    InUse,
    #[error("its generation cannot go from {0} to {1} here")]
    Generation(u64, u64),
}

fn name(status: Option<Status>) -> String {
    status.map_or("absent".to_owned(), |status| format!("'{status}'"))
}

pub fn check_change(
    old: Option<&Record>,
    new: Option<&Record>,
    references: References,
) -> Result<(), BadChange> {
    let (from, to) = (old.map(|r| r.status), new.map(|r| r.status));
    if from != to && !successors(from).contains(&to) {
        return Err(BadChange::Transition(from, to));
    }
    let is_in_use = match to {
        Some(Active | Pinned | Readonly) => false,
        Some(Sending | Sent) => references.writes > 0,
        Some(Receiving | Garbage) | None => references.writes > 0 || references.reads > 0,
    };
    if is_in_use {
        return Err(BadChange::InUse);
    }
    let (Some(old), Some(new)) = (old, new) else { return Ok(()) };
    let is_right = match new.status {
        Sending => old.generation.checked_add(1) == Some(new.generation),
        Sent | Garbage => new.generation == old.generation,
        _ => new.generation != 0 || old.generation == 0,
    };
    if is_right { Ok(()) } else { Err(BadChange::Generation(old.generation, new.generation)) }
}

impl Record {
    /// One that names no other replicaset.
    pub fn new(status: Status, generation: u64) -> Self {
        Self { status, destination: None, generation, is_partial: false }
    }

    /// The records to write, in order, to reach `goal` by accepted changes. `peer` is the
    /// destination if a transfer begins on the way. `None` if no changes lead there.
    pub fn path_to(&self, goal: Status, peer: Option<&ReplicasetId>) -> Option<Vec<Record>> {
        let mut path = Vec::new();
        let mut record = self.clone();
        while record.status != goal {
            let status = match record.status {
                status if successors(Some(status)).contains(&Some(goal)) => goal,
                Pinned => Active,
                Active | Readonly if matches!(goal, Sent | Garbage) => Sending,
                Sending if goal == Garbage => Sent,
                _ => return None,
            };
            (record.status, record.is_partial) = (status, false);
            match status {
                Active | Pinned | Readonly => record.destination = None,
                Sending => {
                    record.destination = peer.cloned();
                    record.generation = record.generation.checked_add(1)?;
                }
                _ => {}
            }
            path.push(record.clone());
        }
        Some(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(status: Status, generation: u64) -> Record {
        Record::new(status, generation)
    }

    #[test]
    fn every_path_is_made_of_accepted_changes() {
        for (from, goal) in Status::ALL.iter().flat_map(|a| Status::ALL.map(|b| (*a, b))) {
            let mut last = record(from, 3);
            let Some(path) = last.path_to(goal, Some(&"b".into())) else {
                assert_ne!(goal, Garbage, "any bucket can be dropped");
                continue;
            };
            for next in path {
                assert_eq!(check_change(Some(&last), Some(&next), References::default()), Ok(()));
                last = next;
            }
            assert_eq!(last.status, goal);
        }
    }

    #[test]
    fn a_sent_bucket_never_goes_back() {
        for goal in [Active, Pinned, Readonly, Sending, Receiving] {
            assert_eq!(record(Sent, 1).path_to(goal, None), None);
        }
    }

    #[test]
    fn a_bucket_in_use_or_with_a_wrong_generation_is_protected() {
        let (old, writing) = (record(Readonly, 1), References { reads: 0, writes: 1 });
        let change = |new, references| check_change(Some(&old), Some(&new), references);
        assert_eq!(change(record(Sending, 2), writing), Err(BadChange::InUse));
        assert_eq!(
            change(record(Sending, 1), References::default()),
            Err(BadChange::Generation(1, 1))
        );
        assert_eq!(change(record(Active, 0), writing), Err(BadChange::Generation(1, 0)));
    }
}
