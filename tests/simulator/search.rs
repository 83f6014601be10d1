//! How a router or a storage follows masters: a model of the monitors feeds the production
//! [`MasterSearch`]. To keep a run cheap, a question whose answer cannot be news is left out.

use std::time::Duration;

use vshard::protocol::wire::Life;
use vshard::routing::checks::{self, Watcher};
use vshard::routing::search::{MasterSearch, Role};
use vshard::routing::view::LastWord;
use vshard::storage::host::{Loss, RoleState};

use crate::process::Process;
use crate::scheduler::{HostId, TICK, Time};
use crate::world::{SEATS, World, trace};

#[derive(Clone, Copy, PartialEq)]
enum Finding {
    Answer(Role, Life),
    Silence,
    Refusal,
}

impl Finding {
    fn role(self) -> Option<Role> {
        if let Self::Answer(role, _) = self { Some(role) } else { None }
    }
}

#[derive(Clone, Copy, Default)]
struct Monitor {
    /// Absent before the first attempt has ended.
    last: Option<Finding>,
    last_word: Option<LastWord>,
    is_asking: bool,
    is_prompted: bool,
}

pub struct Watch {
    members: Vec<HostId>,
    search: MasterSearch,
    monitors: [Monitor; SEATS],
    checked_at: Time,
}

impl Watch {
    fn master(&self) -> Option<HostId> {
        self.search.master().map(|number| self.members[number])
    }

    /// A master that is challenged must confirm by then.
    fn challenge(&self) -> Option<Duration> {
        let roles = self.monitors.iter().filter_map(|monitor| monitor.last?.role());
        let claims = roles.filter(|role| role.is_master || role.is_taking_over).count();
        self.search.deadline().filter(|_| claims > 1 || self.search.master().is_some())
    }
}

impl World {
    /// What a watcher would find, once its question has got through.
    fn finding(&self, watcher: HostId, host: HostId) -> Finding {
        let Some(process) = self.process(host).filter(|_| !self.refuses(watcher, host)) else {
            return Finding::Refusal;
        };
        let RoleState { says_master, is_taking_over, life, .. } = process.role_state.get();
        let term = self.database(host).term;
        Finding::Answer(Role { is_master: says_master, is_taking_over, term }, life)
    }

    /// Something has happened to an instance. Those who watch it find out at once, or if `is_quiet`
    /// at their next check.
    pub fn announce(&self, host: HostId, is_quiet: bool) {
        if self.now() == 0.0 {
            return;
        }
        let watchers = self.groups[host / SEATS].watchers.borrow().clone();
        for watcher in watchers.into_iter().filter_map(|watcher| self.process(watcher)) {
            if is_quiet || self.misfortune(self.faults.slow_percent) {
                let check_at = self.now() + self.up_to(watcher.check_pause(host / SEATS));
                watcher.spawn_at(check_at, async move |watcher| watcher.prompt(host, false));
            } else {
                watcher.prompt(host, false);
            }
        }
    }
}

impl Process {
    /// Between two checks of a replicaset's instances that nothing prompts.
    pub fn check_pause(&self, r: usize) -> Time {
        let (edition, is_router) = (self.edition(), self.id >= self.world.routers().start);
        let watcher = if is_router { Watcher::Router } else { Watcher::Storage };
        let is_searching = edition.fixed_masters[r].is_none();
        checks::pause(watcher, &edition.config.failover, is_searching, true).as_secs_f64()
    }

    /// A storage checks a replicaset as often as a router does while it is using it.
    pub fn note_use(&self, r: usize) {
        let (now, interval) = (self.now(), self.edition().config.failover.interval);
        let mut watches = self.watches.borrow_mut();
        if let Some(watch) = watches.get_mut(&r).filter(|it| now >= it.checked_at + interval) {
            watch.checked_at = now;
            drop(watches);
            self.search_again(r);
        }
    }

    /// Asking starts the search.
    pub fn master(&self, r: usize) -> Option<HostId> {
        self.edition.borrow().fixed_masters[r].or_else(|| {
            self.demand(r);
            self.watches.borrow().get(&r)?.master()
        })
    }

    pub fn has_lost(&self, host: HostId) -> bool {
        self.with_monitor(host, |monitor| monitor.last)
            .flatten()
            .is_some_and(|it| it.role().is_none())
    }

    pub fn loss_of(&self, host: HostId) -> Option<Loss> {
        let monitor =
            self.with_monitor(host, |monitor| *monitor).filter(|_| self.has_lost(host))?;
        Some(Loss {
            is_refused: monitor.last == Some(Finding::Refusal),
            last_word: monitor.last_word?,
        })
    }

