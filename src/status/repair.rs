//! Plans what `vshard doctor --repair` does: which copy of each bucket stays, and which go.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::alert::list;
use super::audit::{StrayRows, Sweep};
use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::{Config, ReplicasetId};

/// What only an operator may decide.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// Whose copy of a bucket stays.
    pub keep: BTreeMap<BucketId, ReplicasetId>,
    /// Lost buckets that begin again with no rows.
    pub create: BTreeSet<BucketId>,
}

/// What one replicaset has of a bucket. With no record, that is stray rows or nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Holding {
    pub replicaset: ReplicasetId,
    pub record: Option<Record>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// The owner serves it already.
    Keep,
    /// The owner's rows are served again.
    Activate,
    Create,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    pub bucket: BucketId,
    pub action: Action,
    pub owner: Holding,
    /// Higher than any that the bucket is known to have had. It is for a record that is new.
    pub generation: u64,
    /// These are saved and deleted.
    pub delete: Vec<Holding>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Buckets with several copies of one generation, and who has them.
    pub tied: BTreeMap<BucketId, Vec<ReplicasetId>>,
    /// Buckets with no whole copy, and who has some of their rows.
    pub lost: BTreeMap<BucketId, Vec<ReplicasetId>>,
    /// Buckets that were last sent to a replicaset which is not in the config, and the source's copy.
    pub abroad: BTreeMap<BucketId, Holding>,
}

impl Plan {
    /// Whether it leaves no bucket to the operator.
    pub fn is_complete(&self) -> bool {
        self.tied.is_empty() && self.lost.is_empty() && self.abroad.is_empty()
    }
}

/// The generation of the rows, if they are all there. A source's record has that of its transfer.
fn rank(record: &Record) -> Option<u64> {
    match record.status {
        Status::Active | Status::Pinned | Status::Readonly => Some(record.generation),
        // One that was dropped by force names no destination.
        Status::Sending | Status::Sent if record.destination.is_some() => {
            Some(record.generation.saturating_sub(1))
        }
        _ => None,
    }
}

impl Holding {
    fn rank(&self) -> Option<u64> {
        self.record.as_ref().and_then(rank)
    }

    fn has(&self, is_wanted: fn(Status) -> bool) -> bool {
        self.record.as_ref().is_some_and(|record| is_wanted(record.status))
    }

    fn generation(&self) -> u64 {
        self.record.as_ref().map_or(0, |record| record.generation)
    }

    /// Whether recovery or the collector deals with this copy, once the bucket has that owner.
    fn goes_by_itself(&self, owner: &Self) -> bool {
        let is_of_a_transfer = self.has(|it| matches!(it, Status::Sent | Status::Receiving));
        self.has(|it| it == Status::Garbage)
            || is_of_a_transfer
                && (self.generation() <= owner.generation() || owner.has(Status::is_moving))
    }
}

fn holders<'a>(holdings: impl IntoIterator<Item = &'a Holding>) -> Vec<ReplicasetId> {
    holdings.into_iter().map(|holding| holding.replicaset.clone()).collect()
}

struct Planner<'a> {
    config: &'a Config,
    choices: &'a Choices,
    /// The records of each replicaset, with those that the plan creates.
    counts: BTreeMap<&'a ReplicasetId, usize>,
    plan: Plan,
}

