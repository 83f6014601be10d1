//! `vshard doctor --repair`: shows the plan of `vshard::status::repair`, asks, and carries it out.
//! src/storage/repair has the masters' side.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde_json::json;
use sha1::{Digest, Sha1};
use vshard::bucket::BucketId;
use vshard::config::{Config, ReplicasetId};
use vshard::iproto::scan;
use vshard::protocol::wire::{RepairErase, RepairKeep, RepairRead, RepairSetAside, RowsPage};
use vshard::runtime::survey::{self, block_on};
use vshard::status::alert::{Name, counted, list};
use vshard::status::audit::{self, Sweep};
use vshard::status::repair::{Action, Choices, Holding, Plan, Step, plan};
use vshard::status::scene::Scene;
use vshard::text::printable;

use crate::commands::{Failure, LOOK, Outcome, Output, answered, check_roster, diagnose, look};
use crate::file::{LoadError, Source};
use crate::ids::Ids;
use crate::masters::Masters;
use crate::render::Page;
use crate::saved_rows::Writer;

/// After the repair, the masters get this long to notice that their disputes have ended.
const SETTLING_TIME: Duration = Duration::from_secs(10);
const SETTLING_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    /// Show a plan that mends doubled and lost buckets and stray rows, ask, and carry it out
    #[arg(long, conflicts_with = "prometheus")]
    pub repair: bool,
    /// Carry the plan out without asking
    #[arg(long, requires = "repair")]
    yes: bool,
    /// Keep that replicaset's copies of these buckets, as in 7,12-15=east; may be repeated
    #[arg(long, requires = "repair", value_name = "IDS=REPLICASET", value_parser = choice)]
    keep: Vec<(Ids, ReplicasetId)>,
    /// Create these lost buckets with no rows, as in 7,12-15; may be repeated
    #[arg(long, requires = "repair", value_name = "IDS")]
    create: Vec<Ids>,
    /// A new file for the rows that are deleted [default: vshard-saved-TIME.msgpack]
    #[arg(long, requires = "repair", value_name = "PATH")]
    save: Option<PathBuf>,
}

fn choice(text: &str) -> Result<(Ids, ReplicasetId), &'static str> {
    let (ids, replicaset) =
        text.split_once('=').ok_or("expected ids and a replicaset, as in 7=east")?;
    Ok((ids.parse()?, replicaset.into()))
}

fn unusable(text: String) -> Failure {
    LoadError::Unreadable(text).into()
}

impl Options {
    fn choices(&self) -> Result<Choices, Failure> {
        let mut choices = Choices {
            create: self.create.iter().flat_map(Ids::iter).collect(),
            ..Choices::default()
        };
        for (ids, replicaset) in &self.keep {
            for id in ids.iter() {
                if choices.keep.insert(id, replicaset.clone()).is_some_and(|it| it != *replicaset) {
                    return Err(unusable(format!("--keep names two replicasets for bucket {id}")));
                }
            }
        }
        Ok(choices)
    }
}

/// A bucket that seems lost may be on any replicaset, so a plan needs the answers of all.
fn make_plan(
    config: &Config,
    choices: &Choices,
    timeout: Duration,
    pause: Duration,
) -> Result<Plan, Failure> {
    let survey = block_on(survey::survey_with_sizes(config, timeout.min(LOOK), None))?;
    let scene = Scene::new(config, &survey);
    let unanswered = |gap| Failure::Unanswered(format!("nothing is repaired without {gap}"));
    if let Some(shard) =
        scene.shards.iter().find(|it| it.master().is_none() || it.claimants().count() > 1)
    {
        return Err(unanswered(format!(
            "exactly one master in {}; `vshard status` says more",
            shard.id
        )));
    }
    check_roster(&scene)?;
    let sweep = || -> Result<Sweep, Failure> {
        let mut gaps = Vec::new();
        let sweep = answered(block_on(survey::ledgers(&scene, timeout))?, "buckets", &mut gaps);
        gaps.pop().map_or(Ok(sweep), |gap| Err(unanswered(gap)))
    };
    let first = sweep()?;
    if first.values().all(BTreeMap::is_empty) {
        return Err(Failure::Refused("the cluster has no buckets: run `vshard bootstrap`".into()));
    }
    let mut gaps = Vec::new();
    let strays = answered(block_on(survey::stray_rows(&scene, timeout))?, "rows", &mut gaps);
    let strays = strays.into_iter().filter_map(|(id, rows)| Some((id, rows?))).collect();
    gaps.pop().map_or(Ok(()), |gap| Err(unanswered(gap)))?;
    if !audit::is_conclusive(config, &first) {
        sleep(pause);
    }
    plan(config, [&first, &sweep()?], &strays, choices).map_err(unusable)
}

