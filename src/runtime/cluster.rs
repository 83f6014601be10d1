//! The host's handle on the runtime, one for each router and storage. No method blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};

use super::client::{Client, within};
use super::introduction::Introduction;
use super::mailbox::{Mailbox, News, Opened, Verdict};
use super::monitor::connect_timeout;
use super::replicaset::{Controls, Spec, Watch};
use super::survey::{survey, top};
use crate::config::{Config, Endpoint, ReplicasetId};
use crate::routing::checks::Watcher;
use crate::routing::view::ReplicasetView;
use crate::status::top::Query;

struct Running {
    spec: Spec,
    controls: Arc<Controls>,
    task: AbortHandle,
}

/// What the host has asked for under a ticket.
#[derive(Clone)]
enum Errand {
    Connect(Endpoint),
    Survey(Duration),
    Top(Query, Duration),
}

pub struct Cluster {
    watcher: Watcher,
    config: Arc<Config>,
    /// Optional parts of the protocol that the host can decode.
    features: Vec<u8>,
    mailbox: Arc<Mailbox>,
    /// A router's.
    name: Option<String>,
    introduction: Arc<Introduction>,
    watches: BTreeMap<ReplicasetId, Running>,
    connecting: JoinSet<()>,
    /// By ticket, until the host takes the outcome.
    errands: BTreeMap<u64, Errand>,
    last_serial: u64,
    pid: u32,
}

impl Cluster {
    /// Watches nothing until [`Self::watch`] is called.
    pub fn new(watcher: Watcher, config: Arc<Config>, features: Vec<u8>) -> io::Result<Self> {
        Ok(Self {
            watcher,
            config,
            features,
            mailbox: Arc::new(Mailbox::new()?),
            name: None,
            introduction: Arc::default(),
            watches: BTreeMap::new(),
            connecting: JoinSet::new(),
            errands: BTreeMap::new(),
            last_serial: 0,
            pid: std::process::id(),
        })
    }

    /// Readable while [`Self::take_news`] has something.
    pub fn descriptor(&self) -> RawFd {
        self.mailbox.descriptor()
    }

    pub fn take_news(&mut self) -> io::Result<News> {
        self.survive_fork()?;
        while self.connecting.try_join_next().is_some() {}
        let news = self.mailbox.take();
        let connections = news.connections.iter().map(|(ticket, _)| ticket);
        for ticket in connections.chain(news.statuses.iter().map(|(ticket, _)| ticket)) {
            self.errands.remove(ticket);
        }
        Ok(news)
    }

