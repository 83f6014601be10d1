//! Lays answers out for people. All text from users and peers has been made printable already.

use std::ops::Range;
use std::time::Duration;

use console::{Alignment, Style, Term, measure_text_width, pad_str, style, truncate_str};
use indicatif::{BinaryBytes, HumanCount, HumanDuration};
use vshard::bucket::state::Status;
use vshard::config::{Config, InstanceId, MasterMode, Remark};
use vshard::rebalancer::plan::Move;
use vshard::rebalancer::select::Placement;
use vshard::rebalancer::size::Memory;
use vshard::routing::view::TroubleKind;
use vshard::status::alert::{Alert, Name, Severity, counted, list};
use vshard::status::forecast::Forecast;
use vshard::status::rebalancing::{Progress, State};
use vshard::status::routers::RouterStatus;
use vshard::status::top::Top;
use vshard::status::{ClusterStatus, Health, InstanceStatus, ReplicasetStatus, Role};
use vshard::storage::transfer::outgoing::{LargeTransfer, TransferPhase};
use vshard::text::{bytes, printable};

const BAR_CELLS: u64 = 30;
/// In a narrower terminal, a status leaves out bytes and memory.
const COLUMNS_FOR_SIZES: usize = 76;

pub struct Page {
    /// Absent where the output goes to a program, which is better off with whole lines.
    width: Option<usize>,
    lines: Vec<String>,
}

fn number(count: Option<u32>) -> String {
    count.map_or("?".to_owned(), |count| count.to_string())
}

fn size(count: Option<u64>) -> String {
    count.map(bytes).unwrap_or_default()
}

fn fullness(memory: Option<Memory>) -> String {
    let text = |memory: Memory| match (memory.room(), format!("{}%", memory.percent())) {
        (0, text) => style(text).red().to_string(),
        (_, text) => text,
    };
    memory.map(text).unwrap_or_default()
}

fn why_unknown(status: &ClusterStatus) -> String {
    match &status.rebalancer.awaits_sizes_of[..] {
        [] => "not every bucket is accounted for".to_owned(),
        ids => format!("the buckets of {} have not all been measured yet", list(ids)),
    }
}

/// The doctor's alerts in Prometheus's text format, as lua/vshard/metrics.lua gives the others.
pub fn audit_gauges(alerts: &[Alert]) -> String {
    let is_doctors = |name: &&Name| name.is_of_audit() || **name == Name::SchemaDrift;
    let lines = Name::ALL.iter().filter(is_doctors).map(|name| {
        let count = alerts.iter().filter(|alert| alert.name == *name).count();
        let severity = name.severity();
        format!(
            "vshard_alert{{name=\"{name}\",severity=\"{severity}\",source=\"doctor\"}} {count}\n"
        )
    });
    let head =
        "# HELP vshard_alert How many alerts of that name stand.\n# TYPE vshard_alert gauge\n";
    std::iter::once(head.to_owned()).chain(lines).collect()
}

fn replicaset_state(replicaset: &ReplicasetStatus) -> String {
    let states = replicaset.bucket_states.iter().flatten();
    let unusual = states.filter(|(status, count)| **status != Status::Active && **count > 0);
    let mut notes: Vec<_> = unusual.map(|(status, count)| format!("{count} {status}")).collect();
    if replicaset.lock {
        notes.insert(0, "locked".to_owned());
    }
    match &replicaset.removal {
        Some(removal) if removal.is_safe => notes.insert(0, style("drained").green().to_string()),
        Some(_) => notes.insert(0, "draining".to_owned()),
        None => {}
    }
    notes.join(", ")
}

