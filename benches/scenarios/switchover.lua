-- A planned switch under writes: the master turns read-only and its replica catches up.

local failover = require('benches.lib.failover')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return failover.scenario(settings, {
        title = 'Switchover',
        period = 0.5,
        rounds = 7,
        metrics = {
            failover.first_write(1),
            { key = 'failed', label = 'Failed writes', unit = '', at_most = 0 },
        },
        run = function(cluster)
            local delay, failures = failover.under_writes(cluster, function()
                cluster:set_writable(cluster.a1, false)
                cluster:sync()
            end)
            return { delay = delay, failed = #failures }
        end,
    })
end
