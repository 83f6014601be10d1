//! Waiting for time, for a condition, or for a future with a deadline.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::sync::Notify;

use crate::protocol::network::Network;
use crate::protocol::time::Instant;

/// Announces that a condition may have come true. It needs no runtime.
#[derive(Default)]
pub struct Signal(Notify);

impl Signal {
    pub fn announce(&self) {
        self.0.notify_waiters();
    }

    pub async fn next(&self) {
        self.0.notified().await;
    }
}

#[allow(async_fn_in_trait)]
pub trait Wait: Network {
    /// The moment that is so far away.
    fn after(&self, length: Duration) -> Instant {
        self.now() + length
    }

    async fn sleep(&self, length: Duration) {
        self.sleep_until(self.after(length)).await;
    }

    /// `None` if the deadline comes first.
    async fn by<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), pin!(self.sleep_until(deadline))).await {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }

    /// Whether the condition came true in time. It does not yield if it is true already.
    async fn until(
        &self,
        signal: &Signal,
        deadline: Instant,
        mut holds: impl FnMut() -> bool,
    ) -> bool {
        while !holds() {
            if self.now() >= deadline {
                return false;
            }
            self.by(deadline, signal.next()).await;
        }
        true
    }
}

impl<N: Network> Wait for N {}

/// Runs the work of a destructor. The host may fail again while a task is unwinding from its first
/// failure, and a panic that left the destructor then would abort the process. The task reports
/// the first.
pub fn clean_up(job: impl FnOnce()) {
    if std::thread::panicking() {
        _ = catch_unwind(AssertUnwindSafe(job));
    } else {
        job();
    }
}

/// Runs its job when it is dropped, however the task that holds it ends.
pub struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        clean_up(&mut self.0);
    }
}
