//! Keeps a connection to one instance, asks it about itself, and reports the answers.

use std::sync::Arc;
use std::time::Duration;

use rmpv::Value;
use serde::{Deserialize, Deserializer};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use super::client::{Client, SERVICE, check_name, first_result, silence, within};
use super::introduction::Introduction;
use crate::config::{Endpoint, Failover, InstanceId, ReplicasetId};
use crate::iproto::reply::Reply;
use crate::iproto::request::Request;
use crate::iproto::{feature, key, kind};
use crate::protocol::time::seconds;
use crate::protocol::wire::Life;
use crate::routing::checks::{self, Watcher};
use crate::routing::view::{Trouble, TroubleKind};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
/// A restarted instance should be found soon. One that turned us away will do so again.
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF_AFTER_REFUSAL: Duration = Duration::from_secs(4);
const SHORTEST_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const LONG_POLL_SECONDS: f64 = 5.0;
/// An instance that is stopping waits for its callers to hear of each step, so it is asked often.
const STOPPING_INTERVAL: Duration = Duration::from_millis(20);

/// Our storages broadcast the first. The others come from Tarantool itself.
const EVENT_KEYS: [&str; 3] = ["vshard.role", "box.status", "box.election"];

/// Upstream's storages change their role some time after Tarantool announces its own change,
/// so an event is followed by questions at pauses that grow from this.
const FIRST_FOLLOW_UP: Duration = Duration::from_millis(2);

/// The answer to `_call('info')`.
#[derive(Debug, Deserialize)]
pub struct Info {
    pub is_master: bool,
    pub name: Option<String>,
    health: Option<Health>,
    /// Only our storages give this. A peer without it is treated as upstream's.
    #[serde(default, deserialize_with = "if_ours")]
    pub extended: Option<Extended>,
}

#[derive(Debug, Deserialize)]
pub struct Extended {
    pub term: u64,
    pub bucket_count: u32,
    pub highest_bucket: Option<u32>,
    /// A storage is ours only if it tells this.
    is_taking_over: Option<bool>,
    pub switchover: Option<u64>,
    pub successor: Option<InstanceId>,
    pub life: Option<Life>,
    #[serde(default)]
    pub has_row_calls: bool,
    /// It would store the cluster's `bucket_count`, and has yet to.
    #[serde(default)]
    pub lacks_count: bool,
    /// It takes up the offer of this router's outline.
    #[serde(default)]
    wants_outline: bool,
}

fn if_ours<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Extended>, D::Error> {
    Ok(Option::<Extended>::deserialize(input)?.filter(|more| more.is_taking_over.is_some()))
}

#[derive(Debug, Deserialize)]
struct Health {
    master_upstream: Option<Replication>,
}

#[derive(Debug, Deserialize)]
struct Replication {
    status: Option<String>,
    lag: Option<f64>,
    idle: Option<f64>,
}

impl Info {
    pub fn is_taking_over(&self) -> bool {
        self.extended.as_ref().is_some_and(|more| more.is_taking_over == Some(true))
    }

    /// Seconds behind the master, if the instance told.
    pub fn lag(&self) -> Option<f64> {
        if self.is_master {
            return Some(0.0);
        }
        let Some(replication) = &self.health.as_ref()?.master_upstream else {
            return Some(f64::INFINITY);
        };
        match replication.status.as_deref() {
            Some("follow" | "sync") => replication.lag,
            _ => replication.idle,
        }
    }
}

pub enum Observation {
    Answered { info: Info, term: u64, asked_at: Instant, announces: bool },
    Lag(f64),
    Trouble(Trouble),
}

#[derive(Default)]
pub struct Prompts {
    /// Ask the instance now, if connected.
    pub ask: Notify,
    /// Cut the back-off short, if not.
    pub reconnect: Notify,
}

pub struct Monitor {
    pub watcher: Watcher,
    pub number: usize,
    pub endpoint: Endpoint,
    pub failover: Failover,
    /// The replicaset is auto, so changes of role must be noticed at once.
    pub is_searching: bool,
    pub prompts: Arc<Prompts>,
    pub replicaset: ReplicasetId,
    pub introduction: Arc<Introduction>,
    pub reports: mpsc::UnboundedSender<(usize, Observation)>,
}

pub fn connect_timeout(failover: &Failover) -> Duration {
    seconds(failover.ping_timeout).max(SHORTEST_CONNECT_TIMEOUT)
}

fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.75 + fastrand::f64() / 4.0)
}

