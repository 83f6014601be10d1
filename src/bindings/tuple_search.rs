//! Looks for box tuples in a call's arguments. Every call on Tarantool 3 pays for this, so it is
//! a bare C function that allocates nothing: LuaJIT may not compile the same walk in Lua.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use mlua::ffi::{self, lua_State};

use super::Exports;
use super::rows::symbol;

/// Deeper tables, and so those with cycles, are left to Lua.
const DEEPEST: u32 = 32;

type IsTuple = unsafe extern "C" fn(*mut lua_State, c_int) -> *mut c_void;

// SAFETY: the type is that of module.h.
static IS_TUPLE: LazyLock<Option<IsTuple>> = LazyLock::new(|| unsafe { symbol(c"luaT_istuple") });

/// Whether encoding the value at `index` may meet a tuple.
///
/// # Safety
/// `index` is a positive index of the top or the slot below it, and `top` that of the top. After
/// a yes, the stack is left with more on it.
#[inline]
unsafe fn search(state: *mut lua_State, index: c_int, top: c_int, depth: u32) -> bool {
    // SAFETY: the caller vouches for the slot.
    unsafe {
        match ffi::lua_type(state, index) {
            ffi::LUA_TTABLE => search_table(state, index, top, depth),
            ffi::LUA_TCDATA => IS_TUPLE.is_some_and(|is_tuple| !is_tuple(state, index).is_null()),
            _ => false,
        }
    }
}

/// # Safety
/// As for [`search`], and the value is a table.
unsafe fn search_table(state: *mut lua_State, index: c_int, top: c_int, depth: u32) -> bool {
    // SAFETY: there is room for the two values that are pushed, and no metamethod is run.
    unsafe {
        if depth == DEEPEST || ffi::lua_checkstack(state, 2) == 0 {
            return true;
        }
        if ffi::luaL_getmetafield(state, index, c"__serialize".as_ptr()) != 0 {
            // What the function will return cannot be told from here.
            if ffi::lua_type(state, -1) == ffi::LUA_TFUNCTION {
                return true;
            }
            ffi::lua_settop(state, top);
        }
        let (key, value) = (top + 1, top + 2);
        ffi::lua_pushnil(state);
        while ffi::lua_next(state, index) != 0 {
            if search(state, value, value, depth + 1) || search(state, key, value, depth + 1) {
                return true;
            }
            ffi::lua_settop(state, key);
        }
        false
    }
}

/// `(value) -> boolean`
unsafe extern "C-unwind" fn may_hold_tuple(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls this with the state of the running function, whose stack is cut to one.
    unsafe {
        ffi::lua_settop(state, 1);
        let answer = search(state, 1, 1, 0);
        ffi::lua_settop(state, 0);
        ffi::lua_pushboolean(state, answer.into());
    }
    1
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    // SAFETY: the function keeps to the protocol of a `lua_CFunction`.
    exports.table.set("may_hold_tuple", unsafe { exports.lua.create_c_function(may_hold_tuple)? })
}
