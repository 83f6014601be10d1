//! Settles a bucket that a broken transfer left behind, and says when a sent one may be deleted.
//!
//! Only a master that may settle transfers may ask or answer. The caller gathers what [`judge`]
//! asks for and calls it again, and acts only if its record has not changed.
//!
//! A transfer goes forward if a master of the source records `sent`, and back if one of the
//! destination records `garbage`. A dead master may have done either unseen. Following such a
//! record is always safe. Writing the first one needs the word of a master on the other side who
//! can rule the opposite out for its whole replicaset.

use crate::bucket::state::Record;
use crate::bucket::state::Status::{self, Active, Garbage, Readonly, Receiving, Sending, Sent};
use crate::config::ReplicasetId;
use crate::protocol::wire::BucketReport;

/// A report, and who gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub replicaset: ReplicasetId,
    pub report: BucketReport,
    /// The replicaset is not in the asker's config, so nobody was asked. It may be gone, or new.
    pub is_unknown: bool,
    /// The config there has a replicaset that the asker's lacks, and that no survey covers.
    pub knows_more: bool,
}

impl std::ops::Deref for Answer {
    type Target = BucketReport;

    fn deref(&self) -> &BucketReport {
        &self.report
    }
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// An instance here may have changed the record unseen.
    pub is_provisional: bool,
    /// The record is `receiving`, and nothing shows that its copy was sealed.
    pub may_be_partial: bool,
    /// From the replicaset that the record names.
    pub peer: Option<Answer>,
    /// From all the other replicasets, once for each survey made.
    pub surveys: Vec<Vec<Answer>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    AskPeer,
    Survey,
    /// Change the record. `owner` is where the bucket went, for a record that names no one.
    Become {
        status: Status,
        owner: Option<ReplicasetId>,
    },
    Wait {
        reason: String,
    },
}

/// A survey is not one instant. Finding no owner is believed only when it happens twice.
const EMPTY_SURVEYS: usize = 2;

const ORPHANED: &str = "no replicaset has it, so its rows are kept. Add the replicaset that has it \
    to the config or, to take it back with those rows, run `vshard doctor --repair`";

const UNDECIDED: &str = "cannot tell how its transfer ended while instances are out of reach. \
    Bring them back, or remove them from the config";

const PARTIAL: &str = "its copy here may lack rows, and no other replicaset serves it. \
    One of them was restored from a backup: run `vshard doctor --repair`";

impl Answer {
    fn is_waiting_for_replicas(&self) -> bool {
        self.is_unreplicated && !self.is_on_survivors
    }

    fn newest_generation(&self) -> u64 {
        self.record.as_ref().map_or(0, |r| r.generation).max(self.deleted_generation)
    }

    fn status(&self) -> Option<Status> {
        self.record.as_ref().map(|record| record.status)
    }

    fn wait(&self, what: &str) -> Verdict {
        Verdict::Wait { reason: format!("replicaset {} {what}", self.replicaset) }
    }
}

fn becomes(status: Status) -> Verdict {
    Verdict::Become { status, owner: None }
}

/// `own` is the replicaset that holds `record`. A `sent` bucket is judged too: it becomes
/// `garbage` only once someone else is known to have the rows.
pub fn judge(own: &ReplicasetId, record: &Record, evidence: &Evidence) -> Verdict {
    match weigh(own, record, evidence) {
        // The source gave the bucket up after a seal that this side has lost. The rows stay, since
        // they may be all that is left.
        Verdict::Become { status: Active, .. } if evidence.may_be_partial => {
            Verdict::Wait { reason: PARTIAL.to_owned() }
        }
        verdict => verdict,
    }
}

