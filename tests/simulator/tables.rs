//! What an instance stores: `_bucket`, one sharded space, and the bootstrap's plan.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vshard::bucket::BucketId;
use vshard::bucket::state::{Record, Status};
use vshard::protocol::wire::Rows;
use vshard::storage::host::StoredPlan;

pub type Key = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub key: Key,
    /// A secondary index keeps it unique.
    pub unique: u32,
    pub bucket: BucketId,
    /// The call that wrote it last.
    pub version: u32,
}

/// MessagePack values, one after another.
pub fn encode<T: Serialize>(values: &[T]) -> Rows {
    let mut bytes = Vec::with_capacity(64);
    values.iter().for_each(|v| rmp_serde::encode::write(&mut bytes, v).expect("it is numbers"));
    bytes.into()
}

pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| rmp_serde::from_read(&mut bytes).expect("`encode` made it"))
    })
}

#[derive(Clone, Debug)]
pub enum Statement {
    InsertRecord(BucketId, Record),
    /// A replace, or with no record a delete.
    SetRecord(BucketId, Option<Record>),
    InsertRow(Row),
    SetRow(Key, Option<Row>),
    SetPlan(Option<StoredPlan>),
}

impl Statement {
    pub fn record(&self) -> Option<(BucketId, Option<&Record>)> {
        match self {
            Self::InsertRecord(id, record) => Some((*id, Some(record))),
            Self::SetRecord(id, record) => Some((*id, record.as_ref())),
            _ => None,
        }
    }

    pub fn row(&self) -> Option<(Key, Option<Row>)> {
        match *self {
            Self::InsertRow(row) => Some((row.key, Some(row))),
            Self::SetRow(key, row) => Some((key, row)),
            _ => None,
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Tables {
    pub records: BTreeMap<BucketId, Record>,
    counts: [u32; Status::ALL.len()],
    pub rows: BTreeMap<Key, Row>,
    pub plan: Option<StoredPlan>,
}

fn set<V>(map: &mut BTreeMap<u32, V>, key: u32, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}

impl Tables {
    /// Returns the statement that undoes it, or `None` if it meets a duplicate key.
    pub fn apply(&mut self, statement: &Statement) -> Option<Statement> {
        match statement {
            Statement::InsertRecord(id, _) if self.records.contains_key(id) => return None,
            Statement::InsertRow(row) if self.rows.contains_key(&row.key) => return None,
            Statement::SetPlan(plan) => {
                return Some(Statement::SetPlan(std::mem::replace(&mut self.plan, plan.clone())));
            }
            _ => {}
        }
        if let Some((id, new)) = statement.record() {
            let old = set(&mut self.records, id, new.cloned());
            new.inspect(|new| self.counts[new.status as usize] += 1);
            old.as_ref().inspect(|old| self.counts[old.status as usize] -= 1);
            return Some(Statement::SetRecord(id, old));
        }
        let (key, new) = statement.row()?;
        let clashes = |new: Row| self.rows.values().any(|r| r.unique == new.unique && r.key != key);
        (!new.is_some_and(clashes)).then(|| Statement::SetRow(key, set(&mut self.rows, key, new)))
    }

    pub fn undo(&mut self, statements: &[Statement]) {
        for statement in statements.iter().rev() {
            self.apply(statement).expect("it brings back what there was");
        }
    }

    pub fn status(&self, id: BucketId) -> Option<Status> {
        self.records.get(&id).map(|record| record.status)
    }

    pub fn count(&self, status: Status) -> u32 {
        self.counts[status as usize]
    }

    pub fn list(&self, status: Status) -> impl Iterator<Item = BucketId> {
        let found = self.records.iter().filter(move |(_, record)| record.status == status);
        found.map(|(id, _)| *id).take(self.count(status) as usize)
    }

    pub fn rows_of(&self, bucket: BucketId) -> impl Iterator<Item = Row> {
        self.rows.values().filter(move |row| row.bucket == bucket).copied()
    }
}
