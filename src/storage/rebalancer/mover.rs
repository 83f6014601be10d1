//! Carries out the routes that a rebalancer gave this master, one batch at a time. Routes are
//! dropped at a new config, and a transfer that is under way then runs to its end.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Deserializer, Serialize};

use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::limits::BATCH_ROWS;
use crate::rebalancer::by_hand::ByHand;
use crate::rebalancer::plan::fits_batch;
use crate::storage::error::refusal;
use crate::storage::host::{FOREVER, Host, Level, Time};
use crate::storage::service::{Next, Service};
use crate::storage::transfer::{SendOptions, Sent, Volume};
use crate::storage::wait::{Finally, Wait};
use crate::storage::{Code, Error, Result, Storage};

/// A bucket refuses writes while it waits for those under way, so the first wait is short, and
/// other buckets are tried before a longer one. The same goes for map-reduce calls.
const FIRST_PATIENCE: Time = 0.2;
const LONGEST_PATIENCE: Time = 60.0;
const FIRST_BACKOFF: Time = 0.05;
const LONGEST_BACKOFF: Time = 10.0;
/// After this many failures in a row a route is handed back, to be planned again.
const MOST_FAILURES: u32 = 5;
/// A failure is still reported for this long after its route has gone.
const FAILURE_MEMORY: Time = 15.0;
/// How many buckets, beyond those that have failed, a batch is chosen from.
const CANDIDATES: usize = 100;

/// A number of buckets for each destination.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Routes(pub BTreeMap<ReplicasetId, u32>);

/// Lua sends an empty table as an array.
impl<'de> Deserialize<'de> for Routes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a whole number of buckets for each replicaset")]
        enum Table {
            Map(BTreeMap<ReplicasetId, u32>),
            Empty([u32; 0]),
        }
        Ok(match Table::deserialize(from)? {
            Table::Map(routes) => Self(routes),
            Table::Empty([]) => Self::default(),
        })
    }
}

/// The very buckets that a plan by bytes wants each destination to get.
pub type Choice = Vec<(ReplicasetId, VecDeque<BucketId>)>;

/// What has gone wrong lately with one destination.
struct Setback {
    code: Code,
    failures: u32,
    retry_at: Time,
    failed_at: Time,
    text: String,
}

/// This master's work since routes last found it idle.
#[derive(Clone, Copy)]
struct Run {
    moved: Volume,
    started_at: Time,
    last_at: Time,
}

/// A run, as the status shows it.
#[derive(Clone, Debug, Serialize)]
pub struct Progress {
    left: u32,
    #[serde(flatten)]
    moved: Volume,
    age: Time,
    idle: Time,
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
    resume_at: Time,
}

pub struct Mover {
    pub service: Service,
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

impl Default for Mover {
    fn default() -> Self {
        Self {
            service: Service::new("routes_applier"),
            routes: RefCell::default(),
            choice: RefCell::default(),
            edition: Cell::default(),
            troubles: RefCell::default(),
            run: Cell::default(),
            sent_by_hand: RefCell::default(),
            is_sending: Cell::default(),
            is_enabled: Cell::new(true),
        }
    }
}

fn doubled(first: Time, doublings: u32, longest: Time) -> Time {
    (first * f64::from(1 << doublings.min(30))).min(longest)
}

impl Mover {
    pub fn is_busy(&self) -> bool {
        self.is_sending.get() || self.has_routes()
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled.get()
    }

    fn has_routes(&self) -> bool {
        !self.routes.borrow().0.is_empty()
    }

    pub(super) fn routes(&self) -> Routes {
        self.routes.borrow().clone()
    }

    pub(super) fn choose(&self, choice: Choice) {
        self.choice.replace(choice.into_iter().collect());
    }

    pub(in crate::storage) fn drop_routes(&self) {
        self.routes.take();
        self.choice.take();
        self.edition.update(|edition| edition + 1);
        self.service.wake();
    }

    /// At a new config or role.
    pub(in crate::storage) fn start_afresh(&self) {
        self.drop_routes();
        self.troubles.take();
        self.sent_by_hand.take();
    }