fn weigh(own: &ReplicasetId, record: &Record, evidence: &Evidence) -> Verdict {
    if record.destination.is_some() {
        let Some(peer) = &evidence.peer else { return Verdict::AskPeer };
        if let Some(verdict) = by_peer(own, record, peer, evidence.is_provisional) {
            return verdict;
        }
    }
    let mut witnesses = evidence.surveys.iter().flatten();
    if let Some(verdict) = witnesses.find_map(|witness| by_witness(record, witness)) {
        return verdict;
    }
    if evidence.surveys.len() < EMPTY_SURVEYS {
        return Verdict::Survey;
    }
    // With a config that is behind, the owner may be a replicaset that no survey reached.
    if let Some(witness) = evidence.surveys.iter().flatten().find(|witness| witness.knows_more) {
        return witness.wait("knows a replicaset that is not in the config here");
    }
    match (record.status, &evidence.peer) {
        (Sent, _) => Verdict::Wait { reason: ORPHANED.to_owned() },
        (Receiving, Some(peer)) if peer.is_unknown => {
            peer.wait("was sending it, and is not in the config here")
        }
        (Receiving, Some(peer)) if evidence.is_provisional => peer.wait(UNDECIDED),
        (Sending, Some(peer)) if evidence.is_provisional && peer.is_in_doubt => {
            peer.wait(UNDECIDED)
        }
        _ => becomes(Active),
    }
}

/// Another replicaset owns the bucket.
fn give_up(record: &Record, owner: &Answer) -> Verdict {
    match record.status {
        // If that master were replaced by a replica that still has `receiving`, the replica
        // would drop its copy while this side dropped the other.
        Sending | Readonly if owner.is_waiting_for_replicas() => {
            owner.wait("is waiting for its replicas")
        }
        // Such a replica needs this record as its proof that the copy is whole.
        Sent if owner.is_waiting_for_replicas()
            && owner.newest_generation() == record.generation =>
        {
            owner.wait("is waiting for its replicas")
        }
        Sending | Readonly => {
            Verdict::Become { status: Sent, owner: Some(owner.replicaset.clone()) }
        }
        _ => becomes(Garbage),
    }
}

fn by_peer(
    own: &ReplicasetId,
    record: &Record,
    peer: &Answer,
    is_provisional: bool,
) -> Option<Verdict> {
    if peer.newest_generation() > record.generation {
        return Some(give_up(record, peer));
    }
    if peer.is_busy {
        return Some(peer.wait("is still transferring it"));
    }
    let theirs = peer.record.as_ref()?;
    let is_same_transfer = theirs.generation == record.generation;
    Some(match (record.status, theirs.status) {
        // A source that was not there may have lost `sent` with an instance that was removed,
        // which matters only if the one that is gone here has acted on it.
        (Receiving, Sending) if peer.is_in_doubt || is_provisional && !peer.is_firsthand => {
            peer.wait(UNDECIDED)
        }
        // The source has not given the bucket up, and no longer will.
        (Receiving, status) if status.is_readable() => becomes(Garbage),
        _ if !is_same_transfer => return None,
        (Receiving, Sent | Garbage) => {
            let is_for_us = |to: &ReplicasetId| to.as_str().eq_ignore_ascii_case(own.as_str());
            becomes(if theirs.destination.as_ref().is_none_or(is_for_us) {
                Active
            } else {
                Garbage
            })
        }
        // After a binding seal, no master here takes the bucket back before the destination has
        // dropped it. A master with authority lets the destination do that.
        (Sending, Receiving) if is_provisional && peer.is_firsthand && !peer.is_in_doubt => {
            becomes(Sent)
        }
        (Sending, Receiving) if is_provisional => peer.wait(UNDECIDED),
        // The destination decides, in one write, whether it has the bucket. The source follows.
        (Sending | Sent, Receiving) => peer.wait("has not yet kept or dropped its copy"),
        (Sending, Garbage) if record.generation > 0 => becomes(Active),
        (Sending | Sent, status) if status.is_readable() => give_up(record, peer),
        _ => return None,
    })
}