fn instance_state(instance: &InstanceStatus, runs_rebalancer: bool) -> String {
    let state = match (instance.cause.as_ref().map(|cause| cause.kind), instance.health) {
        (Some(TroubleKind::Denied), _) => style("access denied").red(),
        (Some(TroubleKind::Identity), _) => style("wrong instance").red(),
        (Some(TroubleKind::Disabled), _) => style("disabled").red(),
        (Some(TroubleKind::Silent), _) => style("no answer").red(),
        (Some(_), _) => style("unreachable").red(),
        (None, Health::Behind) => style("behind").yellow(),
        (None, _) => style("ok").green(),
    };
    let lag = instance.lag.filter(|lag| *lag >= 1.0).map(|lag| format!(", lag {lag:.0} s"));
    let job = if runs_rebalancer { ", rebalancer" } else { "" };
    let kind = if instance.is_anonymous { ", anonymous" } else { "" };
    format!("{state}{kind}{}{job}", lag.unwrap_or_default())
}

fn large_transfer(transfer: &LargeTransfer) -> String {
    let LargeTransfer { bucket, source, destination, rows, total_rows, backlog, .. } = transfer;
    let phase = match transfer.phase {
        TransferPhase::Preparing => "preparing".to_owned(),
        TransferPhase::Copying if *total_rows == 0 => format!("{} rows copied", HumanCount(*rows)),
        TransferPhase::Copying => {
            format!("{} of {} rows copied", HumanCount(*rows), HumanCount(*total_rows))
        }
        TransferPhase::CatchingUp => "catching up".to_owned(),
        TransferPhase::HandingOver => "handing over".to_owned(),
    };
    let writes = match &transfer.locked_because {
        Some(reason) => format!("It takes no writes: {}", printable(reason)),
        None => format!("{} changed rows are to follow", HumanCount(*backlog as u64)),
    };
    format!("Bucket {bucket}, from {source} to {destination}: {phase}. {writes}.")
}

fn amount(progress: &Progress) -> String {
    let left = progress.buckets_left;
    let mut text = match progress.moved {
        Some(moved) => {
            format!("{} of {} moved", moved.buckets, counted(moved.buckets + left, "bucket"))
        }
        None => format!("{} to move", counted(left, "bucket")),
    };
    if let Some(seconds) = progress.seconds_left.and_then(|s| Duration::try_from_secs_f64(s).ok()) {
        text += &format!(", {} left", HumanDuration(seconds.max(Duration::from_secs(1))));
    }
    text
}

/// One line on why a cluster is not balanced yet.
pub fn waiting_for(status: &ClusterStatus) -> String {
    let rebalancer = &status.rebalancer;
    match (rebalancer.blockers.first(), &rebalancer.progress, rebalancer.state) {
        (Some(blocker), _, State::Blocked) => format!("blocked: {blocker}"),
        (_, Some(progress), _) => amount(progress),
        (_, _, State::Moving) => "finishing transfers and clearing what was sent".to_owned(),
        _ => match status.alerts.first() {
            Some(alert) => format!("unknown: {}", alert.message),
            None => format!("unknown: {}", why_unknown(status)),
        },
    }
}

impl Page {
    pub fn draw(draw: impl FnOnce(&mut Self)) -> String {
        let columns = std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
        let width = columns.or(Term::stdout().size_checked().map(|(_, width)| width.into()));
        let mut page = Self { width: width.filter(|width| *width >= 20), lines: Vec::new() };
        draw(&mut page);
        page.lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
    }

    pub fn gap(&mut self) {
        self.lines.push(String::new());
    }

    pub fn text(&mut self, text: impl AsRef<str>) {
        self.paragraph("", text.as_ref());
    }

    fn paragraph(&mut self, indent: &str, text: &str) {
        let hanging = if indent.is_empty() { "  " } else { indent };
        let options = textwrap::Options::new(self.width.unwrap_or(usize::MAX))
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .initial_indent(indent)
            .subsequent_indent(hanging);
        self.lines.extend(textwrap::wrap(text, options).into_iter().map(String::from));
    }

