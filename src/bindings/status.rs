//! A config's outline, which a storage reports so that drift can be found.

use mlua::{Result, UserDataRef};

use super::config::Config;
use super::{Exports, to_lua};
use crate::status::outline::Outline;

pub fn export(exports: &Exports) -> Result<()> {
    exports.table.set("NAMED_IN_ALERT", crate::status::alert::NAMED)?;
    exports.function("outline", |lua, config: UserDataRef<Config>| {
        to_lua(lua, &Outline::of(&config.config))
    })?;
    exports.function("outline_digest", |_, config: UserDataRef<Config>| {
        Ok(Outline::of(&config.config).digest())
    })
}
