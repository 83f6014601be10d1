//! The live copy: a large bucket is copied while it takes writes. Each round after that sends what
//! has changed since the last, and only the final one runs under the lock.

use std::rc::Rc;

use super::receiver::Receiver;
use super::source::Transfer;
use super::watch::{Flaw, Keys, Watch};
use super::{Phase, Volume};
use crate::bucket::BucketId;
use crate::storage::error::refusal;
use crate::storage::host::{Chunk, Host, Level, Rows, Time};
use crate::storage::wait::Wait;
use crate::storage::{Code, Error, Result, Storage};

/// A bucket with more bytes than this is large, however few its rows.
const SMALL_BYTES: u64 = 1 << 20;
/// So many keys are sent under the lock in a few milliseconds.
const FEW_KEYS: usize = 100;
const KEYS_AT_ONCE: usize = 500;
/// After so many rounds that leave over three quarters of the least backlog, chasing it is futile.
const MOST_SETBACKS: u32 = 4;
/// Parts of the backlog's limit: at the first the copy is no longer paced, and at the second the
/// bucket is locked. The rest is room for the writes under way.
const HURRY_AT: f64 = 0.25;
const LOCK_AT: f64 = 0.5;
/// A moment with no open transaction is waited for this long.
const QUIET_TIME: Time = 2.0;
/// A paced copy looks at its backlog, and at its role, this often.
const PACE_STEP: Time = 0.1;

const OUTRUN: &str = "writers change it faster than it is copied";

pub struct Live<'a, 'b, H: Host> {
    pub storage: &'a Storage<H>,
    pub transfer: &'a Transfer,
    pub receiver: &'a mut Receiver<'b, H>,
    pub watch: Rc<Watch>,
}

impl<H: Host> Storage<H> {
    /// The rows of a bucket that is too large to be locked while it is copied.
    pub(super) async fn count_if_large(&self, ids: &[BucketId]) -> Result<Option<u64>> {
        if ids.len() != 1 {
            return Ok(None);
        }
        let (mut reader, mut seen) = (self.host.open_rows(ids).await?, Volume::default());
        while seen.rows <= H::SMALL_ROWS && seen.bytes <= SMALL_BYTES {
            let Some(chunk) = self.host.read_rows(&mut reader).await? else { return Ok(None) };
            seen = seen.plus(Volume::of_rows(chunk.count, &chunk.rows));
        }
        drop(reader);
        Ok(self.host.size(ids, u32::MAX.into()).await?.pop())
    }

    /// A statement changes the row with that key in a watched bucket, or takes it out, or puts it
    /// in. An error refuses it.
    pub fn note_row(
        &self,
        id: BucketId,
        transaction: u64,
        space: &str,
        key: &[u8],
        can_refuse: bool,
    ) -> Result {
        let watch = self.outgoing.watch_of(id);
        let is_fenced = can_refuse && self.fences.has(id);
        if !is_fenced && watch.is_none_or(|w| w.note(transaction, space, key, can_refuse)) {
            return Ok(());
        }
        // `_bucket` cannot be read in a vinyl transaction.
        Err(refusal!(TransferIsInProgress, id, None::<&str>))
    }

    /// A transaction of which `note_row` was told has been committed or rolled back.
    pub fn end_transaction(&self, id: BucketId, transaction: u64) {
        self.outgoing.watch_of(id).inspect(|watch| watch.end_transaction(transaction));
        if self.outgoing.is_locking(id) {
            self.changed.announce();
        }
    }
}

impl<H: Host> Live<'_, '_, H> {
    fn bucket(&self) -> BucketId {
        self.transfer.buckets[0]
    }

    /// Ends with the bucket `sending`, closed to every write, and whole at the destination.
    pub async fn copy(&mut self) -> Result {
        let (storage, transfer) = (self.storage, self.transfer);
        self.await_earlier_writes().await?;
        // With the present generation, the copy is older than any transfer that could complete.
        self.receiver.open(storage.generations(transfer)).await?;
        transfer.phase.set(Phase::Copying);
        self.copy_all().await?;
        self.catch_up().await.inspect_err(|error| {
            if error.code() == Code::BucketRecvDataError {
                self.give_up("the destination's triggers do not let a changed row be replaced");
            }
        })
    }

    /// The next transfer of the bucket locks it from the start.
    fn give_up(&self, reason: &'static str) {
        self.storage.outgoing.must_lock.borrow_mut().insert(self.bucket(), reason);
    }

    /// The watch has missed the writes that began before it. A moment under the lock ends those
    /// that hold a reference, and those that were on their way to the log.
    async fn await_earlier_writes(&self) -> Result {
        let (storage, host) = (self.storage, &self.storage.host);
        // Nothing tells whose an open transaction is.
        let deadline = storage.within(self.transfer, QUIET_TIME);
        while host.has_open_transactions() && host.now() < deadline {
            host.progress(deadline).await;
        }
        storage.lock(self.transfer).await?;
        storage.unlock(self.transfer).await
    }

