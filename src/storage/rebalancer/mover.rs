//! Carries out the routes that a rebalancer gave this master, one batch at a time. Routes are
//! dropped at a new config, and a transfer that is under way then runs to its end.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use serde::Serialize;

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::limits::BATCH_ROWS;
use crate::protocol::error::{Code, Error, Result};
use crate::protocol::network::Level;
use crate::protocol::time::{FOREVER, Instant, in_seconds, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{Choice, Routes};
use crate::rebalancer::by_hand::ByHand;
use crate::rebalancer::plan::fits_batch;
use crate::storage::collector::Collector;
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::Host;
use crate::storage::records::Records;
use crate::storage::role::Role;
use crate::storage::transfer::Volume;
use crate::storage::transfer::outgoing::Sender;
use crate::storage::transfer::source::{SendOptions, Sent};

/// A bucket refuses writes while it waits for those under way, so the first wait is short, and
/// other buckets are tried before a longer one. The same goes for map-reduce calls.
const FIRST_PATIENCE: Duration = seconds(0.2);
const LONGEST_PATIENCE: Duration = seconds(60.0);
const FIRST_BACKOFF: Duration = seconds(0.05);
const LONGEST_BACKOFF: Duration = seconds(10.0);
/// After this many failures in a row a route is handed back, to be planned again.
const MOST_FAILURES: u32 = 5;
/// A failure is still reported for this long after its route has gone.
const FAILURE_MEMORY: Duration = seconds(15.0);
/// While a snapshot holds the moves, its end is looked for this often.
const HOLD_PAUSE: Duration = seconds(0.1);
/// How many buckets, beyond those that have failed, a batch is chosen from.
const CANDIDATES: usize = 100;

/// What has gone wrong lately with one destination.
struct Setback {
    code: Code,
    failures: u32,
    retry_at: Instant,
    failed_at: Instant,
    text: String,
}

/// This master's work since routes last found it idle.
#[derive(Clone, Copy)]
struct Run {
    moved: Volume,
    started_at: Instant,
    last_at: Instant,
}

/// A run, as the status shows it.
#[derive(Clone, Debug, Serialize)]
pub struct SenderProgress {
    left: u32,
    #[serde(flatten)]
    moved: Volume,
    #[serde(with = "in_seconds")]
    age: Duration,
    #[serde(with = "in_seconds")]
    idle: Duration,
    blocker: Option<String>,
    /// The blocker is that this destination has no room.
    full: Option<ReplicasetId>,
}

#[derive(Default)]
struct Troubles {
    setbacks: BTreeMap<ReplicasetId, Setback>,
    /// How often each bucket has stopped a transfer.
    strikes: BTreeMap<BucketId, u32>,
    /// How often in a row map-reduce calls have kept their turn.
    lost_turns: u32,
    /// The byte rate allows the next transfer from this time on.
    resume_at: Instant,
}

pub struct Mover<H: Host> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    collector: Rc<Collector<H>>,
    sender: Rc<Sender<H>>,
    pub service: Rc<Service>,
    routes: RefCell<Routes>,
    /// Any buckets will do for a route that is not here.
    choice: RefCell<BTreeMap<ReplicasetId, VecDeque<BucketId>>>,
    /// Grows whenever the routes are dropped or replaced.
    edition: Cell<u64>,
    troubles: RefCell<Troubles>,
    run: Cell<Option<Run>>,
    sent_by_hand: RefCell<ByHand>,
    is_sending: Cell<bool>,
    is_enabled: Cell<bool>,
}

fn doubled(first: Duration, doublings: u32, longest: Duration) -> Duration {
    (first * (1 << doublings.min(30))).min(longest)
}

