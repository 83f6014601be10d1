//! Tarantool's log for the protocols: `crate::xlog` reads it, and the functions of
//! lua/vshard/storage/host/log.lua say where it is and what its spaces are.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::Duration;

use mlua::{LuaSerdeExt, LuaString, Table, Value};
use serde::Deserialize;

use super::host::LuaHost;
use super::network::Functions;
use super::tasks;
use crate::bindings::Exports;
use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::iproto::scan;
use crate::protocol::error::{Error, Result};
use crate::protocol::wait::Wait;
use crate::protocol::wire::Index;
use crate::storage::host::{Key, Keys, Logged, Replication};
use crate::xlog::key::{self, Part};
use crate::xlog::own::OwnWrites;
use crate::xlog::{self, Clock, Place, Reader, Request, Statement};

thread_local! {
    /// That of the open log, if there is one.
    static OWN_WRITES: RefCell<Weak<RefCell<OwnWrites>>> = RefCell::default();
    /// Where the last reader stopped.
    static KNOWN_PLACE: RefCell<Option<Place>> = RefCell::default();
}

#[derive(Deserialize)]
struct Space {
    id: u32,
    name: String,
    primary_key: Vec<Part>,
    /// The ids and names of the other unique indexes.
    indexes: Vec<(u32, String)>,
}

#[derive(Default, Deserialize)]
struct Schema {
    /// The id of `_bucket`.
    records: Option<u32>,
    spaces: Vec<Space>,
}

/// Gathers one step's entries.
struct Entries<'a> {
    schema: &'a Schema,
    done: Vec<Logged>,
    /// Since the last of those: by space, index, `is_delete` and `is_side_effect`.
    lists: BTreeMap<(u32, u32, bool, bool), Keys>,
}

impl Entries<'_> {
    fn end_lists(&mut self) {
        let lists = std::mem::take(&mut self.lists).into_values();
        self.done.extend(lists.map(|keys| Logged::Keys(Rc::new(keys))));
    }

    fn push(&mut self, entry: Logged) {
        self.end_lists();
        self.done.push(entry);
    }

    fn add(&mut self, Statement { space: id, request }: Statement, is_side_effect: bool) {
        if let (true, Request::Put { row }) = (self.schema.records == Some(id), request) {
            return record(row).into_iter().for_each(|entry| self.push(entry));
        }
        let Some(space) = self.schema.spaces.iter().find(|space| space.id == id) else { return };
        let (index, key) = match request {
            Request::Put { row } => (0, key::of(row, &space.primary_key)),
            Request::Update { index, key } | Request::Delete { index, key } => {
                (index, Some(key.to_vec()))
            }
            Request::Other => (0, None),
        };
        let name = space.indexes.iter().find(|(id, _)| *id == index).map(|(_, name)| name);
        let Some(key) = key.filter(|_| index == 0 || name.is_some()) else {
            return self.push(Logged::Unknown(format!("a write to {} names no key", space.name)));
        };
        let is_delete = matches!(request, Request::Delete { .. });
        let list = self.lists.entry((id, index, is_delete, is_side_effect)).or_insert_with(|| {
            let index = Index { space: space.name.clone(), name: name.cloned() };
            Keys { index, keys: Vec::new(), is_delete, is_side_effect }
        });
        list.keys.push(key);
    }
}

fn record(mut row: &[u8]) -> Option<Logged> {
    rmp::decode::read_array_len(&mut row).ok()?;
    let id = BucketId::try_from(scan::unsigned(&mut row)?).ok()?;
    let status: Status = rmp_serde::from_slice(scan::value(&mut row)?).ok()?;
    Some(Logged::Record { id, status })
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::plain(error.to_string())
}

fn directory(functions: &Functions) -> Option<PathBuf> {
    functions.call("log_directory", ())
}

fn clock(functions: &Functions) -> Result<Clock> {
    functions.call::<Table>("vclock", ()).pairs().collect::<mlua::Result<_>>().map_err(failed)
}

pub struct Log {
    reader: Reader,
    /// Absent in a reader of the past.
    own_writes: Option<Rc<RefCell<OwnWrites>>>,
    /// With the schema's mark at which it was read.
    schema: Option<(u64, Schema)>,
}