    pub fn check(&self) -> Result {
        self.storage.check_authority(self.transfer.reign)?;
        let reason = match self.watch.flaw.get() {
            Some(Flaw::Overflow) => {
                self.give_up(OUTRUN);
                "more of its rows changed than a copy can keep track of"
            }
            Some(Flaw::LateChange) => "another instance wrote to it while it was locked",
            None if self.storage.host.schema_mark() == self.transfer.schema_mark => return Ok(()),
            None => "a space was altered or truncated while it was copied",
        };
        Err(refusal!(TransferFailed, format!("bucket {} stays: {reason}", self.bucket())))
    }

    async fn lock(&self, is_outrun: bool) -> Result {
        let (storage, transfer) = (self.storage, self.transfer);
        if transfer.is_locked() {
            return Ok(());
        } else if is_outrun {
            transfer.locked_because.set(Some(OUTRUN));
            let format = "bucket %s takes no writes for the rest of its transfer: %s";
            storage.host.log(Level::Warn, format, &[&self.bucket(), &OUTRUN]);
        }
        storage.lock(transfer).await?;
        storage.mark(transfer).await
    }

    async fn send(&mut self, mut chunk: Chunk) -> Result {
        self.check()?;
        if self.watch.has_changes_in(&chunk.space) {
            let keys = self.storage.host.keys_of(&chunk.space, &chunk.rows)?;
            self.watch.sift(&mut chunk, &keys);
        }
        if chunk.count > 0 {
            self.receiver.store(chunk).await?;
        }
        if self.watch.fullness() >= LOCK_AT { self.lock(true).await } else { Ok(()) }
    }

    async fn copy_all(&mut self) -> Result {
        let (host, transfer) = (&self.storage.host, self.transfer);
        let (mut reader, started_at) = (host.open_rows(&transfer.buckets).await?, host.now());
        while let Some(chunk) = host.read_rows(&mut reader).await? {
            Volume::of_rows(chunk.count, &chunk.rows).add_to(&transfer.copied);
            self.send(chunk).await?;
            while let Some(pause) = self.pause_due(started_at) {
                host.sleep(pause.min(PACE_STEP)).await;
                self.check()?;
            }
        }
        Ok(())
    }

    /// How far the copy is ahead of its pace.
    fn pause_due(&self, started_at: Time) -> Option<Time> {
        let (transfer, now) = (self.transfer, self.storage.host.now());
        let rate = self.storage.place().config.rebalancer_max_bytes_per_second?;
        let due_at = transfer.deadline.min(started_at + transfer.copied.get().bytes as f64 / rate);
        let has_time = !transfer.is_locked() && self.watch.fullness() < HURRY_AT;
        (transfer.options.is_paced && has_time && now < due_at).then_some(due_at - now)
    }

    /// One round: the destination deletes every changed row, and then gets those that exist.
    async fn send_changes(&mut self) -> Result {
        let (Keys { spaces, .. }, id) = (self.watch.take(), self.bucket());
        let lists: Vec<(_, Vec<_>)> = spaces
            .iter()
            .map(|(space, keys)| (space, keys.iter().map(|key| &**key).collect()))
            .collect();
        for (space, keys) in &lists {
            for keys in keys.chunks(KEYS_AT_ONCE) {
                self.receiver
                    .erase(id, space, keys.len() as u32, Rows::from(keys.concat()))
                    .await?;
            }
        }
        for (space, keys) in &lists {
            let mut rest = &keys[..];
            while !rest.is_empty() {
                self.check()?;
                let keys = Rows::from(rest[..rest.len().min(KEYS_AT_ONCE)].concat());
                let (used, chunk) = self.storage.host.read_keys(space, id, &keys).await?;
                rest = &rest[used..];
                self.send(chunk).await?;
            }
        }
        self.receiver.flush(0).await
    }

    async fn catch_up(&mut self) -> Result {
        let (storage, transfer) = (self.storage, self.transfer);
        transfer.phase.set(Phase::CatchingUp);
        let (mut least, mut setbacks) = (usize::MAX, 0);
        loop {
            // Under the lock, the replicas of both sides must have little left to apply.
            storage.await_replicas(storage.within(transfer, transfer.options.sync_timeout)).await?;
            self.receiver.settle().await?;
            let backlog = self.watch.backlog();
            setbacks += u32::from(backlog > least / 4 * 3);
            least = least.min(backlog);
            if backlog <= FEW_KEYS.min(H::SMALL_ROWS as usize)
                || setbacks >= MOST_SETBACKS
                || transfer.is_locked()
            {
                break;
            }
            self.send_changes().await?;
        }
        self.lock(self.watch.backlog() as u64 > H::SMALL_ROWS).await?;
        transfer.phase.set(Phase::HandingOver);
        self.watch.close();
        let deadline = storage.within(transfer, transfer.options.drain_timeout);
        if !storage
            .host
            .until(&storage.changed, deadline, || !self.watch.has_open_transactions())
            .await
        {
            return Err(Error::timeout(format!(
                "a transaction is writing to bucket {}",
                self.bucket()
            )));
        }
        self.send_changes().await?;
        self.check()
    }
}
