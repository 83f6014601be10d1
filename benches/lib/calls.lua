-- What the call scenarios share: a cluster for each side, under the same callers.

local clusters = require('benches.lib.clusters')

local calls = {}

calls.SMALL_BYTES = 16

-- Long enough for connections to open and for LuaJIT to compile the path.
calls.WARM_UP_SECONDS = 0.3

---The metric of calls a second.
---@param times number its target
---@return bench.Metric
function calls.rate(times)
    return { key = 'rate', label = 'Calls', unit = '/s', higher_is_better = true, times = times }
end

---@param times? number its target
---@return bench.Metric
function calls.cpu(times)
    return { key = 'cpu', label = 'Router CPU per call', unit = 'µs', times = times }
end

---@return bench.Metric
function calls.p99()
    return { key = 'p99', label = 'p99 latency', unit = 'µs', times = 1 }
end

---@class bench.CallPlan
---@field title string
---@field metrics bench.Metric[]
---@field fibers integer
---@field seconds? number of a round; half a second by default
---@field bytes? integer
---@field replicasets? integer
---@field map? boolean
---@field caller? string see `bench.CallWork`, as for the next two; such calls need a router
---@field rows? integer
---@field keys? integer
---@field prepare? fun(cluster: table)

---@param settings bench.Settings
---@param plan bench.CallPlan
---@return bench.Scenario
function calls.scenario(settings, plan)
    local function open(side)
        local shape = { replicasets = plan.replicasets or 2, size = 1 }
        local cluster = clusters.start(clusters.kind(side, settings), shape)
        local work = {
            fibers = plan.fibers,
            bytes = plan.bytes or calls.SMALL_BYTES,
            map = plan.map,
            caller = plan.caller,
            rows = plan.rows,
            keys = plan.keys,
            uris = clusters.master_uris(cluster),
        }
        if plan.prepare then
            plan.prepare(cluster)
        end
        local is_routed = side ~= 'net.box' and side ~= 'limit'
        local client = is_routed and cluster.router or cluster:add_node('client'):spawn()
        local function run(seconds)
            if side == 'limit' then
                return clusters.run(client, 'bare.run', work, seconds)
            end
            return clusters.run(client, 'callers.run', side, work, seconds)
        end
        run(calls.WARM_UP_SECONDS)
        return function()
            return run(settings.seconds or plan.seconds or 0.5)
        end
    end
    return {
        title = plan.title,
        limit = not plan.caller and 'bare IPROTO calls from a minimal pipelined client' or nil,
        has_net_box = not plan.caller,
        rounds = 5,
        metrics = plan.metrics,
        open = open,
    }
end

return calls
