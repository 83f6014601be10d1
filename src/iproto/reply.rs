//! Splits the bytes from a server into replies, and finds the parts of each.

use super::{ProtocolError, key, kind, scan};

/// A reply whose body is known to be well-formed. Absent parts are empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reply<'a> {
    pub kind: u64,
    pub sync: u64,
    /// 0 if the server gave none.
    pub schema_version: u64,
    pub body: &'a [u8],
    /// The array of returned values.
    pub data: &'a [u8],
    pub tuple_formats: &'a [u8],
}

impl<'a> Reply<'a> {
    #[inline]
    fn parse(mut input: &'a [u8]) -> Option<Self> {
        let input = &mut input;
        let mut reply = Self::default();
        for _ in 0..rmp::decode::read_map_len(input).ok()? {
            match u8::try_from(scan::unsigned(input)?) {
                Ok(key::TYPE) => reply.kind = scan::unsigned(input)?,
                Ok(key::SYNC) => reply.sync = scan::unsigned(input)?,
                Ok(key::SCHEMA_VERSION) => reply.schema_version = scan::unsigned(input)?,
                _ => _ = scan::value(input)?,
            }
        }
        reply.body = input;
        if input.is_empty() {
            return Some(reply);
        }
        for _ in 0..rmp::decode::read_map_len(input).ok()? {
            match (u8::try_from(scan::unsigned(input)?), scan::value(input)?) {
                (Ok(key::DATA), value) => reply.data = value,
                (Ok(key::TUPLE_FORMATS), value) if value != [0x80] => reply.tuple_formats = value,
                _ => {}
            }
        }
        input.is_empty().then_some(reply)
    }

    /// The encoded value of one key of the body.
    pub fn field(&self, wanted: u8) -> Option<&'a [u8]> {
        let input = &mut { self.body };
        (0..rmp::decode::read_map_len(input).ok()?)
            .map_while(|_| Some((scan::unsigned(input)?, scan::value(input)?)))
            .find_map(|(key, value)| (key == u64::from(wanted)).then_some(value))
    }

    pub fn text(&self, wanted: u8) -> Option<&'a [u8]> {
        scan::string(&mut self.field(wanted)?)
    }

    pub fn error_code(&self) -> Option<u32> {
        (self.kind & kind::ERROR_BIT != 0).then_some((self.kind & (kind::ERROR_BIT - 1)) as u32)
    }

    /// For the usual answer of `vshard.storage.call`, `true` and at most one result: that
    /// result, still encoded, or nothing.
    pub fn routed_result(&self) -> Option<&'a [u8]> {
        let mut rest = self.data;
        let count = rmp::decode::read_array_len(&mut rest).ok()?;
        rest.strip_prefix(&[0xc3]).filter(|_| count == 1 || count == 2)
    }
}

/// Bytes received and not yet taken as replies.
#[derive(Debug)]
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    limit: usize,
    /// The last read filled the buffer, so a larger one would save reads.
    was_filled: bool,
}

const SMALLEST: usize = 1024;
/// A buffer above this is given back once it is empty.
const LARGEST_KEPT: usize = 1024 * 1024;

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, end: 0, limit, was_filled: true }
    }

    pub fn pending(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn consume(&mut self, length: usize) {
        self.start = self.end.min(self.start + length);
    }

    /// Lets `read` put bytes after those that are pending. The buffer grows with what arrives,
    /// never with what a header promises.
    pub fn fill<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let size = self.buffer.len();
        if self.end == 0 && size > LARGEST_KEPT {
            self.buffer = vec![0; SMALLEST];
        } else if self.end == size || self.was_filled && size < LARGEST_KEPT {
            self.buffer.resize((size + size.min(64 * LARGEST_KEPT)).max(SMALLEST), 0);
        }
        self.was_filled = false;
        let length = read(&mut self.buffer[self.end..])?;
        self.end += length;
        self.was_filled = self.end == self.buffer.len();
        Ok(length)
    }

    /// Where the first reply lies in the buffer, if it has arrived whole.
    #[inline]
    fn locate(&self) -> Result<Option<(usize, usize)>, ProtocolError> {
        let mut rest = self.pending();
        let Some(&marker) = rest.first() else { return Ok(None) };
        let Some(size) = scan::unsigned(&mut rest) else {
            let is_cut = (0xcc..=0xcf).contains(&marker);
            return if is_cut { Ok(None) } else { Err(ProtocolError::Malformed) };
        };
        if size > self.limit as u64 {
            return Err(ProtocolError::TooLarge { size, limit: self.limit });
        }
        let start = self.end - rest.len();
        Ok((rest.len() as u64 >= size).then_some((start, start + size as usize)))
    }

    pub fn has_reply(&self) -> Result<bool, ProtocolError> {
        Ok(self.locate()?.is_some())
    }

    #[inline]
    pub fn take(&mut self) -> Result<Option<Reply<'_>>, ProtocolError> {
        let Some((start, end)) = self.locate()? else { return Ok(None) };
        self.start = end;
        Reply::parse(&self.buffer[start..end]).map(Some).ok_or(ProtocolError::Malformed)
    }
}
