//! Who runs the rebalancer, what balance is, and which moves reach it.

pub mod balance;
pub mod by_hand;
pub mod bytes;
pub mod plan;
pub mod select;
pub mod size;
