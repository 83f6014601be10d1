-- A bucket's rows in the sharded spaces. They are read and written as the MessagePack that they
-- are stored as, a bounded chunk at a time: see src/bindings/rows.rs.

local atomic = require('vshard.storage.bucket.atomic')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local msgpack = require('msgpack')
local native = require('vshard.native').rows
local state = require('vshard.storage.state')
local trigger = require('internal.trigger')

-- A chunk is one transaction, which holds up every other call while it is applied.
local CHUNK_ROWS = consts.BUCKET_CHUNK_SIZE
-- From 128 KB on, LuaJIT asks the kernel for fresh pages for each string.
local CHUNK_BYTES = 120 * 1024
-- Chunks may leave this much garbage in Lua's heap before its collector is hurried.
local GARBAGE_KB = 16 * 1024
-- A rejected row is shown in the error unless it is larger than this.
local SHOWN_BYTES = 4096

local IS_BUCKET_TYPE = { unsigned = true, integer = true, number = true }

local rows = require('vshard.reload').keep('storage.rows', {
    on_bucket_event = trigger.new('on_bucket_event'),
    -- Transactions of a transfer or of the collector that have not ended.
    writing = 0,
})

---@param result any What a function of the native module returned.
---@param ... any
---@return any, any
local function must(result, ...)
    if result == nil then
        error(box.error.last() or 'the rows of a bucket could not be read', 0)
    end
    return result, ...
end

local least_heap = math.huge

---Lua's collector does the same work for an allocation of any size, so chunks would outrun it.
---@param chunk string
local function pay_for(chunk)
    local heap = collectgarbage('count')
    least_heap = math.min(least_heap, heap)
    if heap > least_heap + GARBAGE_KB and collectgarbage('step', math.floor(#chunk / 1024)) then
        least_heap = math.huge
    end
end

---@param space any
---@return any index Nil if the space is not sharded.
local function shard_index(space)
    local is_users = space.id > box.schema.SYSTEM_ID_MAX and space.name ~= '_bucket'
    local index = is_users and space.index[state.config.options.shard_index]
    return index and IS_BUCKET_TYPE[index.parts[1].type] and index or nil
end

---@param space any
---@return integer
local function index_id(space)
    local index = shard_index(space)
    return index and index.id or error(('space %s is not sharded here'):format(space.name), 0)
end

---The sharded spaces in the order of their ids, so that a foreign key's target comes first.
---@return any[]
function rows.spaces()
    local spaces = {}
    for key, space in pairs(box.space) do
        if type(key) == 'number' and shard_index(space) then
            table.insert(spaces, space)
        end
    end
    table.sort(spaces, function(a, b)
        return a.id < b.id
    end)
    return spaces
end

---Raises an error unless there is such a space, and it is sharded.
---@param name string|integer
---@return any
function rows.space(name)
    local space = box.space[name] or box.error(box.error.NO_SUCH_SPACE, tostring(name))
    index_id(space)
    return space
end

---@param space any
---@param id integer
---@param most? integer Stop counting here.
---@return integer
function rows.count(space, id, most)
    if most then
        return (must(native.count(space.id, index_id(space), id, most)))
    end
    return space.index[index_id(space)]:count(id)
end

---@param space any
---@param id integer
---@return any[] tuples
function rows.select(space, id)
    return space.index[index_id(space)]:select(id)
end

---Gives each chunk of a bucket's rows in one space to `take`, which may yield.
---@param space any
---@param id integer
---@param take fun(chunk: string, count: integer)
function rows.read(space, id, take)
    local cursor = must(native.open(space.id, index_id(space), id))
    local ok, err = pcall(function()
        repeat
            local chunk, count = must(native.read(cursor, CHUNK_ROWS, CHUNK_BYTES))
            if count > 0 then
                take(chunk, count)
                pay_for(chunk)
            end
        until count < CHUNK_ROWS and #chunk < CHUNK_BYTES
    end)
    native.close(cursor)
    if not ok then
        error(err, 0)
    end
end

---Runs `job` in a transaction that begins with the user's triggers.
---@param event string
---@param space any
---@param id integer
---@param job fun(): any
---@return any
local function transact(event, space, id, job)
    rows.writing = rows.writing + 1
    local ok, result = pcall(atomic, function()
        rows.on_bucket_event:run(event, id, { spaces = { space.name } })
        return job()
    end)
    rows.writing = rows.writing - 1
    if not ok then
        error(result, 0)
    end
    return result
end

---Inserts a chunk in one transaction.
---@param space any
---@param id integer
---@param chunk string
---@return integer count
function rows.insert(space, id, chunk)
    pay_for(chunk)
    return transact(consts.BUCKET_EVENT.RECV, space, id, function()
        local count, rejected = must(native.insert(space.id, chunk))
        if rejected == '' then
            error('what arrived for a bucket is not rows', 0)
        elseif rejected then
            local reason = errors.make(box.error.last())
            local row = #rejected <= SHOWN_BYTES and msgpack.decode(rejected) or nil
            error(errors.new('BUCKET_RECV_DATA_ERROR', id, space.name, row, reason), 0)
        end
        return count
    end)
end

---Deletes a bucket's rows, a chunk at a time. `check` runs before each. It may yield, and raises an
---error if that must stop.
---@param id integer
---@param spaces any[] From `rows.spaces`.
---@param check fun()
function rows.delete(id, spaces, check)
    for i = #spaces, 1, -1 do
        local space = spaces[i]
        local is_done = rows.count(space, id, 1) == 0
        while not is_done do
            check()
            is_done = transact(consts.BUCKET_EVENT.GC, space, id, function()
                return must(native.delete(space.id, index_id(space), id, CHUNK_ROWS)) < CHUNK_ROWS
            end)
        end
    end
end

return rows
