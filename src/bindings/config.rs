//! A checked config, and the decisions that need nothing but one.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlua::{
    ExternalResult, Function, Lua, LuaSerdeExt, Result, UserData, UserDataMethods, UserDataRef,
    Value,
};

use super::{Exports, to_lua};
use crate::config::{self, Parsed};
use crate::rebalancer::size::{BucketSize, Size, SizeList};
use crate::rebalancer::{bytes, plan, select};

pub struct Config {
    pub config: Arc<config::Config>,
}

/// Returns `{config, options, warnings, box_keys, instance_box_keys}`.
fn parse(
    lua: &Lua,
    (table, lower, running): (Value, Function, Option<UserDataRef<Config>>),
) -> Result<std::result::Result<mlua::Table, String>> {
    let tree = crate::lua_tree::copy(table, lower);
    let checked = tree.map_err(|text| format!("Invalid configuration: {text}")).and_then(|tree| {
        let parsed = config::parse(&tree).map_err(|error| error.to_string())?;
        let succession = running.map(|running| parsed.config.check_succeeds(&running.config));
        succession.transpose().map_err(|error| error.to_string())?;
        Ok(parsed)
    });
    let Parsed { config, warnings, box_keys, instance_box_keys } = match checked {
        Ok(parsed) => parsed,
        Err(text) => return Ok(Err(text)),
    };
    let result = lua.create_table()?;
    result.set("options", to_lua(lua, &config)?)?;
    result.set("warnings", warnings.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    result.set("box_keys", box_keys)?;
    result.set("instance_box_keys", to_lua(lua, &instance_box_keys)?)?;
    result.set("native", Config { config: Arc::new(config) })?;
    Ok(Ok(result))
}

/// Returns what is wrong with the options of the role `roles.vshard`, if anything is.
fn check_role(_: &Lua, (options, lower): (Value, Function)) -> Result<Option<String>> {
    Ok(match crate::lua_tree::copy(options, lower) {
        Ok(tree) => config::role::check(&tree).err().map(|error| error.to_string()),
        Err(text) => Some(format!("Invalid configuration: {text}")),
    })
}

impl UserData for Config {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("locate", |_, this, id: mlua::LuaString| {
            let found = this.config.locate(&id.to_string_lossy());
            Ok(found.map(|(r, i)| (r.as_str().to_owned(), i.as_str().to_owned())).unzip())
        });
        methods.add_method("password", |lua, this, (replicaset, instance): (String, String)| {
            let instance =
                this.config.sharding.get(&*replicaset).and_then(|r| r.instances.get(&*instance));
            let password = instance.and_then(|instance| instance.endpoint.uri.password.as_ref());
            password.map(|password| lua.create_string(password.reveal())).transpose()
        });
        methods.add_method("select", |lua, this, masters: Value| {
            to_lua(lua, &select::select(&this.config, &lua.from_value(masters)?))
        });
        // Each replicaset's list, in MessagePack, has each bucket's id, bytes, and 1 or 0 for a
        // pin.
        methods.add_method("plan_bytes", |lua, this, lists: BTreeMap<String, mlua::LuaString>| {
            let bucket = |flat: &[f64]| BucketSize {
                id: flat[0] as u32,
                is_pinned: flat[2] > 0.0,
                size: Size { bytes: flat[1] as u64, ..Size::default() },
            };
            let mut holdings = bytes::Holdings::new();
            for (id, packed) in lists {
                let flat: Vec<f64> = rmp_serde::from_slice(&packed.as_bytes()).into_lua_err()?;
                let list = SizeList(flat.chunks_exact(3).map(bucket).collect());
                holdings.insert(id.as_str().into(), list);
            }
            to_lua(lua, &bytes::plan_bytes(&this.config, &holdings, |_| true))
        });
        methods.add_method("plan", |lua, this, loads: Value| {
            to_lua(lua, &plan::plan(&this.config, &lua.from_value(loads)?))
        });
    }
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.function("check_role", check_role)?;
    exports.function("parse_config", parse)
}
