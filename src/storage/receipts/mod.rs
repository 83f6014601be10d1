//! Calls that take effect once, however often they are sent. Such a call commits together with a
//! receipt. This part says whether an attempt may run or is answered from one, and expires them.
//!
//! The caller holds a write reference to the bucket, from before it is admitted until it has left.

mod digest;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use serde::Serialize;
use serde_bytes::ByteBuf;

use crate::bucket::BucketId;
use crate::limits;
use crate::protocol::error::{Error, Result};
use crate::protocol::time::{FOREVER, seconds};
use crate::protocol::wait::{Finally, Signal, Wait};
use crate::storage::context::service::{Next, Service};
use crate::storage::context::{Context, This};
use crate::storage::host::{Expiry, Receipt, ReceiptStore, WriteLog};

pub use digest::digest;

/// Seconds by which two machines' clocks may differ.
const CLOCK_SKEW: f64 = 10.0;
const EXPIRY_PAUSE: Duration = seconds(0.5);

/// One call, on any router and in any attempt.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub bucket: BucketId,
    pub key: Vec<u8>,
}

/// What the router asks of a receipt.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The wall time at which it stops sending the call.
    pub deadline: f64,
    /// Seconds for which another call may come with the same key.
    pub lifetime: f64,
}

impl Terms {
    /// When the receipt may be deleted. An attempt is refused well before then, so one that has
    /// been delayed on its way cannot arrive after its receipt has gone.
    fn expiry(self, now: f64) -> Result<f64> {
        let last_chance = self.deadline + CLOCK_SKEW;
        if now < last_chance && self.deadline < now + limits::RETRY_SECONDS + CLOCK_SKEW {
            return Ok(last_chance.max(now + self.lifetime.min(limits::KEY_SECONDS)) + CLOCK_SKEW);
        }
        let reason = format!(
            "its timeout had run out when it arrived, or the clocks of the router and the storage \
             differ by more than {CLOCK_SKEW} s"
        );
        Err(Error::RetryRefused { reason })
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    /// The function is to run, with a receipt that expires then. The caller must `leave`.
    Run(f64),
    /// It has run, with this result.
    Repeat(ByteBuf),
}

pub struct Receipts<H> {
    host: H,
    this: This<Self>,
    service: Rc<Service>,
    /// The calls that have an attempt here now.
    running: RefCell<HashSet<CallId>>,
    left: Signal,
    /// How many attempts have left without knowing whether their receipt will commit, and how many
    /// of those commits have been waited out since.
    doubts: Cell<u64>,
    cleared_doubts: Cell<u64>,
}

impl<H: ReceiptStore + WriteLog> Receipts<H> {
    pub fn new(context: &Rc<Context<H>>) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            service: Service::new("receipts"),
            running: RefCell::default(),
            left: Signal::default(),
            doubts: Cell::default(),
            cleared_doubts: Cell::default(),
        })
    }

    fn is_in_doubt(&self) -> bool {
        self.cleared_doubts.get() < self.doubts.get()
    }

    /// Admits a call where that takes no wait, and returns what `Admission::Run` holds. The caller
    /// then looks for the receipt itself. If there is one, it must `leave` and go through `admit`.
    pub fn try_admit(&self, call: CallId, terms: Terms, now: f64) -> Option<f64> {
        let expires_at = terms.expiry(now).ok()?;
        (!self.is_in_doubt() && self.running.borrow_mut().insert(call)).then_some(expires_at)
    }

    /// Waits for an earlier attempt, and says what this one is to do.
    pub async fn admit(&self, call: &CallId, terms: Terms, digest: &[u8]) -> Result<Admission> {
        let host = &self.host;
        let deadline = host.after(seconds(terms.deadline + CLOCK_SKEW - host.wall_time()));
        if !host.until(&self.left, deadline, || !self.running.borrow().contains(call)).await {
            return Err(Error::OutcomeUnknown {
                reason: "an earlier attempt is still running".into(),
            });
        }
        self.running.borrow_mut().insert(call.clone());
        let is_admitted = Cell::new(false);
        let _end = Finally(|| {
            if !is_admitted.get() {
                self.leave(call, false);
            }
        });
        match self.confirmed_receipt(call).await? {
            Some(receipt) if *receipt.digest != digest => Err(Error::KeyIsReused),
            Some(receipt) => receipt.result.map(Admission::Repeat).ok_or(Error::ResultUnknown),
            None => {
                let expires_at = terms.expiry(host.wall_time())?;
                is_admitted.set(true);
                Ok(Admission::Run(expires_at))
            }
        }
    }

    /// Plain memtx shows a receipt that may yet be rolled back, and vinyl and MVCC hide one that is
    /// about to commit. Nothing new is written for the call meanwhile, so one wait settles both.
    async fn confirmed_receipt(&self, call: &CallId) -> Result<Option<Receipt>> {
        let (host, doubts) = (&self.host, self.doubts.get());
        if !self.is_in_doubt() && host.receipt(call.bucket, &call.key).await?.is_none() {
            return Ok(None);
        }
        let unknown = |error| Error::OutcomeUnknown { reason: host.describe(&error) };
        host.await_commits().await.map_err(unknown)?;
        self.cleared_doubts.update(|cleared| cleared.max(doubts));
        host.receipt(call.bucket, &call.key).await
    }

    /// Ends an attempt that was admitted. It is in doubt if it has written its receipt, and has not
    /// seen it commit.
    pub fn leave(&self, call: &CallId, is_in_doubt: bool) {
        self.doubts.update(|doubts| doubts + u64::from(is_in_doubt));
        self.running.borrow_mut().remove(call);
        self.left.announce();
    }

    /// Creates the named spaces for receipts, where they are missing.
    pub async fn prepare(&self, names: &[String]) -> Result {
        if !names.is_empty() {
            self.host.create_receipt_spaces(names).await?;
            self.service.wake();
        }
        Ok(())
    }

    pub fn run_if(&self, should_run: bool) {
        self.this.set_running(&self.host, &self.service, should_run, Self::expiry_step);
    }

    async fn expiry_step(&self) -> Next {
        match self.host.expire_receipts(self.host.wall_time()).await {
            Ok(Expiry::NoSpaces) => Next::after(FOREVER),
            Ok(Expiry::Done) => Next::after(EXPIRY_PAUSE),
            Err(error) => Next::retry(Some(self.host.describe(&error))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_attempt_is_admitted_once_a_clock_that_is_ahead_may_have_deleted_its_receipt() {
        let terms = Terms { deadline: 1000.0, lifetime: 0.0 };
        let expires_at = terms.expiry(990.0).unwrap();
        assert!(terms.expiry(expires_at - CLOCK_SKEW).is_err());
        assert!(terms.expiry(expires_at - CLOCK_SKEW - 1.0).is_ok());
        assert!(Terms { deadline: f64::NAN, ..terms }.expiry(990.0).is_err());
        assert!(Terms { deadline: 1e9, ..terms }.expiry(990.0).is_err());
    }
}
