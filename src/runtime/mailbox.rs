//! Carries news from the runtime to the host, and makes a descriptor readable while there is any.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use super::lock;
use super::socket::Socket;
use crate::config::ReplicasetId;
use crate::routing::view::{ReplicasetView, Trouble};
use crate::status::ClusterStatus;
use crate::status::top::Top;

/// A connection that the host asked for, ready for calls.
pub struct Opened {
    pub socket: Socket,
    pub has_watchers: bool,
    pub takes_tuples: bool,
}

/// What came of asking every instance.
#[derive(serde::Serialize)]
#[serde(untagged)]
pub enum Verdict {
    Status(Box<ClusterStatus>),
    Top(Top),
}

#[derive(Default)]
pub struct News {
    /// The latest view of each replicaset that changed.
    pub views: BTreeMap<ReplicasetId, ReplicasetView>,
    /// By the ticket that the host got when it asked.
    pub connections: Vec<(u64, Result<Opened, Trouble>)>,
    /// By ticket too.
    pub statuses: Vec<(u64, Verdict)>,
    /// Tasks that panicked and were started again.
    pub crashes: Vec<String>,
}

#[derive(Default)]
struct Contents {
    news: News,
    has_rung: bool,
    /// The watch whose views count, for each replicaset, and the last view that it posted.
    watches: HashMap<ReplicasetId, (u64, ReplicasetView)>,
}

pub struct Mailbox {
    contents: Mutex<Contents>,
    bell: Arc<UnixStream>,
    ear: Arc<UnixStream>,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let (bell, ear) = UnixStream::pair()?;
        ear.set_nonblocking(true)?;
        Ok(Self { contents: Mutex::default(), bell: bell.into(), ear: ear.into() })
    }

    /// An empty one with the same descriptor. This one's lock may be held by a thread that the
    /// fork has left behind.
    pub fn after_fork(&self) -> Self {
        // At most one byte is there.
        _ = (&*self.ear).read(&mut [0]);
        Self { contents: Mutex::default(), bell: self.bell.clone(), ear: self.ear.clone() }
    }

    pub fn descriptor(&self) -> RawFd {
        self.ear.as_raw_fd()
    }

    /// Makes the descriptor readable, after `change` if it returns true.
    fn post(&self, change: impl FnOnce(&mut Contents) -> bool) {
        let mut contents = lock(&self.contents);
        if change(&mut contents) && !contents.has_rung {
            contents.has_rung = (&*self.bell).write(&[1]).is_ok();
        }
    }

    pub fn ring(&self) {
        self.post(|_| true);
    }

    pub fn post_view(&self, id: &ReplicasetId, serial: u64, view: ReplicasetView) {
        self.post(|contents| match contents.watches.get_mut(id) {
            Some((current, last)) if *current == serial => {
                last.clone_from(&view);
                contents.news.views.insert(id.clone(), view);
                true
            }
            _ => false,
        });
    }

    pub fn post_connection(&self, ticket: u64, result: Result<Opened, Trouble>) {
        self.post(|contents| {
            contents.news.connections.push((ticket, result));
            true
        });
    }

    pub fn post_status(&self, ticket: u64, status: Verdict) {
        self.post(|contents| {
            contents.news.statuses.push((ticket, status));
            true
        });
    }

    pub fn post_crash(&self, text: String) {
        self.post(|contents| {
            contents.news.crashes = vec![text];
            true
        });
    }

    /// From now on only views with this serial count for the replicaset.
    pub fn admit(&self, id: &ReplicasetId, serial: u64, first: ReplicasetView) {
        lock(&self.contents).watches.insert(id.clone(), (serial, first));
    }

    /// From now on no views count for the replicaset. Returns the last one.
    pub fn dismiss(&self, id: &ReplicasetId) -> Option<ReplicasetView> {
        let mut contents = lock(&self.contents);
        contents.news.views.remove(id);
        contents.watches.remove(id).map(|(_, last)| last)
    }

    pub fn take(&self) -> News {
        let mut contents = lock(&self.contents);
        if std::mem::take(&mut contents.has_rung) {
            // One byte was written, and the socket pair cannot fail while both ends are here.
            _ = (&*self.ear).read(&mut [0]);
        }
        std::mem::take(&mut contents.news)
    }
}
