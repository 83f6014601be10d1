//! Reads Tarantool's write-ahead log from its files, as they grow and follow one another.
//!
//! A file is a text header and then blocks. A block has a checksum and holds whole transactions,
//! compressed if they are large. Every row has the next sequence number of the instance that wrote
//! it, so a reader can prove that it has missed none.

pub mod key;
pub mod own;
mod row;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use zstd::zstd_safe::DCtx;

pub use row::{Request, Statement};

use crate::iproto::scan;

const HEADER_BYTES: usize = 19;
const PLAIN_BLOCK: [u8; 4] = [0xd5, 0xba, 0x0b, 0xab];
const COMPRESSED_BLOCK: [u8; 4] = [0xd5, 0xba, 0x0b, 0xba];
const END_OF_FILE: [u8; 4] = [0xd5, 0x10, 0xad, 0xed];
/// One call reads about this much, which holds the thread for a millisecond or two.
const STEP_BYTES: u64 = 256 * 1024;
const BUFFER_BYTES: usize = 32 * 1024;

/// A vclock with its component 0, which counts the changes that are not replicated.
pub type Clock = BTreeMap<u32, u64>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("{} is damaged at byte {offset}", file.display())]
    Damaged { file: PathBuf, offset: u64 },
    #[error("change {missing} of instance {instance} is not in the files that are left")]
    Gap { instance: u32, missing: u64 },
}

/// A byte of a log file.
#[derive(Clone, Debug)]
pub struct Place {
    file: PathBuf,
    offset: u64,
}

/// The log's files, from the oldest on.
fn files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = directory.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".xlog"));
        name.is_some_and(|name| name.len() == 20 && name.bytes().all(|b| b.is_ascii_digit()))
    });
    paths.sort();
    Ok(paths)
}

/// Where the log ends now, which may be inside a block. `None` before its first file.
pub fn end(directory: &Path) -> io::Result<Option<Place>> {
    let place = |file: PathBuf| Ok(Place { offset: file.metadata()?.len(), file });
    files(directory)?.pop().map(place).transpose()
}

struct Header {
    is_compressed: bool,
    length: u64,
    checksum: u32,
}

/// One file, and the next block in it.
struct Segment {
    file: File,
    next: Place,
    /// What was logged before the file.
    clock: Clock,
}

impl Segment {
    fn open(path: PathBuf) -> Result<Self, Error> {
        let (file, mut offset, mut clock) = (File::open(&path)?, 0, Clock::new());
        for line in BufReader::new(&file).lines() {
            let line = line?;
            offset += line.len() as u64 + 1;
            if line.is_empty() {
                break;
            } else if let Some(list) = line.strip_prefix("VClock: ") {
                let pairs = list.trim_matches(['{', '}']).split(", ");
                let pairs = pairs.filter_map(|pair| pair.split_once(": "));
                clock = pairs.filter_map(|(id, n)| id.parse().ok().zip(n.parse().ok())).collect();
            }
        }
        Ok(Self { file, next: Place { file: path, offset }, clock })
    }

    fn damage(&self) -> Error {
        Error::Damaged { file: self.next.file.clone(), offset: self.next.offset }
    }

    /// `None` where the file ends.
    fn header(&self, input: &mut impl Read) -> Result<Option<Header>, Error> {
        let mut bytes = [0; HEADER_BYTES];
        match input.read_exact(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            result => result?,
        }
        let (magic, mut rest) = bytes.split_at(PLAIN_BLOCK.len());
        let mut number = || scan::unsigned(&mut rest);
        match (magic.try_into(), number(), number(), number()) {
            (Ok(END_OF_FILE), ..) => Ok(None),
            (Ok(magic @ (PLAIN_BLOCK | COMPRESSED_BLOCK)), Some(length), Some(_), Some(sum)) => {
                let is_compressed = magic == COMPRESSED_BLOCK;
                Ok(Some(Header { is_compressed, length, checksum: sum as u32 }))
            }
            _ => Err(self.damage()),
        }
    }

    /// Nothing stays buffered between two calls: Tarantool cuts a failed write off again.
    fn input(&self) -> io::Result<BufReader<File>> {
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(self.next.offset))?;
        Ok(BufReader::with_capacity(BUFFER_BYTES, file))
    }
}

pub struct Reader {
    directory: PathBuf,
    /// Absent before the log's first file.
    segment: Option<Segment>,
    /// All that has been read, or that came before the reader's start.
    clock: Clock,
    /// The blocks of the first file that end by this offset are passed over unread.
    start: u64,
    zstd: DCtx<'static>,
}

impl Reader {
    /// Reads what follows `clock`. All that lies before `start` must be covered by it. `known` is
    /// where an earlier reader stopped, and spares a walk from the beginning of the file.
    pub fn after(
        directory: PathBuf,
        clock: Clock,
        start: Option<Place>,
        known: Option<Place>,
    ) -> Result<Self, Error> {
        let mut reader = Self { directory, segment: None, clock, start: 0, zstd: DCtx::create() };
        if let Some(start) = start {
            let mut segment = Segment::open(start.file.clone())?;
            let known = known.filter(|at| at.file == start.file && at.offset <= start.offset);
            segment.next = known.unwrap_or(segment.next);
            (reader.segment, reader.start) = (Some(segment), start.offset);
        }
        Ok(reader)
    }

