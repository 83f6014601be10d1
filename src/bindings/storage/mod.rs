//! The protocols of `crate::storage`, for Lua. A method that may wait starts a task, and returns
//! what lua/vshard/driver.lua needs to finish it.

mod host;
mod log;
pub(super) mod network;
mod receipts;
mod switchover;
pub(super) mod tasks;

use std::collections::HashMap;
use std::rc::Rc;

use mlua::{
    FromLuaMulti, IntoLuaMulti, Lua, LuaSerdeExt, MultiValue, Result, Table, UserData,
    UserDataMethods, UserDataRef, Value,
};
use serde::Serialize;

use self::host::LuaHost;
use self::network::Functions;
use super::Exports;
use super::config::Config;
use crate::bucket::BucketId;
use crate::bucket::state::{Record, References};
use crate::protocol::network::Session;
use crate::protocol::time::Seconds;
use crate::protocol::wire::{Arguments, ReferenceId, Way};
use crate::storage::context::place::Place;
use crate::storage::serve::{Served, Visitor, each_command};
use crate::storage::{self};

type Storage = storage::Storage<LuaHost>;
type Started = Result<(tasks::Id, MultiValue)>;

struct LuaArguments<'a>(&'a Functions, MultiValue);

impl Arguments for LuaArguments<'_> {
    fn next<T: serde::de::DeserializeOwned>(&mut self) -> crate::protocol::error::Result<T> {
        self.0.read(self.1.pop_front().unwrap_or_default())
    }
}

type Server = fn(Rc<Storage>, Session, MultiValue) -> Started;

#[derive(Default)]
struct Commands(HashMap<&'static str, (Way, Server)>);

impl Visitor for Commands {
    fn visit<C: Served>(&mut self) {
        let serve: Server = |storage, session, arguments| {
            let functions = storage.host.0.clone();
            let command = C::read(&mut LuaArguments(&functions, arguments));
            functions.start(async move { command?.serve(&storage, session).await })
        };
        self.0.insert(C::NAME, (C::WAY, serve));
    }
}

fn commands() -> Commands {
    let mut commands = Commands::default();
    each_command(&mut commands);
    commands
}

struct LuaStorage {
    storage: Rc<Storage>,
    commands: Commands,
}

fn place(config: &Config, instance: &str) -> Result<Place> {
    let place = Place::new(config.config.clone(), instance);
    place.ok_or_else(|| mlua::Error::runtime("the config has no such instance"))
}

type Method = Box<dyn Fn(&Lua, &Rc<Storage>, MultiValue) -> Result<MultiValue>>;

/// With one type for all methods, mlua's code for them is compiled once.
fn add(methods: &mut impl UserDataMethods<LuaStorage>, name: &str, body: Method) {
    methods.add_method(name, move |lua, this, arguments| body(lua, &this.storage, arguments));
}

/// A method that neither waits nor fails.
fn plain<A: FromLuaMulti, R: Serialize>(
    methods: &mut impl UserDataMethods<LuaStorage>,
    name: &str,
    body: impl Fn(&Storage, A) -> R + 'static,
) {
    fallible(methods, name, move |storage, arguments| Ok(body(storage, arguments)));
}

/// A method that does not wait, and returns a value, or nil and an error.
fn fallible<A: FromLuaMulti, R: Serialize>(
    methods: &mut impl UserDataMethods<LuaStorage>,
    name: &str,
    body: impl Fn(&Storage, A) -> crate::protocol::error::Result<R> + 'static,
) {
    add(
        methods,
        name,
        Box::new(move |lua, storage, arguments| {
            storage.host.0.outcome(body(storage, lua.unpack_multi(arguments)?)).into_lua_multi(lua)
        }),
    );
}

fn task<A: FromLuaMulti + 'static, R: Serialize>(
    methods: &mut impl UserDataMethods<LuaStorage>,
    name: &str,
    body: impl AsyncFn(&Storage, A) -> crate::protocol::error::Result<R> + Copy + 'static,
) {
    add(
        methods,
        name,
        Box::new(move |lua, storage, arguments| {
            let (owner, arguments) = (storage.clone(), lua.unpack_multi(arguments)?);
            storage.host.0.start(async move { body(&owner, arguments).await })?.into_lua_multi(lua)
        }),
    );
}

/// The references are absent for a change that is not to be judged.
fn note_change(
    storage: &Storage,
    (id, old, new, is_replicated, reads, writes): (
        BucketId,
        Value,
        Value,
        bool,
        Option<u32>,
        Option<u32>,
    ),
) -> crate::protocol::error::Result {
    let read = |value| storage.host.0.lua.from_value::<Option<Record>>(value).ok();
    let records = read(old).zip(read(new));
    if let Some((reads, writes)) = reads.zip(writes) {
        let records = records.as_ref().map(|(old, new)| (old.as_ref(), new.as_ref()));
        storage.records.check_change(id, records, References { reads, writes })?;
    }
    let (old, new) = records.unwrap_or_default();
    storage.note_change(id, old.as_ref(), new.as_ref(), is_replicated);
    Ok(())
}

impl UserData for LuaStorage {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("configure", |_, this, (config, id): (UserDataRef<Config>, String)| {
            this.storage.configure(place(&config, &id)?);
            Ok(())
        });
        methods.add_method(
            "serve",
            |_, this, (name, session, arguments): (mlua::BorrowedStr, _, _)| {
                let command = this.commands.0.get(&*name);
                let (_, serve) = command.ok_or_else(|| mlua::Error::runtime("no such command"))?;
                serve(this.storage.clone(), session, arguments)
            },
        );

