//! Writes requests. All have a header of one size, so a queue of them can be walked and edited.

use super::{key, kind, scan};

const HEADER_SIZE: usize = 18;
const LENGTH_SIZE: usize = 5;
pub(super) const TYPE_OFFSET: usize = 7;
/// The first byte of a call's body if tuple formats follow the function and the arguments.
const MAP_OF_THREE: u8 = 0x83;

/// The version of the protocol whose optional features this client knows.
const PROTOCOL_VERSION: u8 = 6;

#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    Ping,
    Id {
        features: &'a [u8],
    },
    Auth {
        login: &'a str,
        scramble: &'a [u8],
    },
    /// Subscribes to a key, or acknowledges its last event. It gets no reply.
    Watch {
        key: &'a str,
    },
    /// `args` is an encoded array.
    Call {
        function: &'a [u8],
        args: &'a [u8],
    },
    /// `vshard.storage.call(bucket, mode, function, args)`. `args` is one encoded value, or empty.
    Routed {
        bucket: u32,
        is_write: bool,
        function: &'a [u8],
        args: &'a [u8],
    },
    /// A call of either kind with tuple extensions among its arguments. `formats` is an encoded
    /// map from the ids in those to the tuples' formats.
    WithTuples {
        call: &'a Request<'a>,
        formats: &'a [u8],
    },
}

/// Fills in the length of a request that is otherwise whole.
#[inline]
fn seal(request: &mut [u8]) {
    let length = (request.len() - LENGTH_SIZE) as u32;
    request[1..LENGTH_SIZE].copy_from_slice(&length.to_be_bytes());
}

#[inline]
fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    rmp::encode::write_str_len(out, text.len() as u32).expect("a Vec takes any write");
    out.extend_from_slice(text);
}

#[inline]
fn write_call_start(out: &mut Vec<u8>, function: &[u8]) {
    out.extend_from_slice(&[0x82, key::FUNCTION_NAME]);
    write_string(out, function);
    out.push(key::TUPLE);
}

impl<'a> Request<'a> {
    /// A routed call, or a direct one if `bucket` is 0.
    #[inline]
    pub fn call(function: &'a [u8], args: &'a [u8], bucket: u32, is_write: bool) -> Self {
        match bucket {
            0 => Self::Call { function, args },
            _ => Self::Routed { bucket, is_write, function, args },
        }
    }

    /// The bytes that the caller chose; the rest is a few dozen.
    pub fn payload_size(&self) -> usize {
        match self {
            Self::Call { function, args } | Self::Routed { function, args, .. } => {
                function.len() + args.len()
            }
            Self::WithTuples { call, formats } => call.payload_size() + formats.len(),
            _ => 0,
        }
    }

    #[inline]
    pub fn write(&self, sync: u64, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&[0xce, 0, 0, 0, 0, 0x82, key::TYPE, 0, key::SYNC, 0xcf]);
        out.extend_from_slice(&sync.to_be_bytes());
        out[start + TYPE_OFFSET] = self.write_body(out);
        seal(&mut out[start..]);
    }

    /// Returns the request's type.
    #[inline]
    fn write_body(&self, out: &mut Vec<u8>) -> u8 {
        match *self {
            Self::Ping => {
                out.push(0x80);
                kind::PING
            }
            Self::Id { features } => {
                out.extend_from_slice(&[0x82, key::VERSION, PROTOCOL_VERSION, key::FEATURES]);
                out.extend_from_slice(&[0xdc, 0, features.len() as u8]);
                out.extend_from_slice(features);
                kind::ID
            }
            Self::Auth { login, scramble } => {
                out.extend_from_slice(&[0x82, key::USER_NAME]);
                write_string(out, login.as_bytes());
                out.extend_from_slice(&[key::TUPLE, 0x92]);
                write_string(out, b"chap-sha1");
                write_string(out, scramble);
                kind::AUTH
            }
            Self::Watch { key } => {
                out.extend_from_slice(&[0x81, key::EVENT_KEY]);
                write_string(out, key.as_bytes());
                kind::WATCH
            }
            Self::Call { function, args } => {
                write_call_start(out, function);
                out.extend_from_slice(args);
                kind::CALL
            }
            Self::Routed { bucket, is_write, function, args } => {
                write_call_start(out, b"vshard.storage.call");
                out.extend_from_slice(&[if args.is_empty() { 0x93 } else { 0x94 }, 0xce]);
                out.extend_from_slice(&bucket.to_be_bytes());
                write_string(out, if is_write { b"write" } else { b"read" });
                write_string(out, function);
                out.extend_from_slice(args);
                kind::CALL
            }
            Self::WithTuples { call, formats } => {
                let start = out.len();
                let kind = call.write_body(out);
                out[start] = MAP_OF_THREE;
                out.push(key::TUPLE_FORMATS);
                out.extend_from_slice(formats);
                kind
            }
        }
    }
}

/// Copies a written request. One with tuples loses their formats, and has arrays in their place.
pub(super) fn copy_flattened(request: &[u8], out: &mut Vec<u8>) {
    let (header, body) = request.split_at(HEADER_SIZE);
    let start = out.len();
    if let Some(mut fields) = body.strip_prefix(&[MAP_OF_THREE]) {
        out.extend_from_slice(header);
        out.push(0x82);
        // Two keys and their values.
        if (0..4).all(|_| scan::copy_flattened(&mut fields, out).is_some()) {
            return seal(&mut out[start..]);
        }
        // The arguments are not MessagePack, which the server will say.
        out.truncate(start);
    }
    out.extend_from_slice(request);
}

/// The size and the id of the request at the front of `queue`.
pub(super) fn peek(queue: &[u8]) -> Option<(usize, u64)> {
    let header: &[u8; HEADER_SIZE] = queue.first_chunk()?;
    let length = u32::from_be_bytes(*header[1..].first_chunk()?);
    Some((LENGTH_SIZE + length as usize, u64::from_be_bytes(*header.last_chunk()?)))
}
