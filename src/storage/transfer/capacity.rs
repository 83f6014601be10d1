//! Whether buckets fit in a destination's memory. It is asked before anything is copied, since a
//! full memtx refuses users' writes too, and stops a replica.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::bucket::BucketId;
use crate::config::InstanceId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::GetMemory;
use crate::rebalancer::size::{FULL_PERCENT, Memory};
use crate::storage::context::{Context, This};
use crate::storage::host::{RecordStore, Replication, RoleControl, Scales};
use crate::storage::replication::replicas::Replicas;
use crate::text::bytes;

/// What the replicas have said of their memory is believed for this long.
const BELIEF_TIME: Duration = seconds(10.0);
const ANSWER_TIME: Duration = seconds(0.5);
const SLAB_BYTES: u64 = 16 << 20;

pub struct Capacity<H: RecordStore + Replication + RoleControl + Scales> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    replicas: Rc<Replicas<H>>,
    /// For the transfers that have been admitted, and have not ended.
    promised: Cell<u64>,
    /// How much less room the fullest replica has than this instance, and until when that holds.
    shortfall: Cell<(u64, Instant)>,
    /// The memory in use before the last chunk, and the most that one chunk has added to it.
    growth: Cell<(u64, u64)>,
}

impl<H: RecordStore + Replication + RoleControl + Scales> Capacity<H> {
    pub fn new(context: &Rc<Context<H>>, replicas: &Rc<Replicas<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            replicas: replicas.clone(),
            promised: Cell::default(),
            shortfall: Cell::default(),
            growth: Cell::default(),
        })
    }

    /// Replicas get the same rows, and may have less memory. One that does not tell is left out.
    async fn tightest(&self) -> (InstanceId, Memory) {
        let (place, deadline) = (self.context.place(), self.host.after(ANSWER_TIME));
        let ask = async |id: InstanceId| {
            let link = self.host.link(&place.replicaset, Some(&id), deadline).await.ok();
            let link = link.filter(|link| link.kind() == Some(Kind::Ours))?;
            let theirs = self.host.ask(&link, deadline, GetMemory {}).await.ok()?;
            Some((id, theirs))
        };
        let others =
            join_all(self.replicas.others().into_iter().map(ask)).await.into_iter().flatten();
        let fuller = |a: (_, Memory), b: (_, Memory)| if b.1.room() < a.1.room() { b } else { a };
        others.fold((place.instance.clone(), self.host.memory()), fuller)
    }

    /// Stops a copy that takes far more than was foreseen. Memtx opens a slab of up to 16 MiB for
    /// each new size of row, and no estimate made elsewhere can tell which sizes are new here.
    pub fn check_room(&self, bucket: BucketId) -> Result {
        // Buckets that are all in vinyl have had nothing set aside.
        if self.promised.get() == 0 {
            return Ok(());
        }
        let (memory, (used, step)) = (self.host.memory(), self.growth.get());
        let step = step.max(memory.used.saturating_sub(used)).min(SLAB_BYTES);
        self.growth.set((memory.used, step));
        if memory.room() > self.shortfall.get().0 + step {
            return Ok(());
        }
        // The next offer asks the replicas again.
        self.shortfall.update(|(shortfall, _)| (shortfall, Instant::LONG_AGO));
        let reason = format!("more of its rows would fill over {FULL_PERCENT}% of memtx_memory");
        Err(Error::NoRoom {
            bucket_id: Some(bucket),
            replicaset: self.context.place().replicaset.clone(),
            reason,
        })
    }

    /// Sets memory aside until the result is dropped.
    pub async fn reserve_room(&self, ids: &[BucketId], need: u64) -> Result<impl Drop + use<H>> {
        if need > 0 {
            let left = || self.host.memory().room().saturating_sub(self.shortfall.get().0);
            // A refusal never rests on an old answer: a limit may just have been raised.
            if self.host.now() >= self.shortfall.get().1 || need > left() {
                let (instance, memory) = self.tightest().await;
                let shortfall = self.host.memory().room().saturating_sub(memory.room());
                self.shortfall.set((shortfall, self.host.after(BELIEF_TIME)));
                if need > memory.room() {
                    let place = self.context.place();
                    let name = place.own().instances.get(&instance).and_then(|i| i.name.as_ref());
                    let reason = format!(
                        "it needs {}, and {} has {} left below {FULL_PERCENT}% of its \
                         memtx_memory of {}",
                        bytes(need),
                        name.map_or(instance.to_string(), crate::text::printable),
                        bytes(memory.room()),
                        bytes(memory.limit),
                    );
                    return Err(Error::NoRoom {
                        bucket_id: ids.first().copied(),
                        replicaset: place.replicaset.clone(),
                        reason,
                    });
                }
            }
            // Rows that have arrived count twice, so this is only a reason to wait.
            if need > left().saturating_sub(self.promised.get()) {
                return Err(Error::TooManyReceiving);
            }
        }
        if self.promised.get() == 0 && need > 0 {
            self.growth.set((self.host.memory().used, 0));
        }
        self.promised.update(|promised| promised + need);
        let this = self.this.get();
        Ok(Finally(move || this.promised.update(|promised| promised - need)))
    }
}
