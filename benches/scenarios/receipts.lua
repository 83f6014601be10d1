-- The memory that receipts take under steady writes with `retry`. They expire, so it levels off.

local clusters = require('benches.lib.clusters')

-- Longer than a receipt of these calls lasts.
local SECONDS = 30

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local rate = settings.scaled(10000)

    local function open(side)
        if side ~= 'ours' then
            return function()
                return {}
            end
        end
        local cluster = clusters.start('ours', { replicasets = 1, size = 1 })
        local work = { func = 'app.add_as_one', has_retry = true, fibers = 50, rate = rate }
        clusters.run(cluster.a1, 'retry.install')
        local function megabytes()
            clusters.run(cluster.router, 'retry.run', work, SECONDS)
            return clusters.run(cluster.a1, 'retry.memory') / 1e6
        end
        return function()
            return { first = megabytes(), second = megabytes(), third = megabytes() }
        end
    end

    return {
        title = ('Receipts of %d writes a second'):format(rate),
        rounds = 1,
        metrics = {
            { key = 'first', label = 'Memory after 30 s', unit = 'MB' },
            { key = 'second', label = 'After 60 s', unit = 'MB' },
            { key = 'third', label = 'After 90 s', unit = 'MB' },
        },
        open = open,
    }
end
