-- What makes a router ask for the master, shown on storages that announce nothing.

local clock = require('clock')
local fio = require('fio')
local probe = require('harness.probe')
local scripted = require('harness.scripted')
local t = require('harness.test')

local function start(failover_interval, size)
    local cluster = scripted.cluster(size or 2, { failover_interval = failover_interval })
    probe.wait_master(cluster:add_router('router'), cluster.a1)
    return cluster
end

-- The master of a round of switches, and the instance that it replaces.
local function turn(cluster, round)
    return cluster.a[round % 2 + 1], cluster.a[(round + 1) % 2 + 1]
end

local function wait_held(node)
    t.wait(node.name .. ' to hold an answer', function()
        return scripted.get(node, 'held') > 0
    end)
end

t.test('the router believes what a storage says, and the periodic recheck hears it', function()
    local cluster = start(0.05, 3)
    cluster:set_writable(cluster.a3, false)
    scripted.switch(cluster.a3)
    probe.wait_master(cluster.router, cluster.a3)

    scripted.set(cluster.a3, 'is_master', false)
    probe.wait_no_master(cluster.router, cluster.a)
end)

t.test('master_search_wakeup starts a round now', function()
    local cluster = start(probe.SLOWEST_RECHECK)
    probe.sooner_than_rechecks(function(round)
        local master = turn(cluster, round)
        scripted.switch(master)
        cluster.router:call('vshard.router.master_search_wakeup')
        probe.wait_master(cluster.router, master)
    end)
end)

t.test('wakeups return without waiting, coalesce, and none is lost', function()
    local cluster = start(probe.SLOWEST_RECHECK, 1)
    local master = cluster.a1
    probe.sooner_than_rechecks(function()
        -- The answer on its way says "master", so only a later question finds that it resigned.
        scripted.set(master, 'hold', true)
        cluster.router:call('vshard.router.master_search_wakeup')
        wait_held(master)
        scripted.set(master, 'is_master', false)
        local asked = scripted.get(master, 'asked')
        local switches = cluster.router:exec(function()
            local fiber = require('fiber')
            local function context_switches()
                return fiber.info({ backtrace = false })[fiber.self():id()].csw
            end
            local before = context_switches()
            for _ = 1, 1000 do
                vshard.router.master_search_wakeup()
            end
            return context_switches() - before
        end)
        t.eq(switches, 0, 'yields')
        scripted.set(master, 'hold', false)
        probe.wait_no_master(cluster.router, cluster.a)
        scripted.set(master, 'is_master', true)
        probe.wait_master(cluster.router, master)
        local questions = scripted.get(master, 'asked') - asked
        t.ok(questions < 100, questions .. ' questions for 1000 wakeups')
    end)
end)

t.test('a NON_MASTER reply starts a search, and the write is retried on the new master', function()
    local cluster = start(probe.SLOWEST_RECHECK)
    probe.sooner_than_rechecks(function(round)
        local master = turn(cluster, round)
        scripted.switch(master)
        t.eq(probe.writer(cluster.router, 1), master.name)
    end)
end)

t.test('a lost connection to the master starts a search', function()
    local cluster = start(probe.SLOWEST_RECHECK, 7)
    probe.sooner_than_rechecks(function(round)
        local heir = cluster.a[round + 1]
        scripted.set(heir, 'is_master', true)
        cluster.a[round]:kill()
        probe.wait_master(cluster.router, heir)
    end)
end)

t.test('a box.status event prompts the question', function()
    if rawget(box, 'broadcast') == nil then
        t.skip('this Tarantool has no watchers')
    end
    local cluster = start(probe.SLOWEST_RECHECK)
    cluster:set_writable(cluster.a2, false)
    for _, node in ipairs(cluster.a) do
        scripted.set(node, 'is_master', 'writable')
    end
    probe.sooner_than_rechecks(function(round)
        local master, old = turn(cluster, round)
        cluster:set_writable(old, false)
        cluster:set_writable(master, true)
        probe.wait_master(cluster.router, master)
    end)
end)

