//! Mistakes to plant in the driver, one at a time, to show that the simulator catches them.

use crate::invariants::Invariant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The source does not wait for a former master's writes.
    NoSettling,
    /// The source goes on while a replica of its own still has the bucket `active`.
    SourceIgnoresReplicas,
    /// The destination says that the rows are safe before its replicas have them.
    DestinationIgnoresReplicas,
    TallyNotChecked,
    /// The source activates the copy first, and takes the bucket back if it hears no answer.
    ActivateBeforeSent,
    /// The destination drops a verified copy when the source goes away.
    SealedCopyDiscarded,
    /// A new master deals with buckets at once.
    NoCatchUp,
    /// A former master tells its vclock while a change of `_bucket` is on its way to the disk.
    RecordsInFlightIgnored,
    /// The same for the rows that it was receiving or collecting.
    RowsInFlightIgnored,
    /// Catch-up does not ask the others again when an instance leaves the config.
    AnswersOutliveConfig,
    /// Recovery is not told that a transfer is still running.
    NeverBusy,
    /// Recovery believes a peer that has no record, and asks no one else.
    NoSurvey,
    /// Recovery gives a bucket up to an owner whose replicas do not know that they own it.
    UnreplicatedOwnerTrusted,
    /// Recovery takes the replicasets in its config for all that there are.
    StaleConfigTrusted,
    WritesRetriedLikeReads,
    /// The search does not hear that a master has stepped down.
    ResignationIgnored,
    RebalancerNeverStops,
}

/// Each bug, and the harm that it must be seen to do.
pub const PLANTED: &[(Bug, Invariant)] = &[
    (Bug::NoSettling, Invariant::AcceptedChanges),
    (Bug::SourceIgnoresReplicas, Invariant::OneOwner),
    (Bug::DestinationIgnoresReplicas, Invariant::NoRowLost),
    (Bug::TallyNotChecked, Invariant::NoRowLost),
    (Bug::ActivateBeforeSent, Invariant::OneOwner),
    (Bug::SealedCopyDiscarded, Invariant::BucketsSettle),
    (Bug::NoCatchUp, Invariant::OneOwner),
    (Bug::RecordsInFlightIgnored, Invariant::AcceptedChanges),
    (Bug::NeverBusy, Invariant::BucketsSettle),
    (Bug::NoSurvey, Invariant::BucketsSettle),
    (Bug::WritesRetriedLikeReads, Invariant::NoWriteTwice),
    (Bug::ResignationIgnored, Invariant::TrueMasters),
    (Bug::RebalancerNeverStops, Invariant::OneRebalancer),
];

/// These need coincidences that come once in thousands of runs.
pub const SELDOM_HARMFUL: &[(Bug, Invariant)] = &[
    (Bug::RowsInFlightIgnored, Invariant::NoRowLost),
    (Bug::AnswersOutliveConfig, Invariant::AcceptedChanges),
    (Bug::StaleConfigTrusted, Invariant::OneOwner),
    (Bug::UnreplicatedOwnerTrusted, Invariant::BucketsSettle),
];
