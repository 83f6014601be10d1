//! Asks other masters about buckets until there is a verdict on each.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Kind, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{Asker, BucketReport, GetBucketReports, RecoveryBucketStat};
use crate::storage::context::Context;
use crate::storage::host::{RecordStore, Replication, RestoreMark, RoleControl};
use crate::storage::ownership::Ownership;
use crate::storage::records::Records;
use crate::storage::recovery::verdict::{Answer, Evidence, Verdict, judge};
use crate::storage::role::Role;

const CONNECT_TIME: Duration = seconds(1.0);
const ANSWER_TIME: Duration = seconds(3.0);
const SYNC_TIME: Duration = seconds(1.0);
/// Upstream's storages take one request for each bucket, and this many are sent at once.
const UPSTREAM_WINDOW: usize = 64;

pub struct Case {
    pub id: BucketId,
    pub record: Record,
    evidence: Evidence,
    verdict: Option<Verdict>,
}

/// A case whose record may change.
pub struct Decision {
    pub case: Case,
    pub status: Status,
    pub owner: Option<ReplicasetId>,
}

/// The cases to ask each replicaset about, by their positions.
type Questions = BTreeMap<ReplicasetId, Vec<usize>>;

/// Finds out from the other masters what has become of buckets.
pub struct Inquiry<H: RecordStore + Replication + RestoreMark + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    ownership: Rc<Ownership<H>>,
}

