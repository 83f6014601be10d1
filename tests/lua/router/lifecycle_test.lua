-- A router's life: bootstrap, bucket discovery, what `info` says, and `stop`.

local Cluster = require('harness.cluster')
local fio = require('fio')
local probe = require('harness.probe')
local t = require('harness.test')

t.test('bootstrap shares the buckets out by weight, once', function()
    local cluster = Cluster.start({
        replicasets = { 1, 1, 1 },
        bootstrap = false,
        config = { rebalancer_mode = 'off' },
        prepare = function(cluster)
            cluster.b.config.weight, cluster.c.config.weight = 2, 0
        end,
    })
    local router = cluster.router
    t.eq(probe.write_error(router, 1, 1).name, 'NO_ROUTE_TO_BUCKET')
    t.ok(probe.alert(router, 'UNKNOWN_BUCKETS'))

    t.eq({ router:call('vshard.router.bootstrap', probe.PATIENT) }, { true })
    local owners = {}
    for name, count in pairs({ a1 = 10, b1 = 20, c1 = 0 }) do
        local buckets = cluster[name]:call('vshard.storage.buckets_discovery')
        t.eq(#buckets, count, name)
        for _, bucket_id in ipairs(buckets) do
            owners[bucket_id] = name
        end
    end
    for bucket_id = 1, 30 do
        t.eq(probe.writer(router, bucket_id), owners[bucket_id])
    end

    local ok, err = router:call('vshard.router.bootstrap', probe.PATIENT)
    t.eq({ ok, err.name }, { nil, 'NON_EMPTY' })
    t.contains(err.message, 'already bootstrapped')
    local options = { timeout = 30, if_not_bootstrapped = true }
    t.eq({ router:call('vshard.router.bootstrap', options) }, { true })
end)

t.test('discovery finds every bucket unasked, and when it is off a call finds its own', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { bucket_count = 3000 } })
    local eager = cluster:add_router('eager')
    probe.wait_discovery(eager)
    t.eq(eager:call('vshard.router.info').bucket.available_rw, 3000)

    cluster.config.discovery_mode = 'off'
    local lazy = cluster:add_router('lazy')
    t.eq(probe.writer(lazy, probe.bucket(cluster.b1)), 'b1')
    t.eq(lazy:call('vshard.router.info').bucket.unknown, 2999)
end)

t.test('discovery_wakeup finds a bucket that has changed hands', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    probe.wait_discovery(cluster.router)
    local buckets = cluster.a1:call('vshard.storage.buckets_discovery')
    probe.sooner_than_rechecks(function(round)
        local bucket_id = buckets[round]
        t.ok(cluster.a1:call('vshard.storage.bucket_send', bucket_id, cluster.b.id, probe.PATIENT))
        cluster.router:call('vshard.router.discovery_wakeup')
        t.wait('the new route', function()
            return cluster.router:exec(function(id)
                local replicaset = vshard.router.route(id)
                return replicaset and replicaset.id
            end, bucket_id) == cluster.b.id
        end)
    end)
end)

t.test('info tells which buckets can be written, read or not reached', function()
    local cluster = Cluster.start({ replicasets = { 2, 1 }, master = 'fixed' })
    local function becomes(status, rw, ro, unreachable)
        return t.wait('status ' .. status, function()
            local info = cluster.router:call('vshard.router.info')
            t.eq(info.bucket, {
                available_rw = rw,
                available_ro = ro,
                unreachable = unreachable,
                unknown = 0,
            })
            t.eq(info.status, status, info.alerts)
            return info
        end)
    end
    local info = becomes(0, 30, 0, 0)
    t.eq(info.alerts, {})
    local master = info.replicasets[cluster.a.id].master
    t.eq({ master.uuid, master.status }, { cluster.a1.id, 'available' })
    t.eq(master.uri, 'storage@' .. cluster.a1.address)

    cluster.a1:kill()
    info = becomes(2, 15, 15, 0)
    t.eq(info.replicasets[cluster.a.id].master.status, 'unreachable')
    t.contains(probe.alert(cluster.router, 'UNREACHABLE_MASTER'), cluster.a.id)

    cluster.a2:kill()
    becomes(3, 15, 0, 15)
    t.contains(probe.alert(cluster.router, 'UNREACHABLE_REPLICASET'), cluster.a.id)
    t.eq(probe.writer(cluster.router, probe.bucket(cluster.b1)), 'b1')
end)

-- A router listens nowhere, so these are its connections to storages.
local function tcp_sockets(node)
    local is_open, count = {}, 0
    for _, path in ipairs(fio.glob(('/proc/%d/fd/*'):format(node.pid))) do
        is_open[(fio.readlink(path) or ''):match('^socket:%[(%d+)%]') or ''] = true
    end
    for line in io.lines('/proc/net/tcp') do
        count = count + (is_open[line:split()[10]] and 1 or 0)
    end
    return count
