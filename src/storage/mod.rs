//! A storage's protocols, as sequential code with waits. They reach the world only through the
//! traits of [`host`].
//!
//! Each part is a type with its own state, and is handed the parts that it uses. This file puts
//! them together, from the lowest up, and passes the host's news on to them. No part knows of it.
//!
//! All runs in one thread. A task is undisturbed between two `await`s, and holds no borrow
//! across one.

pub mod bootstrap;
mod by_hand;
pub mod collector;
mod condition;
pub mod context;
pub mod election;
pub mod host;
pub mod journal;
pub mod ownership;
pub mod reads;
pub mod rebalancer;
pub mod receipts;
pub mod records;
pub mod recovery;
pub mod repair;
pub mod replication;
pub mod role;
pub mod serve;
pub mod snapshot;
pub mod stop;
pub mod switchover;
pub mod take_over;
pub mod transfer;
pub mod views;

use std::rc::Rc;

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::protocol::network::Session;
use crate::storage::bootstrap::Bootstrap;
use crate::storage::collector::Collector;
use crate::storage::collector::late::LateWrites;
use crate::storage::context::Context;
use crate::storage::context::place::Place;
use crate::storage::context::service::Service;
use crate::storage::election::QuickElection;
use crate::storage::host::Host;
use crate::storage::journal::Journal;
use crate::storage::ownership::Ownership;
use crate::storage::reads::map::MapRequests;
use crate::storage::reads::session::SessionReads;
use crate::storage::reads::turns::Turns;
use crate::storage::reads::witnesses::Witnesses;
use crate::storage::rebalancer::Rebalancer;
use crate::storage::rebalancer::mover::Mover;
use crate::storage::rebalancer::report::LoadReporter;
use crate::storage::rebalancer::sizes::Sizes;
use crate::storage::receipts::Receipts;
use crate::storage::records::Records;
use crate::storage::recovery::Recovery;
use crate::storage::recovery::ask::Inquiry;
use crate::storage::recovery::restate::Restater;
use crate::storage::repair::Repairs;
use crate::storage::replication::lease::Leases;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;
use crate::storage::snapshot::Snapshots;
use crate::storage::stop::Stop;
use crate::storage::switchover::Switchover;
use crate::storage::switchover::promotion::Promotion;
use crate::storage::switchover::resign::Resignation;
use crate::storage::switchover::writers::Writers;
use crate::storage::take_over::TakeOver;
use crate::storage::take_over::catch_up::CatchUp;
use crate::storage::take_over::missing::Missing;
use crate::storage::transfer::capacity::Capacity;
use crate::storage::transfer::destination::Intakes;
use crate::storage::transfer::outgoing::Sender;
use crate::storage::views::Views;

pub use condition::Condition;

pub struct Storage<H: Host> {
    pub host: H,
    context: Rc<Context<H>>,
    pub role: Rc<Role<H>>,
    pub records: Rc<Records<H>>,
    pub replicas: Rc<Replicas<H>>,
    pub leases: Rc<Leases<H>>,
    pub missing: Rc<Missing<H>>,
    pub take_over: Rc<TakeOver<H>>,
    pub catch_up: Rc<CatchUp<H>>,
    pub ownership: Rc<Ownership<H>>,
    pub snapshots: Rc<Snapshots<H>>,
    pub repairs: Rc<Repairs<H>>,
    pub late_writes: Rc<LateWrites<H>>,
    pub recovery: Rc<Recovery<H>>,
    pub restater: Rc<Restater<H>>,
    pub views: Rc<Views<H>>,
    pub collector: Rc<Collector<H>>,
    pub sessions: Rc<SessionReads<H>>,
    pub turns: Rc<Turns<H>>,
    pub map_requests: Rc<MapRequests<H>>,
    pub intakes: Rc<Intakes<H>>,
    pub sender: Rc<Sender<H>>,
    pub writers: Rc<Writers<H>>,
    pub resignation: Rc<Resignation<H>>,
    pub promotion: Rc<Promotion<H>>,
    pub switchover: Rc<Switchover<H>>,
    pub receipts: Rc<Receipts<H>>,
    pub election: Rc<QuickElection<H>>,
    pub stop: Rc<Stop<H>>,
    pub sizes: Rc<Sizes<H>>,
    pub mover: Rc<Mover<H>>,
    pub loads: Rc<LoadReporter<H>>,
    pub rebalancer: Rc<Rebalancer<H>>,
    pub bootstrap: Rc<Bootstrap<H>>,
}