fn describe(holding: &Holding) -> String {
    match &holding.record {
        None => format!("the stray rows on {}", holding.replicaset),
        Some(record) if record.status.is_writable() => {
            format!("the copy on {}", holding.replicaset)
        }
        Some(record) => format!("the '{}' copy on {}", record.status, holding.replicaset),
    }
}

/// One line for all the buckets of which the same is said.
fn draw_groups(
    page: &mut Page,
    lines: impl Iterator<Item = (BucketId, String)>,
    advice: impl Fn(&Ids) -> String,
) {
    let mut groups: BTreeMap<String, Vec<BucketId>> = BTreeMap::new();
    lines.for_each(|(id, text)| groups.entry(text).or_default().push(id));
    for (text, ids) in groups {
        let (count, ids) = (counted(ids.len() as u64, "bucket"), Ids::of(ids));
        page.text(format!("{count} ({ids}): {text}.{}", advice(&ids)));
    }
}

fn draw_steps(page: &mut Page, plan: &Plan, path: &str) {
    let line = |Step { bucket, action, owner, delete, .. }: &Step| {
        let stays = match action {
            Action::Keep => format!("keep {}", describe(owner)),
            Action::Activate => format!("serve {} again", describe(owner)),
            Action::Create => format!("create with no rows on {}", owner.replicaset),
        };
        let goes = (!delete.is_empty())
            .then(|| format!(", and delete {}", list(delete.iter().map(describe))));
        (*bucket, stays + &goes.unwrap_or_default())
    };
    page.text(if plan.steps.is_empty() {
        "There is nothing to repair unasked."
    } else {
        "The plan:"
    });
    draw_groups(page, plan.steps.iter().map(line), |_| String::new());
    if plan.steps.iter().any(|step| !step.delete.is_empty()) {
        page.text(format!("Every row is saved to {path} before it is deleted."));
    }
}

fn draw_choices(page: &mut Page, plan: &Plan) {
    let abroad = plan.abroad.iter().map(|(id, Holding { replicaset, record })| {
        let to = list(record.iter().flat_map(|it| &it.destination));
        (*id, format!("sent by {replicaset} to {to}, which is not in the config"))
    });
    draw_groups(page, abroad, |ids| {
        format!(
            " Add it, or if it is gone for good, take the old rows back with --keep {ids}=REPLICASET."
        )
    });
    let tied = plan
        .tied
        .iter()
        .map(|(id, holders)| (*id, format!("{} have copies of one generation", list(holders))));
    draw_groups(page, tied, |ids| format!(" Choose one with --keep {ids}=REPLICASET."));
    let (gone, partial): (Vec<_>, Vec<_>) =
        plan.lost.iter().partition(|(_, holders)| holders.is_empty());
    let gone = gone.into_iter().map(|(id, _)| (*id, "no copy is left".to_owned()));
    draw_groups(page, gone, |ids| format!(" To begin again with no rows, add --create {ids}."));
    let partial = partial
        .into_iter()
        .map(|(id, holders)| (*id, format!("what is left on {} may lack rows", list(holders))));
    draw_groups(page, partial, |ids| {
        format!(
            " Serve that with --keep {ids}=REPLICASET, or begin again with no rows with --create {ids}."
        )
    });
}

