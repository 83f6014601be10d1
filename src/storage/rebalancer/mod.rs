//! The rebalancer service: gathers every master's load, has `crate::rebalancer` plan the moves,
//! and hands them to their sources.

pub mod basis;
pub mod mover;
pub mod placement;
pub mod report;
pub mod sizes;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::bucket::may_be_all;
use crate::config::{Config, ReplicasetId};
use crate::protocol::error::{Code, Error, Origin, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{
    ApplyRoutes, Choice, LoadReport, RebalancerAssign, RebalancerLoad, RebalancerRecall,
    RequestState, Routes, UpstreamLoad,
};
use crate::rebalancer::balance::Counts;
use crate::rebalancer::bytes::Shipment;
use crate::rebalancer::plan::Plan;
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::Host;
use crate::storage::rebalancer::basis::Basis;
use crate::storage::rebalancer::mover::Mover;
use crate::storage::role::Role;

const CONNECT_TIME: Duration = seconds(1.0);
const ANSWER_TIME: Duration = seconds(5.0);
/// Our masters answer once they are idle, or after this long. Upstream's are polled.
const WAIT_TIME: Duration = seconds(1.0);
const UPSTREAM_POLL_PAUSE: Duration = seconds(0.05);
/// Upstream's master says only that it is busy. After this long, that is reported.
const UPSTREAM_PATIENCE: Duration = seconds(30.0);
/// Its routes cannot be taken back, so it gets this many buckets at a time.
const UPSTREAM_ROUTE_BUCKETS: u32 = 30;
/// Nothing announces a bucket that was unpinned.
const IDLE_PAUSE: Duration = seconds(30.0);
/// Where pins alone keep buckets in a replicaset, someone is likely to be waiting on them.
const PINNED_PAUSE: Duration = seconds(2.0);
/// A master that could not report sizes is asked again after this long.
const SIZES_PAUSE: Duration = seconds(5.0);

type Reports = BTreeMap<ReplicasetId, LoadReport>;

pub struct Rebalancer<H: Host> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    mover: Rc<Mover<H>>,
    pub service: Rc<Service>,
    /// The last plan's ideal counts.
    pub ideal: RefCell<Option<Counts>>,
    /// Our sources that may still hold routes.
    sources: RefCell<BTreeSet<ReplicasetId>>,
    /// The replicasets whose masters decide if it runs here.
    deciding: RefCell<Vec<ReplicasetId>>,
    busy_since: RefCell<BTreeMap<ReplicasetId, Instant>>,
    /// Grows whenever the plan so far becomes void.
    edition: Cell<u64>,
    /// Until it has found balance, moves that were made by hand count like any other.
    is_levelling: Cell<bool>,
    /// How many buckets the last plan was to move.
    misplaced: Cell<Option<u32>>,
    /// The last total of buckets, if they were not each there once.
    odd_total: Cell<Option<u64>>,
}

