//! A session's token, for Lua.

use mlua::{BorrowedBytes, Result, UserData, UserDataMethods};

use super::{Exports, to_lua};
use crate::protocol::time::Seconds;
use crate::protocol::vclock::Vclock;
use crate::router::token::{self, Token};

struct LuaToken(Token);

/// Lua passes a vclock as MessagePack: only the host's codec knows its nulls and integers.
fn vclock(bytes: &[u8]) -> Option<Vclock> {
    rmp_serde::from_slice(bytes).ok()
}

impl UserData for LuaToken {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("encode", |_, this, ()| Ok(this.0.encode()));
        methods.add_method_mut("flaw", |_, this, by_name| {
            Ok(this.0.check_ids(by_name).err().map(|flaw| flaw.to_string()))
        });
        methods.add_method("position", |lua, this, replicaset: BorrowedBytes| {
            to_lua(lua, &this.0.position(&*replicaset))
        });
        // False if the position makes no sense.
        methods.add_method_mut(
            "advance",
            |_, this, (replicaset, reached): (BorrowedBytes, BorrowedBytes)| {
                Ok(vclock(&reached).map(|reached| this.0.advance(&*replicaset, &reached)).is_some())
            },
        );
        methods.add_method(
            "is_covered",
            |_, this, (replicaset, theirs): (BorrowedBytes, BorrowedBytes)| {
                let covers = |wanted| vclock(&theirs).is_some_and(|theirs| theirs.covers(wanted));
                Ok(this.0.position(&*replicaset).is_none_or(covers))
            },
        );
    }
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.function("token", |_, text: Option<BorrowedBytes>| {
        let token = text.map_or(Ok(Token::default()), |text| Token::decode(&*text));
        Ok(token.map(LuaToken).map_err(|flaw| flaw.to_string()))
    })?;
    exports.function("session_patience", |_, Seconds(left)| Ok(Seconds(token::patience(left))))
}
