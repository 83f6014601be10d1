//! The hot methods of a link as C functions, which LuaJIT calls from compiled code.
//! lua/vshard/host/tarantool_wire.lua declares them and [`Parcel`] again, and must agree.
//!
//! Each takes the address of a live link, and slices that stay valid during the call.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use mlua::ffi::{self, lua_State};
use mlua::{LightUserData, Result};

use super::Exports;
use super::link::delivery_code;
use super::rows::symbol;
use crate::iproto::request::Request;
use crate::iproto::{key, scan};
use crate::runtime::link::{Delivery, Link, Progress};

/// Bytes in the link's inbox. They hold until the link is next filled.
#[repr(C)]
struct Bytes {
    start: *const u8,
    size: u32,
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr(), size: bytes.len() as u32 }
    }
}

/// What [`deliver`] found.
#[repr(C)]
struct Parcel {
    slot: i32,
    shape: Shape,
    /// The result if the shape is `Number`, or an error's code.
    number: f64,
    /// The result if the shape is `String` or `Encoded`, or an error's message.
    result: Bytes,
    /// The array of all returned values, or an error's stack.
    data: Bytes,
    body: Bytes,
    tuple_formats: Bytes,
}

/// The one result of a routed call that went well. Simple ones need no decoder.
#[repr(i32)]
enum Shape {
    /// The reply is something else: decode `data`.
    Other = 0,
    Absent = 1,
    True = 2,
    False = 3,
    Number = 4,
    String = 5,
    Encoded = 6,
}

impl Parcel {
    #[inline]
    fn set_result(&mut self, result: Option<&[u8]>) {
        self.shape = match result {
            None | Some([0xc0]) => Shape::Other,
            Some([]) => Shape::Absent,
            Some([0xc3]) => Shape::True,
            Some([0xc2]) => Shape::False,
            Some(mut integer @ [0x00..=0x7f | 0xcc..=0xce, ..]) => {
                self.number = scan::unsigned(&mut integer).unwrap_or(0) as f64;
                Shape::Number
            }
            Some(mut text @ [0xa0..=0xbf | 0xd9..=0xdb, ..]) => {
                self.result = scan::string(&mut text).unwrap_or_default().into();
                Shape::String
            }
            Some(encoded) => {
                self.result = encoded.into();
                Shape::Encoded
            }
        };
    }
}

/// A panic ends the link, not the host.
#[inline]
fn guarded(link: &RefCell<Link>, on_panic: i32, body: impl FnOnce(&mut Link) -> i32) -> i32 {
    catch_unwind(AssertUnwindSafe(|| body(&mut link.borrow_mut()))).unwrap_or_else(|_| {
        if let Ok(mut link) = link.try_borrow_mut() {
            link.shut_down("was cut off by an internal error");
        }
        on_panic
    })
}

/// Returns twice the slot, plus one if a flush is needed; or -1 if the request is refused.
#[inline]
pub(super) fn enqueue(link: &RefCell<Link>, request: Request) -> i32 {
    guarded(link, -1, |link| match link.send(request) {
        Ok(slot) => (slot * 2 + u32::from(link.needs_flush())) as i32,
        Err(_) => -1,
    })
}

/// Returns what [`enqueue`] does.
unsafe extern "C" fn send(
    link: &RefCell<Link>,
    bucket: u32,
    is_write: bool,
    function: *const u8,
    function_size: u32,
    args: *const u8,
    args_size: u32,
) -> i32 {
    // SAFETY: Lua passes a string's bytes and a buffer's, neither null, with their sizes.
    let (function, args) = unsafe {
        (
            std::slice::from_raw_parts(function, function_size as usize),
            std::slice::from_raw_parts(args, args_size as usize),
        )
    };
    enqueue(link, Request::call(function, args, bucket, is_write))
}

extern "C" fn flush(link: &RefCell<Link>) -> i32 {
    guarded(link, Progress::Broken as i32, |link| link.flush() as i32)
}

extern "C" fn fill(link: &RefCell<Link>) -> i32 {
    guarded(link, Progress::Broken as i32, |link| link.fill() as i32)
}

extern "C" fn deliver(link: &RefCell<Link>, parcel: &mut Parcel) -> i32 {
    guarded(link, delivery_code(&Delivery::Broken), |link| {
        let delivery = link.deliver();
        match &delivery {
            Delivery::Results(slot, reply) | Delivery::Push(slot, reply) => {
                parcel.slot = *slot as i32;
                parcel.data = reply.data.into();
                parcel.body = reply.body.into();
                parcel.tuple_formats = reply.tuple_formats.into();
                parcel.set_result(reply.routed_result().filter(|_| reply.tuple_formats.is_empty()));
            }
            Delivery::Error(slot, reply) => {
                parcel.slot = *slot as i32;
                parcel.number = reply.error_code().unwrap_or(0).into();
                parcel.result = reply.text(key::ERROR_MESSAGE).unwrap_or_default().into();
                parcel.data = reply.field(key::ERROR_STACK).unwrap_or_default().into();
            }
            Delivery::TooDeep(slot) => parcel.slot = *slot as i32,
            _ => {}
        }
        delivery_code(&delivery)
    })
}

unsafe extern "C" fn bucket_id(key: *const u8, size: u32, bucket_count: u32) -> u32 {
    // SAFETY: Lua passes a string's bytes with their size.
    crate::bucket::id_of(unsafe { std::slice::from_raw_parts(key, size as usize) }, bucket_count)
}

struct FiberApi {
    wait: unsafe extern "C-unwind" fn(usize, f64) -> c_int,
    clock: unsafe extern "C" fn() -> f64,
}

// SAFETY: the types are those of module.h.
static FIBERS: LazyLock<Option<FiberApi>> = LazyLock::new(|| unsafe {
    Some(FiberApi { wait: symbol(c"fiber_cond_wait_timeout")?, clock: symbol(c"fiber_clock")? })
});

/// `(cond_address, timeout) -> deadline`: waits on a `struct fiber_cond`, and raises no error if
/// the fiber is cancelled. It yields, so it is a bare C function, and not one for FFI.
unsafe extern "C-unwind" fn wait(state: *mut lua_State) -> c_int {
    let Some(fibers) = &*FIBERS else { return 0 };
    // SAFETY: Lua passes the address of a cond that it keeps alive.
    unsafe {
        let (cond, timeout) = (ffi::lua_tonumber(state, 1), ffi::lua_tonumber(state, 2));
        let deadline = (fibers.clock)() + timeout;
        (fibers.wait)(cond as usize, timeout);
        ffi::lua_pushnumber(state, deadline);
    }
    1
}

pub fn export(exports: &Exports) -> Result<()> {
    let functions = [
        ("bucket_id", bucket_id as *mut c_void),
        ("send", send as *mut c_void),
        ("flush", flush as *mut c_void),
        ("fill", fill as *mut c_void),
        ("deliver", deliver as *mut c_void),
    ];
    let functions = functions.map(|(name, address)| (name, LightUserData(address)));
    // SAFETY: the function keeps to the protocol of a `lua_CFunction`.
    exports.table.set("wait", unsafe { exports.lua.create_c_function(wait)? })?;
    exports.table.set("fast_link", exports.lua.create_table_from(functions)?)
}
