//! What a source says to the destination's master at each step of a transfer, in our protocol and
//! in upstream's. Every message takes the one connection, which ties the transfer to an instance.

use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::iproto::scan;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, Seconds, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{
    BucketRecv, Command, Index, Part, RecoveryBucketStat, RecvOptions, Rows, SealTerms,
    TransferAbort, TransferActivate, TransferDelete, TransferOffer, TransferOpen, TransferReserve,
    TransferRows, TransferSeal, TransferSettle, TransferTouch, TransferWritten, Written,
};
use crate::storage::host::{Chunk, Host, Space};
use crate::storage::transfer::Tally;
use crate::storage::transfer::outgoing::Sender;
use crate::storage::transfer::source::Transfer;

/// Chunks that may be on their way at once.
const WINDOW: usize = 4;
/// An upstream master tells nothing of its replicas' progress, so they get time by the volume.
const SYNC_TIME: Duration = seconds(3.0);
const SYNC_BYTES_PER_SECOND: f64 = 2e6;
/// Parts of `failover_ping_timeout`: the silence after which the destination gives a source up,
/// and the pause between the source's signs of life.
const SILENCE_PART: f64 = 0.8;
const PULSE_PART: f64 = 0.2;

/// The destination, as the source sees it. Dropping it before `activate` calls the transfer off.
pub struct Receiver<'a, H: Host> {
    sender: &'a Sender<H>,
    transfer: Rc<Transfer>,
    link: H::Link,
    /// What our destination knows the transfer by. Upstream's has no such thing.
    key: Option<u64>,
    /// The application's.
    spaces: Vec<String>,
    receipt_spaces: Vec<String>,
    generations: Vec<u64>,
    in_flight: VecDeque<Pin<Box<dyn Future<Output = Result<bool>>>>>,
    tally: Tally,
    /// Present if the destination is ours. Dropping it ends the signs of life.
    pulse: Option<oneshot::Sender<()>>,
    takes_changes: bool,
}

impl<'a, H: Host> Receiver<'a, H> {
    pub async fn reserve(
        sender: &'a Sender<H>,
        transfer: Rc<Transfer>,
        link: H::Link,
    ) -> Result<Self> {
        let last_key = &sender.last_key;
        last_key.update(|key| key + 1);
        let (ours, theirs) = sender.host.spaces().into_iter().partition(|it| it.has_receipts);
        let names = |spaces: Vec<Space>| spaces.into_iter().map(|space| space.name).collect();
        let mut this = Self {
            pulse: None,
            takes_changes: false,
            key: (link.kind() == Some(Kind::Ours)).then(|| last_key.get()),
            spaces: names(theirs),
            receipt_spaces: names(ours),
            generations: Vec::new(),
            in_flight: VecDeque::new(),
            tally: Tally::default(),
            sender,
            transfer,
            link,
        };
        let Transfer { buckets, options, .. } = &*this.transfer.clone();
        let ping_timeout = sender.context.place().config.failover.ping_timeout;
        if let Some(key) = this.key {
            let offer = TransferOffer {
                from: sender.context.place().replicaset.as_str().to_owned(),
                buckets: buckets.clone(),
                spaces: this.spaces.clone(),
                receipt_spaces: this.receipt_spaces.clone(),
                schema: sender.host.schema()?,
                turn_timeout: options.turn_timeout,
                patience: 0.0,
                memory: sender.memory_of(buckets).await?,
                silence: Some(Seconds(seconds(ping_timeout * SILENCE_PART))),
            };
            let answer = this.ask(options.turn_timeout, TransferReserve { key, offer }).await?;
            this.takes_changes = answer.takes_changes;
            this.start_pulse(key, seconds(ping_timeout * PULSE_PART));
            return this.check_receipts().await.map(|()| this);
        }
        this.check_receipts().await?;
        for &id in buckets {
            if this.ask(Duration::ZERO, RecoveryBucketStat { id }).await?.is_some() {
                return Err(Error::BucketAlreadyExists { bucket_id: id });
            }
        }
        this.sync_upstream(SYNC_TIME).await?;
        Ok(this)
    }

