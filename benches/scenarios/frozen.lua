-- The master is stopped with SIGSTOP under writes: its connections stay open and say nothing.

local failover = require('benches.lib.failover')
local fiber = require('fiber')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return failover.scenario(settings, {
        title = 'Master frozen',
        rounds = 3,
        period = 5,
        metrics = { failover.first_write(50) },
        run = function(cluster)
            local delay = failover.under_writes(cluster, function()
                cluster.a1:freeze()
                fiber.sleep(failover.DETECTION_SECONDS)
            end)
            return { delay = delay }
        end,
    })
end
