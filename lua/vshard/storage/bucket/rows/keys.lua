-- A bucket's rows by their primary keys, for a live copy. Keys travel as MessagePack, one after
-- another.

local breathe = require('vshard.storage.bucket.breathe')
local msgpack = require('msgpack')
local native = require('vshard.native').rows
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local write = require('vshard.storage.bucket.rows.write')

local keys = {}

---@param space any
---@param bytes string Rows that were read under the present schema.
---@return string
function keys.of(space, bytes)
    return (scan.must(native.keys(space.id, bytes)))
end

---A key may belong to another bucket's row: at the source by now, at the destination all along.
---@param space any
---@param id integer
---@param bytes string
---@param enough number Bytes of rows.
---@return string[] rows, integer used_keys
local function find(space, id, bytes, enough)
    local key_of = shard_index.extractor(shard_index.get(space))
    local found, offset, used, size = {}, 0, 0, 0
    while offset < #bytes and size < enough do
        local row
        offset, row = scan.must(native.get(space.id, bytes, offset))
        used = used + 1
        if row and shard_index.bucket(key_of((msgpack.decode(row)))) == id then
            found[#found + 1], size = row, size + #row
        end
    end
    return found, used
end

---May yield.
---@param space_name string
---@param id integer
---@param bytes string
---@return vshard.Chunk|{ used: integer }
function keys.read(space_name, id, bytes)
    local space = schema.space(space_name)
    local found, used = find(space, id, bytes, scan.CHUNK_BYTES)
    breathe(used)
    return {
        space = space_name,
        bucket = id,
        count = #found,
        bytes = table.concat(found),
        must_follow = space.engine == 'vinyl',
        used = used,
    }
end

---@param space_name string
---@param id integer
---@param bytes string
function keys.erase(space_name, id, bytes)
    local space = schema.space(space_name)
    write.delete(space, id, function()
        return (find(space, id, bytes, math.huge))
    end)
end

return keys