impl<H: Host> Storage<H> {
    /// No service runs before `open`.
    pub fn new(host: H, place: Place) -> Rc<Self> {
        let context = Context::new(host.clone(), place);
        let role = Role::new(&context);
        let records = Records::new(&context, &role);
        let replicas = Replicas::new(&context, &role, &records);
        let leases = Leases::new(&context, &role, &replicas);
        let missing = Missing::new(&context, &role, &records, &replicas);
        let take_over = TakeOver::new(&context, &role, &replicas, &missing);
        let catch_up = CatchUp::new(&context, &role, &records, &replicas, &leases);
        let ownership = Ownership::new(&context, &role, &records);
        let snapshots = Snapshots::new(&context, &role, &records);
        let repairs = Repairs::new(&context, &role, &records, &replicas);
        let journal = Journal::new(host.clone());
        let late_writes = LateWrites::new(host.clone(), &journal);
        let inquiry = Inquiry::new(&context, &role, &records, &ownership);
        let recovery = Recovery::new(&context, &role, &records, &replicas, &inquiry);
        let restater = Restater::new(&context, &role, &records, &replicas);
        let views = Views::new(&context, &role, &records);
        let collector = Collector::new(
            &context,
            &role,
            &records,
            &replicas,
            &leases,
            &late_writes,
            &inquiry,
            &views,
        );
        let sessions = SessionReads::new(&context, &role, &records, &leases);
        let witnesses = Witnesses::new(&context, &leases, &sessions);
        let turns = Turns::new(&context, &role, &records, &collector, &witnesses);
        let map_requests = MapRequests::new(
            &context, &role, &records, &catch_up, &recovery, &collector, &sessions, &witnesses,
            &turns,
        );
        let receipts = Receipts::new(&context);
        let capacity = Capacity::new(&context, &replicas);
        let intakes = Intakes::new(
            &context,
            &role,
            &records,
            &replicas,
            &journal,
            &late_writes,
            &collector,
            &receipts,
            &turns,
            &capacity,
        );
        let sender = Sender::new(
            &context,
            &role,
            &records,
            &replicas,
            &leases,
            &journal,
            &late_writes,
            &turns,
            &ownership,
            &snapshots,
        );
        let writers = Writers::new(&context, &role);
        let resignation = Resignation::new(&context, &role, &replicas, &turns);
        let promotion = Promotion::new(&context, &role);
        let switchover =
            Switchover::new(&context, &role, &replicas, &turns, &writers, &resignation, &promotion);
        let election = QuickElection::new(&context, &role, &replicas);
        let stop = Stop::new(&context, &role, &records, &replicas, &turns, &intakes, &switchover);
        let sizes = Sizes::new(&context, &role, &records);
        let mover = Mover::new(&context, &role, &records, &collector, &sender);
        let loads = LoadReporter::new(&context, &role, &records, &catch_up, &recovery, &mover);
        let rebalancer = Rebalancer::new(&context, &role, &mover);
        let bootstrap = Bootstrap::new(&context, &role, &replicas, &catch_up);
        records.wake_after_changes(&ownership.keeper);
        records.wake_after_changes(&recovery.service);
        records.wake_after_changes(&collector.service);
        let storage = Rc::new(Self {
            host,
            context,
            role,
            records,
            replicas,
            leases,
            missing,
            take_over,
            catch_up,
            ownership,
            snapshots,
            repairs,
            late_writes,
            recovery,
            restater,
            views,
            collector,
            sessions,
            turns,
            map_requests,
            intakes,
            sender,
            writers,
            resignation,
            promotion,
            switchover,
            receipts,
            election,
            stop,
            sizes,
            mover,
            loads,
            rebalancer,
            bootstrap,
        });
        let weak = Rc::downgrade(&storage);
        storage.context.set_reconcile(move || _ = weak.upgrade().inspect(|it| it.reconcile()));
        storage
    }

