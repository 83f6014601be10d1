-- A storage's side of `map_callrw`: the commands that take a reference and run the function.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local invoke = require('vshard.storage.call.invoke')
local state = require('vshard.storage.state')
local turns = require('vshard.storage.turns')

local map = {}

---Our routers give options. They can take `false` for an answer, and can look for the master.
---@param id any
---@param timeout number
---@param opts? { may_wait: boolean }
---@return boolean
local function take(id, timeout, opts)
    if opts ~= nil and not state.is_master then
        error(state.not_master(), 0)
    end
    local may_wait = opts == nil or opts.may_wait == true
    local is_taken = turns.add_reference(id, timeout, may_wait)
    if not is_taken and may_wait then
        error(errors.timeout('buckets are moving'), 0)
    end
    return is_taken
end

---Those of the buckets that have left, and where to if that is known.
---@param ids integer[]
---@return { id: integer, dst: string?, status: string? }[]
local function moved(ids)
    local list = {}
    for _, id in ipairs(ids) do
        local record = buckets.get(id)
        if not record or record.status == 'sent' or record.status == 'garbage' then
            local last = record or buckets.deleted(id) or {}
            table.insert(
                list,
                { id = id, dst = last.destination, status = record and record.status }
            )
        end
    end
    return list
end

---@param id any
---@param timeout number
---@param opts? table
---@return integer|false bucket_count
function map.storage_ref(id, timeout, opts)
    return take(id, timeout, opts) and buckets.count()
end

---Keeps no reference if all the buckets have left.
---@param id any
---@param timeout number
---@param ids integer[]
---@param opts? table
---@return table|false
function map.storage_ref_make_with_buckets(id, timeout, ids, opts)
    local gone, version = moved(ids), buckets.version
    if #gone == #ids then
        return { moved = gone }
    elseif not take(id, timeout, opts) then
        return false
    end
    gone = version == buckets.version and gone or moved(ids)
    if #gone == #ids then
        turns.drop_reference(id)
    end
    return { moved = gone, is_done = #gone < #ids or nil }
end

---@param id any
---@param ids integer[]
---@return table
function map.storage_ref_check_with_buckets(id, ids)
    turns.check_reference(id)
    return { moved = moved(ids) }
end

---@param id any
---@return true
function map.storage_unref(id)
    turns.drop_reference(id)
    return true
end

---@param id any
---@param name string
---@param args? any[]
---@return true, any
function map.storage_map(id, name, args)
    local ok, result = turns.use_reference(id, invoke, name, args)
    if not ok then
        error(result, 0)
    elseif result == nil then
        return true
    end
    return true, result
end

return map
