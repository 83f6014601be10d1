//! The messages that a storage sends and serves: each one's name, arguments and answer.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bootstrap::{BootstrapState, Share};
use super::host::{Found, Host, Index, Rows, Session, Time};
use super::journal::find_all;
use super::map::{Departures, Granted, ReferenceOptions};
use super::rebalancer::{Choice, LoadReport, Routes, UpstreamLoad};
use super::recovery::{Asker, Sightings, UpstreamStat};
use super::role::KnownRecords;
use super::transfer::{Acceptance, Offer, Part, RecvOptions, SealTerms, Tally, Written};
use super::turns::ReferenceId;
use super::{Result, Storage, Vclock};
use crate::bucket::BucketId;
use crate::config::InstanceId;
use crate::rebalancer::size::{Memory, SizeReport};

/// Where a message is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// As a command of `vshard.storage._call`.
    Service,
    /// As a call of `vshard.storage.NAME`.
    Function,
}

/// Reads a request's arguments one by one. Those that are missing are null.
pub trait Arguments {
    fn next<T: DeserializeOwned>(&mut self) -> Result<T>;
}

#[allow(async_fn_in_trait)]
pub trait Command: Clone + std::fmt::Debug + 'static {
    const NAME: &'static str;
    const WAY: Way;
    type Answer: Serialize + DeserializeOwned + std::fmt::Debug + 'static;

    /// A sequence.
    fn arguments(&self) -> impl Serialize;
    fn read(arguments: &mut impl Arguments) -> Result<Self>;
    async fn serve<H: Host>(self, storage: &Storage<H>, session: Session) -> Result<Self::Answer>;
}

/// Something to do for each kind of message.
pub trait Visitor {
    fn visit<C: Command>(&mut self);
}