    pub(super) fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.set(is_enabled);
        if !is_enabled {
            self.drop_routes();
        }
    }

    pub(in crate::storage) fn note_sent_by_hand(&self, id: BucketId, destination: &ReplicasetId) {
        self.sent_by_hand.borrow_mut().note(id, destination);
    }

    pub(in crate::storage) fn sent_by_hand(&self, should_forget: bool) -> ByHand {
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
    fn next_route(&self, now: Time) -> Option<(ReplicasetId, u32, Time)> {
        let (routes, troubles) = (self.routes.borrow(), self.troubles.borrow());
        let due = |id| troubles.setbacks.get(id).map_or(now, |setback| setback.retry_at.max(now));
        let (id, left) =
            routes.0.iter().min_by(|a, b| due(a.0).total_cmp(&due(b.0)).then(b.1.cmp(a.1)))?;
        Some((id.clone(), *left, due(id).max(troubles.resume_at)))
    }
}

impl<H: Host> Storage<H> {
    pub(in crate::storage) fn apply_routes(&self, routes: Routes) -> Result {
        let (place, mover) = (self.place(), &self.mover);
        if place.own().lock {
            return Err(refusal!(ReplicasetIsLocked));
        }
        self.authority()?;
        if mover.is_busy() {
            return Err(Error::plain("This storage is still carrying out its last routes"));
        }
        let check =
            |(id, count): (ReplicasetId, u32)| Ok((place.find(id.as_str())?.clone(), count));
        let mut checked: BTreeMap<_, _> = routes.0.into_iter().map(check).collect::<Result<_>>()?;
        checked.retain(|_, count| *count > 0);
        for (id, count) in &checked {
            self.host.log(Level::Info, "sending to replicaset %s: %s buckets", &[id, count]);
        }
        mover.drop_routes();
        mover.routes.replace(Routes(checked));
        let now = self.host.now();
        mover.run.set(Some(Run { moved: Volume::default(), started_at: now, last_at: now }));
        self.run_mover();
        Ok(())
    }

    pub(in crate::storage) fn run_mover(&self) {
        if self.mover.has_routes() {
            self.set_running(|s| &s.mover.service, true, async |s| s.mover_step().await);
        }
    }

    /// The first few active buckets that may go to a destination.
    fn candidates(&self, destination: &ReplicasetId, most: usize) -> Vec<BucketId> {
        let mut choice = self.mover.choice.borrow_mut();
        let Some(chosen) = choice.get_mut(destination) else {
            return self.host.list(Status::Active, most);
        };
        let is_active = |id: &BucketId| self.status(*id) == Some(Status::Active);
        let ids: Vec<_> =
            std::iter::from_fn(|| chosen.pop_front()).filter(is_active).take(most).collect();
        ids.iter().rev().for_each(|&id| chosen.push_front(id));
        ids
    }

    /// Active buckets that are small together, those that promise the least trouble first.
    async fn choose_batch(&self, destination: &ReplicasetId, most: u32) -> Result<Vec<BucketId>> {
        let (mover, config) = (&self.mover, self.place().config.clone());
        let struck = mover.troubles.borrow().strikes.len();
        let mut ids = self.candidates(destination, CANDIDATES + struck);
        ids.retain(|&id| !self.is_busy(id));
        ids.sort_by_cached_key(|&id| (mover.strikes(id), self.host.references(id).writes > 0, id));
        // A bucket that has failed goes alone.
        let untried = ids.iter().take_while(|&&id| mover.strikes(id) == 0).count();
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
        started: Time,
    ) {
        let (rate, last_at) =
            (self.place().config.rebalancer_max_bytes_per_second, self.host.now());
        self.mover
            .run
            .update(|run| run.map(|run| Run { moved: run.moved.plus(moved), last_at, ..run }));
        let mut troubles = self.mover.troubles.borrow_mut();
        troubles.setbacks.remove(destination);
        troubles.strikes.retain(|id, _| !ids.contains(id));
        troubles.lost_turns = 0;
        troubles.resume_at = rate.map_or(0.0, |rate| started + moved.bytes as f64 / rate);
    }