impl Log {
    pub async fn open(host: &LuaHost) -> Result<Option<(u64, Self)>> {
        let Some(directory) = directory(&host.0) else { return Ok(None) };
        let end = xlog::end(&directory).map_err(failed)?;
        // After this, the vclock covers all that is in the files up to there.
        host.flush_log().await?;
        let reader = Reader::after(directory, clock(&host.0)?, end, KNOWN_PLACE.take());
        let (mut reader, own_writes) = (reader.map_err(failed)?, Rc::default());
        OWN_WRITES.set(Rc::downgrade(&own_writes));
        while !reader.skip().map_err(failed)? {
            host.sleep(Duration::ZERO).await;
        }
        Ok(Some((reader.position(), Self { reader, own_writes: Some(own_writes), schema: None })))
    }

    pub fn open_old(functions: &Functions, files: usize) -> Result<Option<Self>> {
        let Some(directory) = directory(functions) else { return Ok(None) };
        let reader = Reader::from_newest(directory, files).map_err(failed)?;
        Ok(reader.map(|reader| Self { reader, own_writes: None, schema: None }))
    }

    pub fn read(&mut self, functions: &Functions) -> Result<(u64, Vec<Logged>)> {
        let mark = functions.call("schema_mark", ());
        let schema = match self.schema.take() {
            Some((known, schema)) if known == mark => schema,
            _ => functions.read(functions.call("log_schema", ()))?,
        };
        let (_, schema) = self.schema.insert((mark, schema));
        let mut entries = Entries { schema, done: Vec::new(), lists: BTreeMap::new() };
        let own_writes = self.own_writes.as_deref();
        let result = self.reader.read(&clock(functions)?, |statements| {
            match own_writes.and_then(|own| own.borrow_mut().recognise(statements)) {
                Some((others, of_triggers)) => {
                    others.into_iter().for_each(|other| entries.add(other, of_triggers))
                }
                None => statements.iter().for_each(|statement| entries.add(*statement, false)),
            }
        });
        if let Some(own) = own_writes {
            own.borrow_mut().pass(self.reader.position());
            KNOWN_PLACE.set(self.reader.place().filter(|_| result.is_ok()));
        }
        entries.end_lists();
        result.map(|()| (self.reader.position(), entries.done)).map_err(failed)
    }
}

pub fn keys_of(functions: &Functions, space: &str, rows: &[u8]) -> Result<Vec<Key>> {
    let parts: Option<Vec<Part>> = functions.read(functions.call("primary_key", space))?;
    let keys = scan::values(rows).map(|row| key::of(row, parts.as_ref()?));
    keys.collect::<Option<_>>().ok_or_else(|| failed(format!("space {space} has been altered")))
}

fn with_own_writes<T>(job: impl FnOnce(&mut OwnWrites) -> T) -> Option<T> {
    OWN_WRITES.with_borrow(Weak::upgrade).map(|own| job(&mut own.borrow_mut()))
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    exports.table.set("LATE_WRITE_BYTES", crate::limits::LATE_WRITE_BYTES)?;
    exports.function(
        "announce_write",
        |_, (space, is_delete, has_triggers, bytes): (u32, bool, bool, LuaString)| {
            Ok(with_own_writes(|own| {
                let ticket = tasks::new_id();
                own.announce(ticket, space, is_delete, has_triggers, bytes.as_bytes().to_vec());
                ticket
            }))
        },
    )?;
    exports.function("end_write", |_, (ticket, position)| {
        with_own_writes(|own| own.end(ticket, position));
        Ok(())
    })?;
    // The rows' keys one after another, or nil if a row has none.
    exports.function("keys_of", |lua, (parts, rows): (Value, LuaString)| {
        let (parts, rows): (Vec<Part>, _) = (lua.from_value(parts)?, rows.as_bytes());
        let keys: Option<Vec<_>> = scan::values(&rows).map(|row| key::of(row, &parts)).collect();
        keys.map(|keys| lua.create_string(keys.concat())).transpose()
    })
}