    /// After a fork the tasks belong to a thread that is gone, so each begins again.
    fn survive_fork(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.pid, std::process::id()) == self.pid {
            return Ok(());
        }
        std::mem::forget(std::mem::take(&mut self.connecting));
        let mailbox = Arc::new(self.mailbox.after_fork());
        std::mem::forget(std::mem::replace(&mut self.mailbox, mailbox));
        std::mem::forget(std::mem::take(&mut self.introduction));
        self.name.iter().for_each(|name| _ = self.introduction.set(name, &self.config));
        let orphans = std::mem::take(&mut self.watches);
        let ids: Vec<_> = orphans.keys().cloned().collect();
        std::mem::forget(orphans);
        ids.iter().try_for_each(|id| self.watch(id))?;
        self.errands.clone().into_iter().try_for_each(|(ticket, errand)| self.run(ticket, errand))
    }

    /// Watches follow at once. Returns the instances, by replicaset, that are no longer reached
    /// in the same way, so that the host gives up its connections to them.
    pub fn reconfigure(&mut self, config: Arc<Config>) -> io::Result<BTreeSet<(String, String)>> {
        let old = std::mem::replace(&mut self.config, config);
        let mut changed = BTreeSet::new();
        for (replicaset_id, replicaset) in &old.sharding {
            let successor = self.config.sharding.get(replicaset_id);
            for (id, instance) in &replicaset.instances {
                let successor = successor.and_then(|replicaset| replicaset.instances.get(id));
                if successor.is_none_or(|successor| successor.endpoint != instance.endpoint) {
                    changed.insert((replicaset_id.as_str().to_owned(), id.as_str().to_owned()));
                }
            }
        }
        let ids: Vec<_> = self.watches.keys().cloned().collect();
        ids.iter().try_for_each(|id| self.watch(id))?;
        Ok(changed)
    }

    /// Has the storages list this process as a router of that name, with that config.
    pub fn introduce(&mut self, name: String, config: &Config) -> io::Result<()> {
        self.survive_fork()?;
        if self.introduction.set(self.name.insert(name), config) {
            self.watches.keys().for_each(|id| self.recheck(id.as_str(), false));
        }
        Ok(())
    }

    /// Starts watching a replicaset, or brings its watch in line with the config.
    pub fn watch(&mut self, id: &ReplicasetId) -> io::Result<()> {
        self.survive_fork()?;
        let Some(replicaset) = self.config.sharding.get(id) else {
            self.unwatch(id);
            return Ok(());
        };
        let spec = Spec::new(&self.config, replicaset);
        if self.watches.get(id).is_some_and(|running| running.spec == spec) {
            return Ok(());
        }
        let runtime = super::handle()?;
        let inherited = self.stop_watch(id).map(|(old, mut view)| {
            let endpoint =
                |spec: &Spec, id: &str| Some(spec.members[spec.number_of(id)?].1.clone());
            let is_same = |id: &str| endpoint(&old, id) == endpoint(&spec, id);
            view.instances.retain(|(id, _)| is_same(id.as_str()));
            view.master.take_if(|id| !is_same(id.as_str()));
            view
        });
        let inherited = inherited.unwrap_or_default();
        self.last_serial += 1;
        self.mailbox.admit(id, self.last_serial, inherited.clone());
        let controls = Arc::new(Controls {
            wakeup: Default::default(),
            reconnects: Default::default(),
            timeouts: spec.members.iter().map(|_| Default::default()).collect(),
        });
        let watch = Watch {
            watcher: self.watcher,
            id: id.clone(),
            serial: self.last_serial,
            spec: spec.clone(),
            controls: controls.clone(),
            mailbox: self.mailbox.clone(),
            introduction: self.introduction.clone(),
        };
        let task = runtime.spawn(watch.supervise(inherited)).abort_handle();
        self.watches.insert(id.clone(), Running { spec, controls, task });
        Ok(())
    }

    fn stop_watch(&mut self, id: &ReplicasetId) -> Option<(Spec, ReplicasetView)> {
        let running = self.watches.remove(id)?;
        running.task.abort();
        Some((running.spec, self.mailbox.dismiss(id)?))
    }

    pub fn unwatch(&mut self, id: &ReplicasetId) {
        self.stop_watch(id);
    }

    /// Asks every instance of a replicaset now. `reconnects` also cuts back-offs short.
    pub fn recheck(&self, id: &str, reconnects: bool) {
        if let Some(running) = self.watches.get(id) {
            running.controls.reconnects.fetch_or(reconnects, Relaxed);
            running.controls.wakeup.notify_one();
        }
    }

    /// Counts a call that an instance did not answer in time.
    pub fn note_timeout(&self, replicaset: &str, instance: &str) {
        if let Some(running) = self.watches.get(replicaset)
            && let Some(number) = running.spec.number_of(instance)
        {
            running.controls.timeouts[number].fetch_add(1, Relaxed);
        }
    }

    /// Opens a connection for the host. It arrives in the news under the returned ticket.
    pub fn connect(&mut self, replicaset: &str, instance: &str) -> io::Result<u64> {
        let found = self.config.sharding.get(replicaset).and_then(|r| r.instances.get(instance));
        let endpoint = found.ok_or(io::Error::other("is not in the config"))?.endpoint.clone();
        self.take_on(Errand::Connect(endpoint))
    }

    /// Surveys the cluster. Its status arrives in the news under the returned ticket.
    pub fn survey(&mut self, timeout: Duration) -> io::Result<u64> {
        self.take_on(Errand::Survey(timeout))
    }

    /// The same for a ranking of the buckets.
    pub fn top(&mut self, query: Query, timeout: Duration) -> io::Result<u64> {
        self.take_on(Errand::Top(query, timeout))
    }

    fn take_on(&mut self, errand: Errand) -> io::Result<u64> {
        self.survive_fork()?;
        self.last_serial += 1;
        self.run(self.last_serial, errand.clone())?;
        self.errands.insert(self.last_serial, errand);
        Ok(self.last_serial)
    }

    fn run(&mut self, ticket: u64, errand: Errand) -> io::Result<()> {
        let (config, features) = (self.config.clone(), self.features.clone());
        let mailbox = self.mailbox.clone();
        let work = async move {
            match errand {
                Errand::Connect(endpoint) => {
                    let connecting = Client::connect_verified(&endpoint, &features);
                    let client = within(connect_timeout(&config.failover), connecting).await;
                    let opened = client.and_then(|client| {
                        let Client { has_watchers, takes_tuples, .. } = client;
                        Ok(Opened { has_watchers, takes_tuples, socket: client.into_socket()? })
                    });
                    mailbox.post_connection(ticket, opened);
                }
                Errand::Survey(timeout) => {
                    let survey = survey(&config, timeout).await;
                    let status = crate::status::assess(&config, &survey);
                    mailbox.post_status(ticket, Verdict::Status(Box::new(status)));
                }
                Errand::Top(query, timeout) => {
                    mailbox.post_status(ticket, Verdict::Top(top(&config, query, timeout).await));
                }
            }
        };
        self.connecting.spawn_on(work, &super::handle()?);
        Ok(())
    }

    /// Ends every task, and wakes whoever waits on the descriptor.
    pub fn stop(&mut self) {
        self.errands.clear();
        if self.pid != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.watches));
            // With nothing left to begin again, it cannot fail.
            _ = self.survive_fork();
        }
        while let Some(id) = self.watches.keys().next().cloned() {
            self.unwatch(&id);
        }
        self.connecting.abort_all();
        self.mailbox.ring();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop();
    }
}
