//! Tarantool's binary protocol, as bytes in and bytes out.

pub mod greeting;
pub mod pipeline;
pub mod reply;
pub mod request;
pub mod scan;

/// Request and reply types.
pub mod kind {
    pub const OK: u64 = 0;
    pub const AUTH: u8 = 7;
    pub const CALL: u8 = 10;
    pub const PING: u8 = 64;
    pub const ID: u8 = 73;
    pub const WATCH: u8 = 74;
    pub const EVENT: u64 = 76;
    pub const PUSH: u64 = 128;
    /// Set in the type of an error reply, whose other bits are the error's code.
    pub const ERROR_BIT: u64 = 0x8000;
}

/// Keys of headers and bodies.
pub mod key {
    pub const TYPE: u8 = 0x00;
    pub const SYNC: u8 = 0x01;
    pub const SCHEMA_VERSION: u8 = 0x05;
    pub const TUPLE: u8 = 0x21;
    pub const FUNCTION_NAME: u8 = 0x22;
    pub const USER_NAME: u8 = 0x23;
    pub const DATA: u8 = 0x30;
    pub const ERROR_MESSAGE: u8 = 0x31;
    pub const ERROR_STACK: u8 = 0x52;
    pub const VERSION: u8 = 0x54;
    pub const FEATURES: u8 = 0x55;
    pub const EVENT_KEY: u8 = 0x57;
    pub const EVENT_DATA: u8 = 0x58;
    pub const AUTH_TYPE: u8 = 0x5b;
    pub const TUPLE_FORMATS: u8 = 0x60;
}

/// Optional parts of the protocol that both sides name in the ID exchange.
pub mod feature {
    pub const ERROR_EXTENSION: u8 = 2;
    pub const WATCHERS: u8 = 3;
    pub const RETURNED_TUPLE_EXTENSION: u8 = 8;
    pub const ARGUMENT_TUPLE_EXTENSION: u8 = 9;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("does not greet as Tarantool's binary protocol: '{0}'")]
    Greeting(String),
    #[error("sent a malformed reply")]
    Malformed,
    #[error("sent a reply of {size} bytes, over the limit of {limit}")]
    TooLarge { size: u64, limit: usize },
}
