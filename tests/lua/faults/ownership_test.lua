-- What a router makes of a cluster whose buckets, or whose answers about them, are wrong.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local scripted = require('harness.scripted')
local shared = require('harness.shared')
local t = require('harness.test')

local three_hundred = shared(function()
    local config = { bucket_count = 300, rebalancer_mode = 'off' }
    return Cluster.start({ replicasets = { 1, 1 }, config = config })
end)

-- The text of an alert once the router has listed the buckets again.
local function wait_finding(router, name, is_wanted)
    return t.wait(name, function()
        router:call('vshard.router.discovery_wakeup')
        local text = probe.alert(router, name)
        return (text ~= nil) == is_wanted and (text or true)
    end)
end

local function miscounting_router(cluster, count)
    local config = table.deepcopy(cluster.config)
    config.bucket_count = count
    local router = cluster:add_router('router_' .. count, config)
    t.defer(function()
        router:kill()
    end)
    return router
end

t.test('a storage that says it is master, yet refuses every write, is not hammered', function()
    local cluster = scripted.cluster(2)
    cluster.a1:exec(function()
        local errors = require('vshard.error')
        app.attempts = 0
        function vshard.storage.call()
            app.attempts = app.attempts + 1
            return nil, errors.vshard(errors.code.NON_MASTER, box.info.uuid, 'a', nil)
        end
    end)
    local router = cluster:add_router('router')
    probe.wait_discovery(router)
    local asked = scripted.get(cluster.a1, 'asked')
    t.eq(probe.write_error(router, 1, 2).name, 'NON_MASTER')
    local attempts = cluster.a1:exec(function()
        return app.attempts
    end)
    t.ok(attempts > 1 and attempts < 100, attempts)
    t.ok(scripted.get(cluster.a1, 'asked') - asked < 100)
end)

t.test('a new router learns 30,000 buckets in one round of a few requests', function()
    local config = { bucket_count = 30000, rebalancer_mode = 'off' }
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = config })
    cluster.router:kill()
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            local list = vshard.storage.buckets_discovery
            app.pages = {}
            function vshard.storage.buckets_discovery(opts)
                table.insert(app.pages, opts.from)
                return list(opts)
            end
        end)
    end
    local router = cluster:add_router('newcomer')
    probe.wait_discovery(router)
    -- 15,000 buckets are 16 pages. News that comes during the first listing brings a second.
    for _, node in ipairs(cluster.storages) do
        local pages = node:exec(function()
            return app.pages
        end)
        t.ok(#pages >= 15 and #pages <= 2 * 16, pages)
    end
    local steps = router:call('vshard.router.info', { with_services = true })
    t.ok(steps.services.discovery.status_idx <= 3, steps.services)
end)

t.test('a bucket that is active twice is an alert that names it and its owners', function()
    local cluster = three_hundred()
    local bucket = probe.bucket(cluster.a1)
    t.ok(cluster.b1:call('vshard.storage.bucket_force_create', bucket))
    local text = wait_finding(cluster.router, 'DOUBLED_BUCKETS', true)
    t.contains(text, ('%d (%s, %s)'):format(bucket, cluster.a.id, cluster.b.id))
    t.eq(cluster.router:call('vshard.router.info').status, 3)

    t.ok(cluster.b1:call('vshard.storage.bucket_force_drop', bucket))
    wait_finding(cluster.router, 'DOUBLED_BUCKETS', false)
end)

t.test('buckets that no replicaset has are an alert that names them', function()
    local cluster = three_hundred()
    local first = probe.bucket(cluster.a1) + 16
    t.ok(cluster.a1:call('vshard.storage.bucket_force_drop', first))
    t.ok(cluster.a1:call('vshard.storage.bucket_force_drop', first + 1))
    t.wait('both to be named', function()
        local text = wait_finding(cluster.router, 'LOST_BUCKETS', true)
        return text:find(('%d, %d'):format(first, first + 1), 1, true)
    end)

    t.ok(cluster.a1:call('vshard.storage.bucket_force_create', first, 2))
    wait_finding(cluster.router, 'LOST_BUCKETS', false)
end)

t.test('a router whose bucket_count is too small or too large refuses calls', function()
    for _, count in ipairs({ 200, 400 }) do
        local router = miscounting_router(three_hundred(), count)
        local text = probe.wait_alert(router, 'INVALID_CFG')
        for _, part in ipairs({ 'bucket_count', count, 300 }) do
            t.contains(text, tostring(part))
        end
        t.contains(probe.write_error(router, 1).message, 'bucket_count')
        local _, err = probe.call(router, 'map_callrw', 'app.whoami', {}, probe.PATIENT)
        t.contains(err.message, 'bucket_count')
        _, err = probe.call(router, 'callro', 1, 'app.whoami', {}, probe.PATIENT)
        t.contains(err.message, 'bucket_count')
    end
end)

t.test('a stray bucket beyond the count is an alert, and writes go on', function()
    local cluster = three_hundred()
    t.ok(cluster.a1:call('vshard.storage.bucket_force_create', 777))
    local text = wait_finding(cluster.router, 'INVALID_CFG', true)
    t.contains(text, 'bucket_count is 300')
    t.contains(text, '777')
    t.ok(probe.writer(cluster.router, 1))

    t.ok(cluster.a1:call('vshard.storage.bucket_force_drop', 777))
    wait_finding(cluster.router, 'INVALID_CFG', false)
end)

t.test("a wrong bucket_count over upstream's storages is only an alert", function()
    local kind = { a1 = 'upstream', b1 = 'upstream' }
    local cluster =
        Cluster.start({ replicasets = { 1, 1 }, kind = kind, config = { bucket_count = 300 } })
    for _, count in ipairs({ 200, 400 }) do
        local router = miscounting_router(cluster, count)
        local text = wait_finding(router, 'INVALID_CFG', true)
        t.contains(text, 'bucket_count is ' .. count)
        t.contains(text, '300')
        t.ok(probe.writer(router, 1))
    end
end)
