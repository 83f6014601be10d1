//! `crate::storage::receipts`, for lua/vshard/storage/call/once.lua, and the limits that
//! lua/vshard/router/once.lua keeps to.

use std::hash::{BuildHasher, RandomState};

use mlua::{LuaString, Result, UserDataMethods};

use super::{LuaStorage, task};
use crate::bindings::Exports;
use crate::bucket::BucketId;
use crate::limits;
use crate::storage::receipts::{CallId, Terms, digest};

fn call_id(bucket: BucketId, key: &LuaString) -> CallId {
    CallId { bucket, key: key.as_bytes().to_vec() }
}

pub(super) fn add_methods(methods: &mut impl UserDataMethods<LuaStorage>) {
    methods.add_method("try_admit", |_, this, (bucket, key, deadline, lifetime, now)| {
        let terms = Terms { deadline, lifetime };
        Ok(this.storage.receipts.try_admit(call_id(bucket, &key), terms, now))
    });
    methods.add_method("leave", |_, this, (bucket, key, is_in_doubt)| {
        this.storage.receipts.leave(&call_id(bucket, &key), is_in_doubt);
        Ok(())
    });
    task(
        methods,
        "admit",
        async |s, (bucket, key, deadline, lifetime, digest): (_, _, _, _, LuaString)| {
            let digest = digest.as_bytes().to_vec();
            s.receipts.admit(&call_id(bucket, &key), Terms { deadline, lifetime }, &digest).await
        },
    );
    task(methods, "prepare_receipts", async |s, names: Vec<String>| {
        s.receipts.prepare(&names).await
    });
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.table.set("RECEIPT_SPACES", ["_vshard_receipts", "_vshard_receipts_vinyl"])?;
    exports.table.set("KEY_BYTES", limits::KEY_BYTES)?;
    exports.table.set("RESULT_BYTES", limits::RESULT_BYTES)?;
    exports.table.set("RETRY_SECONDS", limits::RETRY_SECONDS)?;
    exports.function("digest_call", |lua, call: LuaString| {
        digest(&call.as_bytes()).map(|digest| lua.create_string(digest)).transpose()
    })?;
    // The hasher's keys come from the operating system. A forked process inherits them.
    exports.function("random_name", |_, ()| {
        Ok(format!("{:016x}", RandomState::new().hash_one(std::process::id())))
    })
}
