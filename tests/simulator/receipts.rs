//! Writes with `retry`, as lua/vshard/storage/call/once.lua runs a transactional function. A receipt
//! is a row like any other here, and its key is the call's.

use futures_util::future::{Either, select};
use std::pin::pin;

use vshard::bucket::BucketId;
use vshard::protocol::error::{Error, Result};
use vshard::protocol::wait::Finally;
use vshard::storage::host::{Expiry, Receipt, ReceiptStore, RoleControl};
use vshard::storage::receipts::{Admission, CallId, Terms};

use crate::database::Author;
use crate::invariants::Invariant;
use crate::network::{Socket, failure};
use crate::process::Process;
use crate::scheduler::{MS, Time};
use crate::tables::{Key, Row, Statement, decode, encode};
use crate::world::SEATS;

const RETRY_TIMEOUT: Time = 10.0;

impl ReceiptStore for Process {
    fn wall_time(&self) -> f64 {
        self.now()
    }

    async fn receipt(&self, _: BucketId, key: &[u8]) -> Result<Option<Receipt>> {
        let row = decode::<Key>(key).find_map(|key| self.visible_rows().remove(&key));
        let receipt = |row| Receipt { digest: Default::default(), result: Some(encode(&[row])) };
        self.deliver(row.map(receipt)).await
    }

    async fn buckets_with_receipts(&self, _: &[BucketId]) -> Result<Vec<BucketId>> {
        unreachable!("every destination here keeps receipts")
    }

    async fn create_receipt_spaces(&self, _: &[String]) -> Result {
        unreachable!("receipts share the application's space here")
    }

    async fn expire_receipts(&self, time: f64) -> Result<Expiry> {
        if !self.world.is_all_synchronous() {
            return Ok(Expiry::NoSpaces);
        }
        let receipts = self.world.ledger.borrow().receipts.clone();
        for (key, _) in receipts.into_iter().filter(|(_, expires_at)| *expires_at < time) {
            if let Some(row) = self.look(|tables| tables.rows.get(&key).copied())
                && let Ok(_reference) = self.refer(row.bucket, true)
            {
                let call = self.world.ledger.borrow_mut().new_call();
                self.transact(vec![Statement::SetRow(key, None)], Author::Call(call)).await?;
            }
        }
        Ok(Expiry::Done)
    }
}

impl Process {
    async fn admit(&self, id: &CallId, terms: Terms) -> Result<Admission> {
        let receipts = &self.storage().receipts;
        if let Some(expires_at) = receipts.try_admit(id.clone(), terms, self.now()) {
            if self.receipt(id.bucket, &id.key).await?.is_none() {
                return Ok(Admission::Run(expires_at));
            }
            receipts.leave(id, false);
        }
        receipts.admit(id, terms, &[]).await
    }

    async fn write_once(&self, receipt: Row, terms: Terms) -> Result {
        let (world, storage, Row { key, bucket, version: call, .. }) =
            (&self.world, self.storage(), receipt);
        storage.ownership.await_opening().await?;
        storage.role.await_take_over().await;
        let _reference = self.refer(bucket, true)?;
        let epoch = storage.role.epoch();
        let id = CallId { bucket, key: encode(&[key]).into_vec() };
        let Admission::Run(expires_at) = self.admit(&id, terms).await? else {
            world.count("repeats answered from a receipt");
            if !world.ledger.borrow().calls[call as usize] {
                world
                    .violate(Invariant::ConfirmedReceipts, format!("call {call} is not committed"));
            }
            return Ok(());
        };
        let is_in_doubt = std::cell::Cell::new(false);
        let _end = Finally(|| storage.receipts.leave(&id, is_in_doubt.get()));
        world.ledger.borrow_mut().receipts.insert(key, expires_at);
        self.think().await;
        if !world.is_writable(self.id) || storage.role.epoch() != epoch {
            return Err(storage.role.not_master());
        }
        // A deposed leader may run it again, since nothing that it writes is kept.
        let is_deposed = self.term().is_some_and(|term| term < world.term_of(self.id / SEATS));
        if !is_deposed && self.look(|tables| tables.rows.contains_key(&key)) {
            world.violate(Invariant::NoWriteTwice, format!("call {call} runs beside its receipt"));
        }
        let mut statements = self.compose(bucket, bucket, call);
        statements.push(Statement::InsertRow(receipt));
        // A commit that outlasts Tarantool's timeout for its quorum goes on without its caller.
        let patience = if world.misfortune(30) { world.up_to(5.0 * MS) } else { RETRY_TIMEOUT };
        let outcome =
            self.by(self.after(patience), self.transact(statements, Author::Call(call))).await;
        is_in_doubt.set(!matches!(outcome, Some(Ok(()))));
        if is_in_doubt.get() {
            return Err(Error::OutcomeUnknown { reason: "its commit was not confirmed".into() });
        }
        Ok(())
    }

    /// Returns whether it was acknowledged. Now and then a second router sends the same call, as
    /// with an idempotency key.
    pub async fn call_once(&self, bucket: BucketId) -> bool {
        let (world, deadline) = (&self.world, self.after(RETRY_TIMEOUT));
        let (call, key) = {
            let mut ledger = world.ledger.borrow_mut();
            (ledger.new_call(), ledger.new_key())
        };
        let receipt = Row { key, unique: key, bucket, version: call };
        if world.chance(30) {
            let other = world.router();
            other.spawn_at(self.after(world.up_to(10.0 * MS)), async move |router| {
                router.send_once(receipt, deadline).await;
            });
        }
        self.send_once(receipt, deadline).await
    }

    async fn send_once(&self, receipt: Row, deadline: Time) -> bool {
        let (_command, terms) = (self.command(), Terms { deadline, lifetime: 0.0 });
        let write = async |socket: Socket| {
            let answer = socket.call(async move |s, _| s.host.write_once(receipt, terms).await);
            let change_of_master = async {
                while self.master(socket.host() / SEATS).is_none_or(|host| host == socket.host()) {
                    self.news.next().await;
                }
            };
            match select(pin!(answer), pin!(change_of_master)).await {
                Either::Left((answer, _)) => answer,
                Either::Right(_) => Err(failure("it is no longer master")),
            }
        };
        let is_done = self.pursue(receipt.bucket, true, true, deadline, write).await.is_some();
        if is_done && !self.world.ledger.borrow().calls[receipt.version as usize] {
            self.world.violate(Invariant::NoRowLost, format!("{receipt:?} is not committed"));
        }
        is_done
    }
}
