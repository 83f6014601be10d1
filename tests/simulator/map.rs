//! The shipped map-reduce, with a function that returns every row.

use std::rc::Rc;

use vshard::bucket::BucketId;
use vshard::protocol::time::Instant;
use vshard::protocol::wire::ReferenceId;
use vshard::router::map::{Function, References, Request, RunError, Start, Target, map_reduce};
use vshard::router::{Cluster, Failed, Mode};
use vshard::routing::retry::Failure;
use vshard::storage::reads::turns::Turns;

use crate::network::Socket;
use crate::process::{Process, Storage};
use crate::router::{CALL_TIMEOUT, failure_of};
use crate::scheduler::Time;
use crate::tables::Row;
use crate::world::trace;

/// Enough calls in a row for the storages to agree to share their references.
const BURST: usize = 50;

struct Scan<'a> {
    router: &'a Process,
    deadline: Time,
}

impl Function<Socket> for Scan<'_> {
    type Results = Vec<Row>;

    async fn run(&self, references: &References<Socket>) -> Result<Vec<Row>, RunError> {
        let (router, is_shared) = (self.router, references.is_shared.get());
        let send = |target: &Target<Socket>| {
            let id = ReferenceId::Number(references.id);
            target.peer.link.call(async move |storage: Rc<Storage>, session| {
                let begin = if is_shared { Turns::join_map } else { Turns::begin_map };
                let mark = begin(&storage.turns, session, &id)?;
                let rows = storage.host.scan().await;
                storage.turns.end_map(mark).map(|()| rows)
            })
        };
        let (parts, mut rows) = (references.targets.iter().map(send).collect::<Vec<_>>(), vec![]);
        for (index, part) in parts.into_iter().enumerate() {
            let cause = match router.by(self.deadline, part).await {
                Some(Ok(part)) => {
                    rows.extend(part);
                    continue;
                }
                Some(Err(error)) => Failed { failure: failure_of(&error), error },
                None => Failed { failure: Failure::TimedOut, error: router.reply_timeout() },
            };
            return Err(RunError { target: Some(index), cause });
        }
        let hosts = || references.targets.iter().map(|t| t.peer.link.host()).collect::<Vec<_>>();
        trace!(router.world, "router {} has mapped over hosts {:?}", router.id, hosts());
        if is_shared {
            router.world.count("map-reduce calls under shared references");
        }
        Ok(rows)
    }
}

impl Process {
    /// `map_callrw`, or `map_callro` on any instances. Returns whether it succeeded.
    pub async fn map_call(&self, is_read: bool, buckets: Option<Vec<BucketId>>) -> bool {
        let mode = Mode { is_write: !is_read, ..Mode::default() };
        let request = Request { mode, buckets, deadline: Instant::at(self.after(CALL_TIMEOUT)) };
        let (buckets, deadline) = (request.buckets.as_deref(), request.deadline);
        let start = match buckets {
            None if self.world.faults.are_on.get() => {
                self.sharing.start(mode, Instant::at(self.now()), deadline)
            }
            _ => Start::Alone,
        };
        let scan = Scan { router: self, deadline: deadline.as_secs() };
        let Ok(rows) = map_reduce(self, &self.sharing, &request, &scan, start).await else {
            return false;
        };
        self.world.check_map(&rows, buckets);
        self.world.count(match buckets {
            Some(_) => "map-reduce calls on some buckets",
            None if is_read => "map-reduce reads",
            None => "map-reduce calls",
        });
        true
    }

    /// Mostly one call on all buckets. Now and then it is on some, or many follow each other.
    pub async fn map_calls(&self, is_read: bool) {
        let world = &self.world;
        let some = || (1..=self.bucket_count()).filter(|_| world.chance(50)).collect();
        let buckets = world.chance(15).then(some);
        for _ in 0..if buckets.is_none() && world.chance(3) { BURST } else { 1 } {
            if !self.map_call(is_read, buckets.clone()).await || !world.faults.are_on.get() {
                break;
            }
        }
    }
}