    /// Names give way to a narrow terminal first, and a column with nothing in it is left out.
    /// Columns in `numeric` align to the right.
    fn table<const N: usize>(
        &mut self,
        head: [&str; N],
        numeric: Range<usize>,
        rows: &[[String; N]],
    ) {
        let is_shown: [bool; N] =
            std::array::from_fn(|i| rows.iter().any(|row| !row[i].is_empty()));
        let head = head.map(|title| style(title).bold().to_string());
        let rows = || std::iter::once(&head).chain(rows);
        let mut widths: [usize; N] = std::array::from_fn(|i| {
            rows().map(|row| measure_text_width(&row[i])).max().unwrap_or_default()
        });
        let room = self.width.unwrap_or(usize::MAX);
        let middle: usize = (1..N - 1).filter(|&i| is_shown[i]).map(|i| widths[i] + 2).sum();
        widths[0] = widths[0].min(room.saturating_sub(middle + 2 + widths[N - 1].min(16)).max(12));
        for row in rows() {
            let cells = row.iter().enumerate().filter(|(i, _)| is_shown[*i]).map(|(i, cell)| {
                let alignment =
                    if numeric.contains(&i) { Alignment::Right } else { Alignment::Left };
                let is_cut = measure_text_width(cell) > widths[i];
                pad_str(cell, widths[i], alignment, is_cut.then_some("~")).into_owned()
            });
            let line = cells.collect::<Vec<_>>().join("  ");
            self.lines.push(truncate_str(line.trim_end(), room, "~").into_owned());
        }
    }

    fn alerts(&mut self, alerts: &[Alert]) {
        for alert in alerts {
            let colour = match alert.severity {
                Severity::Critical => Style::new().red(),
                Severity::Warning => Style::new().yellow(),
            };
            self.gap();
            self.text(format!("{}: {}", colour.bold().apply_to(alert.name), alert.message));
            self.paragraph("  ", &format!("Next: {}", alert.advice));
        }
    }

    /// `name` gives an instance's name for people.
    fn placement(&mut self, placement: &Placement, name: impl Fn(&InstanceId) -> String) {
        let place = match (&placement.replicaset, &placement.instance) {
            (_, Some(instance)) => name(instance),
            (Some(replicaset), None) => format!("the master of {replicaset}"),
            (None, None) => "nowhere".to_owned(),
        };
        self.text(format!("Rebalancer: {place} ({})", placement.reason));
    }

    pub fn remarks(&mut self, problems: &[Remark], warnings: &[Remark]) {
        let kinds = [(style("error").red(), problems), (style("warning").yellow(), warnings)];
        for (kind, remarks) in kinds {
            remarks.iter().for_each(|remark| self.text(format!("{kind}: {remark}")));
        }
    }

    pub fn valid_config(&mut self, file: &str, config: &Config, placement: &Placement) {
        let instances = || config.sharding.values().flat_map(|replicaset| &replicaset.instances);
        self.text(format!(
            "{file} is valid: {}, {}, {}.",
            counted(config.sharding.len() as u64, "replicaset"),
            counted(instances().count() as u64, "instance"),
            counted(config.bucket_count, "bucket"),
        ));
        let headless = config.sharding.iter().filter(|(_, r)| r.master == MasterMode::Fixed(None));
        let headless: Vec<_> = headless.map(|(id, _)| id).collect();
        if !headless.is_empty() {
            self.text(format!("No master, and so no writes: {}", list(headless)));
        }
        let anonymous = instances().filter(|(_, instance)| instance.endpoint.is_anonymous);
        let anonymous: Vec<_> = anonymous.map(|(id, _)| id).collect();
        if !anonymous.is_empty() {
            self.text(format!("Anonymous, so no transfer waits for them: {}", list(anonymous)));
        }
        self.placement(placement, |id| {
            let name = instances().find(|(key, _)| *key == id).and_then(|(_, i)| i.name.as_ref());
            name.map_or(id.to_string(), printable)
        });
    }

    fn rebalancer(&mut self, status: &ClusterStatus) {
        self.placement(&status.rebalancer.placement, |id| {
            let found = status.replicasets.values().find_map(|r| r.instances.get(id));
            found.map_or(id.to_string(), |instance| instance.name.clone())
        });
    }

