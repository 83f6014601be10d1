//! The recovery service: settles the buckets that a broken transfer left `readonly`, `sending` or
//! `receiving`. It runs on a master that has caught up.

mod answer;
mod ask;
mod verdict;

pub use answer::{Sightings, UpstreamStat};

use super::Storage;
use super::host::{FOREVER, Host, Level, Time};
use super::service::{Next, Service};
use crate::bucket::state::Status;

/// A source that falls silent announces nothing.
const WATCH_PAUSE: Time = 0.5;

pub struct Recovery {
    pub service: Service,
}

impl Default for Recovery {
    fn default() -> Self {
        Self { service: Service::new("recovery") }
    }
}

impl<H: Host> Storage<H> {
    pub(super) async fn recovery_step(&self) -> Next {
        let moving = Status::ALL.into_iter().filter(|status| status.is_moving());
        let mut ids: Vec<_> = moving.flat_map(|s| self.host.list(s, usize::MAX)).collect();
        let Some(reign) = self.authority().ok().filter(|_| !ids.is_empty()) else {
            return Next::after(FOREVER);
        };
        ids.retain(|&id| !self.is_busy(id) && !self.is_arriving(id));
        if ids.is_empty() {
            return Next::after(WATCH_PAUSE);
        }
        self.recovery.service.set_activity("recovering");
        let (decisions, mut problem) = self.decide(&ids).await;
        for decision in decisions.iter().filter(|decision| self.still_stands(&decision.case)) {
            let (id, was, status) =
                (decision.case.id, decision.case.record.status, decision.status);
            match self.turn(reign, &[id], status, decision.owner.as_ref()).await {
                Ok(()) => {
                    let format = "recovery: a '%s' bucket, %s, is now '%s'";
                    self.host.log(Level::Info, format, &[&was, &id, &status]);
                }
                Err(error) => _ = problem.get_or_insert_with(|| self.host.describe(&error)),
            }
        }
        Next::retry(problem)
    }
}
