//! Sharding for Tarantool: the part under the Lua module `vshard`.
//!
//! Imports point one way: `bindings` -> `runtime` -> the rest. The rest is pure: it has no
//! clock, no I/O and no Lua, so tests and the simulator run the code that production runs.
//! `xlog` reads files, and only `bindings` uses it.

pub mod bucket;
pub mod config;
pub mod iproto;
pub mod limits;
pub mod protocol;
pub mod rebalancer;
pub mod router;
pub mod routing;
pub mod runtime;
pub mod schema;
pub mod status;
pub mod storage;
pub mod text;
pub mod xlog;

#[cfg(feature = "bindings")]
mod bindings;
#[cfg(any(feature = "bindings", feature = "cli"))]
pub mod lua_tree;