t.test('a dead, a frozen and a silent instance delay no other', function()
    local cluster = scripted.cluster(5, {
        failover_interval = probe.SLOWEST_RECHECK,
        failover_ping_timeout = 1000,
    })
    cluster.a3:kill()
    cluster.a4:freeze()
    scripted.set(cluster.a5, 'hold', true)
    cluster:add_router('router')
    probe.sooner_than_rechecks(function(round)
        local master, old = turn(cluster, round)
        scripted.set(old, 'is_master', false)
        scripted.set(master, 'is_master', true)
        t.eq(probe.writer(cluster.router, 1), master.name)
    end)
end)

t.test('the search reconnects and asks while Lua is busy', function()
    local cluster = start(0.05)
    local busy, release = cluster.dir .. '/busy', cluster.dir .. '/release'
    local finish = probe.background(function()
        return cluster.router:exec(function(busy_path, release_path)
            io.open(busy_path, 'w'):close()
            -- Unlike fio and fiber.sleep, these never let another fiber run.
            while io.open(release_path) == nil do
                os.execute('sleep 0.02')
            end
        end, busy, release)
    end)
    t.wait('the router to be busy', function()
        return fio.path.exists(busy)
    end)
    cluster.a1:kill()
    cluster.a2:kill()
    scripted.start(cluster, cluster.a2, true)
    t.wait('a question to the new master', function()
        return scripted.get(cluster.a2, 'asked') > 0
    end)
    io.open(release, 'w'):close()
    finish()
    probe.wait_master(cluster.router, cluster.a2)
end)

t.test('the search runs only for auto replicasets, and follows cfg at once', function()
    local cluster = start(probe.SLOWEST_RECHECK)
    local function search()
        local info = cluster.router:call('vshard.router.info', { with_services = true })
        return info.replicasets[cluster.a.id].services.master_search
    end
    probe.sooner_than_rechecks(function(round)
        local master, old = turn(cluster, round)
        cluster.a.config.master, old.config.master = nil, true
        cluster:apply({ cluster.router })
        t.eq(search(), nil)
        scripted.switch(master)
        cluster.router:call('vshard.router.master_search_wakeup')
        t.eq(probe.write_error(cluster.router, 1).name, 'NON_MASTER')
        t.eq(probe.master(cluster.router, cluster.a), old.id)

        cluster.a.config.master, old.config.master = 'auto', nil
        cluster:apply({ cluster.router })
        t.ok(search())
        probe.wait_master(cluster.router, master)
    end)
end)

t.test('an instance with another identity is an alert, and reconnects to it back off', function()
    local cluster = scripted.cluster(2)
    local a1, a2 = cluster.a1, cluster.a2
    a1.config.uri, a2.config.uri = a2.config.uri, a1.config.uri
    local started = clock.monotonic()
    local router = cluster:add_router('router')
    local alert = probe.wait_alert(router, 'IDENTITY_MISMATCH')
    t.contains(alert, a1.id)
    t.contains(alert, a2.id)
    t.eq(probe.write_error(router, 1, 1).name, 'MISSING_MASTER')
    local connections = scripted.get(a1, 'connections')
    t.ok(connections < 15 + 5 * (clock.monotonic() - started), connections .. ' connections')

    a1.config.uri, a2.config.uri = a2.config.uri, a1.config.uri
    cluster:apply({ router })
    t.eq(probe.writer(router, 1), 'a1')
    probe.wait_no_alert(router, 'IDENTITY_MISMATCH')
end)

t.test('of two masters the higher election term wins, and a lower one never does', function()
    local cluster = start(0.05)
    local router, a1, a2 = cluster.router, cluster.a1, cluster.a2
    scripted.set(a2, 'term', 2)
    scripted.set(a2, 'is_master', true)
    probe.wait_master(router, a2)
    probe.wait_alert(router, 'MULTIPLE_MASTERS')

    -- It steps down and claims again while the master is silent.
    scripted.set(a1, 'is_master', false)
    probe.wait_no_alert(router, 'MULTIPLE_MASTERS')
    scripted.set(a2, 'hold', true)
    scripted.set(a1, 'is_master', true)
    probe.wait_alert(router, 'MULTIPLE_MASTERS')
    t.eq(probe.master(router, cluster.a), a2.id)
end)

t.test('master_search_wakeup does nothing before cfg', function()
    local vshard = require('vshard')
    t.eq({ pcall(vshard.router.master_search_wakeup) }, { true })
    t.eq(vshard.router.static, nil)
end)
