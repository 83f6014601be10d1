-- Rebalancing millions of rows in the default number of buckets.

local growth = require('benches.lib.growth')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return growth.scenario(settings, {
        data = { buckets = settings.scaled(3000, 6), rows = settings.scaled(3e6), bytes = 100 },
        write_rate = 1000,
        rounds = 3,
        shows_p99 = true,
        targets = { served = 3, memory = 64 },
    })
end