impl<H: Host> Mover<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        collector: &Rc<Collector<H>>,
        sender: &Rc<Sender<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            collector: collector.clone(),
            sender: sender.clone(),
            service: Service::new("routes_applier"),
            routes: RefCell::default(),
            choice: RefCell::default(),
            edition: Cell::default(),
            troubles: RefCell::default(),
            run: Cell::default(),
            sent_by_hand: RefCell::default(),
            is_sending: Cell::default(),
            is_enabled: Cell::new(true),
        })
    }

    pub fn is_busy(&self) -> bool {
        self.is_sending.get() || self.has_routes()
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled.get()
    }

    fn has_routes(&self) -> bool {
        !self.routes.borrow().0.is_empty()
    }

    pub fn routes(&self) -> Routes {
        self.routes.borrow().clone()
    }

    pub fn choose(&self, choice: Choice) {
        self.choice.replace(choice.into_iter().collect());
    }

    pub fn drop_routes(&self) {
        self.routes.take();
        self.choice.take();
        self.edition.update(|edition| edition + 1);
        self.service.wake();
    }

    /// At a new config or role.
    pub fn start_afresh(&self) {
        self.drop_routes();
        self.troubles.take();
        self.sent_by_hand.take();
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.set(is_enabled);
        if !is_enabled {
            self.drop_routes();
        }
    }

    pub fn note_sent_by_hand(&self, id: BucketId, destination: &ReplicasetId) {
        self.sent_by_hand.borrow_mut().note(id, destination);
    }

    pub fn sent_by_hand(&self, should_forget: bool) -> ByHand {
        if should_forget {
            self.sent_by_hand.take();
        }
        self.sent_by_hand.borrow().clone()
    }

    fn strikes(&self, id: BucketId) -> u32 {
        self.troubles.borrow().strikes.get(&id).copied().unwrap_or(0)
    }

    /// Takes so many buckets off a route, unless it is of an earlier edition.
    fn shorten(&self, edition: u64, destination: &ReplicasetId, by: u32) {
        if edition == self.edition.get() {
            let routes = &mut self.routes.borrow_mut().0;
            routes.entry(destination.clone()).and_modify(|left| *left = left.saturating_sub(by));
            routes.retain(|_, left| *left > 0);
        }
    }

    /// The destination whose turn it is, what it is still to get, and when it may be tried.
    fn next_route(&self, now: Instant) -> Option<(ReplicasetId, u32, Instant)> {
        let (routes, troubles) = (self.routes.borrow(), self.troubles.borrow());
        let due = |id| troubles.setbacks.get(id).map_or(now, |setback| setback.retry_at.max(now));
        let (id, left) =
            routes.0.iter().min_by(|a, b| due(a.0).cmp(&due(b.0)).then(b.1.cmp(a.1)))?;
        Some((id.clone(), *left, due(id).max(troubles.resume_at)))
    }

    pub fn apply_routes(&self, routes: Routes) -> Result {
        let place = self.context.place();
        if place.own().lock {
            return Err(Error::ReplicasetIsLocked);
        }
        self.role.authority()?;
        if self.is_busy() {
            return Err(Error::plain("This storage is still carrying out its last routes"));
        }
        let check =
            |(id, count): (ReplicasetId, u32)| Ok((place.find(id.as_str())?.clone(), count));
        let mut checked: BTreeMap<_, _> = routes.0.into_iter().map(check).collect::<Result<_>>()?;
        checked.retain(|_, count| *count > 0);
        for (id, count) in &checked {
            self.host.log(Level::Info, "sending to replicaset %s: %s buckets", &[id, count]);
        }
        self.drop_routes();
        self.routes.replace(Routes(checked));
        let now = self.host.now();
        self.run.set(Some(Run { moved: Volume::default(), started_at: now, last_at: now }));
        self.run_mover();
        Ok(())
    }

    pub fn run_mover(&self) {
        if self.has_routes() {
            self.this
                .set_running(&self.host, &self.service, true, async |this| this.mover_step().await);
        }
    }

    /// The first few active buckets that may go to a destination.
    fn candidates(&self, destination: &ReplicasetId, most: usize) -> Result<Vec<BucketId>> {
        let mut choice = self.choice.borrow_mut();
        let Some(chosen) = choice.get_mut(destination) else {
            return self.host.list(Status::Active, most);
        };
        let mut ids = Vec::new();
        while let Some(&id) = chosen.get(ids.len()).filter(|_| ids.len() < most) {
            if self.records.status(id)? == Some(Status::Active) {
                ids.push(id);
            } else {
                chosen.remove(ids.len());
            }
        }
        Ok(ids)
    }

    /// Active buckets that are small together, those that promise the least trouble first.
    async fn choose_batch(&self, destination: &ReplicasetId, most: u32) -> Result<Vec<BucketId>> {
        let config = self.context.place().config.clone();
        let struck = self.troubles.borrow().strikes.len();
        let mut ids = self.candidates(destination, CANDIDATES + struck)?;
        ids.retain(|&id| !self.records.is_busy(id));
        ids.sort_by_cached_key(|&id| (self.strikes(id), self.host.references(id).writes > 0, id));
        // A bucket that has failed goes alone.
        let untried = ids.iter().take_while(|&&id| self.strikes(id) == 0).count();
        ids.truncate(untried.min(most.min(config.rebalancer_max_sending) as usize).max(1));
        if ids.len() > 1 {
            let (mut buckets, mut rows) = (0, 0);
            let fits = |size: &u64| {
                (buckets, rows) = (buckets + 1, rows + size);
                fits_batch(&config, buckets, rows)
            };
            let sizes = self.host.size(&ids, BATCH_ROWS).await?;
            ids.truncate(sizes.into_iter().take_while(fits).count().max(1));
        }
        Ok(ids)
    }

    fn note_success(
        &self,
        destination: &ReplicasetId,
        ids: &[BucketId],
        moved: Volume,
        started: Instant,
    ) {
        let (rate, last_at) =
            (self.context.place().config.rebalancer_max_bytes_per_second, self.host.now());
        self.run.update(|run| run.map(|run| Run { moved: run.moved.plus(moved), last_at, ..run }));
        let mut troubles = self.troubles.borrow_mut();
        troubles.setbacks.remove(destination);
        troubles.strikes.retain(|id, _| !ids.contains(id));
        troubles.lost_turns = 0;
        troubles.resume_at =
            rate.map_or(Instant::LONG_AGO, |rate| started + seconds(moved.bytes as f64 / rate));
    }

    /// Returns whether the route should be handed back.
    fn note_failure(&self, destination: &ReplicasetId, error: &Error, held: &[BucketId]) -> bool {
        let (from, cause) = (&self.context.place().replicaset, self.host.describe(error));
        let mut troubles = self.troubles.borrow_mut();
        for id in held.iter().copied().chain(error.bucket()) {
            *troubles.strikes.entry(id).or_default() += 1;
        }
        troubles.lost_turns += u32::from(error.code() == Code::StorageIsReferenced);
        let failures = troubles.setbacks.get(destination).map_or(0, |setback| setback.failures) + 1;
        let is_crowded = matches!(error.code(), Code::TooManyReceiving | Code::StorageIsReferenced);
        let pause =
            doubled(FIRST_BACKOFF, if is_crowded { 0 } else { failures - 1 }, LONGEST_BACKOFF);
        let setback = Setback {
            code: error.code(),
            failures,
            retry_at: self.host.after(pause),
            failed_at: self.host.now(),
            text: format!("replicaset {from} cannot send to {destination}: {cause}"),
        };
        troubles.setbacks.insert(destination.clone(), setback);
        failures >= MOST_FAILURES && !is_crowded
    }

    async fn send_some(&self, destination: &ReplicasetId, left: u32) {
        let (edition, started) = (self.edition.get(), self.host.now());
        let (batch, sent) = match self.choose_batch(destination, left).await {
            _ if edition != self.edition.get() => return,
            Ok(batch) if batch.is_empty() => return self.shorten(edition, destination, left),
            Ok(batch) => {
                let options = SendOptions {
                    timeout: self
                        .context
                        .place()
                        .config
                        .rebalancer_bucket_send_timeout
                        .map_or(FOREVER, seconds),
                    drain_timeout: doubled(
                        FIRST_PATIENCE,
                        self.strikes(batch[0]),
                        LONGEST_PATIENCE,
                    ),
                    turn_timeout: doubled(
                        FIRST_PATIENCE,
                        self.troubles.borrow().lost_turns,
                        LONGEST_PATIENCE,
                    ),
                    is_paced: true,
                    ..SendOptions::default()
                };
                let sent = self.sender.send(&batch, destination.as_str(), options).await;
                (batch, sent)
            }
            Err(error) => (Vec::new(), Sent { error: Some(error), ..Sent::default() }),
        };
        if sent.have_left {
            self.shorten(edition, destination, batch.len() as u32);
        }
        match &sent.error {
            None => self.note_success(destination, &batch, sent.volume, started),
            Some(error) if self.note_failure(destination, error, &sent.held) => {
                self.shorten(edition, destination, left);
            }
            Some(_) => {}
        }
    }

    async fn mover_step(&self) -> Next {
        let now = self.host.now();
        if let Some((destination, left, due_at)) = self.next_route(now) {
            // Waiting here, it still drops its routes at a new config.
            let due_at =
                if self.sender.snapshots.holds_moves() { now + HOLD_PAUSE } else { due_at };
            let is_paced = self.context.place().config.rebalancer_max_bytes_per_second.is_some();
            self.collector.set_sending(due_at <= now && !is_paced);
            if due_at > now {
                return Next { pause: Some(due_at - now), problem: self.sender_blocker() };
            }
            self.service.set_activity("applying routes");
            self.is_sending.set(true);
            let _done = Finally(|| self.is_sending.set(false));
            self.send_some(&destination, left).await;
        }
        if !self.has_routes() {
            self.collector.set_sending(false);
            self.service.stop();
            self.context.changed.announce();
        }
        Next { pause: Some(Duration::ZERO), problem: self.sender_blocker() }
    }

    /// Why buckets are not leaving, if a transfer is held up or has failed lately; and the
    /// destination, if the reason is that it has no room.
    fn hindrance(&self) -> Option<(String, Option<ReplicasetId>)> {
        let (routes, troubles) = (self.routes.borrow(), self.troubles.borrow());
        let is_current = |(id, setback): &(&ReplicasetId, &Setback)| {
            let is_recent = self.host.now() < setback.failed_at + FAILURE_MEMORY;
            // A destination may only be busy with other sources.
            setback.code != Code::TooManyReceiving && (routes.0.contains_key(*id) || is_recent)
        };
        self.sender.held_bucket().map(|text| (text, None)).or_else(|| {
            let (id, setback) = troubles.setbacks.iter().find(is_current)?;
            Some((setback.text.clone(), (setback.code == Code::NoRoom).then(|| id.clone())))
        })
    }

    pub fn sender_blocker(&self) -> Option<String> {
        self.hindrance().map(|(text, _)| text)
    }

    pub fn sender_progress(&self) -> Option<SenderProgress> {
        let (run, now) = (self.run.get(), self.host.now());
        let (blocker, full) = self.hindrance().unzip();
        if run.is_none() && blocker.is_none() {
            return None;
        }
        let run = run.unwrap_or(Run { moved: Volume::default(), started_at: now, last_at: now });
        Some(SenderProgress {
            left: self.routes.borrow().0.values().fold(0, |sum, n| n.saturating_add(sum)),
            moved: run.moved,
            age: now - run.started_at,
            idle: now - run.last_at,
            blocker,
            full: full.flatten(),
        })
    }
}
