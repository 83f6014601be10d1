-- `Host` on the sizes of buckets, and on memtx's memory.

local breathe = require('vshard.storage.bucket.breathe')
local buckets = require('vshard.storage.bucket.records')
local clock = require('clock')
local fiber = require('fiber')
local msgpack = require('msgpack')
local native = require('vshard.native')
local rows = require('vshard.storage.bucket.rows')
local scan = require('vshard.storage.bucket.rows.scan')
local shard_index = require('vshard.storage.bucket.rows.shard_index')

-- In the background, rows are read for so many seconds, and then calls have the thread for so many.
local SLICE, PAUSE = 0.001, 0.002
local STRIDE = 250

-- What memtx takes beyond a row's bytes: a header, a size class's rounding, an entry in each index.
local ROW_BYTES, ROUNDING, ENTRY_BYTES = 24, 1.05, 24
-- Memtx takes whole slabs, each for rows or for indexes alone. So it may refuse a write with one
-- slab nearly empty, and what is short of a slab it never uses. Both count as used.
local SLAB_BYTES = 16 * 1024 * 1024

---@alias vshard.Size { rows: integer, bytes: integer, memory: integer }

local slice_end = 0

local function make_way()
    if clock.monotonic() > slice_end then
        fiber.sleep(PAUSE)
        slice_end = clock.monotonic() + SLICE
    end
end

---@param cursor integer
---@param pause? fun(count: integer)
---@return integer count, integer bytes
local function walk(cursor, pause)
    local count, bytes = 0, 0
    repeat
        local more, size = scan.must(native.rows.weigh(cursor, STRIDE))
        count, bytes = count + more, bytes + size
        if pause and more == STRIDE then
            pause(more)
        end
    until more < STRIDE
    return count, bytes
end

---@param space any
---@param ids integer[]
---@param sizes vshard.Size[] To which the space's part is added.
---@param pause fun(count: integer)
local function weigh_in(space, ids, sizes, pause)
    local index, overhead = shard_index.get(space), ROW_BYTES
    for key in pairs(space.index) do
        overhead = overhead + (type(key) == 'number' and ENTRY_BYTES or 0)
    end
    for position, id in ipairs(ids) do
        local key, size = shard_index.key(index, id), sizes[position]
        if key then
            local cursor = scan.must(native.rows.open(space.id, index.id, msgpack.encode(key)))
            local ok, count, bytes = pcall(walk, cursor, scan.can_pause(index) and pause or nil)
            native.rows.close(cursor)
            if not ok then
                error(count, 0)
            end
            size.rows, size.bytes = size.rows + count, size.bytes + bytes
            if space.engine == 'memtx' then
                size.memory = size.memory + math.ceil(bytes * ROUNDING) + count * overhead
            end
            pause(count % STRIDE)
        end
    end
end

local functions = {}

---@param ids integer[]
---@param what 'everything'|'memory'
---@return vshard.Size[]
function functions.weigh(ids, what)
    local sizes = {}
    for position in ipairs(ids) do
        sizes[position] = { rows = 0, bytes = 0, memory = 0 }
    end
    if what == 'everything' then
        make_way()
    end
    for _, space in ipairs(rows.usable_spaces()) do
        if what == 'everything' then
            weigh_in(space, ids, sizes, make_way)
        elseif space.engine == 'memtx' then
            weigh_in(space, ids, sizes, breathe)
        end
    end
    return sizes
end

---@param after integer
---@param most integer
---@return integer[]
function functions.list_served(after, most)
    local space, ids = buckets.space(), {}
    if space then
        for _, tuple in space:pairs(after, { iterator = 'GT' }) do
            if #ids == most or not buckets.is_id(tuple[1]) then
                break
            end
            ids[#ids + 1] = (native.statuses[tuple[2]] or {}).is_readable and tuple[1] or nil
        end
    end
    return ids
end

---What memtx cannot give to a row of any size.
---@param slabs table<string, any> From `box.slab.info`.
---@return integer
local function taken(slabs)
    local quota = tonumber(slabs.quota_used) --[[@as integer]]
    -- Rows are then outside the arena, and cannot have the slabs that indexes have given back.
    if box.cfg.memtx_allocator == 'system' then
        return quota
    end
    -- A slab of rows serves one size alone, so its holes count. Huge rows are outside the arena.
    local indexes = tonumber(slabs.arena_used) - tonumber(slabs.items_used)
    return tonumber(slabs.items_size) + indexes + math.max(quota - tonumber(slabs.arena_size), 0)
end

---@return { used: integer, limit: integer }
function functions.memory()
    local slabs = box.slab.info()
    local limit = tonumber(slabs.quota_size) --[[@as integer]]
    local used = taken(slabs) + SLAB_BYTES + limit % SLAB_BYTES
    return { used = math.min(used, limit), limit = limit }
end

---Tarantool's own count, which costs nothing. For vinyl it includes rows that were overwritten.
---@return integer
function functions.total_bytes()
    local total = 0
    for _, space in ipairs(rows.spaces()) do
        total = total + tonumber(space:bsize())
    end
    return total
end

return functions
