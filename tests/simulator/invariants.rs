//! What must hold at every moment, and what must come to hold once faults stop.

use vshard::bucket::BucketId;
use vshard::bucket::state::{Record, References, Status, check_change};
use vshard::rebalancer::balance::{Load, Loads};
use vshard::rebalancer::plan::plan;
use vshard::storage::host::RecordStore;

use crate::database::covers;
use crate::process::Process;
use crate::scheduler::{HostId, Time};
use crate::tables::Row;
use crate::world::{SEATS, World, replicaset_id, seats, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// No two replicasets have a bucket writable, on any instance that may become master.
    OneOwner,
    /// Every change of `_bucket` is one that upstream's replicas accept, until a provisional master
    /// makes one.
    AcceptedChanges,
    /// No replica meets a duplicate key. Users' own writes are chosen so that they cause none.
    ReplicationFlows,
    NoWriteTwice,
    /// Each call of a batch gets one outcome, and its writes to one bucket run in their order.
    BatchesKeepOrder,
    /// A call that reads a bucket finds its rows, from its beginning to its end.
    ReadsFindRows,
    /// A map-reduce call or a scan that succeeds has seen each row once.
    EachRowOnce,
    /// A session's read, and a scan of the masters, see every write that had been acknowledged.
    NoStaleRead,
    /// A new master takes writes only once it has what the instances within its reach have.
    CatchUpFirst,
    /// A switchover by itself never makes two masters, and lets every write end.
    OneMaster,
    NoCallCutShort,
    /// Soon after one instance has died and is succeeded, every kind of call succeeds.
    NoWaitForTheDead,
    /// A new master has authority over buckets only once it has what the others in its config have.
    AuthorityLast,
    /// The collector deletes a record only once the replicas have it as `garbage`.
    GarbageFirst,
    /// Nobody asks for an election while the leader's process lives.
    NoLeaderDeposed,
    /// An instance that is told to stop has done so within Tarantool's shutdown timeout.
    StopsInTime,
    /// A repeat is answered only from a receipt that is committed.
    ConfirmedReceipts,
    /// A restored replicaset neither serves nor moves its copy of a bucket that has left it.
    NoStaleCopy,
    /// After a restore, a bucket that takes writes has all its rows.
    NoPartialBucket,
    NoPanic,
    NoBusyLoop,
    /// The rest hold once faults stop. The owner has every row as it was last written and no
    /// other, but for writes that were on one instance only when it was lost for good.
    NoRowLost,
    /// A row that a job wrote to a moving bucket is on its owner, or has been saved.
    LateWritesSaved,
    /// Every bucket has an owner, and nothing of it is left elsewhere.
    BucketsSettle,
    /// Every replica has what its master has.
    ReplicasAgree,
    TrueMasters,
    OneRebalancer,
    Balance,
    CallsSucceed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub text: String,
}

fn require(holds: bool, invariant: Invariant, text: impl Fn() -> String) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation { invariant, text: text() }) }
}

impl Process {
    /// Upstream's replica stops replicating at a change that this refuses.
    pub fn check_replicated_change(
        &self,
        id: BucketId,
        old: Option<&Record>,
        new: Option<&Record>,
    ) {
        let (group, all) = (&self.world.groups[self.replicaset()], self.references(id));
        let references = References {
            reads: if group.has_been_split.get() { 0 } else { all.reads },
            writes: if group.has_elections { 0 } else { all.writes },
        };
        if let Err(error) = check_change(old, new, references)
            && !group.has_had_provisional_master.get()
        {
            let text = format!("host {} refuses a change of bucket {id}: {error}", self.id);
            self.world.violate(Invariant::AcceptedChanges, text);
        }
    }
}

impl World {
    pub fn violate(&self, invariant: Invariant, text: String) {
        trace!(self, "VIOLATION of {invariant:?}: {text}");
        self.violation.borrow_mut().get_or_insert(Violation { invariant, text });
    }

    /// The rows that were there from the start, and that nobody has begun to write to.
    pub fn untouched_rows(&self) -> Vec<Row> {
        let ledger = self.ledger.borrow();
        let facts = ledger.facts.iter().filter(|fact| !fact.is_touched);
        facts.filter_map(|fact| fact.row).collect()
    }

