-- The master is killed under writes. A write begun once it is gone was never in flight, and has
-- no reason to fail.

local clock = require('clock')
local failover = require('benches.lib.failover')
local fiber = require('fiber')

---@param cluster table
---@return table<string, number>
local function run(cluster)
    local gone
    local delay, failures = failover.under_writes(cluster, function()
        cluster.a1:kill()
        gone = clock.monotonic()
        fiber.sleep(failover.DETECTION_SECONDS)
    end)
    local unsent = 0
    for _, failure in ipairs(failures) do
        unsent = unsent + (failure.began > gone and 1 or 0)
    end
    return { delay = delay, failed = #failures, unsent = unsent }
end

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return failover.scenario(settings, {
        title = 'Master killed',
        period = 0.5,
        rounds = 7,
        metrics = {
            failover.first_write(1),
            { key = 'failed', label = 'Failed writes', unit = '' },
            { key = 'unsent', label = 'Of those, begun after its death', unit = '', at_most = 0 },
        },
        run = run,
    })
end
