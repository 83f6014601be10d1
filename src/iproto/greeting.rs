//! The 128 bytes with which a server begins, and the proof of a password that they allow.

use base64::Engine;
use sha1::{Digest, Sha1};
use uuid::Uuid;

use super::ProtocolError;
use crate::config::Password;
use crate::text::excerpt;

pub const SIZE: usize = 128;
const PREFIX: &[u8] = b"Tarantool ";
const SALT_SIZE: usize = 20;

#[derive(Debug)]
pub struct Greeting {
    /// Major and minor.
    pub version: (u32, u32),
    /// Absent for a server that stands in while the instance starts, which greets with zeros.
    pub uuid: Option<Uuid>,
    salt: [u8; SALT_SIZE],
}

impl Greeting {
    /// Reads the bytes received so far. `None` means that more are needed.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, ProtocolError> {
        let refuse = || ProtocolError::Greeting(excerpt(bytes.trim_ascii(), 40));
        if !PREFIX.starts_with(&bytes[..bytes.len().min(PREFIX.len())]) {
            return Err(refuse());
        }
        match bytes.get(..SIZE) {
            None => Ok(None),
            Some(whole) => Self::parse_whole(whole).map(Some).ok_or_else(refuse),
        }
    }

    fn parse_whole(bytes: &[u8]) -> Option<Self> {
        let (first_line, second_line) = bytes.split_at(SIZE / 2);
        let mut words = str::from_utf8(first_line).ok()?.split_whitespace().skip(1);
        let mut numbers = words.next()?.split('.').map(str::parse);
        let version = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        words.next().filter(|protocol| *protocol == "(Binary)")?;
        let uuid = words.next()?.parse::<Uuid>().ok()?;
        let salt = base64::prelude::BASE64_STANDARD.decode(second_line.trim_ascii()).ok()?;
        Some(Self { version, uuid: (!uuid.is_nil()).then_some(uuid), salt: *salt.first_chunk()? })
    }

    /// The chap-sha1 answer to this greeting's salt.
    pub fn scramble(&self, password: &Password) -> [u8; SALT_SIZE] {
        let hash = Sha1::digest(password.reveal());
        let mask = Sha1::new().chain_update(self.salt).chain_update(Sha1::digest(hash)).finalize();
        std::array::from_fn(|i| hash[i] ^ mask[i])
    }
}
