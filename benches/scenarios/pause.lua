-- A planned switch under calls that yield between two writes, and how long quick writes wait
-- meanwhile. Ours is `vshard.router.switchover`; upstream's is by hand, as it has no such call.

local clusters = require('benches.lib.clusters')
local failover = require('benches.lib.failover')
local fiber = require('fiber')

local CALL_SECONDS = 0.02
local CALLERS = 8
local WRITE_RATE = 500
local WRITE_TIMEOUT = 10

---@param cluster table
---@param side bench.Side
local function switch(cluster, side)
    if side == 'ours' then
        return assert(cluster.router:call('vshard.router.switchover', cluster.a.id))
    end
    cluster:set_writable(cluster.a1, false)
    assert(cluster.a1:call('vshard.storage.sync', 10))
    cluster:set_writable(cluster.a2, true)
end

---@param side bench.Side
---@return table<string, number>
local function round(side)
    local cluster = clusters.start(side, { replicasets = 1, size = 2 })
    local router = cluster.router
    clusters.run(router, 'long_calls.start', CALLERS, CALL_SECONDS)
    clusters.run(router, 'writer.start', failover.DATA, WRITE_RATE, WRITE_TIMEOUT)
    clusters.run(router, 'writer.first_answer', cluster.a1.name)
    fiber.sleep(0.2)
    switch(cluster, side)
    clusters.run(router, 'writer.first_answer', cluster.a2.name)
    local writes = clusters.run(router, 'writer.stop')
    local failed = #writes.failures + clusters.run(router, 'long_calls.stop')
    clusters.stop(cluster)
    return {
        pause = writes.slowest * 1e3,
        beyond = math.max(writes.slowest - CALL_SECONDS, 0) * 1e3,
        failed = failed,
    }
end

---@return bench.Scenario
return function()
    return {
        title = 'Switchover under calls of 20 ms',
        rounds = 9,
        metrics = {
            { key = 'pause', label = 'Slowest quick write', unit = 'ms' },
            { key = 'beyond', label = 'Pause beyond the longest call', unit = 'ms', at_most = 50 },
            { key = 'failed', label = 'Failed calls', unit = '', at_most = 0 },
        },
        open = function(side)
            return function()
                return round(side)
            end
        end,
    }
end