fn by_witness(record: &Record, witness: &Answer) -> Option<Verdict> {
    let status = witness.status();
    let is_newer = witness.newest_generation() > record.generation;
    // Only a source that did not wait for its replicas leaves a `readonly` record behind a
    // transfer. That copy may be partial, and its holder will ask here before it decides.
    if is_newer && record.status == Readonly {
        return match status {
            Some(Receiving) => Some(witness.wait("has not yet kept or dropped its copy")),
            Some(status) if status.is_readable() => Some(give_up(record, witness)),
            _ => None,
        };
    }
    if is_newer {
        return Some(give_up(record, witness));
    }
    // An older `sending` or `readonly` record is a former owner that has yet to recover.
    let is_current = witness.newest_generation() == record.generation;
    match status? {
        status if status.is_writable() && is_current => Some(give_up(record, witness)),
        status if status.is_writable() => Some(witness.wait("has an older copy that is active")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(status: Status, generation: u64) -> Record {
        Record { destination: Some("peer".into()), ..Record::new(status, generation) }
    }

    fn says(replicaset: &str, record: Option<(Status, u64)>) -> Answer {
        let record = record.map(|(status, generation)| Record::new(status, generation));
        let report = BucketReport { record, ..BucketReport::default() };
        Answer { replicaset: replicaset.into(), report, is_unknown: false, knows_more: false }
    }

    /// What a record of generation 1 becomes when all is heard, or `None` if it must wait.
    fn fate(status: Status, peer: Answer, witness: Answer) -> Option<Status> {
        fate_of(false, status, peer, witness)
    }

    fn fate_of(
        is_provisional: bool,
        status: Status,
        peer: Answer,
        witness: Answer,
    ) -> Option<Status> {
        let surveys = vec![vec![witness]; EMPTY_SURVEYS];
        let evidence =
            Evidence { is_provisional, may_be_partial: false, peer: Some(peer), surveys };
        match judge(&"own".into(), &record(status, 1), &evidence) {
            Verdict::Become { status, .. } => Some(status),
            Verdict::Wait { .. } => None,
            verdict => panic!("{verdict:?} asks for what was given"),
        }
    }

    #[test]
    fn a_bucket_that_was_sent_on_is_not_revived_at_its_source() {
        let (peer, nobody) = (says("peer", None), says("third", None));
        assert_eq!(fate(Sending, peer.clone(), says("third", Some((Active, 2)))), Some(Sent));
        let mut forgetful = peer.clone();
        forgetful.report.deleted_generation = 2;
        assert_eq!(fate(Sending, forgetful, nobody.clone()), Some(Sent));
        assert_eq!(fate(Sending, peer, nobody), Some(Active));
    }

    #[test]
    fn a_transfer_is_decided_only_on_the_word_of_a_master_that_is_sure() {
        let fate = |is_provisional, status, theirs, is_firsthand, is_in_doubt| {
            let mut peer = says("peer", Some((theirs, 1)));
            (peer.report.is_firsthand, peer.report.is_in_doubt) = (is_firsthand, is_in_doubt);
            fate_of(is_provisional, status, peer, says("third", None))
        };
        assert_eq!(fate(true, Sending, Receiving, true, false), Some(Sent));
        assert_eq!(fate(true, Sending, Receiving, true, true), None);
        assert_eq!(fate(true, Sending, Receiving, false, false), None);
        assert_eq!(fate(false, Sending, Receiving, true, false), None);
        assert_eq!(fate(true, Receiving, Sending, true, false), Some(Garbage));
        assert_eq!(fate(true, Receiving, Sending, false, false), None);
        assert_eq!(fate(false, Receiving, Sending, false, false), Some(Garbage));
        assert_eq!(fate(false, Receiving, Sending, true, true), None);
        assert_eq!(fate(true, Receiving, Sent, false, true), Some(Active));
        assert_eq!(fate(true, Sending, Garbage, false, true), Some(Active));
    }

    #[test]
    fn finding_no_owner_proves_nothing_while_the_config_is_behind() {
        let (peer, nobody) = (says("peer", None), says("third", None));
        let wiser = Answer { knows_more: true, ..nobody.clone() };
        assert_eq!(fate(Sending, peer.clone(), wiser), None);
        let stranger = Answer { is_unknown: true, ..peer.clone() };
        assert_eq!(fate(Receiving, stranger, nobody.clone()), None);
        assert_eq!(fate(Receiving, peer, nobody), Some(Active));
    }

    #[test]
    fn a_source_keeps_its_rows_until_all_of_the_owners_replicas_own_the_bucket() {
        let (owner, nobody) = (says("peer", Some((Active, 1))), says("third", None));
        let mut alone = owner.clone();
        alone.report.is_unreplicated = true;
        assert_eq!(fate(Sending, alone.clone(), nobody.clone()), None);
        assert_eq!(fate(Sent, alone, nobody.clone()), None);
        assert_eq!(fate(Sent, says("peer", None), nobody.clone()), None);
        assert_eq!(fate(Sent, owner, nobody), Some(Garbage));
    }
}
