-- Finds a user's function by its name, without the cost of asking Tarantool each time.

local private = require('vshard.host.private')
local state = require('vshard.storage.state')

-- What `box.iproto.export` has been given. It comes after stored functions and before globals.
local exported = private.exported
local box, globals, rawget, type = box, _G, rawget, type

local MOST_PATHS = 10000
local ADMIN = 1

---@type table<string, string[]> The keys that lead from the globals to a function, by its name.
local paths = {}
local path_count = 0

---@type table<table, boolean> By stored function.
local is_bare = setmetatable({}, { __mode = 'k' })

---Whether a stored function is a global one that is listed only for the sake of its privileges,
---and these change nothing now. To call it through `box.func` would cost as much as a request.
---The first call for a function reads from memtx.
---@param stored table
---@return boolean
local function is_only_registered(stored)
    if box.session.euid() ~= ADMIN then
        return false
    elseif is_bare[stored] == nil then
        local is_global = stored.language == 'LUA' and not (stored.body or stored.takes_raw_args)
        local row = box.space._func:get(stored.id)
        is_bare[stored] = is_global and row ~= nil and (row.owner == ADMIN or not stored.setuid)
    end
    return is_bare[stored]
end

local lookup = { is_only_registered = is_only_registered }

---@param name any
function lookup.remember_path(name)
    if type(name) == 'string' and name:find('^[%w_.]+$') and path_count < MOST_PATHS then
        path_count = path_count + (paths[name] and 0 or 1)
        paths[name] = name:split('.') ---@diagnostic disable-line: undefined-field
    end
end

---The function that a known path leads to now, unless another, stored or exported, has the name.
---@param name any
---@return function?
function lookup.follow_path(name)
    local path, target = paths[name], globals
    local stored = path and box.func[name]
    if not path or exported[name] or stored and not is_only_registered(stored) then
        return nil
    elseif stored then
        state.registered_call = coroutine.running()
    end
    for i = 1, #path do
        target = type(target) == 'table' and rawget(target, path[i])
    end
    return type(target) == 'function' and target or nil
end

return lookup
