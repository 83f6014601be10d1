-- The crud package, unmodified, on the space `kv`: sets it up, and makes the callers' calls.

local crud = require('crud')

local OPTIONS = { timeout = 30 }

local node = {}

function node.start_storage()
    crud.init_storage({ async = false })
end

function node.start_router()
    crud.init_router()
end

---@param work bench.CallWork
---@return bench.Caller
function node.replace(work)
    local value = string.rep('x', work.bytes)
    return function(number)
        local id = number % work.rows + 1
        local result, err = crud.replace('kv', { id, box.NULL, value }, OPTIONS)
        return result and result.rows[1][1] == id, err
    end
end

---@param work bench.CallWork
local function fill(work)
    local replace = node.replace(work)
    for number = 1, work.rows do
        assert(replace(number))
    end
end

---@param work bench.CallWork
---@return bench.Caller
function node.select(work)
    fill(work)
    local options = { timeout = 30, first = 10 }
    return function(number)
        local id = number % (work.rows - 10) + 1
        local result, err = crud.select('kv', { { '>=', 'id', id } }, options)
        return result and #result.rows == 10 and result.rows[10][1] == id + 9, err
    end
end

---@param work bench.CallWork
---@return bench.Caller
function node.count(work)
    fill(work)
    local options = { timeout = 30, fullscan = true }
    return function()
        local count, err = crud.count('kv', { { '<=', 'id', 100 } }, options)
        return count == 100, err
    end
end

---@param work bench.CallWork
---@return bench.Caller
function node.get(work)
    fill(work)
    return function(number)
        local id = number % work.rows + 1
        local result, err = crud.get('kv', id, OPTIONS)
        return result and result.rows[1][1] == id and #result.rows[1][3] == work.bytes, err
    end
end

return node
