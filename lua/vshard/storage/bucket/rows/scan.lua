-- Walks the rows of one bucket in one space, through src/bindings/rows.rs.

local breathe = require('vshard.storage.bucket.breathe')
local consts = require('vshard.consts')
local msgpack = require('msgpack')
local native = require('vshard.native').rows
local shard_index = require('vshard.storage.bucket.rows.shard_index')

-- Chunks may leave this much garbage in Lua's heap before its collector is hurried.
local GARBAGE_KB = 16 * 1024

local scan = {
    CHUNK_ROWS = consts.BUCKET_CHUNK_SIZE,
    -- From 128 KB on, LuaJIT asks the kernel for fresh pages for each string.
    CHUNK_BYTES = 120 * 1024,
}

---Raises the failure of a function of the native module, or returns its results.
---@param result any
---@param detail any
---@param ... any
---@return any, any, any, any
function scan.must(result, detail, ...)
    if result == nil then
        error(detail or box.error.last(), 0)
    end
    return result, detail, ...
end

local least_heap = math.huge

---Lua's collector does the same work for an allocation of any size, so chunks would outrun it.
---@param bytes string
function scan.pay_for(bytes)
    local heap = collectgarbage('count')
    least_heap = math.min(least_heap, heap)
    if heap > least_heap + GARBAGE_KB and collectgarbage('step', math.floor(#bytes / 1024)) then
        least_heap = math.huge
    end
end

---@param space any
---@param id integer
---@return integer space_id, integer index_id, string? key As the native module takes them.
function scan.range(space, id)
    local index = shard_index.get(space)
    local key = shard_index.key(index, id)
    return space.id, index.id, key and msgpack.encode(key)
end

---A bitset's iterator crashes on a row that was deleted after it began, so it must not outlive a
---yield.
---@param index any
---@return boolean
function scan.can_pause(index)
    return index.type ~= 'BITSET'
end

---May yield, if `most` is more than a chunk or the space is vinyl.
---@param space_id integer
---@param index_id integer
---@param key? string
---@param most number Stop counting here.
---@return integer
function scan.count(space_id, index_id, key, most)
    if not key then
        return 0
    end
    local can_pause = scan.can_pause(box.space[space_id].index[index_id])
    local cursor, total = scan.must(native.open(space_id, index_id, key)), 0
    local ok, err = pcall(function()
        while true do
            local wanted = math.min(scan.CHUNK_ROWS, most - total)
            local count = scan.must(native.skip(cursor, wanted))
            total = total + count
            if count < wanted or total >= most then
                return
            elseif can_pause then
                breathe(count)
            end
        end
    end)
    native.close(cursor)
    if not ok then
        error(err, 0)
    end
    return total
end

---May yield.
---@param space any
---@param id integer
---@return any[] tuples
function scan.tuples(space, id)
    local index, tuples = shard_index.get(space), {}
    local key = shard_index.key(index, id)
    if not key or not scan.can_pause(index) then
        return key and index:select(key) or {}
    end
    for _, tuple in index:pairs(key) do
        tuples[#tuples + 1] = tuple
        breathe()
    end
    return tuples
end

return scan