end

t.test("stop releases a router's connections and fibers, and spares other routers", function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    local router = cluster.router
    t.eq(probe.writer(router, 1), 'a1')
    probe.wait_discovery(router)
    local function held()
        local connections = tcp_sockets(router)
        local fibers = router:exec(function()
            local count = 0
            for _, info in pairs(require('fiber').info({ backtrace = false })) do
                count = count + (info.name:find('^vshard') and 1 or 0)
            end
            return count
        end)
        return { connections = connections, fibers = fibers }
    end
    local before = held()

    local name, duplicate = router:exec(function(config)
        app.second = vshard.router.new('second', config)
        local _, err = vshard.router.new('second', config)
        return app.second:callrw(1, 'app.whoami', {}, { timeout = 30 }), err.name
    end, cluster.config)
    t.eq({ name, duplicate }, { 'a1', 'ROUTER_ALREADY_EXISTS' })
    t.ok(held().connections > before.connections)

    local pending = router:exec(function()
        local fiber = require('fiber')
        local caller = fiber.new(function()
            return app.second:callrw(1, 'app.whoami', { 0.5 }, { timeout = 1000 })
        end)
        caller:set_joinable(true)
        fiber.yield()
        app.second:stop()
        local _, refusal = pcall(app.second.callrw, app.second, 1, 'app.whoami', {})
        return { select(2, caller:join()), refusal.name }
    end)
    t.eq(pending, { 'a1', 'ROUTER_IS_DISABLED' }, 'a call in flight ends, and no new one starts')
    t.wait('the second router to let go', function()
        t.eq(held(), before)
        return true
    end)
    t.eq(probe.writer(router, 1), 'a1')

    -- The static router stops too, and `cfg` starts it again.
    router:call('vshard.router.stop')
    t.wait('the static router to let go', function()
        t.eq(held(), { connections = 0, fibers = 0 })
        return true
    end)
    cluster:apply({ router })
    t.eq(probe.writer(router, 1), 'a1')
end)

t.test('a router and its storages exit cleanly on SIGTERM', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    t.eq(probe.writer(cluster.router, 1), 'a1')
    for _, node in ipairs({ cluster.a1, cluster.router, cluster.a2 }) do
        t.eq(node:kill('SIGTERM'), { state = 'exited', exit_code = 0 }, node.name)
        t.lacks(node:log(), ' F> ')
    end
end)

t.test('two bootstraps at once both succeed, and create each bucket once', function()
    local options = { replicasets = { 1 }, bootstrap = false, config = { bucket_count = 10000 } }
    local cluster = Cluster.start(options)
    local failures = cluster.router:exec(function()
        local _, failures = require('vshard.parallel')({ 1, 2 }, function()
            return vshard.router.bootstrap({ if_not_bootstrapped = true, timeout = 30 })
        end)
        return failures
    end)
    t.eq(failures, {})
    t.eq(cluster.a1:call('vshard.storage.info').bucket.active, 10000)
end)

t.test("a bootstrap that overlaps another's beginning leaves no replicaset out", function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, bootstrap = false })
    -- Between b's answer and a's, another router stores its plan and creates the buckets of a.
    cluster.a1:exec(function()
        local serve = vshard.storage._call
        app.go = require('fiber').channel()
        function vshard.storage._call(name, ...)
            if name == 'bootstrap_state' then
                vshard.storage._call = serve
                app.go:get()
            end
            return serve(name, ...)
        end
    end)
    cluster.b1:exec(function()
        local serve = vshard.storage._call
        local function note(name, ...)
            app.has_answered = app.has_answered or name == 'bootstrap_state'
            return ...
        end
        function vshard.storage._call(name, ...)
            return note(name, serve(name, ...))
        end
    end)
    local finish = probe.background(function()
        return cluster.router:call('vshard.router.bootstrap', probe.PATIENT)
    end)
    t.wait("b's answer", function()
        return cluster.b1:exec(function()
            return app.has_answered
        end)
    end)
    local plan = { { cluster.a.id, 1, 15 }, { cluster.b.id, 16, 15 } }
    t.ok(cluster.a1:call('vshard.storage._call', 'bootstrap_plan', plan))
    t.ok(cluster.b1:call('vshard.storage._call', 'bootstrap_plan', plan))
    t.ok(cluster.a1:call('vshard.storage._call', 'bootstrap_create', plan, 50000, 30))
    cluster.a1:exec(function()
        app.go:put(true)
    end)

    t.ok(finish())
    t.eq(cluster.b1:call('vshard.storage.buckets_count'), 15)
end)
