//! What each sub-command asks, shows and exits with.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use console::Term;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;
use vshard::config::{Config, ConfigError, ReplicasetId};
use vshard::rebalancer::select::{Masters, select};
use vshard::routing::view::Trouble;
use vshard::runtime::survey::{self, block_on};
use vshard::status::alert::Name;
use vshard::status::audit;
use vshard::status::forecast::forecast;
use vshard::status::outline::Outline;
use vshard::status::rebalancing::State;
use vshard::status::scene::{Member, Scene, Shard};
use vshard::status::schemas;
use vshard::status::sizes::intent;
use vshard::status::top::Query;
use vshard::status::{ClusterStatus, assess};
use vshard::text::printable;

use crate::file::{Coverage, LoadError, Source};
use crate::render::{self, Page};

/// How long instances have for one look, where a command takes many.
pub const LOOK: Duration = Duration::from_secs(5);

/// The exit codes.
#[derive(Clone, Copy)]
pub enum Outcome {
    Well = 0,
    Problem = 1,
    Unusable = 2,
    NoVerdict = 3,
}

pub enum Failure {
    Config(LoadError),
    System(io::Error),
    /// The cluster cannot do what was asked.
    Refused(String),
    /// Too little of it answered in time.
    Unanswered(String),
}

impl From<LoadError> for Failure {
    fn from(error: LoadError) -> Self {
        Self::Config(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn show(&self, value: &impl Serialize, draw: impl FnOnce(&mut Page)) -> io::Result<()> {
        let text = match self.json {
            true => serde_json::to_string(value)? + "\n",
            false => Page::draw(draw),
        };
        io::stdout().write_all(text.as_bytes())
    }

    pub fn fail(&self, failure: Failure) -> Outcome {
        let (text, outcome) = match failure {
            // Whoever closed the pipe has read all that it wanted.
            Failure::System(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Outcome::NoVerdict;
            }
            Failure::System(error) => (error.to_string(), Outcome::NoVerdict),
            Failure::Refused(text) => (text, Outcome::Problem),
            Failure::Unanswered(text) => (text, Outcome::NoVerdict),
            Failure::Config(LoadError::Unreadable(text)) => (text, Outcome::Unusable),
            Failure::Config(LoadError::Invalid(error)) => (error.to_string(), Outcome::Unusable),
        };
        // There is nowhere left to report a failure to write this.
        _ = match self.json {
            true => writeln!(io::stdout(), "{}", json!({ "error": text })),
            false => writeln!(io::stderr(), "vshard: {text}"),
        };
        outcome
    }
}

/// A file that only its owner can read. One that exists is never replaced.
pub fn create_file(path: &Path) -> Result<File, Failure> {
    File::options().write(true).create_new(true).mode(0o600).open(path).map_err(|error| {
        let name = printable(path.display().to_string());
        LoadError::Unreadable(format!("{name} cannot be created: {error}")).into()
    })
}

/// With another list of replicasets or another count than the masters have, a command that
/// creates buckets would give some of them a second owner.
pub fn check_roster(scene: &Scene) -> Result<(), Failure> {
    let own = Outline::of(scene.config);
    let differs = |master: &&Member| {
        let digest = master.report().and_then(|report| report.config_digest.as_ref());
        digest
            .and_then(|it| scene.survey.outlines.get(it))
            .is_some_and(|it| !it.has_same_roster(&own))
    };
    scene.shards.iter().filter_map(Shard::master).find(differs).map_or(Ok(()), |master| {
        Err(Failure::Refused(format!(
            "the config on {} has other replicasets or another bucket_count than this file, so \
             nothing was changed. `vshard status` shows the difference",
            master.label
        )))
    })
}

pub fn look(config: &Config, timeout: Duration) -> io::Result<ClusterStatus> {
    Ok(assess(config, &block_on(survey::survey(config, timeout))?))
}

pub fn check(source: &Source, output: &Output) -> Result<Outcome, Failure> {
    let mut coverage = Coverage::default();
    let (config, problems, warnings) = match source.load(Some(&mut coverage)) {
        Ok(parsed) => (Some(parsed.config), Vec::new(), parsed.warnings),
        Err(LoadError::Invalid(ConfigError { problems, warnings })) => (None, problems, warnings),
        Err(unreadable) => return Err(unreadable.into()),
    };
    let checked = config.map(|config| (select(&config, &Masters::new()), config));
    let value = json!({
        "is_valid": checked.is_some(),
        "errors": problems,
        "warnings": warnings,
        "tarantool": coverage.tarantool,
        "not_checked": coverage.not_checked,
        "rebalancer": checked.as_ref().map(|(placement, _)| placement),
        "config": checked.as_ref().map(|(_, config)| config),
    });
    output.show(&value, |page| {
        page.remarks(&problems, &warnings);
        match &checked {
            Some((placement, config)) => page.valid_config(&source.name(), config, placement),
            None => page.text(format!("{} is not a valid config.", source.name())),
        }
        if let Some(version) = &coverage.tarantool {
            page.text(format!("Judged by Tarantool {}.", printable(version)));
        }
        page.gaps(&coverage.not_checked);
    })?;
    Ok(if checked.is_some() { Outcome::Well } else { Outcome::Problem })
}

pub fn status(
    source: &Source,
    timeout: Duration,
    watch: Option<Duration>,
    output: &Output,
) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    let terminal = Term::stdout();
    loop {
        let status = look(&config, timeout)?;
        if watch.is_some() && !output.json && terminal.is_term() {
            terminal.clear_screen()?;
        }
        output.show(&status, |page| {
            page.status(&status);
            if watch.is_some() {
                page.gap();
            }
        })?;
        match watch {
            Some(interval) => sleep(interval),
            None if status.alerts.is_empty() => return Ok(Outcome::Well),
            None => return Ok(Outcome::Problem),
        }
    }
}

pub fn plan(source: &Source, timeout: Duration, output: &Output) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    let mut survey = block_on(survey::survey_with_sizes(&config, timeout, Some(timeout)))?;
    // Under a new config, moves that were made by hand count like any other.
    survey.answers.values_mut().flatten().for_each(|r| r.sent_by_hand = Default::default());
    let (scene, mut status) = (Scene::new(&config, &survey), assess(&config, &survey));
    let forecast = scene.loads().map(|loads| forecast(&scene, &intent(&scene, &loads)));
    let is_blind = status.alerts.iter().any(|alert| alert.name == Name::SizesUnknown);
    let forecast = forecast.filter(|_| is_blind || status.rebalancer.awaits_sizes_of.is_empty());
    let (is_known, is_off) = (forecast.is_some(), status.rebalancer.placement.replicaset.is_none());
    // The cluster has yet to get this config, so most alerts only say that.
    status.alerts.retain(|alert| match alert.name {
        Name::DrainBlocked | Name::SchemaDrift | Name::SizesUnknown => true,
        Name::NoRebalancer => is_off,
        _ => !is_known,
    });
    status.alerts.extend(forecast.iter().flat_map(|forecast| forecast.alerts.clone()));
    let replicasets = status.replicasets.iter().map(|(id, replicaset)| {
        let outlook = forecast.as_ref().map(|forecast| forecast.replicasets[id].clone());
        let mut value = json!(outlook.unwrap_or_default());
        (value["buckets"], value["ideal"]) = (json!(replicaset.buckets), json!(replicaset.ideal));
        (id, value)
    });
    let value = json!({
        "replicasets": replicasets.collect::<BTreeMap<_, _>>(),
        "moves": forecast.as_ref().map(|forecast| &forecast.moves),
        "bytes": forecast.as_ref().and_then(|forecast| forecast.bytes),
        "rebalancer": status.rebalancer.placement,
        "alerts": status.alerts,
    });
    output.show(&value, |page| page.plan(&status, forecast.as_ref()))?;
    Ok(match (is_known, status.alerts.is_empty()) {
        (false, _) => Outcome::NoVerdict,
        (true, true) => Outcome::Well,
        (true, false) => Outcome::Problem,
    })
}

