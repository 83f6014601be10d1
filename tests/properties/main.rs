//! Seeded property tests of the rebalancer's decisions and of the queue of requests.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/seeded.rs"]
mod seeded;

mod bytes;
mod pipeline;
mod placement;
mod plans;
