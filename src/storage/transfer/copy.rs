//! Brings the destination's copy of some buckets to equal the source's rows.
//!
//! The rows are read once. Then rounds send the row, or its absence, for each key that the log
//! names at the source, and for each that something else has written at the destination. A live
//! copy locks its bucket only for the last rounds, and a locked one from the start.

use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::iproto::scan;
use crate::protocol::error::{Code, Error, Result};
use crate::protocol::network::Level;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Found, Index, Rows};
use crate::storage::host::{Chunk, Host, Keys};
use crate::storage::journal::Follower;
use crate::storage::journal::keys::{Finding, Search};
use crate::storage::journal::mirror::Mirror;
use crate::storage::transfer::outgoing::{Sender, TransferPhase};
use crate::storage::transfer::receiver::Receiver;
use crate::storage::transfer::source::Transfer;
use crate::storage::transfer::{Volume, checksum};

/// A bucket with more bytes than this is large, however few its rows.
const SMALL_BYTES: u64 = 1 << 20;
/// So many keys are sent under the lock in a few milliseconds.
const FEW_KEYS: usize = 100;
/// After so many rounds that leave over three quarters of the least backlog, chasing it is futile.
const MOST_SETBACKS: u32 = 4;
/// Parts of the backlog's limit. At the first, a round interrupts the reading of the rows. At the
/// second, the bucket is locked. The rest is room for the writes to other buckets.
const ROUND_AT: f64 = 0.02;
const LOCK_AT: f64 = 0.5;
/// The destination is asked this often what has been written there, so that it holds little.
const COMPARE_PAUSE: Duration = seconds(0.5);
/// A moment with no open transaction is waited for this long before the lock.
const QUIET_TIME: Duration = seconds(5.0);
/// After such a wait has run out, transfers do not wait again for this long.
const IMPATIENCE_TIME: Duration = seconds(60.0);
/// Rounds under the lock that try for an end at which neither side has changed a row.
const EXACT_ROUNDS: u32 = 4;
/// Rounds under the lock after which a destination that keeps losing rows is given up.
const MOST_ROUNDS: u32 = 16;
/// A paced copy looks at its backlog, and at its role, this often.
const PACE_STEP: Duration = seconds(0.1);

const OUTRUN: &str = "writers change it faster than it is copied";

/// The rows that the destination has otherwise than the source.
#[derive(Default)]
struct Differences {
    keys: Vec<Rc<Keys>>,
    /// A space in which the destination has lost a row, or in which its triggers have changed one.
    damaged: Option<String>,
}

pub struct Copy<'a, 'b, H: Host> {
    sender: &'a Sender<H>,
    transfer: &'a Transfer,
    receiver: &'a mut Receiver<'b, H>,
    follower: Follower<H>,
    mirror: Mirror,
    compared_at: Instant,
    /// A round has sent rows that may be newer than those which the reader has yet to give.
    has_overtaken_reader: bool,
}

impl<H: Host> Sender<H> {
    /// The rows of a bucket that is too large to be locked while it is copied. Counting rows on
    /// disk takes as long as reading them, so that is 0 until the status asks.
    pub(super) async fn count_if_large(&self, ids: &[BucketId]) -> Result<Option<u64>> {
        if ids.len() != 1 {
            return Ok(None);
        }
        let (mut reader, mut seen) = (self.host.open_rows(ids, None).await?, Volume::default());
        while seen.rows <= H::SMALL_ROWS && seen.bytes <= SMALL_BYTES {
            let Some(chunk) = self.host.read_rows(&mut reader).await? else { return Ok(None) };
            seen = seen.plus(Volume::of_rows(chunk.count, &chunk.rows));
        }
        drop(reader);
        if self.host.spaces().iter().any(|space| space.is_on_disk) {
            return Ok(Some(0));
        }
        Ok(self.host.size(ids, u32::MAX.into()).await?.pop())
    }
}

