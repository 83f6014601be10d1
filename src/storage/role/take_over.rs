//! A new master takes no write until it has what the reachable instances of its replicaset have.
//! Otherwise it would answer from old rows, and its predecessor's changes would land on its own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::future::{Either, join_all, select};

use super::Reign;
use crate::config::InstanceId;
use crate::routing::search::CONFIRMATION_TIME;
use crate::storage::host::{Host, Kind, Level, Link, Stream, Time};
use crate::storage::peers::Peers;
use crate::storage::wait::{Finally, Wait};
use crate::storage::wire::Checkpoint;
use crate::storage::{Origin, Storage, Vclock};

/// Routers give a silent master as long, and at the same time.
const SILENCE: Time = CONFIRMATION_TIME.as_secs_f64();
/// Silence is counted in steps of at most this, so that a pause of this process is not taken for
/// another's.
const TICK: Time = 0.01;
/// One request waits at most this long at the other end.
const ROUND_TIME: Time = 1.0;
/// A new master serves the writes that have waited for it before it starts its services.
const HEAD_START: Time = 0.005;

/// What another instance has said.
#[derive(Clone, Default)]
enum Word {
    #[default]
    Nothing,
    /// It is there, and its position is not final: it is master too, or still writing.
    Writing,
    /// Upstream tells only how far its changes of `_bucket` go.
    AtLeast(Vclock),
    Final(Vclock),
}

#[derive(Default)]
pub struct TakeOver {
    pub(super) is_under_way: Cell<bool>,
    words: RefCell<BTreeMap<InstanceId, Word>>,
}

impl<H: Host> Storage<H> {
    /// It is master, and takes no writes yet.
    pub fn is_taking_over(&self) -> bool {
        self.role.take_over.is_under_way.get()
    }

    /// Holds a call that has come too early, where that is possible.
    pub async fn await_take_over(&self) {
        let deadline = self.host.after(self.place().config.master_catch_up_timeout + ROUND_TIME);
        let is_over = || !self.is_taking_over() || !self.host.may_wait();
        self.host.until(&self.changed, deadline, is_over).await;
    }

    pub(in crate::storage) fn start_take_over(&self) {
        if self.is_taking_over() && self.is_open.get() {
            let reign = self.reign();
            self.spawn("take_over", async move |storage| storage.take_over(reign).await);
        }
    }

    async fn take_over(&self, reign: Reign) {
        let deadline = self.host.after(self.place().config.master_catch_up_timeout);
        let serve = Finally(|| {
            if self.reign() == reign {
                self.role.take_over.is_under_way.set(false);
                self.begin_serving();
                self.publish();
            }
        });
        if self.reign() == reign {
            self.role.take_over.words.take();
            let others = self.others();
            let follow = |id| self.catch_up_on(reign, id, deadline);
            let lacking = join_all(others.iter().map(follow)).await;
            let lacking = others.into_iter().zip(lacking).filter_map(|(id, has)| Some((id, has?)));
            self.go_without(reign, lacking.collect()).await;
        }
        drop(serve);
        self.host.sleep(HEAD_START).await;
        self.reconcile();
        self.await_missing(reign).await;
    }

    /// Returns the instance's position if that has not been reached.
    async fn catch_up_on(&self, reign: Reign, id: &InstanceId, deadline: Time) -> Option<Vclock> {
        let (asking, waiting) = (
            pin!(self.ask_position(reign, id, deadline)),
            pin!(self.wait_for(reign, id, deadline)),
        );
        if let Either::Left(((), waiting)) = select(asking, waiting).await {
            waiting.await;
        }
        match self.word_of(id) {
            Word::AtLeast(theirs) | Word::Final(theirs) => {
                Some(theirs).filter(|theirs| !self.host.vclock().covers(theirs))
            }
            Word::Writing if self.reign() == reign => {
                self.host.log(Level::Warn, "taking writes although instance %s does too", &[id]);
                None
            }
            _ => None,
        }
    }

    /// It is dead, and nothing that it had sent is still waiting to be applied.
    pub(super) fn is_spent(&self, id: &InstanceId) -> bool {
        self.host.is_down(id) && self.host.stream(id) != Stream::Flowing
    }

    fn word_of(&self, id: &InstanceId) -> Word {
        self.role.take_over.words.borrow().get(id).cloned().unwrap_or_default()
    }

    async fn ask_position(&self, reign: Reign, id: &InstanceId, deadline: Time) {
        let host = &self.host;
        let note = |word| {
            if self.reign() == reign {
                self.role.take_over.words.borrow_mut().insert(id.clone(), word);
                self.changed.announce();
            }
        };
        let Ok(link) = host.link(&self.place().replicaset, Some(id), deadline).await else {
            return;
        };
        // The first answer comes at once, and so tells a busy instance from a silent one.
        let mut timeout = 0.0;
        loop {
            match host.ask(&link, host.after(timeout + ROUND_TIME), Checkpoint { timeout }).await {
                Ok(theirs) if link.kind() == Some(Kind::Ours) => {
                    return note(Word::Final(theirs.vclock));
                }
                Ok(theirs) => return note(Word::AtLeast(theirs.vclock)),
                Err(error) if error.origin() == Origin::Refused => note(Word::Writing),
                Err(_) => return note(Word::Nothing),
            }
            if timeout > 0.0 {
                host.sleep(TICK).await;
            }
            timeout = ROUND_TIME;
        }
    }

    /// Waits for as long as more can be expected of an instance.
    async fn wait_for(&self, reign: Reign, id: &InstanceId, deadline: Time) {
        let host = &self.host;
        let (mut silence, mut seen) = (0.0, self.foreign_changes());
        while self.reign() == reign && host.now() < deadline && self.others().contains(id) {
            let (word, stream) = (self.word_of(id), host.stream(id));
            let is_done = match &word {
                Word::Writing => false,
                Word::Final(theirs) if host.vclock().covers(theirs) => true,
                // What Tarantool has refused will not arrive by waiting.
                Word::Final(theirs) | Word::AtLeast(theirs) if !host.vclock().covers(theirs) => {
                    stream == Stream::Stopped && silence >= SILENCE
                }
                _ => silence >= SILENCE || self.is_spent(id),
            };
            if is_done {
                return;
            }
            let before = host.now();
            let tick = host.after(TICK.min(SILENCE - silence).max(TICK / 10.0));
            select(pin!(self.changed.next()), pin!(host.progress(deadline.min(tick)))).await;
            let arrived = self.foreign_changes();
            silence = if arrived == seen { silence + TICK.min(host.now() - before) } else { 0.0 };
            seen = arrived;
        }
    }

    /// The instances that keep this one from serving.
    pub(super) fn awaited(&self) -> Vec<InstanceId> {
        let is_awaited = |id: &InstanceId| match self.word_of(id) {
            Word::Nothing => false,
            Word::Writing => true,
            Word::AtLeast(theirs) | Word::Final(theirs) => !self.host.vclock().covers(&theirs),
        };
        self.others().into_iter().filter(|id| self.is_taking_over() && is_awaited(id)).collect()
    }
}
