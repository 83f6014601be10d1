-- Rebalancing a few huge buckets. Each is larger than the memory target, so holding one whole
-- would miss it.

local growth = require('benches.lib.growth')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return growth.scenario(settings, {
        data = { buckets = 6, rows = settings.scaled(1.5e6), bytes = 300 },
        -- With upstream, writes to a moving bucket wait for seconds. With more of them, their
        -- retries would be what is measured.
        write_rate = 50,
        rounds = 3,
        targets = { memory = 64 },
    })
end
