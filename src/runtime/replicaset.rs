//! Watches one replicaset: runs its monitors, feeds the master search, and publishes views.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::introduction::Introduction;
use super::mailbox::Mailbox;
use super::monitor::{Monitor, Observation, Prompts};
use crate::config::{Config, Endpoint, Failover, InstanceId, MasterMode, Replicaset, ReplicasetId};
use crate::routing::checks::Watcher;
use crate::routing::search::{MasterSearch, Role};
use crate::routing::view::{InstanceView, LastWord, ReplicasetView, TroubleKind};

const RESTART_PAUSE: Duration = Duration::from_millis(200);

/// The part of a config that a watch depends on. A watch outlives changes to the rest.
#[derive(Clone, PartialEq)]
pub struct Spec {
    pub members: Vec<(InstanceId, Endpoint, f64)>,
    master: MasterMode,
    failover: Failover,
}

impl Spec {
    pub fn new(config: &Config, replicaset: &Replicaset) -> Self {
        let members = replicaset.instances.iter();
        Self {
            members: members.map(|(id, i)| (id.clone(), i.endpoint.clone(), i.distance)).collect(),
            master: replicaset.master.clone(),
            failover: config.failover,
        }
    }

    pub fn number_of(&self, id: &str) -> Option<usize> {
        self.members.iter().position(|(member, ..)| member.as_str() == id)
    }
}

/// How the host prompts a watch. Prompts coalesce, and none is lost.
pub struct Controls {
    pub wakeup: Notify,
    pub reconnects: AtomicBool,
    /// For each instance, the calls that timed out since it last answered.
    pub timeouts: Vec<AtomicU32>,
}

#[derive(Clone)]
pub struct Watch {
    pub watcher: Watcher,
    pub id: ReplicasetId,
    /// Tells this watch's views from those of the one that it replaced.
    pub serial: u64,
    pub spec: Spec,
    pub controls: Arc<Controls>,
    pub mailbox: Arc<Mailbox>,
    pub introduction: Arc<Introduction>,
}

impl Watch {
    /// Runs until it is aborted. A panic inside is reported, and the watch starts over.
    pub async fn supervise(self, mut inherited: ReplicasetView) {
        loop {
            let mut task = JoinSet::new();
            task.spawn(self.clone().run(std::mem::take(&mut inherited)));
            if let Some(Err(error)) = task.join_next().await {
                self.mailbox.post_crash(format!("watching replicaset {}: {error}", self.id));
            }
            sleep(RESTART_PAUSE).await;
        }
    }

    /// `inherited` holds what is still true from the watch that this one replaces.
    async fn run(self, inherited: ReplicasetView) {
        let is_searching = self.spec.master == MasterMode::Auto;
        let (reports, mut observations) = mpsc::unbounded_channel();
        let mut monitors = JoinSet::new();
        let (mut prompts, mut instances) = (Vec::new(), Vec::new());
        for (number, (id, endpoint, _)) in self.spec.members.iter().enumerate() {
            let known = inherited.instances.iter().find(|(known, _)| known == id);
            instances.push(known.map(|(_, view)| view.clone()).unwrap_or_default());
            prompts.push(Arc::new(Prompts::default()));
            let monitor = Monitor {
                watcher: self.watcher,
                number,
                endpoint: endpoint.clone(),
                failover: self.spec.failover,
                is_searching,
                prompts: prompts[number].clone(),
                replicaset: self.id.clone(),
                introduction: self.introduction.clone(),
                reports: reports.clone(),
            };
            monitors.spawn(monitor.run());
        }

        let origin = Instant::now();
        let master = inherited.master.and_then(|id| self.spec.number_of(id.as_str()));
        let mut search = MasterSearch::new(instances.len(), master, Duration::ZERO);
        let mut published = None;
        loop {
            let view = self.view(&search, &instances);
            if published.as_ref() != Some(&view) {
                self.mailbox.post_view(&self.id, self.serial, view.clone());
                published = Some(view);
            }
            let deadline = search.deadline().filter(|_| is_searching);
            tokio::select! {
                // An answer that has arrived counts before a deadline that passed meanwhile.
                biased;
                Some((number, observation)) = observations.recv() => {
                    self.observe(number, observation, &mut instances[number], &mut search, origin);
                }
                () = self.controls.wakeup.notified() => {
                    search.start_round(origin.elapsed());
                    let reconnects = self.controls.reconnects.swap(false, Relaxed);
                    for prompts in &prompts {
                        prompts.ask.notify_one();
                        if reconnects {
                            prompts.reconnect.notify_waiters();
                        }
                    }
                    search.take_questions();
                }
                () = sleep_until(origin + deadline.unwrap_or_default()), if deadline.is_some() => {
                    search.tick(origin.elapsed());
                }
                Some(Err(error)) = monitors.join_next() => {
                    std::panic::resume_unwind(error.into_panic());
                }
            }
            for number in search.take_questions().into_iter().filter(|_| is_searching) {
                prompts[number].ask.notify_one();
            }
        }
    }

