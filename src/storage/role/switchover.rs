//! A planned change of master. The old master leads it, so that a caller who dies leaves nothing
//! half done. Until the target may have been told, any failure rolls back. From then on this
//! instance stays read-only until it knows the outcome: two masters are worse than none.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;

use super::Reign;
use crate::config::{FailoverMode, InstanceId, MasterMode, Replicaset};
use crate::storage::error::refusal;
use crate::storage::host::{Candidacy, FOREVER, Host, Level, Time};
use crate::storage::peers::Peers;
use crate::storage::wait::{Finally, Wait};
use crate::storage::wire::{SwitchoverOffer, SwitchoverOutcome, SwitchoverTake, SwitchoverWait};
use crate::storage::{Error, Origin, Result, Storage, Vclock};

pub const DEFAULT_TIMEOUT: Time = 5.0;
/// A switchover may answer this long after its timeout: the last step is never cut short.
pub const GRACE: Time = 4.0;
/// A router that has said nothing for this long is taken to be frozen, or cut off.
pub const WRITER_SILENCE: Time = 1.0;
pub const LACKS_FEATURE: &str = "it runs a release that has no switchover";

/// Before writes pause, the target has this long to answer and then to be near, and transfers
/// have this long to end.
const PATIENCE: Time = 1.0;
/// The least time for the target to become master, and then to say whether it has.
const LAST_STEP_TIME: Time = 1.5;
const RETRY_PAUSE: Time = 0.05;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Idle,
    /// No transfer begins.
    Preparing,
    /// Routers are told that this is not the master, and what they have sent is still served.
    Announced,
    /// New writes are refused.
    Closed,
}

#[derive(Default)]
pub struct Switchover {
    pub(super) phase: Cell<Phase>,
    /// Tells one attempt from the next.
    pub(super) number: Cell<u64>,
    /// Whom this instance has handed over to, unless it has been master since.
    pub(super) successor: RefCell<Option<InstanceId>>,
}

struct Target<L> {
    id: InstanceId,
    link: L,
    lacks: u64,
}

/// Why a replicaset's master cannot be switched over by anyone, if it cannot.
pub fn obstacle(replicaset: &Replicaset) -> Option<&'static str> {
    match (&replicaset.master, replicaset.failover_mode) {
        (MasterMode::Fixed(_), _) => Some(
            "its master is fixed in the config. Move master = true there, and apply the config \
             on the old master, then on the new one, then everywhere; or use master = 'auto'",
        ),
        (_, Some(FailoverMode::Supervised)) => {
            Some("a failover coordinator appoints its master, so ask that to switch")
        }
        _ => None,
    }
}

impl<H: Host> Storage<H> {
    pub(in crate::storage) fn is_switching_over(&self) -> bool {
        self.role.switchover.phase.get() != Phase::Idle
    }

    fn enter_phase(&self, phase: Phase) {
        self.role.switchover.phase.set(phase);
        self.publish();
    }

    /// Returns the new master. By default that is the most advanced replica that can be one.
    pub async fn switch_over(&self, to: Option<InstanceId>, timeout: Time) -> Result<InstanceId> {
        self.lead(to, self.host.after(timeout)).await.map_err(|error| {
            let (place, reason) = (self.place(), self.host.describe(&error));
            let other = self.host.master_of(&place.replicaset).filter(|id| *id != place.instance);
            let master = if self.is_master() { Some(place.instance.clone()) } else { other };
            self.host.log(Level::Warn, "the switchover failed: %s", &[&reason]);
            refusal!(SwitchoverFailed, &place.replicaset, master.as_ref(), reason)
        })
    }

    async fn lead(&self, to: Option<InstanceId>, deadline: Time) -> Result<InstanceId> {
        let (place, reign) = (self.place(), self.reign());
        if let Some(text) = obstacle(place.own()) {
            return Err(Error::plain(text));
        } else if self.is_switching_over() {
            return Err(Error::plain("another switchover is under way"));
        } else if !self.standing().takes_writes {
            return Err(self.not_master());
        } else if to.as_ref() == Some(&place.instance) {
            return Ok(place.instance.clone());
        }
        self.role.switchover.number.update(|number| number + 1);
        self.enter_phase(Phase::Preparing);
        let _end = Finally(|| self.enter_phase(Phase::Idle));

        if self.is_appointed().await? == Some(true) {
            return Err(Error::plain(format!(
                "the cluster config still makes {} the master, so a reload would undo the \
                 switch. {}",
                place.instance,
                self.how_to_appoint()
            )));
        }
        let target = self.choose_target(to, deadline).await?;
        self.hand_over(reign, &target, deadline).await.map_err(|error| {
            if !self.is_master() || !self.has_appointed_master() {
                return error;
            }
            let advice = format!("Name {} in the cluster config again", place.instance);
            Error::plain(format!("{}. {advice}, or try again", self.host.describe(&error)))
        })?;
        self.host.log(Level::Info, "instance %s has taken over as master", &[&target.id]);
        self.role.switchover.successor.replace((!self.is_master()).then(|| target.id.clone()));
        Ok(target.id)
    }