    pub fn check_session_read(&self, host: HostId, bucket: BucketId, began_at: Time) {
        let (ledger, tables) = (self.ledger.borrow(), &self.database(host).tables);
        let is_known = |call| ledger.acknowledged.get(&call).is_some_and(|at| *at <= began_at);
        for (key, fact) in (0..).zip(&ledger.facts) {
            let [expected, found] = [fact.row, tables.rows.get(&key).copied()]
                .map(|row| row.filter(|row| row.bucket == bucket));
            let is_due = fact.call.is_some_and(is_known) && !fact.is_changing && fact.is_certain();
            if is_due && found != expected {
                let text = format!("host {host} shows {found:?} instead of {expected:?}");
                self.violate(Invariant::NoStaleRead, text);
            }
        }
    }

    /// A master that was not made one in good order may lack writes, and a read may see a write
    /// that is then undone.
    pub fn check_scan_is_fresh(&self, seen: &[Row], began_at: Time) {
        let ledger = self.ledger.borrow();
        let mut groups = self.groups.iter();
        if groups.any(|group| group.has_been_overruled.get() || group.has_been_split.get())
            || ledger.counts.contains_key("transactions rolled back")
        {
            return;
        }
        let is_known = |call| ledger.acknowledged.get(&call).is_some_and(|at| *at <= began_at);
        for (key, fact) in (0..).zip(&ledger.facts) {
            let is_due = fact.call.is_some_and(is_known) && !fact.is_changing && fact.is_certain();
            let found = seen.iter().find(|row| row.key == key).copied();
            if is_due && found != fact.row {
                let text = format!("a scan shows {found:?} instead of {:?}", fact.row);
                self.violate(Invariant::NoStaleRead, text);
            }
        }
    }

    /// An instance that is slow or out of reach is not waited for, nor one that stays writable.
    pub fn check_take_over(&self, host: HostId) {
        let (group, faults) = (&self.groups[host / SEATS], &self.faults);
        let is_mixed = group.has_had_switchover.get() && group.has_been_overruled.get();
        let is_sound = faults.slow_percent == 0 && !faults.replicas_stay_writable;
        let is_refused = seats(host / SEATS).any(|peer| peer != host && self.refuses(host, peer));
        if is_sound && !group.has_been_split.get() && !is_mixed && !is_refused {
            self.check_has_everything(host);
        }
    }

    /// A switchover has made the instance writable.
    pub fn check_promotion(&self, host: HostId) {
        if self.groups[host / SEATS].has_been_overruled.get() || self.has_elections(host) {
            return;
        }
        self.check_has_everything(host);
        let members = &self.newest().members[host / SEATS];
        if let Some(rival) = members.iter().find(|&&peer| peer != host && self.is_writable(peer)) {
            self.violate(Invariant::OneMaster, format!("hosts {host} and {rival} are writable"));
        }
    }

    /// A write is about to change its rows. A late election can depose any leader.
    pub fn check_not_cut_short(&self, host: HostId) {
        let group = &self.groups[host / SEATS];
        let is_late = group.has_elections && self.faults.longest > 1.0;
        if !self.is_writable(host) && !group.has_been_overruled.get() && !is_late {
            let text = format!("host {host} has become read-only under a write");
            self.violate(Invariant::NoCallCutShort, text);
        }
    }

    fn check_has_everything(&self, host: HostId) {
        let own = self.database(host).vclock;
        if let Some(peer) = seats(host / SEATS).find(|&p| !covers(own, self.database(p).vclock)) {
            let text = format!("host {host} takes writes without what host {peer} has");
            self.violate(Invariant::CatchUpFirst, text);
        }
    }

    /// The collector does not wait for a read on an instance that it cannot reach.
    pub fn check_read(&self, host: HostId, bucket: BucketId) {
        if self.groups[host / SEATS].has_been_split.get() {
            return;
        }
        for row in self.untouched_rows().into_iter().filter(|row| row.bucket == bucket) {
            if self.database(host).tables.rows.get(&row.key) != Some(&row) {
                self.violate(Invariant::ReadsFindRows, format!("host {host} lacks {row:?}"));
            }
        }
    }

    /// `buckets` is absent for a call on all of them.
    pub fn check_map(&self, seen: &[Row], buckets: Option<&[BucketId]>) {
        let is_covered = |row: &Row| buckets.is_none_or(|buckets| buckets.contains(&row.bucket));
        for row in self.untouched_rows().into_iter().filter(is_covered) {
            let times = seen.iter().filter(|other| other.key == row.key).count();
            if times != 1 {
                self.violate(Invariant::EachRowOnce, format!("{row:?} is seen {times} times"));
            }
        }
    }