    /// The first `cfg` has ended.
    pub fn open(&self) {
        if !self.context.is_open() {
            self.context.open();
            self.ownership.start();
            if self.ownership.findings().is_marked {
                self.late_writes.note_restore();
            }
            self.take_over.start_take_over();
        }
    }

    /// The host goes on with `reconcile`.
    pub fn configure(&self, place: Place) {
        let (old, new) = (self.context.move_to(place), self.context.place());
        let (old, new) = (&old.own().instances, &new.own().instances);
        if !old.keys().eq(new.keys()) {
            self.records.disown_all();
            self.restater.forget_comparison();
            let survivors = &self.replicas.survivors;
            survivors.set_ours(survivors.are_ours() && new.keys().all(|id| old.contains_key(id)));
        }
        self.ownership.follow_config();
        self.mover.start_afresh();
        self.rebalancer.void_plan();
        self.context.unblocked.announce();
    }

    /// Voids the work of the last epoch at once. `reconcile` starts that of the next.
    pub fn set_master(&self, is_master: bool) {
        if self.role.change_to(is_master) {
            self.switchover.forget_successor();
            self.intakes.end(None);
            self.records.disown_all();
            self.restater.forget_comparison();
            self.collector.forget();
            self.leases.inherit_leases();
            self.late_writes.forget();
            self.mover.start_afresh();
            self.take_over.begin_epoch();
        }
    }

    /// Starts, wakes or stops each service, in the order in which they depend on one another.
    /// The host calls this after a change of the config, of the role or of any master.
    pub fn reconcile(&self) {
        self.missing.count_late_changes();
        let (is_open, role) = (self.context.is_open(), &self.role);
        let is_master = is_open && role.is_master() && self.take_over.is_over();
        self.ownership.run();
        self.catch_up.run_if(is_master && !role.is_caught_up());
        self.recovery.run_if(is_master);
        self.collector.run_if(is_master);
        self.receipts.run_if(is_master);
        self.restater.run_if(is_master && role.is_caught_up());
        self.mover.run_mover();
        let is_new_master = role.is_master() && !is_master;
        let may_run = !is_new_master || self.rebalancer.service.is_running();
        self.rebalancer.place_rebalancer(is_open && may_run);
        self.context.changed.announce();
    }

    /// The host tells of each statement on `_bucket`.
    pub fn note_change(
        &self,
        id: BucketId,
        old: Option<&Record>,
        new: Option<&Record>,
        is_replicated: bool,
    ) {
        let (was, is) = (old.map(|record| record.status), new.map(|record| record.status));
        self.records.note_statement(id, old, new, is_replicated);
        self.sizes.note_change(id, is);
        self.views.note_change(id, old, new);
        self.collector.note_change(id);
        self.ownership.note_change(id);
        self.snapshots.note_change(was, is);
        self.late_writes.note_change(id, was, is);
        if is_replicated {
            self.restater.note_foreign_change();
            if matches!((was, is), (_, Some(Status::Readonly)) | (None, Some(Status::Receiving))) {
                self.replicas.survivors.note_foreign_transfer(self.host.now());
            }
        }
    }

    /// A connection to this instance has ended.
    pub fn end_session(&self, session: Session) {
        self.intakes.end(Some(session));
        self.turns.end_session(session);
        self.snapshots.end_session(session);
        self.repairs.end_session(session);
        self.replicas.survivors.end_session(session, self.host.now());
        self.writers.forget_writer(session);
    }

    fn services(&self) -> [&Service; 6] {
        let Self { catch_up, recovery, collector, mover, rebalancer, .. } = self;
        [
            &self.ownership.service,
            &catch_up.service,
            &recovery.service,
            &collector.service,
            &mover.service,
            &rebalancer.service,
        ]
    }

    /// Has the service of that name take its next step now.
    pub fn wake(&self, name: &str) {
        if name == self.collector.service.name() {
            self.collector.delay.end();
        }
        self.services().into_iter().filter(|s| s.name() == name).for_each(Service::wake);
    }

    pub fn is_rebalancing(&self) -> bool {
        self.mover.is_busy()
    }

    /// Whether the search for a replicaset's master must go on, however long it has been idle.
    pub fn needs(&self, replicaset: &ReplicasetId) -> bool {
        self.rebalancer.watches(replicaset) || self.sender.is_sending_to(replicaset)
    }
}