    fn routers(&mut self, routers: &[RouterStatus]) {
        let rows = routers.iter().map(|router| {
            let config = match router.config_differs {
                Some(true) => style("differs").yellow(),
                Some(false) => style("ok").green(),
                None => style("?"),
            };
            let release = router.version.clone().unwrap_or("older".to_owned());
            [router.label(), release, config.to_string()]
        });
        if !routers.is_empty() {
            self.table(["ROUTER", "RELEASE", "CONFIG"], 0..0, &rows.collect::<Vec<_>>());
            self.gap();
        }
    }

    fn progress(&mut self, progress: &Progress) {
        let Some(moved) = progress.moved else {
            return self.text(format!("Moving: {}", amount(progress)));
        };
        let done = BAR_CELLS * moved.buckets / (moved.buckets + progress.buckets_left);
        let (done, rest) = ("#".repeat(done as usize), "-".repeat((BAR_CELLS - done) as usize));
        self.text(format!("[{}{rest}] {}", style(done).green(), amount(progress)));
        if let Some(rate) = progress.per_second {
            self.text(format!(
                "{:.1} buckets/s, {} rows/s, {}/s",
                rate.buckets,
                HumanCount(rate.rows as u64),
                BinaryBytes(rate.bytes as u64)
            ));
        }
    }

    pub fn status(&mut self, status: &ClusterStatus) {
        let rebalancer = &status.rebalancer;
        let is_wide = self.width.is_none_or(|width| width >= COLUMNS_FOR_SIZES);
        let (mut rows, blank) = (Vec::new(), String::new);
        for (id, replicaset) in &status.replicasets {
            let ideal_bytes = replicaset.ideal_bytes.filter(|_| is_wide);
            rows.push([
                id.to_string(),
                blank(),
                number(replicaset.buckets),
                if ideal_bytes.is_some() { blank() } else { number(replicaset.ideal) },
                size(replicaset.bytes.filter(|_| is_wide)),
                size(ideal_bytes),
                fullness(replicaset.memory.filter(|_| is_wide)),
                replicaset_state(replicaset),
            ]);
            for (id, instance) in &replicaset.instances {
                let role = match instance.role {
                    Role::Master => "master",
                    Role::Replica => "replica",
                    Role::Unknown => "?",
                };
                let state = instance_state(instance, rebalancer.running_on.contains(id));
                let name = format!("  {}", instance.name);
                let memory = fullness(instance.memory.filter(|_| is_wide));
                rows.push([
                    name,
                    role.to_owned(),
                    blank(),
                    blank(),
                    blank(),
                    blank(),
                    memory,
                    state,
                ]);
            }
        }
        let head = ["REPLICASET", "ROLE", "BUCKETS", "IDEAL", "BYTES", "IDEAL", "MEMORY", "STATE"];
        self.table(head, 2..7, &rows);
        self.gap();
        self.routers(&status.routers);
        self.rebalancer(status);
        match (rebalancer.state, &rebalancer.progress) {
            (State::Balanced, _) if rebalancer.keeps_manual_moves => self.text(
                "Balanced, but for buckets that were sent by hand. \
                 vshard.storage.rebalancer_wakeup() on the rebalancer evens those out.",
            ),
            (State::Balanced, _) => self.text(style("Balanced.").green().to_string()),
            (State::Unknown, _) => self.text(format!("Balance unknown: {}.", why_unknown(status))),
            (State::Moving, Some(progress)) => self.progress(progress),
            (State::Moving, None) => self.text(format!("Moving: {}", waiting_for(status))),
            (State::Blocked, Some(progress)) => self.text(format!("Blocked: {}", amount(progress))),
            (State::Blocked, None) => self.text("Blocked: what can move has moved."),
        }
        rebalancer.large_transfers.iter().for_each(|transfer| self.text(large_transfer(transfer)));
        for (id, replicaset) in &status.replicasets {
            if let Some(removal) = &replicaset.removal {
                let verdict = if removal.is_safe { "safe" } else { "not safe" };
                self.text(format!("{id} is {verdict} to remove: {}.", removal.reason));
            }
        }
        self.alerts(&status.alerts);
    }

