-- A batch of calls, from `callrw_many` or `callro_many`. Those to one bucket run one after another.
-- One fiber runs them all until a call yields; only then is another started, for other buckets.

local breathe = require('vshard.storage.bucket.breathe')
local errors = require('vshard.error')
local fiber = require('fiber')
local host = require('vshard.host')
local msgpack = require('msgpack')
local native = require('vshard.native')
local state = require('vshard.storage.state')
local storage_call = require('vshard.storage.call')

local box, NULL, is_tuple, session = box, box.NULL, box.tuple.is, box.session
local sends_tuples = box.tuple.format ~= nil

-- Enough writes to share a flush of the log, and few enough stacks to stay in the fibers' pool.
local MOST_FIBERS = 128
-- For `breathe`, a call counts as so many rows, and a new fiber as so many.
local CALL_WEIGHT, FIBER_WEIGHT = 32, 1000

---@class vshard.StorageBatch
---@field calls any[] For each call in turn: its bucket, its function and its arguments.
---@field mode 'read'|'write'
---@field firsts integer[] The place of the first call to each bucket.
---@field following table<integer, integer> By place: that of the next call to the same bucket.
---@field taken integer How many of `firsts` a fiber has begun.
---@field values any[] By place; absent until the call has ended.
---@field failures any[] A place, its error, and whether the call was refused; and so on.
---@field fibers integer
---@field is_over boolean
---@field crash? any
---@field idle? vshard.Cond

---A result as it is now, since a later call may change it. Raises an error if it cannot be sent,
---which would otherwise fail the whole reply.
---@param value any
---@return any
local function snapshot(value)
    if not msgpack.object then
        return (msgpack.decode(msgpack.encode(value)))
    elseif sends_tuples and native.may_hold_tuple(value) then
        -- Only the reply's own encoder keeps the formats of tuples.
        msgpack.encode(value)
        return table.deepcopy(value)
    end
    return msgpack.object(value)
end

---@param value any
---@return boolean ok, any value_or_error
local function keep(value)
    local kind = type(value)
    if kind == 'number' or kind == 'string' or kind == 'boolean' or is_tuple(value) then
        return true, value
    elseif value == nil then
        return true, NULL
    end
    local ok, kept = pcall(snapshot, value)
    return ok, ok and kept or errors.make(kept)
end

---@param batch vshard.StorageBatch
---@param place integer
---@param err any
---@param is_refused boolean
local function fail(batch, place, err, is_refused)
    local failures, count = batch.failures, #batch.failures
    failures[count + 1], failures[count + 2], failures[count + 3] = place, err, is_refused
    batch.values[place] = NULL
end

---@param batch vshard.StorageBatch
---@param place integer
---@return any refusal
local function run(batch, place)
    local calls, last = batch.calls, place * 3
    local has_returned, ok, first, second =
        pcall(storage_call, calls[last - 2], batch.mode, calls[last - 1], calls[last])
    if not has_returned then
        return errors.make(ok)
    elseif ok == nil then
        return first
    elseif box.is_in_txn() then
        box.rollback()
        ok, first = false, errors.make(box.error.new(box.error.FUNCTION_TX_ACTIVE))
    elseif ok and first == nil and second ~= nil then
        ok, first = false, select(2, keep(second))
    elseif ok then
        ok, first = keep(first)
    end
    if ok then
        batch.values[place] = first
    else
        fail(batch, place, first, false)
    end
end

---@param batch vshard.StorageBatch
local function work(batch)
    local firsts, following = batch.firsts, batch.following
    local place, refusal
    while not batch.is_over do
        if not place then
            place, refusal = firsts[batch.taken + 1], nil
            if not place then
                return
            end
            batch.taken = batch.taken + 1
        end
        -- The router sends a refused call again, so those after it must not overtake it.
        refusal = refusal or run(batch, place)
        if refusal then
            fail(batch, place, refusal, true)
        end
        place = following[place]
        breathe(CALL_WEIGHT)
    end
end

---A new fiber belongs to admin. Functions must see the users that they see in a single call.
---@param batch vshard.StorageBatch
---@param user integer
---@param effective_user integer
local function work_as(batch, user, effective_user)
    local ok, err = pcall(session.su, user)
    if ok then
        ok, err = pcall(session.su, effective_user, work, batch)
    end
    if not ok then
        batch.is_over, batch.crash = true, errors.make(err)
    end
    batch.fibers = batch.fibers - 1
    if batch.idle and batch.fibers == 0 then
        batch.idle:signal()
    end
end

---@param calls any[]
---@return integer[] firsts, table<integer, integer> following
local function by_bucket(calls)
    local firsts, following, lasts = {}, {}, {}
    for place = 1, #calls / 3 do
        local bucket = calls[place * 3 - 2]
        if lasts[bucket] then
            following[lasts[bucket]] = place
        else
            firsts[#firsts + 1] = place
        end
        lasts[bucket] = place
    end
    return firsts, following
end

---Returns the calls' first values, and the failures. It answers at the timeout with what it has, so
---that a call that hangs fails no other.
---@param is_write boolean
---@param timeout number
---@param calls any[]
---@return any[]? values, any failures_or_error
return function(is_write, timeout, calls)
    local count = type(calls) == 'table' and #calls / 3
    if type(timeout) ~= 'number' or not count or count % 1 ~= 0 then
        error("Usage: _call('call_many', is_write, timeout, calls)", 0)
    elseif count > native.CALLS_IN_BATCH then
        error(('A batch is limited to %d calls'):format(native.CALLS_IN_BATCH), 0)
    elseif is_write and not state.is_master then
        return state.core:not_master()
    end
    local firsts, following = by_bucket(calls)
    ---@type vshard.StorageBatch
    local batch = {
        calls = calls,
        mode = is_write and 'write' or 'read',
        firsts = firsts,
        following = following,
        taken = 0,
        values = host.new_array(count),
        failures = {},
        fibers = 0,
        is_over = false,
    }
    local deadline = fiber.clock() + timeout
    while batch.taken < #firsts and batch.fibers < MOST_FIBERS and not batch.is_over do
        batch.fibers = batch.fibers + 1
        fiber.create(work_as, batch, session.uid(), session.euid())
        if batch.fibers > 0 then
            breathe(FIBER_WEIGHT)
            batch.is_over = batch.is_over or fiber.clock() >= deadline
        end
    end
    while batch.fibers > 0 and fiber.clock() < deadline do
        batch.idle = batch.idle or fiber.cond()
        batch.idle:wait(deadline - fiber.clock())
        fiber.testcancel()
    end
    local values, failures, unfinished = batch.values, batch.failures, batch.crash
    batch.is_over = true
    for place = 1, count do
        if type(values[place]) == 'nil' then
            unfinished = unfinished or errors.timeout('the call had not ended on the storage')
            fail(batch, place, unfinished, false)
        end
    end
    -- A call that ends later must not touch the reply.
    batch.values, batch.failures = {}, {}
    return values, failures
end
