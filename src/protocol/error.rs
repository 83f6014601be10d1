//! Why a step failed. Variants and their fields have the names that lua/vshard/error.lua gives
//! them, and their wording is there.

use std::any::Any;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::config::{InstanceId, ReplicasetId};

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($(#[$doc:meta])* $name:ident $({ $($field:ident: $kind:ty),* })?,)*) => {
        /// The name of an error, wherever it was made.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        pub enum Code {
            $($name,)*
            #[serde(other)]
            Other,
        }

        #[derive(Clone, Debug, Serialize)]
        #[serde(tag = "name", rename_all = "SCREAMING_SNAKE_CASE")]
        pub enum Error {
            $($(#[$doc])* $name $({ $($field: $kind),* })?,)*
            /// It came from the host, and callers get the host's own object back whole.
            #[serde(skip)]
            Host { code: Code, bucket_id: Option<BucketId>, original: Rc<dyn Any> },
            /// Another instance answered with it.
            #[serde(skip)]
            Peer { origin: Origin, error: Box<Error> },
        }

        impl Error {
            pub fn code(&self) -> Code {
                match self {
                    $(Self::$name { .. } => Code::$name,)*
                    Self::Host { code, .. } => *code,
                    Self::Peer { error, .. } => error.code(),
                }
            }
        }
    };
}

errors! {
    BucketAlreadyExists { bucket_id: BucketId },
    BucketInvalidUpdate { bucket_id: BucketId, reason: String },
    BucketIsPinned { bucket_id: BucketId },
    BucketRecvDataError { bucket_id: BucketId, space: String, reason: String },
    DoubledBuckets { buckets: String },
    InvalidCfg { reason: String },
    KeyIsReused,
    MasterNotSynced { replica: InstanceId, replicaset: ReplicasetId },
    MoveToSelf { bucket_id: Option<BucketId>, replicaset: ReplicasetId },
    NoRoom { bucket_id: Option<BucketId>, replicaset: ReplicasetId, reason: String },
    NoSuchReplicaset { replicaset: ReplicasetId },
    NonEmpty,
    NonMaster { replica: InstanceId, replicaset: ReplicasetId, master: Option<InstanceId> },
    OutcomeUnknown { reason: String },
    PeerTooOld { replica: String },
    ReplicaIsBehind { replica: InstanceId, reason: String },
    ReplicasetIsLocked,
    ResultUnknown,
    RetryRefused { reason: String },
    SchemaDrift { replicaset: ReplicasetId, reason: String },
    StorageIsDisabled { reason: String },
    StorageIsReferenced,
    StorageRefAdd { reason: String },
    StorageRefDel { reason: String },
    StorageRefUse { reason: String },
    SwitchoverFailed { replicaset: ReplicasetId, master: Option<InstanceId>, reason: String },
    TooManyReceiving,
    TransferFailed { reason: String },
    TransferIsInProgress { bucket_id: BucketId, destination: Option<ReplicasetId> },
    UnknownBuckets { not_discovered_cnt: i64 },
    UnreachableReplica { replica: String, reason: String },
    ViewIsLost { reason: String },
    WrongBucket { bucket_id: BucketId, reason: String, destination: Option<ReplicasetId> },
    /// Tarantool's own error for a wait that ran out.
    Timeout { reason: Option<String> },
    /// Not a sharding error: its reason is all its text.
    Plain { reason: String },
}

/// How a request to another instance failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// No answer came, so the request may have run, or may run yet. Or there was no request.
    #[default]
    Here,
    /// The peer returned the error.
    Refused,
    /// The peer raised it.
    Raised,
}

impl Error {
    pub fn plain(reason: impl Into<String>) -> Self {
        Self::Plain { reason: reason.into() }
    }

    pub fn timeout(reason: impl Into<String>) -> Self {
        Self::Timeout { reason: Some(reason.into()) }
    }

    pub fn from_peer(self, origin: Origin) -> Self {
        match self {
            Self::Peer { error, .. } => error.from_peer(origin),
            error if origin == Origin::Here => error,
            error => Self::Peer { origin, error: Box::new(error) },
        }
    }

    pub fn origin(&self) -> Origin {
        if let Self::Peer { origin, .. } = self { *origin } else { Origin::Here }
    }

    /// The error itself, whoever made it.
    pub fn cause(&self) -> &Self {
        if let Self::Peer { error, .. } = self { error } else { self }
    }

    /// The bucket that it is about.
    pub fn bucket(&self) -> Option<BucketId> {
        match *self.cause() {
            Self::BucketAlreadyExists { bucket_id }
            | Self::BucketInvalidUpdate { bucket_id, .. }
            | Self::BucketIsPinned { bucket_id }
            | Self::BucketRecvDataError { bucket_id, .. }
            | Self::TransferIsInProgress { bucket_id, .. }
            | Self::WrongBucket { bucket_id, .. } => Some(bucket_id),
            Self::MoveToSelf { bucket_id, .. }
            | Self::NoRoom { bucket_id, .. }
            | Self::Host { bucket_id, .. } => bucket_id,
            _ => None,
        }
    }
}