impl Planner<'_> {
    /// The replicaset that is furthest below its share.
    fn emptiest(&mut self) -> Result<ReplicasetId, String> {
        let open = self.config.sharding.iter().filter(|(_, it)| it.weight > 0.0 && !it.lock);
        let fullness = open.map(|(id, it)| (id, self.counts[id] as f64 / it.weight));
        let (id, _) = (fullness.min_by(|a, b| a.1.total_cmp(&b.1)))
            .ok_or("--create: every replicaset is locked, or has weight 0")?;
        self.counts.entry(id).and_modify(|count| *count += 1);
        Ok(id.clone())
    }

    /// An old record may know a replicaset by its UUID.
    fn knows(&self, id: &ReplicasetId) -> bool {
        let has_uuid = |uuid| self.config.sharding.values().any(|it| it.uuid == Some(uuid));
        self.config.sharding.contains_key(id) || id.as_str().parse().is_ok_and(has_uuid)
    }

    fn judge(&mut self, bucket: BucketId, holdings: Vec<Holding>) -> Result<(), String> {
        // Such a copy is the newest one only if the config has not lost its destination.
        let is_for_stranger = |holding: &Holding| {
            let destination = holding.record.as_ref().and_then(|it| it.destination.as_ref());
            holding.has(|it| it == Status::Sent) && destination.is_some_and(|to| !self.knows(to))
        };
        let top = holdings.iter().filter_map(Holding::rank).max();
        if !self.choices.keep.contains_key(&bucket)
            && let Some(left) = holdings.iter().find(|it| it.rank() == top && is_for_stranger(it))
        {
            return Ok(_ = self.plan.abroad.insert(bucket, left.clone()));
        }
        let best = Vec::from_iter(holdings.iter().filter(|it| top.is_some() && it.rank() == top));
        let usable =
            Vec::from_iter(holdings.iter().filter(|it| !it.has(|it| it == Status::Garbage)));
        let (kept, creates) =
            (self.choices.keep.get(&bucket), self.choices.create.contains(&bucket));
        let owner = match (kept, &best[..]) {
            (Some(_), _) if creates => {
                return Err(format!("bucket {bucket} has both --keep and --create"));
            }
            (_, [_, ..]) if creates => {
                return Err(format!(
                    "--create: bucket {bucket} is not lost: {} has it",
                    list(holders(best))
                ));
            }
            (Some(kept), _) => {
                let chosen = usable.into_iter().find(|it| it.replicaset == *kept);
                let chosen = chosen
                    .ok_or_else(|| format!("--keep: {kept} has no copy of bucket {bucket}"))?;
                if !chosen.has(Status::is_readable)
                    && best
                        .iter()
                        .any(|it| it.has(Status::is_readable) && it.rank() > chosen.rank())
                {
                    return Err(format!(
                        "--keep: {} serves bucket {bucket}, and {kept} has only leftovers",
                        list(holders(best))
                    ));
                }
                chosen.clone()
            }
            (None, []) if creates => Holding { replicaset: self.emptiest()?, record: None },
            (None, []) => return Ok(_ = self.plan.lost.insert(bucket, holders(usable))),
            (None, [only]) => Holding::clone(only),
            (None, _) => return Ok(_ = self.plan.tied.insert(bucket, holders(best))),
        };
        let action = match owner.has(Status::is_readable) {
            true => Action::Keep,
            false if creates => Action::Create,
            false => Action::Activate,
        };
        let generation =
            holdings.iter().map(Holding::generation).max().unwrap_or(0).saturating_add(1);
        let must_go = |it: &Holding| match action {
            Action::Keep => *it != owner && !it.goes_by_itself(&owner),
            Action::Activate => *it != owner && !it.has(|it| it == Status::Garbage),
            Action::Create => {
                it.replicaset == owner.replicaset || !it.has(|it| it == Status::Garbage)
            }
        };
        let delete = Vec::from_iter(holdings.into_iter().filter(must_go));
        if action != Action::Keep || !delete.is_empty() {
            self.plan.steps.push(Step { bucket, action, owner, generation, delete });
        }
        Ok(())
    }
}

/// Both sweeps must have every replicaset of the config. A bucket whose records differ between them
/// is on its way, and is left alone. The error says which of the choices cannot be followed.
pub fn plan(
    config: &Config,
    [first, second]: [&Sweep; 2],
    strays: &BTreeMap<ReplicasetId, Vec<StrayRows>>,
    choices: &Choices,
) -> Result<Plan, String> {
    let all = 1..=config.bucket_count;
    if let Some(id) = choices.keep.keys().chain(&choices.create).find(|id| !all.contains(id)) {
        return Err(format!("there is no bucket {id}: bucket_count is {}", config.bucket_count));
    }
    let mut found: BTreeMap<BucketId, Vec<Holding>> = BTreeMap::new();
    let mut changing = BTreeSet::new();
    for (replicaset, ledger) in second {
        let holding = |record| Holding { replicaset: replicaset.clone(), record };
        let earlier = &first[replicaset];
        changing.extend(earlier.keys().filter(|id| !ledger.contains_key(id)));
        for (&id, entry) in ledger {
            changing.extend((entry.is_busy || earlier.get(&id) != Some(entry)).then_some(id));
            found.entry(id).or_default().push(holding(Some(entry.record())));
        }
        let ids = strays.get(replicaset).into_iter().flatten().flat_map(|it| it.bucket.parse());
        for id in ids.filter(|id| !ledger.contains_key(id)).collect::<BTreeSet<BucketId>>() {
            found.entry(id).or_default().push(holding(None));
        }
    }
    let counts = second.iter().map(|(id, ledger)| (id, ledger.len())).collect();
    let mut planner = Planner { config, choices, counts, plan: Plan::default() };
    for id in all {
        if !changing.contains(&id) {
            planner.judge(id, found.remove(&id).unwrap_or_default())?;
        } else if choices.keep.contains_key(&id) || choices.create.contains(&id) {
            return Err(format!("bucket {id} is on its way, so nothing can be chosen for it now"));
        }
    }
    Ok(planner.plan)
}

#[cfg(test)]
mod tests {
    use super::Status::*;
    use super::*;
    use crate::status::audit::Entry;

