//! Evaluates a Lua config with no access to the system, under a time and a memory cap.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mlua::{Function, Lua, LuaOptions, StdLib, Table, Value};
use vshard::config::Remark;
use vshard::text::excerpt;

const TIME: Duration = Duration::from_secs(5);
const MEMORY_BYTES: usize = 128 * 1024 * 1024;

/// Builds all that a config can see, and returns it with the converter for `300ULL`.
const SANDBOX: &str = r#"
local null, variables = ...
local function refuse(name)
    error(name .. ' is not available: a config is read with no access to the system', 3)
end
local function closed(name, allowed)
    return setmetatable(allowed, { __index = function(_, key) refuse(name .. '.' .. tostring(key)) end })
end
local function getenv(name)
    if variables[name] == nil then
        error(('os.getenv(%q) needs --env %s'):format(tostring(name), tostring(name)), 2)
    end
    return variables[name] or nil
end
local function deepcopy(value)
    if type(value) ~= 'table' then
        return value
    end
    local copy = {}
    for key, item in pairs(value) do
        copy[key] = deepcopy(item)
    end
    return copy
end
table.deepcopy = deepcopy
function table.copy(value)
    local copy = {}
    for key, item in pairs(value) do
        copy[key] = item
    end
    return copy
end
local globals = {
    assert = assert, error = error, ipairs = ipairs, next = next, pairs = pairs, pcall = pcall,
    select = select, setmetatable = setmetatable, tonumber = tonumber, tostring = tostring,
    type = type, unpack = unpack, print = function() end,
    bit = bit, math = math, string = string, table = table,
    box = closed('box', { NULL = null }),
    os = closed('os', { getenv = getenv }),
    io = closed('io', {}),
}
for _, name in ipairs({ 'require', 'dofile', 'loadfile', 'load', 'loadstring' }) do
    globals[name] = function() refuse(name) end
end
return globals, tonumber
"#;

fn evaluate(source: &[u8], variables: &[String]) -> mlua::Result<Result<rmpv::Value, String>> {
    let libraries = StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::BIT;
    let lua = Lua::new_with(libraries, LuaOptions::default())?;
    lua.set_memory_limit(MEMORY_BYTES)?;
    let values = lua.create_table()?;
    for name in variables {
        match std::env::var_os(name) {
            Some(value) => values.set(&**name, lua.create_string(value.as_encoded_bytes())?)?,
            None => values.set(&**name, false)?,
        }
    }
    let (globals, lower): (Table, Function) =
        lua.load(SANDBOX).set_name("=sandbox").call((Value::NULL, values))?;
    let chunk = lua.load(source).set_name("=config").set_mode(mlua::chunk::ChunkMode::Text);
    Ok(match chunk.set_environment(globals).call(())? {
        Value::Nil => Err("the file returns nothing; end it with `return <the config>`".to_owned()),
        value => vshard::lua_tree::copy(value, lower),
    })
}

fn remark(error: &mlua::Error) -> Remark {
    let message = match error {
        mlua::Error::MemoryError(_) => format!("needs over {} MiB to evaluate", MEMORY_BYTES >> 20),
        // What follows "near" is a piece of the file, which may be a password.
        mlua::Error::SyntaxError { message, .. } => {
            message.split(" near ").next().unwrap_or_default().to_owned()
        }
        mlua::Error::RuntimeError(message) => message.lines().next().unwrap_or_default().to_owned(),
        other => other.to_string(),
    };
    let located = message.strip_prefix("config:").and_then(|rest| rest.split_once(": "));
    match located.and_then(|(line, text)| Some((line.parse().ok()?, text))) {
        Some((line, text)) => super::at_line(line, excerpt(text, 300)),
        None => Remark::new("", excerpt(message, 300)),
    }
}

/// No hook interrupts a pattern match, so the file runs on a thread, which is left behind if it
/// overruns. The command ends right after.
pub fn read(source: Vec<u8>, variables: Vec<String>) -> Result<rmpv::Value, Remark> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let result = evaluate(&source, &variables).map_err(|error| remark(&error));
        _ = sender.send(result.and_then(|tree| tree.map_err(|text| Remark::new("", text))));
    });
    receiver.recv_timeout(TIME).unwrap_or_else(|error| {
        Err(match error {
            RecvTimeoutError::Timeout => {
                Remark::new("", format!("takes over {} s to evaluate", TIME.as_secs()))
            }
            RecvTimeoutError::Disconnected => Remark::new("", "could not be evaluated"),
        })
    })
}
