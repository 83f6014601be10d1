//! What a session has written: a position in the replication of each replicaset that it wrote to.
//! src/storage/reads/session.rs says why that is enough while buckets move.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha1::{Digest, Sha1};

use crate::protocol::time::seconds;
use crate::protocol::vclock::Vclock;

const FORMAT: u8 = 1;
/// Tarantool numbers the instances of a replicaset below this.
const INSTANCES: u32 = 32;
/// A Lua number holds a count below this exactly.
const COUNTS: u64 = 1 << 53;
/// A healthy replica is a few milliseconds behind.
const LONGEST_PATIENCE: Duration = seconds(0.05);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadToken {
    #[error("it is damaged, or is not what token() returned")]
    Damaged,
    #[error("a later release made it")]
    TooNew,
    #[error("it was made under another identification_mode")]
    OtherIds,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Token {
    /// Whether the ids of replicasets are names. Under the other kind of id none would be found.
    by_name: bool,
    positions: BTreeMap<u32, Vclock>,
}

/// Shorter than an id. Two replicasets with one key would make reads wait, never miss a write.
fn key(replicaset: &[u8]) -> u32 {
    let digest = Sha1::digest(replicaset);
    u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]])
}

/// How long one instance may wait for a session's writes, before the next is asked.
pub fn patience(time_left: Duration) -> Duration {
    (time_left / 4).min(LONGEST_PATIENCE)
}

impl Token {
    /// Fails unless it suits a router whose ids are of that kind. An empty token suits any.
    pub fn check_ids(&mut self, by_name: bool) -> Result<(), BadToken> {
        if self.positions.is_empty() {
            self.by_name = by_name;
        }
        if self.by_name == by_name { Ok(()) } else { Err(BadToken::OtherIds) }
    }

    /// What an instance of the replicaset must have, to serve the session.
    pub fn position(&self, replicaset: impl AsRef<[u8]>) -> Option<&Vclock> {
        self.positions.get(&key(replicaset.as_ref()))
    }

    /// Takes in the position that an instance had after a write of the session.
    pub fn advance(&mut self, replicaset: impl AsRef<[u8]>, reached: &Vclock) {
        self.positions.entry(key(replicaset.as_ref())).or_default().merge(reached);
    }

    /// Letters, digits, `-` and `_`.
    pub fn encode(&self) -> String {
        let mut bytes = vec![FORMAT];
        rmp_serde::encode::write(&mut bytes, &(self.by_name, &self.positions))
            .expect("memory takes any write");
        bytes.extend(crc32c::crc32c(&bytes).to_be_bytes());
        URL_SAFE_NO_PAD.encode(bytes)
    }

    pub fn decode(text: impl AsRef<[u8]>) -> Result<Self, BadToken> {
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| BadToken::Damaged)?;
        let checked = bytes.split_last_chunk().filter(|(body, sum)| {
            crc32c::crc32c(body) == u32::from_be_bytes(**sum) && !body.is_empty()
        });
        let body = checked.ok_or(BadToken::Damaged)?.0;
        let fields = body.strip_prefix(&[FORMAT]).ok_or(BadToken::TooNew)?;
        let (by_name, positions): (_, BTreeMap<u32, Vclock>) =
            rmp_serde::from_slice(fields).map_err(|_| BadToken::Damaged)?;
        let is_sound = |position: &Vclock| {
            position.components().len() < INSTANCES as usize
                && position.components().iter().all(|&(id, count)| id < INSTANCES && count < COUNTS)
        };
        if !positions.values().all(is_sound) {
            return Err(BadToken::Damaged);
        }
        Ok(Self { by_name, positions })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vclock(components: &[(u32, u64)]) -> Vclock {
        components.iter().copied().collect()
    }

    fn sample() -> Token {
        let mut token = Token::default();
        token.advance("a", &vclock(&[(1, 70_000), (2, 3)]));
        token.advance("b", &vclock(&[(2, 5)]));
        token
    }

    #[test]
    fn answers_that_arrive_out_of_order_take_nothing_back() {
        let mut token = sample();
        token.advance("a", &vclock(&[(1, 60_000), (3, 9)]));
        assert_eq!(token.position("a"), Some(&vclock(&[(1, 70_000), (2, 3), (3, 9)])));
        assert_eq!(token.position("c"), None);
    }

    #[test]
    fn a_token_survives_as_text_and_no_change_of_the_text_passes() {
        let text = sample().encode();
        assert_eq!(Token::decode(&text), Ok(sample()));
        for place in 0..text.len() {
            assert_eq!(Token::decode(&text[..place]), Err(BadToken::Damaged));
            for byte in (0..=u8::MAX).filter(|&byte| byte != text.as_bytes()[place]) {
                let mut changed = text.clone().into_bytes();
                changed[place] = byte;
                assert_eq!(Token::decode(changed), Err(BadToken::Damaged));
            }
        }
    }

    #[test]
    fn a_position_that_no_instance_can_have_is_damage() {
        for component in [(INSTANCES, 1), (1, COUNTS)] {
            let mut token = Token::default();
            token.advance("a", &vclock(&[component]));
            assert_eq!(Token::decode(token.encode()), Err(BadToken::Damaged));
        }
    }

    #[test]
    fn only_an_empty_token_suits_both_kinds_of_id() {
        assert_eq!(Token::default().check_ids(true), Ok(()));
        assert_eq!(sample().check_ids(true), Err(BadToken::OtherIds));
    }
}