        receipts::add_methods(methods);

        plain(methods, "note_news", |s, ()| s.election.note_news());
        task(methods, "stop", async |s, ()| {
            s.stop.stop().await;
            Ok(())
        });
        plain(methods, "open", |s, ()| s.open());
        plain(methods, "set_master", |s, is_master| s.set_master(is_master));
        plain(methods, "reconcile", |s, ()| s.reconcile());
        plain(methods, "end_session", |s, session| s.end_session(session));
        plain(methods, "note_buckets", |s, has_changed| s.records.note_buckets(has_changed));
        fallible(methods, "note_change", note_change);

        plain(methods, "condition", |s, ()| s.condition());
        fallible(methods, "digest", |s, ()| s.records.digest());
        plain(methods, "is_busy", |s, id| s.records.is_busy(id));
        plain(methods, "is_rebalancing", |s, ()| s.is_rebalancing());
        plain(methods, "needs", |s, id: String| s.needs(&id.as_str().into()));
        fallible(methods, "not_master", |s, ()| Err::<(), _>(s.role.not_master()));
        fallible(methods, "refusal", |s, (id, is_write)| {
            Err::<(), _>(s.records.refusal(id, is_write))
        });

        fallible(methods, "begin_map", |s, (session, id)| {
            s.turns.begin_map(session, &s.host.0.read(id)?)
        });
        fallible(methods, "join_map", |s, (session, id)| {
            s.turns.join_map(session, &ReferenceId::Number(id))
        });
        fallible(methods, "end_map", |s, foreign_moves| s.turns.end_map(foreign_moves));
        fallible(methods, "begin_view", |s, ticket| s.views.begin(s.host.0.read(ticket)?));
        fallible(methods, "end_view", |s, (run, has_more)| s.views.end(run, has_more));
        plain(methods, "hidden_buckets", |s, (run, known)| s.views.hidden(run, known));
        plain(methods, "shows_bucket", |s, (run, id)| s.views.shows(run, id));
        task(methods, "prepare_views", async |s, ()| s.views.prepare().await);
        plain(methods, "wake", |s, name: String| s.wake(&name));
        plain(methods, "wake_rebalancer", |s, ()| s.rebalancer.wake_rebalancer());
        plain(methods, "enable_rebalancer", |s, is_enabled| {
            s.rebalancer.enable_rebalancer(is_enabled)
        });
        plain(methods, "end_resignation", |s, ()| s.resignation.end_resignation());
        plain(methods, "dismiss_late_changes", |s, ()| s.missing.dismiss_late_changes());

        task(methods, "await_take_over", async |s, ()| {
            s.role.await_take_over().await;
            Ok(())
        });
        task(methods, "await_opening", async |s, ()| s.ownership.await_opening().await);
        task(methods, "resign", async |s, Seconds(timeout)| s.resignation.resign(timeout).await);
        task(methods, "await_session", async |s, (position, patience)| {
            s.sessions
                .await_session(&s.host.0.read(position)?, s.host.0.read::<Seconds>(patience)?.0)
                .await
        });
        task(methods, "admit_read", async |s, (id, position, patience)| {
            let lua = &s.host.0;
            s.sessions
                .admit_read(lua.read(id)?, &lua.read(position)?, lua.read::<Seconds>(patience)?.0)
                .await
        });
        task(methods, "await_hand_over", async |s, id| Ok(s.sender.await_hand_over(id).await));
        task(methods, "set_pin", async |s, (id, is_pinned)| s.set_pin(id, is_pinned).await);
        task(methods, "force_drop", async |s, id| s.repairs.force_drop(id).await);
        task(methods, "delete_rows", async |s, (id, force)| s.delete_rows(id, force).await);
        task(methods, "send", async |s, (id, to, options): (_, mlua::LuaString, _)| {
            s.send_by_hand(id, &to.to_string_lossy(), s.host.0.read(options)?).await
        });
    }
}

fn start_bootstrap(
    lua: &Lua,
    (table, config, timeout, objection): (Table, UserDataRef<Config>, Seconds, Option<String>),
) -> Started {
    let (functions, config) = (Functions::new(lua, table), config.config.clone());
    let network = functions.clone();
    functions.start(async move {
        crate::router::bootstrap::bootstrap(&network, &config, timeout.0, objection.as_deref())
            .await
    })
}

fn export_storage(exports: &Exports) -> Result<()> {
    let names = commands().0.into_iter().filter(|(_, (way, _))| *way == Way::Service);
    exports.table.set("COMMANDS", names.map(|(name, _)| name).collect::<Vec<_>>())?;
    exports.function("storage", |lua, (table, config, id): (Table, UserDataRef<Config>, String)| {
        let storage = Storage::new(LuaHost(Functions::new(lua, table)), place(&config, &id)?);
        Ok(LuaStorage { storage, commands: commands() })
    })
}

pub fn export(exports: &Exports) -> Result<()> {
    tasks::export(exports)?;
    // Only Tarantool runs a storage, and its code takes half of a build's time.
    if cfg!(feature = "luajit") {
        export_storage(exports)?;
        log::export(exports)?;
    }
    receipts::export(exports)?;
    switchover::export(exports)?;
    exports.function("bootstrap", start_bootstrap)
}
