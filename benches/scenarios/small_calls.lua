-- Many fibers make small calls: the router's throughput, its CPU for each call, and the tail.

local calls = require('benches.lib.calls')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local fibers = settings.scaled(200)
    local cpu_target = tonumber(_TARANTOOL:match('%d+')) >= 3 and 2.5 or 3
    return calls.scenario(settings, {
        title = ('Small callrw, %d fibers'):format(fibers),
        fibers = fibers,
        seconds = 1,
        metrics = {
            calls.rate(2),
            { key = 'cpu', label = 'Router CPU per call', unit = 'µs', times = cpu_target },
            calls.p99(),
        },
    })
end
