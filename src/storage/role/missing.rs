//! A master that serves without some of its predecessors' changes: which buckets it must not
//! serve meanwhile, and what an operator is told, before and after those changes arrive.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::Reign;
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::InstanceId;
use crate::storage::error::refusal;
use crate::storage::host::{Host, Level, Time};
use crate::storage::peers::Peers;
use crate::storage::wait::Wait;
use crate::storage::wire::BucketRecords;
use crate::storage::{Error, Result, Storage, Vclock};

/// Buckets in one question, and the time for its answer.
pub const RECORDS_AT_ONCE: usize = 1000;
const ANSWER_TIME: Time = 1.0;
const RECHECK_PAUSE: Time = 0.1;

#[derive(Default)]
pub struct Missing {
    /// The positions that this master has not reached, by who has them.
    positions: RefCell<BTreeMap<InstanceId, Vclock>>,
    withheld: RefCell<BTreeMap<BucketId, Withheld>>,
    /// `foreign_changes` when this master began to serve, or last counted. Counting ends once it
    /// has caught up with every instance: a replica whose trigger writes to a local space, as
    /// crud's does, makes empty changes of its own.
    counted: Cell<Option<u64>>,
    /// A position that it has served without, and how far it was from there when it last counted.
    /// This outlasts the reign: mending replication makes Tarantool read-only for a moment.
    owed: RefCell<(Vclock, u64)>,
    late: Cell<u64>,
}

struct Withheld {
    /// The records when it was withheld.
    here: Record,
    there: Option<Record>,
    witness: InstanceId,
}

/// An instance's records of some buckets, or those that it has lately deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KnownRecords {
    vclock: Vclock,
    pub records: Vec<(BucketId, Record)>,
}

/// What stands between this master and the other instances, for its alerts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Succession {
    /// Those for which it is waiting before it takes writes.
    pub awaited: Vec<InstanceId>,
    /// How many changes it serves without, by who has them.
    pub lacks: Vec<(InstanceId, u64)>,
    pub withheld: usize,
    /// Other instances' changes that arrived after it had begun to take writes.
    pub late: u64,
}

impl<H: Host> Storage<H> {
    /// How many changes of other instances have been applied here.
    pub(in crate::storage) fn foreign_changes(&self) -> u64 {
        let vclock = self.host.vclock();
        vclock.sum() - vclock.get(self.host.number())
    }

    pub(super) fn begin_serving(&self) {
        let may_lack_some = !self.is_being_handed_over_to();
        self.role.missing.counted.set(may_lack_some.then(|| self.foreign_changes()));
    }

    pub(super) fn end_serving(&self) {
        let missing = &self.role.missing;
        missing.counted.take();
        missing.positions.take();
        self.release_withheld();
    }

    /// Not at the end of a reign: by the time that is noticed, the successor may have written.
    pub(in crate::storage) fn count_late_changes(&self) {
        let missing = &self.role.missing;
        let (now, own) = (self.foreign_changes(), self.host.vclock());
        let goes_on = missing.counted.get().is_some() && !self.is_caught_up();
        let before = missing.counted.replace(goes_on.then_some(now)).unwrap_or(now);
        let (position, distance) = missing.owed.take();
        let left = own.lacks(&position);
        missing.owed.replace((position, left));
        let arrived = now.saturating_sub(before).max(distance.saturating_sub(left));
        // Under elections a deposed leader's changes arrive empty, or stop replication.
        if arrived > 0 && self.host.term().is_none() {
            missing.late.update(|late| late + arrived);
            let text = "%s changes of another instance arrived after this one began to take writes";
            self.host.log(Level::Warn, text, &[&arrived]);
        }
    }

    /// An operator has dealt with the changes that came late.
    pub fn dismiss_late_changes(&self) {
        self.count_late_changes();
        self.role.missing.late.set(0);
    }

    pub(in crate::storage) fn succession(&self) -> Succession {
        self.count_late_changes();
        let (missing, own) = (&self.role.missing, self.host.vclock());
        let positions = missing.positions.borrow();
        let lacks = positions.iter().map(|(id, theirs)| (id.clone(), own.lacks(theirs)));
        Succession {
            awaited: self.awaited(),
            lacks: lacks.filter(|(_, count)| *count > 0).collect(),
            withheld: missing.withheld.borrow().len(),
            late: missing.late.get(),
        }
    }

    pub(in crate::storage) fn give_records(&self, ids: &[BucketId]) -> KnownRecords {
        let known = |&id: &BucketId| Some((id, self.host.record(id).or_else(|| self.deleted(id))?));
        KnownRecords { vclock: self.host.vclock(), records: ids.iter().filter_map(known).collect() }
    }

