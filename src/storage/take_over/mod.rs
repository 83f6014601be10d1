//! A new master takes no write until it has what the reachable instances of its replicaset have.
//! Otherwise it would answer from old rows, and its predecessor's changes would land on its own.

pub mod catch_up;
pub mod missing;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{Either, join, join_all, select};

use crate::config::InstanceId;
use crate::protocol::error::Origin;
use crate::protocol::network::{Kind, Level, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::vclock::Vclock;
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::Checkpoint;
use crate::routing::search::CONFIRMATION_TIME;
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RoleControl, Stream};
use crate::storage::replication::replicas::Replicas;
use crate::storage::role::{Epoch, Role};
use crate::storage::take_over::missing::{Missing, Succession};

/// Routers give a silent master as long, and at the same time.
const SILENCE: Duration = CONFIRMATION_TIME;
/// Silence is counted in steps of at most this, so that a pause of this process is not taken for
/// another's.
const TICK: Duration = seconds(0.01);
/// One request waits at most this long at the other end.
const ROUND_TIME: Duration = seconds(1.0);
/// A new master serves the writes that have waited for it before it starts its services.
const HEAD_START: Duration = seconds(0.02);

/// What another instance has said.
#[derive(Clone, Default)]
enum Reply {
    #[default]
    Nothing,
    /// It is there, and its position is not final: it is master too, or still writing.
    Writing,
    /// Upstream tells only how far its changes of `_bucket` go.
    AtLeast(Vclock),
    Final(Vclock),
}

pub struct TakeOver<H: RecordStore + Replication + RoleControl> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    replicas: Rc<Replicas<H>>,
    missing: Rc<Missing<H>>,
    replies: RefCell<BTreeMap<InstanceId, Reply>>,
    /// The epoch whose services are held back for that time.
    head_start: Cell<Option<Epoch>>,
}

