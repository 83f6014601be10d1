//! Has a Tarantool 3 binary judge a cluster config, by running judge.lua in it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use rmpv::Value;
use serde::Deserialize;
use vshard::config::Remark;
use vshard::text::excerpt;

use super::scope::Scope;
use super::tree::join;
use crate::file::name_of;

/// judge.lua stops by itself well before this, unless one step hangs.
const TIME: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Choice {
    /// The Tarantool 3 that judges a cluster config [default: `tarantool` on PATH]
    #[arg(long, value_name = "PROGRAM")]
    pub tarantool: Option<PathBuf>,
    /// Read a cluster config without the help of any Tarantool
    #[arg(long, conflicts_with = "tarantool")]
    pub no_tarantool: bool,
}

#[derive(Deserialize)]
struct Refusal {
    instance: Option<String>,
    /// From the top of the file, or else within the options of `instance`.
    path: Option<String>,
    text: String,
}

#[derive(Deserialize)]
pub struct Verdict {
    pub version: String,
    refusals: Vec<Refusal>,
    /// The file with its includes and conditional sections merged in, if it fits the schema.
    pub tree: Option<Value>,
    options: Option<Value>,
    /// The options of `roles.vshard`, by instance.
    roles: Value,
    /// What it left unjudged.
    pub omission: Option<String>,
}

/// Tarantool quotes the values that it refuses, and a URI's password is between a `:` and an `@`.
fn without_password(path: &str, text: &str) -> String {
    match (text.find(':'), text.rfind('@')) {
        _ if path.ends_with("password") => "the reason would show a password".to_owned(),
        (Some(colon), Some(at)) if colon < at => format!("{}...{}", &text[..colon], &text[at..]),
        _ => text.to_owned(),
    }
}

impl Verdict {
    /// What it passes to `cfg`, beside `sharding`.
    pub fn root_options(&self) -> Option<&Value> {
        self.options.as_ref()
    }

    pub fn role_options(&self, instance: &str) -> Option<&Value> {
        let pairs = self.roles.as_map()?;
        pairs.iter().find(|(name, _)| name.as_str() == Some(instance)).map(|(_, options)| options)
    }

    /// Each reason once, at the first instance that gives it.
    pub fn problems(&self, scopes: &[Scope]) -> Vec<Remark> {
        let mut problems: Vec<Remark> = Vec::new();
        for Refusal { instance, path, text } in &self.refusals {
            let scope = scopes.iter().find(|scope| Some(&scope.names[0]) == instance.as_ref());
            let place = scope.map(|scope| scope.path(0)).unwrap_or_default();
            let path = path.as_ref().map_or(place.clone(), |path| join(&place, path));
            let reason = excerpt(without_password(&path, text), 600);
            let text = format!("Tarantool {} refuses it: {reason}", self.version);
            if problems.iter().all(|known| known.text != text) {
                problems.push(Remark { path, text });
            }
        }
        problems
    }
}

fn run(program: &Path, file: &Path) -> io::Result<Verdict> {
    let is_on_path = program.components().count() == 1;
    let mut command =
        Command::new(if is_on_path { program.to_owned() } else { std::path::absolute(program)? });
    // Tarantool loads modules from the directory that it starts in, so it goes to ours later.
    command.args(["-e", include_str!("judge.lua")]).current_dir("/");
    command.env("VSHARD_DIRECTORY", std::env::current_dir()?);
    command.env("VSHARD_FILE", std::path::absolute(file)?);
    // These would have it start an instance, or run other code.
    for name in ["TT_CONFIG", "TT_INSTANCE_NAME", "TT_PRELOAD"] {
        command.env_remove(name);
    }
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (mut output, (sender, receiver)) = (child.stdout.take().expect("piped"), mpsc::channel());
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = sender.send(output.read_to_end(&mut bytes).map(|_| bytes));
    });
    let bytes = receiver.recv_timeout(TIME);
    child.kill()?;
    child.wait()?;
    let late = |_| io::Error::other(format!("it gave no verdict in {} s", TIME.as_secs()));
    rmp_serde::from_slice(&bytes.map_err(late)??)
        .map_err(|_| io::Error::other("it gave no verdict"))
}

/// The error says why there is no verdict.
pub fn ask(choice: &Choice, file: &Path) -> Result<Verdict, String> {
    let program = choice.tarantool.as_deref().unwrap_or(Path::new("tarantool"));
    if choice.no_tarantool {
        return Err("--no-tarantool was given".to_owned());
    } else if !file.is_file() {
        return Err(format!("{} cannot be read a second time", name_of(file)));
    }
    let verdict = run(program, file).map_err(|error| format!("{}: {error}", name_of(program)))?;
    if verdict.tree.is_none() && verdict.refusals.is_empty() {
        let version = excerpt(&verdict.version, 20);
        return Err(format!("{} is {version}, which has no cluster config", name_of(program)));
    }
    Ok(verdict)
}
