//! Reads, inserts and deletes a bucket's rows through Tarantool's C API, as the bytes that
//! they are stored as.
//!
//! Vinyl yields inside these calls and triggers run Lua, so they are bare C functions: no mlua
//! frame, lock or borrow is held meanwhile. They raise no Lua errors. A failure is nil and a
//! message, or nil alone if it is Tarantool's: `box.error.last()` has that.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::LazyLock;

use mlua::ffi::{self, lua_State};
use nix::libc;

use super::Exports;
use crate::iproto::scan;

type Tuple = *mut c_void;
type Iterator = *mut c_void;
type Bytes = *const u8;
const ITERATOR_EQ: c_int = 0;
/// Deleted rows are returned, so one call deletes no more once it has this many bytes of them.
const DELETED_BYTES: usize = 1 << 20;

/// Looked up when first needed, since the library also loads where there is no Tarantool.
struct BoxApi {
    iterator: unsafe extern "C" fn(u32, u32, c_int, Bytes, Bytes) -> Iterator,
    next: unsafe extern "C" fn(Iterator, *mut Tuple) -> c_int,
    free: unsafe extern "C" fn(Iterator),
    size: unsafe extern "C" fn(Tuple) -> usize,
    copy: unsafe extern "C" fn(Tuple, *mut u8, usize) -> isize,
    extract_key: unsafe extern "C" fn(Tuple, u32, u32, *mut u32) -> Bytes,
    default_format: unsafe extern "C" fn() -> *mut c_void,
    new_tuple: unsafe extern "C" fn(*mut c_void, Bytes, Bytes) -> Tuple,
    get: unsafe extern "C" fn(u32, u32, Bytes, Bytes, *mut Tuple) -> c_int,
    insert: unsafe extern "C" fn(u32, Bytes, Bytes, *mut Tuple) -> c_int,
    replace: unsafe extern "C" fn(u32, Bytes, Bytes, *mut Tuple) -> c_int,
    push: unsafe extern "C-unwind" fn(*mut lua_State, Tuple),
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
        default_format: symbol(c"box_tuple_format_default")?,
        new_tuple: symbol(c"box_tuple_new")?,
        get: symbol(c"box_index_get")?,
        insert: symbol(c"box_insert")?,
        replace: symbol(c"box_replace")?,
        push: symbol(c"luaT_pushtuple")?,
        delete: symbol(c"box_delete")?,
        region: symbol(c"box_region_used").zip(symbol(c"box_region_truncate")),
    })
});

enum Failure {
    /// It is in the fiber's diagnostics.
    Tarantool,
    Own(&'static str),
}

type Outcome<T> = Result<T, Failure>;

fn succeeded(is_so: bool) -> Outcome<()> {
    if is_so { Ok(()) } else { Err(Failure::Tarantool) }
}

/// One whole MessagePack array, which Tarantool can be trusted with as a row or a key.
#[derive(Clone, Copy)]
struct Array<'a>(&'a [u8]);

impl<'a> Array<'a> {
    fn take(rest: &mut &'a [u8]) -> Outcome<Self> {
        // Tarantool 3's `net.box` sends a tuple as an extension.
        let value = scan::value(rest).map(scan::unwrap_tuple);
        let array = value.filter(|value| rmp::decode::read_array_len(&mut &**value).is_ok());
        array.map(Self).ok_or(Failure::Own("what arrived for a bucket is not rows"))
    }

    fn ends(self) -> (Bytes, Bytes) {
        let range = self.0.as_ptr_range();
        (range.start, range.end)
    }
}

impl BoxApi {
    /// # Safety
    /// The tuple is live.
    unsafe fn append_row(&self, tuple: Tuple, out: &mut Vec<u8>) -> Outcome<()> {
        // SAFETY: exactly the tuple's size is reserved and then written.
        unsafe {
            let size = (self.size)(tuple);
            out.reserve(size);
            let copied = (self.copy)(tuple, out.spare_capacity_mut().as_mut_ptr().cast(), size);
            succeeded(copied == size as isize)?;
            out.set_len(out.len() + size);
        }
        Ok(())
    }

    /// # Safety
    /// The tuple is live.
    unsafe fn is_row(&self, tuple: Tuple, row: Array, scratch: &mut Vec<u8>) -> Outcome<bool> {
        scratch.clear();
        // SAFETY: the caller vouches for the tuple.
        unsafe { self.append_row(tuple, scratch)? };
        Ok(scratch == row.0)
    }

