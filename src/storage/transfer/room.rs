//! Whether buckets fit in a destination's memory. It is asked before anything is copied, since a
//! full memtx refuses users' writes too, and stops a replica.

use std::cell::Cell;

use futures_util::future::join_all;

use crate::bucket::BucketId;
use crate::config::InstanceId;
use crate::rebalancer::size::{FULL_PERCENT, Memory};
use crate::storage::error::refusal;
use crate::storage::host::{Host, Kind, Link, Time, Weighing};
use crate::storage::peers::Peers;
use crate::storage::wait::{Finally, Wait};
use crate::storage::wire::GetMemory;
use crate::storage::{Result, Storage};
use crate::text::bytes;

/// What the replicas have said of their memory is believed for this long.
const BELIEF_TIME: Time = 10.0;
const ANSWER_TIME: Time = 0.5;
const SLAB_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct Room {
    /// For the transfers that have been admitted, and have not ended.
    promised: Cell<u64>,
    /// How much less room the fullest replica has than this instance, and until when that holds.
    shortfall: Cell<(u64, Time)>,
    /// The memory in use before the last chunk, and the most that one chunk has added to it.
    growth: Cell<(u64, u64)>,
}

impl<H: Host> Storage<H> {
    /// The memory that buckets take here, and so will take at their destination.
    pub(in crate::storage) async fn memory_of(&self, ids: &[BucketId]) -> Result<u64> {
        Ok(self.host.weigh(ids, Weighing::Memory).await?.iter().map(|size| size.memory).sum())
    }

    /// Replicas get the same rows, and may have less memory. One that does not tell is left out.
    async fn tightest(&self) -> (InstanceId, Memory) {
        let (place, deadline) = (self.place(), self.host.after(ANSWER_TIME));
        let ask = async |id: InstanceId| {
            let link = self.host.link(&place.replicaset, Some(&id), deadline).await.ok();
            let link = link.filter(|link| link.kind() == Some(Kind::Ours))?;
            let theirs = self.host.ask(&link, deadline, GetMemory {}).await.ok()?;
            Some((id, theirs))
        };
        let others = join_all(self.others().into_iter().map(ask)).await.into_iter().flatten();
        let fuller = |a: (_, Memory), b: (_, Memory)| if b.1.room() < a.1.room() { b } else { a };
        others.fold((place.instance.clone(), self.host.memory()), fuller)
    }

    /// Stops a copy that takes far more than was foreseen. Memtx opens a slab of up to 16 MiB for
    /// each new size of row, and no estimate made elsewhere can tell which sizes are new here.
    pub(in crate::storage) fn check_room(&self, bucket: BucketId) -> Result {
        let room = &self.room;
        // Buckets that are all in vinyl have had nothing set aside.
        if room.promised.get() == 0 {
            return Ok(());
        }
        let (memory, (used, step)) = (self.host.memory(), room.growth.get());
        let step = step.max(memory.used.saturating_sub(used)).min(SLAB_BYTES);
        room.growth.set((memory.used, step));
        if memory.room() > room.shortfall.get().0 + step {
            return Ok(());
        }
        // The next offer asks the replicas again.
        room.shortfall.update(|(shortfall, _)| (shortfall, 0.0));
        let reason = format!("more of its rows would fill over {FULL_PERCENT}% of memtx_memory");
        Err(refusal!(NoRoom, bucket, &self.place().replicaset, reason))
    }

    /// Sets memory aside until the result is dropped. An earlier release tells no `need`.
    pub(in crate::storage) async fn reserve_room(
        &self,
        ids: &[BucketId],
        need: Option<u64>,
    ) -> Result<impl Drop + use<H>> {
        let (room, need) = (&self.room, need.unwrap_or(0));
        if need > 0 {
            let left = || self.host.memory().room().saturating_sub(room.shortfall.get().0);
            // A refusal never rests on an old answer: a limit may just have been raised.
            if self.host.now() >= room.shortfall.get().1 || need > left() {
                let (instance, memory) = self.tightest().await;
                let shortfall = self.host.memory().room().saturating_sub(memory.room());
                room.shortfall.set((shortfall, self.host.after(BELIEF_TIME)));
                if need > memory.room() {
                    let place = self.place();
                    let name = place.own().instances.get(&instance).and_then(|i| i.name.as_ref());
                    let reason = format!(
                        "it needs {}, and {} has {} left below {FULL_PERCENT}% of its \
                         memtx_memory of {}",
                        bytes(need),
                        name.map_or(instance.to_string(), crate::text::printable),
                        bytes(memory.room()),
                        bytes(memory.limit),
                    );
                    return Err(refusal!(NoRoom, ids.first().copied(), &place.replicaset, reason));
                }
            }
            // Rows that have arrived count twice, so this is only a reason to wait.
            if need > left().saturating_sub(room.promised.get()) {
                return Err(refusal!(TooManyReceiving));
            }
        }
        if room.promised.get() == 0 && need > 0 {
            room.growth.set((self.host.memory().used, 0));
        }
        room.promised.update(|promised| promised + need);
        let storage = self.handle();
        Ok(Finally(move || storage.room.promised.update(|promised| promised - need)))
    }
}
