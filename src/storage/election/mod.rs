//! Tarantool waits for seconds of silence before it elects a new leader. Where the old one's
//! process is known to be gone, a candidate asks for the election at once.
//!
//! That request deposes a leader that lives, whose last writes may then make a split brain. So it
//! takes knowledge: a majority of the instances must have been refused at the leader's address.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::config::{FailoverMode, InstanceId};
use crate::protocol::network::{Level, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{GetLeaderReport, LeaderReport, Life};
use crate::routing::view::LastWord;
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RoleControl, Stream};
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::Role;

/// The pause between two rounds of questions grows between these.
const FIRST_PAUSE: Duration = seconds(0.005);
const LONGEST_PAUSE: Duration = seconds(0.5);
const ANSWER_TIME: Duration = seconds(0.1);
/// Two candidates that ask at once split the vote, and then wait for Tarantool's timeout. So for
/// this long each one leaves the asking to any whose id comes before its own, even to one that
/// has yet to notice the loss or to receive the last changes.
const DEFERENCE: Duration = seconds(0.2);

pub struct QuickElection<H: RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    replicas: Rc<Replicas<H>>,
    is_inquiring: Cell<bool>,
    /// The last term in which this instance has asked.
    asked_in: Cell<Option<u64>>,
}

impl<H: RecordStore + Replication + RoleControl> QuickElection<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        replicas: &Rc<Replicas<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            replicas: replicas.clone(),
            is_inquiring: Cell::default(),
            asked_in: Cell::default(),
        })
    }

    /// The host calls this at any news of the replicaset's instances.
    pub fn note_news(&self) {
        if let Some(term) = self.host.term()
            && self.should_inquire(term)
            && !self.is_inquiring.replace(true)
        {
            self.this.spawn(&self.host, "election", async move |this| {
                let end = Finally(|| this.is_inquiring.set(false));
                this.inquire(term).await;
                drop(end);
                this.note_news();
            });
        }
    }

    /// The leader of that term, if it said in that term that it was running and now refuses this
    /// instance. One that is stopping refuses connections too, but it has said so.
    fn refusing_leader(&self, term: u64) -> Option<InstanceId> {
        let leader = self.host.leader().filter(|_| self.host.term() == Some(term))?;
        let loss = self.host.loss(&leader)?;
        let was_running = loss.last_word == LastWord { term, life: Life::Running };
        (loss.is_refused && was_running).then_some(leader)
    }

    fn has_lost(&self, term: u64) -> bool {
        self.refusing_leader(term).is_some_and(|id| self.host.stream(&id) != Stream::Flowing)
    }

    fn may_stand(&self, term: u64) -> bool {
        let place = self.context.place();
        place.config.quick_election
            && place.own().failover_mode != Some(FailoverMode::Supervised)
            && self.asked_in.get() != Some(term)
            && !self.role.is_stopping()
            && self.host.is_candidate()
    }

    fn should_inquire(&self, term: u64) -> bool {
        self.refusing_leader(term).is_some() && self.may_stand(term)
    }

    pub fn report(&self, term: u64) -> LeaderReport {
        LeaderReport {
            has_lost_it: self.has_lost(term),
            may_stand: self.may_stand(term),
            has_asked: self.asked_in.get() == Some(term),
            vclock: self.host.vclock(),
        }
    }

    async fn inquire(&self, term: u64) {
        let (host, mut pause) = (&self.host, FIRST_PAUSE);
        let defers_until = host.after(DEFERENCE);
        while self.should_inquire(term) {
            let reports = self.gather(term).await;
            if self.is_due(term, &reports, defers_until) {
                self.asked_in.set(Some(term));
                host.log(Level::Info, "the leader's process is gone: asking for an election", &[]);
                if let Err(error) = host.ask_for_election().await {
                    host.log(
                        Level::Warn,
                        "the election was not won: %s",
                        &[&host.describe(&error)],
                    );
                }
                return;
            }
            host.sleep(pause).await;
            pause = (pause + pause / 4).min(LONGEST_PAUSE);
        }
    }

    async fn gather(&self, term: u64) -> Vec<(InstanceId, LeaderReport)> {
        let (host, place) = (&self.host, self.context.place());
        let deadline = host.after(ANSWER_TIME);
        let ask = async |id: InstanceId| {
            let link = host.identified_link(&place.replicaset, Some(&id), deadline).await.ok()?;
            let link = Some(link).filter(Link::is_ours)?;
            Some((id, host.ask(&link, deadline, GetLeaderReport { term }).await.ok()?))
        };
        let within_reach = self.replicas.others().into_iter().filter(|id| !host.is_down(id));
        join_all(within_reach.map(ask)).await.into_iter().flatten().collect()
    }

    /// Whether the leader is gone, and this instance is the one to ask.
    fn is_due(
        &self,
        term: u64,
        reports: &[(InstanceId, LeaderReport)],
        defers_until: Instant,
    ) -> bool {
        let (own, position) = (&self.context.place().instance, self.host.vclock());
        let size = self.host.member_count().max(self.replicas.others().len() + 1);
        let witnesses = 1 + reports.iter().filter(|(_, report)| report.has_lost_it).count();
        let is_gone = self.has_lost(term) && witnesses > size / 2;
        // Nobody votes for a candidate that lacks what the voter has.
        let is_most_advanced = reports.iter().all(|(_, report)| position.covers(&report.vclock));
        let comes_first = |(id, report): &(InstanceId, LeaderReport)| {
            let is_ready = report.has_lost_it && report.vclock.covers(&position);
            report.has_asked
                || id < own && report.may_stand && (is_ready || self.host.now() < defers_until)
        };
        is_gone && self.may_stand(term) && is_most_advanced && !reports.iter().any(comes_first)
    }
}
