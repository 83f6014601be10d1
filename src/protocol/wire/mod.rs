//! The messages that a storage serves: each one's name, arguments and answer. What it does with
//! them is in src/storage/serve.rs.

mod backups;
mod bootstrap;
mod reads;
mod rebalancer;
mod recovery;
mod role;
mod transfer;
mod views;

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bucket::BucketId;
use crate::bucket::state::Record;
use crate::config::InstanceId;
use crate::protocol::error::Result;
use crate::protocol::time::Seconds;
use crate::protocol::vclock::Vclock;
use crate::rebalancer::size::{Memory, SizeReport};

pub use self::{
    backups::*, bootstrap::*, reads::*, rebalancer::*, recovery::*, role::*, transfer::*, views::*,
};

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

pub trait Command: Clone + std::fmt::Debug + 'static {
    const NAME: &'static str;
    const WAY: Way;
    type Answer: Serialize + DeserializeOwned + std::fmt::Debug + 'static;

    /// A sequence.
    fn arguments(&self) -> impl Serialize;
    fn read(arguments: &mut impl Arguments) -> Result<Self>;
}

/// `field: Type as Wrapper` has the field travel inside that one-field wrapper.
macro_rules! commands {
    (@write $value:expr) => { &$value };
    (@write $value:expr, $wrapper:ident) => { $wrapper($value) };
    (@read $from:ident) => { $from.next()? };
    (@read $from:ident, $wrapper:ident) => { $from.next::<$wrapper>()?.0 };
    ($(
        $way:ident $name:literal $type:ident($($field:ident: $kind:ty $(as $wrapper:ident)?),*)
        -> $answer:ty;
    )*) => {$(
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
                ($(commands!(@write self.$field $(, $wrapper)?),)*)
            }

            #[allow(unused_variables)]
            fn read(arguments: &mut impl Arguments) -> Result<Self> {
                Ok(Self { $($field: commands!(@read arguments $(, $wrapper)?)),* })
            }
        }
    )*};
}

