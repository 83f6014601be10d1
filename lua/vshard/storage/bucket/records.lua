-- The `_bucket` space: reads its records, and follows every change, replicated ones too, so that
-- a call finds in one table what its bucket takes.

local ffi = require('ffi')
local host = require('vshard.host')
local native = require('vshard.native')
local state = require('vshard.storage.state')

pcall(ffi.cdef, 'int64_t box_txn_id();')

---@alias vshard.BucketStatus 'active'|'pinned'|'readonly'|'sending'|'sent'|'receiving'|'garbage'

---@class vshard.Record
---@field status vshard.BucketStatus
---@field destination? string For a `receiving` bucket, its source.
---@field generation integer
---@field is_partial? true A `receiving` copy that has not been sealed.

---@class vshard.Buckets
---@field access table<integer, integer> What calls a bucket takes. Absent until it is looked up.
---@field reads table<integer, integer> References, by bucket.
---@field writes table<integer, integer>
---@field withheld table<integer, true> They take no calls, whatever their records say.
---@field withholds_all? boolean Nor do the others: the instance has just started.
---@field fenced table<integer, true> They have left, under a call that still holds a reference.
---@field spoilt table<integer, true> Their rows are being deleted under a running read.
---@field is_protected boolean Changes that no transfer could make are refused.
---@field changes integer Grows with each statement.
local buckets = require('vshard.reload').keep('storage.buckets', {
    access = {},
    reads = {},
    writes = {},
    withheld = {},
    fenced = {},
    spoilt = {},
    is_protected = true,
    changes = 0,
})

local private = require('vshard.reload').keep('storage.buckets.private', {
    ---@type table<integer, integer> Uncommitted changes, by bucket.
    pending = {},
    ---@type table<integer, integer[]> The buckets that each open transaction has changed.
    transactions = {},
})

buckets.NO_ACCESS, buckets.READ, buckets.WRITE = 0, 1, 2

---@param tuple any
---@return vshard.Record?
local function record_of(tuple)
    if tuple == nil then
        return nil
    end
    local opts = tuple[4]
    local has_opts = type(opts) == 'table'
    return {
        status = tuple[2],
        destination = host.lower(tuple[3]),
        generation = has_opts and host.lower(opts.generation) or 0,
        is_partial = has_opts and opts.is_partial == true or nil,
    }
end

---@param record? vshard.Record
---@return integer
local function access_of(record)
    local traits = record and native.statuses[record.status] or {}
    if traits.is_writable then
        return buckets.WRITE
    end
    return traits.is_readable and buckets.READ or buckets.NO_ACCESS
end

---Whether a bucket can have that id.
---@param id number
---@return boolean
function buckets.is_id(id)
    return id >= 0 and id < 2 ^ 32 and id % 1 == 0
end

---@param id integer
---@return boolean
function buckets.is_withheld(id)
    return buckets.withholds_all or buckets.withheld[id] == true
end

---The buckets that the running transaction has changed. They are pending until it ends.
---@return integer[]
local function changes_of_transaction()
    local key = tonumber(ffi.C.box_txn_id()) --[[@as integer]]
    local ids = private.transactions[key]
    if ids then
        return ids
    end
    ids = {}
    private.transactions[key] = ids
    -- The triggers' iterator over statements is not used: it crashes some versions.
    ---@param is_committed boolean
    local function finish(is_committed)
        if private.transactions[key] == ids then
            private.transactions[key] = nil
            for _, id in ipairs(ids) do
                local left = private.pending[id] - 1
                private.pending[id] = left > 0 and left or nil
                buckets.access[id] = left > 0 and buckets.access[id] or nil
            end
            state.core:note_buckets(is_committed)
        end
    end
    box.on_commit(function()
        finish(true)
    end)
    box.on_rollback(function()
        finish(false)
    end)
    return ids
end

