//! The files that a backup copies, and the one that a restore adds.

use std::time::Duration;

use crate::protocol::error::Result;
use crate::protocol::wire::SnapshotFiles;
use crate::storage::host::Tasks;

/// Tarantool's checkpoints.
#[allow(async_fn_in_trait)]
pub trait Checkpoints: Tasks {
    /// Takes one that has all that was committed at the call. Its files stay for `keep`, or until
    /// the next call.
    async fn take_checkpoint(&self, keep: Duration) -> Result<SnapshotFiles>;
}

/// The file by which an operator says that this instance's data is from a backup.
#[allow(async_fn_in_trait)]
pub trait RestoreMark: Tasks {
    fn has_restore_mark(&self) -> bool;
    /// It is no error if there is none.
    async fn remove_restore_mark(&self) -> Result;
}
