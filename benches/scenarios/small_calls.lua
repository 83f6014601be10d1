-- Many fibers make small calls: the router's throughput, its CPU for each call, and the tail.

local calls = require('benches.lib.calls')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local fibers = settings.scaled(200)
    return calls.scenario(settings, {
        title = ('Small callrw, %d fibers'):format(fibers),
        fibers = fibers,
        seconds = 1,
        metrics = { calls.rate(3), calls.cpu(3), calls.p99() },
    })
end
