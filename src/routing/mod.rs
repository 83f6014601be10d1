//! Where a call goes: who is master, who serves reads, and what follows a failure.

pub mod checks;
pub mod ownership;
pub mod retry;
pub mod search;
pub mod view;
