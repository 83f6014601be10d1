//! What routers and storages share: time, errors, the messages that they exchange, and the
//! [`network::Network`] that carries them. Protocols reach the world only through such traits, so
//! production and the simulator run the same code.

pub mod error;
pub mod network;
pub mod peers;
pub mod switchover;
pub mod time;
pub mod vclock;
pub mod wait;
pub mod wire;