    /// A repeat of a call would run again on an owner that lacks the call's receipt.
    pub async fn check_receipts(&self) -> Result {
        if self.takes_changes || self.receipt_spaces.is_empty() {
            return Ok(());
        }
        let held = self.sender.host.buckets_with_receipts(&self.transfer.buckets).await?;
        let Some(&id) = held.first() else { return Ok(()) };
        self.transfer.held.replace(held);
        let reason = format!(
            "bucket {id} has receipts of calls with retry or an idempotency key, and instance {} \
             runs a release that cannot keep them. It stays until they have expired",
            self.link.label()
        );
        Err(Error::TransferFailed { reason })
    }

    fn start_pulse(&mut self, key: u64, pause: Duration) {
        let (link, (pulse, mut end)) = (self.link.clone(), oneshot::channel());
        self.pulse = Some(pulse);
        self.sender.this.spawn(&self.sender.host, "pulse", async move |sender| {
            while sender.host.by(sender.host.after(pause), &mut end).await.is_none() {
                link.tell(TransferTouch { key });
            }
        });
    }

    /// Whether it takes rows again that have changed, and tells what was written there.
    pub fn takes_changes(&self) -> bool {
        self.takes_changes
    }

    /// Whether it takes a binding seal.
    pub fn is_ours(&self) -> bool {
        self.link.is_ours()
    }

    /// The deadline of one message, in which the destination may wait for `extra` seconds.
    fn answer_by(&self, extra: Duration) -> Instant {
        self.sender.within(&self.transfer, self.transfer.options.chunk_timeout + extra)
    }

    async fn ask<C: Command>(&self, extra: Duration, command: C) -> Result<C::Answer> {
        self.sender.host.ask(&self.link, self.answer_by(extra), command).await
    }

    fn sync_timeout(&self) -> Duration {
        self.transfer.options.sync_timeout.min(self.transfer.deadline - self.sender.host.now())
    }

    /// Has it record `receiving`. The generations are in the order of the buckets.
    pub async fn open(&mut self, generations: Vec<u64>) -> Result {
        if let Some(key) = self.key {
            return self.ask(Duration::ZERO, TransferOpen { key, generations }).await.map(drop);
        }
        self.generations = generations;
        let empty = |space: &String| Part { space: space.clone(), count: 0, rows: Rows::new() };
        for &id in &self.transfer.buckets {
            self.send_upstream(id, self.spaces.iter().map(empty).collect(), None).await?;
        }
        Ok(())
    }

    pub async fn store(&mut self, chunk: Chunk) -> Result {
        let Chunk { space, bucket, count, rows, must_follow, .. } = chunk;
        let Some(key) = self.key else {
            return self.send_upstream(bucket, vec![Part { space, count, rows }], None).await;
        };
        self.flush(if must_follow { 0 } else { WINDOW - 1 }).await?;
        self.tally = self.tally.with(count, &rows);
        self.post(TransferRows { key, bucket, space, rows }).await;
        Ok(())
    }

    /// The message leaves now, and the destination works on it while the next one is read.
    async fn post(&mut self, command: impl Command<Answer = bool>) {
        self.in_flight.push_back(Box::pin(self.link.ask(command)));
        self.sender.host.sleep(Duration::ZERO).await;
    }

    fn live_key(&self) -> u64 {
        self.key.expect("only our destination takes changes")
    }

    /// Has it delete the buckets' rows with those keys, after all that was sent before. Returns
    /// how many it had.
    pub async fn erase(&mut self, index: &Index, keys: Rows) -> Result<u64> {
        if keys.is_empty() {
            return Ok(0);
        }
        self.flush(0).await?;
        self.tally = self.tally.with(scan::values(&keys).count() as u32, &keys);
        let command = TransferDelete { key: self.live_key(), index: index.clone(), keys };
        self.ask(self.sync_timeout(), command).await.map(u64::from)
    }

