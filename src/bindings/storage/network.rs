//! [`Network`] on the functions of lua/vshard/cluster/network.lua, and the way in which values
//! and errors cross to and from Lua.

use std::any::Any;
use std::fmt::Display;
use std::rc::Rc;

use mlua::{
    FromLua, FromLuaMulti, Function, IntoLuaMulti, Lua, LuaSerdeExt, LuaString, MultiValue,
    ObjectLike, Table, Value, Variadic,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::tasks::{self, Reply};
use crate::bindings::to_lua;
use crate::config::{InstanceId, ReplicasetId};
use crate::protocol::error::{Code, Error, Origin, Result};
use crate::protocol::network::{Kind, Level, Link, Network};
use crate::protocol::time::Instant;
use crate::protocol::wait::{Finally, clean_up};
use crate::protocol::wire::{BucketRecv, Command, Way};

/// A table of Lua functions. They are looked up for each call, so a reload replaces them.
#[derive(Clone)]
pub struct Functions {
    pub lua: Lua,
    table: Table,
}

/// A Lua function that must not fail has failed. The driver ends the task, and reports it.
pub fn must<T>(result: mlua::Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("{error}"))
}

impl Functions {
    pub fn new(lua: &Lua, table: Table) -> Self {
        Self { lua: lua.clone(), table }
    }

    pub fn get(&self, name: &str) -> Function {
        must(self.table.get(name))
    }

    /// For a function that does not yield.
    pub fn call<R: FromLuaMulti>(&self, name: &str, arguments: impl IntoLuaMulti) -> R {
        must(self.get(name).call(arguments))
    }

    /// For one that does not yield, and that the protocols can do without: nothing depends on a
    /// hint or a line in the log.
    fn try_call(&self, name: &str, arguments: impl IntoLuaMulti) {
        if let Err(error) = self.table.call_function::<()>(name, arguments) {
            _ = self.table.call_function::<()>("note_failure", format!("{name}: {error}"));
        }
    }

    /// For one that does not yield, and that may raise an error.
    pub fn attempt<R: FromLua>(&self, name: &str, arguments: impl IntoLuaMulti) -> Result<R> {
        match self.call("attempt", (self.get(name), arguments)) {
            (true, value) => self.unpack(value),
            (false, error) => Err(self.error(error)),
        }
    }

    pub fn unpack<R: FromLua>(&self, value: Value) -> Result<R> {
        self.lua.unpack(value).map_err(|error| Error::plain(error.to_string()))
    }

    /// For one that may yield.
    pub async fn effect(&self, name: &str, arguments: impl IntoLuaMulti) -> Result<Value> {
        let call = must((self.get(name), arguments).into_lua_multi(&self.lua));
        self.result(tasks::effect(call).await)
    }

    pub fn result(&self, (is_ok, value, origin): Reply) -> Result<Value> {
        if is_ok {
            return Ok(value);
        }
        Err(self.error(value).from_peer(
            match origin.as_string().map(LuaString::as_bytes).as_deref() {
                Some(b"refused") => Origin::Refused,
                Some(b"raised") => Origin::Raised,
                _ => Origin::Here,
            },
        ))
    }

    pub fn value(&self, value: &impl Serialize) -> Value {
        must(to_lua(&self.lua, value))
    }

    /// The host's codec knows its own nulls and integers, which tables may hold.
    fn encoded(&self, value: Value) -> Result<Vec<u8>> {
        let refuse = |error: &dyn Display| Error::plain(format!("Usage: {error}"));
        if !matches!(value, Value::Table(_) | Value::Other(_)) {
            return rmp_serde::to_vec(&value).map_err(|error| refuse(&error));
        }
        let bytes = self.get("encode").call::<LuaString>(value);
        Ok(bytes.map_err(|_| refuse(&"an argument is not data"))?.as_bytes().to_vec())
    }

    /// A value that a user or a peer gave, and that may be anything.
    pub fn read<T: DeserializeOwned>(&self, value: Value) -> Result<T> {
        let parsed = rmp_serde::from_slice(&self.encoded(value)?);
        parsed.map_err(|error| Error::plain(format!("Usage: {error}")))
    }

    pub fn error(&self, original: Value) -> Error {
        let (name, bucket_id): (Value, Option<u32>) = self.call("inspect_error", &original);
        let code = self.lua.from_value::<Option<Code>>(name).ok().flatten().unwrap_or(Code::Plain);
        Error::Host { code, bucket_id, original: Rc::new(original) }
    }

    pub fn error_value(&self, error: &Error) -> Value {
        match error.cause() {
            Error::Host { original, .. } => original.downcast_ref().cloned().unwrap_or_default(),
            error => self.call("make_error", self.value(error)),
        }
    }

