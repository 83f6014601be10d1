-- `Host` on `_bucket`, and on the bootstrap's plan and the count in `_schema`.

local buckets = require('vshard.storage.bucket.records')
local own_transaction = require('vshard.storage.host.own_transaction')
local stored_count = require('vshard.storage.stored_count')

-- Upstream ignores this key.
local PLAN_KEY = 'vshard_bootstrap'

---@class vshard.Change
---@field op 'insert'|'replace'|'delete'|'plan'|'count'
---@field count? integer
---@field id integer
---@field record vshard.Record
---@field stored? { plan: table, is_done: boolean }

local functions = {
    record = buckets.get,
    is_pending = buckets.is_pending,
    list = buckets.list,
    count = buckets.count,
}

---@param id integer
---@return integer reads, integer writes
function functions.references(id)
    return buckets.reads[id] or 0, buckets.writes[id] or 0
end

---@return boolean
function functions.has_write_references()
    for _, count in pairs(buckets.writes) do
        if count > 0 then
            return true
        end
    end
    return false
end

---@return table?
function functions.stored_plan()
    local stored = box.space._schema:get(PLAN_KEY)
    return stored and { plan = stored[2], is_done = stored[3] }
end

---@param id integer
---@param record vshard.Record
---@return table
local function tuple_of(id, record)
    if record.generation == 0 and not record.is_partial then
        return { id, record.status, record.destination }
    end
    local opts = { generation = record.generation, is_partial = record.is_partial }
    return { id, record.status, record.destination or box.NULL, opts }
end

---@param changes vshard.Change[]
local function apply(changes)
    local space = buckets.space() or box.error(box.error.NO_SUCH_SPACE, '_bucket')
    for _, change in ipairs(changes) do
        if change.record then
            space[change.op](space, tuple_of(change.id, change.record))
        elseif change.op == 'delete' then
            space:delete(change.id)
        elseif change.count then
            stored_count.put(change.count)
        elseif change.stored then
            box.space._schema:replace({ PLAN_KEY, change.stored.plan, change.stored.is_done })
        else
            box.space._schema:delete(PLAN_KEY)
        end
    end
end

---Joins the transaction of a caller who has one.
---@param changes vshard.Change[]
function functions.commit(changes)
    if box.is_in_txn() then
        apply(changes)
    else
        own_transaction(function()
            apply(changes)
        end)
    end
end

return functions
