//! Reads, inserts and deletes a bucket's rows through Tarantool's C API, as the bytes that
//! they are stored as.
//!
//! Vinyl yields inside these calls and triggers run Lua, so they are bare C functions: no mlua
//! frame, lock or borrow is held meanwhile. They raise no Lua errors. Their callers in
//! lua/vshard/storage/bucket/rows.lua pass the right types, and read failures from `box.error.last()`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::LazyLock;

use mlua::ffi::{self, lua_State};
use nix::libc;

use super::Exports;
use crate::bucket::receipt::Tally;
use crate::iproto::scan;

type Tuple = *mut c_void;
type Iterator = *mut c_void;
type Bytes = *const u8;
const ITERATOR_EQ: c_int = 0;

/// Looked up when first needed, since the library also loads where there is no Tarantool.
struct BoxApi {
    iterator: unsafe extern "C" fn(u32, u32, c_int, Bytes, Bytes) -> Iterator,
    next: unsafe extern "C" fn(Iterator, *mut Tuple) -> c_int,
    free: unsafe extern "C" fn(Iterator),
    size: unsafe extern "C" fn(Tuple) -> usize,
    copy: unsafe extern "C" fn(Tuple, *mut u8, usize) -> isize,
    extract_key: unsafe extern "C" fn(Tuple, u32, u32, *mut u32) -> Bytes,
    insert: unsafe extern "C" fn(u32, Bytes, Bytes, *mut Tuple) -> c_int,
    delete: unsafe extern "C" fn(u32, u32, Bytes, Bytes, *mut Tuple) -> c_int,
    /// `box_region_used` and `box_region_truncate`. Versions without them clear the fiber's
    /// scratch memory when a transaction ends.
    region: Option<(unsafe extern "C" fn() -> usize, unsafe extern "C" fn(usize))>,
}

/// # Safety
/// `F` is the function pointer type of that symbol in Tarantool's module.h.
pub(super) unsafe fn symbol<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

// SAFETY: the types above are those of module.h, which is stable from 1.10 on.
static BOX: LazyLock<Option<BoxApi>> = LazyLock::new(|| unsafe {
    Some(BoxApi {
        iterator: symbol(c"box_index_iterator")?,
        next: symbol(c"box_iterator_next")?,
        free: symbol(c"box_iterator_free")?,
        size: symbol(c"box_tuple_bsize")?,
        copy: symbol(c"box_tuple_to_buf")?,
        extract_key: symbol(c"box_tuple_extract_key")?,
        insert: symbol(c"box_insert")?,
        delete: symbol(c"box_delete")?,
        region: symbol(c"box_region_used").zip(symbol(c"box_region_truncate")),
    })
});

/// The rows of one bucket in one space.
struct Cursor {
    api: &'static BoxApi,
    iterator: Iterator,
    /// Some versions keep a pointer to the key.
    _key: Box<[u8]>,
}

impl Cursor {
    fn open(api: &'static BoxApi, space: u32, index: u32, bucket: u32) -> Option<Self> {
        let mut key = vec![0x91];
        rmp::encode::write_uint(&mut key, bucket.into()).ok()?;
        let key = key.into_boxed_slice();
        let range = key.as_ptr_range();
        // SAFETY: the key is an encoded array that lives as long as the iterator.
        let iterator = unsafe { (api.iterator)(space, index, ITERATOR_EQ, range.start, range.end) };
        (!iterator.is_null()).then(|| Self { api, iterator, _key: key })
    }

    /// The tuple holds until the next call into `box`. It is null at the end.
    fn next(&mut self) -> Option<Tuple> {
        let mut tuple = null_mut();
        // SAFETY: the iterator is live until `drop`.
        (unsafe { (self.api.next)(self.iterator, &mut tuple) } == 0).then_some(tuple)
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // SAFETY: the iterator is live, and is not used again.
        unsafe { (self.api.free)(self.iterator) }
    }
}

enum Answer {
    Number(u32),
    Bytes(Vec<u8>),
    Pointer(*mut c_void),
}

/// The arguments of one call.
struct Args(*mut lua_State);

impl Args {
    fn number(&self, position: c_int) -> u32 {
        // SAFETY: reading a slot of the running function's stack.
        unsafe { ffi::lua_tonumber(self.0, position) as u32 }
    }

    fn bytes(&self, position: c_int) -> &[u8] {
        let mut size = 0;
        // SAFETY: the string stays on the stack, and so alive, until the function returns.
        unsafe {
            let start = ffi::lua_tolstring(self.0, position, &mut size);
            if start.is_null() { &[] } else { std::slice::from_raw_parts(start.cast(), size) }
        }
    }

    fn cursor(&self) -> *mut Cursor {
        // SAFETY: reading a slot of the running function's stack.
        unsafe { ffi::lua_touserdata(self.0, 1).cast() }
    }

    fn open_cursor(&self, api: &'static BoxApi) -> Option<Cursor> {
        Cursor::open(api, self.number(1), self.number(2), self.number(3))
    }
}

type Body = fn(&'static BoxApi, &Args) -> Option<Vec<Answer>>;

/// Runs `body` and returns its answers to Lua, or nothing if it failed or panicked.
unsafe fn answer(state: *mut lua_State, body: Body) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(|| body(BOX.as_ref()?, &Args(state))));
    let answers = outcome.ok().flatten().unwrap_or_default();
    for answer in &answers {
        // SAFETY: a C function may push 20 values without asking for room.
        unsafe {
            match answer {
                Answer::Number(number) => ffi::lua_pushnumber(state, (*number).into()),
                Answer::Pointer(pointer) => ffi::lua_pushlightuserdata(state, *pointer),
                Answer::Bytes(bytes) => {
                    ffi::lua_pushlstring(state, bytes.as_ptr().cast::<c_char>(), bytes.len());
                }
            }
        }
    }
    answers.len() as c_int
}

