//! A planned change of master. The old master leads it, so that a caller who dies leaves nothing
//! half done. Until the target may have been told, any failure rolls back. From then on this
//! instance stays read-only until it knows the outcome: two masters are worse than none.

pub mod promotion;
pub mod resign;
pub mod writers;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::config::InstanceId;
use crate::protocol::error::{Error, Origin, Result};
use crate::protocol::network::{Level, Link};
use crate::protocol::peers::Peers;
use crate::protocol::switchover::{LACKS_FEATURE, obstacle};
use crate::protocol::time::{FOREVER, Instant, seconds};
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{
    Brief, Extended, InfoOptions, SwitchoverOffer, SwitchoverOutcome, SwitchoverTake,
    SwitchoverWait,
};
use crate::storage::context::{Context, This};
use crate::storage::host::{Candidacy, Host, RoleState};
use crate::storage::reads::turns::Turns;
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::{Epoch, Role, SwitchoverPhase};
use crate::storage::switchover::promotion::Promotion;
use crate::storage::switchover::resign::Resignation;
use crate::storage::switchover::writers::Writers;

/// Before writes pause, the target has this long to answer and then to be near, and transfers
/// have this long to end.
const PATIENCE: Duration = seconds(1.0);
/// The least time for the target to become master, and then to say whether it has.
const LAST_STEP_TIME: Duration = seconds(1.5);
/// Once one replica has accepted the offer, the others have this long to show that they are ahead.
const RIVAL_TIME: Duration = seconds(0.05);
/// A master that is stopping keeps this much of its time for the steps after the wait for calls.
const STOP_RESERVE: Duration = seconds(0.4);
const RETRY_PAUSE: Duration = seconds(0.05);

pub struct Switchover<H: Host> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    replicas: Rc<Replicas<H>>,
    turns: Rc<Turns<H>>,
    writers: Rc<Writers<H>>,
    resignation: Rc<Resignation<H>>,
    promotion: Rc<Promotion<H>>,
    /// Tells one attempt from the next.
    number: Cell<u64>,
    /// The process exits after this attempt.
    is_last: Cell<bool>,
    /// Whom this instance has handed over to, unless it has been master since.
    successor: RefCell<Option<InstanceId>>,
}

struct Target<L> {
    id: InstanceId,
    link: L,
    lacks: u64,
}