    pub fn rebalancers(&self) -> Vec<HostId> {
        let runs_one = |&host: &HostId| {
            self.storage(host).is_some_and(|storage| storage.condition().rebalancer.is_some())
        };
        self.newest().hosts().filter(runs_one).collect()
    }

    fn check_settled(&self, host: HostId) -> Result<(), Violation> {
        let is_idle = self.process(host).is_some_and(|process| {
            process.commands.get() == 0 && process.edition().serial == self.newest().serial
        });
        require(is_idle, Invariant::BucketsSettle, || format!("a command on host {host} hangs"))?;
        let database = self.machines[host].database.borrow();
        let tables = &database.tables;
        let mut unsettled = Status::ALL.into_iter().filter(|status| !status.is_writable());
        let unsettled = unsettled.find_map(|status| Some((tables.list(status).next()?, status)));
        let stray = tables.rows.values().find(|row| !tables.records.contains_key(&row.bucket));
        require(unsettled.is_none() && stray.is_none(), Invariant::BucketsSettle, || {
            format!("host {host} has the unsettled bucket {unsettled:?}, the stray row {stray:?}")
        })?;
        let master = self.machines[self.leader(host / SEATS)].database.borrow();
        let is_current = database.received == master.vclock && database.open.is_empty();
        require(is_current, Invariant::ReplicasAgree, || format!("host {host} is behind"))?;
        require(tables.records == master.tables.records, Invariant::ReplicasAgree, || {
            format!("host {host} has other records than its master")
        })
    }

    /// Whether the cluster has come to rest as it should.
    pub fn check_rest(&self) -> Result<(), Violation> {
        let edition = self.newest();
        for r in edition.replicasets() {
            for router in self.routers().filter_map(|router| self.process(router)) {
                let (found, leader) = (router.master(r), self.leader(r));
                require(found == Some(leader), Invariant::TrueMasters, || {
                    format!("router {} takes {found:?} for master, not {leader}", router.id)
                })?;
            }
        }
        edition.hosts().try_for_each(|host| self.check_settled(host))?;
        let orphan = self.ledger.borrow().owners.iter().skip(1).position(Vec::is_empty);
        require(orphan.is_none(), Invariant::BucketsSettle, || {
            format!("no one has bucket {:?}", orphan.map(|position| position + 1))
        })?;
        let mut loads = Loads::new();
        for r in edition.replicasets() {
            let is_idle = self.storage(self.leader(r)).is_some_and(|s| !s.is_rebalancing());
            require(is_idle, Invariant::Balance, || format!("r{r} is still sending"))?;
            let tables = &self.database(self.leader(r)).tables;
            let (buckets, pinned) = (tables.records.len() as u32, tables.count(Status::Pinned));
            loads.insert(replicaset_id(r), Load { buckets, pinned });
        }
        let moves = plan(&edition.config, &loads).moves;
        require(moves.is_empty(), Invariant::Balance, || {
            format!("{moves:?} are still to be made")
        })?;
        let rebalancers = self.rebalancers();
        require(rebalancers.len() == 1, Invariant::OneRebalancer, || {
            format!("rebalancers run on hosts {rebalancers:?}")
        })
    }

    pub fn check_rows(&self) -> Result<(), Violation> {
        let ledger = self.ledger.borrow();
        for row in ledger.facts.iter().filter(|fact| fact.may_be_late).filter_map(|fact| fact.row) {
            let has_it = |host| self.database(host).tables.rows.get(&row.key) == Some(&row);
            let is_kept = ledger.saved.contains(&row) || self.newest().hosts().any(has_it);
            require(is_kept, Invariant::LateWritesSaved, || format!("{row:?} is gone"))?;
        }
        for host in self.newest().hosts() {
            let tables = &self.machines[host].database.borrow().tables;
            for (key, fact) in (0..).zip(&ledger.facts).filter(|(_, fact)| fact.is_certain()) {
                let expected = fact.row.filter(|row| tables.records.contains_key(&row.bucket));
                let found = tables.rows.get(&key).copied();
                require(found == expected, Invariant::NoRowLost, || {
                    format!("host {host} has {found:?} instead of {expected:?}")
                })?;
            }
            let master = &self.machines[self.leader(host / SEATS)].database.borrow().tables;
            require(tables == master, Invariant::ReplicasAgree, || {
                format!("host {host} differs from its master")
            })?;
        }
        Ok(())
    }
}
