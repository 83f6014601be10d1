//! The options of the role `roles.vshard`: those of a config's root, given in the `roles_cfg` of
//! a Tarantool 3 cluster config.

use rmpv::Value;

use super::parse::read_root;
use super::reader::{ConfigError, Remarks, Table};

pub const NAME: &str = "roles.vshard";

/// Tarantool acts on these itself, or other packages read them from its config.
const TARANTOOLS_OWN: [&str; 6] = [
    "sharding",
    "bucket_count",
    "shard_index",
    "identification_mode",
    "box_cfg_mode",
    "schema_management_mode",
];

/// Refuses all that `parse` would, and unknown keys too: there is no `box.cfg` to give them to.
pub fn check(options: &Value) -> Result<(), ConfigError> {
    let remarks = Remarks::default();
    if !options.is_nil()
        && let Some(mut table) = Table::open(format!("roles_cfg.{NAME}"), options, &remarks)
    {
        for key in TARANTOOLS_OWN {
            if table.remove(key) {
                table.refuse(key, "is for Tarantool's cluster config to decide, not for the role");
            }
        }
        read_root(&mut table);
        for (key, meant) in table.unknown_keys() {
            let hint = meant.map(|meant| format!("; did you mean '{meant}'?")).unwrap_or_default();
            table.refuse(key, format!("is not an option of vshard{hint}"));
        }
    }
    match remarks.problems.take() {
        problems if problems.is_empty() => Ok(()),
        problems => Err(ConfigError { problems, warnings: Vec::new() }),
    }
}

/// Whether the role has an option of this name.
pub fn takes(name: &str) -> bool {
    let (remarks, options) = (Remarks::default(), Value::Map(vec![(name.into(), true.into())]));
    let is_known = |mut table: Table| {
        read_root(&mut table);
        table.unknown_keys().is_empty()
    };
    !TARANTOOLS_OWN.contains(&name)
        && Table::open(String::new(), &options, &remarks).is_some_and(is_known)
}
