//! The handle on the runtime, and the clock and `poll` that a host without fibers waits with.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::LazyLock;
use std::time::Instant;

use mlua::{Lua, LuaSerdeExt, Result, Table, UserData, UserDataMethods, UserDataRef};
use nix::poll::{PollFd, PollFlags, PollTimeout};

use super::config::Config;
use super::{Exports, to_lua};
use crate::protocol::time::seconds;
use crate::routing::checks::Watcher;
use crate::runtime::{self, Opened};

/// Empty once stopped, so that its descriptors do not wait for the garbage collector.
struct Cluster(Option<runtime::cluster::Cluster>);

/// A connection on its way from the news to a link.
pub struct Connection(pub Opened);

impl UserData for Connection {}

impl Cluster {
    fn running(&mut self) -> std::io::Result<&mut runtime::cluster::Cluster> {
        self.0.as_mut().ok_or(std::io::Error::other("is not in use any more"))
    }
}

fn news_table(lua: &Lua, news: runtime::News) -> Result<Table> {
    let connections = lua.create_table()?;
    for (ticket, result) in news.connections {
        match result {
            Ok(opened) => connections.set(ticket, Connection(opened))?,
            Err(trouble) => connections.set(ticket, trouble.text)?,
        }
    }
    let table = lua.create_table()?;
    table.set("views", to_lua(lua, &news.views)?)?;
    table.set("connections", connections)?;
    table.set("statuses", to_lua(lua, &news.statuses)?)?;
    table.set("crashes", news.crashes)?;
    Ok(table)
}

fn as_text<T>(result: std::io::Result<T>) -> std::result::Result<T, String> {
    result.map_err(|error| error.to_string())
}

impl UserData for Cluster {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("descriptor", |_, this, ()| Ok(this.0.as_ref().map(|c| c.descriptor())));
        methods.add_method_mut("take_news", |lua, this, ()| {
            match as_text(this.running().and_then(|cluster| cluster.take_news())) {
                Ok(news) => news_table(lua, news).map(Ok),
                Err(text) => Ok(Err(text)),
            }
        });
        methods.add_method_mut(
            "reconfigure",
            |lua, this, config: UserDataRef<Config>| match as_text(
                this.running().and_then(|c| c.reconfigure(config.config.clone())),
            ) {
                Ok(changed) => to_lua(lua, &changed).map(Ok),
                Err(text) => Ok(Err(text)),
            },
        );
        methods.add_method_mut(
            "introduce",
            |_, this, (name, config): (mlua::LuaString, UserDataRef<Config>)| {
                let name = crate::text::excerpt(name.as_bytes(), 80);
                let told = this.running().and_then(|it| it.introduce(name, &config.config));
                Ok(as_text(told.map(|()| true)))
            },
        );
        methods.add_method_mut("watch", |_, this, id: String| {
            Ok(as_text(this.running().and_then(|c| c.watch(&id.as_str().into())).map(|()| true)))
        });
        methods.add_method_mut("unwatch", |_, this, id: String| {
            this.0.iter_mut().for_each(|cluster| cluster.unwatch(&id.as_str().into()));
            Ok(())
        });
        methods.add_method("recheck", |_, this, (id, reconnects): (String, bool)| {
            this.0.iter().for_each(|cluster| cluster.recheck(&id, reconnects));
            Ok(())
        });
        methods.add_method("note_timeout", |_, this, (replicaset, instance): (String, String)| {
            this.0.iter().for_each(|cluster| cluster.note_timeout(&replicaset, &instance));
            Ok(())
        });
        methods.add_method_mut("connect", |_, this, (replicaset, instance): (String, String)| {
            Ok(as_text(this.running().and_then(|cluster| cluster.connect(&replicaset, &instance))))
        });
        methods.add_method_mut("survey", |lua, this, (timeout, query): (f64, mlua::Value)| {
            let query = lua.from_value(query)?;
            Ok(as_text(this.running().and_then(|cluster| match query {
                Some(query) => cluster.top(query, seconds(timeout)),
                None => cluster.survey(seconds(timeout)),
            })))
        });
        methods.add_method_mut("stop", |_, this, ()| {
            this.0.iter_mut().for_each(runtime::cluster::Cluster::stop);
            Ok(())
        });
        methods.add_method_mut("close", |_, this, ()| {
            this.0 = None;
            Ok(())
        });
    }
}

/// Waits until one of `{descriptor, 'R' | 'W'}` is ready, and says of each whether it is.
#[allow(unsafe_code)]
fn poll(_: &Lua, (waits, timeout): (Vec<Table>, f64)) -> Result<Vec<bool>> {
    let mut descriptors = Vec::new();
    for wait in waits {
        let (number, mode): (RawFd, String) = (wait.get(1)?, wait.get(2)?);
        let events = if mode == "W" { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        // SAFETY: the descriptor is only polled, which is harmless even if it is closed.
        descriptors.push(PollFd::new(unsafe { BorrowedFd::borrow_raw(number.max(0)) }, events));
    }
    let milliseconds = seconds(timeout).as_micros().div_ceil(1000);
    // A signal ends the wait early, and the caller looks at the clock and waits again.
    _ = nix::poll::poll(
        &mut descriptors,
        PollTimeout::try_from(milliseconds).unwrap_or(PollTimeout::MAX),
    );
    Ok(descriptors.iter().map(|descriptor| descriptor.any() != Some(false)).collect())
}

pub fn export(exports: &Exports) -> Result<()> {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    exports.function(
        "cluster",
        |_, (config, features, is_storage): (UserDataRef<Config>, Vec<u8>, bool)| {
            let watcher = if is_storage { Watcher::Storage } else { Watcher::Router };
            let cluster = runtime::cluster::Cluster::new(watcher, config.config.clone(), features);
            Ok(as_text(cluster.map(|cluster| Cluster(Some(cluster)))))
        },
    )?;
    exports.function("clock", |_, ()| Ok(ORIGIN.elapsed().as_secs_f64()))?;
    exports.function("poll", poll)
}
