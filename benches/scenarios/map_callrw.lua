-- Small calls to every replicaset at once.

local calls = require('benches.lib.calls')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local replicasets = settings.scaled(2, 2)
    return calls.scenario(settings, {
        title = ('map_callrw, %d replicasets, 10 fibers'):format(replicasets),
        fibers = 10,
        replicasets = replicasets,
        map = true,
        metrics = { calls.rate(2), calls.cpu() },
    })
end
