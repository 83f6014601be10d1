//! The source's side of a transfer: the order of its steps, and the way out of each.
//!
//! The caller carries out [`Transfer::step`] and reports the outcome, until no step is left.
//! From `Lock` on, it tells anyone who asks that the buckets are busy.

use serde::{Deserialize, Serialize};

use crate::config::ReplicasetId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// See that the source's replicas are there, before any write is refused for nothing.
    CheckReplicas,
    /// Wait for map-reduce calls on the source to make way.
    TakeTurn,
    /// Have the destination's master admit the buckets and hold its own turn.
    Reserve,
    /// Record `readonly`.
    Lock,
    /// Wait for the writes that had begun on this instance.
    Drain,
    /// Wait until every replica has `readonly` and no writes of its own, and the source has
    /// all that they wrote. A former master may still have been writing.
    SettleReplicas,
    /// Record `sending`, with the next generation.
    MarkSending,
    /// Wait until every replica has `sending`. Whichever of them becomes master will then ask
    /// the destination before it takes the bucket back, and will not reuse the generation.
    AwaitReplicas,
    /// Have the destination record `receiving`.
    Open,
    Copy,
    /// Have the destination verify the rows and wait until all its replicas have them.
    Seal,
    /// Record `sent`: the point of no return.
    MarkSent,
    /// Have the destination record `active`.
    Activate,
    /// Record `active` again. Safe without asking anyone, since `sent` was never written.
    Revert,
    /// Tell the destination that the transfer is off. Its recovery does the rest.
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    Failed,
    /// This instance stopped being master at some time since the transfer began.
    Deposed,
}

#[derive(Clone, Debug)]
pub struct Transfer {
    step: Option<Step>,
    source_goes_first: bool,
    failed_at: Option<Step>,
}

impl Transfer {
    pub fn new(source: &ReplicasetId, destination: &ReplicasetId) -> Self {
        // Map-reduce calls take their turns in the order of ids too, so neither can hold a
        // replicaset that the other needs first.
        let source_goes_first = source < destination;
        Self { step: Some(Step::CheckReplicas), source_goes_first, failed_at: None }
    }

    pub fn step(&self) -> Option<Step> {
        self.step
    }

    /// The first step that went wrong.
    pub fn failed_at(&self) -> Option<Step> {
        self.failed_at
    }

    pub fn advance(&mut self, outcome: Outcome) {
        use Step::*;
        let Some(step) = self.step else { return };
        if outcome != Outcome::Done {
            self.failed_at.get_or_insert(step);
        }
        let (first_turn, second_turn) =
            if self.source_goes_first { (TakeTurn, Reserve) } else { (Reserve, TakeTurn) };
        self.step = Some(match (step, outcome) {
            (Abort, _) | (Activate, Outcome::Done) => return self.step = None,
            (Revert, _) | (_, Outcome::Deposed) => Abort,
            // A write that failed may yet take effect, so recovery decides after `MarkSent`.
            (CheckReplicas | TakeTurn | Reserve | MarkSent | Activate, Outcome::Failed) => Abort,
            (_, Outcome::Failed) => Revert,
            (CheckReplicas, _) => first_turn,
            (TakeTurn | Reserve, _) if step == first_turn => second_turn,
            (TakeTurn | Reserve, _) => Lock,
            (Lock, _) => Drain,
            (Drain, _) => SettleReplicas,
            (SettleReplicas, _) => MarkSending,
            (MarkSending, _) => AwaitReplicas,
            (AwaitReplicas, _) => Open,
            (Open, _) => Copy,
            (Copy, _) => Seal,
            (Seal, _) => MarkSent,
            (MarkSent, _) => Activate,
        });
    }
}
