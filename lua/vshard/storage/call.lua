-- `vshard.storage.call`: runs a user's function under a reference to its bucket. The usual call
-- takes and drops its reference here; anything else is left to `refs.lua`.

local buckets = require('vshard.storage.buckets')
local errors = require('vshard.error')
local refs = require('vshard.storage.refs')
local state = require('vshard.storage.state')

local access, reads, writes = buckets.access, buckets.reads, buckets.writes
local READ, WRITE = buckets.READ, buckets.WRITE
local find_function = (package.loaded['box.internal'] or box.internal).call_loadproc
local box, pcall, type, unpack = box, pcall, type, unpack

-- Where a tuple can travel with its format, callers still expect a plain array.
local is_tuple = box.tuple.format and box.tuple.is
local NO_ARGS = {}

---@param value any
---@return any
local function plain(value)
    return type(value) == 'cdata' and is_tuple(value) and value:totable() or value
end

---Like `pcall`, for a function's name. The error is ready to be returned.
---@param name any
---@param args any
---@return boolean, any, any, any
local function invoke(name, args)
    if args == nil then
        args = NO_ARGS
    elseif type(args) ~= 'table' and not box.tuple.is(args) then
        return false, errors.make("the function's arguments must be an array")
    elseif type(args) ~= 'table' then
        args = args:totable()
    end
    local stored = type(name) == 'string' and box.func[name]
    local ok, first, second, third
    if stored then
        ok, first, second, third = pcall(stored.call, stored, args)
    else
        local is_found, func, object = pcall(find_function, tostring(name))
        if not is_found then
            return false, errors.make(func)
        elseif object ~= nil then
            ok, first, second, third = pcall(func, object, unpack(args))
        else
            ok, first, second, third = pcall(func, unpack(args))
        end
    end
    if not ok then
        box.rollback()
        -- Tarantool 3 keeps the original error in the field `details`.
        return false, errors.make(box.error.new(box.error.PROC_LUA, first))
    elseif is_tuple then
        return true, plain(first), plain(second), plain(third)
    end
    return true, first, second, third
end

---Returns true and up to three results; `false, err` if the function failed; `nil, err` if it
---was refused.
---@param id integer
---@param mode 'read'|'write'
---@param name string
---@param args? any[]
---@return boolean?, any, any, any
local function call(id, mode, name, args)
    local counts = reads
    local allowed
    if mode == 'write' then
        counts = writes
        allowed = access[id] == WRITE and state.is_master and not state.is_resigning
    else
        allowed = mode == 'read' and (access[id] or 0) >= READ
    end
    if allowed and state.is_enabled and state.is_configured then
        counts[id] = (counts[id] or 0) + 1
    else
        state.check_open()
        local is_taken, refusal = refs.take(id, refs.is_write(mode))
        if not is_taken then
            return nil, refusal
        end
    end

    local ok, first, second, third = invoke(name, args)

    local count = counts[id]
    if count and count > 0 and access[id] == WRITE and not state.is_resigning then
        counts[id] = count - 1
    else
        local is_dropped, err = refs.drop(id, counts == writes)
        if not is_dropped then
            ---@cast err vshard.Error
            err.prev = not ok and first or nil
            return nil, err
        end
    end
    if third ~= nil then
        return ok, first, second, third
    elseif second ~= nil then
        return ok, first, second
    elseif first ~= nil then
        return ok, first
    end
    return ok
end

return { call = call, invoke = invoke }
