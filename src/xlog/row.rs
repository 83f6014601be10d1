//! One row of the log: a header and a body, with the keys of IPROTO.

use crate::iproto::scan;

const TYPE: u64 = 0x00;
const INSTANCE: u64 = 0x02;
const NUMBER: u64 = 0x03;
const TRANSACTION: u64 = 0x08;
const FLAGS: u64 = 0x09;
const SPACE: u64 = 0x10;
const INDEX: u64 = 0x11;
const KEY: u64 = 0x20;
const TUPLE: u64 = 0x21;

const INSERT: u64 = 2;
const REPLACE: u64 = 3;
const UPDATE: u64 = 4;
const DELETE: u64 = 5;
const UPSERT: u64 = 9;
/// The only kind of row that has no body.
const NOP: u64 = 12;

const COMMIT_FLAG: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// An insert, a replace or an upsert.
    Put {
        row: &'a [u8],
    },
    Update {
        index: u32,
        key: &'a [u8],
    },
    Delete {
        index: u32,
        key: &'a [u8],
    },
    /// It changes rows that it does not name in a way that is known here.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statement<'a> {
    pub space: u32,
    pub request: Request<'a>,
}

pub struct Row<'a> {
    /// The component of the vclock that it counts in, and its count there.
    pub instance: u32,
    pub number: u64,
    /// It ends its transaction.
    pub is_last: bool,
    /// Absent in a row that changes no space.
    pub statement: Option<Statement<'a>>,
}

/// Splits a map off `input`, and gives the values of the wanted keys.
fn fields<'a, const N: usize>(
    input: &mut &'a [u8],
    wanted: [u64; N],
) -> Option<[Option<&'a [u8]>; N]> {
    let mut found = [None; N];
    for _ in 0..rmp::decode::read_map_len(input).ok()? {
        let (key, value) = (scan::unsigned(input)?, scan::value(input)?);
        if let Some(position) = wanted.iter().position(|wanted| *wanted == key) {
            found[position] = Some(value);
        }
    }
    Some(found)
}

fn number(value: Option<&[u8]>) -> Option<u64> {
    scan::unsigned(&mut value?)
}

/// Splits one row off `input`. `None` if it is not one.
pub fn take<'a>(input: &mut &'a [u8]) -> Option<Row<'a>> {
    let [kind, instance, count, transaction, flags] =
        fields(input, [TYPE, INSTANCE, NUMBER, TRANSACTION, FLAGS])?.map(number);
    let [space, index, key, row] = match kind? {
        NOP => [None; 4],
        _ => fields(input, [SPACE, INDEX, KEY, TUPLE])?,
    };
    let index = number(index).unwrap_or(0) as u32;
    let request = match (kind?, key, row) {
        (INSERT | REPLACE | UPSERT, _, Some(row)) => Request::Put { row },
        (UPDATE, Some(key), _) => Request::Update { index, key },
        (DELETE, Some(key), _) => Request::Delete { index, key },
        _ => Request::Other,
    };
    Some(Row {
        instance: instance.unwrap_or(0) as u32,
        number: count?,
        is_last: transaction.is_none() || flags.unwrap_or(0) & COMMIT_FLAG != 0,
        statement: number(space).map(|space| Statement { space: space as u32, request }),
    })
}
