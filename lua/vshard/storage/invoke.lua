-- Runs a user's function by its name, as a call over the network would.
--
-- Tarantool gives each request a new Lua stack of 40 slots, and growing it makes more garbage
-- than all else in a small call. So the usual call keeps its frames small, and enters no C
-- function, each of which asks for 20 free slots.

local errors = require('vshard.error')
local fiber = require('fiber')
local lookup = require('vshard.storage.lookup')
local private = require('vshard.host.private')

local find_function, is_box_error = private.find_function, private.is_box_error
local follow_path, is_only_registered = lookup.follow_path, lookup.is_only_registered
local box, pcall, type = box, pcall, type

-- Where a tuple can travel with its format, callers still expect a plain array.
local is_tuple = box.tuple.format and box.tuple.is
local NO_ARGS = {}

---@param value any
---@return any
local function plain(value)
    return type(value) == 'cdata' and is_tuple(value) and value:totable() or value
end

---@param name any
---@param raised any
---@return vshard.Error
local function failure(name, raised)
    box.rollback()
    if type(name) == 'string' and box.func[name] and not is_box_error(raised) then
        -- A stored function's error is converted by Tarantool, as a joined fiber's is.
        local thrower = fiber.new(error, raised, 0)
        thrower:set_joinable(true)
        raised = select(2, thrower:join())
    end
    -- Tarantool 3 keeps the original error in the field `details`. Printing it may fail too.
    local ok, err = pcall(box.error.new, box.error.PROC_LUA, raised)
    return errors.make(ok and err or 'the function raised an error that cannot be printed')
end

---@param name any
---@param keeps_tuples any
---@param ok boolean
---@return boolean, any, any, any
local function finish(name, keeps_tuples, ok, first, second, third)
    if not ok then
        return false, failure(name, first)
    elseif is_tuple and keeps_tuples ~= true then
        return true, plain(first), plain(second), plain(third)
    end
    return true, first, second, third
end

---Runs under `pcall`, because `unpack` raises an error for a long list.
---@param func function
---@param object any Present if `func` is its method.
---@param args any[]
---@return any ...
local function apply(func, object, args)
    if object ~= nil then
        return func(object, unpack(args))
    end
    return func(unpack(args))
end

---@param name any
---@param args any
---@param keeps_tuples any
---@return boolean, any, any, any
local function invoke_generally(name, args, keeps_tuples)
    if args == nil then
        args = NO_ARGS
    elseif box.tuple.is(args) then
        args = args:totable()
    elseif type(args) ~= 'table' then
        return false, errors.make("the function's arguments must be an array")
    end
    local stored = type(name) == 'string' and box.func[name]
    if stored and not is_only_registered(stored) then
        return finish(name, keeps_tuples, pcall(stored.call, stored, args))
    end
    local is_found, func, object = pcall(find_function, tostring(name))
    if not is_found then
        return false, errors.make(func)
    end
    lookup.remember_path(name)
    return finish(name, keeps_tuples, pcall(apply, func, object, args))
end

---Returns true and the first three results, or false and an error. It raises none.
---@param name any
---@param args any
---@param keeps_tuples? boolean The caller will itself send a returned tuple as an array.
---@return boolean, any, any, any
return function(name, args, keeps_tuples)
    local func = follow_path(name)
    local count = func and type(args) == 'table' and #args
    ---@cast func function
    if count == 1 then
        return finish(name, keeps_tuples, pcall(func, args[1]))
    elseif count == 2 then
        return finish(name, keeps_tuples, pcall(func, args[1], args[2]))
    elseif count == 3 then
        return finish(name, keeps_tuples, pcall(func, args[1], args[2], args[3]))
    elseif count == 0 then
        return finish(name, keeps_tuples, pcall(func))
    elseif count then
        return finish(name, keeps_tuples, pcall(apply, func, nil, args))
    end
    return invoke_generally(name, args, keeps_tuples)
end
