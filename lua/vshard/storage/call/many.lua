-- A batch of calls, from `callrw_many` or `callro_many`. Those to one bucket run one after another.
-- One fiber runs them all until a call yields; only then is another started, for other buckets.

local breathe = require('vshard.storage.bucket.breathe')
local buffer = require('buffer')
local errors = require('vshard.error')
local ffi = require('ffi')
local fiber = require('fiber')
local host = require('vshard.host')
local msgpack = require('msgpack')
local native = require('vshard.native')
local new_table = require('table.new')
local state = require('vshard.storage.state')
local storage_call = require('vshard.storage.call')

local box, NULL, is_tuple, session = box, box.NULL, box.tuple.is, box.session
local ONCE = require('vshard.cluster.link').ONCE
local can_pack, sends_tuples = msgpack.object ~= nil, box.tuple.format ~= nil

-- Under names of their own, since declarations are shared by the whole process.
ffi.cdef([[
    size_t vshard_row_size(struct tuple *) asm("box_tuple_bsize");
    ssize_t vshard_copy_row(struct tuple *, char *, size_t) asm("box_tuple_to_buf");
]])

local ARRAY_16, ARRAY_HEADER_SIZE = 0xdc, 3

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
---@field failures any[] As in the answer, like the next.
---@field packed_places integer[]
---@field packed_count integer
---@field bytes? any Those results, after room for the header of their array.
---@field fibers integer
---@field is_over boolean No more calls begin.
---@field is_answered boolean
---@field crash? any
---@field idle? vshard.Cond

---What a storage answers to a batch. A call is known by its place in the request.
---@class vshard.BatchAnswer
---@field values any[] Null for a call that failed, or whose result is in `packed`.
---@field failures any[] A place, its error, and whether the call was refused; and so on.
---@field packed? any[] Results, in the order of `packed_places`.
---@field packed_places integer[]

---A copy that no later call can change. Raises an error if the value cannot be sent, which would
---otherwise fail the whole reply.
---@param value any
---@return any
local function snapshot(value)
    local bytes = msgpack.encode(value)
    -- Only the reply's own encoder keeps the formats of tuples.
    ---@diagnostic disable-next-line: undefined-field
    return sends_tuples and table.deepcopy(value) or (msgpack.decode(bytes))
end

---Where a reply can hold what is already encoded: encodes a result at once, and leaves no garbage.
---@param batch vshard.StorageBatch
---@param place integer
---@param value any
---@param is_row boolean
---@return boolean ok, any err
local function pack(batch, place, value, is_row)
    local bytes = batch.bytes
    if not bytes then
        bytes = buffer.ibuf()
        batch.bytes = bytes
        bytes:alloc(ARRAY_HEADER_SIZE)
    end
    if is_row then
        local size = tonumber(ffi.C.vshard_row_size(value))
        ffi.C.vshard_copy_row(value, bytes:alloc(size), size)
    else
        local before = bytes:size()
        local ok, err = pcall(msgpack.encode, value, bytes)
        if not ok then
            bytes.wpos = bytes.rpos + before
            return false, err
        end
    end
    batch.packed_count = batch.packed_count + 1
    batch.packed_places[batch.packed_count], batch.values[place] = place, NULL
    return true
end

---@param batch vshard.StorageBatch
---@return any object
local function packed_results(batch)
    local bytes, count = batch.bytes, batch.packed_count
    local header = string.char(ARRAY_16, math.floor(count / 256), count % 256)
    ffi.copy(bytes.rpos, header, ARRAY_HEADER_SIZE)
    local object = msgpack.object_from_raw(bytes.rpos, bytes:size())
    bytes:recycle()
    return object
end

---@param batch vshard.StorageBatch
---@param place integer
---@param value any
---@return boolean ok, any err
local function keep(batch, place, value)
    local kind = type(value)
    if kind == 'nil' then
        value = NULL
    elseif kind ~= 'number' and kind ~= 'string' and kind ~= 'boolean' then
        local is_row = kind == 'cdata' and is_tuple(value)
        if can_pack and (is_row or not (sends_tuples and native.may_hold_tuple(value))) then
            return pack(batch, place, value, is_row)
        elseif not is_row then
            local ok, copy = pcall(snapshot, value)
            if not ok then
                return false, copy
            end
            value = copy
        end
    end
    batch.values[place] = value
    return true
end

---The error of a function that has returned `nil, err`.
---@param err any
---@return any
local function returned_error(err)
    local _, copy = pcall(snapshot, host.is_box_error(err) and errors.make(err) or err)
    return host.is_box_error(copy) and errors.make(copy) or copy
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
    if calls[last - 1] == ONCE and type(calls[last]) == 'table' then
        calls[last][6] = batch.following[place] ~= nil
    end
    local has_returned, ok, first, second =
        pcall(storage_call, calls[last - 2], batch.mode, calls[last - 1], calls[last], true)
    if box.is_in_txn() then
        box.rollback()
        ok, first = false, errors.make(box.error.new(box.error.FUNCTION_TX_ACTIVE))
    end
    if batch.is_answered then
        return nil
    elseif not has_returned then
        return errors.make(ok)
    elseif ok == nil then
        return first
    elseif not ok then
        fail(batch, place, first, false)
    elseif type(second) ~= 'nil' and first == nil and second ~= nil then
        fail(batch, place, returned_error(second), false)
    else
        local is_kept, err = keep(batch, place, first)
        if not is_kept then
            fail(batch, place, errors.make(err), false)
        end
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
    local count, buckets = #calls / 3, 0
    local firsts, following, lasts = new_table(count, 0), {}, new_table(0, count)
    for place = 1, count do
        local bucket = calls[place * 3 - 2]
        if lasts[bucket] then
            following[lasts[bucket]] = place
        else
            buckets = buckets + 1
            firsts[buckets] = place
        end
        lasts[bucket] = place
    end
    return firsts, following
end

---It answers at the timeout with what it has, so that a call that hangs fails no other.
---@param is_write boolean
---@param timeout number
---@param calls any[]
---@return vshard.BatchAnswer?, any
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
        values = new_table(count, 0),
        failures = {},
        packed_places = {},
        packed_count = 0,
        fibers = 0,
        is_over = false,
        is_answered = false,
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
    local values, unfinished = batch.values, batch.crash
    batch.is_over, batch.is_answered = true, true
    for place = 1, count do
        if type(values[place]) == 'nil' then
            unfinished = unfinished or errors.timeout('the call had not ended on the storage')
            fail(batch, place, unfinished, false)
        end
    end
    return {
        values = values,
        failures = batch.failures,
        packed = batch.bytes and packed_results(batch),
        packed_places = batch.packed_places,
    }
end