macro_rules! commands {
    ($storage:ident, $session:ident; $(
        $way:ident $name:literal $type:ident($($field:ident: $kind:ty),*) -> $answer:ty $body:block
    )*) => {
        $(
            #[derive(Clone, Debug)]
            pub struct $type {
                $(pub $field: $kind),*
            }

            impl Command for $type {
                const NAME: &'static str = $name;
                const WAY: Way = Way::$way;
                type Answer = $answer;

                #[allow(clippy::unused_unit)]
                fn arguments(&self) -> impl Serialize {
                    ($(&self.$field,)*)
                }

                #[allow(unused_variables)]
                fn read(arguments: &mut impl Arguments) -> Result<Self> {
                    Ok(Self { $($field: arguments.next()?),* })
                }

                #[allow(unused_variables)]
                async fn serve<H: Host>(
                    self,
                    $storage: &Storage<H>,
                    $session: Session,
                ) -> Result<$answer> {
                    let Self { $($field),* } = self;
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

commands! { storage, session;
    // Those that upstream has too.
    Service "info" Info(options: Option<InfoOptions>) -> Brief {
        Ok(storage.brief(options))
    }
    Service "bucket_test_gc" BucketTestGc(ids: Vec<BucketId>) -> InUse {
        Ok(storage.answer_in_use(ids))
    }
    Service "bucket_test_send" BucketTestSend(ids: Vec<BucketId>, options: Timeout)
    -> Option<Position> {
        storage.answer_settle(&ids, options.timeout).await.map(Some)
    }
    Service "recovery_bucket_stat" RecoveryBucketStat(id: BucketId) -> Option<UpstreamStat> {
        storage.give_stat(id).await
    }
    Service "storage_bucket_checkpoint" Checkpoint(timeout: Time) -> Position {
        storage.checkpoint(timeout).await
    }
    Service "storage_ref" StorageRef(id: ReferenceId, timeout: Time, options: Option<ReferenceOptions>)
    -> Granted<u32> {
        storage.reference_all(session, id, timeout, options).await
    }
    Service "storage_ref_make_with_buckets" StorageRefBuckets(
        id: ReferenceId, timeout: Time, ids: Vec<BucketId>, options: Option<ReferenceOptions>
    ) -> Granted<Departures> {
        storage.reference_buckets(session, id, timeout, &ids, options).await
    }
    Service "storage_ref_check_with_buckets" StorageRefCheck(id: ReferenceId, ids: Vec<BucketId>)
    -> Departures {
        storage.check_buckets(session, &id, &ids)
    }
    Service "storage_unref" StorageUnref(id: ReferenceId) -> bool {
        done(storage.drop_reference(session, &id))
    }
    Function "bucket_force_create" BucketForceCreate(first: BucketId, count: Option<u32>) -> bool {
        done(storage.force_create(first, count.unwrap_or(1)).await)
    }
    Function "bucket_recv" BucketRecv(
        id: BucketId, from: String, parts: Vec<Part>, options: Option<RecvOptions>
    ) -> bool {
        done(storage.receive_from_upstream(id, &from, &parts, options.unwrap_or_default()).await)
    }
    Function "buckets_count" BucketsCount() -> u32 {
        Ok(storage.host.count(None))
    }
    Function "rebalancer_apply_routes" ApplyRoutes(routes: Routes) -> bool {
        done(storage.apply_routes(routes))
    }
    Function "rebalancer_request_state" RequestState() -> UpstreamLoad {
        storage.load_for_upstream()
    }
    Function "sync" Sync(timeout: Time) -> bool {
        done(storage.sync(timeout).await)
    }

    // Ours, sent only to a storage whose `info` has the `extended` field.
    Service "bootstrap_state" GetBootstrapState() -> BootstrapState {
        storage.bootstrap_state().await
    }
    Service "bootstrap_plan" BootstrapPlan(plan: Vec<Share>) -> bool {
        done(storage.store_plan(plan).await)
    }
    Service "bootstrap_create" BootstrapCreate(plan: Vec<Share>, most: u32, timeout: Option<Time>)
    -> bool {
        storage.create_share(plan, most, timeout).await
    }
    Service "bootstrap_clear" BootstrapClear() -> bool {
        done(storage.clear_plan().await)
    }
    Service "bucket_records" BucketRecords(ids: Vec<BucketId>) -> KnownRecords {
        Ok(storage.give_records(&ids))
    }
    Service "bucket_sizes" BucketSizes(timeout: Time) -> SizeReport {
        storage.await_sizes(timeout).await
    }
    Service "bucket_testimony" BucketSightings(
        ids: Vec<BucketId>, roster_digest: String, asker: Option<Asker>
    ) -> Sightings {
        storage.give_sightings(&ids, &roster_digest, asker).await
    }
    Service "find_rows" FindRows(index: Index, ids: Vec<BucketId>, keys: Rows) -> Vec<Found> {
        find_all(&storage.host, index, &ids, &keys).await
    }
    Service "memory" GetMemory() -> Memory {
        Ok(storage.host.memory())
    }
    Service "read_lease" TakeLease(holder: InstanceId) -> Position {
        storage.grant_lease(holder).await
    }
    Service "rebalancer_assign" RebalancerAssign(
        routes: Routes, planned_from: u32, choice: Option<Choice>
    ) -> bool {
        storage.accept_routes(routes, planned_from, choice.unwrap_or_default())
    }
    Service "rebalancer_load" RebalancerLoad(timeout: Time, is_levelling: Option<bool>)
    -> LoadReport {
        storage.await_load(timeout, is_levelling == Some(true)).await
    }
    Service "rebalancer_recall" RebalancerRecall() -> bool {
        storage.mover.drop_routes();
        Ok(true)
    }
    Service "replica_wait" ReplicaWait(
        wanted: Vclock, master: u32, timeout: Time, are_ours: Option<bool>
    ) -> Progress {
        storage.survivors.hear(session, are_ours == Some(true));
        Ok(storage.answer_wait(wanted, master, timeout).await)
    }
    Service "switchover" Switchover(to: Option<InstanceId>, timeout: Time) -> InstanceId {
        storage.switch_over(to, timeout).await
    }
    Service "switchover_offer" SwitchoverOffer(number: u64, master: u32, has_elections: bool)
    -> Position {
        storage.consider_offer(session, number, master, has_elections).await
    }
    Service "switchover_wait" SwitchoverWait(wanted: Vclock, master: u32, timeout: Time) -> Progress {
        Ok(storage.answer_wait(wanted, master, timeout).await)
    }
    Service "switchover_take" SwitchoverTake(number: u64) -> bool {
        done(storage.take_offer(session, number).await)
    }
    Service "switchover_outcome" SwitchoverOutcome(number: u64) -> bool {
        Ok(storage.close_offer(number).await)
    }
    Service "writer_report" WriterReport(number: u64, is_done: bool) -> bool {
        Ok(storage.note_writer(session, number, is_done))
    }
    Service "transfer_reserve" TransferReserve(key: u64, offer: Offer) -> Acceptance {
        storage.reserve_intake((session, key), offer).await
    }
    Service "transfer_touch" TransferTouch(key: u64) -> bool {
        storage.intakes.touch((session, key), storage.host.now());
        Ok(true)
    }
    Service "transfer_open" TransferOpen(key: u64, generations: Vec<u64>) -> bool {
        done(storage.open_intake((session, key), &generations).await)
    }
    Service "transfer_rows" TransferRows(key: u64, bucket: BucketId, space: String, rows: Rows)
    -> bool {
        done(storage.store_chunk((session, key), bucket, space, &rows).await)
    }
    Service "transfer_delete" TransferDelete(key: u64, index: Index, keys: Rows) -> u32 {
        storage.erase_changed((session, key), &index, &keys).await
    }
    // What a source of release 0.2 sends in place of `transfer_delete`.
    Service "transfer_erase" TransferErase(key: u64, bucket: BucketId, space: String, keys: Rows)
    -> bool {
        storage.erase_changed((session, key), &Index::primary(&space), &keys).await.map(|_| true)
    }
    Service "transfer_written" TransferWritten(key: u64, is_thorough: bool) -> Vec<Written> {
        storage.list_written((session, key), is_thorough).await
    }
    Service "transfer_settle" TransferSettle(key: u64, timeout: Time) -> bool {
        done(storage.settle_intake((session, key), timeout).await)
    }
    Service "transfer_seal" TransferSeal(
        key: u64, rows: u32, checksum: u32, timeout: Time, terms: Option<SealTerms>
    ) -> bool {
        let (tally, terms) = (Tally { rows, checksum }, terms.unwrap_or_default());
        done(storage.seal_intake((session, key), tally, timeout, terms).await)
    }
    Service "transfer_activate" TransferActivate(key: u64) -> bool {
        done(storage.activate_intake((session, key)).await)
    }
    Service "transfer_abort" TransferAbort(key: u64) -> bool {
        storage.intakes.abort((session, key));
        Ok(true)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InfoOptions {
    pub extended: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Brief {
    pub is_master: bool,
    /// Only our storages give this.
    pub extended: Option<Extended>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Extended {
    /// Absent in the releases that lack `bucket_records` and the commands of a switchover.
    pub is_taking_over: Option<bool>,
    /// The number of the switchover for which this instance has stopped saying that it is master.
    pub switchover: Option<u64>,
    /// The instance that took over in its last switchover, unless it has been master since.
    pub successor: Option<InstanceId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timeout {
    pub timeout: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Position {
    pub vclock: Vclock,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Absent if the replica does not follow the asker.
    pub vclock: Option<Vclock>,
    pub is_master: bool,
    /// Its election term when it had that position.
    pub term: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InUse {
    pub bids_not_ok: Vec<BucketId>,
}
