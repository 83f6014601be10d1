-- What `vshard.storage.call` costs a storage. No router takes part: one minimal client calls the
-- same function on the same process, bare and then wrapped.

local calls = require('benches.lib.calls')
local clusters = require('benches.lib.clusters')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local buckets = settings.scaled(clusters.DEFAULT_BUCKET_COUNT)

    local function open(side)
        local shape = { replicasets = 1, size = 1, buckets = buckets }
        local cluster = clusters.start(clusters.kind(side, settings), shape)
        local work =
            { fibers = 100, bytes = calls.SMALL_BYTES, uris = clusters.master_uris(cluster) }
        local function cpu_per_call(seconds, wrapped)
            local before = clusters.cpu(cluster.a1)
            local reading = clusters.run(cluster.router, 'bare.run', work, seconds, wrapped)
            return (clusters.cpu(cluster.a1) - before) * 1e6 / reading.calls
        end
        cpu_per_call(calls.WARM_UP_SECONDS, buckets)
        return function()
            local seconds = settings.seconds or 0.4
            local bare = cpu_per_call(seconds)
            if side == 'limit' then
                return { cpu = bare }
            end
            local wrapped = cpu_per_call(seconds, buckets)
            return { cpu = wrapped, added = wrapped - bare }
        end
    end

    return {
        title = 'vshard.storage.call',
        limit = 'a bare IPROTO call of the same function',
        rounds = 5,
        metrics = {
            { key = 'cpu', label = 'Storage CPU per call', unit = 'µs' },
            { key = 'added', label = 'Added to a bare call', unit = 'µs', times = 2 },
        },
        open = open,
    }
end