/// `(space, index, bucket) -> cursor`
fn open(api: &'static BoxApi, args: &Args) -> Option<Vec<Answer>> {
    Some(vec![Answer::Pointer(Box::into_raw(Box::new(args.open_cursor(api)?)).cast())])
}

/// `(cursor)`, once for each cursor.
fn close(_: &'static BoxApi, args: &Args) -> Option<Vec<Answer>> {
    // SAFETY: the pointer came from `open`, and Lua forgets it now.
    drop(unsafe { Box::from_raw(args.cursor()) });
    None
}

/// `(cursor, most rows, enough bytes) -> rows, their number`. Under both bounds, it was the end.
fn read(api: &'static BoxApi, args: &Args) -> Option<Vec<Answer>> {
    // SAFETY: the pointer came from `open`, and one fiber uses it.
    let cursor = unsafe { args.cursor().as_mut()? };
    let (most_rows, enough_bytes) = (args.number(2), args.number(3) as usize);
    let (mut chunk, mut rows) = (Vec::new(), 0);
    while rows < most_rows && chunk.len() < enough_bytes {
        let tuple = cursor.next()?;
        if tuple.is_null() {
            break;
        }
        // SAFETY: the tuple is live, and exactly its size is reserved and then written.
        unsafe {
            let size = (api.size)(tuple);
            chunk.reserve(size);
            if (api.copy)(tuple, chunk.spare_capacity_mut().as_mut_ptr().cast(), size)
                != size as isize
            {
                return None;
            }
            chunk.set_len(chunk.len() + size);
        }
        rows += 1;
    }
    Some(vec![Answer::Bytes(chunk), Answer::Number(rows)])
}

/// `(space, index, bucket, most rows) -> their number`
fn count(api: &'static BoxApi, args: &Args) -> Option<Vec<Answer>> {
    let (mut cursor, most_rows, mut rows) = (args.open_cursor(api)?, args.number(4), 0);
    while rows < most_rows && !cursor.next()?.is_null() {
        rows += 1;
    }
    Some(vec![Answer::Number(rows)])
}

/// `(space, rows) -> how many went in[, the row that did not]`, inside the caller's transaction.
/// That row is empty if the bytes are not rows.
fn insert(api: &'static BoxApi, args: &Args) -> Option<Vec<Answer>> {
    let (space, mut rest, mut rows) = (args.number(1), args.bytes(2), 0);
    while !rest.is_empty() {
        let is_row = |row: &&[u8]| rmp::decode::read_array_len(&mut &**row).is_ok();
        // Tarantool 3's `net.box` sends a tuple as an extension.
        let row = scan::value(&mut rest).map(scan::unwrap_tuple).filter(is_row).unwrap_or_default();
        let range = row.as_ptr_range();
        // SAFETY: the bytes were just checked to be one whole array.
        if row.is_empty() || unsafe { (api.insert)(space, range.start, range.end, null_mut()) } != 0
        {
            return Some(vec![Answer::Number(rows), Answer::Bytes(row.to_vec())]);
        }
        rows += 1;
    }
    Some(vec![Answer::Number(rows)])
}

/// `(space, index, bucket, most rows) -> how many were deleted`, inside the caller's transaction.
fn delete(api: &'static BoxApi, args: &Args) -> Option<Vec<Answer>> {
    let (space, most_rows) = (args.number(1), args.number(4));
    let (mut cursor, mut keys, mut rows) = (args.open_cursor(api)?, Vec::new(), 0);
    while rows < most_rows {
        let tuple = cursor.next()?;
        if tuple.is_null() {
            break;
        }
        let mut size = 0;
        // SAFETY: the tuple is live, and the key's bytes hold until the region is cut back.
        unsafe {
            let mark = api.region.map(|(used, truncate)| (used(), truncate));
            let key = (api.extract_key)(tuple, space, 0, &mut size).as_ref()?;
            keys.extend_from_slice(std::slice::from_raw_parts(key, size as usize));
            if let Some((used, truncate)) = mark {
                truncate(used);
            }
        }
        rows += 1;
    }
    drop(cursor);
    let mut rest = &keys[..];
    while let Some(key) = scan::value(&mut rest).map(<[u8]>::as_ptr_range) {
        // SAFETY: the key is one whole array.
        if unsafe { (api.delete)(space, 0, key.start, key.end, null_mut()) } != 0 {
            return None;
        }
    }
    Some(vec![Answer::Number(rows)])
}

pub fn export(exports: &Exports) -> mlua::Result<()> {
    let table = exports.lua.create_table()?;
    macro_rules! bare {
        ($($name:ident),*) => {$({
            unsafe extern "C-unwind" fn function(state: *mut lua_State) -> c_int {
                // SAFETY: Lua calls this with the state of the running function.
                unsafe { answer(state, $name) }
            }
            // SAFETY: the function keeps to the protocol of a `lua_CFunction`.
            table.set(stringify!($name), unsafe { exports.lua.create_c_function(function)? })?;
        })*};
    }
    bare!(open, close, read, count, insert, delete);
    let tally =
        |_: &mlua::Lua, (rows, bytes, sum_rows, checksum): (u32, mlua::LuaString, u32, u32)| {
            let mut sum = Tally { rows: sum_rows, checksum };
            sum.add(Tally::of_chunk(rows, &bytes.as_bytes()));
            Ok((sum.rows, sum.checksum))
        };
    table.set("tally", exports.lua.create_function(tally)?)?;
    exports.table.set("rows", table)
}
