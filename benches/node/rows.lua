-- The rows of the space `kv`. A row follows from its id, so any instance can make or check it.

local fiber = require('fiber')
local msgpack = require('msgpack')
local stored = require('benches.node.stored')

local rows = {}

-- A prime, so that successive rows fall in buckets that are far apart.
local STRIDE = 7919
local TRANSACTION_ROWS = 1000

---@class bench.Data
---@field buckets integer
---@field rows integer those loaded before the run have ids from 1 to this
---@field bytes integer the size of a row's string
---@field empty_spaces? integer sharded spaces besides `kv`

---@param data bench.Data
---@param id integer
---@return integer
local function bucket_of(data, id)
    return id * STRIDE % data.buckets + 1
end

---@param data bench.Data
---@param id integer
---@return table
function rows.make(data, id)
    -- The id stands at both ends: LuaJIT hashes a string by a few of its bytes, and rows that
    -- differed elsewhere would slow down whoever decodes them.
    local digits = ('%010d'):format(id)
    local value = digits .. string.rep('.', data.bytes - 2 * #digits) .. digits
    return { id, bucket_of(data, id), value }
end

---Creates sharded spaces that stay empty.
---@param count integer
function rows.add_spaces(count)
    for i = 1, count do
        local format = { { 'id', 'unsigned' }, { 'bucket_id', 'unsigned' } }
        local space = box.schema.space.create('empty_' .. i, { format = format })
        space:create_index('pk')
        space:create_index('bucket_id', { parts = { 'bucket_id' }, unique = false })
    end
end

---The ids of this instance's active buckets, in order.
---@return integer[]
function rows.buckets()
    local ids = {}
    for _, bucket in box.space._bucket.index.status:pairs('active') do
        table.insert(ids, bucket[1])
    end
    table.sort(ids)
    return ids
end

---@param list integer[]
---@return table<integer, boolean>
local function set_of(list)
    local set = {}
    for _, item in ipairs(list) do
        set[item] = true
    end
    return set
end

---Inserts those of the rows `first` to `last` that fall in `buckets`.
---@param data bench.Data
---@param buckets integer[]
---@param first integer
---@param last integer
function rows.load(data, buckets, first, last)
    local wanted, space = set_of(buckets), box.space.kv.id
    for from = first, last, TRANSACTION_ROWS do
        box.begin()
        for id = from, math.min(from + TRANSACTION_ROWS - 1, last) do
            if wanted[bucket_of(data, id)] then
                local row = msgpack.encode(rows.make(data, id))
                stored.insert(space, row, #row)
            end
        end
        box.commit()
    end
end

---Raises unless every row here is intact, has an id up to `last` and lies in one of `buckets`.
---@param data bench.Data
---@param buckets integer[]
---@param last integer
---@param doubtful integer[] the ids of failed writes, which may be present and are not counted
---@return integer loaded how many rows are from before the run
---@return integer written how many are from its writes
function rows.verify(data, buckets, last, doubtful)
    local owned, uncounted = set_of(buckets), set_of(doubtful)
    local loaded, written = 0, 0
    for row in stored.rows(box.space.kv.index.pk) do
        local id = msgpack.decode(row)[1]
        local expected = rows.make(data, id)
        if id > last or row ~= msgpack.encode(expected) or not owned[expected[2]] then
            error(('row %d is damaged or stray'):format(id))
        end
        if id <= data.rows then
            loaded = loaded + 1
        elseif not uncounted[id] then
            written = written + 1
        end
        -- Replication heartbeats must go on.
        if (loaded + written) % TRANSACTION_ROWS == 0 then
            fiber.yield()
        end
    end
    return loaded, written
end

return rows
