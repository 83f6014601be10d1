//! Tarantool's elections. A synchronous transaction is committed once a quorum has it in the log.
//! A new leader commits those that it has, and the others are rolled back. A vote takes no time
//! here, but its news travels like any entry.
//!
//! An instance with asynchronous changes that the new leader lacks must be joined anew. Here that
//! takes no time either: it drops them, and the routers' connections with their references.

use std::rc::Rc;

use crate::database::{Author, Body, Clock, Entry, covers};
use crate::process::Process;
use crate::scheduler::{HostId, MS};
use crate::world::{SEATS, World, seats, trace};

/// Of three instances, or of the two that are left.
pub const QUORUM: usize = 2;

impl World {
    pub fn is_synchronous(&self, entry: &Entry) -> bool {
        let group = &self.groups[entry.origin / SEATS];
        let has_only_rows = || entry.statements().iter().all(|s| s.row().is_some());
        group.has_elections && (group.has_synchronous_rows || !has_only_rows())
    }

    /// The instances that hear `host` now.
    fn audience(&self, host: HostId) -> impl Iterator<Item = HostId> {
        seats(host / SEATS).filter(move |&peer| {
            peer != host && self.is_streaming(host, peer) && self.is_in_reach(host, peer)
        })
    }

    /// Has an instance stand for election until it wins, or another is to be leader.
    pub fn campaign(self: &Rc<Self>, host: HostId) {
        self.spawn(self.delay(), async move |world| {
            let mut pause = 2.0 * MS;
            while world.leader(host / SEATS) == host && world.elect(host).is_none() {
                world.sleep(pause).await;
                pause = (pause * 2.0).min(500.0 * MS);
            }
        });
    }

    pub fn elect(&self, host: HostId) -> Option<()> {
        let candidate = self.process(host).filter(|_| self.is_in_reach(host, host))?;
        let term = self.term_of(host / SEATS);
        let position = self.database(host).received;
        if self.machines[host].is_leader.get() && self.database(host).term == term {
            return Some(());
        }
        let may_vote = |&peer: &HostId| {
            covers(position, self.database(peer).received)
                && self.machines[peer].lagging_until.get() <= self.now()
        };
        let voter = self.process(self.choose(self.audience(host).filter(may_vote))?)?;
        trace!(self, "host {host} wins term {} by the vote of host {}", term + 1, voter.id);
        self.count("elections");
        for seat in seats(host / SEATS) {
            let database = self.database(seat);
            let lost = database.asynchronous.iter().filter(|(entry, _)| !entry.is_in(position));
            lost.for_each(|(entry, _)| self.ledger.borrow_mut().forfeit(entry));
        }
        let mut entry =
            self.database(host).next_entry(host, Body::Promote(position), Author::Protocol);
        Rc::get_mut(&mut entry).expect("it is new").term = term + 1;
        self.database(host).enqueue(entry);
        self.write_log(host, usize::MAX);
        let offered = self.database(host).vclock;
        voter.receive(host, offered, false);
        self.replicate(candidate.replicaset());
        Some(())
    }

    pub fn term_of(&self, r: usize) -> u64 {
        seats(r).map(|host| self.database(host).term).max().unwrap_or(0)
    }

    /// An instance has written the entry that ends an election.
    pub fn follow_election(&self, host: HostId, promotion: &Entry, position: Clock) {
        self.database(host).term = promotion.term;
        self.database(host).leader_seat = promotion.origin % SEATS;
        self.roll_back_while(host, |entry| !entry.is_in(position));
        self.commit_while(host, |_| true);
        let (mut database, mut has_joined_anew) = (self.database(host), false);
        for (entry, undo) in std::mem::take(&mut database.asynchronous).iter().rev() {
            if !entry.is_in(position) {
                trace!(self, "host {host} drops #{} of host {}", entry.lsn, entry.origin);
                database.tables.undo(undo);
                has_joined_anew = true;
            }
        }
        drop(database);
        if has_joined_anew {
            self.routers().for_each(|router| self.disconnect(router, host));
        }
        self.machines[host].is_leader.set(promotion.origin == host);
        self.refresh_role(host);
        self.announce(host, false);
    }
}

impl Process {
    /// A leader confirms those of its transactions that a quorum has.
    pub fn confirm(&self) {
        let (world, host, seat) = (&self.world, self.id, self.id % SEATS);
        if !world.machines[host].is_leader.get() {
            return;
        }
        let term = world.database(host).term;
        let followers = world.audience(host).filter(|&peer| world.database(peer).term == term);
        const { assert!(QUORUM == 2, "one follower makes the quorum") };
        let Some(acknowledged) = followers.map(|peer| world.database(peer).vclock[seat]).max()
        else {
            return;
        };
        let mut database = world.database(host);
        let waiting = database.open.iter().map(|open| open.entry.lsn);
        if let Some(lsn) = waiting.filter(|&l| l > database.confirmed && l <= acknowledged).max() {
            let entry = database.next_entry(host, Body::Confirm(lsn), Author::Protocol);
            database.confirmed = lsn;
            database.enqueue(entry);
            drop(database);
            self.flush();
        }
    }
}