impl<H: Host> Rebalancer<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>, mover: &Rc<Mover<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            mover: mover.clone(),
            service: Service::new("rebalancer"),
            ideal: RefCell::default(),
            sources: RefCell::default(),
            deciding: RefCell::default(),
            busy_since: RefCell::default(),
            edition: Cell::default(),
            is_levelling: Cell::default(),
            misplaced: Cell::default(),
            odd_total: Cell::default(),
        })
    }

    async fn upstream_load(&self, link: &H::Link, id: &ReplicasetId) -> Result<LoadReport> {
        let (host, busy_since) = (&self.host, &self.busy_since);
        let refusal = match host.ask(link, host.after(ANSWER_TIME), RequestState {}).await {
            Ok(UpstreamLoad { bucket_active_count, bucket_pinned_count: pinned }) => {
                busy_since.borrow_mut().remove(id);
                let buckets = bucket_active_count.saturating_add(pinned);
                return Ok(LoadReport { buckets, pinned, ..LoadReport::default() });
            }
            Err(error) if error.origin() == Origin::Refused && error.code() == Code::Plain => error,
            Err(error) => return Err(error),
        };
        let since = *busy_since.borrow_mut().entry(id.clone()).or_insert(host.now());
        let blocker = (host.now() > since + UPSTREAM_PATIENCE)
            .then(|| format!("replicaset {id} says: {}", host.describe(&refusal)));
        host.sleep(UPSTREAM_POLL_PAUSE).await;
        Ok(LoadReport { is_busy: true, blocker, ..LoadReport::default() })
    }

    async fn fetch_load(&self, config: &Config, id: &ReplicasetId) -> Result<LoadReport> {
        let (host, is_levelling) = (&self.host, self.is_levelling.get());
        let fetch = async |link: H::Link| match link.kind() {
            Some(Kind::Ours) => {
                let question = RebalancerLoad { timeout: WAIT_TIME, is_levelling };
                host.ask(&link, host.after(ANSWER_TIME), question).await
            }
            _ => self.upstream_load(&link, id).await,
        };
        host.with_master(config, id, host.after(CONNECT_TIME), fetch).await
    }

    async fn assign(&self, source: &ReplicasetId, assignment: RebalancerAssign) -> Result {
        let (host, edition) = (&self.host, self.edition.get());
        let link = host.link(source, None, host.after(CONNECT_TIME)).await?;
        let deadline = host.after(ANSWER_TIME);
        if edition != self.edition.get() {
            return Ok(());
        } else if link.kind() == Some(Kind::Ours) {
            self.sources.borrow_mut().insert(source.clone());
            return host.ask(&link, deadline, assignment).await.map(drop);
        }
        let (mut routes, mut room) = (assignment.routes, UPSTREAM_ROUTE_BUCKETS);
        routes.0.retain(|_, count| {
            *count = room.min(*count);
            room -= *count;
            *count > 0
        });
        host.ask(&link, deadline, ApplyRoutes { routes }).await.map(drop)
    }

    fn describe_failure(&self, id: &ReplicasetId, error: &Error) -> String {
        format!("replicaset {id}: {}", self.host.describe(error))
    }

    /// Returns what went wrong, if a source did not take its routes.
    async fn hand_out(
        &self,
        plan: &Plan,
        chosen: &[Shipment],
        reports: &Reports,
    ) -> Option<String> {
        self.service.set_activity("handing out routes");
        let assignments = plan.moves.chunk_by(|a, b| a.from == b.from).map(async |moves| {
            let (from, routes) = (&moves[0].from, moves.iter().map(|m| (m.to.clone(), m.count)));
            let own = chosen.iter().filter(|shipment| shipment.from == *from);
            let choice: Choice = own.map(|s| (s.to.clone(), s.buckets.clone().into())).collect();
            let assignment = RebalancerAssign {
                routes: Routes(routes.collect()),
                planned_from: reports[from].buckets,
                choice: (!choice.is_empty()).then_some(choice),
            };
            self.assign(from, assignment)
                .await
                .err()
                .map(|error| self.describe_failure(from, &error))
        });
        join_all(assignments).await.into_iter().flatten().next()
    }

    pub async fn rebalancer_step(&self) -> Next {
        if !self.mover.is_enabled() {
            return Next::after(FOREVER);
        }
        let config = self.context.place().config.clone();
        let (edition, was_levelling) = (self.edition.get(), self.is_levelling.get());
        self.service.set_activity("gathering loads");
        let answers = join_all(config.sharding.keys().map(|id| self.fetch_load(&config, id))).await;
        if edition != self.edition.get() || was_levelling != self.is_levelling.get() {
            return Next::after(Duration::ZERO);
        }
        let mut reports = Reports::new();
        for (id, answer) in config.sharding.keys().zip(answers) {
            match answer {
                Ok(report) => _ = reports.insert(id.clone(), report),
                Err(error) => return Next::retry(Some(self.describe_failure(id, &error))),
            }
        }
        let blocker = reports.values().find_map(|report| report.blocker.clone());
        let busy = || reports.values().filter(|report| report.is_busy);
        if busy().any(|report| !report.is_stuck) {
            return Next { pause: blocker.is_none().then_some(Duration::ZERO), problem: blocker };
        }
        let total = reports.values().map(|report| u64::from(report.buckets)).sum();
        let count = config.bucket_count;
        if total != u64::from(count) || !may_be_all(reports.values().map(|it| it.digest), count) {
            // Loads are not read at one instant, so a bucket may have been counted twice or missed.
            let is_certain = self.odd_total.replace(Some(total)) == Some(total) && total > 0;
            let text = match total == u64::from(count) {
                true => "some buckets are doubled and others lost: run `vshard doctor`".to_owned(),
                false => format!(
                    "the replicasets in the config hold {total} buckets, but bucket_count is {count}"
                ),
            };
            return Next::retry(
                busy().find_map(|r| r.blocker.clone()).or(is_certain.then_some(text)),
            );
        }
        self.odd_total.set(None);
        let basis = self.gather_basis(&config, &reports).await;
        match basis {
            _ if edition != self.edition.get() || was_levelling != self.is_levelling.get() => {
                Next::after(Duration::ZERO)
            }
            None => Next::retry(blocker),
            Some(basis) => self.rebalance(&config, &reports, &basis, blocker).await,
        }
    }

    /// Every master is idle, or stuck: the others even out around those.
    async fn rebalance(
        &self,
        config: &Config,
        reports: &Reports,
        basis: &Basis,
        blocker: Option<String>,
    ) -> Next {
        let is_any_stuck = reports.values().any(|report| report.is_busy);
        let (next, chosen) = basis.plan(config, reports);
        self.ideal.replace(Some(next.ideal.clone()));
        self.sources.borrow_mut().retain(|id| reports.get(id).is_some_and(|r| r.is_busy));
        if next.moves.is_empty() || basis.is_balanced_but_for_hands(config, reports) {
            if is_any_stuck {
                return Next::retry(blocker);
            } else if let Basis::DrainsOnly(reason) = basis {
                return Next { pause: Some(SIZES_PAUSE), problem: Some(reason.clone()) };
            }
            self.is_levelling.set(false);
            let is_held = reports.values().any(|r| r.pinned > 0 && r.pinned == r.buckets);
            return Next::after(if is_held { PINNED_PAUSE } else { IDLE_PAUSE });
        }
        self.is_levelling.set(true);
        if let Some(failure) = self.hand_out(&next, &chosen, reports).await {
            return Next::retry(Some(failure));
        }
        // Routes that come back with nothing moved are not handed out again at full speed.
        let misplaced = Some(next.moves.iter().map(|step| step.count).sum());
        let has_progressed = self.misplaced.replace(misplaced) != misplaced;
        Next {
            pause: (has_progressed && blocker.is_none()).then_some(Duration::ZERO),
            problem: blocker,
        }
    }

    /// Takes back the routes that have been handed out, and plans anew.
    pub fn void_plan(&self) {
        self.edition.update(|edition| edition + 1);
        self.ideal.take();
        self.service.wake();
        for source in self.sources.take() {
            self.this.spawn(&self.host, "recall", async move |this| {
                let (host, deadline) = (&this.host, this.host.after(ANSWER_TIME));
                let recall = async |link| host.ask(&link, deadline, RebalancerRecall {}).await;
                _ = host.with_master(&this.context.place().config, &source, deadline, recall).await;
            });
        }
    }

    /// `rebalancer_wakeup`: plans now, and evens out what was moved by hand too.
    pub fn wake_rebalancer(&self) {
        self.is_levelling.set(self.service.is_running());
        self.service.wake();
    }

    /// While any master is disabled, the rebalancer makes no new plan.
    pub fn enable_rebalancer(&self, is_enabled: bool) {
        self.mover.set_enabled(is_enabled);
        self.void_plan();
    }
}
