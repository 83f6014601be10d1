//! The MessagePack scanner, against the decoder of the `rmpv` crate.

use rmpv::ValueRef;
use rmpv::decode::{Error, read_value_ref};
use vshard::iproto::scan;
use vshard::limits;

/// The marker that the format leaves unused. `rmpv` reads it as nil.
const RESERVED: u8 = 0xc1;

fn depth(value: &ValueRef) -> usize {
    let deepest = match value {
        ValueRef::Array(items) => items.iter().map(depth).max(),
        ValueRef::Map(pairs) => pairs.iter().map(|(key, item)| depth(key).max(depth(item))).max(),
        _ => None,
    };
    deepest.map_or(0, |deepest| deepest + 1)
}

pub fn check(bytes: &[u8]) {
    let is_shallow = scan::is_shallow(bytes);
    let mut rest = bytes;
    match (scan::value(&mut { bytes }), read_value_ref(&mut rest)) {
        (Some(scanned), Ok(value)) => {
            assert_eq!(scanned.len(), bytes.len() - rest.len());
            assert_eq!(is_shallow, depth(&value) <= limits::VALUE_DEPTH);
            if let Some(number) = scan::unsigned(&mut { bytes }) {
                assert_eq!(value.as_u64(), Some(number));
            }
            let text = if let ValueRef::String(text) = &value { Some(text) } else { None };
            assert_eq!(scan::string(&mut { bytes }), text.map(|text| text.as_bytes()));
        }
        (Some(_), Err(Error::DepthLimitExceeded)) => assert!(!is_shallow),
        (Some(_), Err(error)) => panic!("the scanner passes a value that is malformed: {error}"),
        (None, Ok(_)) => assert!(bytes[..bytes.len() - rest.len()].contains(&RESERVED)),
        (None, Err(_)) => {}
    }
}