    /// Reads the newest `count` files from their beginning. `None` if there is no file.
    pub fn from_newest(directory: PathBuf, count: usize) -> Result<Option<Self>, Error> {
        let Some(path) = files(&directory)?.into_iter().rev().take(count).next_back() else {
            return Ok(None);
        };
        let segment = Segment::open(path)?;
        let (clock, zstd) = (segment.clock.clone(), DCtx::create());
        Ok(Some(Self { directory, segment: Some(segment), clock, start: 0, zstd }))
    }

    /// How many changes lie before the next one that will be read.
    pub fn position(&self) -> u64 {
        self.clock.values().sum()
    }

    pub fn place(&self) -> Option<Place> {
        self.segment.as_ref().map(|segment| segment.next.clone())
    }

    /// Walks some way towards the start, since a file has no index. True once it is there.
    pub fn skip(&mut self) -> Result<bool, Error> {
        let Some(segment) = &mut self.segment else { return Ok(true) };
        let (mut input, mut work) = (segment.input()?, 0);
        while segment.next.offset + HEADER_BYTES as u64 <= self.start {
            let Some(Header { length, .. }) = segment.header(&mut input)? else { break };
            let end = segment.next.offset + HEADER_BYTES as u64 + length;
            if end > self.start {
                break;
            } else if work >= STEP_BYTES {
                return Ok(false);
            }
            input.seek_relative(length as i64)?;
            segment.next.offset = end;
            work += length.min(BUFFER_BYTES as u64) + HEADER_BYTES as u64;
        }
        Ok(true)
    }

    /// The first change that `goal` has and that has not been read, as an error.
    fn lacking(&self, goal: &Clock) -> Option<Error> {
        goal.iter().find_map(|(&instance, &wanted)| {
            let count = self.clock.get(&instance).copied().unwrap_or(0);
            (count < wanted).then_some(Error::Gap { instance, missing: count + 1 })
        })
    }

    /// Reads some way towards `goal`, a vclock that the instance has reached, and shows each
    /// transaction's statements to `visit`. After an error the reader is of no use.
    pub fn read(&mut self, goal: &Clock, mut visit: impl FnMut(&[Statement])) -> Result<(), Error> {
        let (mut input, mut work) = (None, 0);
        while work < STEP_BYTES
            && let Some(gap) = self.lacking(goal)
        {
            match self.next_block(&mut input)? {
                Some(rows) => {
                    work += rows.len() as u64;
                    self.parse(&rows, &mut visit)?;
                }
                // What the instance has reached is written, so it must be in a later file.
                None => {
                    let last = self.place().map(|place| place.file);
                    let mut later = files(&self.directory)?.into_iter();
                    let path = later.find(|path| Some(path) > last.as_ref()).ok_or(gap)?;
                    (self.segment, input) = (Some(Segment::open(path)?), None);
                }
            }
        }
        Ok(())
    }

    /// The rows of the next block, or `None` where the file ends.
    fn next_block(
        &mut self,
        input: &mut Option<BufReader<File>>,
    ) -> Result<Option<Vec<u8>>, Error> {
        let Some(segment) = &mut self.segment else { return Ok(None) };
        let input = match input {
            Some(input) => input,
            None => input.insert(segment.input()?),
        };
        let Some(header) = segment.header(input)? else { return Ok(None) };
        let mut block = Vec::with_capacity(header.length.min(STEP_BYTES) as usize);
        if (input.take(header.length).read_to_end(&mut block)? as u64) < header.length {
            return Ok(None);
        } else if !crc32c::crc32c_append(!0, &block) != header.checksum {
            return Err(segment.damage());
        }
        segment.next.offset += HEADER_BYTES as u64 + header.length;
        if !header.is_compressed {
            return Ok(Some(block));
        }
        let mut rows = Vec::with_capacity(4 * block.len());
        zstd::Decoder::with_context(&block[..], &mut self.zstd).read_to_end(&mut rows)?;
        Ok(Some(rows))
    }

    fn parse(
        &mut self,
        mut rows: &[u8],
        visit: &mut impl FnMut(&[Statement]),
    ) -> Result<(), Error> {
        let mut statements = Vec::new();
        while !rows.is_empty() {
            let Some(row) = row::take(&mut rows) else {
                return Err(self.segment.as_ref().expect("the block is from it").damage());
            };
            let count = self.clock.entry(row.instance).or_default();
            if row.number > *count + 1 {
                return Err(Error::Gap { instance: row.instance, missing: *count + 1 });
            } else if row.number > *count {
                *count = row.number;
                statements.extend(row.statement);
            }
            if (row.is_last || rows.is_empty()) && !statements.is_empty() {
                visit(&statements);
                statements.clear();
            }
        }
        Ok(())
    }
}
