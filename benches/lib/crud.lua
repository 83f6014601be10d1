-- What the crud scenarios share.

local calls = require('benches.lib.calls')
local clusters = require('benches.lib.clusters')

---@param cluster table
local function prepare(cluster)
    for _, node in ipairs(cluster.storages) do
        clusters.run(node, 'crud.start_storage')
    end
    clusters.run(cluster.router, 'crud.start_router')
end

---@param settings bench.Settings
---@param operation 'get'|'replace'|'select'|'count'
---@return bench.Scenario?, string? why_not
return function(settings, operation)
    if (os.getenv('CRUD_LUA_PATH') or '') == '' then
        return nil, 'CRUD_LUA_PATH is not set'
    end
    local fibers = settings.scaled(200)
    local is_scan = operation == 'select' or operation == 'count'
    local times = not is_scan and tonumber(_TARANTOOL:match('%d+')) >= 3 and 1.3 or 1
    return calls.scenario(settings, {
        title = ('crud.%s, %d fibers'):format(operation, fibers),
        fibers = fibers,
        rows = 1000,
        caller = 'crud.' .. operation,
        prepare = prepare,
        metrics = { calls.rate(times), calls.cpu() },
    })
end