    fn soon(&self, deadline: Time) -> Time {
        deadline.min(self.host.after(PATIENCE))
    }

    async fn choose_target(
        &self,
        to: Option<InstanceId>,
        deadline: Time,
    ) -> Result<Target<H::Link>> {
        let ids = match to {
            Some(id) if self.others().contains(&id) => vec![id],
            Some(id) if self.place().own().instances.contains_key(&id) => {
                return Err(Error::plain(format!("instance {id} is an anonymous replica")));
            }
            Some(id) => return Err(Error::plain(format!("it has no instance {id}"))),
            None => self.others(),
        };
        let answers = join_all(ids.iter().map(|id| self.make_offer(id, self.soon(deadline)))).await;
        let (mut targets, mut refusals) = (Vec::new(), Vec::new());
        for (id, answer) in ids.iter().zip(answers) {
            match answer {
                Ok(target) => targets.push(target),
                Err(error) => {
                    refusals.push(format!("{id} cannot be master: {}", self.host.describe(&error)));
                }
            }
        }
        let reason = if ids.is_empty() { "it has no replica".into() } else { refusals.join("; ") };
        targets.into_iter().min_by_key(|target| target.lacks).ok_or(Error::plain(reason))
    }

    async fn make_offer(&self, id: &InstanceId, deadline: Time) -> Result<Target<H::Link>> {
        let (host, own) = (&self.host, self.host.vclock());
        let link = host.identified_link(&self.place().replicaset, Some(id), deadline).await?;
        if !self.knows_succession(&link, deadline).await? {
            return Err(Error::plain(LACKS_FEATURE));
        }
        let offer = SwitchoverOffer {
            number: self.role.switchover.number.get(),
            master: host.number(),
            has_elections: host.candidacy() != Candidacy::Off,
        };
        let theirs = host.ask(&link, deadline, offer).await?;
        Ok(Target { id: id.clone(), link, lacks: theirs.vclock.lacks(&own) })
    }