commands! {
    // Those that upstream has too.
    Service "info" Info(options: Option<InfoOptions>) -> Brief;
    Service "bucket_test_gc" BucketTestGc(
        ids: Vec<BucketId>, urgent: Option<Vec<(BucketId, Urgency)>>
    ) -> InUse;
    Service "bucket_test_send" BucketTestSend(
        ids: Vec<BucketId>, options: Timeout
    ) -> Option<Position>;
    Service "recovery_bucket_stat" RecoveryBucketStat(id: BucketId) -> Option<UpstreamStat>;
    Service "storage_bucket_checkpoint" Checkpoint(timeout: Duration as Seconds) -> Position;
    Service "storage_ref" StorageRef(
        id: ReferenceId, timeout: Duration as Seconds, options: Option<ReferenceOptions>
    ) -> Granted<Census>;
    Service "storage_ref_make_with_buckets" StorageRefBuckets(
        id: ReferenceId,
        timeout: Duration as Seconds,
        ids: Vec<BucketId>,
        options: Option<ReferenceOptions>
    ) -> Granted<Departures>;
    Service "storage_ref_check_with_buckets" StorageRefCheck(
        id: ReferenceId, ids: Vec<BucketId>
    ) -> Departures;
    Service "storage_unref" StorageUnref(id: ReferenceId) -> bool;
    Function "bucket_force_create" BucketForceCreate(first: BucketId, count: Option<u32>) -> bool;
    Function "bucket_recv" BucketRecv(
        id: BucketId, from: String, parts: Vec<Part>, options: Option<RecvOptions>
    ) -> bool;
    Function "buckets_count" BucketsCount() -> u32;
    // Lua answers this one.
    Function "buckets_discovery" BucketsDiscovery(options: DiscoveryOptions) -> DiscoveryPage;
    Function "rebalancer_apply_routes" ApplyRoutes(routes: Routes) -> bool;
    Function "rebalancer_request_state" RequestState() -> UpstreamLoad;
    Function "sync" Sync(timeout: Duration as Seconds) -> bool;

    // Ours, sent only to a storage whose `info` has the `extended` field.
    Service "bootstrap_state" GetBootstrapState() -> BootstrapState;
    Service "bootstrap_plan" BootstrapPlan(plan: Vec<Share>) -> bool;
    Service "bootstrap_create" BootstrapCreate(
        plan: Vec<Share>, most: u32, timeout: Duration as Seconds
    ) -> bool;
    Service "bootstrap_clear" BootstrapClear() -> bool;
    Service "store_bucket_count" StoreBucketCount(count: u32, replicasets: usize) -> bool;
    Service "bucket_records" BucketRecords(ids: Vec<BucketId>) -> KnownRecords;
    Service "bucket_sizes" BucketSizes(timeout: Duration as Seconds) -> SizeReport;
    Service "bucket_testimony" GetBucketReports(
        ids: Vec<BucketId>, roster_digest: String, asker: Asker
    ) -> BucketReports;
    Service "find_rows" FindRows(index: Index, ids: Vec<BucketId>, keys: Rows) -> Vec<Found>;
    Service "leader_report" GetLeaderReport(term: u64) -> LeaderReport;
    Service "memory" GetMemory() -> Memory;
    Service "read_lease" TakeLease(holder: InstanceId) -> Position;
    Service "rebalancer_assign" RebalancerAssign(
        routes: Routes, planned_from: u32, choice: Option<Choice>
    ) -> bool;
    Service "rebalancer_load" RebalancerLoad(
        timeout: Duration as Seconds, is_levelling: bool
    ) -> LoadReport;
    Service "rebalancer_recall" RebalancerRecall() -> bool;
    Service "replica_wait" ReplicaWait(
        wanted: Vclock, master: u32, timeout: Duration as Seconds, are_ours: bool
    ) -> ReplicaPosition;
    Service "switchover" RequestSwitchover(
        to: Option<InstanceId>, timeout: Duration as Seconds
    ) -> InstanceId;
    Service "switchover_offer" SwitchoverOffer(
        number: u64, master: u32, has_elections: bool
    ) -> Position;
    Service "switchover_wait" SwitchoverWait(
        wanted: Vclock, master: u32, timeout: Duration as Seconds
    ) -> ReplicaPosition;
    Service "switchover_take" SwitchoverTake(number: u64) -> bool;
    Service "switchover_outcome" SwitchoverOutcome(number: u64) -> bool;
    Service "view_list" ListBuckets(needs_master: bool) -> Listing;
    Service "compare_again" CompareAgain(rival: String) -> bool;
    Service "snapshot_hold" HoldMoves() -> Option<String>;
    Service "snapshot_take" TakeSnapshot(keep: Duration as Seconds) -> Snapshot;
    Service "repair_set_aside" RepairSetAside(id: BucketId, expected: Option<Record>) -> bool;
    Service "repair_read" RepairRead() -> RowsPage;
    Service "repair_erase" RepairErase() -> RowsPage;
    Service "repair_keep" RepairKeep(
        id: BucketId, expected: Option<Record>, generation: u64
    ) -> bool;
    // Lua answers this one.
    Service "load_rows" LoadRows(
        id: BucketId, space: String, rows: Rows, replaces: bool
    ) -> Loaded;
    Service "writer_report" WriterReport(number: u64, is_done: bool) -> bool;
    Service "transfer_reserve" TransferReserve(key: u64, offer: TransferOffer) -> Acceptance;
    Service "transfer_touch" TransferTouch(key: u64) -> bool;
    Service "transfer_open" TransferOpen(key: u64, generations: Vec<u64>) -> bool;
    Service "transfer_rows" TransferRows(
        key: u64, bucket: BucketId, space: String, rows: Rows
    ) -> bool;
    Service "transfer_delete" TransferDelete(key: u64, index: Index, keys: Rows) -> u32;
    // What a source of release 0.2 sends in place of `transfer_delete`.
    Service "transfer_erase" TransferErase(
        key: u64, bucket: BucketId, space: String, keys: Rows
    ) -> bool;
    Service "transfer_written" TransferWritten(key: u64, is_thorough: bool) -> Vec<Written>;
    Service "transfer_settle" TransferSettle(key: u64, timeout: Duration as Seconds) -> bool;
    Service "transfer_seal" TransferSeal(
        key: u64, rows: u32, checksum: u32, timeout: Duration as Seconds, terms: SealTerms
    ) -> bool;
    Service "transfer_activate" TransferActivate(key: u64) -> bool;
    Service "transfer_abort" TransferAbort(key: u64) -> bool;
}