    pub fn outcome(&self, result: Result<impl Serialize>) -> tasks::Outcome {
        match result {
            Ok(value) => (self.value(&value), Value::Nil),
            Err(error) => (Value::Nil, self.error_value(&error)),
        }
    }

    /// Polls a new task for the first time. Returns its id, and what `tasks::poll` does.
    pub fn start<T: Serialize>(
        &self,
        work: impl Future<Output = Result<T>> + 'static,
    ) -> mlua::Result<(tasks::Id, MultiValue)> {
        let this = self.clone();
        let id = tasks::add(self.get("wake"), Box::pin(async move { this.outcome(work.await) }));
        Ok((id, tasks::poll(&self.lua, id, self.now())?))
    }
}

#[derive(Clone)]
pub struct LuaLink {
    functions: Functions,
    link: Table,
}

/// Its rows are already MessagePack, so the whole list of arguments is put together as that.
fn encode_recv(BucketRecv { id, from, parts, options }: &BucketRecv) -> std::io::Result<Vec<u8>> {
    let mut out = Vec::new();
    rmp::encode::write_array_len(&mut out, 4)?;
    rmp::encode::write_uint(&mut out, (*id).into())?;
    rmp::encode::write_str(&mut out, from)?;
    rmp::encode::write_array_len(&mut out, parts.len() as u32)?;
    parts.iter().try_for_each(|part| part.write(&mut out))?;
    rmp_serde::encode::write_named(&mut out, options).map_err(std::io::Error::other)?;
    Ok(out)
}

impl LuaLink {
    pub fn new(functions: Functions, link: Table) -> Self {
        Self { functions, link }
    }

    /// The `vshard.Link`.
    pub fn table(&self) -> &Table {
        &self.link
    }

    /// Returns the Lua future.
    fn send<C: Command>(&self, command: &C, ticket: Option<tasks::Id>) -> Value {
        let functions = &self.functions;
        let arguments = match (command as &dyn Any).downcast_ref() {
            Some(recv) => {
                let bytes = encode_recv(recv).expect("memory takes any write");
                Value::String(must(functions.lua.create_string(bytes)))
            }
            None => functions.value(&command.arguments()),
        };
        functions.call("send", (&self.link, C::NAME, C::WAY == Way::Service, arguments, ticket))
    }

    fn instance_field(&self, name: &str) -> String {
        must(must(self.link.get::<Table>("instance")).get::<LuaString>(name)).to_string_lossy()
    }
}

impl Link for LuaLink {
    fn instance(&self) -> InstanceId {
        self.instance_field("id").as_str().into()
    }

    fn label(&self) -> String {
        self.instance_field("label")
    }

    fn kind(&self) -> Option<Kind> {
        must(self.functions.lua.from_value(must(self.link.get("kind"))))
    }

    fn set_kind(&self, kind: Kind) {
        must(self.link.set("kind", self.functions.value(&kind)));
    }

    fn probe(&self) -> bool {
        self.functions.call("probe", &self.link)
    }

    fn ask<C: Command>(&self, command: C) -> impl Future<Output = Result<C::Answer>> + 'static {
        let (ticket, reply) = tasks::ticket();
        let (functions, future) = (self.functions.clone(), self.send(&command, Some(ticket)));
        let withdraw = functions.get("withdraw");
        let withdrawal = Finally(move || _ = withdraw.call::<()>(&future));
        async move {
            let _withdrawal = withdrawal;
            let answer = functions.read(functions.result(reply.await)?);
            answer.map_err(|_| Error::plain(format!("the answer to {} makes no sense", C::NAME)))
        }
    }

    fn tell<C: Command>(&self, command: C) {
        // Destructors send these.
        clean_up(|| _ = self.send(&command, None));
    }
}

impl Network for Functions {
    type Link = LuaLink;

    fn now(&self) -> Instant {
        self.call("clock", ())
    }

    async fn sleep_until(&self, time: Instant) {
        tasks::sleep_until(time).await;
    }

    async fn connect(
        &self,
        replicaset: &ReplicasetId,
        instance: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<LuaLink> {
        let (ticket, reply) = tasks::ticket();
        let instance = instance.map(InstanceId::as_str);
        self.call::<()>("connect", (replicaset.as_str(), instance, deadline, ticket));
        let link = must(self.lua.unpack(self.result(reply.await)?));
        Ok(LuaLink { functions: self.clone(), link })
    }

    fn recheck(&self, replicaset: &ReplicasetId) {
        self.try_call("recheck", replicaset.as_str());
    }

    fn describe(&self, error: &Error) -> String {
        self.call::<LuaString>("describe", self.error_value(error)).to_string_lossy()
    }

    fn log(&self, level: Level, format: &'static str, subjects: &[&dyn Display]) {
        let subjects: Variadic<_> = subjects.iter().map(ToString::to_string).collect();
        self.try_call("log", (self.value(&level), format, subjects));
    }
}
