//! Starts or stops the rebalancer here, as the config and the masters say.

use crate::config::ReplicasetId;
use crate::protocol::network::Level;
use crate::rebalancer::select::{Masters, deciding_replicasets, select};
use crate::storage::host::Host;
use crate::storage::rebalancer::Rebalancer;

impl<H: Host> Rebalancer<H> {
    pub fn place_rebalancer(&self, is_configured: bool) {
        let (place, mut masters, mut deciding) = (self.context.place(), Masters::new(), Vec::new());
        if self.role.is_master() {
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
        self.deciding.replace(deciding);
        let placement = select(&place.config, &masters);
        let should_run = is_configured && placement.instance.as_ref() == Some(&place.instance);
        if should_run != self.service.is_running() {
            let news = if should_run {
                format!("runs here: {}", placement.reason)
            } else {
                "stops here".into()
            };
            self.host.log(Level::Info, "the rebalancer %s", &[&news]);
            self.is_levelling.set(false);
            self.void_plan();
        }
        self.this.set_running(&self.host, &self.service, should_run, async |this| {
            this.rebalancer_step().await
        });
    }

    /// Whether the search for a replicaset's master must go on, however long it has been idle.
    pub fn watches(&self, replicaset: &ReplicasetId) -> bool {
        self.service.is_running() || self.deciding.borrow().contains(replicaset)
    }
}
