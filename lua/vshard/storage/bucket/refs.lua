-- References to buckets. A write reference keeps a bucket from being sent, and a read reference
-- keeps its rows from being deleted.

local buckets = require('vshard.storage.bucket.records')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local fiber = require('fiber')
local host = require('vshard.host')
local state = require('vshard.storage.state')
local traffic = require('vshard.storage.bucket.traffic')

local READ, WRITE = buckets.READ, buckets.WRITE

---@type table<integer, table<integer, true>> By bucket, the ids of the fibers that hold a write
---reference and serve no client.
local holders = require('vshard.reload').keep('storage.refs.holders', {})

local refs = {}

---Whether the running fiber holds a write reference, if it serves no client.
---@param id integer
---@return boolean
function refs.is_held(id)
    return holders[id] ~= nil and holders[id][fiber.id()] == true
end

---Holds a call while an instance that has just started compares its buckets with the others'.
---@return vshard.Error? refusal Present if it still serves nothing.
function refs.await_opening()
    if buckets.withholds_all then
        return (select(2, driver.finish(state.core:await_opening())))
    end
end

---Why a bucket takes no such call here, if it does not.
---@param id integer
---@param is_write boolean
---@return vshard.Error?
function refs.refusal(id, is_write)
    if not buckets.is_id(id) then
        return errors.new('WRONG_BUCKET', id, 'it is not here')
    elseif buckets.look_up_access(id) < (is_write and WRITE or READ) then
        return (select(2, state.core:refusal(id, is_write)))
    elseif is_write and not state.takes_writes then
        return (select(2, state.core:not_master()))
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

---A bucket that has left is locked for as long as earlier reads go on. Routers and crud follow the
---destination of either refusal.
---@param id integer
---@param refusal vshard.Error
---@return vshard.Error?
local function as_locked(id, refusal)
    if refusal.name == 'WRONG_BUCKET' and (buckets.reads[id] or 0) > 0 then
        local locked = errors.new('BUCKET_IS_LOCKED', id)
        locked.destination = refusal.destination
        return locked
    end
end

---@param id integer
---@param is_write boolean
---@return true?, vshard.Error?
function refs.take(id, is_write)
    id = check_id(id)
    refs.await_opening()
    if is_write and state.is_taking_over then
        driver.finish(state.core:await_take_over())
    end
    local refusal = refs.refusal(id, is_write)
    if refusal then
        return nil, not is_write and as_locked(id, refusal) or refusal
    end
    local counts = is_write and buckets.writes or buckets.reads
    counts[id] = (counts[id] or 0) + 1
    -- crud takes a reference of its own inside a routed call, which has been counted.
    if counts[id] == 1 or state.registered_call ~= (coroutine.running() or false) then
        local tally = is_write and traffic.writes or traffic.reads
        tally[id] = (tally[id] or 0) + 1
    end
    return true
end

---Like `take`, but waits out a transfer's hand-over. crud repeats a refused call once, wherever
---the refusal points, so that must be an owner that takes writes.
---@param id integer
---@param is_write boolean
---@return true?, vshard.Error?
function refs.take_patiently(id, is_write)
    id = check_id(id)
    local is_taken, refusal = refs.take(id, is_write)
    if refusal and buckets.is_id(id) then
        local is_over = driver.finish(state.core:await_hand_over(id))
        is_taken, refusal = refs.take(id, is_write)
        if refusal and not is_over then
            refusal.destination = nil
        end
    end
    if refusal then
        return nil, refusal
    elseif is_write and box.session.type() ~= 'binary' then
        holders[id] = holders[id] or {}
        holders[id][fiber.id()] = true
    end
    return is_taken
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
    if is_write and holders[id] then
        holders[id][fiber.id()] = nil
        holders[id] = left > 0 and holders[id] or nil
    end
    if
        left == 0
        and (state.is_draining or buckets.look_up_access(id) < (is_write and WRITE or READ))
    then
        state.core:note_buckets(true)
    end
    if not is_write and buckets.spoilt[id] then
        buckets.spoilt[id] = left > 0 or nil
        return nil, errors.new('WRONG_BUCKET', id, 'it has left during the read')
    end
    return true
end

return refs
