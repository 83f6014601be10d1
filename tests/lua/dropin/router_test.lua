-- Routers as objects: several in a process, their switches, discovery modes and reports.

local Cluster = require('harness.cluster')
local shared = require('harness.shared')
local t = require('harness.test')

local cluster = shared(function()
    local cluster = Cluster.start({ replicasets = { 2, 1 }, master = 'fixed' })
    require('harness.samples').install(cluster.storages)
    return cluster
end)

-- luacheck: ignore 431/t 432/t

-- Runs `body(t, router, config)` beside a new router that has these root options.
local function with_router(options, body, ...)
    local config = table.deepcopy(cluster().config)
    for key, value in pairs(options) do
        config[key] = value
    end
    return cluster().router:exec(function(code, new_config, ...)
        local router = assert(vshard.router.new(require('uuid').str(), new_config))
        local ok, err = pcall(loadstring(code), require('harness.test'), router, new_config, ...)
        router:stop()
        assert(ok, err)
    end, string.dump(body), config, ...)
end

t.test('routers in one process have their own names, configs and switches', function()
    with_router({}, function(t, router, config)
        t.eq(select(2, vshard.router.new(router.name, config)).name, 'ROUTER_ALREADY_EXISTS')
        t.ok(rawequal(vshard.router.internal.routers[router.name], router))
        t.eq(vshard.router.static.name, '_static_router')
        t.ok(not rawequal(router:route(1), vshard.router.route(1)))

        router:disable()
        t.eq(select(2, pcall(router.callro, router, 1, 'app.echo')).name, 'ROUTER_IS_DISABLED')
        t.eq(router:info().is_enabled, false)
        t.eq(select(2, pcall(router.callrw, router, 1, 'app.echo')).name, 'ROUTER_IS_DISABLED')
        t.eq(vshard.router.callrw(1, 'app.echo', { 1 }, { timeout = 30 }), 1)
        router:enable()
        t.eq(router:callrw(1, 'app.echo', { 2 }, { timeout = 30 }), 2)
    end)
end)

t.test('a router whose first config is refused does not keep its name', function()
    with_router({}, function(t)
        t.throws('sharding', vshard.router.new, 'refused', { sharding = 5 })
        t.eq(vshard.router.internal.routers.refused, nil)
    end)
end)

t.test('cfg outdates the old objects, and a call in flight still ends well', function()
    with_router({}, function(t, router, config)
        local old = router:route(1)
        t.ok(old:wait_connected(30))
        local master = old.master
        local future = old:callrw('samples.gate', { 'cfg' }, { is_async = true })
        router:cfg(config)
        t.wait('the objects to be outdated', function()
            return old.is_outdated and master.is_outdated
        end)
        t.eq(select(2, old:callrw('app.echo')).name, 'OBJECT_IS_OUTDATED')
        t.eq(select(2, master:call('app.echo')).name, 'OBJECT_IS_OUTDATED')
        t.eq(old.uuid, router:route(1).uuid)
        t.ok(router:route(1):callrw('samples.open', { 'cfg' }, { timeout = 30 }))
        t.eq(future:wait_result(30), { 'cfg' })
    end)
end)

t.test('connection_outdate_delay keeps the old objects working for a while', function()
    with_router({ connection_outdate_delay = 1000 }, function(t, router, config)
        local old = router:route(1)
        router:cfg(config)
        t.eq(old:callrw('app.echo', { 1 }, { timeout = 30 }), 1)
        t.eq(old.is_outdated, nil)
        local newer = router:route(1)
        config.connection_outdate_delay = 0.05
        router:cfg(config)
        t.wait('the delay to pass', function()
            return newer.is_outdated
        end)
    end)
end)

