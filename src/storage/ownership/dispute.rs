//! What another replicaset's record of a bucket says about the copy here.

use crate::bucket::state::{Record, Status};

/// The copy here, beside the other one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Age {
    Newer,
    Equal,
    /// The bucket has begun a transfer that the record here knows nothing of. That stays true
    /// however old the other record is, since a generation never falls.
    Older,
}

/// Whether the copy may be served, now or once recovery has activated it.
pub fn is_claim(record: &Record) -> bool {
    record.status.is_readable() || record.status == Status::Receiving && !record.is_partial
}

/// `None` if the two records can stand together. `names_us` is set if the other record has this
/// replicaset as the other side of its transfer.
pub fn compare(here: &Record, there: &Record, names_us: bool) -> Option<Age> {
    let is_void = match there.status {
        // It was dropped by force, so its generation is no transfer's.
        Status::Sent | Status::Garbage if there.destination.is_none() => true,
        // The copy there is gone, and the bucket went to no third replicaset.
        Status::Garbage => names_us,
        _ => false,
    };
    // An owner that has locked the bucket for a later transfer still has the same generation.
    let is_owned = |it: &Record| it.status.is_writable() || it.status == Status::Readonly;
    let has_taken_over =
        here.status == Status::Sending && is_owned(there) && there.generation == here.generation;
    if is_void || !is_claim(here) {
        None
    } else if there.generation > here.generation || has_taken_over {
        Some(Age::Older)
    } else if is_owned(here) && is_owned(there) {
        Some(if there.generation == here.generation { Age::Equal } else { Age::Newer })
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::Status::*;
    use super::*;

    fn record(status: Status, generation: u64) -> Record {
        let destination = (!status.is_writable() && status != Readonly).then(|| "peer".into());
        Record { destination, ..Record::new(status, generation) }
    }

    #[test]
    fn no_step_of_a_transfer_is_a_dispute_on_either_side() {
        let steps = [
            (record(Active, 4), Record { is_partial: true, ..record(Receiving, 4) }),
            (record(Sending, 5), Record { is_partial: true, ..record(Receiving, 4) }),
            (record(Sending, 5), record(Receiving, 5)),
            (record(Sent, 5), record(Receiving, 5)),
            (record(Sent, 5), record(Active, 5)),
            (record(Active, 5), record(Garbage, 5)),
        ];
        for (source, destination) in steps {
            assert_eq!(compare(&source, &destination, true), None, "{source:?}");
            assert_eq!(compare(&destination, &source, true), None, "{source:?}");
        }
    }

    #[test]
    fn a_copy_is_older_wherever_its_bucket_has_got_to() {
        for status in Status::ALL {
            assert_eq!(compare(&record(Active, 1), &record(status, 2), false), Some(Age::Older));
        }
        assert_eq!(compare(&record(Sending, 2), &record(Active, 2), false), Some(Age::Older));
        assert_eq!(compare(&record(Sending, 2), &record(Readonly, 2), false), Some(Age::Older));
        assert_eq!(compare(&record(Active, 2), &record(Readonly, 2), false), Some(Age::Equal));
        assert_eq!(compare(&record(Active, 2), &record(Pinned, 2), false), Some(Age::Equal));
        assert_eq!(compare(&record(Active, 3), &record(Active, 2), false), Some(Age::Newer));
    }

    #[test]
    fn a_copy_that_was_dropped_outdates_nothing() {
        assert_eq!(compare(&record(Active, 1), &record(Garbage, 2), true), None);
        assert_eq!(compare(&record(Active, 1), &Record::new(Sent, 2), false), None);
    }
}
