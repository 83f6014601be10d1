//! Replies and greetings, however the network cuts them.

use std::convert::Infallible;

use vshard::config::Password;
use vshard::iproto::greeting::{self, Greeting};
use vshard::iproto::reply::Inbox;
use vshard::iproto::{ProtocolError, key, scan};

const LIMIT: usize = 1 << 20;

/// The type, the id and the data of a reply.
pub type Parts = (u64, u64, Vec<u8>);

/// Feeds `stream` in reads of the given sizes, over and over, up to the first error.
pub fn read_replies(mut stream: &[u8], reads: &[usize]) -> (Vec<Parts>, Option<ProtocolError>) {
    let (mut inbox, mut replies) = (Inbox::new(LIMIT), Vec::new());
    let mut reads = reads.iter().cycle();
    while !stream.is_empty() {
        let Ok(_) = inbox.fill(|room| {
            assert!(!room.is_empty(), "a read into no room looks like the end of the stream");
            let length = room.len().min(stream.len()).min(*reads.next().unwrap());
            room[..length].copy_from_slice(stream.split_off(..length).unwrap());
            Ok::<_, Infallible>(length)
        });
        loop {
            let reply = match inbox.take() {
                Ok(Some(reply)) => reply,
                Ok(None) => break,
                Err(error) => return (replies, Some(error)),
            };
            let parts = [reply.data, reply.tuple_formats].map(Some);
            let found = [reply.routed_result(), reply.field(key::ERROR_STACK)];
            for part in parts.into_iter().chain(found).flatten().filter(|part| !part.is_empty()) {
                assert_eq!(scan::value(&mut { part }), Some(part), "a part is one whole value");
            }
            if reply.text(key::ERROR_MESSAGE).is_some() {
                assert!(reply.field(key::ERROR_MESSAGE).is_some());
            }
            replies.push((reply.kind, reply.sync, reply.data.to_vec()));
        }
    }
    (replies, None)
}

pub fn sample_greeting() -> Vec<u8> {
    let first = "Tarantool 2.6.0 (Binary) 8a274925-a26d-47fc-9e1b-af88ce939412";
    let salt = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    format!("{first:63}\n{salt:63}\n").into_bytes()
}

fn check_greeting(bytes: &[u8]) {
    match Greeting::parse(bytes) {
        Ok(None) => assert!(bytes.len() < greeting::SIZE),
        Ok(Some(greeting)) => {
            _ = greeting.scramble(&Password::default());
            assert!(matches!(Greeting::parse(&bytes[..greeting::SIZE - 1]), Ok(None)));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
}

pub fn check(bytes: &[u8]) {
    let reads = [1, 1 + bytes.len() % 7, 1 + bytes.len() % 61];
    assert_eq!(read_replies(bytes, &reads), read_replies(bytes, &[usize::MAX]));

    check_greeting(bytes);
    // Chance alone never spells a UUID, so the bytes also serve as edits to a good greeting.
    let mut edited = sample_greeting();
    for edit in bytes.chunks_exact(2).take(16) {
        edited[usize::from(edit[0]) % greeting::SIZE] = edit[1];
    }
    check_greeting(&edited);
}
