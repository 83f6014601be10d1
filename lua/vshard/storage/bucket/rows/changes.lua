-- The triggers that tell which rows of a bucket change. They exist only during a live copy, and
-- while a call holds a bucket that has left.

local ffi = require('ffi')
local keys = require('vshard.storage.bucket.rows.keys')
local msgpack = require('msgpack')
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local state = require('vshard.storage.state')

pcall(ffi.cdef, 'int64_t box_txn_id();')

local changes = {}

---@param id integer
---@param open table<number, true> The transactions whose ends are awaited.
---@return number transaction The running one.
local function follow_transaction(id, open)
    local transaction = tonumber(ffi.C.box_txn_id()) --[[@as number]]
    if not open[transaction] then
        open[transaction] = true
        local function finish()
            open[transaction] = nil
            state.core:end_transaction(id, transaction)
        end
        box.on_commit(finish)
        box.on_rollback(finish)
    end
    return transaction
end

---@param space any
---@param id integer
---@param open table<number, true>
---@return fun(old: any, new: any)
local function trigger_for(space, id, open)
    local key_of, name = shard_index.extractor(shard_index.get(space)), space.name
    ---@param row any
    local function note(row)
        -- After a change of the schema, which ends the copy, a row may not fit `key_of`.
        local fits, bucket_key = pcall(key_of, row)
        if fits and shard_index.bucket(bucket_key) == id then
            local key = keys.of(space, msgpack.encode(row))
            local transaction, can_refuse =
                follow_transaction(id, open), box.session.type() ~= 'applier'
            local _, refusal = state.core:note_row(id, transaction, name, key, can_refuse)
            if refusal then
                error(refusal, 0)
            end
        end
    end
    return function(old, new)
        if old ~= nil then
            note(old)
        end
        if new ~= nil then
            note(new)
        end
    end
end

---@param id integer
---@return { close: fun() } watcher
function changes.watch_writes(id)
    local triggers, open = {}, {}
    for _, space in ipairs(schema.usable_spaces()) do
        triggers[space] = space:on_replace(trigger_for(space, id, open))
    end
    return {
        close = function()
            for space, trigger in pairs(triggers) do
                -- The space may have been dropped meanwhile.
                pcall(space.on_replace, space, nil, trigger)
            end
        end,
    }
end

---@param id integer
---@return { close: fun() }? watcher Nil if the rows cannot be replaced one by one.
function changes.watch(id)
    for _, group in ipairs(schema.groups()) do
        local index = shard_index.find(group[1])
        if group.has_keys or shard_index.flaw(index) or not scan.can_pause(index) then
            return nil
        end
    end
    return changes.watch_writes(id)
end

---Memtx hides uncommitted writes only with MVCC, and counts them from Tarantool 2.10 on.
---@return boolean
function changes.has_open_transactions()
    local memtx = box.cfg.memtx_use_mvcc_engine and box.stat.memtx
    return box.stat.vinyl().tx.transactions > 0
        or memtx and memtx.tx().txn.statements.total > 0
        or false
end

return changes
