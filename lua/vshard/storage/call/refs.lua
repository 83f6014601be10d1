-- References to buckets. A write reference keeps a bucket from being sent, and a read reference
-- keeps its rows from being deleted.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local state = require('vshard.storage.state')

local READ, WRITE = buckets.READ, buckets.WRITE

local refs = {}

---Why a bucket takes no such call here, if it does not.
---@param id integer
---@param is_write boolean
---@return vshard.Error?
function refs.refusal(id, is_write)
    if buckets.look_up_access(id) >= (is_write and WRITE or READ) then
        if is_write and (not state.is_master or state.is_resigning) then
            return state.not_master()
        end
        return nil
    end
    local record = buckets.get(id)
    if not record then
        local deleted = buckets.deleted(id)
        return errors.new('WRONG_BUCKET', id, 'it is not here', deleted and deleted.destination)
    end
    local traits = native.statuses[record.status] or {}
    -- A record that allows the call is not committed yet.
    if traits.is_writable or traits.is_moving and is_write then
        return errors.new('TRANSFER_IS_IN_PROGRESS', id, record.destination)
    end
    return errors.new('WRONG_BUCKET', id, ("it is '%s'"):format(record.status), record.destination)
end

---Raises an error unless the bucket takes writes here.
---@param id integer
function refs.check_writable(id)
    local refusal = refs.refusal(id, true)
    if refusal then
        error(refusal, 0)
    end
end

---@param mode any
---@return boolean
function refs.is_write(mode)
    if mode ~= 'read' and mode ~= 'write' then
        error("Unknown mode: expected 'read' or 'write'", 0)
    end
    return mode == 'write'
end

---@param id any
---@return integer
local function check_id(id)
    id = host.lower(id)
    if type(id) ~= 'number' then
        error('Usage: a bucket id is a number', 0)
    end
    return id
end

---@param id integer
---@param is_write boolean
---@return true?, vshard.Error?
function refs.take(id, is_write)
    id = check_id(id)
    local refusal = refs.refusal(id, is_write)
    if refusal then
        return nil, refusal
    end
    local counts = is_write and buckets.writes or buckets.reads
    counts[id] = (counts[id] or 0) + 1
    return true
end

---@param id integer
---@param is_write boolean
---@return true?, vshard.Error?
function refs.drop(id, is_write)
    id = check_id(id)
    local counts = is_write and buckets.writes or buckets.reads
    local left = (counts[id] or 0) - 1
    if left < 0 then
        return nil, errors.new('BUCKET_IS_CORRUPTED', id, 'it has no such reference to drop')
    end
    counts[id] = left
    if
        left == 0
        and (state.is_resigning or buckets.look_up_access(id) < (is_write and WRITE or READ))
    then
        buckets.announce()
    end
    return true
end

---Those of the buckets that calls are using.
---@param ids integer[]
---@param counts table<integer, integer> `buckets.reads` or `buckets.writes`.
---@return integer[]
function refs.held(ids, counts)
    local held = {}
    for _, id in ipairs(ids) do
        if (counts[id] or 0) > 0 then
            table.insert(held, id)
        end
    end
    return held
end

---Waits for the writes to locked buckets to end. Returns the buckets that still have some.
---@param ids integer[]
---@param deadline number
---@return integer[]
function refs.drain(ids, deadline)
    local held = refs.held(ids, buckets.writes)
    while held[1] and host.clock() < deadline do
        buckets.changed:wait(deadline - host.clock())
        held = refs.held(held, buckets.writes)
    end
    return held
end

---Like `drain`, for every bucket.
---@param deadline number
function refs.drain_all(deadline)
    local ids = {}
    for id in pairs(buckets.writes) do
        table.insert(ids, id)
    end
    refs.drain(ids, deadline)
end

return refs
