//! The protocols of `crate::router`, for Lua. A call starts a task, and returns what
//! lua/vshard/driver.lua needs to run it.

mod batch;
mod cluster;
mod map;
mod view;

use super::Exports;

pub fn export(exports: &Exports) -> mlua::Result<()> {
    batch::export(exports)?;
    view::export(exports)?;
    map::export(exports)
}
