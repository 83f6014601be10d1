-- `Host` on the sharded spaces.

local await_commits = require('vshard.storage.host.log').await_commits
local breathe = require('vshard.storage.bucket.breathe')
local codec = require('msgpack').new()
local consts = require('vshard.consts')
local keys = require('vshard.storage.bucket.rows.keys')
local late_writes = require('vshard.storage.bucket.late_writes')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local rows = require('vshard.storage.bucket.rows')
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local slices = require('vshard.storage.bucket.rows.slices')
local write = require('vshard.storage.bucket.rows.write')

local functions = {
    check_spaces = rows.check,
    size = rows.size,
    open_rows = rows.open,
    make_way = slices.make_way,
    store_rows = write.store,
    erase_keys = write.delete,
    open_eraser = rows.eraser,
    save_late_rows = late_writes.save,
    schema_mark = schema.mark,
    schema = require('vshard.storage.bucket.rows.description'),
}

---Gives the MessagePack of a list of `Space`, of src/storage/host/rows.rs.
functions.spaces = schema.remember(function(sharded)
    local spaces = {}
    for i, space in ipairs(sharded) do
        spaces[i] = {
            name = space.name,
            is_logged = box.cfg.wal_mode ~= 'none' and not space.temporary,
            is_on_disk = space.engine == 'vinyl',
            hides_writes = space.engine == 'vinyl' or box.cfg.memtx_use_mvcc_engine == true,
            has_receipts = receipt_spaces.includes(space),
        }
    end
    return codec.encode(spaces)
end)

---@return boolean
function functions.takes_single_rows()
    for _, group in ipairs(schema.groups()) do
        if group.has_keys or not scan.can_pause(shard_index.find(group[1])) then
            return false
        end
    end
    return true
end

---@param name string
---@return integer
function functions.slice_rows(name)
    return box.space[name] and slices.rows(consts.BUCKET_EVENT.RECV, box.space[name])
        or scan.CHUNK_ROWS
end

---@param reader vshard.RowReader
---@return vshard.Chunk?
function functions.read_rows(reader)
    return reader:next(await_commits)
end

---@param index { space: string, name: string? }
---@param ids integer[]
---@param bytes string
---@return vshard.Found[]|{ used: integer }
function functions.find_rows(index, ids, bytes)
    breathe(scan.CHUNK_ROWS)
    return keys.find(schema.space(index.space), index.name, ids, bytes, scan.CHUNK_BYTES)
end

---@param space string
---@param bytes string
---@param deleted string
---@return [integer, integer][]
function functions.match_deleted(space, bytes, deleted)
    return keys.match_deleted(schema.space(space), bytes, deleted)
end

---@param eraser vshard.Eraser
---@return { erased: vshard.Chunk?, is_done: boolean }
function functions.erase_rows(eraser)
    local is_done, erased = eraser:step()
    return { erased = erased, is_done = is_done }
end

return functions
