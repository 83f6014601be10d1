//! Calls to other instances. What runs at the other end is learnt for each connection, so that
//! a restart on other code is never missed.

use std::pin::pin;
use std::time::Duration;

use crate::config::{Config, InstanceId, MasterMode, ReplicasetId};
use crate::protocol::error::{Code, Error, Origin, Result};
use crate::protocol::network::{Kind, Link, Network};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Wait;
use crate::protocol::wire::{BucketTestSend, Command, Info, InfoOptions, Sync, Timeout};
use crate::routing::retry::{self, Attempt, Failure, Next};

/// A wait may be long while buckets are locked, so its connection is probed this often.
const PROBE_PAUSE: Duration = seconds(1.0);

#[allow(async_fn_in_trait)]
pub trait Peers: Network {
    /// Waits for the answer to a request that has been sent over `link`.
    async fn finish<T>(
        &self,
        link: &Self::Link,
        deadline: Instant,
        answer: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut answer = pin!(answer);
        loop {
            if let Some(result) = self.by(deadline.min(self.after(PROBE_PAUSE)), &mut answer).await
            {
                return result;
            }
            let is_silent = link.probe();
            if is_silent || self.now() >= deadline {
                let conduct = if is_silent { "stopped answering" } else { "did not answer" };
                return Err(Error::timeout(format!("instance {} {conduct}", link.label())));
            }
        }
    }

    async fn ask<C: Command>(
        &self,
        link: &Self::Link,
        deadline: Instant,
        command: C,
    ) -> Result<C::Answer> {
        self.finish(link, deadline, link.ask(command)).await
    }

    /// An open link, whose kind is known, to an instance or by default to the master.
    async fn identified_link(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<Self::Link> {
        let link = self.connect(replicaset, instance, deadline).await?;
        self.identify(&link, deadline).await.map(|()| link)
    }

    /// Learns the link's kind, unless that is known.
    async fn identify(&self, link: &Self::Link, deadline: Instant) -> Result {
        if link.kind().is_none() {
            link.set_kind(ask_kind(self, link, deadline).await?);
        }
        Ok(())
    }

    /// The same, to an instance that can take part in a transfer.
    async fn link(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<Self::Link> {
        usable(self.identified_link(replicaset, instance, deadline).await?)
    }

    /// Runs `job` on a link to the master, and again if the instance turns out not to be master.
    async fn with_any_master<T>(
        &self,
        config: &Config,
        replicaset: &ReplicasetId,
        deadline: Instant,
        mut job: impl AsyncFnMut(Self::Link) -> Result<T>,
    ) -> Result<T> {
        let is_auto = config.sharding.get(replicaset).is_some_and(|r| r.master == MasterMode::Auto);
        let mut number = 0;
        loop {
            let error = match job(self.identified_link(replicaset, None, deadline).await?).await {
                Err(error) if error.code() == Code::NonMaster => error,
                result => return result,
            };
            number += 1;
            let (failure, has_receipt) = (Failure::NotMaster, false);
            let decision =
                retry::decide(Attempt { is_write: true, is_auto, has_receipt, failure, number });
            let pause = decision.pause;
            if decision.next != Next::Retry || self.after(2 * pause) >= deadline {
                return Err(error);
            }
            self.recheck(replicaset);
            self.sleep(pause).await;
        }
    }

    /// The same, with a master that can take part in a transfer.
    async fn with_master<T>(
        &self,
        config: &Config,
        replicaset: &ReplicasetId,
        deadline: Instant,
        mut job: impl AsyncFnMut(Self::Link) -> Result<T>,
    ) -> Result<T> {
        let job = async |link| job(usable(link)?).await;
        self.with_any_master(config, replicaset, deadline, job).await
    }

    /// Waits until an upstream master's replicas have all that it has written.
    async fn sync_peer(&self, link: &Self::Link, timeout: Duration) -> Result<bool> {
        match self.ask(link, self.after(timeout + PROBE_PAUSE), Sync { timeout }).await {
            Err(error) if error.origin() != Origin::Refused => Err(error),
            result => Ok(result.is_ok()),
        }
    }
}

impl<N: Network> Peers for N {}

fn usable<L: Link>(link: L) -> Result<L> {
    if link.kind() == Some(Kind::Old) {
        Err(Error::PeerTooOld { replica: link.label() })
    } else {
        Ok(link)
    }
}

async fn ask_kind<N: Network>(network: &N, link: &N::Link, deadline: Instant) -> Result<Kind> {
    let options = Some(InfoOptions { extended: true });
    if network.ask(link, deadline, Info { options }).await?.is_ours() {
        return Ok(Kind::Ours);
    }
    // Upstream has had this command for as long as it has had the `readonly` status.
    let probe = BucketTestSend { ids: Vec::new(), options: Timeout { timeout: Duration::ZERO } };
    match network.ask(link, deadline, probe).await {
        Ok(_) => Ok(Kind::Upstream),
        Err(error) if error.origin() == Origin::Raised && error.code() == Code::Plain => {
            Ok(Kind::Old)
        }
        Err(error) => Err(error),
    }
}