---@param old_tuple any
---@param new_tuple any
local function on_replace(old_tuple, new_tuple)
    local id = (new_tuple or old_tuple)[1]
    local old, new = record_of(old_tuple), record_of(new_tuple)
    local is_replicated, reads, writes = box.session.type() == 'applier', nil, nil
    -- To refuse what a master has done would only stop replication.
    if buckets.is_protected and not is_replicated then
        reads, writes = buckets.reads[id] or 0, buckets.writes[id] or 0
    elseif not buckets.is_id(id) then
        return
    end
    local _, refusal = state.core:note_change(id, old, new, is_replicated, reads, writes)
    if refusal then
        error(refusal, 0)
    end
    -- The collector waits for no read on an anonymous replica, or on one that it cannot reach.
    if new and new.status == 'garbage' and (buckets.reads[id] or 0) > 0 then
        buckets.spoilt[id] = true
    end
    buckets.changes = buckets.changes + 1
    table.insert(changes_of_transaction(), id)
    private.pending[id] = (private.pending[id] or 0) + 1
    -- Until the change is committed, the bucket takes only what both records allow.
    local before = buckets.is_withheld(id) and buckets.NO_ACCESS or buckets.access[id]
    buckets.access[id] = math.min(before or access_of(old), access_of(new))
end

local function forget_access()
    for id in pairs(buckets.access) do
        buckets.access[id] = private.pending[id] and buckets.NO_ACCESS
    end
    state.core:note_buckets(false)
end

---@param ids integer[] In place of those that were withheld.
---@param is_all boolean
function buckets.withhold(ids, is_all)
    buckets.withheld, buckets.withholds_all = {}, is_all
    for _, id in ipairs(ids) do
        buckets.withheld[id] = true
    end
    forget_access()
end

---@param new_tuple any
local function on_truncate(_, new_tuple)
    if new_tuple ~= nil and new_tuple[1] == private.space.id then
        if buckets.is_protected and box.session.type() ~= 'applier' then
            box.error(box.error.UNSUPPORTED, 'vshard', 'truncating _bucket')
        end
        box.on_commit(forget_access)
        box.on_rollback(forget_access)
    end
end

-- The triggers that `box` holds stay the same through a reload, and run the newest code.
private.on_replace, private.on_truncate = on_replace, on_truncate

---@param space any
local function follow(space)
    if not private.space then
        box.space._truncate:on_replace(function(...)
            return private.on_truncate(...)
        end)
    end
    space:on_replace(function(...)
        return private.on_replace(...)
    end)
    private.space = space
    forget_access()
end

---The space, once it has been created or replicated. Nothing is read before it is followed.
---@return any
function buckets.space()
    local space = box.space._bucket
    if space ~= private.space then
        if space == nil or space.index.status == nil then
            return nil
        end
        follow(space)
    end
    return space
end

---@param id integer
---@return vshard.Record?
function buckets.get(id)
    local space = buckets.space()
    if not space or not buckets.is_id(id) then
        return nil
    end
    return record_of(space:get(id))
end

---@param id integer
---@return integer access
function buckets.look_up_access(id)
    if buckets.is_withheld(id) then
        return buckets.NO_ACCESS
    elseif buckets.access[id] then
        return buckets.access[id]
    end
    local record = buckets.get(id)
    -- A transaction may be reading from an older view.
    if record and not box.is_in_txn() then
        buckets.access[id] = access_of(record)
    end
    return access_of(record)
end

---@param status? vshard.BucketStatus By default, all.
---@return integer
function buckets.count(status)
    local space = buckets.space()
    if not space then
        return 0
    end
    return status and space.index.status:count(status) or space:len()
end

---@param status vshard.BucketStatus
---@param most? integer
---@return integer[]
function buckets.list(status, most)
    local space, ids = buckets.space(), {}
    if space then
        for _, tuple in space.index.status:pairs(status) do
            if #ids == most then
                break
            end
            ids[#ids + 1] = tuple[1]
        end
    end
    return ids
end

---Whether a change of that record, or of any, is not committed yet.
---@param id? integer
---@return boolean
function buckets.is_pending(id)
    return (id and private.pending[id] or not id and next(private.pending)) and true or false
end

return buckets
