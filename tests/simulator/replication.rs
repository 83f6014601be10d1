//! Replication in a full mesh. Each instance passes on its whole log in order, whatever the
//! origin of an entry, and the receiver skips what its vclock has.

use std::rc::Rc;

use vshard::protocol::network::Network;

use crate::database::{Body, Clock, Entry, covers};
use crate::invariants::Invariant;
use crate::process::Process;
use crate::scheduler::HostId;
use crate::world::{SEATS, World, seats};

impl World {
    /// Whether `to` has a connection on which it replicates from `from`.
    pub fn is_streaming(&self, from: HostId, to: HostId) -> bool {
        self.is_up(from)
            && self.is_up(to)
            && !self.database(to).stopped[from % SEATS]
            && self.path(from, to).resumes_at <= self.now()
    }

    /// Follows any change in a replicaset: starts the streams that have something to carry.
    pub fn replicate(&self, r: usize) {
        for replica in seats(r).filter_map(|host| self.process(host)) {
            let to = replica.id;
            replica.progress.announce();
            replica.confirm();
            for from in seats(r).filter(|&from| from != to) {
                let offered = self.database(from).vclock;
                if covers(self.database(to).received, offered)
                    || !self.is_streaming(from, to)
                    || replica.appliers[from % SEATS].replace(true)
                {
                    continue;
                }
                let source = self.process(from).expect("it is streaming");
                let leaves_at =
                    self.answers_at(to, from).max(self.machines[to].lagging_until.get());
                replica.spawn_at(leaves_at + self.delay(), async move |replica| {
                    if source.is_alive.get() {
                        let is_cut = replica.world.misfortune(30);
                        replica.receive(from, offered, is_cut);
                    }
                    // The disk is mostly quicker than anything that could look meanwhile.
                    if replica.world.chance(30) {
                        replica.flush();
                    } else if !replica.is_flushing.get() {
                        replica.world.write_log(to, usize::MAX);
                    }
                    replica.appliers[from % SEATS].set(false);
                    replica.world.replicate(r);
                });
            }
        }
    }
}

impl Process {
    /// The entries up to `offered` that this instance lacks, in the order of the log at `from`.
    fn missing(&self, from: HostId, offered: Clock) -> Vec<Rc<Entry>> {
        let (received, source) = (self.world.database(self.id).received, self.world.database(from));
        let count: u64 = offered.iter().zip(received).map(|(o, r)| o.saturating_sub(r)).sum();
        let lacking = source.log.iter().rev().filter(|e| e.is_in(offered) && !e.is_in(received));
        let mut entries: Vec<_> = lacking.take(count as usize).cloned().collect();
        entries.reverse();
        entries
    }

    /// Applies another instance's entries. A stream that `is_cut` brings only some for now.
    pub fn receive(&self, from: HostId, offered: Clock, is_cut: bool) {
        let (world, to) = (&self.world, self.id);
        for entry in self.missing(from, offered) {
            let is_obsolete = entry.term < world.database(to).term;
            if is_obsolete || !matches!(entry.body, Body::Transaction(_)) {
                world.database(to).enqueue(entry.clone());
            } else if let Err(error) = self.begin(entry.clone(), None) {
                world.database(to).stopped[from % SEATS] = true;
                let (statements, cause) = (entry.statements(), self.describe(&error));
                let text = format!("host {to} cannot apply {statements:?} of host {from}. {cause}");
                return world.violate(Invariant::ReplicationFlows, text);
            }
            if matches!(entry.body, Body::Promote(_)) {
                world.write_log(to, usize::MAX);
            }
            if is_cut && world.chance(50) {
                break;
            }
        }
    }
}
