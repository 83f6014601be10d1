//! The sharded space and the log, as the protocols see them.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use vshard::bucket::BucketId;
use vshard::protocol::error::Result;
use vshard::protocol::wire::{Found, Index, Rows};
use vshard::storage::host::{Chunk, Keys, Logged};

use crate::database::Author;
use crate::network::failure;
use crate::process::Process;
use crate::scheduler::Promise;
use crate::tables::{Key, Row, Statement, decode, encode};

pub const SPACE: &str = "rows";
/// Rows that are read or deleted at a time, and entries of the log that are read at a time.
pub const CHUNK_ROWS: usize = 2;
const STEP_ENTRIES: usize = 20;
/// Entries in a file of the log.
pub const FILE_ENTRIES: usize = 8;

pub struct Reader {
    pub buckets: VecDeque<BucketId>,
    /// The first key that is still to be read in the first of them.
    pub next: Key,
    /// As with vinyl, it may read from the view in which it was opened.
    pub view: Option<BTreeMap<Key, Row>>,
}

pub struct Log {
    pub position: usize,
    pub has_own_writes: bool,
}

pub fn chunk(bucket: BucketId, rows: &[Row], may_be_stale: bool) -> Chunk {
    let (space, count) = (SPACE.to_owned(), rows.len() as u32);
    Chunk { space, bucket, count, rows: encode(rows), must_follow: false, may_be_stale }
}

impl Process {
    /// What a read outside a transaction shows.
    pub fn visible_rows(&self) -> BTreeMap<Key, Row> {
        let database = self.world.database(self.id);
        let mut rows = database.tables.rows.clone();
        let hidden = database.uncommitted_rows().filter(|_| self.world.faults.hides_writes);
        for (key, old) in hidden.rev() {
            _ = old.map_or(rows.remove(&key), |old| rows.insert(key, old));
        }
        rows
    }

    pub fn next_chunk(&self, reader: &mut Reader) -> Option<Chunk> {
        let all = reader.view.clone().unwrap_or_else(|| self.visible_rows());
        while let Some(&bucket) = reader.buckets.front() {
            let rows = all.range(reader.next..).map(|(_, row)| *row);
            let rows: Vec<_> = rows.filter(|row| row.bucket == bucket).take(CHUNK_ROWS).collect();
            if let Some(last) = rows.last() {
                reader.next = last.key + 1;
                return Some(chunk(bucket, &rows, reader.view.is_some()));
            }
            reader.buckets.pop_front();
            reader.next = 0;
        }
        None
    }

    pub fn find(&self, ids: &[BucketId], keys: &Rows) -> Vec<Option<Found>> {
        let rows = self.visible_rows();
        let find = |[key]: [Key; 1]| rows.get(&key).filter(|row| ids.contains(&row.bucket));
        let found = |row: &Row| Found { bucket: row.bucket, row: encode(&[row]) };
        decode(keys).take(CHUNK_ROWS).map(|key| find(key).map(found)).collect()
    }

    /// The statements that store rows in place of their rivals in the `replaceable` buckets.
    pub fn making_way(&self, rows: &Rows, replaceable: &[BucketId]) -> Vec<Statement> {
        let (mut here, mut statements) = (self.look(|tables| tables.rows.clone()), Vec::new());
        for row in decode::<Row>(rows) {
            let gives_way = |old: &Row| replaceable.contains(&old.bucket);
            let rival = here.values().find(|old| old.unique == row.unique && old.key != row.key);
            if let Some(rival) = rival.copied().filter(gives_way) {
                self.world.count("rows that gave way to a unique value");
                here.remove(&rival.key);
                statements.push(Statement::SetRow(rival.key, None));
            }
            statements.push(match here.insert(row.key, row).filter(gives_way) {
                Some(_) => Statement::SetRow(row.key, Some(row)),
                None => Statement::InsertRow(row),
            });
        }
        statements
    }

    pub fn next_entries(&self, log: &mut Log) -> Vec<Logged> {
        let (database, mut entries) = (self.world.database(self.id), Vec::new());
        for entry in database.log[log.position..].iter().take(STEP_ENTRIES) {
            log.position += 1;
            let is_own = entry.author == Author::Protocol && entry.origin == self.id;
            let is_own = is_own && !log.has_own_writes;
            let puts = entry.statements().iter().any(|s| s.row().is_some_and(|it| it.1.is_some()));
            for statement in entry.statements() {
                match (statement.record(), statement.row()) {
                    (Some((id, Some(record))), _) => {
                        entries.push(Logged::Record { id, status: record.status });
                    }
                    (_, Some((key, row))) if !is_own || puts && row.is_none() => {
                        let keys =
                            Keys::of(Index::primary(SPACE), vec![encode(&[[key]]).into_vec()]);
                        let keys =
                            Keys { is_delete: row.is_none(), is_side_effect: is_own, ..keys };
                        entries.push(Logged::Keys(Rc::new(keys)));
                    }
                    _ => {}
                }
            }
        }
        entries
    }

    /// Shares the fate of the newest transaction that has not ended.
    pub async fn await_open_transactions(&self) -> Result {
        let is_committed = Rc::new(Promise::default());
        match self.world.database(self.id).open.back_mut() {
            Some(open) => open.waiters.push(is_committed.clone()),
            None => is_committed.keep(true),
        }
        if is_committed.value().await { Ok(()) } else { Err(failure("a write was rolled back")) }
    }
}
