-- Rebalancing many small buckets, where waits and round trips are most of the time.

local growth = require('benches.lib.growth')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return growth.scenario(settings, {
        data = { buckets = settings.scaled(600, 6), rows = settings.scaled(120000), bytes = 100 },
        write_rate = 500,
        rounds = 3,
        shows_defaults = true,
        targets = { served = 3, slowest = 1 },
    })
end
