//! Lua has moments and lengths of time as numbers of seconds.

use mlua::{FromLua, IntoLua, Lua, Result, Value};

use crate::protocol::time::{Instant, Seconds, seconds};

impl IntoLua for Instant {
    fn into_lua(self, lua: &Lua) -> Result<Value> {
        self.as_secs().into_lua(lua)
    }
}

impl FromLua for Instant {
    fn from_lua(value: Value, lua: &Lua) -> Result<Self> {
        f64::from_lua(value, lua).map(Self::at)
    }
}

impl IntoLua for Seconds {
    fn into_lua(self, lua: &Lua) -> Result<Value> {
        self.0.as_secs_f64().into_lua(lua)
    }
}

impl FromLua for Seconds {
    fn from_lua(value: Value, lua: &Lua) -> Result<Self> {
        f64::from_lua(value, lua).map(|count| Self(seconds(count)))
    }
}