impl<'a, 'b, H: Host> Copy<'a, 'b, H> {
    /// Ends with the buckets `sending`, and whole at the destination as they were at one position
    /// of the log, the cut. Returns what finds the writes that come after it.
    pub async fn run(
        sender: &'a Sender<H>,
        transfer: &'a Transfer,
        receiver: &'a mut Receiver<'b, H>,
        is_live: bool,
    ) -> Result<(Follower<H>, Mirror)> {
        let (follower, host) = (sender.journal.follow().await?, &sender.host);
        transfer.backlog.replace(Rc::downgrade(&follower.backlog));
        let (mirror, compared_at) = (Mirror::new(host), host.now());
        let mut this = Self {
            sender,
            transfer,
            receiver,
            follower,
            mirror,
            compared_at,
            has_overtaken_reader: false,
        };
        let result = this.take_steps(is_live).await;
        if is_live && this.fullness() > 1.0 {
            this.lock_next_time(OUTRUN);
        } else if is_live && result.as_ref().is_err_and(|e| e.code() == Code::BucketRecvDataError) {
            this.lock_next_time("the destination has refused a row of its live copy");
        }
        result.map(|()| (this.follower, this.mirror))
    }

    async fn take_steps(&mut self, is_live: bool) -> Result {
        let (sender, transfer) = (self.sender, self.transfer);
        if !is_live {
            let deadline = self.quiet_deadline();
            while self.must_await_quiet(deadline) {
                sender.host.progress(deadline).await;
            }
            self.lock(false).await?;
            self.receiver.check_receipts().await?;
        }
        self.follower.begin_afresh().await?;
        // A live copy has the present generation, so it is older than any that could complete.
        self.receiver.open(sender.generations(transfer)?).await?;
        transfer.phase.set(TransferPhase::Copying);
        self.copy_all().await?;
        if is_live {
            self.catch_up().await?;
        }
        // For a destination that takes no changes, the cut lies before the rows were read.
        if self.receiver.takes_changes() {
            self.hand_over().await?;
        }
        self.check()
    }

    fn bucket(&self) -> BucketId {
        self.transfer.buckets[0]
    }

    fn fullness(&self) -> f64 {
        self.follower.backlog.borrow().fullness()
    }

    fn lock_next_time(&self, reason: &'static str) {
        self.sender.must_lock.borrow_mut().insert(self.bucket(), reason);
    }

    fn check(&self) -> Result {
        self.sender.role.check_authority(self.transfer.epoch)?;
        let cause = if self.sender.host.schema_mark() != self.transfer.schema_mark {
            "a sharded space was altered or truncated while it was copied"
        } else if self.sender.role.is_stopping() {
            "its source is stopping"
        } else {
            return self.follower.backlog.borrow().check();
        };
        Err(Error::TransferFailed { reason: format!("bucket {} stays: {cause}", self.bucket()) })
    }

    /// It leaves half of the transfer's time to the steps that follow.
    fn quiet_deadline(&self) -> Instant {
        let host = &self.sender.host;
        host.after(QUIET_TIME.min((self.transfer.deadline - host.now()) / 2))
    }

    /// An open transaction that holds no reference would commit after the cut. Nothing tells whose
    /// it is or what it has written, so the lock waits for a moment with none.
    fn must_await_quiet(&self, deadline: Instant) -> bool {
        let (host, impatient_until) = (&self.sender.host, &self.sender.impatient_until);
        if !host.has_open_transactions() {
            impatient_until.set(Instant::LONG_AGO);
            return false;
        } else if host.now() >= deadline {
            impatient_until.set(host.after(IMPATIENCE_TIME));
        }
        host.now() >= impatient_until.get()
    }

    async fn lock(&self, is_outrun: bool) -> Result {
        let (sender, transfer) = (self.sender, self.transfer);
        if transfer.is_locked() {
            return Ok(());
        } else if is_outrun {
            transfer.locked_because.set(Some(OUTRUN));
            let format = "bucket %s takes no writes for the rest of its transfer: %s";
            sender.host.log(Level::Warn, format, &[&self.bucket(), &OUTRUN]);
        }
        sender.lock(transfer).await?;
        sender.mark(transfer).await
    }

    async fn send(&mut self, chunk: Chunk) -> Result {
        self.check()?;
        self.mirror.note(&self.sender.host, &chunk.space, chunk.bucket, &chunk.rows)?;
        self.receiver.store(chunk).await
    }

