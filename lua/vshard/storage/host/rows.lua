-- `Host` on the sharded spaces.

local rows = require('vshard.storage.bucket.rows')

local functions = {
    size = rows.size,
    count_rows = rows.count,
    open_rows = rows.open,
    store_rows = rows.insert,
    open_eraser = rows.eraser,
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
