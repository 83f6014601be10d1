//! Gathers the evidence that the production [`judge`] asks for, acts on its verdicts, and
//! collects garbage.

use vshard::bucket::BucketId;
use vshard::bucket::recovery::{Evidence, Testimony, Verdict, judge};
use vshard::bucket::state::{Record, Status};
use vshard::routing::retry::Failure;

use crate::bugs::Bug;
use crate::replication::Change;
use crate::scheduler::{FOREVER, Host, MS, SECOND, Time};
use crate::storage::TIMEOUT;
use crate::world::{World, number, replicaset_id, trace};

const DELETIONS_REMEMBERED: Time = 60 * SECOND;

fn nothing(replicaset: usize) -> Testimony {
    Testimony {
        replicaset: replicaset_id(replicaset),
        record: None,
        is_busy: false,
        is_unreplicated: false,
        deleted_generation: 0,
        is_unknown: false,
        knows_more: false,
    }
}

impl Host {
    /// Runs for as long as the reign lasts.
    pub async fn recover(&self, reign: u32) {
        let waiting = |world: &World| -> Vec<BucketId> {
            let storage = &world.storages[self.id];
            storage.disk.unsettled.iter().copied().filter(|b| !storage.is_busy(*b)).collect()
        };
        let is_deposed = |world: &World| !world.storages[self.id].rules(reign);
        let mut pause = 0;
        loop {
            self.until(FOREVER, |world| is_deposed(world) || !waiting(world).is_empty()).await;
            if is_deposed(&self.world()) {
                return;
            }
            let (buckets, mut is_stuck) = (waiting(&self.world()), false);
            for bucket in buckets {
                is_stuck |= self.settle(reign, bucket).await.is_err();
            }
            pause = if is_stuck { (pause * 2).clamp(20 * MS, 500 * MS) } else { 0 };
            self.sleep(pause).await;
        }
    }

    async fn settle(&self, reign: u32, bucket: BucketId) -> Result<(), Failure> {
        let idle_record = || {
            let storage = self.storage();
            storage.disk.records.get(&bucket).filter(|_| !storage.is_busy(bucket)).cloned()
        };
        let Some(record) = idle_record().filter(|r| !r.status.is_writable()) else { return Ok(()) };
        if record.status == Status::Garbage {
            let changes = vec![Change::DeleteRows(bucket), Change::Record(bucket, None)];
            return self.change_records(reign, changes).await;
        }
        let verdict = self.try_case(bucket, &record).await?;
        trace!(self.world(), "host {} judges bucket {bucket}: {verdict:?}", self.id);
        match verdict {
            Verdict::Become { status, owner } if idle_record() == Some(record) => {
                self.turn(reign, &[bucket], status, owner.as_ref()).await
            }
            _ => Err(Failure::Other),
        }
    }

    async fn try_case(&self, bucket: BucketId, record: &Record) -> Result<Verdict, Failure> {
        let (own, mut evidence) = (replicaset_id(self.replicaset()), Evidence::default());
        loop {
            match judge(&own, record, &evidence) {
                Verdict::AskPeer => {
                    let peer = record.destination.as_ref().expect("only a named peer is asked");
                    evidence.peer = Some(self.question(number(peer.as_str()), bucket).await?);
                }
                Verdict::Survey if self.has(Bug::NoSurvey) => evidence.surveys.push(Vec::new()),
                Verdict::Survey => {
                    let (edition, mut survey) = (self.edition(), Vec::new());
                    for witness in edition.replicasets().filter(|&r| r != self.replicaset()) {
                        survey.push(self.question(witness, bucket).await?);
                    }
                    evidence.surveys.push(survey);
                }
                verdict => return Ok(verdict),
            }
        }
    }

    async fn question(&self, replicaset: usize, bucket: BucketId) -> Result<Testimony, Failure> {
        let (asker, trusts_config) = (self.edition(), self.has(Bug::StaleConfigTrusted));
        if asker.members[replicaset].is_empty() {
            return Ok(Testimony { is_unknown: !trusts_config, ..nothing(replicaset) });
        }
        let master = self.master_of(replicaset).ok_or(Failure::Unsent)?;
        let answer = self.call(master, TIMEOUT, async move |witness| {
            witness.reign()?;
            let knows_more = witness.edition().replicasets().any(|r| asker.members[r].is_empty());
            Ok(Testimony { knows_more: knows_more && !trusts_config, ..witness.testify(bucket) })
        });
        let testimony = answer.await?;
        trace!(self.world(), "host {} hears of bucket {bucket}: {testimony:?}", self.id);
        Ok(testimony)
    }

    fn testify(&self, bucket: BucketId) -> Testimony {
        let world = self.world();
        let storage = &world.storages[self.id];
        let deleted = storage.memory.deleted.get(&bucket);
        let deleted = deleted.filter(|(_, at)| world.scheduler.now < at + DELETIONS_REMEMBERED);
        Testimony {
            record: storage.disk.records.get(&bucket).cloned(),
            is_busy: storage.is_busy(bucket) && world.bug != Some(Bug::NeverBusy),
            is_unreplicated: !world.replicas_have(self.id, storage.disk.vclock)
                && world.bug != Some(Bug::UnreplicatedOwnerTrusted),
            deleted_generation: deleted.map_or(0, |(generation, _)| *generation),
            ..nothing(self.replicaset())
        }
    }
}
