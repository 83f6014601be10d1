//! Map-reduce calls that follow each other closely share one set of references for a moment, and
//! so need one round trip each, not two. A storage agrees to that only while no bucket is moving.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::References;
use crate::protocol::network::{Link, Network};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::router::{Cluster, LinkOf, Mode};

/// References are shared for this long, which is how long they can hold up a transfer for nothing.
pub(super) const SHARING_TIME: Duration = seconds(0.02);

/// How a call's first attempt gets its references. Later attempts take their own.
pub enum Start<L> {
    Alone,
    /// It takes them, and lets other calls use them.
    Offer,
    /// It uses these, and must send its requests before it yields.
    Join(Rc<References<L>>),
}

/// What one kind of call shares.
struct Slot<L> {
    called_at: Cell<Instant>,
    /// When references were last asked for, to be shared.
    asked_at: Cell<Instant>,
    /// With the time before which no storage lets them expire.
    offered: RefCell<Option<(Rc<References<L>>, Instant)>>,
}

/// What one router's map-reduce calls have in common.
pub struct Sharing<L> {
    last_id: Cell<i64>,
    slots: [Slot<L>; 3],
}

impl<L> Default for Sharing<L> {
    fn default() -> Self {
        let slot = |_| Slot {
            called_at: Cell::new(Instant::LONG_AGO),
            asked_at: Cell::new(Instant::LONG_AGO),
            offered: RefCell::new(None),
        };
        Self { last_id: Cell::new(0), slots: std::array::from_fn(slot) }
    }
}

impl<L: Link> Sharing<L> {
    fn slot(&self, mode: Mode) -> &Slot<L> {
        &self.slots[if mode.is_write { 0 } else { 1 + usize::from(mode.prefers_replica) }]
    }

    /// For a call on all buckets. The host may always start one `Alone` instead, and does so if
    /// the links to join are not those that it would choose now.
    pub fn start(&self, mode: Mode, now: Instant, deadline: Instant) -> Start<L> {
        let slot = self.slot(mode);
        let is_busy = now < slot.called_at.replace(now) + SHARING_TIME;
        // The next references are taken before these end, so that no call is left without.
        if is_busy && now >= slot.asked_at.get() + SHARING_TIME / 2 {
            slot.asked_at.set(now);
            return Start::Offer;
        }
        match &*slot.offered.borrow() {
            Some((offered, expires_at)) if deadline <= *expires_at => Start::Join(offered.clone()),
            _ => Start::Alone,
        }
    }

    pub(super) fn new_id(&self) -> i64 {
        self.last_id.replace(self.last_id.get() + 1) + 1
    }

    /// Lets other calls use the references, and drops them in a moment.
    pub(super) fn offer<C: Cluster<Network: Network<Link = L>>>(
        self: &Rc<Self>,
        cluster: &C,
        mode: Mode,
        references: Rc<References<LinkOf<C>>>,
        deadline: Instant,
    ) {
        self.slot(mode).offered.replace(Some((references.clone(), deadline + SHARING_TIME)));
        let (sharing, own) = (self.clone(), cluster.clone());
        let expire = async move {
            own.network().sleep(SHARING_TIME).await;
            sharing.release(mode, &references);
        };
        cluster.spawn("map", Box::pin(expire));
    }

    /// Drops the references, and lets no later call join them.
    pub(super) fn release(&self, mode: Mode, references: &References<L>) {
        let offered = self.slot(mode).offered.borrow_mut().take_if(|(r, _)| r.id == references.id);
        // A call that has joined them may hold a copy, which owns none.
        if let Some((offered, _)) = offered {
            offered.release_from(0);
        }
        references.release_from(0);
    }
}
