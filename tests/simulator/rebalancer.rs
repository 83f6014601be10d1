//! Runs a rebalancer wherever the production [`select`] says, and moves what [`plan`] says.

use vshard::bucket::state::Status;
use vshard::rebalancer::balance::{Load, Loads};
use vshard::rebalancer::plan::{fits_batch, plan};
use vshard::rebalancer::select::{Masters, deciding_replicasets, select};
use vshard::routing::retry::Failure;

use crate::bugs::Bug;
use crate::scheduler::{FOREVER, Host, MS, SECOND, Time};
use crate::storage::{Storage, TIMEOUT};
use crate::world::{World, instance_id, number, replicaset_id, trace};

const BUSY_PAUSE: Time = 200 * MS;
const IDLE_PAUSE: Time = 5 * SECOND;

impl Storage {
    /// `None` while any bucket is on its way.
    pub fn load(&self) -> Option<Load> {
        let is_moving = |bucket: &u32| self.status(*bucket).is_some_and(Status::is_moving);
        if self.memory.has_routes || self.disk.unsettled.iter().any(is_moving) {
            return None;
        }
        let pinned = self.disk.records.values().filter(|r| r.status == Status::Pinned).count();
        let buckets = self.disk.records.len() - self.disk.unsettled.len();
        Some(Load { buckets: buckets as u32, pinned: pinned as u32 })
    }
}

impl Host {
    /// Starts or stops the rebalancer here, after a change of config, of role or of a master.
    pub fn place_rebalancer(&self) {
        let (edition, own) = (self.edition(), replicaset_id(self.replicaset()));
        let (mut masters, mut deciding) = (Masters::new(), Vec::new());
        if self.storage().memory.is_master {
            masters.insert(own.clone(), instance_id(self.id));
            deciding = deciding_replicasets(&edition.config, &own);
        }
        // It watches no further than the first replicaset that has the job, or may have it.
        let mut placement = select(&edition.config, &masters);
        let mut watched = 0;
        while let Some(id) =
            deciding.get(watched).filter(|id| placement.replicaset.as_ref() == Some(id))
        {
            watched += 1;
            let master = self.master_of(number(id.as_str()));
            masters.extend(master.map(|master| (id.clone(), instance_id(master))));
            placement = select(&edition.config, &masters);
        }
        deciding.truncate(watched);
        self.storage().memory.watched = deciding.iter().map(|id| number(id.as_str())).collect();

        let is_chosen = placement.instance == Some(instance_id(self.id));
        if !is_chosen && !self.has(Bug::RebalancerNeverStops) {
            self.storage().memory.rebalancer = None;
        } else if is_chosen && self.storage().memory.rebalancer.is_none() {
            let serial = self.world().rng.u64(..);
            self.storage().memory.rebalancer = Some(serial);
            self.spawn(move |host| host.rebalance(serial));
        }
        self.notify();
    }

    async fn rebalance(self, serial: u64) {
        trace!(self.world(), "host {} runs a rebalancer", self.id);
        let is_stopped = |world: &World| world.storages[self.id].memory.rebalancer != Some(serial);
        while !is_stopped(&self.world()) {
            let edition = self.edition().serial;
            let pause = if self.is_balanced().await { IDLE_PAUSE } else { BUSY_PAUSE };
            self.until(pause, |world| {
                is_stopped(world) || world.editions[self.id].serial != edition
            })
            .await;
        }
    }

    /// One round: counts the buckets and, if they are out of balance, hands out routes.
    async fn is_balanced(&self) -> bool {
        let edition = self.edition();
        let asked = edition.replicasets().map(|r| {
            let count = async |master: Host| {
                master.reign()?;
                master.storage().load().ok_or(Failure::Unavailable)
            };
            (r, self.master_of(r).map(|master| self.call_later(master, TIMEOUT, count)))
        });
        let mut loads = Loads::new();
        for (r, answer) in asked.collect::<Vec<_>>() {
            let Some(answer) = answer else { return false };
            self.until(FOREVER, |_| answer.get().is_some()).await;
            let Some(Ok(load)) = answer.get() else { return false };
            loads.insert(replicaset_id(r), load);
        }
        let total: u32 = loads.values().map(|load| load.buckets).sum();
        if total != edition.config.bucket_count || self.edition().serial != edition.serial {
            return false;
        }
        let moves = plan(&edition.config, &loads).moves;
        for moves in moves.chunk_by(|a, b| a.from == b.from) {
            let routes = moves.iter().map(|m| (number(m.to.as_str()), m.count)).collect();
            if let Some(source) = self.master_of(number(moves[0].from.as_str())) {
                self.call_later(source, TIMEOUT, async |source| source.take_routes(routes));
            }
        }
        moves.is_empty()
    }

    fn take_routes(&self, routes: Vec<(usize, u32)>) -> Result<(), Failure> {
        let (reign, edition) = (self.reign()?, self.edition());
        if std::mem::replace(&mut self.storage().memory.has_routes, true) {
            return Err(Failure::Unavailable);
        }
        self.spawn(async move |source| {
            for (destination, mut count) in routes {
                while source.storage().rules(reign) && source.edition().serial == edition.serial {
                    let batch = source.pick_batch(count);
                    count -= batch.len() as u32;
                    if batch.is_empty() || !source.send(batch, destination).await {
                        break;
                    }
                }
            }
            source.storage().memory.has_routes = false;
        });
        Ok(())
    }

    fn pick_batch(&self, most: u32) -> Vec<u32> {
        let (edition, storage) = (self.edition(), self.storage());
        let (mut batch, mut rows) = (Vec::new(), 0);
        for &bucket in storage.disk.records.keys().filter(|bucket| storage.may_send(**bucket)) {
            rows += storage.disk.rows_of(bucket).count() as u64;
            let size = batch.len() as u32 + 1;
            if size > most || !fits_batch(&edition.config, size, rows) {
                break;
            }
            batch.push(bucket);
        }
        batch
    }
}
