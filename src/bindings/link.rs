//! A connection for calls, through methods that any Lua can use. Tarantool takes the hot ones
//! from `fast_link` instead.

use std::cell::RefCell;

use mlua::{
    AnyUserData, IntoLuaMulti, LightUserData, LuaString, Result, UserData, UserDataMethods,
};

use super::Exports;
use super::cluster::Connection;
use crate::iproto::key;
use crate::iproto::request::Request;
use crate::runtime::link::{self, Delivery};

/// A function, its arguments, the bucket, whether it writes, and the formats of any tuples.
type Call = (LuaString, LuaString, u32, bool, Option<LuaString>);

/// Boxed, so that its address holds for as long as Lua keeps the userdata.
#[derive(Default)]
struct Link(Box<RefCell<link::Link>>);

impl Link {
    fn send(&self, request: Request) -> Result<std::result::Result<u32, String>> {
        Ok(self.0.borrow_mut().send(request).map_err(|overload| overload.to_string()))
    }
}

/// The numbers by which Lua tells deliveries apart.
pub fn delivery_code(delivery: &Delivery) -> i32 {
    match delivery {
        Delivery::Nothing => 0,
        Delivery::Results(..) => 1,
        Delivery::Push(..) => 2,
        Delivery::Error(..) => 3,
        Delivery::TooDeep(_) => 4,
        Delivery::Shutdown => 5,
        Delivery::Dropped => 6,
        Delivery::Broken => 7,
    }
}

impl UserData for Link {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("address", |_, this, ()| {
            Ok(LightUserData(std::ptr::from_ref(&*this.0).cast_mut().cast()))
        });
        methods.add_method(
            "attach",
            |_, this, (connection, hears_shutdown): (AnyUserData, bool)| {
                let opened = connection.take::<Connection>()?.0;
                let takes_tuples = opened.takes_tuples;
                Ok((this.0.borrow_mut().attach(opened, hears_shutdown), takes_tuples))
            },
        );
        methods.add_method("ping", |_, this, ()| this.send(Request::Ping));
        methods.add_method("send", |_, this, (function, args, bucket, is_write, formats): Call| {
            let (function, args) = (&*function.as_bytes(), &*args.as_bytes());
            let call = Request::call(function, args, bucket, is_write);
            match formats {
                Some(formats) => {
                    this.send(Request::WithTuples { call: &call, formats: &formats.as_bytes() })
                }
                None => this.send(call),
            }
        });
        methods.add_method("needs_flush", |_, this, ()| Ok(this.0.borrow().needs_flush()));
        methods.add_method("schema_version", |_, this, ()| Ok(this.0.borrow().schema_version()));
        methods.add_method("flush", |_, this, ()| Ok(this.0.borrow_mut().flush() as i32));
        methods.add_method("fill", |_, this, ()| Ok(this.0.borrow_mut().fill() as i32));
        methods.add_method("deliver", |lua, this, ()| {
            let mut link = this.0.borrow_mut();
            let delivery = link.deliver();
            let code = delivery_code(&delivery);
            match delivery {
                Delivery::Results(slot, reply) | Delivery::Push(slot, reply) => {
                    (code, slot, lua.create_string(reply.data)?).into_lua_multi(lua)
                }
                Delivery::Error(slot, reply) => {
                    let stack =
                        lua.create_string(reply.field(key::ERROR_STACK).unwrap_or_default())?;
                    let message =
                        lua.create_string(reply.text(key::ERROR_MESSAGE).unwrap_or_default())?;
                    (code, slot, stack, reply.error_code(), message).into_lua_multi(lua)
                }
                Delivery::TooDeep(slot) => (code, slot).into_lua_multi(lua),
                _ => code.into_lua_multi(lua),
            }
        });
        methods
            .add_method("in_flight", |_, this, ()| Ok(this.0.borrow_mut().pipeline().in_flight()));
        methods.add_method("has_left", |_, this, slot| {
            Ok(this.0.borrow_mut().pipeline().has_left(slot))
        });
        methods.add_method("place_in_queue", |_, this, slot| {
            Ok(this.0.borrow_mut().pipeline().place_in_queue(slot))
        });
        methods.add_method("release", |_, this, slot| {
            this.0.borrow_mut().pipeline().release(slot);
            Ok(())
        });
        methods.add_method("withdraw", |_, this, slot| {
            this.0.borrow_mut().pipeline().withdraw(slot);
            Ok(())
        });
        methods
            .add_method("failure", |_, this, ()| Ok(this.0.borrow().failure().map(str::to_owned)));
        methods.add_method("shut_down", |_, this, reason: String| {
            this.0.borrow_mut().shut_down(&reason);
            Ok(())
        });
        methods.add_method("close", |_, this, ()| {
            this.0.borrow_mut().close();
            Ok(())
        });
    }
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.function("link", |_, ()| Ok(Link::default()))
}
