-- One fiber makes small calls, so nothing can be batched and each pays for a whole round trip.

local calls = require('benches.lib.calls')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return calls.scenario(settings, {
        title = 'Small callrw, one fiber',
        fibers = 1,
        metrics = { calls.rate(1), calls.p99() },
    })
end
