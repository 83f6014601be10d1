//! The things that only Tarantool can do, as a few small traits. Lua implements them on `box`, and
//! the simulator on its world. A part of the storage names the traits that it uses.
//!
//! A plain method never yields, so nothing changes between two of them. An `async` one begins at
//! once, in the state that its caller has just seen, and anything may happen before it returns.
//!
//! A method that Tarantool can refuse returns a `Result`. The others only read or set what is in
//! memory. If one of those raises an error all the same, that is a bug in the host, and it ends the
//! task that called it.

mod backups;
mod log;
mod receipts;
mod records;
mod replication;
mod role;
mod rows;
mod tasks;

pub use self::{
    backups::*, log::*, receipts::*, records::*, replication::*, role::*, rows::*, tasks::*,
};

/// All of them.
pub trait Host:
    Checkpoints
    + ReceiptStore
    + RestoreMark
    + RecordStore
    + RoleControl
    + Replication
    + RowWriter
    + Scales
    + WriteLog
{
}

impl<
    H: Checkpoints
        + ReceiptStore
        + RestoreMark
        + RecordStore
        + RoleControl
        + Replication
        + RowWriter
        + Scales
        + WriteLog,
> Host for H
{
}
