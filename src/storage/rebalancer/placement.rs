//! Starts or stops the rebalancer here, as the config and the masters say.

use crate::config::ReplicasetId;
use crate::rebalancer::select::{Masters, deciding_replicasets, select};
use crate::storage::Storage;
use crate::storage::host::{Host, Level};

impl<H: Host> Storage<H> {
    pub(in crate::storage) fn place_rebalancer(&self, is_configured: bool) {
        let (place, mut masters, mut deciding) = (self.place(), Masters::new(), Vec::new());
        if self.is_master() {
            for id in deciding_replicasets(&place.config, &place.replicaset) {
                masters.extend(self.host.master_of(&id).map(|master| (id.clone(), master)));
                deciding.push(id);
                // While this one has the job or may have it, those after it do not matter.
                if select(&place.config, &masters).replicaset.as_ref() == deciding.last() {
                    break;
                }
            }
            masters.insert(place.replicaset.clone(), place.instance.clone());
        }
        self.rebalancer.deciding.replace(deciding);
        let placement = select(&place.config, &masters);
        let should_run = is_configured && placement.instance.as_ref() == Some(&place.instance);
        if should_run != self.rebalancer.service.is_running() {
            let news = if should_run {
                format!("runs here: {}", placement.reason)
            } else {
                "stops here".into()
            };
            self.host.log(Level::Info, "the rebalancer %s", &[&news]);
            self.rebalancer.is_levelling.set(false);
            self.void_plan();
        }
        self.set_running(
            |s| &s.rebalancer.service,
            should_run,
            async |s| s.rebalancer_step().await,
        );
    }

    /// Whether the search for a replicaset's master must go on, however long it has been idle.
    pub fn needs(&self, replicaset: &ReplicasetId) -> bool {
        self.rebalancer.service.is_running()
            || self.rebalancer.deciding.borrow().contains(replicaset)
            || self.outgoing.is_sending_to(replicaset)
    }
}
