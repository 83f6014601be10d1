//! Which part of the storage answers each message of `crate::protocol::wire`.

use crate::protocol::error::Result;
use crate::protocol::network::Session;
use crate::protocol::wire::*;
use crate::storage::Storage;
use crate::storage::host::Host;
use crate::storage::journal::keys::find_all;
use crate::storage::transfer::Tally;

/// A message that a storage answers.
#[allow(async_fn_in_trait)]
pub trait Served: Command {
    async fn serve<H: Host>(self, storage: &Storage<H>, session: Session) -> Result<Self::Answer>;
}

/// Something to do for each kind of message.
pub trait Visitor {
    fn visit<C: Served>(&mut self);
}

macro_rules! serve {
    ($storage:ident, $session:ident; $($type:ident $fields:tt => $body:block)*) => {
        $(
            impl Served for $type {
                #[allow(unused_variables)]
                async fn serve<H: Host>(
                    self,
                    $storage: &Storage<H>,
                    $session: Session,
                ) -> Result<Self::Answer> {
                    let Self $fields = self;
                    $body
                }
            }
        )*

        pub fn each_command(visitor: &mut impl Visitor) {
            $(visitor.visit::<$type>();)*
        }
    };
}

fn done(result: Result) -> Result<bool> {
    result.map(|()| true)
}

serve! { storage, session;
    Info { options } => {
        Ok(storage.switchover.brief(options))
    }
    BucketTestGc { ids, urgent } => {
        storage.collector.answer_in_use(ids, urgent.unwrap_or_default())
    }
    BucketTestSend { ids, options } => {
        storage.replicas.answer_settle(&ids, options.timeout).await.map(Some)
    }
    RecoveryBucketStat { id } => {
        storage.recovery.give_stat(id).await
    }
    Checkpoint { timeout } => {
        storage.catch_up.checkpoint(timeout).await
    }
    StorageRef { id, timeout, options } => {
        storage.map_requests.reference_all(session, id, timeout, options).await
    }
    StorageRefBuckets { id, timeout, ids, options } => {
        storage.map_requests.reference_buckets(session, id, timeout, &ids, options).await
    }
    StorageRefCheck { id, ids } => {
        storage.map_requests.check_buckets(session, &id, &ids)
    }
    StorageUnref { id } => {
        done(storage.turns.drop_reference(session, &id))
    }
    BucketForceCreate { first, count } => {
        done(storage.bootstrap.force_create(first, count.unwrap_or(1)).await)
    }
    BucketRecv { id, from, parts, options } => {
        done(storage.intakes.receive_from_upstream(id, &from, &parts, options.unwrap_or_default()).await)
    }
    BucketsCount {} => {
        storage.host.count(None)
    }
    ApplyRoutes { routes } => {
        done(storage.mover.apply_routes(routes))
    }
    RequestState {} => {
        storage.loads.load_for_upstream()
    }
    Sync { timeout } => {
        done(storage.replicas.sync(timeout).await)
    }
    GetBootstrapState {} => {
        storage.bootstrap.bootstrap_state().await
    }
    BootstrapPlan { plan } => {
        done(storage.bootstrap.store_plan(plan).await)
    }
    BootstrapCreate { plan, most, timeout } => {
        storage.bootstrap.create_share(plan, most, timeout).await
    }
    BootstrapClear {} => {
        done(storage.bootstrap.clear_plan().await)
    }
    StoreBucketCount { count, replicasets } => {
        done(storage.bootstrap.store_count(count, replicasets).await)
    }
    BucketRecords { ids } => {
        storage.records.give_records(&ids)
    }
    BucketSizes { timeout } => {
        storage.sizes.await_sizes(timeout).await
    }
    GetBucketReports { ids, roster_digest, asker } => {
        storage.recovery.give_reports(&ids, &roster_digest, asker).await
    }
    FindRows { index, ids, keys } => {
        find_all(&storage.host, index, &ids, &keys).await
    }
    GetLeaderReport { term } => {
        Ok(storage.election.report(term))
    }
    GetMemory {} => {
        Ok(storage.host.memory())
    }
    TakeLease { holder } => {
        storage.leases.grant_lease(holder).await
    }
    RebalancerAssign { routes, planned_from, choice } => {
        storage.loads.accept_routes(routes, planned_from, choice.unwrap_or_default())
    }
    RebalancerLoad { timeout, is_levelling } => {
        storage.loads.await_load(timeout, is_levelling).await
    }
    RebalancerRecall {} => {
        storage.mover.drop_routes();
        Ok(true)
    }
    ReplicaWait { wanted, master, timeout, are_ours } => {
        storage.replicas.survivors.hear(session, are_ours);
        Ok(storage.replicas.answer_wait(wanted, master, timeout).await)
    }
    RequestSwitchover { to, timeout } => {
        storage.switchover.switch_over(to, timeout).await
    }
    SwitchoverOffer { number, master, has_elections } => {
        storage.promotion.consider_offer(session, number, master, has_elections).await
    }
    SwitchoverWait { wanted, master, timeout } => {
        Ok(storage.replicas.answer_wait(wanted, master, timeout).await)
    }
    SwitchoverTake { number } => {
        done(storage.promotion.take_offer(session, number).await)
    }
    SwitchoverOutcome { number } => {
        Ok(storage.promotion.close_offer(number).await)
    }
    ListBuckets { needs_master } => {
        storage.ownership.await_opening().await?;
        storage.views.list(needs_master).await
    }
    CompareAgain { rival } => {
        done(storage.ownership.compare_again(&rival))
    }
    HoldMoves {} => {
        storage.snapshots.hold_moves(session).await
    }
    TakeSnapshot { keep } => {
        storage.snapshots.take(keep).await
    }
    RepairSetAside { id, expected } => {
        done(storage.repairs.set_aside(session, id, expected).await)
    }
    RepairRead {} => {
        storage.repairs.read(session).await
    }
    RepairErase {} => {
        storage.repairs.erase(session).await
    }
    RepairKeep { id, expected, generation } => {
        done(storage.repairs.keep(id, expected, generation).await)
    }
    WriterReport { number, is_done } => {
        Ok(storage.writers.note_writer(session, number, is_done))
    }
    TransferReserve { key, offer } => {
        storage.intakes.reserve_intake((session, key), offer).await
    }
    TransferTouch { key } => {
        storage.intakes.touch((session, key), storage.host.now());
        Ok(true)
    }
    TransferOpen { key, generations } => {
        done(storage.intakes.open_intake((session, key), &generations).await)
    }
    TransferRows { key, bucket, space, rows } => {
        done(storage.intakes.store_chunk((session, key), bucket, space, &rows).await)
    }
    TransferDelete { key, index, keys } => {
        storage.intakes.erase_changed((session, key), &index, &keys).await
    }
    TransferErase { key, space, keys, .. } => {
        storage.intakes.erase_changed((session, key), &Index::primary(&space), &keys).await.map(|_| true)
    }
    TransferWritten { key, is_thorough } => {
        storage.intakes.list_written((session, key), is_thorough).await
    }
    TransferSettle { key, timeout } => {
        done(storage.intakes.settle_intake((session, key), timeout).await)
    }
    TransferSeal { key, rows, checksum, timeout, terms } => {
        let tally = Tally { rows, checksum };
        done(storage.intakes.seal_intake((session, key), tally, timeout, terms).await)
    }
    TransferActivate { key } => {
        done(storage.intakes.activate_intake((session, key)).await)
    }
    TransferAbort { key } => {
        storage.intakes.abort((session, key));
        Ok(true)
    }
}