    /// Returns whether the route should be handed back.
    fn note_failure(&self, destination: &ReplicasetId, error: &Error, held: &[BucketId]) -> bool {
        let (from, cause) = (&self.place().replicaset, self.host.describe(error));
        let mut troubles = self.mover.troubles.borrow_mut();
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
        let (mover, edition, started) = (&self.mover, self.mover.edition.get(), self.host.now());
        let (batch, sent) = match self.choose_batch(destination, left).await {
            _ if edition != mover.edition.get() => return,
            Ok(batch) if batch.is_empty() => return mover.shorten(edition, destination, left),
            Ok(batch) => {
                let options = SendOptions {
                    timeout: self.place().config.rebalancer_bucket_send_timeout.unwrap_or(FOREVER),
                    drain_timeout: doubled(
                        FIRST_PATIENCE,
                        mover.strikes(batch[0]),
                        LONGEST_PATIENCE,
                    ),
                    turn_timeout: doubled(
                        FIRST_PATIENCE,
                        mover.troubles.borrow().lost_turns,
                        LONGEST_PATIENCE,
                    ),
                    is_paced: true,
                    ..SendOptions::default()
                };
                let sent = self.send(&batch, destination.as_str(), options).await;
                (batch, sent)
            }
            Err(error) => (Vec::new(), Sent { error: Some(error), ..Sent::default() }),
        };
        if sent.have_left {
            mover.shorten(edition, destination, batch.len() as u32);
        }
        match &sent.error {
            None => self.note_success(destination, &batch, sent.volume, started),
            Some(error) if self.note_failure(destination, error, &sent.held) => {
                mover.shorten(edition, destination, left);
            }
            Some(_) => {}
        }
    }

    async fn mover_step(&self) -> Next {
        let (mover, now) = (&self.mover, self.host.now());
        if let Some((destination, left, due_at)) = mover.next_route(now) {
            if due_at > now {
                return Next { pause: Some(due_at - now), problem: self.sender_blocker() };
            }
            mover.service.set_activity("applying routes");
            mover.is_sending.set(true);
            let _done = Finally(|| mover.is_sending.set(false));
            self.send_some(&destination, left).await;
        }
        if !mover.has_routes() {
            mover.service.stop();
            self.changed.announce();
        }
        Next { pause: Some(0.0), problem: self.sender_blocker() }
    }

    /// Why buckets are not leaving, if a transfer is held up or has failed lately; and the
    /// destination, if the reason is that it has no room.
    fn hindrance(&self) -> Option<(String, Option<ReplicasetId>)> {
        let (routes, troubles) = (self.mover.routes.borrow(), self.mover.troubles.borrow());
        let is_current = |(id, setback): &(&ReplicasetId, &Setback)| {
            let is_recent = self.host.now() < setback.failed_at + FAILURE_MEMORY;
            // A destination may only be busy with other sources.
            setback.code != Code::TooManyReceiving && (routes.0.contains_key(*id) || is_recent)
        };
        self.held_bucket().map(|text| (text, None)).or_else(|| {
            let (id, setback) = troubles.setbacks.iter().find(is_current)?;
            Some((setback.text.clone(), (setback.code == Code::NoRoom).then(|| id.clone())))
        })
    }

    pub(in crate::storage) fn sender_blocker(&self) -> Option<String> {
        self.hindrance().map(|(text, _)| text)
    }

    pub(in crate::storage) fn sender_progress(&self) -> Option<Progress> {
        let (run, now) = (self.mover.run.get(), self.host.now());
        let (blocker, full) = self.hindrance().unzip();
        if run.is_none() && blocker.is_none() {
            return None;
        }
        let run = run.unwrap_or(Run { moved: Volume::default(), started_at: now, last_at: now });
        Some(Progress {
            left: self.mover.routes.borrow().0.values().fold(0, |sum, n| n.saturating_add(sum)),
            moved: run.moved,
            age: now - run.started_at,
            idle: now - run.last_at,
            blocker,
            full: full.flatten(),
        })
    }
}
