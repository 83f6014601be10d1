//! Encodes the arguments of most calls, and decodes a reply that holds tuples, on Lua's own stack.
//! The bytes and values are those of Tarantool's codec, which is left all that is not plain.
//!
//! These are bare C functions, and a Lua error may pass through the decoder: it owns nothing.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use mlua::ffi::{self, lua_State};
use rmp::Marker;

use super::rows::symbol;
use super::{Exports, fast_link};
use crate::iproto::request::Request;
use crate::iproto::scan;
use crate::runtime::link::Link;

/// Deeper tables, and so those with cycles, are not plain.
const DEEPEST: u32 = 16;
/// The codec takes a table with holes for an array if it is no longer than this.
const LONGEST_WITH_HOLES: u32 = 10;
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;
const LARGEST_KEPT: usize = 4 * 1024 * 1024;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct Encoder<'a> {
    state: *mut lua_State,
    /// Where `box.NULL` is on the stack.
    null: c_int,
    out: &'a mut Vec<u8>,
}

impl Encoder<'_> {
    /// `None` if the value is not plain. The stack is then left with more on it.
    ///
    /// # Safety
    /// `index` and `top` are positive indexes of a value and of the top.
    #[inline]
    unsafe fn value(&mut self, index: c_int, top: c_int, depth: u32) -> Option<()> {
        let state = self.state;
        // SAFETY: the caller vouches for the slot, and a string lives while it is on the stack.
        unsafe {
            match ffi::lua_type(state, index) {
                ffi::LUA_TSTRING => {
                    let mut size = 0;
                    let start = ffi::lua_tolstring(state, index, &raw mut size);
                    rmp::encode::write_str_len(self.out, size.try_into().ok()?).ok()?;
                    self.out.extend_from_slice(std::slice::from_raw_parts(start.cast(), size));
                }
                ffi::LUA_TNUMBER => match ffi::lua_tonumber(state, index) {
                    number if number.is_nan() || number.abs() > LARGEST_EXACT => return None,
                    number if number as i64 as f64 == number => {
                        rmp::encode::write_sint(self.out, number as i64).ok()?;
                    }
                    number => rmp::encode::write_f64(self.out, number).ok()?,
                },
                ffi::LUA_TBOOLEAN => self.out.push(0xc2 + ffi::lua_toboolean(state, index) as u8),
                ffi::LUA_TTABLE => return self.table(index, top, depth),
                _ if ffi::lua_rawequal(state, index, self.null) != 0 => self.out.push(0xc0),
                _ => return None,
            }
        }
        Some(())
    }

    /// Plain are a table whose first key is a string, which is a map, and one whose keys count up.
    ///
    /// # Safety
    /// As for [`Self::value`], and the value is a table.
    unsafe fn table(&mut self, index: c_int, top: c_int, depth: u32) -> Option<()> {
        let (state, start, key, item) = (self.state, self.out.len(), top + 1, top + 2);
        let (mut count, mut is_map, mut has_holes) = (0u32, false, false);
        self.out.push(0);
        // SAFETY: there is room for the two values that are pushed, and no metamethod is run.
        unsafe {
            if depth == DEEPEST
                || ffi::lua_checkstack(state, 2) == 0
                || ffi::lua_getmetatable(state, index) != 0
            {
                return None;
            }
            ffi::lua_pushnil(state);
            while ffi::lua_next(state, index) != 0 {
                let kind = ffi::lua_type(state, key);
                is_map |= count == 0 && kind == ffi::LUA_TSTRING;
                count += 1;
                if is_map {
                    self.value(key, item, depth + 1)?;
                } else if kind != ffi::LUA_TNUMBER {
                    return None;
                } else {
                    let place = ffi::lua_tonumber(state, key);
                    while place != f64::from(count) {
                        (count < LONGEST_WITH_HOLES).then_some(())?;
                        self.out.push(0xc0);
                        (count, has_holes) = (count + 1, true);
                    }
                }
                self.value(item, item, depth + 1)?;
                ffi::lua_settop(state, key);
            }
        }
        if count < 16 {
            self.out[start] = if is_map { 0x80 } else { 0x90 } | count as u8;
        } else {
            let write =
                if is_map { rmp::encode::write_map_len } else { rmp::encode::write_array_len };
            let mut header = Vec::new();
            write(&mut header, count).ok()?;
            self.out.splice(start..=start, header);
        }
        (!has_holes || count <= LONGEST_WITH_HOLES).then_some(())
    }
}

/// `(link_address, function, args, bucket, is_write, box.NULL) -> slot, needs_flush`, or nothing if
/// the arguments are not plain or the request is refused.
unsafe extern "C-unwind" fn send_plain(state: *mut lua_State) -> c_int {
    const FUNCTION: c_int = 2;
    const NULL: c_int = 6;
    // SAFETY: Lua calls this with the state of the running function, and a live link's address.
    unsafe {
        ffi::lua_settop(state, NULL);
        if ffi::lua_type(state, FUNCTION) != ffi::LUA_TSTRING {
            return 0;
        }
        let link = &*(ffi::lua_tonumber(state, 1) as usize as *const RefCell<Link>);
        let (bucket, is_write) = (ffi::lua_tonumber(state, 4), ffi::lua_toboolean(state, 5) != 0);
        let mut size = 0;
        let start = ffi::lua_tolstring(state, FUNCTION, &raw mut size);
        let function = std::slice::from_raw_parts(start.cast(), size);
        let mut out = SCRATCH.take();
        out.clear();
        let ticket =
            Encoder { state, null: NULL, out: &mut out }.value(3, NULL, 0).map_or(-1, |()| {
                fast_link::enqueue(link, Request::call(function, &out, bucket as u32, is_write))
            });
        SCRATCH.set(if out.capacity() > LARGEST_KEPT { Vec::new() } else { out });
        if ticket < 0 {
            return 0;
        }
        ffi::lua_pushnumber(state, (ticket >> 1).into());
        ffi::lua_pushboolean(state, ticket & 1);
    }
    2
}