    /// # Safety
    /// The tuple is live, and has the fields of the space's primary key.
    unsafe fn append_key(&self, tuple: Tuple, space: u32, out: &mut Vec<u8>) -> Outcome<()> {
        let mut size = 0;
        // SAFETY: the key has `size` bytes, which hold until the region is cut back.
        unsafe {
            let mark = self.region.map(|(used, truncate)| (used(), truncate));
            let key = (self.extract_key)(tuple, space, 0, &mut size);
            succeeded(!key.is_null())?;
            out.extend_from_slice(std::slice::from_raw_parts(key, size as usize));
            if let Some((used, truncate)) = mark {
                truncate(used);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The row was read from that space under its present schema.
    unsafe fn append_key_of(&self, row: Array, space: u32, out: &mut Vec<u8>) -> Outcome<()> {
        let (start, end) = row.ends();
        // SAFETY: the row is one whole array with the key's fields, and the new tuple holds until
        // the next call that could free it.
        unsafe {
            let tuple = (self.new_tuple)((self.default_format)(), start, end);
            succeeded(!tuple.is_null())?;
            self.append_key(tuple, space, out)
        }
    }

    /// The tuple holds until the next call into `box`.
    fn find(&self, space: u32, index: u32, key: Array) -> Outcome<Option<Tuple>> {
        let ((start, end), mut stored) = (key.ends(), null_mut());
        // SAFETY: the key is one whole array.
        succeeded(unsafe { (self.get)(space, index, start, end, &mut stored) } == 0)?;
        Ok((!stored.is_null()).then_some(stored))
    }

    fn delete_key(&self, space: u32, key: Array) -> Outcome<()> {
        let (start, end) = key.ends();
        // SAFETY: the key is one whole array.
        succeeded(unsafe { (self.delete)(space, 0, start, end, null_mut()) } == 0)
    }
}

/// The rows of one bucket in one space.
struct Cursor {
    api: &'static BoxApi,
    iterator: Iterator,
    /// Some versions keep a pointer to the key.
    _key: Vec<u8>,
}

impl Cursor {
    /// From the arguments `(space, index, key)`.
    fn open(api: &'static BoxApi, args: &Args) -> Outcome<Self> {
        let key = Array::take(&mut args.bytes(3))?.0.to_vec();
        let (space, index, (start, end)) = (args.number(1), args.number(2), Array(&key).ends());
        // SAFETY: the key is an encoded array that lives as long as the iterator.
        let iterator = unsafe { (api.iterator)(space, index, ITERATOR_EQ, start, end) };
        succeeded(!iterator.is_null())?;
        Ok(Self { api, iterator, _key: key })
    }

    /// The tuple holds until the next call into `box`.
    fn next(&mut self) -> Outcome<Option<Tuple>> {
        let mut tuple = null_mut();
        // SAFETY: the iterator is live until `drop`.
        succeeded(unsafe { (self.api.next)(self.iterator, &mut tuple) } == 0)?;
        Ok((!tuple.is_null()).then_some(tuple))
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // SAFETY: the iterator is live, and is not used again.
        unsafe { (self.api.free)(self.iterator) }
    }
}

/// Lua knows a cursor by a number, so no value of its own can reach memory.
#[derive(Default)]
struct Cursors {
    last: u32,
    /// A slot is empty while a fiber, which may have yielded, is using its cursor.
    slots: BTreeMap<u32, Option<Cursor>>,
}

fn cursors<T>(job: impl FnOnce(&mut Cursors) -> T) -> T {
    thread_local! {
        // At the thread's exit, Tarantool has already freed what an iterator refers to.
        static CURSORS: ManuallyDrop<RefCell<Cursors>> = ManuallyDrop::default();
    }
    CURSORS.with(|all| job(&mut all.borrow_mut()))
}

/// A cursor that fails is not put back: it could go on with rows left out.
fn with_cursor<T>(handle: u32, job: impl FnOnce(&mut Cursor) -> Outcome<T>) -> Outcome<T> {
    let cursor = cursors(|all| all.slots.get_mut(&handle)?.take());
    let mut cursor = cursor.ok_or(Failure::Own("the cursor is closed or in use"))?;
    let result = job(&mut cursor)?;
    cursors(|all| all.slots.get_mut(&handle).map(|slot| *slot = Some(cursor)));
    Ok(result)
}

enum Answer {
    Nil,
    Number(u32),
    Large(u64),
    Bytes(Vec<u8>),
    /// It must be live until it is pushed, so nothing calls into `box` in between.
    Tuple(&'static BoxApi, Tuple),
}

/// The arguments of one call.
struct Args(*mut lua_State);

impl Args {
    fn number(&self, position: c_int) -> u32 {
        // SAFETY: reading a slot of the running function's stack.
        unsafe { ffi::lua_tonumber(self.0, position) as u32 }
    }

    /// A string from the offset that the next argument gives.
    fn rest(&self, position: c_int) -> &[u8] {
        self.bytes(position).get(self.number(position + 1) as usize..).unwrap_or_default()
    }

    /// Where `rest`, the end of a string, begins in it.
    fn offset(&self, position: c_int, rest: &[u8]) -> Answer {
        Answer::Large((self.bytes(position).len() - rest.len()) as u64)
    }

    fn bytes(&self, position: c_int) -> &[u8] {
        let mut size = 0;
        // SAFETY: the string stays on the stack, and so alive, until the function returns.
        unsafe {
            let start = ffi::lua_tolstring(self.0, position, &mut size);
            if start.is_null() { &[] } else { std::slice::from_raw_parts(start.cast(), size) }
        }
    }
}

type Body = fn(&'static BoxApi, &Args) -> Outcome<Vec<Answer>>;

/// Runs `body` and returns its answers to Lua, or its failure.
unsafe fn answer(state: *mut lua_State, body: Body) -> c_int {
    let run = || body(BOX.as_ref().ok_or(Failure::Own("this is not Tarantool"))?, &Args(state));
    let outcome = catch_unwind(AssertUnwindSafe(run));
    let answers = match outcome.unwrap_or(Err(Failure::Own("the native module has panicked"))) {
        Ok(answers) => answers,
        Err(Failure::Tarantool) => vec![Answer::Nil],
        Err(Failure::Own(message)) => vec![Answer::Nil, Answer::Bytes(message.into())],
    };
    for answer in &answers {
        // SAFETY: a C function may push 20 values without asking for room.
        unsafe {
            match answer {
                Answer::Nil => ffi::lua_pushnil(state),
                Answer::Number(number) => ffi::lua_pushnumber(state, (*number).into()),
                Answer::Large(number) => ffi::lua_pushnumber(state, *number as f64),
                Answer::Tuple(api, tuple) => (api.push)(state, *tuple),
                Answer::Bytes(bytes) => {
                    ffi::lua_pushlstring(state, bytes.as_ptr().cast::<c_char>(), bytes.len());
                }
            }
        }
    }
    answers.len() as c_int
}

/// `(space, index, key) -> cursor`
fn open(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let cursor = Cursor::open(api, args)?;
    cursors(|all| {
        // Zero is what anything but a number reads as.
        while all.last == 0 || all.slots.contains_key(&all.last) {
            all.last = all.last.wrapping_add(1);
        }
        let handle = all.last;
        all.last = handle.wrapping_add(1);
        all.slots.insert(handle, Some(cursor));
        Ok(vec![Answer::Number(handle)])
    })
}

/// `(cursor)`. Does nothing with anything but an open cursor.
fn close(_: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    drop(cursors(|all| all.slots.remove(&args.number(1))));
    Ok(Vec::new())
}

/// `(cursor, most rows, enough bytes) -> rows, their number`. Under both bounds, it was the end.
fn read(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let (most_rows, enough_bytes) = (args.number(2), args.number(3) as usize);
    with_cursor(args.number(1), |cursor| {
        let (mut chunk, mut rows) = (Vec::new(), 0);
        while rows < most_rows && chunk.len() < enough_bytes {
            let Some(tuple) = cursor.next()? else { break };
            // SAFETY: the tuple has just been read.
            unsafe { api.append_row(tuple, &mut chunk)? };
            rows += 1;
        }
        Ok(vec![Answer::Bytes(chunk), Answer::Number(rows)])
    })
}

/// `(cursor, most rows) -> how many were passed`
fn skip(_: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    with_cursor(args.number(1), |cursor| {
        let (most_rows, mut rows) = (args.number(2), 0);
        while rows < most_rows && cursor.next()?.is_some() {
            rows += 1;
        }
        Ok(vec![Answer::Number(rows)])
    })
}

/// `(cursor, most rows) -> how many were passed, their bytes`
fn weigh(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    with_cursor(args.number(1), |cursor| {
        let (most_rows, mut rows, mut bytes) = (args.number(2), 0, 0);
        while rows < most_rows {
            let Some(tuple) = cursor.next()? else { break };
            // SAFETY: the tuple has just been read.
            bytes += unsafe { (api.size)(tuple) } as u64;
            rows += 1;
        }
        Ok(vec![Answer::Number(rows), Answer::Large(bytes)])
    })
}

/// Stores one row. Returns its fate unless it went in as it is: "refused", "dropped" or "changed".
fn store(
    api: &BoxApi,
    request: unsafe extern "C" fn(u32, Bytes, Bytes, *mut Tuple) -> c_int,
    (space, row): (u32, Array),
    scratch: &mut Vec<u8>,
) -> Outcome<Option<&'static str>> {
    let ((start, end), mut stored) = (row.ends(), null_mut());
    // SAFETY: the row is one whole array, and what was stored holds until the next call.
    Ok(unsafe {
        if request(space, start, end, &mut stored) != 0 {
            Some("refused")
        } else if stored.is_null() {
            Some("dropped")
        } else {
            (!api.is_row(stored, row, scratch)?).then_some("changed")
        }
    })
}

/// `(space, rows, offset) -> how many went in[, the fate of the next, that row, the offset after
/// it]`, inside the caller's transaction.
fn insert(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let (space, mut rest, mut rows, mut scratch) = (args.number(1), args.rest(2), 0, Vec::new());
    while !rest.is_empty() {
        let row = Array::take(&mut rest)?;
        if let Some(fate) = store(api, api.insert, (space, row), &mut scratch)? {
            let (fate, row) = (Answer::Bytes(fate.into()), Answer::Bytes(row.0.to_vec()));
            return Ok(vec![Answer::Number(rows), fate, row, args.offset(2, rest)]);
        }
        rows += 1;
    }
    Ok(vec![Answer::Number(rows)])
}

/// `(space, row) -> 1, or 0 and its fate`, inside the caller's transaction.
fn replace(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let row = (args.number(1), Array::take(&mut args.bytes(2))?);
    Ok(match store(api, api.replace, row, &mut Vec::new())? {
        Some(fate) => vec![Answer::Number(0), Answer::Bytes(fate.into())],
        None => vec![Answer::Number(1)],
    })
}

/// `(space, index, key, most rows) -> how many were deleted, their keys, those rows`, inside the
/// caller's transaction.
fn delete(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let (space, most_rows, mut cursor) = (args.number(1), args.number(4), Cursor::open(api, args)?);
    let (mut count, mut keys, mut rows) = (0, Vec::new(), Vec::new());
    while count < most_rows && rows.len() < DELETED_BYTES {
        let Some(tuple) = cursor.next()? else { break };
        // SAFETY: the tuple has just been read from that space.
        unsafe {
            api.append_key(tuple, space, &mut keys)?;
            api.append_row(tuple, &mut rows)?;
        }
        count += 1;
    }
    drop(cursor);
    let mut rest = &keys[..];
    while !rest.is_empty() {
        api.delete_key(space, Array::take(&mut rest)?)?;
    }
    Ok(vec![Answer::Number(count), Answer::Bytes(keys), Answer::Bytes(rows)])
}

/// `(space, rows) -> how many were deleted, their keys, those rows`, inside the caller's
/// transaction. It deletes only the rows that the space still holds exactly so.
fn delete_rows(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let (space, mut rest, mut key, mut scratch) = (args.number(1), args.bytes(2), vec![], vec![]);
    let (mut count, mut keys, mut rows) = (0, Vec::new(), Vec::new());
    while !rest.is_empty() {
        let row = Array::take(&mut rest)?;
        key.clear();
        // SAFETY: the row was read from this space under its present schema, and the tuple is
        // used before the next call that could free it.
        let is_there = unsafe {
            api.append_key_of(row, space, &mut key)?;
            let stored = api.find(space, 0, Array(&key))?;
            stored.map_or(Ok(false), |stored| api.is_row(stored, row, &mut scratch))?
        };
        if is_there {
            api.delete_key(space, Array(&key))?;
            keys.extend_from_slice(&key);
            rows.extend_from_slice(row.0);
            count += 1;
        }
    }
    Ok(vec![Answer::Number(count), Answer::Bytes(keys), Answer::Bytes(rows)])
}

/// `(space, index, keys, offset) -> the next offset[, the tuple with the key at this one]`
fn get(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let mut rest = args.rest(3);
    let found = api.find(args.number(1), args.number(2), Array::take(&mut rest)?)?;
    let found = found.map(|tuple| Answer::Tuple(api, tuple));
    Ok([args.offset(3, rest)].into_iter().chain(found).collect())
}

/// `(rows, offset) -> the next offset, the row at this one as a tuple`. Lua's own decoder does not
/// take every row.
fn tuple(api: &'static BoxApi, args: &Args) -> Outcome<Vec<Answer>> {
    let mut rest = args.rest(1);
    let (start, end) = Array::take(&mut rest)?.ends();
    // SAFETY: the row is one whole array.
    let tuple = unsafe { (api.new_tuple)((api.default_format)(), start, end) };
    succeeded(!tuple.is_null())?;
    Ok(vec![args.offset(1, rest), Answer::Tuple(api, tuple)])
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
    bare!(open, close, read, skip, weigh, insert, replace, delete, delete_rows, get, tuple);
    exports.table.set("rows", table)
}