pub fn top(
    source: &Source,
    query: Query,
    timeout: Duration,
    output: &Output,
) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    let top = block_on(survey::top(&config, query, timeout))?;
    output.show(&top, |page| page.top(&top))?;
    Ok(if top.not_checked.is_empty() { Outcome::Well } else { Outcome::NoVerdict })
}

/// What `wait` waits for.
#[derive(Clone, Copy)]
pub enum Goal {
    Balanced,
    Healthy,
}

impl Goal {
    /// One line on what the cluster lacks, until it has reached the goal.
    fn obstacle(self, status: &ClusterStatus) -> Option<String> {
        match self {
            Self::Healthy => status.alerts.first().map(|a| format!("{}: {}", a.name, a.message)),
            Self::Balanced => {
                // A replica's count of buckets may be out of date, so only the masters' will do.
                let is_reached = status.rebalancer.state == State::Balanced
                    && status.replicasets.values().all(|replicaset| replicaset.master.is_some());
                (!is_reached).then(|| render::waiting_for(status))
            }
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Balanced => "balanced",
            Self::Healthy => "healthy",
        }
    }
}

pub fn wait(
    source: &Source,
    goal: Goal,
    timeout: Option<Duration>,
    interval: Duration,
    output: &Output,
) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    let started = Instant::now();
    let time_left = || timeout.map_or(Duration::MAX, |all| all.saturating_sub(started.elapsed()));
    let style = ProgressStyle::with_template("[{bar:20.green}] {wide_msg}");
    let bar =
        ProgressBar::new(0).with_style(style.map_err(io::Error::other)?.progress_chars("#>-"));
    let (mut most_left, mut last_line) = (0, String::new());
    let mut status = look(&config, time_left().min(LOOK))?;
    while let Some(line) = goal.obstacle(&status) {
        if let Some(progress) = &status.rebalancer.progress {
            let moved = progress.moved.map_or(0, |moved| moved.buckets);
            most_left = most_left.max(progress.buckets_left + moved);
            bar.set_length(most_left);
            bar.set_position(most_left - progress.buckets_left);
        }
        // A log gets a line for each change, in place of the bar.
        if bar.is_hidden() && line != last_line {
            writeln!(io::stderr(), "{line}")?;
        }
        bar.set_message(line.clone());
        last_line = line;
        sleep(interval.min(time_left()));
        let next = look(&config, time_left().min(LOOK))?;
        // A look that the deadline cut short would blame instances that had no time to answer.
        if time_left().is_zero() {
            break;
        }
        status = next;
    }
    bar.finish_and_clear();
    let is_reached = goal.obstacle(&status).is_none();
    output.show(&status, |page| {
        page.status(&status);
        if !is_reached {
            page.gap();
            page.text(format!(
                "The time is up, and the cluster is not known to be {}.",
                goal.word()
            ));
        }
    })?;
    Ok(if is_reached { Outcome::Well } else { Outcome::NoVerdict })
}

