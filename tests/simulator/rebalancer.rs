//! Runs a rebalancer wherever the production [`select`] says, and moves what [`plan`] says.

use vshard::bucket::state::Status;
use vshard::rebalancer::balance::{Load, Loads};
use vshard::rebalancer::plan::{fits_batch, plan};
use vshard::rebalancer::select::{Masters, deciding_replicasets, select};
use vshard::routing::retry::Failure;

use crate::bugs::Bug;
use crate::scheduler::{Host, MS, Time};
use crate::storage::{Storage, TIMEOUT};
use crate::world::{World, instance_id, number, replicaset_id, trace};

const RETRY_PAUSE: Time = 50 * MS;
/// After this many failures in a row a route is given up, to be planned again.
const MOST_FAILURES: u32 = 5;

impl Storage {
    fn is_moving(&self) -> bool {
        let is_moving = |bucket: &u32| self.status(*bucket).is_some_and(Status::is_moving);
        self.memory.has_routes || self.disk.unsettled.iter().any(is_moving)
    }

    /// `None` while any bucket is on its way.
    pub fn load(&self) -> Option<Load> {
        if self.is_moving() {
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
            let pause = match self.is_balanced().await {
                Ok(true) => self.world().idle_pause,
                Ok(false) => 0,
                Err(_) => 4 * RETRY_PAUSE,
            };
            self.until(pause, |world| {
                is_stopped(world) || world.editions[self.id].serial != edition
            })
            .await;
        }
    }

    /// One round: counts the buckets and, if they are out of balance, hands out routes.
    async fn is_balanced(&self) -> Result<bool, Failure> {
        let edition = self.edition();
        let ask = |r| {
            async move |host: Host| {
                let master = host.master_of(r).ok_or(Failure::Unsent)?;
                let load = host.call(master, 2 * TIMEOUT, Host::await_load).await?;
                Ok(load.map(|load| (replicaset_id(r), load)))
            }
        };
        let answers = self.gather(edition.replicasets().map(ask)).await;
        let loads: Option<Loads> = answers.into_iter().collect::<Result<_, Failure>>()?;
        let Some(loads) = loads.filter(|_| self.edition().serial == edition.serial) else {
            return Ok(false);
        };
        if loads.values().map(|load| load.buckets).sum::<u32>() != edition.config.bucket_count {
            return Err(Failure::Other);
        }
        let moves = plan(&edition.config, &loads).moves;
        let hand_out = moves.chunk_by(|a, b| a.from == b.from).map(|moves| {
            let routes = moves.iter().map(|m| (number(m.to.as_str()), m.count)).collect();
            let (r, load) = (number(moves[0].from.as_str()), loads[&moves[0].from]);
            async move |host: Host| {
                let source = host.master_of(r).ok_or(Failure::Unsent)?;
                host.call(source, TIMEOUT, async move |s| s.take_routes(routes, load)).await
            }
        });
        self.gather(hand_out).await.into_iter().collect::<Result<(), _>>()?;
        Ok(moves.is_empty())
    }

    /// Answers once nothing is moving here, or with `None` after a while.
    async fn await_load(self) -> Result<Option<Load>, Failure> {
        self.reign()?;
        self.until(TIMEOUT, |world| !world.storages[self.id].is_moving()).await;
        Ok(self.storage().load())
    }

    fn take_routes(&self, routes: Vec<(usize, u32)>, planned_from: Load) -> Result<(), Failure> {
        let (reign, edition) = (self.reign()?, self.edition());
        if self.storage().load() != Some(planned_from) {
            return Err(Failure::Unavailable);
        }
        self.storage().memory.has_routes = true;
        self.spawn(async move |source| {
            let holds =
                || source.storage().rules(reign) && source.edition().serial == edition.serial;
            for (destination, mut count) in routes {
                let mut failures = 0;
                while holds() && failures < MOST_FAILURES {
                    let batch = source.pick_batch(count);
                    let size = batch.len() as u32;
                    if size == 0 {
                        break;
                    }
                    match source.send(batch, destination).await {
                        Ok(()) => (count, failures) = (count - size, 0),
                        // The destination is taking all that it may from others.
                        Err(Failure::Unavailable) => source.sleep(RETRY_PAUSE).await,
                        Err(_) => {
                            source.sleep(RETRY_PAUSE << failures).await;
                            failures += 1;
                        }
                    }
                }
            }
            source.storage().memory.has_routes = false;
            source.notify();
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