t.test('with discovery off, a call finds the bucket that it needs', function()
    with_router({ discovery_mode = 'off' }, function(t, router)
        for _, replicaset in pairs(router:routeall()) do
            t.ok(replicaset:callrw('app.echo', { 1 }, { timeout = 30 }))
        end
        local info = router:info()
        t.eq({ info.bucket.unknown, info.status }, { 30, 1 })
        t.contains(t.show(info.alerts), 'UNKNOWN_BUCKETS')
        t.eq(router:buckets_info(4, 1), { [5] = { status = 'unknown' } })
        t.eq(router:callrw(5, 'app.echo', { 1 }, { timeout = 30 }), 1)
        local known = { [5] = { uuid = router:route(5).uuid, status = 'available_rw' } }
        t.eq(router:buckets_info(4, 1), known)
    end)
end)

t.test('discovery `once` ends when all is known, and `on` finds what was forgotten', function()
    with_router({ discovery_mode = 'once' }, function(t, router)
        local function all_known()
            router:discovery_wakeup()
            return router:info().bucket.unknown == 0
        end
        t.wait('the first discovery', all_known)
        t.wait('discovery to end', function()
            return router:info({ with_services = true }).services.discovery == nil
        end)
        router:_route_map_clear()
        t.eq(router:info().bucket.unknown, 30)
        router:discovery_set('on')
        t.wait('the second discovery', all_known)
        for _, replicaset in pairs(router:routeall()) do
            t.eq(replicaset.bucket_count, 15)
        end
    end)
end)

t.test('replica.conn is a net.box connection that has the schema', function()
    with_router({}, function(t, router)
        t.ok(router:route(1):wait_connected(30))
        local connection = router:route(1).master.conn
        t.eq(connection.space.kv.name, 'kv')
        t.eq(connection:eval('return 1 + 1'), 2)
    end)
end)

t.test('sync waits for the replicas, and names the replicaset that is behind', function()
    local a1, a2 = cluster().a1, cluster().a2
    t.eq(cluster().router:call('vshard.router.sync', 30), true)
    a2:freeze()
    t.defer(function()
        a2:thaw()
    end)
    a1:call('app.put', 1, 1, 'behind')
    local done, err = cluster().router:call('vshard.router.sync', 0.2)
    t.eq({ done, err.replicaset }, { nil, cluster().a.id })
    a2:thaw()
    t.eq(cluster().router:call('vshard.router.sync', 30), true)
    t.eq(a2:call('app.get', 1), 'behind')
end)

local function wait_for_report(status, buckets, alert)
    return t.wait('the status ' .. status, function()
        cluster().router:call('vshard.router.discovery_wakeup')
        local info = cluster().router:call('vshard.router.info')
        t.eq({ info.status, info.bucket }, { status, buckets }, info.alerts)
        t.contains(t.show(info.alerts), alert)
        return info
    end)
end

local function statuses()
    local counts = {}
    for _, bucket in pairs(cluster().router:call('vshard.router.buckets_info')) do
        counts[bucket.status] = (counts[bucket.status] or 0) + 1
    end
    return counts
end

t.test('info goes from green to orange to red as a replicaset dies', function()
    local a = cluster().a
    local buckets = { available_rw = 30, available_ro = 0, unreachable = 0, unknown = 0 }
    local master = wait_for_report(0, buckets, '[]').replicasets[a.id].master
    t.eq({ master.status, master.uuid }, { 'available', a[1].id })
    t.eq(master.uri, Cluster.USER .. '@' .. a[1].address)

    a[1]:kill()
    buckets.available_rw, buckets.available_ro = 15, 15
    local report = wait_for_report(2, buckets, 'UNREACHABLE_MASTER').replicasets[a.id]
    t.eq({ report.master.status, report.replica.uuid }, { 'unreachable', a[2].id })
    t.eq(statuses(), { available_rw = 15, available_ro = 15 })

    a[2]:kill()
    buckets.available_ro, buckets.unreachable = 0, 15
    wait_for_report(3, buckets, 'UNREACHABLE_REPLICASET')
    t.eq(statuses(), { available_rw = 15, unreachable = 15 })
end)