    async fn copy_all(&mut self) -> Result {
        let (host, transfer) = (&self.sender.host, self.transfer);
        let (mut reader, started_at) = (host.open_rows(&transfer.buckets, None).await?, host.now());
        let has_rounds = self.receiver.takes_changes() && host.takes_single_rows();
        while let Some(chunk) = host.read_rows(&mut reader).await? {
            Volume::of_rows(chunk.count, &chunk.rows).add_to(&transfer.copied);
            if chunk.may_be_stale && self.has_overtaken_reader {
                let keys = host.keys_of(&chunk.space, &chunk.rows)?;
                self.send_keys(&[Rc::new(Keys::of(Index::primary(&chunk.space), keys))]).await?;
            } else {
                // Memtx shows a row before it is logged, and a failed write is never logged.
                host.await_commits().await?;
                self.send(chunk).await?;
            }
            loop {
                if has_rounds {
                    self.keep_up().await?;
                }
                let Some(pause) = self.pause_due(started_at) else { break };
                host.sleep(pause.min(PACE_STEP)).await;
                self.check()?;
            }
        }
        self.receiver.flush(0).await
    }

    /// Keeps both sides' backlogs short while the rows are read, however long that takes.
    async fn keep_up(&mut self) -> Result {
        if self.fullness() >= LOCK_AT {
            self.lock(true).await?;
        }
        if self.fullness() >= ROUND_AT {
            self.send_changes().await?;
        }
        if self.sender.host.now() >= self.compared_at + COMPARE_PAUSE {
            self.mend().await?;
        }
        Ok(())
    }

    /// How far the copy is ahead of its pace.
    fn pause_due(&self, started_at: Instant) -> Option<Duration> {
        let (transfer, now) = (self.transfer, self.sender.host.now());
        let rate = self.sender.context.place().config.rebalancer_max_bytes_per_second?;
        let due_at =
            transfer.deadline.min(started_at + seconds(transfer.copied.get().bytes as f64 / rate));
        (transfer.options.is_paced && !transfer.is_locked() && now < due_at).then_some(due_at - now)
    }

    /// Sends each key's row, or its absence. Returns how many rows that changed there.
    async fn send_keys(&mut self, changed: &[Rc<Keys>]) -> Result<u64> {
        let (host, transfer) = (&self.sender.host, self.transfer);
        let mut search = Search::new(host, &transfer.buckets, changed);
        let (mut count, mut absent) = (0, Vec::new());
        // What is on its way may hold older rows with the same keys.
        self.receiver.flush(0).await?;
        while let Some((index, findings)) = search.next(host).await? {
            self.has_overtaken_reader = true;
            self.mirror.forget(&index.space, findings.iter().map(|finding| &*finding.key));
            let (mut found, mut keys) = (Vec::new(), Vec::new());
            for Finding { key, row } in findings {
                match row {
                    Some(row) => found.push(row),
                    None => keys.extend_from_slice(&key),
                }
            }
            // A secondary key may pass to another row at any moment, so it is not kept for later.
            if index.name.is_some() {
                count += self.receiver.erase(&index, keys.into()).await?;
            } else {
                absent.push((index.clone(), Rows::from(keys)));
            }
            count += found.len() as u64;
            found.sort_by_key(|found| found.bucket);
            for rows in found.chunk_by(|a, b| a.bucket == b.bucket) {
                self.send(chunk_of(&index.space, rows)).await?;
            }
        }
        // Backwards, so that a row goes after those that refer to it.
        for (index, keys) in absent.into_iter().rev() {
            count += self.receiver.erase(&index, keys).await?;
        }
        self.receiver.flush(0).await?;
        Ok(count)
    }

    /// One round for the keys that have changed here. Returns how many rows that changed there.
    async fn send_changes(&mut self) -> Result<u64> {
        self.check()?;
        let mut changed = self.follower.take().await?;
        if self.transfer.phase.get() == TransferPhase::HandingOver {
            let now = Mirror::read(&self.sender.host, &self.transfer.buckets).await?;
            changed.extend(self.mirror.changes(&now, &self.transfer.buckets));
        }
        self.send_keys(&changed).await
    }