    pub fn plan(&mut self, status: &ClusterStatus, forecast: Option<&Forecast>) {
        let rows = status.replicasets.iter().map(|(id, replicaset)| {
            let outlook = forecast.map(|f| f.replicasets[id].clone()).unwrap_or_default();
            let note = match (replicaset.buckets, outlook.fits) {
                (None, _) => style("no answer"),
                (_, Some(true)) => style("fits").green(),
                (_, Some(false)) => style("does not fit").red(),
                (_, None) => style("fit unknown"),
            };
            [
                id.to_string(),
                number(replicaset.buckets),
                number(replicaset.ideal),
                size(outlook.bytes),
                size(outlook.bytes_after),
                fullness(outlook.memory_after),
                note.to_string(),
            ]
        });
        let head = ["REPLICASET", "BUCKETS", "IDEAL", "BYTES", "AFTER", "MEMORY AFTER", ""];
        self.table(head, 1..6, &rows.collect::<Vec<_>>());
        self.gap();
        let aside =
            |count: Option<u64>| count.map(|n| format!(" ({})", bytes(n))).unwrap_or_default();
        let total: u32 = status.rebalancer.moves.iter().map(|step| step.count).sum();
        let is_ideal =
            status.replicasets.values().all(|r| r.buckets.unwrap_or(0) == r.ideal.unwrap_or(0));
        self.text(match (forecast, total) {
            (None, _) => format!("No plan: {}.", why_unknown(status)),
            (_, 0) if is_ideal => "Nothing would move.".to_owned(),
            (_, 0) => "Nothing would move: the disbalance is within the threshold.".to_owned(),
            (Some(all), _) => {
                format!("{} would move{}:", counted(total, "bucket"), aside(all.bytes))
            }
        });
        for step in forecast.iter().flat_map(|forecast| &forecast.moves) {
            let Move { from, to, count } = &step.route;
            self.paragraph("  ", &format!("{count} from {from} to {to}{}", aside(step.bytes)));
        }
        self.rebalancer(status);
        self.alerts(&status.alerts);
    }

    pub fn top(&mut self, top: &Top) {
        let rows = top.buckets.iter().map(|entry| {
            [
                entry.replicaset.to_string(),
                entry.id.to_string(),
                entry.rows.map_or("?".to_owned(), |rows| rows.to_string()),
                entry.bytes.map_or("?".to_owned(), bytes),
                format!("{:.1}", entry.reads),
                format!("{:.1}", entry.writes),
            ]
        });
        let head = ["REPLICASET", "BUCKET", "ROWS", "BYTES", "READS/S", "WRITES/S"];
        match top.buckets.is_empty() {
            true => self.text("No buckets."),
            false => self.table(head, 1..6, &rows.collect::<Vec<_>>()),
        }
        if let Some(age) = top.buckets.iter().filter_map(|entry| entry.age).reduce(f64::max) {
            self.gap();
            self.text(format!("Sizes were counted within the last {} s.", age.ceil().max(1.0)));
        }
        self.gaps(&top.not_checked);
    }

    pub fn diagnosis(&mut self, config: &Config, alerts: &[Alert], gaps: &[String]) {
        let verdict = match alerts.len() {
            0 if !gaps.is_empty() => "no problem in what could be checked".to_owned(),
            0 => "no problem".to_owned(),
            count => counted(count as u64, "problem"),
        };
        self.text(format!(
            "{} on {}: {verdict}.",
            counted(config.bucket_count, "bucket"),
            counted(config.sharding.len() as u64, "replicaset")
        ));
        self.gaps(gaps);
        self.alerts(alerts);
    }

    pub fn gaps(&mut self, gaps: &[String]) {
        gaps.iter().for_each(|gap| self.text(format!("Not checked: {gap}")));
    }
}