/// The answers that came; each failure becomes a line of `gaps`.
pub fn answered<T>(
    answers: BTreeMap<ReplicasetId, Result<T, Trouble>>,
    what: &str,
    gaps: &mut Vec<String>,
) -> BTreeMap<ReplicasetId, T> {
    let kept = answers.into_iter().filter_map(|(id, answer)| {
        let failed = |trouble| gaps.push(format!("the {what} of {id}: its master {trouble}"));
        let value = answer.map_err(failed).ok()?;
        Some((id, value))
    });
    kept.collect()
}

/// `vshard doctor`.
pub fn diagnose(
    config: &Config,
    timeout: Duration,
    stuck_after: Duration,
    as_gauges: bool,
    output: &Output,
) -> Result<Outcome, Failure> {
    let survey = block_on(survey::survey_with_sizes(config, timeout.min(LOOK), None))?;
    let scene = Scene::new(config, &survey);
    let headless = scene.shards.iter().filter(|shard| shard.master().is_none());
    let mut gaps: Vec<_> = headless
        .map(|shard| format!("{}: no master; `vshard status` says why", shard.id))
        .collect();

    let mut sweep = || {
        let ledgers = block_on(survey::ledgers(&scene, timeout));
        ledgers.map(|ledgers| answered(ledgers, "buckets", &mut gaps))
    };
    let first = sweep()?;
    let mut audit = if audit::is_conclusive(config, &first) {
        audit::audit(config, &first, &first)
    } else {
        sleep(stuck_after);
        audit::audit(config, &first, &sweep()?)
    };
    let mut skipped = Vec::new();
    for (id, rows) in answered(block_on(survey::stray_rows(&scene, timeout))?, "rows", &mut gaps) {
        match rows {
            None => skipped.push(format!("the rows of {id}: its master runs tarantool/vshard")),
            Some(rows) if rows.is_empty() => {}
            Some(rows) => _ = audit.stray_rows.insert(id, rows),
        }
    }
    gaps.dedup();
    let alerts = [audit.alerts(), schemas::alerts(&scene)].concat();
    let outcome = match (alerts.is_empty(), gaps.is_empty()) {
        (false, _) => Outcome::Problem,
        (true, false) => Outcome::NoVerdict,
        (true, true) => Outcome::Well,
    };
    gaps.append(&mut skipped);
    let value = json!({ "findings": audit, "alerts": alerts, "not_checked": gaps });
    match as_gauges {
        true => io::stdout().write_all(render::audit_gauges(&alerts).as_bytes())?,
        false => output.show(&value, |page| page.diagnosis(config, &alerts, &gaps))?,
    }
    Ok(outcome)
}
