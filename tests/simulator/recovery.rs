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
            let deletions: Vec<_> = self
                .storage()
                .disk
                .rows_of(bucket)
                .map(|row| Change::Delete(bucket, row))
                .collect();
            if !deletions.is_empty() {
                self.change(reign, deletions).await?;
            }
            return self.change(reign, vec![Change::Record(bucket, None)]).await;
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
                    let edition = self.edition();
                    let witnesses = edition.replicasets().filter(|&r| r != self.replicaset());
                    let ask = |r| async move |asker: Host| asker.question(r, bucket).await;
                    let survey = self.gather(witnesses.map(ask)).await;
                    evidence.surveys.push(survey.into_iter().collect::<Result<_, _>>()?);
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
            Ok((witness.testify(bucket).await?, witness.edition()))
        });
        let (mut testimony, theirs) = answer.await?;
        testimony.knows_more =
            !trusts_config && theirs.replicasets().any(|r| asker.members[r].is_empty());
        trace!(self.world(), "host {} hears of bucket {bucket}: {testimony:?}", self.id);
        Ok(testimony)
    }

    /// Tells of the record as it was when the question came, after a short wait for replicas.
    async fn testify(&self, bucket: BucketId) -> Result<Testimony, Failure> {
        let (reign, now) = (self.reign()?, self.now());
        let look = || {
            let storage = self.storage();
            (storage.visible_record(bucket).cloned(), storage.is_busy(bucket))
        };
        let (record, was_busy) = look();
        let deleted_generation = {
            let storage = self.storage();
            let deleting = storage.disk.records.get(&bucket).filter(|_| record.is_none());
            let deleted = storage.memory.deleted.get(&bucket);
            let deleted = deleted.filter(|(_, at)| now < at + DELETIONS_REMEMBERED);
            deleting.map(|record| record.generation).or(deleted.map(|(generation, _)| *generation))
        };
        let is_unreplicated = (record.is_some() || deleted_generation.is_some())
            && !self.has(Bug::UnreplicatedOwnerTrusted)
            && (!self.await_replicas(TIMEOUT / 2).await || was_busy);
        if !self.storage().rules(reign) {
            return Err(Failure::NotMaster);
        }
        let is_busy = was_busy || look() != (record.clone(), false);
        Ok(Testimony {
            record,
            is_busy: is_busy && !self.has(Bug::NeverBusy),
            is_unreplicated,
            deleted_generation: deleted_generation.unwrap_or(0),
            ..nothing(self.replicaset())
        })
    }
}
