-- A bucket's rows in the sharded spaces: all that the rest of the storage knows of schemas. Rows
-- are read and written as the MessagePack that they are stored as, a bounded chunk at a time.

local Eraser = require('vshard.storage.bucket.rows.eraser')
local Reader = require('vshard.storage.bucket.rows.reader')
local breathe = require('vshard.storage.bucket.breathe')
local errors = require('vshard.error')
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local strays = require('vshard.storage.bucket.rows.strays')
local synchro = require('vshard.storage.bucket.rows.synchro')
local write = require('vshard.storage.bucket.rows.write')

local rows = {}

rows.on_bucket_event = write.on_bucket_event
rows.spaces = schema.spaces
rows.usable_spaces = schema.usable_spaces
rows.strays = strays
rows.select = scan.tuples
rows.eraser = Eraser.new

---Raises an error if no bucket may be sent, received or collected here. Does not yield.
---@param names? (string|integer)[] Spaces that must be here, and sharded.
function rows.check(names)
    local spaces = schema.spaces()
    for _, space in ipairs(spaces) do
        shard_index.get(space)
    end
    for _, name in ipairs(names or {}) do
        schema.space(name)
    end
    synchro.check(spaces)
end

---@return string? reason Why `check` would raise an error.
function rows.obstacle()
    ---@type boolean, any
    local ok, err = pcall(rows.check)
    return not ok and (errors.name_of(err) and err.reason or errors.describe(err)) or nil
end

---@param ids integer[]
---@param names? string[] Only the groups of spaces that have one of these; by default, all.
---@return vshard.RowReader
function rows.open(ids, names)
    local groups = {}
    for _, group in ipairs(schema.groups()) do
        local is_wanted = not names
        for _, name in ipairs(names or {}) do
            for _, space in ipairs(group) do
                is_wanted = is_wanted or space.name == name
            end
        end
        groups[#groups + 1] = is_wanted and group or nil
    end
    return Reader.new(groups, ids)
end

---May yield.
---@param space_name string|integer
---@param id integer
---@param most number Stop counting here.
---@return integer
local function count_rows(space_name, id, most)
    local space_id, index_id, key = scan.range(schema.space(space_name), id)
    local count = scan.count(space_id, index_id, key, most)
    breathe(count)
    return count
end

---The buckets' rows in all spaces. The list ends with the bucket that takes the total beyond
---`most`, which is counted no further. May yield.
---@param ids integer[]
---@param most number
---@return integer[]
function rows.size(ids, most)
    local spaces, sizes, total = schema.spaces(), {}, 0
    for position, id in ipairs(ids) do
        local before = total
        for _, space in ipairs(spaces) do
            total = total + count_rows(space.id, id, most + 1 - total)
        end
        sizes[position] = total - before
        if total > most then
            break
        end
    end
    return sizes
end

return rows
