//! The `vshard` command: checks a config, shows what its cluster is doing, and does what
//! operators would otherwise need a console for. docs/command-line.md is its manual.

mod bootstrap;
mod commands;
mod file;
mod ids;
mod masters;
mod render;
mod repair;
mod saved_rows;
mod snapshot;
mod switchover;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use commands::{Failure, Goal, Outcome, Output};
use file::Source;
use ids::Ids;
use vshard::protocol::switchover::DEFAULT_TIMEOUT;
use vshard::status::top::{By, Query};

const EXIT_CODES: &str = "Exit codes:
  0  all is well
  1  something is wrong, and the output says what
  2  bad arguments, or a config that cannot be used
  3  no verdict: time ran out, or too little of the cluster answered";

/// Checks a vshard config, shows what its cluster is doing, and bootstraps, backs up and repairs it.
#[derive(Parser)]
#[command(name = "vshard", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, one line for each answer
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Args)]
struct Live {
    #[command(flatten)]
    source: Source,
    /// How long instances have to answer
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    timeout: Duration,
}

#[derive(Args)]
struct Pace {
    /// The pause between looks at the cluster
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
}

#[derive(Subcommand)]
enum Command {
    /// List a config's errors and warnings, and who would run the rebalancer
    Check(Source),
    /// Show every instance, the buckets, the rebalancer and the alerts
    Status {
        #[command(flatten)]
        live: Live,
        /// Keep looking until interrupted
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        pace: Pace,
    },
    /// Show what applying a config to the live cluster would move
    Plan(Live),
    /// List the largest or the hottest buckets
    Top {
        #[command(flatten)]
        source: Source,
        /// What to rank them by
        #[arg(long, value_enum, default_value = "bytes")]
        by: By,
        /// How many to list
        #[arg(long, value_name = "COUNT", default_value = "10")]
        limit: NonZeroUsize,
        /// How long instances have to measure and to answer
        #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
        timeout: Duration,
    },
    /// Block until the cluster is balanced, or healthy
    Wait {
        #[command(flatten)]
        source: Source,
        /// Wait for a cluster with no alert, even if buckets are moving
        #[arg(long)]
        healthy: bool,
        /// When to give up [default: never]
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        timeout: Option<Duration>,
        #[command(flatten)]
        pace: Pace,
    },
    /// Make another instance a replicaset's master, and fail no call
    Switchover {
        #[command(flatten)]
        source: Source,
        /// The replicaset's id
        replicaset: String,
        /// The new master's id or name [default: the most advanced replica]
        #[arg(long, value_name = "INSTANCE")]
        to: Option<String>,
        /// When to give up, and keep the old master [default: 5]
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        timeout: Option<Duration>,
    },
    /// Look for doubled or lost buckets, stuck transfers and stray rows
    Doctor {
        #[command(flatten)]
        source: Source,
        /// How long instances have for each question
        #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
        timeout: Duration,
        /// How long a bucket may stay in one step of a transfer
        #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
        stuck_after: Duration,
        /// Print the alerts as Prometheus gauges
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
        #[command(flatten)]
        repair: repair::Options,
    },
    /// Create a new cluster's buckets
    Bootstrap {
        #[command(flatten)]
        source: Source,
        /// How long to wait for the masters, and for each of their answers
        #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
        timeout: Duration,
        /// Exit with 0 if the cluster has its buckets already
        #[arg(long)]
        if_not_bootstrapped: bool,
    },
    /// Take a snapshot of each replicaset, with every bucket in exactly one
    Snapshot {
        #[command(flatten)]
        source: Source,
        /// A new file for the list of the files to copy
        #[arg(long, value_name = "PATH", default_value = "manifest.json")]
        manifest: PathBuf,
        /// How long the moves under way may take, and then the snapshots
        #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
        timeout: Duration,
        /// How long the masters keep the files for you to copy
        #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = seconds)]
        keep: Duration,
    },
    /// Write rows that a repair has saved to the owners of their buckets
    Load {
        #[command(flatten)]
        source: Source,
        /// The file that `doctor --repair` wrote
        rows: PathBuf,
        /// Only the rows of these buckets, as in 7,12-15; may be repeated
        #[arg(long, value_name = "IDS")]
        buckets: Vec<Ids>,
        /// Overwrite the rows that have the same primary key, instead of skipping the saved ones
        #[arg(long)]
        replace: bool,
        /// How long each batch of rows may take
        #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
        timeout: Duration,
    },
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let value = text.parse::<f64>().ok().filter(|value| *value > 0.0);
    value.map(vshard::protocol::time::seconds).ok_or("expected a number of seconds above 0")
}

fn run(command: Command, output: &Output) -> Result<Outcome, Failure> {
    match command {
        Command::Check(source) => commands::check(&source, output),
        Command::Status { live, watch, pace } => {
            commands::status(&live.source, live.timeout, watch.then_some(pace.interval), output)
        }
        Command::Plan(live) => commands::plan(&live.source, live.timeout, output),
        Command::Top { source, by, limit, timeout } => {
            commands::top(&source, Query { by, limit: limit.get() }, timeout, output)
        }
        Command::Wait { source, healthy, timeout, pace } => {
            let goal = if healthy { Goal::Healthy } else { Goal::Balanced };
            commands::wait(&source, goal, timeout, pace.interval, output)
        }
        Command::Switchover { source, replicaset, to, timeout } => {
            let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
            switchover::run(&source, &replicaset, to.as_deref(), timeout, output)
        }
        Command::Doctor { source, timeout, stuck_after, repair, .. } if repair.repair => {
            repair::run(&source, timeout, stuck_after, &repair, output)
        }
        Command::Doctor { source, timeout, stuck_after, prometheus, .. } => {
            commands::diagnose(&source.load(None)?.config, timeout, stuck_after, prometheus, output)
        }
        Command::Bootstrap { source, timeout, if_not_bootstrapped } => {
            bootstrap::run(&source, timeout, if_not_bootstrapped, output)
        }
        Command::Snapshot { source, manifest, timeout, keep } => {
            snapshot::run(&source, &manifest, timeout, keep, output)
        }
        Command::Load { source, rows, buckets, replace, timeout } => {
            saved_rows::load(&source, &rows, &buckets, replace, timeout, output)
        }
    }
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        console::set_colors_enabled(false);
        console::set_colors_enabled_stderr(false);
    }
    let output = Output { json };
    let outcome = run(command, &output).unwrap_or_else(|failure| output.fail(failure));
    ExitCode::from(outcome as u8)
}
