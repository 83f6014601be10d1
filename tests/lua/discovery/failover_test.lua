-- Writes follow the master of real storages through switches, crashes and freezes.

local Cluster = require('harness.cluster')
local clock = require('clock')
local fiber = require('fiber')
local probe = require('harness.probe')
local t = require('harness.test')

local function start(config)
    local cluster = Cluster.start({ replicasets = { 2 }, config = config })
    probe.wait_discovery(cluster.router)
    return cluster
end

local function resign(cluster)
    cluster:set_writable(cluster.a1, false)
    probe.wait_no_master(cluster.router, cluster.a)
end

t.test('an idle router is told of a switch', function()
    local cluster = start({ failover_interval = probe.SLOWEST_RECHECK })
    probe.sooner_than_rechecks(function(round)
        local master = cluster.a[round % 2 + 1]
        cluster:switch(master)
        probe.wait_master(cluster.router, master)
    end)
end)

t.test('an auto router follows fixed masters whose new config it never got', function()
    local cluster = Cluster.start({ replicasets = { 2, 2 }, master = 'fixed' })
    local config = table.deepcopy(cluster.config)
    config.failover_interval = probe.SLOWEST_RECHECK
    config.sharding[cluster.a.id].master = 'auto'
    for _, instance in pairs(config.sharding[cluster.a.id].replicas) do
        instance.master = nil
    end
    local router = cluster:add_router('auto_router', config)
    probe.sooner_than_rechecks(function(round)
        local master = cluster.a[round % 2 + 1]
        cluster:switch(master)
        probe.wait_master(router, master)
        t.eq(probe.writer(router, probe.bucket(master)), master.name)
    end)

    -- Its other replicaset is fixed, and there only the router's own config counts.
    local bucket_id = probe.bucket(cluster.b1)
    t.eq(probe.writer(router, bucket_id), 'b1')
    cluster:switch(cluster.b2)
    t.eq(probe.write_error(router, bucket_id, 5).name, 'NON_MASTER')
    t.eq(probe.master(router, cluster.b), cluster.b1.id)
end)

t.test('one deadline covers both the wait for a master and the call', function()
    local cluster = start()
    resign(cluster)
    local result = probe.background(function()
        return probe.call(cluster.router, 'callrw', 1, 'app.whoami', { 1 }, probe.PATIENT)
    end)
    fiber.sleep(0.3) -- The time without a master.
    cluster:set_writable(cluster.a2, true)
    t.eq({ result() }, { 'a2' })
end)

t.test('with every instance read-only, MISSING_MASTER gives the state of each', function()
    local cluster = start()
    resign(cluster)
    local started = clock.monotonic()
    local err = probe.write_error(cluster.router, 1, 0.3)
    t.ok(clock.monotonic() - started >= 0.29, 'the write did not wait for a master')
    t.eq({ err.type, err.name, err.code }, { 'ShardingError', 'MISSING_MASTER', 6 })
    t.eq(err.replicaset, cluster.a.id)
    for _, text in ipairs({ err.message, probe.wait_alert(cluster.router, 'MISSING_MASTER') }) do
        t.contains(text, 'a1')
        t.contains(text, 'a2')
    end
    t.ok(probe.call(cluster.router, 'callro', 1, 'app.whoami', {}, probe.PATIENT))
end)

t.test('a write to an undiscovered bucket with no master ends at its own timeout', function()
    local cluster = start({ failover_ping_timeout = 1000 })
    resign(cluster)
    cluster.config.discovery_mode = 'off'
    -- The second router finds nobody to ask, so any fixed wait inside would show.
    for _, name in ipairs({ 'read_only', 'frozen' }) do
        local router = cluster:add_router(name)
        local started = clock.monotonic()
        local err = probe.write_error(router, 1, 0.2)
        t.ok(clock.monotonic() - started < 4, name)
        if name == 'read_only' then
            t.eq(err.name, 'MISSING_MASTER')
        end
        cluster.a1:freeze()
        cluster.a2:freeze()
    end
end)

