-- What a router costs while it makes no calls to a large cluster. Every instance is a process,
-- since a router checks each one's identity. To start them only once, all sides' routers watch
-- the same storages over the same seconds.

local clock = require('clock')
local clusters = require('benches.lib.clusters')
local fiber = require('fiber')
local memory = require('benches.node.memory')
local t = require('harness.test')

local SIZE = 3

-- Three hundred idle instances of Tarantool 3 need more than two cores.
local REPLICASETS = tonumber(_TARANTOOL:match('%d+')) >= 3 and 30 or 100

-- A bound on an idle storage's memory, and on the replicasets that the harness can name.
local BYTES_PER_STORAGE = 40e6
local MAX_REPLICASETS = 150

-- Time for the work that follows a router's start to end.
local SETTLE_SECONDS = 2

---Runs on a router: a write and a read on each replicaset, as an application would have made.
---@return integer answered
local function use_every_replicaset()
    local answered = 0
    for _, replicaset in pairs(vshard.router.routeall()) do
        for _, method in ipairs({ 'callrw', 'callro' }) do
            local answer, err = replicaset[method](
                replicaset,
                'app.echo',
                { method },
                { timeout = 30 }
            )
            assert(answer == method, tostring(err))
        end
        answered = answered + 1
    end
    return answered
end

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local fit = math.floor(memory.read('/proc/meminfo', 'MemAvailable') / BYTES_PER_STORAGE / SIZE)
    local replicasets = math.min(settings.scaled(REPLICASETS), fit, MAX_REPLICASETS)
    local cluster, settled

    local function open(side)
        if cluster == nil then
            local kind = settings.runs.ours and 'ours' or side
            cluster = clusters.start(kind, { replicasets = replicasets, size = SIZE })
            cluster.router:kill()
        end
        local router = cluster:add_node(side)
        router.kind = side
        local empty = clusters.run(router:spawn(), 'memory.resident')
        -- The router's `cfg` would do this first.
        router:call(
            'box.cfg',
            { memtx_memory = cluster.config.memtx_memory, feedback_enabled = false }
        )
        local started = clusters.run(router, 'memory.resident')
        router:call('vshard.router.cfg', cluster.config)
        clusters.discover(router)
        t.eq(router:exec(use_every_replicaset), replicasets)
        settled = clock.monotonic() + SETTLE_SECONDS
        return function()
            fiber.sleep(math.max(settled - clock.monotonic(), 0))
            local before, began = clusters.cpu(router), clock.monotonic()
            -- The default covers the longest of upstream's idle intervals.
            fiber.sleep(settings.seconds or 10)
            local cpu = (clusters.cpu(router) - before) / (clock.monotonic() - began)
            local bytes, share = clusters.run(router, 'memory.resident'), 1e-3 / replicasets / SIZE
            return {
                cpu = cpu * 1e3,
                memory = (bytes - empty) * share,
                own = (bytes - started) * share,
            }
        end
    end

    return {
        title = ('Idle router, %d replicasets of three'):format(replicasets),
        rounds = 3,
        at_once = true,
        metrics = {
            { key = 'cpu', label = 'Router CPU', unit = 'ms/s', times = 1 },
            { key = 'memory', label = 'Memory per instance', unit = 'KB', at_most = 100 },
            { key = 'own', label = 'The same, less what `box.cfg` takes', unit = 'KB' },
        },
        open = open,
    }
end
