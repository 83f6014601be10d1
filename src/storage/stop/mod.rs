//! An instance that has been told to stop gets out of everyone's way first. It accepts no new
//! connection by then, and Tarantool gives it three seconds, so every wait here is short.

use std::rc::Rc;
use std::time::Duration;

use crate::bucket::state::Status;
use crate::protocol::network::Level;
use crate::protocol::switchover::obstacle;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::Life;
use crate::storage::context::Context;
use crate::storage::host::{Candidacy, Host, Stream};
use crate::storage::reads::turns::Turns;
use crate::storage::records::Records;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;
use crate::storage::switchover::Switchover;
use crate::storage::transfer::destination::Intakes;

/// Counted from the beginning: the time by which transfers are settled, replication is whole, the
/// role is handed over, and the calls have ended. The replicas then get what they lack.
const SETTLED_BY: Duration = seconds(0.3);
const CONNECTED_BY: Duration = seconds(1.0);
const HANDED_OVER_BY: Duration = seconds(1.7);
const QUIET_BY: Duration = seconds(2.0);
const REPLICA_TIME: Duration = seconds(0.3);
/// Routers get this long to hear of a step, and their calls on the way to arrive.
const HEARING_TIME: Duration = seconds(0.1);

pub struct Stop<H: Host> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    turns: Rc<Turns<H>>,
    intakes: Rc<Intakes<H>>,
    switchover: Rc<Switchover<H>>,
}

impl<H: Host> Stop<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
        turns: &Rc<Turns<H>>,
        intakes: &Rc<Intakes<H>>,
        switchover: &Rc<Switchover<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            turns: turns.clone(),
            intakes: intakes.clone(),
            switchover: switchover.clone(),
        })
    }

    /// Returns when the process may exit.
    pub async fn stop(&self) {
        let (host, began_at) = (&self.host, self.host.now());
        self.role.set_life(Life::Stopping);
        self.settle_transfers(began_at + SETTLED_BY).await;
        self.await_streams(began_at + CONNECTED_BY).await;
        host.by(began_at + HANDED_OVER_BY, self.hand_over(began_at + HANDED_OVER_BY)).await;
        for life in [Life::Closing, Life::Closed] {
            self.role.set_life(life);
            host.sleep(HEARING_TIME).await;
        }
        // A leader that loses its quorum resigns. Replication reconnects only once a second, so the
        // leader may lack an instance that has just started, and need this one until then.
        let is_voter = host.candidacy() != Candidacy::Off;
        while (is_voter || host.has_requests()) && host.now() < began_at + QUIET_BY {
            host.progress(began_at + QUIET_BY).await;
        }
        if self.role.is_master() {
            let deadline = host.after(REPLICA_TIME);
            host.by(deadline, host.flush_log()).await;
            self.replicas.favour_replicas(&host.vclock(), deadline).await;
        }
    }

    /// A source gives its copy up by itself once the instance is stopping. What is still unsettled
    /// at the deadline is left to the next master, as after a crash.
    async fn settle_transfers(&self, deadline: Instant) {
        self.intakes.end_unsealed();
        self.turns.await_no_moves(deadline).await;
        let is_settled = || {
            !self.role.is_master() || !self.records.has_any(Status::is_moving).unwrap_or_default()
        };
        self.host.until(&self.context.changed, deadline, is_settled).await;
    }

    /// Replication from an instance that has just started comes back within a second. Until then
    /// a leader could not hear that instance ask for its vote.
    async fn await_streams(&self, deadline: Instant) {
        let host = &self.host;
        let is_due = |id: &_| !host.is_down(id) && host.stream(id) == Stream::Absent;
        while host.candidacy() == Candidacy::Leader
            && self.replicas.others().iter().any(is_due)
            && host.now() < deadline
        {
            host.progress(deadline).await;
        }
    }

    /// Only an elected leader may. Any other master would come back writable beside its successor.
    async fn hand_over(&self, deadline: Instant) {
        let (host, role, place) = (&self.host, &self.role, self.context.place());
        let is_at_rest = || !role.is_being_handed_over_to() && !role.is_switching_over();
        host.until(&self.context.changed, deadline, is_at_rest).await;
        if place.config.shutdown_switchover
            && role.is_master()
            && host.candidacy() == Candidacy::Leader
            && obstacle(place.own()).is_none()
        {
            host.log(Level::Info, "this master is stopping, and hands over first", &[]);
            self.switchover.switch_over_before_exit(deadline - host.now()).await;
        }
    }
}
