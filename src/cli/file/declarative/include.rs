//! Follows `include`: each file is merged over the one that includes it, depth first.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern, glob_with};
use rmpv::Value;
use vshard::config::Remark;
use vshard::text::printable;

use super::tree::merge;
use crate::file::{Format, LoadError, name_of, read_tree};

/// The files that `tree`, which was read from `file`, includes itself.
fn included(file: &Path, tree: &Value, warnings: &mut Vec<Remark>) -> Result<Vec<PathBuf>, Remark> {
    let place = format!("{}, include", name_of(file));
    let malformed = || Remark::new(&place, "expected a list of paths or patterns");
    let patterns = match &tree["include"] {
        Value::Nil => return Ok(Vec::new()),
        list => list.as_array().ok_or_else(malformed)?,
    };
    let directory = Pattern::escape(&file.parent().unwrap_or(file).to_string_lossy());
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut files = Vec::new();
    for pattern in patterns {
        let pattern = pattern.as_str().ok_or_else(malformed)?;
        // To Tarantool two stars are no more than one.
        let whole = Path::new(&directory).join(pattern.replace("**", "*"));
        let matches = glob_with(&whole.to_string_lossy(), options).into_iter().flatten().flatten();
        let before = files.len();
        files.extend(matches);
        if files.len() == before {
            warnings.push(Remark::new(&place, format!("'{}' matches no file", printable(pattern))));
        }
    }
    Ok(files)
}

/// A file that is reached twice counts the first time.
pub fn follow(
    file: &Path,
    mut tree: Value,
    warnings: &mut Vec<Remark>,
) -> Result<Value, LoadError> {
    let identity = |file: &Path| file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let mut seen = HashSet::from([identity(file)]);
    let mut pending = included(file, &tree, warnings)?;
    pending.reverse();
    while let Some(file) = pending.pop() {
        if !seen.insert(identity(&file)) {
            continue;
        }
        let locate = |remark: &mut Remark| {
            let gap = if remark.path.is_empty() { "" } else { ", " };
            remark.path = format!("{}{gap}{}", name_of(&file), remark.path);
        };
        let mut own_warnings = Vec::new();
        let mut part = read_tree(&file, Some(Format::Yaml), &[], &mut own_warnings);
        if let Err(LoadError::Invalid(error)) = &mut part {
            error.problems.iter_mut().chain(&mut error.warnings).for_each(locate);
        }
        own_warnings.iter_mut().for_each(locate);
        warnings.append(&mut own_warnings);
        let part = part?;
        if !part.is_nil() && !part.is_map() {
            return Err(Remark::new(&name_of(&file), "is included, and is not a map").into());
        }
        pending.extend(included(&file, &part, warnings)?.into_iter().rev());
        merge(&mut tree, &part);
    }
    Ok(tree)
}