    async fn await_target(&self, target: &Target<H::Link>, deadline: Time) -> Result {
        let (host, wanted, id) = (&self.host, self.host.vclock(), &target.id);
        let mut position = Vclock::default();
        while !position.covers(&wanted) {
            let timeout = deadline - host.now();
            if timeout <= 0.0 {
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

    async fn hand_over(&self, reign: Reign, target: &Target<H::Link>, deadline: Time) -> Result {
        let host = &self.host;
        // A transfer that is cut short is settled by the successor, but locks its buckets so long.
        self.await_no_moves(self.soon(host.after((deadline - host.now()) / 4.0))).await;
        self.await_target(target, self.soon(deadline)).await?;

        self.enter_phase(Phase::Announced);
        if !self.await_writers(deadline).await {
            return Err(Error::plain("a router's call to the master did not end in time"));
        }
        self.enter_phase(Phase::Closed);
        if !self.await_calls(deadline).await {
            return Err(Error::plain("a write or a map-reduce call did not end in time"));
        }
        if self.reign() != reign {
            return Err(Error::plain("someone else changed the master meanwhile"));
        }

        let has_elections = host.candidacy() != Candidacy::Off;
        host.set_read_only(true).await?;
        let reign = self.reign();
        let flushed = async {
            let timeout = || Error::timeout("the log of the master is not being written");
            host.by(deadline, host.flush_log()).await.ok_or_else(timeout)??;
            self.await_target(target, deadline).await
        };
        if let Err(error) = flushed.await {
            self.take_back(reign).await;
            return Err(error);
        }
        if self.reign() != reign || self.is_master() {
            return Err(Error::plain("someone else changed the master meanwhile"));
        }
        self.tell_target(reign, target, has_elections, deadline).await
    }

    async fn tell_target(
        &self,
        reign: Reign,
        target: &Target<H::Link>,
        has_elections: bool,
        deadline: Time,
    ) -> Result {
        let (host, number) = (&self.host, self.role.switchover.number.get());
        let answer_by = deadline.max(host.after(LAST_STEP_TIME));
        let answer = host.ask(&target.link, answer_by, SwitchoverTake { number }).await;
        let has_taken = match &answer {
            Ok(_) => Some(true),
            // The storage turned the request away before it ran.
            Err(error) if error.origin() == Origin::Raised => Some(false),
            Err(_) => self.ask_outcome(reign, &target.id, host.after(LAST_STEP_TIME)).await,
        };
        let cause = answer.err().map(|error| host.describe(&error)).unwrap_or_default();
        let id = target.id.clone();
        match has_taken {
            Some(true) if has_elections => {
                let patience = self.place().config.failover.ping_timeout;
                self.spawn("switchover", async move |s| s.stand_again(reign, patience).await);
                Ok(())
            }
            Some(true) => Ok(()),
            Some(false) => {
                self.take_back(reign).await;
                Err(Error::plain(format!("{id} did not become master: {cause}")))
            }
            // An election has one winner, whatever the target does.
            None if has_elections => {
                self.stand_again(reign, 0.0).await;
                Err(Error::plain(format!("{id} did not say whether it was elected: {cause}")))
            }
            None => {
                let text = format!(
                    "{id} did not say whether it became master ({cause}), so {} stays read-only \
                     until it does. If {id} is dead, keep it from coming back writable, and make \
                     another instance writable",
                    self.place().instance
                );
                self.spawn("switchover", async move |storage| {
                    if storage.ask_outcome(reign, &id, storage.host.after(FOREVER)).await
                        == Some(false)
                    {
                        storage.take_back(reign).await;
                    }
                });
                Err(Error::plain(text))
            }
        }
    }

    /// Whether the target has become master. After a no it cannot, by this offer. `None` if it has
    /// not said, or someone else has settled the matter.
    async fn ask_outcome(&self, reign: Reign, id: &InstanceId, deadline: Time) -> Option<bool> {
        let (host, number) = (&self.host, self.role.switchover.number.get());
        while self.reign() == reign && self.others().contains(id) && host.now() < deadline {
            let place = self.place();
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
    async fn take_back(&self, reign: Reign) {
        let (host, place) = (&self.host, self.place());
        let has_successor = host.master_of(&place.replicaset).is_some_and(|m| m != place.instance);
        if self.reign() == reign && !has_successor {
            if let Err(error) = host.promote().await {
                let text = "this instance could not become master again: %s";
                host.log(Level::Warn, text, &[&host.describe(&error)]);
            }
            host.until(&self.changed, host.after(RETRY_PAUSE), || !self.is_taking_over()).await;
        }
        if host.candidacy() != Candidacy::Off {
            self.stand_again(reign, 0.0).await;
        }
    }

    /// With elections `read_only` must not stay set, or this instance could be elected and take
    /// no writes. It waits to hear of its successor, so that it does not lead again for a moment.
    async fn stand_again(&self, reign: Reign, patience: Time) {
        let (host, deadline) = (&self.host, self.host.after(patience));
        let term_is_over = || host.candidacy() != Candidacy::Leader || self.reign() != reign;
        while !term_is_over() && host.now() < deadline {
            host.progress(deadline).await;
        }
        if self.reign() == reign
            && let Err(error) = host.set_read_only(false).await
        {
            host.log(Level::Warn, "read_only stays set: %s", &[&host.describe(&error)]);
        }
    }

    fn has_appointed_master(&self) -> bool {
        matches!(self.place().own().failover_mode, Some(FailoverMode::Off | FailoverMode::Manual))
    }

    /// Whether a reload or a restart would make this instance writable, where a cluster config
    /// decides that.
    pub(super) async fn is_appointed(&self) -> Result<Option<bool>> {
        if self.has_appointed_master() {
            self.host.is_appointed().await.map(Some)
        } else {
            Ok(None)
        }
    }

    pub(super) fn how_to_appoint(&self) -> String {
        let edit = match self.place().own().failover_mode {
            Some(FailoverMode::Off) => "Move `database.mode: rw` to the target",
            _ => "Name the target as `leader`",
        };
        format!("{edit} in each instance's file, do not reload yet, and switch over again")
    }
}
