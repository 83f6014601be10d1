//! Why a step failed. The wording of each code is in lua/vshard/error.lua.

use std::any::Any;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::bucket::BucketId;
use crate::config::{InstanceId, ReplicasetId};

pub type Result<T = ()> = std::result::Result<T, Error>;

/// The names of the errors that the protocols raise or tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    BucketAlreadyExists,
    BucketInvalidUpdate,
    BucketIsPinned,
    BucketRecvDataError,
    InvalidCfg,
    MasterNotSynced,
    MoveToSelf,
    NoRoom,
    NoSuchReplicaset,
    NonEmpty,
    NonMaster,
    PeerTooOld,
    ReplicaIsBehind,
    ReplicasetIsLocked,
    StorageIsReferenced,
    StorageRefAdd,
    StorageRefDel,
    StorageRefUse,
    SwitchoverFailed,
    TooManyReceiving,
    TransferFailed,
    TransferIsInProgress,
    UnknownBuckets,
    UnreachableReplica,
    WrongBucket,
    /// Tarantool's own error for a wait that ran out.
    Timeout,
    /// Not a sharding error: its reason is all its text.
    Plain,
    #[serde(other)]
    Other,
}

/// One of an error's named fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Field {
    Bucket(BucketId),
    Count(i64),
    Text(String),
    Absent,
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

#[derive(Clone, Debug)]
pub struct Details {
    pub code: Code,
    /// In the order of lua/vshard/error.lua.
    pub fields: Vec<Field>,
    pub reason: Option<String>,
    pub origin: Origin,
    /// The host's own object for an error that came from it, which callers get back whole.
    pub original: Option<Rc<dyn Any>>,
}

#[derive(Clone, Debug)]
pub struct Error(pub Box<Details>);

/// `refusal!(WrongBucket, id, "it is not here")`: an error with its fields in order.
macro_rules! refusal {
    ($code:ident $(, $field:expr)*) => {
        $crate::storage::Error::new($crate::storage::Code::$code, vec![$($field.into()),*])
    };
}
pub(crate) use refusal;

impl Error {
    pub fn new(code: Code, fields: Vec<Field>) -> Self {
        Self(Box::new(Details { code, fields, reason: None, origin: Origin::Here, original: None }))
    }

    pub fn plain(text: impl Into<String>) -> Self {
        refusal!(Plain).because(text)
    }

    pub fn timeout(reason: impl Into<String>) -> Self {
        refusal!(Timeout).because(reason)
    }

    pub fn because(mut self, reason: impl Into<String>) -> Self {
        self.0.reason = Some(reason.into());
        self
    }

    pub fn from_peer(mut self, origin: Origin) -> Self {
        self.0.origin = origin;
        self
    }

    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn origin(&self) -> Origin {
        self.0.origin
    }

    /// The bucket that it is about.
    pub fn bucket(&self) -> Option<BucketId> {
        match self.0.fields.first() {
            Some(Field::Bucket(id)) => Some(*id),
            _ => None,
        }
    }
}

impl From<BucketId> for Field {
    fn from(id: BucketId) -> Self {
        Self::Bucket(id)
    }
}

impl From<String> for Field {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Field {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&ReplicasetId> for Field {
    fn from(id: &ReplicasetId) -> Self {
        id.as_str().into()
    }
}

impl From<&InstanceId> for Field {
    fn from(id: &InstanceId) -> Self {
        id.as_str().into()
    }
}

impl<T: Into<Field>> From<Option<T>> for Field {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Absent, Into::into)
    }
}
