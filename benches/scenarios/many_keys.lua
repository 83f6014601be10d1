-- One caller fetches many rows at a time, from all over the cluster.

local calls = require('benches.lib.calls')
local clusters = require('benches.lib.clusters')
local figures = require('benches.report.figures')

local DATA = { buckets = clusters.DEFAULT_BUCKET_COUNT, rows = 30000, bytes = 100 }

---@param cluster table
local function prepare(cluster)
    for _, node in ipairs(cluster.storages) do
        clusters.run(node, 'rows.load', DATA, clusters.run(node, 'rows.buckets'), 1, DATA.rows)
    end
end

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local keys = settings.scaled(1000)
    return calls.scenario(settings, {
        title = ('%s keys at a time'):format(figures.whole(keys)),
        fibers = 1,
        keys = keys,
        rows = DATA.rows,
        bytes = DATA.bytes,
        caller = 'keys.fetch',
        prepare = prepare,
        metrics = {
            { key = 'rate', label = 'Fetches', unit = '/s', higher_is_better = true, times = 5 },
            { key = 'cpu', label = 'Router CPU per fetch', unit = 'µs' },
        },
    })
end
