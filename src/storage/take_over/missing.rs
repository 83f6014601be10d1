//! A master that serves without some of its predecessors' changes: which buckets it must not
//! serve meanwhile, and what an operator is told, before and after those changes arrive.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::InstanceId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Level, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::seconds;
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BucketRecords, RECORDS_AT_ONCE};
use crate::storage::context::Context;
use crate::storage::host::{RecordStore, Replication, RoleControl};
use crate::storage::records::{Records, Withholder};
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::{Epoch, Role};

/// For one answer about records.
const ANSWER_TIME: Duration = seconds(1.0);
const RECHECK_PAUSE: Duration = seconds(0.1);

pub struct Missing<H: RecordStore + Replication + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    /// The positions that this master has not reached, by who has them.
    positions: RefCell<BTreeMap<InstanceId, Vclock>>,
    withheld: RefCell<BTreeMap<BucketId, Withheld>>,
    /// `foreign_changes` when this master began to serve, or last counted. Counting ends once it
    /// has caught up with every instance: a replica whose trigger writes to a local space, as
    /// crud's does, makes empty changes of its own.
    counted: Cell<Option<u64>>,
    /// A position that it has served without, and how far it was from there when it last counted.
    /// This outlasts the epoch: mending replication makes Tarantool read-only for a moment.
    owed: RefCell<(Vclock, u64)>,
    late: Cell<u64>,
}

struct Withheld {
    /// The records when it was withheld.
    here: Record,
    there: Option<Record>,
    witness: InstanceId,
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

impl<H: RecordStore + Replication + RoleControl> Missing<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            positions: RefCell::default(),
            withheld: RefCell::default(),
            counted: Cell::default(),
            owed: RefCell::default(),
            late: Cell::default(),
        })
    }

    pub fn begin_serving(&self) {
        let may_lack_some = !self.role.is_being_handed_over_to();
        self.counted.set(may_lack_some.then(|| self.host.foreign_changes()));
    }

    pub fn end_serving(&self) {
        self.counted.take();
        self.positions.take();
        self.release_withheld();
    }

    /// Not at the end of an epoch: by the time that is noticed, the successor may have written.
    pub fn count_late_changes(&self) {
        let (now, own) = (self.host.foreign_changes(), self.host.vclock());
        let goes_on = self.counted.get().is_some() && !self.role.is_caught_up();
        let before = self.counted.replace(goes_on.then_some(now)).unwrap_or(now);
        let (position, distance) = self.owed.take();
        let left = own.lacks(&position);
        self.owed.replace((position, left));
        let arrived = now.saturating_sub(before).max(distance.saturating_sub(left));
        // Under elections a deposed leader's changes arrive empty, or stop replication.
        if arrived > 0 && self.host.term().is_none() {
            self.late.update(|late| late + arrived);
            let text = "%s changes of another instance arrived after this one began to take writes";
            self.host.log(Level::Warn, text, &[&arrived]);
        }
    }

    /// An operator has dealt with the changes that came late.
    pub fn dismiss_late_changes(&self) {
        self.count_late_changes();
        self.late.set(0);
    }

    /// All of the succession but whom a take-over is waiting for.
    pub fn shortfall(&self) -> Succession {
        self.count_late_changes();
        let own = self.host.vclock();
        let positions = self.positions.borrow();
        let lacks = positions.iter().map(|(id, theirs)| (id.clone(), own.lacks(theirs)));
        Succession {
            awaited: Vec::new(),
            lacks: lacks.filter(|(_, count)| *count > 0).collect(),
            withheld: self.withheld.borrow().len(),
            late: self.late.get(),
        }
    }

    /// The buckets that are served here, and that the witness knows to have gone on.
    async fn ask_departures(
        &self,
        witness: &InstanceId,
        departures: &RefCell<BTreeMap<BucketId, Withheld>>,
    ) -> Result {
        let host = &self.host;
        let deadline = host.after(ANSWER_TIME);
        let link = host.link(&self.context.place().replicaset, Some(witness), deadline).await?;
        if !link.is_ours() {
            return Err(Error::plain("upstream cannot tell"));
        }
        let ids = host.list_by(Status::is_readable, usize::MAX)?;
        for page in ids.chunks(RECORDS_AT_ONCE) {
            let question = BucketRecords { ids: page.to_vec() };
            let answer = host.ask(&link, host.after(ANSWER_TIME), question).await?;
            // One that is behind in some way may only have yet to see a bucket arrive.
            let has_seen_all = answer.vclock.covers(&host.vclock());
            let mut theirs: BTreeMap<_, _> = answer.records.into_iter().collect();
            for &id in page {
                let Some(here) = host.record(id)? else { continue };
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
    pub async fn go_without(&self, epoch: Epoch, positions: BTreeMap<InstanceId, Vclock>) {
        if positions.is_empty() || self.role.epoch() != epoch {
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
        if self.role.epoch() == epoch {
            self.count_late_changes();
            let (mut owed, _) = self.owed.take();
            positions.values().for_each(|theirs| owed.merge(theirs));
            let distance = self.host.vclock().lacks(&owed);
            self.owed.replace((owed, distance));
            self.positions.replace(positions);
            self.withheld.replace(departures.take());
            self.publish_withheld();
        }
    }

    pub async fn await_missing(&self, epoch: Epoch) {
        let positions = &self.positions;
        while self.role.epoch() == epoch && !positions.borrow().is_empty() {
            let (own, others) = (self.host.vclock(), self.replicas.others());
            // A bucket that has left stays so, whatever becomes of the instance that knew it.
            let is_witness = |id: &InstanceId| {
                self.withheld.borrow().values().any(|bucket| bucket.witness == *id)
            };
            positions.borrow_mut().retain(|id, theirs| {
                !own.covers(theirs) && (others.contains(id) || is_witness(id))
            });
            self.release_withheld();
            self.host.sleep(RECHECK_PAUSE).await;
        }
    }

    fn release_withheld(&self) {
        let Self { positions, withheld, .. } = self;
        let before = withheld.borrow().len();
        withheld.borrow_mut().retain(|&id, bucket| {
            let is_still_served = |record: Record| {
                record.status.is_readable() && record.generation <= bucket.here.generation + 1
            };
            positions.borrow().contains_key(&bucket.witness)
                && self.host.record(id).map_or(true, |record| record.is_some_and(is_still_served))
        });
        if withheld.borrow().len() != before {
            self.publish_withheld();
        }
    }

    fn publish_withheld(&self) {
        let refusal = |(&id, bucket): (&BucketId, &Withheld)| {
            let reason = format!("instance {} knows that it has left", bucket.witness);
            let destination = bucket.there.as_ref().and_then(|there| there.destination.clone());
            (id, Error::WrongBucket { bucket_id: id, reason, destination })
        };
        let refusals = self.withheld.borrow().iter().map(refusal).collect();
        self.records.withhold(Withholder::TakeOver, refusals);
    }
}
