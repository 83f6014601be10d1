//! Tells whether two calls with one idempotency key are the same call.

use rmpv::Value;
use sha1::{Digest, Sha1};

const DIGEST_BYTES: usize = 12;

fn encoded(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, value).expect("a Vec takes any write");
    bytes
}

/// Two routers may give a map's keys in different orders.
fn sort_maps(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(sort_maps),
        Value::Map(pairs) => {
            pairs.iter_mut().for_each(|(_, value)| sort_maps(value));
            pairs.sort_by_cached_key(|(key, _)| encoded(key));
        }
        _ => {}
    }
}

/// The digest of a function's name and arguments, which Tarantool has encoded as one value.
pub fn digest(call: &[u8]) -> Option<Vec<u8>> {
    let mut value = rmpv::decode::read_value(&mut &*call).ok()?;
    sort_maps(&mut value);
    Some(Sha1::digest(encoded(&value))[..DIGEST_BYTES].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_a_map_is_no_difference_and_that_of_an_array_is() {
        let of = |value| digest(&encoded(&Value::Array(vec![value]))).unwrap();
        let (a, b) = (("a".into(), 1.into()), ("b".into(), 2.into()));
        assert_eq!(of(Value::Map(vec![a.clone(), b.clone()])), of(Value::Map(vec![b, a])));
        let array = |items: [i32; 2]| of(Value::Array(items.map(Value::from).to_vec()));
        assert_ne!(array([1, 2]), array([2, 1]));
    }
}
