//! The shipped batches, on a list of writes or of reads. The storage's side stands for
//! lua/vshard/storage/call/many.lua.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures_util::future::join_all;
use vshard::bucket::BucketId;
use vshard::config::ReplicasetId;
use vshard::protocol::error::{Error, Origin};
use vshard::protocol::time::Instant;
use vshard::router::batch::{Answer, Batch, Counts, Position, Routed, call_many};
use vshard::router::{Cluster, Failed, Mode};
use vshard::routing::retry::Failure;

use crate::invariants::Invariant;
use crate::network::Socket;
use crate::process::{Process, Storage};
use crate::router::{CALL_TIMEOUT, failure_of};
use crate::world::replicaset_id;

const MOST_CALLS: usize = 6;

#[derive(Clone, Copy)]
struct Call {
    position: Position,
    bucket: BucketId,
    /// The ledger's number for a write.
    write: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Done,
    Failed,
    Refused(Failure),
}

/// The positions of the writes that have run on any storage, in the order of their ends.
type Runs = Rc<RefCell<Vec<Position>>>;

struct List<'a> {
    router: &'a Process,
    calls: Vec<Call>,
    outcomes: Vec<Cell<Option<Outcome>>>,
    runs: Runs,
    /// Buckets that the router has no route to until it has searched for them.
    unrouted: RefCell<BTreeSet<BucketId>>,
}

impl Process {
    /// The calls to one bucket. Those after a refused one are refused too.
    async fn serve_in_order(&self, calls: Vec<Call>, runs: &Runs) -> Vec<(Position, Outcome)> {
        let mut outcomes: Vec<(_, Outcome)> = Vec::new();
        for Call { position, bucket, write } in calls {
            let outcome = match outcomes.last() {
                Some(&(_, refusal @ Outcome::Refused(_))) => refusal,
                _ => {
                    let result = match write {
                        Some(number) => self.write(bucket, number).await,
                        None => self.read(bucket).await,
                    };
                    match result.map_err(|error| failure_of(&error.from_peer(Origin::Refused))) {
                        Ok(()) => Outcome::Done,
                        Err(Failure::Other) => Outcome::Failed,
                        Err(failure) => Outcome::Refused(failure),
                    }
                }
            };
            if write.is_some() && !matches!(outcome, Outcome::Refused(_)) {
                runs.borrow_mut().push(position);
            }
            outcomes.push((position, outcome));
        }
        outcomes
    }

    /// Returns whether every call succeeded.
    pub async fn call_batch(&self) -> bool {
        let (world, is_write) = (&self.world, self.world.chance(70));
        let call = |position| Call {
            position,
            bucket: world.below(self.bucket_count() as usize) as BucketId + 1,
            write: is_write.then(|| world.ledger.borrow_mut().new_call()),
        };
        let calls: Vec<_> = (0..=world.below(MOST_CALLS) as Position).map(call).collect();
        let unrouted = calls.iter().map(|call| call.bucket).filter(|_| world.chance(10)).collect();
        let list = List {
            router: self,
            outcomes: vec![Cell::default(); calls.len()],
            calls: calls.clone(),
            runs: Runs::default(),
            unrouted: RefCell::new(unrouted),
        };
        // Reads go to masters once faults have stopped: a replica may be dead for good.
        let prefers_master = !world.faults.are_on.get();
        let mode = Mode { is_write, prefers_master, ..Mode::default() };
        call_many(self, &list, calls, mode, Instant::at(self.after(CALL_TIMEOUT))).await;
        list.check();
        world.count("batches");
        list.outcomes.iter().all(|outcome| outcome.get() == Some(Outcome::Done))
    }
}

