-- The `_bucket` space: reads its records, changes them by accepted steps only, and follows every
-- change, replicated ones too. It also knows which buckets a transfer is working on.

local atomic = require('vshard.storage.bucket.atomic')
local errors = require('vshard.error')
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

-- A deleted record is remembered for this long at least, and twice as long at most.
local MEMORY_TIME = 60

---@class vshard.Buckets
---@field access table<integer, integer> What calls a bucket takes. Absent until it is looked up.
---@field reads table<integer, integer> References, by bucket.
---@field writes table<integer, integer>
---@field is_protected boolean Changes that no transfer could make are refused.
---@field version integer Grows with each change.
---@field foreign_moves integer Grows with each step of a transfer that arrives by replication.
---@field changed vshard.Cond Broadcast on a change, and when a locked bucket is let go.
local buckets = require('vshard.reload').keep('storage.buckets', {
    access = {},
    reads = {},
    writes = {},
    is_protected = true,
    version = 0,
    foreign_moves = 0,
    changed = host.cond(),
})

local private = require('vshard.reload').keep('storage.buckets.private', {
    ---@type table<integer, integer> Uncommitted changes, by bucket.
    pending = {},
    ---@type table<integer, integer[]> The buckets that each open transaction has changed.
    transactions = {},
    ---@type table<integer, true>
    claimed = {},
    ---@type table<integer, vshard.Record>[] The newer records first.
    deleted = { {}, {} },
    rotated_at = 0,
})

buckets.NO_ACCESS, buckets.READ, buckets.WRITE = 0, 1, 2

---@param tuple any
---@return vshard.Record?
local function record_of(tuple)
    if tuple == nil then
        return nil
    end
    local opts = tuple[4]
    local generation = type(opts) == 'table' and host.lower(opts.generation) or 0
    return { status = tuple[2], destination = host.lower(tuple[3]), generation = generation }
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

---@return table<integer, vshard.Record>[]
local function deleted_records()
    local age = host.clock() - private.rotated_at
    if age > MEMORY_TIME then
        private.deleted = { {}, age < 2 * MEMORY_TIME and private.deleted[1] or {} }
        private.rotated_at = host.clock()
    end
    return private.deleted
end

---Wakes whoever waits for a bucket.
function buckets.announce()
    buckets.changed:broadcast()
    state.emit('buckets')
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
            buckets.version = buckets.version + 1
            -- A service that its own failure woke would try again with no pause.
            if is_committed then
                buckets.announce()
            else
                buckets.changed:broadcast()
            end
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
    -- To refuse what a master has done would only stop replication.
    if box.session.type() == 'applier' then
        if access_of(old) ~= buckets.WRITE or access_of(new) ~= buckets.WRITE then
            buckets.foreign_moves = buckets.foreign_moves + 1
        end
    elseif buckets.is_protected then
        local reads, writes = buckets.reads[id] or 0, buckets.writes[id] or 0
        local ok, reason = native.check_change(old, new, reads, writes)
        if not ok then
            error(errors.new('BUCKET_INVALID_UPDATE', id, reason), 0)
        end
    end
    table.insert(changes_of_transaction(), id)
    private.pending[id] = (private.pending[id] or 0) + 1
    -- Until the change is committed, the bucket takes only what both records allow.
    buckets.access[id] = math.min(buckets.access[id] or access_of(old), access_of(new))
    buckets.version = buckets.version + 1
    -- A record that names no peer was dropped by force: its generation is no transfer's.
    if not new and old and old.destination then
        deleted_records()[1][id] = old
    end
end

local function forget_access()
    for id in pairs(buckets.access) do
        buckets.access[id] = private.pending[id] and buckets.NO_ACCESS
    end
    buckets.version = buckets.version + 1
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
    local is_key = id >= 0 and id < 2 ^ 53 and id % 1 == 0
    if not space or not is_key then
        return nil
    end
    return record_of(space:get(id))
end

---@param id integer
---@return vshard.BucketStatus? status Nil if there is no record.
function buckets.status(id)
    local record = buckets.get(id)
    return record and record.status
end

---The record that a bucket had when it was deleted after a transfer, if that was lately.
---@param id integer
---@return vshard.Record?
function buckets.deleted(id)
    local records = deleted_records()
    return records[1][id] or records[2][id]
end

---@param id integer
---@return integer access
function buckets.look_up_access(id)
    if buckets.access[id] then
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

---Some status that a record here has, and that `is_wanted` accepts.
---@param is_wanted fun(traits: table): boolean
---@return vshard.BucketStatus?
function buckets.find_status(is_wanted)
    for status, traits in pairs(native.statuses) do
        if is_wanted(traits) and buckets.list(status, 1)[1] then
            return status
        end
    end
end

---@return boolean
function buckets.has_pending_changes()
    return next(private.pending) ~= nil
end

---A transfer is working on the bucket, or a change of its record is not committed yet.
---@param id integer
---@return boolean
function buckets.is_busy(id)
    return private.claimed[id] or private.pending[id] ~= nil
end

---Keeps recovery, the collector and other transfers off the buckets until `release`.
---@param ids integer[]
function buckets.claim(ids)
    for _, id in ipairs(ids) do
        if private.claimed[id] then
            error(errors.new('WRONG_BUCKET', id, 'a transfer is working on it'), 0)
        end
    end
    for _, id in ipairs(ids) do
        private.claimed[id] = true
    end
end

---@param ids integer[]
function buckets.release(ids)
    for _, id in ipairs(ids) do
        private.claimed[id] = nil
    end
    buckets.announce()
end

---@param id integer
---@param record vshard.Record
---@return table
local function tuple_of(id, record)
    if record.generation > 0 then
        return {
            id,
            record.status,
            record.destination or box.NULL,
            { generation = record.generation },
        }
    end
    return { id, record.status, record.destination }
end

---Records a bucket that is about to arrive. Like `turn`, it runs in the caller's transaction.
---@param id integer
---@param source? string
---@param generation integer
function buckets.admit(id, source, generation)
    local record = { status = 'receiving', destination = source, generation = generation }
    buckets.space():insert(tuple_of(id, record))
end

---Takes a bucket to a status through each one on the way. crud watches for these replaces.
---@param id integer
---@param goal vshard.BucketStatus
---@param peer? string The destination, if a transfer begins on the way.
function buckets.turn(id, goal, peer)
    local record = buckets.get(id) or error(errors.new('WRONG_BUCKET', id, 'it is not here'), 0)
    local path = native.path_to(record, goal, peer)
    if not path then
        local reason = ("it is '%s', and cannot become '%s'"):format(record.status, goal)
        error(errors.new('WRONG_BUCKET', id, reason, record.destination), 0)
    end
    for _, step in ipairs(path) do
        buckets.space():replace(tuple_of(id, step))
    end
end

---Runs `change` for each bucket in one transaction, if this instance still has the authority.
---@param reign integer
---@param ids integer[]
---@param change fun(id: integer, position: integer)
function buckets.change(reign, ids, change)
    state.check_authority(reign)
    atomic(function()
        for position, id in ipairs(ids) do
            change(id, position)
        end
    end)
end

---@param reign integer
---@param ids integer[]
---@param goal vshard.BucketStatus
---@param peer? string
function buckets.turn_all(reign, ids, goal, peer)
    buckets.change(reign, ids, function(id)
        buckets.turn(id, goal, peer)
    end)
end

return buckets