    /// Looks at the rows that the destination's own jobs and triggers have written.
    async fn compare(&mut self) -> Result<Differences> {
        let (host, transfer) = (&self.sender.host, self.transfer);
        let mut differences = Differences::default();
        for written in
            self.receiver.written(transfer.phase.get() == TransferPhase::HandingOver).await?
        {
            let theirs: std::collections::BTreeMap<_, _> =
                scan::values(&written.keys).zip(written.checksums).collect();
            let keys = Keys::of(written.index, theirs.keys().map(|&key| key.into()).collect());
            let mut search = Search::new(host, &transfer.buckets, &[Rc::new(keys)]);
            while let Some((index, mut findings)) = search.next(host).await? {
                findings.retain(|it| theirs[&*it.key] != checksum(it.row.as_ref()));
                let is_lost = |finding: &Finding| theirs[&*finding.key] == checksum(None);
                if findings.iter().any(|finding| written.is_side_effect || is_lost(finding)) {
                    differences.damaged = Some(index.space.clone());
                }
                let keys: Vec<_> = findings.into_iter().map(|finding| finding.key).collect();
                differences.keys.extend((!keys.is_empty()).then(|| Rc::new(Keys::of(index, keys))));
            }
        }
        self.compared_at = host.now();
        Ok(differences)
    }

    /// Until the hand-over, the source's row is the true one.
    async fn mend(&mut self) -> Result {
        let differences = self.compare().await?;
        self.send_keys(&differences.keys).await.map(drop)
    }

    /// Repeats rounds until little is left for the lock, and then locks.
    async fn catch_up(&mut self) -> Result {
        let (sender, transfer) = (self.sender, self.transfer);
        transfer.phase.set(TransferPhase::CatchingUp);
        let (mut least, mut setbacks, deadline) = (usize::MAX, 0, self.quiet_deadline());
        while !transfer.is_locked() {
            // Under the lock, the replicas of both sides must have little left to apply.
            sender
                .replicas
                .await_replicas(sender.within(transfer, transfer.options.sync_timeout))
                .await?;
            self.receiver.settle().await?;
            self.mend().await?;
            self.follower.catch_up().await;
            let backlog = self.follower.backlog.borrow().count();
            setbacks += u32::from(backlog > least / 4 * 3);
            least = least.min(backlog);
            let is_ready = backlog <= FEW_KEYS.min(H::SMALL_ROWS as usize);
            if !is_ready && setbacks < MOST_SETBACKS && self.fullness() < LOCK_AT {
                self.send_changes().await?;
            } else if self.must_await_quiet(deadline) {
                self.send_changes().await?;
                sender.host.progress(deadline).await;
            } else {
                self.lock(backlog as u64 > H::SMALL_ROWS).await?;
            }
        }
        Ok(())
    }

    /// The rounds under the lock. Only code that takes no reference can still write, at either
    /// side. If it never pauses, what it does from the last round on is a late write here, and an
    /// ordinary write of the new owner there.
    async fn hand_over(&mut self) -> Result {
        self.transfer.phase.set(TransferPhase::HandingOver);
        for round in 1.. {
            let is_still = self.send_changes().await? == 0;
            if !is_still && round == 1 {
                continue;
            }
            let Differences { keys, damaged } = self.compare().await?;
            match damaged {
                None if is_still && keys.is_empty() || round >= EXACT_ROUNDS => break,
                Some(space) if round >= MOST_ROUNDS => {
                    let reason =
                        "a trigger or a job there changed or deleted it each time it was sent";
                    let id = self.bucket();
                    return Err(Error::BucketRecvDataError {
                        bucket_id: id,
                        space,
                        reason: reason.into(),
                    });
                }
                _ => _ = self.send_keys(&keys).await?,
            }
        }
        Ok(())
    }
}

/// `found` are rows of one bucket.
fn chunk_of(space: &str, found: &[Found]) -> Chunk {
    Chunk {
        space: space.to_owned(),
        bucket: found[0].bucket,
        count: found.len() as u32,
        rows: found.iter().flat_map(|found| found.row.iter().copied()).collect::<Vec<_>>().into(),
        must_follow: true,
        may_be_stale: false,
    }
}