    type Copies<'a> = &'a [(&'a str, Status, u64)];

    fn plan_for(copies: Copies, choices: Choices) -> Result<Plan, String> {
        let tree = serde_json::from_str(
            r#"{"identification_mode": "name_as_key", "bucket_count": 1, "sharding": {
                "a": {"master": "auto", "replicas": {"a1": {"uri": "u:p@a:1"}}},
                "b": {"master": "auto", "replicas": {"b1": {"uri": "u:p@b:1"}}}}}"#,
        );
        let config = crate::config::parse(&tree.unwrap()).unwrap().config;
        let mut sweep = Sweep::from(["a", "b"].map(|id| (id.into(), BTreeMap::new())));
        for &(id, status, generation) in copies {
            let (id, peer) = id.split_once('>').unwrap_or((id, if id == "a" { "b" } else { "a" }));
            let destination = (!status.is_writable()).then(|| peer.into());
            let entry =
                Entry { status, destination, generation, is_partial: false, is_busy: false };
            sweep.insert(id.into(), [(1, entry)].into());
        }
        plan(&config, [&sweep, &sweep], &BTreeMap::new(), &choices)
    }

    /// The action, the owner, and whose copies go.
    fn outcome(copies: Copies, choices: Choices) -> Option<(Action, String, String)> {
        let step = plan_for(copies, choices).unwrap().steps.pop()?;
        Some((step.action, step.owner.replicaset.to_string(), list(holders(&step.delete))))
    }

    fn keep(id: &str) -> Choices {
        Choices { keep: [(1, id.into())].into(), ..Choices::default() }
    }

    fn create() -> Choices {
        Choices { create: [1].into(), ..Choices::default() }
    }

    #[test]
    fn the_newest_whole_copy_stays() {
        let cases: [(Copies, _, _, _); 4] = [
            (&[("a", Active, 1), ("b", Active, 2)], Action::Keep, "b", "a"),
            (&[("a", Active, 0), ("b", Sent, 2)], Action::Activate, "b", "a"),
            (&[("a", Sent, 1), ("b", Receiving, 1)], Action::Activate, "a", "b"),
            (&[("a", Sent, 1)], Action::Activate, "a", ""),
        ];
        for (copies, action, owner, deleted) in cases {
            let expected = Some((action, owner.to_owned(), deleted.to_owned()));
            assert_eq!(outcome(copies, Choices::default()), expected, "{copies:?}");
        }
    }

    #[test]
    fn what_recovery_and_the_collector_will_settle_is_left_to_them() {
        let cases: [Copies; 4] = [
            &[("a", Active, 3)],
            &[("a", Sent, 1), ("b", Active, 1)],
            &[("a", Sending, 1), ("b", Receiving, 1)],
            &[("a", Active, 1), ("b", Garbage, 1)],
        ];
        for copies in cases {
            assert_eq!(plan_for(copies, Choices::default()), Ok(Plan::default()), "{copies:?}");
        }
    }

    #[test]
    fn a_tie_and_a_loss_are_decided_only_by_the_operator() {
        let (tie, part): (Copies, Copies) =
            (&[("a", Active, 1), ("b", Active, 1)], &[("b", Receiving, 1)]);
        let undecided = |copies| plan_for(copies, Choices::default()).unwrap();
        assert_eq!((undecided(tie).steps.len(), undecided(tie).tied[&1].len()), (0, 2));
        assert_eq!((undecided(part).steps.len(), undecided(part).lost[&1].len()), (0, 1));
        assert_eq!(outcome(tie, keep("b")), Some((Action::Keep, "b".into(), "a".into())));
        assert_eq!(outcome(part, keep("b")), Some((Action::Activate, "b".into(), "".into())));
        assert_eq!(outcome(part, create()), Some((Action::Create, "a".into(), "b".into())));
    }

    #[test]
    fn a_bucket_that_went_to_a_replicaset_outside_the_config_is_taken_back_only_by_id() {
        let plan = plan_for(&[("a>c", Sent, 1)], Choices::default()).unwrap();
        assert_eq!((plan.steps.len(), plan.abroad.len()), (0, 1));
        let taken_back = outcome(&[("a>c", Sent, 1)], keep("a"));
        assert_eq!(taken_back, Some((Action::Activate, "a".into(), "".into())));
    }

    #[test]
    fn a_choice_that_would_throw_the_only_whole_copy_away_is_refused() {
        assert!(plan_for(&[("a", Sent, 1)], create()).is_err());
        assert!(plan_for(&[("a", Active, 1)], keep("b")).is_err());
        assert!(plan_for(&[("a", Active, 1), ("b", Receiving, 1)], keep("b")).is_err());
    }
}