    /// Watches a replicaset, as the config has it now.
    pub fn demand(&self, r: usize) {
        let (members, mut watches) = (&self.edition().members[r], self.watches.borrow_mut());
        if members.is_empty() {
            return drop(watches.remove(&r));
        } else if watches.get(&r).is_some_and(|watch| watch.members == *members) {
            return;
        }
        let known = watches.get(&r).and_then(Watch::master);
        let master = members.iter().position(|member| Some(*member) == known);
        let search = MasterSearch::new(members.len(), master, Duration::from_secs_f64(self.now()));
        let mut watch = Watch {
            members: members.clone(),
            search,
            monitors: Default::default(),
            checked_at: self.now(),
        };
        // A run begins with a cluster that has been up for a while.
        for (number, &host) in members.iter().enumerate().filter(|_| self.now() == 0.0) {
            let is_master = self.world.leader(r) == host;
            let role =
                Role { is_master, is_taking_over: false, term: self.world.database(host).term };
            watch.search.answered(number, role, Duration::ZERO, Duration::ZERO);
            let monitor = &mut watch.monitors[host % SEATS];
            monitor.last = Some(Finding::Answer(role, Life::Running));
            monitor.last_word = Some(LastWord { term: role.term, life: Life::Running });
        }
        watches.insert(r, watch);
        drop(watches);
        let mut watchers = self.world.groups[r].watchers.borrow_mut();
        if !watchers.contains(&self.id) {
            watchers.push(self.id);
        }
        members.iter().filter(|_| self.now() > 0.0).for_each(|&host| self.prompt(host, false));
    }

    pub fn search_again(&self, r: usize) {
        self.feed(r, MasterSearch::start_round);
    }

    fn with_monitor<T>(&self, host: HostId, job: impl FnOnce(&mut Monitor) -> T) -> Option<T> {
        let mut watches = self.watches.borrow_mut();
        let watch = watches.get_mut(&(host / SEATS)).filter(|w| w.members.contains(&host))?;
        Some(job(&mut watch.monitors[host % SEATS]))
    }

    /// Has the monitor of an instance ask it now.
    pub fn prompt(&self, host: HostId, is_challenged: bool) {
        let world = &self.world;
        // A refusal comes from the network, or from the instance's machine.
        let answers_at = if world.is_rejected(self.id, host) {
            self.now()
        } else {
            world.answers_at(self.id, host)
        };
        let expected =
            if answers_at <= self.now() { world.finding(self.id, host) } else { Finding::Silence };
        let should_start = self.with_monitor(host, |monitor| {
            monitor.is_prompted = monitor.is_asking;
            let may_be_news = is_challenged || monitor.last != Some(expected);
            may_be_news && !std::mem::replace(&mut monitor.is_asking, true)
        });
        if should_start == Some(true) {
            let asked_at = self.now();
            let deadline = asked_at + self.edition().config.failover.ping_timeout;
            self.spawn_at((answers_at + world.delay()).min(deadline), async move |watcher| {
                let finding = Some(watcher.world.finding(watcher.id, host));
                let finding =
                    finding.filter(|_| watcher.now() < deadline).unwrap_or(Finding::Silence);
                if finding.role().is_some() && watcher.world.chance(30) {
                    watcher.sleep(watcher.world.delay()).await;
                }
                watcher.observe(host, finding, asked_at);
            });
        }
    }

    fn observe(&self, host: HostId, finding: Finding, asked_at: Time) {
        let note = |monitor: &mut Monitor| {
            let last_word = match finding {
                Finding::Answer(Role { term, .. }, life) => Some(LastWord { term, life }),
                _ => monitor.last_word,
            };
            std::mem::replace(
                monitor,
                Monitor { last: Some(finding), last_word, ..Monitor::default() },
            )
        };
        let Some(was) = self.with_monitor(host, note) else { return };
        let r = host / SEATS;
        if let Some(peer) = self.world.process(host).filter(|_| finding.role().is_some())
            && r == self.replicaset()
        {
            self.open_connection(&peer);
        }
        let number = self.watches.borrow()[&r].members.partition_point(|&other| other < host);
        self.feed(r, |search, now| match finding.role() {
            Some(role) => search.answered(number, role, Duration::from_secs_f64(asked_at), now),
            None => search.lost(number, now),
        });
        self.world.storage(self.id).inspect(|storage| storage.election.note_news());
        let is_challenged = self.watches.borrow().get(&r).and_then(Watch::challenge).is_some();
        self.prompt(host, is_challenged && was.is_prompted);
    }

    /// Gives the search an event, and does what it asks for.
    fn feed(&self, r: usize, event: impl FnOnce(&mut MasterSearch, Duration)) {
        let mut watches = self.watches.borrow_mut();
        let Some(watch) = watches.get_mut(&r) else { return };
        let (before, old_challenge) = (watch.master(), watch.challenge());
        event(&mut watch.search, Duration::from_secs_f64(self.now()));
        let (master, challenge) = (watch.master(), watch.challenge());
        let questions = watch.search.take_questions().into_iter();
        let questions: Vec<_> = questions.map(|number| watch.members[number]).collect();
        drop(watches);
        for host in questions {
            self.prompt(host, challenge.is_some() || before != master && before == Some(host));
        }
        if let Some(deadline) = challenge.filter(|_| challenge != old_challenge) {
            let tick = async move |watcher: Process| watcher.feed(r, MasterSearch::tick);
            self.spawn_at(deadline.as_secs_f64() + TICK, tick);
        }
        self.news.announce();
        if master != before && self.edition().fixed_masters[r].is_none() {
            trace!(self.world, "  host {} takes {master:?} for master of r{r}", self.id);
            self.world.storage(self.id).inspect(|storage| storage.reconcile());
        }
    }
}
