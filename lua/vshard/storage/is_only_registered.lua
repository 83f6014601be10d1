-- Whether a stored function is a global one that is listed only for the sake of its privileges,
-- and these change nothing now. To call it through `box.func` would cost as much as a request.

local ADMIN = 1

---@type table<table, boolean> By stored function.
local is_bare = setmetatable({}, { __mode = 'k' })

---The first call for a function reads from memtx.
---@param stored table
---@return boolean
return function(stored)
    if box.session.euid() ~= ADMIN then
        return false
    elseif is_bare[stored] == nil then
        local is_global = stored.language == 'LUA' and not (stored.body or stored.takes_raw_args)
        local row = box.space._func:get(stored.id)
        is_bare[stored] = is_global and row ~= nil and (row.owner == ADMIN or not stored.setuid)
    end
    return is_bare[stored]
end
