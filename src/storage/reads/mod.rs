//! Calls that must see the right rows while buckets move: map-reduce, and the reads of sessions.

pub mod map;
pub mod session;
pub mod turns;
pub mod witnesses;
