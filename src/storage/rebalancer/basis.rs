//! What a plan is made from: the masters' counts, or the sizes of their buckets too.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::config::{BalanceBy, Config, ReplicasetId};
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BucketSizes, LoadReport};
use crate::rebalancer::balance::{Load, Loads, shifted};
use crate::rebalancer::by_hand::is_balanced_but_for;
use crate::rebalancer::bytes::{Holdings, Shipment, plan_bytes};
use crate::rebalancer::plan::{DRAINS_ONLY, Plan, plan_among, plan_drains};
use crate::rebalancer::size::SizeReport;
use crate::storage::host::Host;
use crate::storage::rebalancer::Rebalancer;

use super::{ANSWER_TIME, CONNECT_TIME, Reports, WAIT_TIME};

pub enum Basis {
    Counts,
    Bytes(Holdings),
    /// The balance is by bytes, and a master cannot report them, for this reason.
    DrainsOnly(String),
}

fn loads(reports: &Reports) -> Loads {
    let load = |report: &LoadReport| Load { buckets: report.buckets, pinned: report.pinned };
    reports.iter().map(|(id, report)| (id.clone(), load(report))).collect()
}

impl Basis {
    /// What those that are not stuck can do, and by bytes the very buckets to do it with.
    pub fn plan(&self, config: &Config, reports: &Reports) -> (Plan, Vec<Shipment>) {
        let routes = || {
            (reports.iter())
                .flat_map(|(from, r)| r.routes.0.iter().map(move |(to, n)| (from, to, *n)))
        };
        let (loads, is_idle) = (shifted(&loads(reports), routes()), |id: &_| !reports[id].is_busy);
        match self {
            Self::Counts => (plan_among(config, &loads, is_idle), Vec::new()),
            Self::DrainsOnly(_) => (plan_drains(config, &loads, is_idle), Vec::new()),
            Self::Bytes(holdings) => {
                // Routes do not say how many bytes are still to come.
                let awaiting: BTreeSet<_> = routes().map(|(_, to, _)| to).collect();
                let plan = plan_bytes(config, holdings, |id| is_idle(id) && !awaiting.contains(id));
                (plan.in_counts(config, &loads), plan.moves)
            }
        }
    }

    pub fn is_balanced_but_for_hands(&self, config: &Config, reports: &Reports) -> bool {
        let sources = reports.iter().map(|(id, report)| (id, &report.sent_by_hand)).collect();
        match self {
            Self::Counts => is_balanced_but_for(&sources, config, &loads(reports), None),
            Self::Bytes(all) => is_balanced_but_for(&sources, config, &loads(reports), Some(all)),
            Self::DrainsOnly(_) => false,
        }
    }
}

impl<H: Host> Rebalancer<H> {
    async fn fetch_sizes(&self, config: &Config, id: &ReplicasetId) -> Result<SizeReport> {
        let host = &self.host;
        let fetch = async |link: H::Link| match link.kind() {
            Some(Kind::Ours) => {
                host.ask(&link, host.after(ANSWER_TIME), BucketSizes { timeout: WAIT_TIME }).await
            }
            _ => Err(Error::plain("its master runs tarantool/vshard")),
        };
        host.with_master(config, id, host.after(CONNECT_TIME), fetch).await
    }

    /// `None` while a master is still measuring, or if buckets have moved since `reports`.
    pub async fn gather_basis(&self, config: &Config, reports: &Reports) -> Option<Basis> {
        if config.rebalancer_balance_by == BalanceBy::Buckets {
            return Some(Basis::Counts);
        }
        self.service.set_activity("gathering sizes");
        let unlocked = || config.sharding.iter().filter(|(_, r)| !r.lock).map(|(id, _)| id);
        let answers = join_all(unlocked().map(|id| self.fetch_sizes(config, id))).await;
        let (mut holdings, mut is_whole) = (Holdings::new(), true);
        for (id, answer) in unlocked().zip(answers) {
            match answer {
                Ok(SizeReport { buckets, is_complete, .. }) => {
                    is_whole &= is_complete && buckets.0.len() == reports[id].buckets as usize;
                    holdings.insert(id.clone(), buckets);
                }
                Err(error) => {
                    let cause = self.host.describe(&error);
                    return Some(Basis::DrainsOnly(format!(
                        "{DRAINS_ONLY}, since replicaset {id} cannot report sizes: {cause}"
                    )));
                }
            }
        }
        is_whole.then_some(Basis::Bytes(holdings))
    }
}