    fn observe(
        &self,
        number: usize,
        observation: Observation,
        instance: &mut InstanceView,
        search: &mut MasterSearch,
        origin: Instant,
    ) {
        match observation {
            Observation::Lag(lag) => {
                instance.is_lagging = lag > self.spec.failover.replica_lag_limit
            }
            Observation::Answered { info, term, asked_at, announces } => {
                search.set_announces(number, announces);
                self.controls.timeouts[number].store(0, Relaxed);
                let is_taking_over = info.is_taking_over();
                let life = info.extended.as_ref().and_then(|more| more.life);
                *instance = InstanceView {
                    life,
                    last_word: life.map(|life| LastWord { term, life }),
                    is_connected: true,
                    is_master: info.is_master,
                    is_taking_over,
                    switchover: info.extended.as_ref().and_then(|more| more.switchover),
                    successor: info.extended.as_ref().and_then(|more| more.successor.clone()),
                    is_ours: info.extended.is_some(),
                    has_row_calls: info.extended.as_ref().is_some_and(|more| more.has_row_calls),
                    lacks_count: info.extended.as_ref().is_some_and(|more| more.lacks_count),
                    is_lagging: instance.is_lagging,
                    bucket_count: info.extended.as_ref().map(|more| more.bucket_count),
                    highest_bucket: info.extended.and_then(|more| more.highest_bucket),
                    ..InstanceView::default()
                };
                let role = Role { is_master: info.is_master, is_taking_over, term };
                search.answered(number, role, asked_at - origin, origin.elapsed());
            }
            // A disabled master stays master, so that callers learn why it refuses them.
            // It cannot confirm, so it loses to any challenger.
            Observation::Trouble(trouble) if trouble.kind == TroubleKind::Disabled => {
                search.set_announces(number, false);
                instance.is_connected = true;
                instance.trouble = Some(trouble);
            }
            Observation::Trouble(trouble) => {
                let (trouble, last_word) = (Some(trouble), instance.last_word);
                *instance = InstanceView { trouble, last_word, ..InstanceView::default() };
                search.lost(number, origin.elapsed());
            }
        }
    }

    fn view(&self, search: &MasterSearch, instances: &[InstanceView]) -> ReplicasetView {
        let id_of = |number: usize| self.spec.members[number].0.clone();
        let (master, rivals) = match &self.spec.master {
            MasterMode::Fixed(master) => (master.clone(), Vec::new()),
            MasterMode::Auto => (search.master().map(id_of), search.rivals().map(id_of).collect()),
        };
        let members = self.spec.members.iter().zip(instances).zip(&self.controls.timeouts);
        let members = members.map(|(((id, _, distance), instance), timeouts)| {
            let is_slow = timeouts.load(Relaxed) >= self.spec.failover.sequential_fail_count;
            (id.clone(), InstanceView { is_slow, ..instance.clone() }, *distance)
        });
        ReplicasetView::new(master, rivals, members.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_whose_monitor_panics_is_reported_and_starts_over() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let instance = serde_json::json!({ "uri": listener.local_addr().unwrap().to_string() });
        let table = serde_json::json!({
            "identification_mode": "name_as_key",
            "sharding": { "a": { "master": "auto", "replicas": { "a1": instance } } },
        });
        let config = crate::config::parse(&serde_json::from_value(table).unwrap()).unwrap().config;
        let (id, replicaset) = config.sharding.iter().next().unwrap();
        let mailbox = Arc::new(Mailbox::new().unwrap());
        let watch = Watch {
            watcher: Watcher::Router,
            id: id.clone(),
            serial: 1,
            introduction: Arc::default(),
            spec: Spec::new(&config, replicaset),
            controls: Arc::new(Controls {
                wakeup: Notify::new(),
                reconnects: AtomicBool::new(false),
                timeouts: vec![AtomicU32::new(0)],
            }),
            mailbox: mailbox.clone(),
        };
        // Tokio panics when a socket is made in a runtime that has no I/O driver.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.spawn(watch.supervise(ReplicasetView::default()));
        let mut crashes = Vec::new();
        let two_crashes = async {
            while crashes.len() < 2 {
                sleep(Duration::from_millis(10)).await;
                crashes.extend(mailbox.take().crashes);
            }
        };
        runtime
            .block_on(async { tokio::time::timeout(Duration::from_secs(30), two_crashes).await })
            .unwrap();
        assert!(crashes[1].starts_with("watching replicaset a:"), "{crashes:?}");
        assert!(crashes[1].contains("panicked"), "{crashes:?}");
    }
}
