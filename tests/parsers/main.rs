//! Seeded property tests of the parsers, and the inputs that once broke them.

#[path = "../common/seeded.rs"]
mod seeded;

mod checks;
mod regressions;

use checks::frames::read_replies;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rmpv::Value;
use vshard::iproto::{key, scan};
use vshard::limits;

fn value() -> impl Strategy<Value = Value> {
    let bytes = || vec(any::<u8>(), 0..40);
    let leaf = prop_oneof![
        Just(Value::Nil),
        any::<bool>().prop_map(Value::from),
        (any::<u64>(), 0..64u32).prop_map(|(number, shift)| (number >> shift).into()),
        (any::<i64>(), 0..64u32).prop_map(|(number, shift)| (number >> shift).into()),
        any::<f32>().prop_map(Value::F32),
        any::<f64>().prop_map(Value::F64),
        select(vec![0, 1, 31, 32, 255, 256]).prop_map(|length| "x".repeat(length).into()),
        bytes().prop_map(Value::Binary),
        (any::<i8>(), bytes()).prop_map(|(kind, data)| Value::Ext(kind, data)),
    ];
    leaf.prop_recursive(3, 24, 18, |item| {
        prop_oneof![
            vec(item.clone(), 0..18).prop_map(Value::Array),
            vec((item.clone(), item), 0..4).prop_map(Value::Map),
        ]
    })
}

fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, value).unwrap();
    bytes
}

/// A reply's id and what it returns.
fn replies() -> impl Strategy<Value = Vec<(u64, Value)>> {
    vec((any::<u64>(), vec(value(), 0..3).prop_map(Value::Array)), 1..4)
}

fn stream(replies: &[(u64, Value)]) -> Vec<u8> {
    let mut stream = Vec::new();
    for (sync, data) in replies {
        let header = vec![(key::TYPE.into(), 0.into()), (key::SYNC.into(), (*sync).into())];
        let body = vec![(key::DATA.into(), data.clone())];
        let message = [header, body].map(|pairs| encode(&Value::Map(pairs))).concat();
        rmp::encode::write_u32(&mut stream, message.len() as u32).unwrap();
        stream.extend(message);
    }
    stream
}

/// Good bytes with a few overwritten, and perhaps cut short.
fn damaged(good: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    (good, vec(any::<(Index, u8)>(), 0..4), any::<Option<Index>>()).prop_map(
        |(mut bytes, edits, cut)| {
            edits.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            bytes
        },
    )
}

fn uri_like() -> impl Strategy<Value = String> {
    let pieces = "@ @ : : / ./ ? & = # [ ] ::1 u h 1 3301 70000 unix/: tcp:// :// transport=ssl \
        transport=plain é \n \0 %40";
    vec(select(pieces.split(' ').collect::<Vec<_>>()), 0..9).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded::cases(1000))]

    #[test]
    fn replies_come_out_as_they_went_in_however_the_reads_cut_them(
        replies in replies(),
        reads in vec(1..200usize, 1..6),
    ) {
        let sent = replies.iter().map(|(sync, data)| (0, *sync, encode(data))).collect();
        prop_assert_eq!(read_replies(&stream(&replies), &reads), (sent, None));
    }

    #[test]
    fn a_damaged_stream_gives_whole_values_or_an_error(
        bytes in damaged(replies().prop_map(|replies| stream(&replies))),
    ) {
        checks::frames::check(&bytes);
    }

    #[test]
    fn the_scanner_agrees_with_another_decoder(bytes in damaged(value().prop_map(|v| encode(&v)))) {
        checks::msgpack::check(&bytes);
    }

    #[test]
    fn nesting_is_refused_exactly_beyond_the_limit(
        layers in vec(select(vec![&b"\x91"[..], b"\x92\x01", b"\x81\x01", b"\xdc\0\x01"]), 150..170),
    ) {
        let bytes = [layers.concat(), vec![0]].concat();
        prop_assert_eq!(scan::is_shallow(&bytes), layers.len() <= limits::VALUE_DEPTH);
        checks::msgpack::check(&bytes);
    }
}

proptest! {
    #![proptest_config(seeded::cases(20_000))]

    #[test]
    fn any_text_is_a_uri_or_an_error_and_any_password_stays_whole_and_hidden(text in uri_like()) {
        checks::uri::check(text.as_bytes());
    }
}

#[test]
fn an_edited_config_is_refused_safely_or_is_fit_to_plan_with() {
    let mut runner = proptest::test_runner::TestRunner::new(seeded::cases(10_000));
    let accepted = std::cell::Cell::new(0);
    let outcome = runner.run(&vec(any::<u8>(), 0..120), |bytes| {
        accepted.set(accepted.get() + u32::from(checks::config::check(&bytes)));
        Ok(())
    });
    outcome.unwrap();
    assert!((1000..9000).contains(&accepted.get()), "{accepted:?} is too one-sided a mix");
}
