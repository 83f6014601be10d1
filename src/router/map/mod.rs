//! `map_callrw` and `map_callro`: run a function on one instance of each replicaset while no
//! bucket moves on any of them, so that it sees each row once.
//!
//! A call takes a reference on one instance of each replicaset, and only then runs the function.
//! An instance grants one only while all its buckets are `active` or `pinned`, which on any
//! instance that transfers wait for means that none has left. So at the moment when all the
//! references are held no bucket is shown twice, and if the counts add up none is missing. A
//! reference on a replica holds no transfer back: one that reaches the replica voids it.

mod call;
mod references;
mod remedy;
mod sharing;

pub use call::{Function, MapError, Request, RunError, map_reduce};
pub use references::{References, Target};
pub use sharing::{Sharing, Start};
