//! A config's outline, which a storage reports so that drift can be found, and the alerts' names.

use std::collections::BTreeMap;

use mlua::{Result, UserDataRef};

use super::config::Config;
use super::{Exports, to_lua};
use crate::status::alert::Name;
use crate::status::outline::Outline;

pub fn export(exports: &Exports) -> Result<()> {
    exports.table.set("NAMED_IN_ALERT", crate::status::alert::NAMED)?;
    let alerts = Name::ALL.iter().map(|name| (name, (name.severity(), !name.is_of_status())));
    exports.table.set("ALERTS", to_lua(exports.lua, &alerts.collect::<BTreeMap<_, _>>())?)?;
    exports.function("outline", |lua, config: UserDataRef<Config>| {
        to_lua(lua, &Outline::of(&config.config))
    })?;
    exports.function("outline_digest", |_, config: UserDataRef<Config>| {
        Ok(Outline::of(&config.config).digest())
    })
}