t.test('two writable instances are an alert, and writes stay on the current master', function()
    local cluster = start()
    local router = cluster.router
    -- The master must confirm within a moment; on a busy machine it may not, and rightly loses.
    local alert = t.wait('a master that confirms in time', function()
        cluster:switch(cluster.a1)
        probe.wait_master(router, cluster.a1)
        t.eq(probe.alert(router, 'MULTIPLE_MASTERS'), nil)
        cluster:set_writable(cluster.a2, true)
        local text = probe.wait_alert(router, 'MULTIPLE_MASTERS')
        return probe.master(router, cluster.a) == cluster.a1.id and text
    end, 10)
    t.contains(alert, 'a1')
    t.contains(alert, 'a2')
    for _ = 1, 20 do
        router:call('vshard.router.master_search_wakeup')
        t.eq(probe.writer(router, 1), 'a1')
    end

    -- A pause of the master does not hand the writes to a rival that was overruled.
    cluster.a1:freeze()
    router:call('vshard.router.master_search_wakeup')
    probe.write_error(router, 1, 0.5)
    cluster.a1:thaw()
    t.eq(probe.writer(router, 1), 'a1')

    cluster:set_writable(cluster.a1, false)
    t.eq(probe.writer(router, 1), 'a2')
    probe.wait_no_alert(router, 'MULTIPLE_MASTERS')
end)

t.test('a frozen master is left as soon as a replica says it is the master', function()
    -- No timeout of the health checks can explain the switch.
    local cluster = start({ failover_ping_timeout = 1000, failover_interval = 1000 })
    probe.sooner_than_rechecks(function(round)
        local master, old = cluster.a[round % 2 + 1], cluster.a[(round + 1) % 2 + 1]
        t.eq(probe.writer(cluster.router, 1), old.name)
        old:freeze()
        cluster:set_writable(master, true)
        probe.wait_master(cluster.router, master)
        t.eq(probe.writer(cluster.router, 1), master.name)

        old:thaw()
        probe.wait_alert(cluster.router, 'MULTIPLE_MASTERS')
        cluster:set_writable(old, false)
        probe.wait_no_alert(cluster.router, 'MULTIPLE_MASTERS')
    end)
end)

t.test('when the master is killed under steady writes, only calls in flight fail', function()
    local WRITERS = 10
    local cluster = start()
    local router = cluster.router
    router:exec(function(writers)
        local load = { failed = {}, served = { a1 = 0, a2 = 0 }, running = writers }
        rawset(_G, 'load_state', load)
        for _ = 1, writers do
            require('fiber').create(function()
                while not load.stop do
                    local name, err = vshard.router.callrw(1, 'app.whoami', {}, { timeout = 30 })
                    if name then
                        load.served[name] = load.served[name] + 1
                    else
                        table.insert(load.failed, tostring(err))
                    end
                end
                load.running = load.running - 1
            end)
        end
    end, WRITERS)
    local function wait_load(what, stop, condition)
        return t.wait(what, function()
            local load = router:exec(function(should_stop)
                local state = rawget(_G, 'load_state')
                state.stop = should_stop
                return state
            end, stop)
            return condition(load) and load
        end)
    end

    wait_load('writes on a1', false, function(load)
        return load.served.a1 > 100
    end)
    cluster.a1:kill()
    fiber.sleep(0.2) -- The time without a master.
    cluster:set_writable(cluster.a2, true)
    wait_load('writes on a2', false, function(load)
        return load.served.a2 > 100
    end)
    local load = wait_load('the writers to end', true, function(load)
        return load.running == 0
    end)
    t.ok(#load.failed <= WRITERS, load.failed)
end)

t.test('a write whose outcome is unknown is never sent again', function()
    local cluster = start()
    for _, node in ipairs(cluster.a) do
        node:exec(function(hangs)
            app.runs = 0
            function app.charge()
                app.runs = app.runs + 1
                require('fiber').sleep(hangs and 1000 or 0)
                return true
            end
        end, node == cluster.a1)
    end
    local function runs(node)
        return node:exec(function()
            return app.runs
        end)
    end
    local result = probe.background(function()
        return probe.call(cluster.router, 'callrw', 1, 'app.charge', {}, probe.PATIENT)
    end)
    t.wait('the write to run', function()
        return runs(cluster.a1) == 1
    end)
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    local ok, err = result()
    t.eq({ ok, err.code }, { nil, box.error.NO_CONNECTION }, err)
    t.eq(probe.writer(cluster.router, 1), 'a2')
    t.eq(runs(cluster.a2), 0)

    -- The old master comes back as a replica, and can take over again.
    cluster:start_storage(cluster.a1)
    cluster:switch(cluster.a1)
    t.eq(probe.writer(cluster.router, 1), 'a1')
end)
