-- Rebalancing millions of rows in the default number of buckets.

local growth = require('benches.lib.growth')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return growth.scenario(settings, {
        data = { buckets = settings.scaled(3000, 6), rows = settings.scaled(3e6), bytes = 100 },
        write_rate = 500,
        rounds = 1,
        shows_defaults = true,
        targets = { seconds = 5, memory = 64 },
    })
end
