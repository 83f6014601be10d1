-- What the failover scenarios share: a new replicaset of two for each round, whose master goes
-- away and whose replica is promoted. All processes read the same monotonic clock.

local clusters = require('benches.lib.clusters')
local fiber = require('fiber')

local failover = {}

failover.DATA = { buckets = clusters.DEFAULT_BUCKET_COUNT, rows = 0, bytes = 100 }

-- How long a failover manager takes to promote a replica once the master has failed.
failover.DETECTION_SECONDS = 0.2

local WRITE_RATE = 500
local WRITE_TIMEOUT = 1

---@param times number its target
---@return bench.Metric
function failover.first_write(times)
    return { key = 'delay', label = 'Promotion to first write', unit = 'ms', times = times }
end

---Makes an instance writable, and returns the time just before.
---@param node table
---@return number
function failover.promote(node)
    return node:exec(function()
        local began = require('clock').monotonic()
        box.cfg({ read_only = false })
        return began
    end)
end

---Under steady writes, calls `remove_master` and promotes the replica.
---@param cluster table
---@param remove_master fun()
---@return number delay milliseconds from the promotion to the first write that it acknowledged
---@return bench.Failure[]
function failover.under_writes(cluster, remove_master)
    clusters.run(cluster.router, 'writer.start', failover.DATA, WRITE_RATE, WRITE_TIMEOUT)
    clusters.run(cluster.router, 'writer.first_answer', cluster.a1.name)
    fiber.sleep(0.1)
    remove_master()
    local promoted = failover.promote(cluster.a2)
    local answered = clusters.run(cluster.router, 'writer.first_answer', cluster.a2.name)
    return (answered - promoted) * 1e3, clusters.run(cluster.router, 'writer.stop').failures
end

---Rounds in which a client writes as soon as the promotion returns, with nothing to find out.
---@param cluster table
---@return bench.Round
local function told_at_once(cluster)
    return function(round)
        cluster:set_writable(cluster.a1, false)
        return cluster.a1:exec(function(uri, id)
            local clock, connection = require('clock'), require('net.box').connect(uri)
            local began = clock.monotonic()
            box.cfg({ read_only = false })
            assert(connection:call('app.write', { { id, 1 } })[1] == id)
            local delay = (clock.monotonic() - began) * 1e3
            connection:close()
            return { delay = delay }
        end, cluster.a1.config.uri, round)
    end
end

---@class bench.FailoverPlan
---@field title string
---@field metrics bench.Metric[]
---@field rounds integer
---@field period number seconds between those polls of upstream's that decide this scenario
---@field run fun(cluster: table): table<string, number>

---@param settings bench.Settings
---@param plan bench.FailoverPlan
---@return bench.Scenario
function failover.scenario(settings, plan)
    local function open(side)
        if side == 'limit' then
            local shape = { replicasets = 1, size = 1 }
            return told_at_once(clusters.start(clusters.kind(side, settings), shape))
        end
        return function(round, rounds)
            local cluster = clusters.start(side, { replicasets = 1, size = 2 })
            -- A poll's delay depends on when the fault comes, so rounds are spread over its period.
            fiber.sleep(plan.period * (round - 0.5) / rounds)
            local sample = plan.run(cluster)
            clusters.stop(cluster)
            return sample
        end
    end
    return {
        title = plan.title,
        limit = 'the promotion itself and one bare write',
        rounds = plan.rounds,
        metrics = plan.metrics,
        open = open,
    }
end

return failover
