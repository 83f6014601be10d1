//! MessagePack to Lua values and back, through the module as Lua 5.4 loads it.

use mlua::{Function, Lua, LuaString, lua_State};
use rmpv::ValueRef;
use vshard::iproto::scan;

// The module leaves Lua's own symbols to its host, which here is this program.
#[link(name = "lua5.4")]
unsafe extern "C-unwind" {
    fn luaopen_vshard_native(state: *mut lua_State) -> std::ffi::c_int;
}

const ROUND_TRIP: &str = "
    local encoded_mt = {}
    local codec = (...)().codec({
        array_mt = { __serialize = 'seq' },
        map_mt = { __serialize = 'map' },
        extension_mt = {},
        encoded_mt = encoded_mt,
        lift = function(bytes) return setmetatable({ bytes = bytes }, encoded_mt) end,
        lower = function() end,
    })
    return function(bytes)
        local value, refusal = codec:decode(bytes)
        if refusal == nil then return assert(codec:encode(value)) end
    end";

thread_local! {
    static HOST: (Lua, Function) = {
        let lua = Lua::new();
        // SAFETY: it is the module's entry point, which Lua's `require` calls in the same way.
        let open = unsafe { lua.create_c_function(luaopen_vshard_native) }.unwrap();
        let round_trip = lua.load(ROUND_TRIP).call(open).unwrap();
        (lua, round_trip)
    };
}

/// A spelling that leaves out what Lua cannot tell apart. `None` for a map with a float as a key
/// or with a key twice, which a Lua table refuses or merges.
fn meaning(value: &ValueRef) -> Option<String> {
    Some(match value {
        ValueRef::F32(number) => format!("{:?}", f64::from(*number)),
        ValueRef::F64(number) => format!("{number:?}"),
        ValueRef::String(text) => format!("b{:?}", text.as_bytes()),
        ValueRef::Binary(bytes) => format!("b{bytes:?}"),
        ValueRef::Array(items) => {
            format!("[{}]", items.iter().map(meaning).collect::<Option<Vec<_>>>()?.join(","))
        }
        ValueRef::Map(pairs) => {
            let mut entries = std::collections::BTreeMap::new();
            for (key, item) in pairs {
                let is_float = matches!(key, ValueRef::F32(_) | ValueRef::F64(_));
                if is_float || entries.insert(meaning(key)?, meaning(item)?).is_some() {
                    return None;
                }
            }
            let entries = entries.iter().map(|(key, item)| format!("{key}:{item},"));
            format!("{{{}}}", entries.collect::<String>())
        }
        _ => format!("{value:?}"),
    })
}

fn meaning_of(mut bytes: &[u8]) -> Option<String> {
    meaning(&rmpv::decode::read_value_ref(&mut bytes).expect("the value is well-formed"))
}

pub fn check(bytes: &[u8]) {
    let returned = HOST.with(|(lua, round_trip)| {
        let returned: Option<LuaString> =
            round_trip.call(lua.create_string(bytes).unwrap()).unwrap();
        returned.map(|text| text.as_bytes().to_vec())
    });
    if scan::value(&mut { bytes }).is_none() || !scan::is_shallow(bytes) {
        assert_eq!(returned, None);
    } else if let Some(given) = meaning_of(bytes) {
        assert_eq!(meaning_of(&returned.expect("a good value is decoded")), Some(given));
    }
}
