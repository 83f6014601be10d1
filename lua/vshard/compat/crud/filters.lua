-- The row filters of crud's `select` and `count` on a storage. Under a view they hide rows too.

local codec = require('msgpack').new()

local MOST_FILTERS, LONGEST_KEY = 128, 1024

---@type { gen_func: function?, current_run: fun(): vshard.ViewRun? }
local hook = require('vshard.reload').keep('compat.crud.filters', {})

---@type table<string, vshard.RowFilter>
local compiled = {}
local compiled_count = 0

---crud compiles its filter anew for each request and page, which costs more than the view does.
---A filter depends only on the schema and on these arguments, so it can serve again.
---@param make function
---@param space any
---@param index any
---@param conditions any
---@param opts table
---@return vshard.RowFilter?, any
local function compile(make, space, index, conditions, opts)
    -- Tarantool tells it from 2.11 on.
    local version = box.info.schema_version
    local key = version and codec.encode({ version, space.id, index.id, opts, conditions })
    if compiled[key] then
        return compiled[key]
    end
    local filter, err = make(space, index, conditions, opts)
    if filter and key and #key <= LONGEST_KEY then
        if compiled_count == MOST_FILTERS then
            compiled, compiled_count = {}, 0
        end
        compiled[key], compiled_count = filter, compiled_count + 1
    end
    return filter, err
end

local filters = {}

---crud looks up the maker of its filter at each request.
---@param current_run fun(): vshard.ViewRun?
function filters.follow(current_run)
    local module = package.loaded['crud.compare.filters']
    local make = module.gen_func --[[@as function]]
    hook.current_run = current_run
    if make ~= hook.gen_func then
        function hook.gen_func(space, index, conditions, opts)
            local run = hook.current_run()
            if not run then
                return make(space, index, conditions, opts)
            end
            local filter, err = compile(make, space, index, conditions, opts)
            return filter and run:restrict(space, filter), err
        end
        module.gen_func, compiled, compiled_count = hook.gen_func, {}, 0
    end
end

return filters
