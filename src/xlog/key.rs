//! Takes a key out of a row's bytes. Tarantool's own function for that trusts the row to fit the
//! index, which a row from the log need not do.

use serde::Deserialize;

use crate::iproto::scan;

/// One part of an index, as `index.parts` gives it.
#[derive(Clone, Debug, Deserialize)]
pub struct Part {
    /// From 1.
    pub fieldno: u32,
    pub path: Option<String>,
}

fn element(mut array: &[u8], position: u32) -> Option<&[u8]> {
    let length = rmp::decode::read_array_len(&mut array).ok()?;
    let skipped = position.checked_sub(1).filter(|skipped| *skipped < length)?;
    std::iter::from_fn(|| scan::value(&mut array)).nth(skipped as usize)
}

fn member<'a>(mut map: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let length = rmp::decode::read_map_len(&mut map).ok()?;
    let mut pairs = (0..length).map_while(|_| scan::value(&mut map).zip(scan::value(&mut map)));
    pairs.find(|(key, _)| scan::string(&mut &**key) == Some(name.as_bytes())).map(|pair| pair.1)
}

/// Follows a JSON path such as `a.b[1]["c d"]`.
fn follow<'a>(mut value: &'a [u8], mut path: &str) -> Option<&'a [u8]> {
    while !path.is_empty() {
        let name;
        if let Some(rest) = path.strip_prefix('[') {
            let Some(quote) = rest.chars().next().filter(|first| matches!(first, '"' | '\''))
            else {
                let (position, rest) = rest.split_once(']')?;
                (value, path) = (element(value, position.parse().ok()?)?, rest);
                continue;
            };
            let (quoted, rest) = rest[1..].split_once(quote)?;
            (name, path) = (quoted, rest.strip_prefix(']')?);
        } else {
            let rest = path.strip_prefix('.').unwrap_or(path);
            (name, path) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
        }
        value = member(value, name)?;
    }
    Some(value)
}

/// The key as an array. `None` if the row lacks one of its parts.
pub fn of(row: &[u8], parts: &[Part]) -> Option<Vec<u8>> {
    let mut key = Vec::with_capacity(16);
    rmp::encode::write_array_len(&mut key, parts.len() as u32).ok()?;
    for Part { fieldno, path } in parts {
        key.extend_from_slice(follow(element(row, *fieldno)?, path.as_deref().unwrap_or(""))?);
    }
    Some(key)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn key(parts: &[(u32, &str)]) -> Option<serde_json::Value> {
        let row = rmp_serde::to_vec(&json!([7, {"a": {"b c": [5, 6]}, "d": "text"}])).unwrap();
        let part = |&(fieldno, path): &(u32, &str)| Part { fieldno, path: Some(path.into()) };
        let key = of(&row, &parts.iter().map(part).collect::<Vec<_>>())?;
        Some(rmp_serde::from_slice(&key).unwrap())
    }

    #[test]
    fn a_key_takes_fields_and_every_form_of_path() {
        assert_eq!(key(&[(2, "d"), (1, "")]), Some(json!(["text", 7])));
        assert_eq!(key(&[(2, ".a[\"b c\"][2]"), (2, "['d']")]), Some(json!([6, "text"])));
    }

    #[test]
    fn a_row_that_lacks_a_part_has_no_key() {
        for part in [(3, ""), (0, ""), (1, "a"), (2, "e"), (2, "a['b c'][3]"), (2, "[")] {
            assert_eq!(key(&[part]), None, "{part:?}");
        }
    }
}
