-- A planned switch while the router makes no calls, so no refusal tells it of the change.

local failover = require('benches.lib.failover')
local fiber = require('fiber')

---Runs on the router: the time at which it first names `instance` as the master.
---@param replicaset string
---@param instance string
---@return number
local function watch(replicaset, instance)
    local now, sleep = require('clock').monotonic, require('fiber').sleep
    local deadline = now() + 60
    while (vshard.router.routeall()[replicaset].master or {}).id ~= instance do
        assert(now() < deadline, 'the router did not learn of the switch')
        sleep(0.001)
    end
    return now()
end

---@param cluster table
---@return table<string, number>
local function run(cluster)
    local watcher =
        fiber.new(cluster.router.exec, cluster.router, watch, cluster.a.id, cluster.a2.id)
    watcher:set_joinable(true)
    cluster:set_writable(cluster.a1, false)
    cluster:sync()
    local promoted = failover.promote(cluster.a2)
    local _, learnt = assert(watcher:join())
    local answer = cluster.router:call(
        'vshard.router.callrw',
        1,
        'app.whoami',
        {},
        { timeout = 10 }
    )
    assert(answer == cluster.a2.name, 'a write did not go to the new master')
    return { delay = (learnt - promoted) * 1e3 }
end

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    return failover.scenario(settings, {
        title = 'Switchover, idle router',
        rounds = 3,
        period = 5,
        metrics = { { key = 'delay', label = 'Promotion to new route', unit = 'ms', times = 100 } },
        run = run,
    })
end
