-- `Host` on the sharded spaces.

local changes = require('vshard.storage.bucket.rows.changes')
local keys = require('vshard.storage.bucket.rows.keys')
local rows = require('vshard.storage.bucket.rows')
local schema = require('vshard.storage.bucket.rows.schema')

local functions = {
    size = rows.size,
    count_rows = rows.count,
    open_rows = rows.open,
    store_rows = rows.insert,
    open_eraser = rows.eraser,
    watch = changes.watch,
    watch_writes = changes.watch_writes,
    has_open_transactions = changes.has_open_transactions,
    schema_mark = schema.mark,
    read_keys = keys.read,
    erase_keys = keys.erase,
}

---@return string[]
function functions.spaces()
    local names = {}
    for i, space in ipairs(rows.spaces()) do
        names[i] = space.name
    end
    return names
end

---@param names string[]
---@return boolean ok, any err
function functions.check_spaces(names)
    return pcall(rows.check, names)
end

---@param space_name string
---@param bytes string
---@return boolean ok, any keys_or_error
function functions.keys_of(space_name, bytes)
    return pcall(keys.of, box.space[space_name], bytes)
end

---@param reader vshard.RowReader
---@return vshard.Chunk?
function functions.read_rows(reader)
    return reader:next()
end

---@param eraser vshard.Eraser
---@return boolean is_done
function functions.erase_rows(eraser)
    return eraser:step()
end

return functions
