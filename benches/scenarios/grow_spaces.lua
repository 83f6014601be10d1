-- Rebalancing in an application with many sharded spaces, each of which a move must look at.

local growth = require('benches.lib.growth')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local buckets, rows = settings.scaled(900, 6), settings.scaled(900000)
    return growth.scenario(settings, {
        data = { buckets = buckets, rows = rows, bytes = 100, empty_spaces = 100 },
        write_rate = 1000,
        rounds = 3,
        targets = { served = 3, slowest = 1 },
    })
end
