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
use crate::storage::host::{Candidacy, Host};
use crate::storage::reads::turns::Turns;
use crate::storage::records::Records;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;
use crate::storage::switchover::Switchover;
use crate::storage::transfer::destination::Intakes;

/// Counted from the beginning: the time by which transfers are settled, the role is handed over,
/// and the calls have ended. The replicas then get what they lack.
const SETTLED_BY: Duration = seconds(0.3);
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
        host.by(began_at + HANDED_OVER_BY, self.hand_over(began_at + HANDED_OVER_BY)).await;
        for life in [Life::Closing, Life::Closed] {
            self.role.set_life(life);
            host.sleep(HEARING_TIME).await;
        }
        while host.has_requests() && host.now() < began_at + QUIET_BY {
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
            // It logs its own failure.
            _ = self.switchover.switch_over(None, deadline - host.now()).await;
        }
    }
}