impl<H: RecordStore + Replication + RestoreMark + RoleControl> Inquiry<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        ownership: &Rc<Ownership<H>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            ownership: ownership.clone(),
        })
    }

    /// Also says whether the config there has a replicaset that this one lacks.
    async fn ask_ours(
        &self,
        link: &H::Link,
        ids: &[BucketId],
    ) -> Result<(Vec<BucketReport>, bool)> {
        let place = self.context.place();
        let question = GetBucketReports {
            ids: ids.to_vec(),
            roster_digest: place.roster_digest().to_owned(),
            asker: Asker { is_provisional: !self.role.is_caught_up() },
        };
        let mut answer = self.host.ask(link, self.host.after(ANSWER_TIME), question).await?;
        // An old record may know a replicaset by its UUID.
        for named in
            answer.buckets.iter_mut().flat_map(|s| &mut s.record).flat_map(|r| &mut r.destination)
        {
            if let Ok(id) = place.find(named.as_str()) {
                *named = id.clone();
            }
        }
        let knows_more =
            answer.replicasets.iter().flatten().any(|id| place.find(id.as_str()).is_err());
        Ok((answer.buckets, knows_more))
    }

    async fn ask_upstream(&self, link: &H::Link, ids: &[BucketId]) -> Result<Vec<BucketReport>> {
        let mut stats = Vec::new();
        for window in ids.chunks(UPSTREAM_WINDOW) {
            let deadline = self.host.after(ANSWER_TIME);
            let answers: Vec<_> =
                window.iter().map(|&id| link.ask(RecoveryBucketStat { id })).collect();
            for answer in answers {
                stats.push(self.host.finish(link, deadline, answer).await?);
            }
        }
        let is_unreplicated =
            stats.iter().any(Option::is_some) && !self.host.sync_peer(link, SYNC_TIME).await?;
        let reports = stats.into_iter().map(|stat| BucketReport {
            is_busy: stat.as_ref().is_some_and(|stat| stat.is_transfering == Some(true)),
            record: stat.map(|stat| Record::new(stat.status, stat.generation)),
            is_unreplicated,
            ..BucketReport::default()
        });
        Ok(reports.collect())
    }

    /// One replicaset's answer about each of the buckets.
    async fn ask_replicaset(
        &self,
        named: &ReplicasetId,
        ids: Vec<BucketId>,
    ) -> Result<Vec<Answer>> {
        let place = self.context.place();
        let known = place.find(named.as_str()).ok();
        let (mut reports, mut knows_more) = (vec![BucketReport::default(); ids.len()], false);
        if let Some(replicaset) = known {
            let ask = async |link: H::Link| match link.kind() {
                Some(Kind::Ours) => self.ask_ours(&link, &ids).await,
                _ => Ok((self.ask_upstream(&link, &ids).await?, false)),
            };
            let deadline = self.host.after(CONNECT_TIME);
            (reports, knows_more) =
                self.host.with_master(&place.config, replicaset, deadline, ask).await?;
        }
        if reports.len() != ids.len() {
            return Err(Error::plain("its answer does not cover every bucket"));
        }
        let (replicaset, is_unknown) = (known.unwrap_or(named), known.is_none());
        let answer =
            |report| Answer { replicaset: replicaset.clone(), report, is_unknown, knows_more };
        Ok(reports.into_iter().map(answer).collect())
    }

    /// Asks the replicasets at once. A case that cannot get an answer waits.
    async fn gather(
        &self,
        cases: &mut [Case],
        questions: Questions,
        note: fn(&mut Evidence, Answer),
    ) {
        let ids = |positions: &[usize]| positions.iter().map(|&i| cases[i].id).collect();
        let results = join_all(questions.iter().map(|(r, p)| self.ask_replicaset(r, ids(p)))).await;
        for ((replicaset, positions), result) in questions.iter().zip(results) {
            match result {
                Ok(answers) => {
                    positions
                        .iter()
                        .zip(answers)
                        .for_each(|(&i, a)| note(&mut cases[i].evidence, a));
                }
                Err(error) => {
                    let cause = self.host.describe(&error);
                    let reason = format!("replicaset {replicaset} cannot be asked: {cause}");
                    let verdict = Verdict::Wait { reason };
                    positions.iter().for_each(|&i| cases[i].verdict = Some(verdict.clone()));
                }
            }
        }
    }

    /// Judges the open cases, and gathers what that asks for. Returns false once none is open.
    async fn hold_round(&self, cases: &mut [Case]) -> bool {
        let (place, mut peers, mut surveyed) = (self.context.place(), Questions::new(), Vec::new());
        for (i, case) in cases.iter_mut().enumerate().filter(|(_, case)| case.verdict.is_none()) {
            match (judge(&place.replicaset, &case.record, &case.evidence), &case.record.destination)
            {
                (Verdict::AskPeer, Some(peer)) => peers.entry(peer.clone()).or_default().push(i),
                (Verdict::Survey, _) => {
                    case.evidence.surveys.push(Vec::new());
                    surveyed.push(i);
                }
                (verdict, _) => case.verdict = Some(verdict),
            }
        }
        let is_open = !peers.is_empty() || !surveyed.is_empty();
        self.gather(cases, peers, |evidence, answer| evidence.peer = Some(answer)).await;
        if !surveyed.is_empty() {
            let others = place.config.sharding.keys().filter(|id| **id != place.replicaset);
            let witnesses = others.map(|id| (id.clone(), surveyed.clone())).collect();
            let note: fn(&mut Evidence, Answer) = |evidence, answer| {
                evidence.surveys.last_mut().expect("a survey has been begun").push(answer);
            };
            self.gather(cases, witnesses, note).await;
        }
        is_open
    }

    /// Nothing is working on the bucket, and its record is still the one that was judged.
    pub fn still_stands(&self, case: &Case) -> bool {
        // A master that has gained authority may have given its word against a provisional master's
        // verdict.
        case.evidence.is_provisional != self.role.is_caught_up()
            && !self.records.is_busy(case.id)
            && self.host.record(case.id).is_ok_and(|now| now.as_ref() == Some(&case.record))
    }

    /// Returns what may be done, and why the first of the other buckets must wait. Busy buckets
    /// are left out.
    pub async fn decide(&self, ids: &[BucketId]) -> Result<(Vec<Decision>, Option<String>)> {
        let is_provisional = !self.role.is_caught_up();
        let (place, mut cases) = (self.context.place(), Vec::new());
        for &id in ids {
            let is_open =
                |record: &Record| !record.status.is_writable() && !self.records.is_busy(id);
            if let Some(record) = self.host.record(id)?.filter(is_open) {
                let may_be_partial = self.ownership.may_be_partial(id, &record);
                let evidence = Evidence { is_provisional, may_be_partial, ..Evidence::default() };
                cases.push(Case { id, record, evidence, verdict: None });
            }
        }
        while self.hold_round(&mut cases).await {}
        let (mut decisions, mut problem) = (Vec::new(), None);
        // A survey under the old config may have missed a replicaset.
        for mut case in cases.into_iter().filter(|_| self.context.is_at(&place)) {
            match case.verdict.take() {
                Some(Verdict::Become { status, owner }) => {
                    decisions.push(Decision { case, status, owner })
                }
                Some(Verdict::Wait { reason }) if problem.is_none() && self.still_stands(&case) => {
                    problem = Some(format!(
                        "bucket {} stays '{}': {reason}",
                        case.id, case.record.status
                    ));
                }
                _ => {}
            }
        }
        Ok((decisions, problem))
    }
}