type Tuple = *mut c_void;

struct TupleApi {
    from_lua: unsafe extern "C" fn(*mut lua_State, c_int) -> Tuple,
    format: unsafe extern "C" fn(Tuple) -> *mut c_void,
    new: unsafe extern "C" fn(*mut c_void, *const u8, *const u8) -> Tuple,
    push: unsafe extern "C-unwind" fn(*mut lua_State, Tuple),
}

// SAFETY: the types are those of module.h.
static TUPLES: LazyLock<Option<TupleApi>> = LazyLock::new(|| unsafe {
    Some(TupleApi {
        from_lua: symbol(c"luaT_istuple")?,
        format: symbol(c"box_tuple_format")?,
        new: symbol(c"box_tuple_new")?,
        push: symbol(c"luaT_pushtuple")?,
    })
});

/// The arguments of [`decode_named`].
const SAMPLES: c_int = 3;
const ARRAY_METATABLE: c_int = 4;
const MAP_METATABLE: c_int = 5;
const DECODE: c_int = 6;

/// Pushes the tuple that `encoded` is, in the format of its sample. `None` if it is no such tuple.
///
/// # Safety
/// The stack is that of [`decode_named`], with room for one more, and the value is well-formed.
unsafe fn push_tuple(state: *mut lua_State, encoded: &[u8]) -> Option<()> {
    let (api, mut payload) = (TUPLES.as_ref()?, scan::tuple_payload(encoded)?);
    let id = scan::unsigned(&mut payload)?;
    let row = scan::value(&mut payload).filter(|row| scan::is_shallow(row))?;
    rmp::decode::read_array_len(&mut &*row).ok()?;
    // SAFETY: the row is one whole array, and the table of samples keeps the format alive.
    unsafe {
        ffi::lua_pushnumber(state, id as f64);
        ffi::lua_rawget(state, SAMPLES);
        let sample = (api.from_lua)(state, ffi::lua_gettop(state));
        ffi::lua_pop(state, 1);
        (!sample.is_null()).then_some(())?;
        let tuple = (api.new)((api.format)(sample), row.as_ptr(), row.as_ptr_range().end);
        (!tuple.is_null()).then(|| (api.push)(state, tuple))
    }
}

/// Pushes the first value of `input`. `None` if the bytes end too soon.
///
/// # Safety
/// The stack is that of [`decode_named`], and the value is shallow.
unsafe fn push_value(state: *mut lua_State, input: &mut &[u8]) -> Option<()> {
    // SAFETY: there is room for what is pushed, and only whole values are decoded.
    unsafe {
        (ffi::lua_checkstack(state, 4) != 0).then_some(())?;
        match Marker::from_u8(*input.first()?) {
            Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
                let count = rmp::decode::read_array_len(input).ok()?;
                ffi::lua_createtable(state, count.try_into().ok()?, 0);
                for place in 1..=count {
                    push_value(state, input)?;
                    ffi::lua_rawseti(state, -2, place as _);
                }
                ffi::lua_pushvalue(state, ARRAY_METATABLE);
                ffi::lua_setmetatable(state, -2);
            }
            Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
                let count = rmp::decode::read_map_len(input).ok()?;
                ffi::lua_createtable(state, 0, count.try_into().ok()?);
                for _ in 0..count {
                    push_value(state, input)?;
                    push_value(state, input)?;
                    ffi::lua_rawset(state, -3);
                }
                ffi::lua_pushvalue(state, MAP_METATABLE);
                ffi::lua_setmetatable(state, -2);
            }
            Marker::FixPos(_) | Marker::U8 | Marker::U16 | Marker::U32 => {
                ffi::lua_pushnumber(state, scan::unsigned(input)? as f64);
            }
            Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => {
                let text = scan::string(input)?;
                ffi::lua_pushlstring(state, text.as_ptr().cast(), text.len());
            }
            marker @ (Marker::True | Marker::False) => {
                scan::value(input)?;
                ffi::lua_pushboolean(state, (marker == Marker::True).into());
            }
            _ => {
                let encoded = scan::value(input)?;
                if push_tuple(state, encoded).is_none() {
                    ffi::lua_pushvalue(state, DECODE);
                    ffi::lua_pushnumber(state, encoded.as_ptr() as usize as f64);
                    ffi::lua_call(state, 1, 1);
                }
            }
        }
    }
    Some(())
}

/// `(address, size, samples, array_metatable, map_metatable, decode) -> value`. `samples` has a
/// tuple of each format, by its id in the reply. `decode(address)` is the host's codec.
unsafe extern "C-unwind" fn decode_named(state: *mut lua_State) -> c_int {
    // SAFETY: Lua passes the data of a reply, which the link has found well-formed and shallow.
    unsafe {
        ffi::lua_settop(state, DECODE);
        let (start, size) = (ffi::lua_tonumber(state, 1), ffi::lua_tonumber(state, 2));
        let mut input = std::slice::from_raw_parts(start as usize as *const u8, size as usize);
        push_value(state, &mut input).is_some().into()
    }
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    let functions: [(_, ffi::lua_CFunction); 2] =
        [("send_plain", send_plain), ("decode_named", decode_named)];
    // SAFETY: the functions keep to the protocol of a `lua_CFunction`.
    functions.into_iter().try_for_each(|(name, function)| {
        exports.table.set(name, unsafe { exports.lua.create_c_function(function)? })
    })
}