impl Monitor {
    pub async fn run(self) {
        let (mut backoff, mut last_kind) = (FIRST_BACKOFF, None);
        loop {
            let started = Instant::now();
            let Err(trouble) = self.watch().await;
            let longest = match trouble.kind {
                TroubleKind::Unreachable | TroubleKind::Silent => LONGEST_BACKOFF,
                _ => LONGEST_BACKOFF_AFTER_REFUSAL,
            };
            // A new instance begins to listen a moment before it has created the user.
            let has_come_up = last_kind.replace(trouble.kind) == Some(TroubleKind::Unreachable)
                && trouble.kind == TroubleKind::Denied;
            self.report(Observation::Trouble(trouble));
            let starts_over = has_come_up || started.elapsed() > longest;
            backoff = if starts_over { FIRST_BACKOFF } else { backoff.min(longest) };
            sleep(FIRST_BACKOFF / 2).await;
            tokio::select! {
                () = sleep(jittered(backoff)) => {}
                () = self.prompts.reconnect.notified() => {}
            }
            backoff *= 2;
        }
    }

    fn report(&self, observation: Observation) {
        // The receiver goes only together with this task.
        _ = self.reports.send((self.number, observation));
    }

    fn interval(&self, is_told: bool) -> Duration {
        checks::pause(self.watcher, &self.failover, self.is_searching, is_told)
    }

    async fn watch(&self) -> Result<std::convert::Infallible, Trouble> {
        let connecting = Client::connect(&self.endpoint, &[feature::WATCHERS]);
        let mut client = within(connect_timeout(&self.failover), connecting).await?;
        if self.is_searching && client.has_watchers {
            for key in EVENT_KEYS {
                client.send(Request::Watch { key }).await?;
            }
        }
        let ping_timeout = seconds(self.failover.ping_timeout);
        let mut talk = Talk::new(client.has_watchers);
        loop {
            within(ping_timeout, talk.speak(self, &mut client)).await?;
            let wake_at = talk.question.map_or(talk.next_question, |(_, at)| at + ping_timeout);
            tokio::select! {
                biased;
                reply = client.next() => talk.hear(self, &reply?)?,
                // A prompt that comes during a question waits here, and gets one of its own.
                () = self.prompts.ask.notified(), if talk.question.is_none() => talk.ask_now(),
                () = sleep_until(wake_at) => {
                    if talk.question.is_some() {
                        return Err(silence(ping_timeout));
                    }
                }
            }
        }
    }
}

/// The state of one connection: what has been asked, and what is due.
struct Talk {
    has_watchers: bool,
    question: Option<(u64, Instant)>,
    next_question: Instant,
    follow_up: Option<Duration>,
    health_question: Option<u64>,
    next_health_question: Instant,
    long_poll: Option<u64>,
    /// A storage with no room to park the call told us to poll until then.
    next_long_poll: Instant,
    /// The last answer: whether it is master, and whether it is ours.
    known: Option<(bool, bool)>,
    was_taking_over: bool,
    is_stopping: bool,
    owes_outline: bool,
    election_term: u64,
    unacknowledged: Option<&'static str>,
}

pub fn info_args(option: &str, timeout: f64) -> Vec<Value> {
    let options = vec![(option.into(), true.into()), ("timeout".into(), timeout.into())];
    vec!["info".into(), Value::Map(options)]
}

impl Talk {
    fn new(has_watchers: bool) -> Self {
        let now = Instant::now();
        Self {
            has_watchers,
            question: None,
            next_question: now,
            follow_up: None,
            health_question: None,
            next_health_question: now,
            long_poll: None,
            next_long_poll: now,
            known: None,
            was_taking_over: false,
            is_stopping: false,
            owes_outline: false,
            election_term: 0,
            unacknowledged: None,
        }
    }

    fn ask_now(&mut self) {
        self.next_question = Instant::now();
    }

    /// Whether a change of its role would come as an event, or as the answer to a long poll.
    fn is_listening(&self) -> bool {
        let may_park = !self.is_stopping && Instant::now() >= self.next_long_poll;
        self.has_watchers || may_park && matches!(self.known, Some((_, true)))
    }