fn is_confirmed() -> io::Result<bool> {
    write!(io::stderr(), "Carry it out? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !io::stdin().is_terminal() {
        writeln!(io::stderr())?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

struct Repair {
    masters: Masters,
    timeout: Duration,
    /// Present if the plan deletes anything.
    file: Option<Writer>,
}

/// The digests of one copy's rows that are in the file.
type Saved = HashSet<[u8; 20]>;

impl Repair {
    /// Returns whether the page is the last.
    fn save(
        &mut self,
        id: BucketId,
        from: &ReplicasetId,
        page: RowsPage,
        saved: &mut Saved,
    ) -> Result<bool, String> {
        if let (Some((space, rows)), Some(file)) = (page.rows, &mut self.file) {
            let is_new = |row: &&[u8]| {
                saved.insert(Sha1::new_with_prefix(&space).chain_update(row).finalize().into())
            };
            let rows = Vec::from_iter(scan::values(&rows).filter(is_new));
            file.add(from, id, &space, &rows)
                .map_err(|error| format!("rows cannot be saved: {error}"))?;
        }
        Ok(page.is_last)
    }

    fn sync(&self) -> Result<(), String> {
        self.file
            .iter()
            .try_for_each(Writer::sync)
            .map_err(|error| format!("rows cannot be saved: {error}"))
    }

    async fn keep(&self, step: &Step) -> Result<(), String> {
        let Step { bucket: id, owner, generation, .. } = step.clone();
        let command = RepairKeep { id, expected: owner.record, generation };
        self.masters.request(&owner.replicaset, self.timeout, command).await.map(drop)
    }

    /// No row is deleted before all are on disk here, and the copy that stays is known to be safe.
    async fn carry_out(&mut self, step: &Step) -> Result<(), String> {
        let (id, timeout, mut all_saved) = (step.bucket, self.timeout, Vec::new());
        for Holding { replicaset, record } in &step.delete {
            self.masters
                .request(replicaset, timeout, RepairSetAside { id, expected: record.clone() })
                .await?;
            let (mut saved, mut is_done) = (Saved::new(), false);
            while !is_done {
                let page = self.masters.request(replicaset, timeout, RepairRead {}).await?;
                is_done = self.save(id, replicaset, page, &mut saved)?;
            }
            all_saved.push(saved);
        }
        self.sync()?;
        if step.action != Action::Create {
            self.keep(step).await?;
        }
        for (Holding { replicaset, .. }, mut saved) in step.delete.iter().zip(all_saved) {
            let (count, mut is_done) = (saved.len(), false);
            while !is_done {
                let page = self.masters.request(replicaset, timeout, RepairErase {}).await?;
                is_done = self.save(id, replicaset, page, &mut saved)?;
            }
            if saved.len() > count {
                self.sync()?;
            }
        }
        if step.action == Action::Create { self.keep(step).await } else { Ok(()) }
    }
}

/// A master notices within moments that a copy which it disputed has gone.
fn await_settling(config: &Config) -> io::Result<()> {
    let (started, passing) =
        (Instant::now(), [Name::StaleBuckets, Name::RebalancingBlocked, Name::BucketGcError]);
    while look(config, LOOK)?.alerts.iter().any(|it| passing.contains(&it.name))
        && started.elapsed() < SETTLING_TIME
    {
        sleep(SETTLING_PAUSE);
    }
    Ok(())
}

pub fn run(
    source: &Source,
    timeout: Duration,
    stuck_after: Duration,
    options: &Options,
    output: &Output,
) -> Result<Outcome, Failure> {
    let (config, choices) = (source.load(None)?.config, options.choices()?);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let path = options.save.clone().unwrap_or_else(|| format!("vshard-saved-{now}.msgpack").into());
    let (plan, name) = (
        make_plan(&config, &choices, timeout, stuck_after)?,
        printable(path.display().to_string()),
    );
    output.show(&json!({ "plan": plan }), |page| {
        draw_steps(page, &plan, &name);
        draw_choices(page, &plan);
    })?;
    if !plan.steps.is_empty() {
        if !options.yes && !is_confirmed()? {
            return Err(Failure::Refused(
                "nothing was changed. A script confirms with --yes".into(),
            ));
        } else if !options.yes
            && make_plan(&config, &choices, timeout, Duration::ZERO)?.steps != plan.steps
        {
            return Err(Failure::Refused(
                "the buckets have changed since the plan was made, so nothing was done".into(),
            ));
        }
        let deletes = plan.steps.iter().any(|step| !step.delete.is_empty());
        let file = deletes.then(|| Writer::create(&path)).transpose()?;
        let (mut repair, mut done) =
            (Repair { masters: Masters::new(&config), timeout, file }, 0_u64);
        let result = block_on(async {
            for step in &plan.steps {
                repair
                    .carry_out(step)
                    .await
                    .map_err(|cause| format!("bucket {}: {cause}", step.bucket))?;
                done += 1;
            }
            repair.sync()
        })?;
        let saved = repair.file.as_ref().map(|file| file.rows);
        drop(repair);
        let value = json!({ "repaired": done, "saved_rows": saved.unwrap_or(0), "file": saved.map(|_| &name) });
        output.show(&value, |page| {
            page.text(format!("Repaired {}.", counted(done, "bucket")));
            if let Some(rows) = saved {
                page.text(format!(
                    "Saved {} to {name}, which `vshard load` can write back.",
                    counted(rows, "row")
                ));
            }
        })?;
        result.map_err(|cause| {
            Failure::Refused(format!("the repair stopped at {cause}. Running it again is safe"))
        })?;
        if plan.is_complete() {
            await_settling(&config)?;
        }
    }
    let outcome = diagnose(&config, timeout, stuck_after, false, output)?;
    Ok(if plan.is_complete() { outcome } else { Outcome::Problem })
}