    /// What its own jobs and triggers have written since the last call. With `is_thorough` that
    /// covers the spaces that have no log.
    pub async fn written(&mut self, is_thorough: bool) -> Result<Vec<Written>> {
        self.flush(0).await?;
        self.ask(self.sync_timeout(), TransferWritten { key: self.live_key(), is_thorough }).await
    }

    /// Has it do now what would make its seal slow.
    pub async fn settle(&mut self) -> Result {
        self.flush(0).await?;
        let (key, timeout) = (self.live_key(), self.sync_timeout());
        self.ask(timeout, TransferSettle { key, timeout }).await.map(drop)
    }

    /// Waits until no more than so many chunks are on their way.
    pub async fn flush(&mut self, most: usize) -> Result {
        while self.in_flight.len() > most
            && let Some(answer) = self.in_flight.pop_front()
        {
            self.sender.host.finish(&self.link, self.answer_by(Duration::ZERO), answer).await?;
        }
        Ok(())
    }

    /// Has it verify the rows, and wait until all its replicas have them.
    pub async fn seal(&mut self, terms: SealTerms) -> Result {
        if let Some(key) = self.key {
            let (Tally { rows, checksum }, timeout) = (self.tally, self.sync_timeout());
            return self
                .ask(timeout, TransferSeal { key, rows, checksum, timeout, terms })
                .await
                .map(drop);
        }
        let bytes = self.transfer.copied.get().bytes as f64;
        self.sync_upstream(SYNC_TIME + seconds(bytes / SYNC_BYTES_PER_SECOND)).await?;
        for (&id, &generation) in self.transfer.buckets.iter().zip(&self.generations) {
            let stat = self.ask(Duration::ZERO, RecoveryBucketStat { id }).await?;
            if stat.is_none_or(|s| s.status != Status::Receiving || s.generation != generation) {
                return Err(Error::WrongBucket {
                    bucket_id: id,
                    reason: "the destination is no longer receiving it".into(),
                    destination: None,
                });
            }
        }
        Ok(())
    }

    /// Has it record `active`.
    pub async fn activate(mut self) -> Result {
        if let Some(key) = self.key {
            self.ask(Duration::ZERO, TransferActivate { key }).await?;
            self.key = None;
            return Ok(());
        }
        for &id in &self.transfer.buckets {
            self.send_upstream(id, Vec::new(), Some(true)).await?;
        }
        Ok(())
    }

    async fn send_upstream(&self, id: BucketId, parts: Vec<Part>, is_last: Option<bool>) -> Result {
        let mut generations = self.transfer.buckets.iter().zip(&self.generations);
        let generation = generations.find_map(|(bucket, g)| (*bucket == id).then_some(*g));
        let timeout = self.transfer.options.turn_timeout;
        let options = Some(RecvOptions { generation, is_last, timeout: Some(Seconds(timeout)) });
        let from = self.sender.context.place().replicaset.as_str().to_owned();
        self.ask(timeout, BucketRecv { id, from, parts, options }).await.map(drop)
    }

    async fn sync_upstream(&self, timeout: Duration) -> Result {
        if self.sender.host.sync_peer(&self.link, timeout.min(self.sync_timeout())).await? {
            return Ok(());
        }
        let reason =
            format!("a replica of instance {} is not keeping up with it", self.link.label());
        Err(Error::TransferFailed { reason })
    }
}

impl<H: Host> Drop for Receiver<'_, H> {
    /// Upstream's destination finds out by its recovery.
    fn drop(&mut self) {
        self.in_flight.clear();
        if let Some(key) = self.key {
            self.link.tell(TransferAbort { key });
        }
    }
}