impl<H: RecordStore + Replication + RoleControl> TakeOver<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        replicas: &Rc<Replicas<H>>,
        missing: &Rc<Missing<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            replicas: replicas.clone(),
            missing: missing.clone(),
            replies: RefCell::default(),
            head_start: Cell::default(),
        })
    }

    /// The role has just changed.
    pub fn begin_epoch(&self) {
        self.missing.end_serving();
        // What an elected leader lacks will never apply, so there is nothing to wait for.
        let must_take_over = self.role.is_master()
            && self.host.term().is_none()
            && self.context.place().config.master_catch_up_timeout > 0.0
            && !self.role.is_being_handed_over_to()
            && !self.replicas.others().iter().all(|id| self.is_spent(id));
        if self.role.is_master() && !must_take_over {
            self.missing.begin_serving();
        }
        self.role.set_taking_over(must_take_over);
        self.start_take_over();
    }

    pub fn start_take_over(&self) {
        if self.role.is_taking_over() && self.context.is_open() {
            let epoch = self.role.epoch();
            self.this.spawn(&self.host, "take_over", async move |this| this.take_over(epoch).await);
        }
    }

    async fn take_over(&self, epoch: Epoch) {
        let deadline =
            self.host.after(seconds(self.context.place().config.master_catch_up_timeout));
        let serve = Finally(|| {
            if self.role.epoch() == epoch {
                self.missing.begin_serving();
                self.role.set_taking_over(false);
            }
        });
        if self.role.epoch() == epoch {
            self.replies.take();
            let others = self.replicas.others();
            let follow = |id| self.catch_up_on(epoch, id, deadline);
            let lacking = join_all(others.iter().map(follow)).await;
            let lacking = others.into_iter().zip(lacking).filter_map(|(id, has)| Some((id, has?)));
            self.missing.go_without(epoch, lacking.collect()).await;
        }
        self.head_start.set(Some(epoch));
        let head_start = Finally(|| self.head_start.update(|it| it.filter(|&it| it != epoch)));
        drop(serve);
        self.host.sleep(HEAD_START).await;
        drop(head_start);
        self.context.reconcile();
        self.missing.await_missing(epoch).await;
    }

    /// Whether it has taken over, and has had time for the writes that were waiting.
    pub fn is_over(&self) -> bool {
        !self.role.is_taking_over() && self.head_start.get() != Some(self.role.epoch())
    }

    /// Returns the instance's position if that has not been reached.
    async fn catch_up_on(
        &self,
        epoch: Epoch,
        id: &InstanceId,
        deadline: Instant,
    ) -> Option<Vclock> {
        let (asking, waiting) = (
            pin!(self.ask_position(epoch, id, deadline)),
            pin!(self.wait_for(epoch, id, deadline)),
        );
        if let Either::Left(((), waiting)) = select(asking, waiting).await {
            waiting.await;
        }
        match self.reply_of(id) {
            Reply::AtLeast(theirs) | Reply::Final(theirs) => {
                Some(theirs).filter(|theirs| !self.host.vclock().covers(theirs))
            }
            Reply::Writing if self.role.epoch() == epoch => {
                self.host.log(Level::Warn, "taking writes although instance %s does too", &[id]);
                None
            }
            _ => None,
        }
    }

    /// It is dead, and nothing that it had sent is still waiting to be applied.
    pub fn is_spent(&self, id: &InstanceId) -> bool {
        self.host.is_down(id) && self.host.stream(id) != Stream::Flowing
    }

    fn reply_of(&self, id: &InstanceId) -> Reply {
        self.replies.borrow().get(id).cloned().unwrap_or_default()
    }

    async fn ask_position(&self, epoch: Epoch, id: &InstanceId, deadline: Instant) {
        let host = &self.host;
        let note = |reply| {
            if self.role.epoch() == epoch {
                self.replies.borrow_mut().insert(id.clone(), reply);
                self.context.changed.announce();
            }
        };
        let Ok(link) = host.connect(&self.context.place().replicaset, Some(id), deadline).await
        else {
            return;
        };
        // The first answer comes at once, and so tells a busy instance from a silent one.
        let mut timeout = Duration::ZERO;
        loop {
            // Writes are waiting, so the two questions share a round trip.
            let asking = host.ask(&link, host.after(timeout + ROUND_TIME), Checkpoint { timeout });
            match join(host.identify(&link, deadline), asking).await.1 {
                _ if matches!(link.kind(), None | Some(Kind::Old)) => return,
                Ok(theirs) if link.kind() == Some(Kind::Ours) => {
                    return note(Reply::Final(theirs.vclock));
                }
                Ok(theirs) => return note(Reply::AtLeast(theirs.vclock)),
                Err(error) if error.origin() == Origin::Refused => note(Reply::Writing),
                Err(_) => return note(Reply::Nothing),
            }
            if !timeout.is_zero() {
                host.sleep(TICK).await;
            }
            timeout = ROUND_TIME;
        }
    }

    /// Waits for as long as more can be expected of an instance.
    async fn wait_for(&self, epoch: Epoch, id: &InstanceId, deadline: Instant) {
        let host = &self.host;
        let (mut silence, mut seen) = (Duration::ZERO, self.host.foreign_changes());
        while self.role.epoch() == epoch
            && host.now() < deadline
            && self.replicas.others().contains(id)
        {
            let (reply, stream) = (self.reply_of(id), host.stream(id));
            let is_done = match &reply {
                Reply::Writing => false,
                Reply::Final(theirs) if host.vclock().covers(theirs) => true,
                // What Tarantool has refused will not arrive by waiting.
                Reply::Final(theirs) | Reply::AtLeast(theirs) if !host.vclock().covers(theirs) => {
                    stream == Stream::Stopped && silence >= SILENCE
                }
                _ => silence >= SILENCE || self.is_spent(id),
            };
            if is_done {
                return;
            }
            let before = host.now();
            let tick = host.after(TICK.min(SILENCE.saturating_sub(silence)).max(TICK / 10));
            select(pin!(self.context.changed.next()), pin!(host.progress(deadline.min(tick))))
                .await;
            let arrived = self.host.foreign_changes();
            silence = if arrived == seen {
                silence + TICK.min(host.now() - before)
            } else {
                Duration::ZERO
            };
            seen = arrived;
        }
    }

    /// The instances that keep this one from serving.
    pub fn awaited(&self) -> Vec<InstanceId> {
        let is_awaited = |id: &InstanceId| match self.reply_of(id) {
            Reply::Nothing => false,
            Reply::Writing => true,
            Reply::AtLeast(theirs) | Reply::Final(theirs) => !self.host.vclock().covers(&theirs),
        };
        self.replicas
            .others()
            .into_iter()
            .filter(|id| self.role.is_taking_over() && is_awaited(id))
            .collect()
    }

    pub fn succession(&self) -> Succession {
        Succession { awaited: self.awaited(), ..self.missing.shortfall() }
    }
}