    /// The buckets that are served here, and that the witness knows to have gone on.
    async fn ask_departures(
        &self,
        witness: &InstanceId,
        departures: &RefCell<BTreeMap<BucketId, Withheld>>,
    ) -> Result {
        let host = &self.host;
        let deadline = host.after(ANSWER_TIME);
        let link = host.link(&self.place().replicaset, Some(witness), deadline).await?;
        if !self.knows_succession(&link, deadline).await? {
            return Err(Error::plain("its release cannot tell"));
        }
        let served = Status::ALL.into_iter().filter(|status| status.is_readable());
        let ids: Vec<_> = served.flat_map(|status| host.list(status, usize::MAX)).collect();
        for page in ids.chunks(RECORDS_AT_ONCE) {
            let question = BucketRecords { ids: page.to_vec() };
            let answer = host.ask(&link, host.after(ANSWER_TIME), question).await?;
            // One that is behind in some way may only have yet to see a bucket arrive.
            let has_seen_all = answer.vclock.covers(&host.vclock());
            let mut theirs: BTreeMap<_, _> = answer.records.into_iter().collect();
            for (id, here) in page.iter().filter_map(|&id| Some((id, host.record(id)?))) {
                let there = theirs.remove(&id);
                let has_left = there.as_ref().map_or(has_seen_all, |there| {
                    let is_given_up = matches!(there.status, Status::Sent | Status::Garbage);
                    !there.status.is_writable() && there.generation > here.generation
                        || is_given_up && there.generation == here.generation
                });
                if has_left {
                    let witness = witness.clone();
                    departures.borrow_mut().insert(id, Withheld { here, there, witness });
                }
            }
        }
        Ok(())
    }

    /// Prepares to serve without having reached these positions.
    pub(super) async fn go_without(&self, reign: Reign, positions: BTreeMap<InstanceId, Vclock>) {
        if positions.is_empty() || self.reign() != reign {
            return;
        }
        let departures = RefCell::default();
        let answers = join_all(positions.keys().map(|id| self.ask_departures(id, &departures)));
        for (id, answer) in positions.keys().zip(answers.await) {
            self.host.log(Level::Warn, "taking writes without changes that instance %s has", &[id]);
            if let Err(error) = answer {
                let text = "instance %s did not say which buckets have left: %s";
                self.host.log(Level::Warn, text, &[id, &self.host.describe(&error)]);
            }
        }
        if self.reign() == reign {
            self.count_late_changes();
            let (mut owed, _) = self.role.missing.owed.take();
            positions.values().for_each(|theirs| owed.merge(theirs));
            let distance = self.host.vclock().lacks(&owed);
            self.role.missing.owed.replace((owed, distance));
            self.role.missing.positions.replace(positions);
            self.role.missing.withheld.replace(departures.take());
            self.publish_withheld();
        }
    }

    pub(super) async fn await_missing(&self, reign: Reign) {
        let positions = &self.role.missing.positions;
        while self.reign() == reign && !positions.borrow().is_empty() {
            let (own, others) = (self.host.vclock(), self.others());
            // A bucket that has left stays so, whatever becomes of the instance that knew it.
            let is_witness = |id: &InstanceId| {
                self.role.missing.withheld.borrow().values().any(|bucket| bucket.witness == *id)
            };
            positions.borrow_mut().retain(|id, theirs| {
                !own.covers(theirs) && (others.contains(id) || is_witness(id))
            });
            self.release_withheld();
            self.host.sleep(RECHECK_PAUSE).await;
        }
    }

    fn release_withheld(&self) {
        let Missing { positions, withheld, .. } = &self.role.missing;
        let before = withheld.borrow().len();
        withheld.borrow_mut().retain(|&id, bucket| {
            let is_still_served = |record: Record| {
                record.status.is_readable() && record.generation <= bucket.here.generation + 1
            };
            positions.borrow().contains_key(&bucket.witness)
                && self.host.record(id).is_some_and(is_still_served)
        });
        if withheld.borrow().len() != before {
            self.publish_withheld();
        }
    }

    fn publish_withheld(&self) {
        let ids: Vec<_> = self.role.missing.withheld.borrow().keys().copied().collect();
        self.host.withhold(&ids);
        self.note_buckets(false);
    }

    pub(in crate::storage) fn withholds_any(&self) -> bool {
        !self.role.missing.withheld.borrow().is_empty()
    }

    /// Fails if the bucket has left, although its record here does not say so yet.
    pub fn check_not_withheld(&self, id: BucketId) -> Result {
        self.role.missing.withheld.borrow().get(&id).map_or(Ok(()), |bucket| {
            let reason = format!("instance {} knows that it has left", bucket.witness);
            let destination = bucket.there.as_ref().and_then(|there| there.destination.as_ref());
            Err(refusal!(WrongBucket, id, reason, destination))
        })
    }
}
