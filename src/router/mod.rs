//! A router's protocols, as sequential code with waits. They reach the world only through
//! [`Cluster`] and its network, so production and the simulator run the same code.
//!
//! Users' functions, arguments and results stay with the host. The protocols see replicasets,
//! buckets and failures, and ask the host for one thing per replicaset, not one per call.

pub mod batch;
pub mod bootstrap;
mod cluster;
pub mod map;
pub mod switchover;
pub mod token;
pub mod view;

pub use cluster::{Cluster, Failed, LinkOf, Mode, Peer};