impl<H: Host> Switchover<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        replicas: &Rc<Replicas<H>>,
        turns: &Rc<Turns<H>>,
        writers: &Rc<Writers<H>>,
        resignation: &Rc<Resignation<H>>,
        promotion: &Rc<Promotion<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            replicas: replicas.clone(),
            turns: turns.clone(),
            writers: writers.clone(),
            resignation: resignation.clone(),
            promotion: promotion.clone(),
            number: Cell::default(),
            is_last: Cell::default(),
            successor: RefCell::default(),
        })
    }

    /// Returns the new master. By default that is the most advanced replica that can be one.
    pub async fn switch_over(
        &self,
        to: Option<InstanceId>,
        timeout: Duration,
    ) -> Result<InstanceId> {
        self.lead(to, self.host.after(timeout)).await.map_err(|error| {
            let (place, reason) = (self.context.place(), self.host.describe(&error));
            let other = self.host.master_of(&place.replicaset).filter(|id| *id != place.instance);
            let master = if self.role.is_master() { Some(place.instance.clone()) } else { other };
            self.host.log(Level::Warn, "the switchover failed: %s", &[&reason]);
            Error::SwitchoverFailed {
                replicaset: place.replicaset.clone(),
                master: master.clone(),
                reason,
            }
        })
    }

    /// For a master that is about to exit. It logs its own failure.
    pub async fn switch_over_before_exit(&self, timeout: Duration) {
        self.is_last.set(!self.role.is_switching_over());
        _ = self.switch_over(None, timeout).await;
    }

    async fn lead(&self, to: Option<InstanceId>, deadline: Instant) -> Result<InstanceId> {
        let (place, epoch) = (self.context.place(), self.role.epoch());
        if let Some(text) = obstacle(place.own()) {
            return Err(Error::plain(text));
        } else if self.role.is_switching_over() {
            return Err(Error::plain("another switchover is under way"));
        } else if !self.role.state().takes_writes {
            return Err(self.role.not_master());
        } else if to.as_ref() == Some(&place.instance) {
            return Ok(place.instance.clone());
        }
        self.number.update(|number| number + 1);
        self.role.enter_phase(SwitchoverPhase::Preparing);
        let _end = Finally(|| self.role.enter_phase(SwitchoverPhase::Idle));

        if self.promotion.is_appointed().await? == Some(true) {
            return Err(Error::plain(format!(
                "the cluster config still makes {} the master, so a reload would undo the \
                 switch. {}",
                place.instance,
                self.promotion.how_to_appoint()
            )));
        }
        let target = self.choose_target(to, deadline).await?;
        self.hand_over(epoch, &target, deadline).await.map_err(|error| {
            if !self.role.is_master() || !self.promotion.has_appointed_master() {
                return error;
            }
            let advice = format!("Name {} in the cluster config again", place.instance);
            Error::plain(format!("{}. {advice}, or try again", self.host.describe(&error)))
        })?;
        self.host.log(Level::Info, "instance %s has taken over as master", &[&target.id]);
        self.successor.replace((!self.role.is_master()).then(|| target.id.clone()));
        Ok(target.id)
    }

    fn soon(&self, deadline: Instant) -> Instant {
        deadline.min(self.host.after(PATIENCE))
    }

    async fn choose_target(
        &self,
        to: Option<InstanceId>,
        deadline: Instant,
    ) -> Result<Target<H::Link>> {
        let ids = match to {
            Some(id) if self.replicas.others().contains(&id) => vec![id],
            Some(id) if self.context.place().own().instances.contains_key(&id) => {
                return Err(Error::plain(format!("instance {id} is an anonymous replica")));
            }
            Some(id) => return Err(Error::plain(format!("it has no instance {id}"))),
            None => self.replicas.others(),
        };
        let offer = async |id| (id, self.make_offer(id, self.soon(deadline)).await);
        let mut answers: FuturesUnordered<_> = ids.iter().map(offer).collect();
        let (mut targets, mut refusals, mut end) =
            (Vec::new(), Vec::new(), self.host.after(FOREVER));
        while let Some(Some((id, answer))) = self.host.by(end, answers.next()).await {
            match answer {
                Ok(target) => {
                    end = end.min(self.host.after(RIVAL_TIME));
                    targets.push(target);
                }
                Err(error) => {
                    refusals.push(format!("{id} cannot be master: {}", self.host.describe(&error)));
                }
            }
        }
        refusals.sort();
        let reason = if ids.is_empty() { "it has no replica".into() } else { refusals.join("; ") };
        targets.into_iter().min_by_key(|it| (it.lacks, it.id.clone())).ok_or(Error::plain(reason))
    }

    async fn make_offer(&self, id: &InstanceId, deadline: Instant) -> Result<Target<H::Link>> {
        let (host, own) = (&self.host, self.host.vclock());
        let link =
            host.identified_link(&self.context.place().replicaset, Some(id), deadline).await?;
        if !link.is_ours() {
            return Err(Error::plain(LACKS_FEATURE));
        }
        let offer = SwitchoverOffer {
            number: self.number.get(),
            master: host.number(),
            has_elections: host.candidacy() != Candidacy::Off,
        };
        let theirs = host.ask(&link, deadline, offer).await?;
        Ok(Target { id: id.clone(), link, lacks: theirs.vclock.lacks(&own) })
    }

    async fn await_target(&self, target: &Target<H::Link>, deadline: Instant) -> Result {
        let (host, wanted, id) = (&self.host, self.host.vclock(), &target.id);
        let mut position = Vclock::default();
        while !position.covers(&wanted) {
            let timeout = deadline - host.now();
            if timeout.is_zero() {
                let lag = position.lacks(&wanted);
                return Err(Error::plain(format!("{id} is behind, by {lag} changes")));
            }
            let question =
                SwitchoverWait { wanted: wanted.clone(), master: host.number(), timeout };
            let answer = host.ask(&target.link, deadline + RETRY_PAUSE, question).await?;
            if answer.is_master {
                return Err(Error::plain(format!("{id} has been made master by someone else")));
            }
            let stopped = || Error::plain(format!("{id} has stopped replicating"));
            position = answer.vclock.ok_or_else(stopped)?;
        }
        Ok(())
    }

    /// Waits until the target is so near that its last changes will not make the pause long.
    async fn await_near(&self, target: &Target<H::Link>, deadline: Instant) -> Result {
        loop {
            let round = self.soon(deadline);
            match self.await_target(target, round).await {
                Err(_) if (round..deadline).contains(&self.host.now()) => {}
                result => return result,
            }
        }
    }

    async fn hand_over(&self, epoch: Epoch, target: &Target<H::Link>, deadline: Instant) -> Result {
        let host = &self.host;
        // A transfer that is cut short is settled by the successor, but locks its buckets so long.
        self.turns.await_no_moves(self.soon(host.after((deadline - host.now()) / 4))).await;
        self.await_near(target, host.after((deadline - host.now()) / 2)).await?;

        // The exit would fail a slow call anyway, so that call does not cost the others a master.
        let is_stopping = self.is_last.get();
        let quiet_by = match is_stopping {
            true => host.after((deadline - host.now()).saturating_sub(STOP_RESERVE)),
            false => deadline,
        };
        self.role.enter_phase(SwitchoverPhase::Announced);
        if !self.writers.await_writers(self.number.get(), quiet_by).await && !is_stopping {
            return Err(Error::plain("a router's call to the master did not end in time"));
        }
        self.role.enter_phase(SwitchoverPhase::Closed);
        if !self.resignation.await_calls(quiet_by).await && !is_stopping {
            return Err(Error::plain("a write or a map-reduce call did not end in time"));
        }
        if self.role.epoch() != epoch {
            return Err(Error::plain("someone else changed the master meanwhile"));
        }

        let has_elections = host.candidacy() != Candidacy::Off;
        host.set_read_only(true).await?;
        let epoch = self.role.epoch();
        let flushed = async {
            let timeout = || Error::timeout("the log of the master is not being written");
            host.by(deadline, host.flush_log()).await.ok_or_else(timeout)??;
            self.await_target(target, deadline).await
        };
        if let Err(error) = flushed.await {
            self.take_back(epoch).await;
            return Err(error);
        }
        if self.role.epoch() != epoch || self.role.is_master() {
            return Err(Error::plain("someone else changed the master meanwhile"));
        }
        self.tell_target(epoch, target, has_elections, deadline).await
    }

    async fn tell_target(
        &self,
        epoch: Epoch,
        target: &Target<H::Link>,
        has_elections: bool,
        deadline: Instant,
    ) -> Result {
        let (host, number) = (&self.host, self.number.get());
        let answer_by = deadline.max(host.after(LAST_STEP_TIME));
        let answer = host.ask(&target.link, answer_by, SwitchoverTake { number }).await;
        let has_taken = match &answer {
            Ok(_) => Some(true),
            // The storage turned the request away before it ran.
            Err(error) if error.origin() == Origin::Raised => Some(false),
            Err(_) => self.ask_outcome(epoch, &target.id, host.after(LAST_STEP_TIME)).await,
        };
        let cause = answer.err().map(|error| host.describe(&error)).unwrap_or_default();
        let id = target.id.clone();
        match has_taken {
            Some(true) if has_elections => {
                let patience = seconds(self.context.place().config.failover.ping_timeout);
                self.this.spawn(&self.host, "switchover", async move |this| {
                    this.stand_again(epoch, patience).await
                });
                Ok(())
            }
            Some(true) => Ok(()),
            Some(false) => {
                self.take_back(epoch).await;
                Err(Error::plain(format!("{id} did not become master: {cause}")))
            }
            // An election has one winner, whatever the target does.
            None if has_elections => {
                self.stand_again(epoch, Duration::ZERO).await;
                Err(Error::plain(format!("{id} did not say whether it was elected: {cause}")))
            }
            None => {
                let text = format!(
                    "{id} did not say whether it became master ({cause}), so {} stays read-only \
                     until it does. If {id} is dead, keep it from coming back writable, and make \
                     another instance writable",
                    self.context.place().instance
                );
                self.this.spawn(&self.host, "switchover", async move |this| {
                    if this.ask_outcome(epoch, &id, this.host.after(FOREVER)).await == Some(false) {
                        this.take_back(epoch).await;
                    }
                });
                Err(Error::plain(text))
            }
        }
    }

    /// Whether the target has become master. After a no it cannot, by this offer. `None` if it has
    /// not said, or someone else has settled the matter.
    async fn ask_outcome(&self, epoch: Epoch, id: &InstanceId, deadline: Instant) -> Option<bool> {
        let (host, number) = (&self.host, self.number.get());
        while self.role.epoch() == epoch
            && self.replicas.others().contains(id)
            && host.now() < deadline
        {
            let place = self.context.place();
            let master = host.master_of(&place.replicaset).filter(|id| *id != place.instance);
            if let Some(master) = master {
                return (master == *id).then_some(true);
            }
            let round = self.soon(deadline);
            if let Ok(link) = host.connect(&place.replicaset, Some(id), round).await
                && let Ok(has_taken) = host.ask(&link, round, SwitchoverOutcome { number }).await
            {
                return Some(has_taken);
            }
            host.sleep(RETRY_PAUSE).await;
        }
        None
    }

    /// Undoes a switchover that is known to have made no other master.
    async fn take_back(&self, epoch: Epoch) {
        let (host, place) = (&self.host, self.context.place());
        let has_successor = host.master_of(&place.replicaset).is_some_and(|m| m != place.instance);
        if self.role.epoch() == epoch && !has_successor {
            if let Err(error) = host.promote().await {
                let text = "this instance could not become master again: %s";
                host.log(Level::Warn, text, &[&host.describe(&error)]);
            }
            host.until(&self.context.changed, host.after(RETRY_PAUSE), || {
                !self.role.is_taking_over()
            })
            .await;
        }
        if host.candidacy() != Candidacy::Off {
            self.stand_again(epoch, Duration::ZERO).await;
        }
    }

    /// With elections `read_only` must not stay set, or this instance could be elected and take
    /// no writes. It waits to hear of its successor, so that it does not lead again for a moment.
    async fn stand_again(&self, epoch: Epoch, patience: Duration) {
        let (host, deadline) = (&self.host, self.host.after(patience));
        let term_is_over = || host.candidacy() != Candidacy::Leader || self.role.epoch() != epoch;
        while !term_is_over() && host.now() < deadline {
            host.progress(deadline).await;
        }
        if self.role.epoch() == epoch
            && let Err(error) = host.set_read_only(false).await
        {
            host.log(Level::Warn, "read_only stays set: %s", &[&host.describe(&error)]);
        }
    }

    /// The protocols' part of the answer to `info`.
    pub fn brief(&self, options: Option<InfoOptions>) -> Brief {
        let RoleState { says_master, is_taking_over, life, .. } = self.role.state();
        let extended = Extended {
            is_taking_over: Some(is_taking_over),
            switchover: (self.role.switchover_phase() >= SwitchoverPhase::Announced)
                .then(|| self.number.get()),
            successor: self.successor.borrow().clone(),
            life: Some(life),
        };
        let is_wanted = options.is_some_and(|options| options.extended);
        Brief { is_master: says_master, extended: is_wanted.then_some(extended) }
    }

    /// This instance's role has changed.
    pub fn forget_successor(&self) {
        self.successor.take();
    }
}
