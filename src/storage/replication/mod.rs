//! What a master knows of the other instances of its replicaset, and how it waits for them.

pub mod lease;
pub mod replicas;
pub mod survivors;