impl List<'_> {
    fn check(&self) {
        let (world, runs) = (&self.router.world, self.runs.borrow());
        let bucket = |position: Position| self.calls[position as usize].bucket;
        for (index, &first) in runs.iter().enumerate() {
            let overtaken = |&&later: &&Position| later < first && bucket(later) == bucket(first);
            if let Some(later) = runs[index + 1..].iter().find(overtaken) {
                let text = format!("write {first} of a batch has run before write {later}");
                world.violate(Invariant::BatchesKeepOrder, text);
            }
        }
        if let Some(position) = self.outcomes.iter().position(|outcome| outcome.get().is_none()) {
            let text = format!("call {position} of a batch has neither a result nor an error");
            world.violate(Invariant::BatchesKeepOrder, text);
        }
    }

    fn set(&self, position: Position, outcome: Option<Outcome>) {
        self.outcomes[position as usize].set(outcome);
    }
}

impl Batch<Socket> for List<'_> {
    type Calls = Vec<Call>;

    fn calls_at(&self, positions: &[Position]) -> Vec<Call> {
        positions.iter().map(|&position| self.calls[position as usize]).collect()
    }

    fn count(&self, calls: &Vec<Call>) -> usize {
        calls.len()
    }

    fn route(&self, calls: &Vec<Call>) -> Result<Routed<Vec<Call>>, Error> {
        let (mut groups, mut unrouted) = (BTreeMap::<_, Vec<_>>::new(), None);
        for call in calls {
            if self.unrouted.borrow().contains(&call.bucket) {
                unrouted.get_or_insert_with(Vec::new).push(*call);
            } else {
                self.set(call.position, None);
                groups
                    .entry(replicaset_id(self.router.route(call.bucket)))
                    .or_default()
                    .push(*call);
            }
        }
        Ok(Routed { groups: groups.into_iter().collect(), unrouted })
    }

    fn follow(&self, refused: &[Position], _: u32) {
        let buckets: BTreeSet<_> = self.calls_at(refused).iter().map(|call| call.bucket).collect();
        self.router.set_routes(&buckets.into_iter().map(|id| (id, None)).collect::<Vec<_>>());
    }

    fn search(&self, calls: &Vec<Call>, first: usize, count: usize) {
        for call in calls.iter().cycle().skip(first).take(count) {
            self.unrouted.borrow_mut().remove(&call.bucket);
        }
    }

    fn discover(&self) {}

    async fn send(
        &self,
        link: &Socket,
        calls: &mut Vec<Call>,
        _: std::time::Duration,
    ) -> Result<Answer, Failed> {
        let (mut by_bucket, runs) = (BTreeMap::<_, Vec<_>>::new(), self.runs.clone());
        calls.iter().for_each(|call| by_bucket.entry(call.bucket).or_default().push(*call));
        let is_write = calls[0].write.is_some();
        let serve = async move |storage: Rc<Storage>, _| {
            if is_write && !storage.role.is_master() {
                return Err(storage.role.not_master());
            }
            let serve = |calls| storage.host.serve_in_order(calls, &runs);
            Ok(join_all(by_bucket.into_values().map(serve)).await.concat())
        };
        let outcomes = link.call(serve).await;
        let mut answer = Answer::default();
        for (position, outcome) in
            outcomes.map_err(|error| Failed { failure: failure_of(&error), error })?
        {
            self.set(position, Some(outcome));
            answer.failed += usize::from(outcome != Outcome::Done);
            if let Outcome::Refused(failure) = outcome {
                self.router.world.count("refused calls of batches");
                answer.refused.push((position, failure));
            }
        }
        Ok(answer)
    }

    async fn send_singly(&self, _: Vec<Call>) {
        unreachable!("every simulated storage takes batches");
    }

    fn fail(&self, calls: &Vec<Call>, _: &Error) {
        self.fail_unrouted(calls);
    }

    fn fail_unrouted(&self, calls: &Vec<Call>) {
        calls.iter().for_each(|call| self.set(call.position, Some(Outcome::Failed)));
    }

    fn backoff_error(&self, _: &ReplicasetId, cause: &Error) -> Error {
        cause.clone()
    }

    fn record(&self, _: &ReplicasetId, _: Counts) {}
}
