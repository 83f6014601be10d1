//! Walks over MessagePack without decoding it and without recursion.

use rmp::Marker;

use crate::limits;

fn take<'a>(input: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    input.split_off(..length)
}

fn big_endian(input: &mut &[u8], width: usize) -> Option<u64> {
    Some(take(input, width)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

/// Passes one marker and its payload, and returns how many values are nested directly in it.
#[inline]
fn step(input: &mut &[u8]) -> Option<u64> {
    let payload = match Marker::from_u8(*input.split_off_first()?) {
        Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => 0,
        Marker::FixArray(length) => return Some(length.into()),
        Marker::FixMap(length) => return Some(u64::from(length) * 2),
        Marker::Array16 => return big_endian(input, 2),
        Marker::Array32 => return big_endian(input, 4),
        Marker::Map16 => return Some(big_endian(input, 2)? * 2),
        Marker::Map32 => return Some(big_endian(input, 4)? * 2),
        Marker::FixStr(length) => length.into(),
        Marker::U8 | Marker::I8 => 1,
        Marker::U16 | Marker::I16 | Marker::FixExt1 => 2,
        Marker::FixExt2 => 3,
        Marker::U32 | Marker::I32 | Marker::F32 => 4,
        Marker::FixExt4 => 5,
        Marker::U64 | Marker::I64 | Marker::F64 => 8,
        Marker::FixExt8 => 9,
        Marker::FixExt16 => 17,
        Marker::Str8 | Marker::Bin8 => big_endian(input, 1)?,
        Marker::Str16 | Marker::Bin16 => big_endian(input, 2)?,
        Marker::Str32 | Marker::Bin32 => big_endian(input, 4)?,
        Marker::Ext8 => big_endian(input, 1)? + 1,
        Marker::Ext16 => big_endian(input, 2)? + 1,
        Marker::Ext32 => big_endian(input, 4)? + 1,
        Marker::Reserved => return None,
    };
    take(input, usize::try_from(payload).ok()?)?;
    Some(0)
}

/// Splits one whole value off the front of `input`.
pub fn value<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let start = *input;
    let mut left = 1u64;
    while left > 0 {
        left = (left - 1).checked_add(step(input)?)?;
    }
    Some(&start[..start.len() - input.len()])
}

/// The values that `input` holds one after another.
pub fn values(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || value(&mut input))
}

/// What follows the header of the tuple extension that `input` begins with: a format's id, and
/// then the row.
pub fn tuple_payload(mut input: &[u8]) -> Option<&[u8]> {
    const TUPLE_EXTENSION: i8 = 7;
    (rmp::decode::read_ext_meta(&mut input).ok()?.typeid == TUPLE_EXTENSION).then_some(input)
}

/// The row in a tuple extension. Anything else is returned as it is.
pub fn unwrap_tuple(encoded: &[u8]) -> &[u8] {
    let Some(mut payload) = tuple_payload(encoded) else { return encoded };
    value(&mut payload).and_then(|_format| value(&mut payload)).unwrap_or_default()
}

/// Moves one whole value from `input` to `out`, with an array in place of each tuple extension.
pub fn copy_flattened(input: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut left = 1u64;
    while left > 0 {
        let start = *input;
        left = (left - 1).checked_add(step(input)?)?;
        out.extend_from_slice(unwrap_tuple(&start[..start.len() - input.len()]));
    }
    Some(())
}

/// Whether a recursive decoder can take this value.
pub fn is_shallow(mut input: &[u8]) -> bool {
    if input.len() <= limits::VALUE_DEPTH {
        return true;
    }
    let mut enclosing = [0u64; limits::VALUE_DEPTH];
    let (mut depth, mut left) = (0, 1);
    while let Some(children) = step(&mut input) {
        left -= 1;
        if children > 0 {
            let Some(saved) = enclosing.get_mut(depth) else { return false };
            (*saved, left, depth) = (left, children, depth + 1);
        }
        while left == 0 {
            let Some(outer) = depth.checked_sub(1) else { return true };
            (depth, left) = (outer, enclosing[outer]);
        }
    }
    true
}

#[inline]
pub fn unsigned(input: &mut &[u8]) -> Option<u64> {
    match Marker::from_u8(*input.split_off_first()?) {
        Marker::FixPos(number) => Some(number.into()),
        Marker::U8 => big_endian(input, 1),
        Marker::U16 => big_endian(input, 2),
        Marker::U32 => big_endian(input, 4),
        Marker::U64 => big_endian(input, 8),
        _ => None,
    }
}

pub fn string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = rmp::decode::read_str_len(input).ok()?;
    take(input, length as usize)
}
