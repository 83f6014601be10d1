//! Reads a config file into the tree that `config::parse` checks.

mod declarative;
mod lua;
mod yaml;

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use rmpv::Value;
use vshard::config::{self, ConfigError, Parsed, Remark};
use vshard::text::{excerpt, printable};

pub use declarative::Coverage;

/// A thousand replicasets of three take half a megabyte.
const FILE_BYTES: u64 = 32 * 1024 * 1024;

/// What comes along with text that is pasted from a web page or a terminal.
const PASTED: [(&str, &str); 3] = [
    ("\u{a0}", "has a no-break space in place of a space"),
    ("```", "has a Markdown fence, which is not part of the config"),
    ("\x1b[", "has a terminal's colour codes"),
];

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Lua,
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct Source {
    /// The cluster's config: Lua that returns it, JSON, YAML, or a Tarantool 3 cluster config
    file: PathBuf,
    /// The format of FILE, where its extension does not tell
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Let a Lua config read this environment variable; may be repeated
    #[arg(long = "env", value_name = "NAME")]
    variables: Vec<String>,
    #[command(flatten)]
    judge: declarative::tarantool::Choice,
}

pub enum LoadError {
    /// There is no text to judge, or no Tarantool where one was named.
    Unreadable(String),
    Invalid(ConfigError),
}

impl From<Remark> for LoadError {
    fn from(problem: Remark) -> Self {
        Self::Invalid(ConfigError { problems: vec![problem], warnings: Vec::new() })
    }
}

fn read_bytes(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > FILE_BYTES {
        return Err(std::io::Error::other(format!("it is over {} MiB", FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

fn at_line(line: usize, text: impl Into<String>) -> Remark {
    Remark::new(&format!("line {line}"), text)
}

fn line_of(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

fn read_json(text: &str) -> Result<Value, Remark> {
    serde_json::from_str(text).map_err(|error| {
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let hint = if rest.starts_with(['/', '#']) { "; JSON has no comments" } else { "" };
        Remark::new("", format!("is not JSON: {error}{hint}"))
    })
}

/// Which of two values would count depends on the reader, so neither does.
fn check_keys(value: &Value, path: &str) -> Result<(), Remark> {
    let mut seen = HashSet::new();
    for (key, item) in value.as_map().into_iter().flatten() {
        let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
        let name = excerpt(key.rsplit('@').next().unwrap_or(&key), 80);
        let path = if path.is_empty() { name } else { format!("{path}.{name}") };
        check_keys(item, &path)?;
        if !seen.insert(key) {
            return Err(Remark::new(&path, "is given twice"));
        }
    }
    Ok(())
}

fn name_of(file: &Path) -> String {
    printable(file.as_os_str().as_encoded_bytes())
}

/// `variables` are those of the environment that a Lua file may read. An empty file gives nil.
fn read_tree(
    file: &Path,
    format: Option<Format>,
    variables: &[String],
    warnings: &mut Vec<Remark>,
) -> Result<Value, LoadError> {
    let unreadable = |why| LoadError::Unreadable(format!("cannot read {}: {why}", name_of(file)));
    let bytes = read_bytes(file).map_err(|error| unreadable(error.to_string()))?;
    let format = format.ok_or_else(|| {
        unreadable("its name does not end in .lua, .json or .yaml; give --format".to_owned())
    })?;
    // UTF-8, or whatever a byte order mark says.
    let (text, _, is_mangled) = encoding_rs::UTF_8.decode(&bytes);
    let tree = match format {
        _ if text.trim().is_empty() => Ok(Value::Nil),
        // Lua's strings and comments are bytes, in any encoding.
        Format::Lua if is_mangled => lua::read(bytes.clone(), variables.to_vec()),
        Format::Lua => lua::read(text.as_bytes().to_vec(), variables.to_vec()),
        _ if is_mangled => {
            let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            Err(at_line(line_of(&text, offset), "is not UTF-8; save it as UTF-8"))
        }
        Format::Json => read_json(&text),
        Format::Yaml => yaml::read(&text, warnings),
    };
    let tree = tree.map_err(|problem| {
        let found = PASTED.iter().filter_map(|(mark, cause)| Some((text.find(mark)?, *cause)));
        let warnings =
            found.map(|(offset, cause)| at_line(line_of(&text, offset), cause)).collect();
        LoadError::Invalid(ConfigError { problems: vec![problem], warnings })
    })?;
    check_keys(&tree, "")?;
    Ok(tree)
}

impl Source {
    pub fn name(&self) -> String {
        name_of(&self.file)
    }

    fn format(&self) -> Option<Format> {
        let extension = || self.file.extension()?.to_str().map(str::to_ascii_lowercase);
        self.format.or_else(|| match extension()?.as_str() {
            "lua" => Some(Format::Lua),
            "json" => Some(Format::Json),
            "yaml" | "yml" => Some(Format::Yaml),
            _ => None,
        })
    }

    /// With `coverage`, all of a cluster config is judged that can be, and it tells how much.
    pub fn load(&self, coverage: Option<&mut Coverage>) -> Result<Parsed, LoadError> {
        let mut warnings = Vec::new();
        let mut checked =
            match read_tree(&self.file, self.format(), &self.variables, &mut warnings)? {
                Value::Nil => Err(Remark::new("", "the file is empty").into()),
                tree if declarative::is_cluster_config(&tree) => {
                    declarative::parse(self, tree, &mut warnings, coverage)
                }
                tree => config::parse(&tree).map_err(|error| {
                    declarative::lacks_groups(&tree).map_or(LoadError::Invalid(error), Into::into)
                }),
            };
        match &mut checked {
            Ok(parsed) => parsed.warnings.append(&mut warnings),
            Err(LoadError::Invalid(error)) => error.warnings.append(&mut warnings),
            Err(LoadError::Unreadable(_)) => {}
        }
        checked
    }
}
