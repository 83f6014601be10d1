//! The buckets that are claimed here and elsewhere, and when each of those disputes ends.

use std::collections::BTreeMap;

use super::dispute::{Age, compare, is_claim};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;

/// A round of questions is not one instant, and a bucket could move past it. So a dispute ends only
/// after so many rounds in which every master answered, and none had the bucket.
const EMPTY_ROUNDS: u32 = 2;

pub struct Dispute {
    pub rival: ReplicasetId,
    pub there: Record,
    pub here: Record,
    pub age: Age,
}

/// When a dispute was last confirmed.
struct Confirmation {
    round: u64,
    /// The complete rounds since then.
    empty_rounds: u32,
}

#[derive(Default)]
pub struct Disputes {
    all: BTreeMap<BucketId, Dispute>,
    confirmations: BTreeMap<BucketId, Confirmation>,
    round: u64,
}

impl Disputes {
    pub fn all(&self) -> &BTreeMap<BucketId, Dispute> {
        &self.all
    }

    pub fn begin_round(&mut self) {
        self.round += 1;
    }

    /// Of several rivals, the one with the newest record counts.
    pub fn note(&mut self, id: BucketId, new: Dispute) {
        let is_news = self.all.get(&id).is_none_or(|old| {
            let order = (new.age, new.there.generation).cmp(&(old.age, old.there.generation));
            let has_old_gone = self.confirmations[&id].round + 1 < self.round;
            // A copy that is gone shows that the bucket has moved, but not that anybody has it.
            let is_held = new.there.status != Status::Garbage;
            order.is_gt() || is_held && (order.is_eq() || new.rival == old.rival || has_old_gone)
        });
        if is_news {
            self.all.insert(id, new);
            self.confirmations.insert(id, Confirmation { round: self.round, empty_rounds: 0 });
        }
    }

    fn end(&mut self, is_over: impl Fn(&Dispute, &Confirmation) -> bool) {
        self.all.retain(|id, dispute| !is_over(dispute, &self.confirmations[id]));
        self.confirmations.retain(|id, _| self.all.contains_key(id));
    }

    /// Ends those of the chosen disputes that this round has not confirmed.
    pub fn end_unconfirmed(&mut self, is_chosen: impl Fn(&Dispute) -> bool) {
        let round = self.round;
        self.end(|dispute, last| last.round < round && is_chosen(dispute));
    }

    /// Every master has answered about each dispute from an earlier round. Returns whether the next
    /// round may end one.
    pub fn end_round(&mut self) -> bool {
        for last in self.confirmations.values_mut().filter(|last| last.round < self.round) {
            last.empty_rounds += 1;
        }
        self.end(|_, last| last.empty_rounds >= EMPTY_ROUNDS);
        self.confirmations.values().any(|last| last.empty_rounds > 0)
            || self.all.values().any(|dispute| dispute.there.status == Status::Garbage)
    }

    /// The committed record here has changed.
    pub fn follow(&mut self, id: BucketId, here: Option<Record>) {
        let Some(dispute) = self.all.get_mut(&id) else { return };
        let stands = |here: &Record| match dispute.age {
            Age::Older => compare(here, &dispute.there, false) == Some(Age::Older),
            _ => is_claim(here) && here.generation == dispute.here.generation,
        };
        match here.filter(stands) {
            Some(here) => dispute.here = here,
            None => _ = (self.all.remove(&id), self.confirmations.remove(&id)),
        }
    }
}