    async fn speak(&mut self, monitor: &Monitor, client: &mut Client) -> Result<(), Trouble> {
        let now = Instant::now();
        if let Some(key) = self.unacknowledged.take() {
            client.send(Request::Watch { key }).await?;
        }
        if self.question.is_some() {
            return Ok(());
        }
        // An instance that has refused the last question may not announce that it takes calls.
        let is_told = self.known.is_some() && (!monitor.is_searching || self.is_listening());
        let interval = monitor.interval(is_told);
        if now >= self.next_question {
            let pause = self.follow_up.take().filter(|pause| *pause < interval);
            self.follow_up = pause.map(|pause| pause * 3);
            self.next_question = now + pause.unwrap_or(interval);
            let mut args = info_args("extended", 0.0);
            if let Some(Value::Map(options)) = args.last_mut() {
                options
                    .extend(monitor.introduction.options(&monitor.replicaset, self.owes_outline));
            }
            self.question = Some((client.send_call(SERVICE, args).await?, now));
            return Ok(());
        }
        let needs_long_poll = monitor.is_searching
            && !self.has_watchers
            && self.long_poll.is_none()
            && !self.is_stopping;
        match self.known {
            Some((is_master, true)) if needs_long_poll && now >= self.next_long_poll => {
                let mut args = vec!["role_wait".into(), is_master.into(), LONG_POLL_SECONDS.into()];
                args.push(self.was_taking_over.into());
                self.long_poll = Some(client.send_call(SERVICE, args).await?);
            }
            // Upstream's replica withholds its role while it looks for its master to measure
            // the lag, so that is a separate question.
            Some((false, false))
                if self.health_question.is_none() && now >= self.next_health_question =>
            {
                self.next_health_question = now + interval / 2;
                let args = info_args("with_health", 1.0);
                self.health_question = Some(client.send_call(SERVICE, args).await?);
            }
            _ => {}
        }
        Ok(())
    }

    fn hear(&mut self, monitor: &Monitor, reply: &Reply) -> Result<(), Trouble> {
        if reply.kind == kind::EVENT {
            self.hear_event(reply);
        } else if let Some((_, asked_at)) = self.question.take_if(|(sync, _)| *sync == reply.sync) {
            self.hear_answer(monitor, reply, asked_at)?;
        } else if self.health_question.take_if(|sync| *sync == reply.sync).is_some() {
            if let Some(lag) = first_result::<Info>(reply).ok().and_then(|info| info.lag()) {
                monitor.report(Observation::Lag(lag));
            }
        } else if self.long_poll.take_if(|sync| *sync == reply.sync).is_some() {
            match first_result::<String>(reply).as_deref() {
                Ok("changed" | "stopping") => self.ask_now(),
                Ok("unchanged") => {}
                _ => {
                    self.next_long_poll = Instant::now() + monitor.interval(false);
                    self.next_question = self.next_question.min(self.next_long_poll);
                }
            }
        }
        Ok(())
    }

    fn hear_event(&mut self, event: &Reply) {
        #[derive(Deserialize)]
        struct Election {
            term: u64,
        }
        let name = event.text(key::EVENT_KEY);
        self.unacknowledged = EVENT_KEYS.into_iter().find(|key| Some(key.as_bytes()) == name);
        if self.unacknowledged == Some("box.election")
            && let Some(data) = event.field(key::EVENT_DATA).filter(|data| data.len() < 256)
            && let Ok(Election { term }) = rmp_serde::from_slice(data)
        {
            self.election_term = term;
        }
        match self.known {
            // Its own event follows, once its role has.
            Some((_, true)) if self.unacknowledged == Some("box.status") => return,
            Some((_, false)) => self.follow_up = Some(FIRST_FOLLOW_UP),
            _ => {}
        }
        self.ask_now();
    }

    fn hear_answer(
        &mut self,
        monitor: &Monitor,
        reply: &Reply,
        asked_at: Instant,
    ) -> Result<(), Trouble> {
        match first_result::<Info>(reply) {
            Ok(info) => {
                check_name(&monitor.endpoint, info.name.as_deref())?;
                self.known = Some((info.is_master, info.extended.is_some()));
                self.was_taking_over = info.is_taking_over();
                let life = info.extended.as_ref().and_then(|more| more.life);
                self.is_stopping = life.is_some_and(|life| life != Life::Running);
                if self.is_stopping {
                    self.next_question = self.next_question.min(Instant::now() + STOPPING_INTERVAL);
                }
                let is_wanted = info.extended.as_ref().is_some_and(|more| more.wants_outline);
                if is_wanted && !self.owes_outline {
                    self.ask_now();
                }
                self.owes_outline = is_wanted;
                if let Some(lag) = info.lag() {
                    monitor.report(Observation::Lag(lag));
                }
                let term = info.extended.as_ref().map_or(self.election_term, |more| more.term);
                let announces = info.extended.is_some() && self.is_listening();
                monitor.report(Observation::Answered { info, term, asked_at, announces });
            }
            Err(trouble) if trouble.kind == TroubleKind::Disabled => {
                // A storage that is starting up takes calls a moment later.
                if self.known.take().is_some() || self.follow_up.is_none() {
                    self.follow_up = Some(FIRST_BACKOFF);
                    self.next_question = self.next_question.min(Instant::now() + LONGEST_BACKOFF);
                }
                monitor.report(Observation::Trouble(trouble));
            }
            Err(trouble) => return Err(trouble),
        }
        Ok(())
    }
}
