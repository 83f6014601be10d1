-- `Host` on Tarantool's log, which src/bindings/storage/log.rs reads, and on open transactions.

local buckets = require('vshard.storage.bucket.records')
local commit = require('vshard.storage.host.buckets').commit
local keys = require('vshard.storage.bucket.rows.keys')
local schema = require('vshard.storage.bucket.rows.schema')
local write = require('vshard.storage.bucket.rows.write')

-- Deleting a record that cannot exist changes nothing, but takes its place among the commits.
local EMPTY_CHANGE = { { op = 'delete', id = 2 ^ 40 } }

local functions = {}

---@return string? directory Nil if this instance keeps no log.
function functions.log_directory()
    return box.cfg.wal_mode ~= 'none' and box.cfg.wal_dir or nil
end

---@return integer
function functions.log_position()
    return box.info.signature
end

---@param space_name string
---@return table[]? parts
function functions.primary_key(space_name)
    local space = box.space[space_name]
    return space and space.index[0] and keys.parts(space.index[0])
end

---@return table schema What it takes to name the keys in the log.
function functions.log_schema()
    local spaces = {}
    for i, space in ipairs(schema.spaces()) do
        local indexes = {}
        for id, index in pairs(space.index) do
            if type(id) == 'number' and id > 0 then
                table.insert(indexes, { id, index.name })
            end
        end
        local primary_key = keys.parts(space.index[0])
        spaces[i] =
            { id = space.id, name = space.name, primary_key = primary_key, indexes = indexes }
    end
    return { records = buckets.space() and buckets.space().id, spaces = spaces }
end

---Tarantool's barrier waits for no quorum, and older releases have none that reports a failure.
function functions.await_commits()
    if box.ctl.wal_sync and box.info.synchro.queue.len == 0 then
        box.ctl.wal_sync()
    else
        commit(EMPTY_CHANGE)
    end
end

---Memtx hides uncommitted writes only with MVCC, and counts them from Tarantool 2.10 on.
---@return boolean
function functions.has_open_transactions()
    local memtx = box.cfg.memtx_use_mvcc_engine and box.stat.memtx
    return box.stat.vinyl().tx.transactions > write.count_open_on_vinyl()
        or memtx and memtx.tx().txn.statements.total > 0
        or false
end

return functions
