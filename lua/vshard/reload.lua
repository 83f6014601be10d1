-- Lets the Lua code be loaded again in a running process. All that changes at run time lives in
-- kept tables, classes included, so new code takes over the old objects, fibers and connections.

local KEY = '__vshard_rs'

---@type table<string, table>
local kept = rawget(_G, KEY) or {}
rawset(_G, KEY, kept)

local reload = {}

---The table of that name from the first load. Fields that it lacks come from `defaults`.
---@generic T: table
---@param name string
---@param defaults T
---@return T
function reload.keep(name, defaults)
    local state = kept[name] or defaults
    kept[name] = state
    for key, value in pairs(defaults) do
        if rawget(state, key) == nil then
            rawset(state, key, value)
        end
    end
    return state
end

---A kept metatable that is its own `__index`.
---@param name string
---@return any
function reload.class(name)
    local class = reload.keep(name, {})
    class.__index = class
    return class
end

---Called first by `vshard.router` and `vshard.storage`. From the second time on it forgets the
---modules that they are made of, so that those are read from disk again.
---@param role 'router'|'storage'
---@return { version: integer } loads `version` counts the reloads
function reload.begin(role)
    local loads = reload.keep(role .. '.loads', { version = -1 })
    loads.version = loads.version + 1
    if loads.version > 0 then
        for name in pairs(package.loaded) do
            local part = type(name) == 'string' and name:match('^vshard%.([%w_]+)')
            local is_shared = part and part ~= 'router' and part ~= 'storage' and part ~= 'native'
            if is_shared or (part == role and name ~= 'vshard.' .. role) then
                package.loaded[name] = nil
            end
        end
    end
    return loads
end

return reload
