-- Replicaset and replica objects, used as other packages use them.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local scripted = require('harness.scripted')
local secrets = require('harness.secrets')
local shared = require('harness.shared')
local t = require('harness.test')

local cluster = shared(function()
    return Cluster.start({ replicasets = { 3 } })
end)

-- Runs `fn(t, router, replicaset, config)` beside a new router.
local function with_router(options, fn)
    local config = table.deepcopy(cluster().config)
    for key, value in pairs(options) do
        config[key] = value
    end
    return cluster().router:exec(function(code, cfg)
        local router = vshard.router.new('fresh', cfg)
        local _, replicaset = next(router:routeall())
        assert(replicaset:wait_connected_all({ timeout = 30 }))
        assert(replicaset:wait_master(30))
        local ok, err = pcall(loadstring(code), require('harness.test'), router, replicaset, cfg)
        router:stop()
        assert(ok, err)
    end, string.dump(fn), config)
end

-- luacheck: ignore 431

t.test('conn has the new schema as soon as a call has met it', function()
    cluster().a1:call('box.schema.user.grant', Cluster.USER, 'super')
    with_router({ failover_interval = 3600 }, function(t, _, replicaset)
        for i = 1, 5 do
            local name = 'made_by_call_' .. i
            t.eq(replicaset.master.conn.space[name], nil)
            local _, err = replicaset:callrw('app.create_space', { name }, { timeout = 30 })
            t.eq(err, nil)
            t.ok(replicaset.master.conn.space[name].index.bucket_id)
        end
    end)
end)

t.test('a conn that someone holds follows the schema with no calls at all', function()
    local router = cluster().router
    router:exec(function()
        app.conn = vshard.router.route(1).master.conn
    end)
    cluster().a1:call('app.create_space', 'made_aside', 'memtx')
    t.wait('the space', function()
        return router:exec(function()
            return app.conn.space.made_aside ~= nil
        end)
    end)
end)

t.test('conn is there when cfg runs in another fiber during its first reading', function()
    with_router({}, function(t, router, replicaset, config)
        local master = replicaset.master
        local other = require('fiber').new(router.cfg, router, config)
        other:set_joinable(true)
        t.eq(master.conn.error, nil)
        t.ok(master.is_outdated)
        t.ok(master.conn.space.kv)
        t.ok(other:join())

        -- The instance leaves the config.
        config.sharding[replicaset.id].replicas[master.id] = nil
        router:cfg(config)
        t.ok(master.conn:wait_state('closed', 30))
    end)
end)

t.test('conn is opened again after it was closed or detached', function()
    with_router({}, function(t, _, replicaset)
        local master = replicaset.master
        master.conn:close()
        local conn = master.conn
        t.ok(conn.space.kv)
        master:detach_conn()
        t.ok(conn:wait_state('closed', 30))
        t.ok(master:connect().space.kv)
        t.ok(master:check_is_connected())
    end)
end)

t.test("a method that is added to one object's __index is there for all, after cfg too", function()
    with_router({}, function(t, router, replicaset, config)
        local methods = getmetatable(replicaset).__index
        t.eq(type(methods), 'table')
        local callrw = methods.callrw
        function methods.greet(self)
            return 'hello, ' .. callrw(self, 'app.whoami', {}, { timeout = 30 })
        end
        getmetatable(replicaset.master).__index.label = function(self)
            return self.name .. '!'
        end
        router:cfg(config)
        for _, object in ipairs({ router:route(1), vshard.router.route(1) }) do
            t.eq({ object:greet(), object.master:label() }, { 'hello, a1', 'a1!' })
            t.eq(object.label, nil)
        end
    end)
end)

t.test('current_cfg is the given table with its defaults, and cfg takes it again', function()
    local router, a1 = cluster().router, cluster().a1
    local sharding = table.deepcopy(cluster().config.sharding)
    sharding[cluster().a.id].weight = 1
    local of_router = router:exec(function()
        vshard.router.cfg(vshard.router.static.current_cfg)
        return vshard.router.internal.static_router.current_cfg
    end)
    local of_storage = a1:exec(function(id)
        vshard.storage.cfg(vshard.storage.internal.current_cfg, id)
        return vshard.storage.internal.current_cfg
    end, a1.id)
    for _, cfg in ipairs({ of_router, of_storage }) do
        t.eq(cfg.sharding, sharding)
        t.eq({ cfg.bucket_count, cfg.failover_ping_timeout, cfg.discovery_mode }, { 30, 5, 'on' })
    end
    t.eq({ of_router.replication_timeout, of_storage.replication_timeout }, { 0.2 })
    local printed = router:exec(function()
        return require('yaml').encode({ vshard.router.static, vshard.router.internal })
    end)
    secrets.check_hidden(printed, Cluster.PASSWORD)
end)

t.test('calls on objects are counted, and so are their errors', function()
    with_router({}, function(t, _, replicaset)
        local patient = { timeout = 30 }
        for _ = 1, 10 do
            t.ok(replicaset:callrw('app.whoami', {}, patient))
            t.ok(replicaset:callbro('app.whoami', {}, { is_async = true }):wait_result(30))
            t.ok(replicaset.master:call('app.whoami', {}, patient))
        end
        t.eq(replicaset:callrw('no_such_function', {}, patient), nil)
        local function total(name)
            local pattern = '\nvshard_router_%s{[^}]*router="fresh"} (%%d+)'
            return tonumber(vshard.metrics.prometheus():match(pattern:format(name)))
        end
        t.eq({ total('calls_total'), total('call_seconds_count') }, { 31, 31 })
        t.eq(total('errors_total'), 1)
    end)
end)

t.test('callbro and callbre, made in turn, are each even', function()
    with_router({}, function(t, router)
        t.wait('three healthy instances', function()
            local seen = {}
            for _ = 1, 3 do
                seen[router:callbro(1, 'app.whoami', {}, { timeout = 30 })] = true
            end
            return seen.a1 and seen.a2 and seen.a3
        end)
        local counts = { callbro = {}, callbre = {} }
        for _ = 1, 12 do
            for method, count in pairs(counts) do
                local name = router[method](router, 1, 'app.whoami', {}, { timeout = 30 })
                count[name] = (count[name] or 0) + 1
            end
        end
        t.eq(counts, { callbro = { a1 = 4, a2 = 4, a3 = 4 }, callbre = { a2 = 6, a3 = 6 } })
    end)
end)

t.test('locate_master asks, and so sees a switch that nobody announced', function()
    local nodes = scripted.cluster(3, { failover_interval = probe.SLOWEST_RECHECK })
    local router = nodes:add_router('router')
    probe.wait_master(router, nodes.a1)
    local function locate()
        return router:exec(function()
            local _, replicaset = next(vshard.router.routeall())
            local is_done, _, err = replicaset:locate_master()
            return { is_done, replicaset.master and replicaset.master.name or err.name }
        end)
    end
    for _, name in ipairs({ 'a2', 'a2', 'a3', 'a1' }) do
        scripted.switch(nodes[name])
        t.eq(locate(), { true, name })
    end
    scripted.set(nodes.a1, 'is_master', false)
    t.eq(locate(), { false, 'MISSING_MASTER' })
end)

for _, signal in ipairs({ 'SIGKILL', 'SIGTERM' }) do
    local name = "a restarted master's schema can be read before its storage is configured (%s)"
    t.test(name:format(signal), function()
        local nodes = Cluster.start({ replicasets = { 1 } })
        local router, a1 = nodes.router, nodes.a1
        local function space_name()
            return vshard.router.route(1).master.conn.space.kv.name
        end
        t.eq(router:exec(space_name), 'kv')
        a1:kill(signal)
        probe.wait_no_master(router, nodes.a)
        a1:spawn():call('box.cfg', { listen = a1.address, feedback_enabled = false })
        probe.wait_master(router, a1)
        t.eq(router:exec(space_name), 'kv')
        t.ok(router:exec(function()
            return vshard.router.route(1).master.conn.error == nil
        end))
    end)
end

t.test('a router and a storage can be idled as Cartridge does it, and used again', function()
    local nodes = Cluster.start({ replicasets = { 1 }, master = 'fixed' })
    local alone =
        { [nodes.a.id] = { replicas = { [nodes.a1.id] = { uri = nodes.a1.config.uri } } } }
    nodes.router:exec(function(sharding)
        local router = vshard.router.static
        router:cfg({ bucket_count = router.total_bucket_count, sharding = sharding })
        router:discovery_set('off')
    end, alone)
    nodes.a1:exec(function(sharding, id)
        vshard.storage.cfg({ bucket_count = 30, read_only = false, sharding = sharding }, id)
        vshard.storage.internal.this_replica:detach_conn()
    end, alone, nodes.a1.id)
    t.eq(probe.write_error(nodes.router, 1).name, 'MISSING_MASTER')
    nodes:apply()
    t.eq(probe.writer(nodes.router, 1), 'a1')
end)

t.test('a late reply is a TimedOut error from Tarantool 2.10 on, as in net.box', function()
    local node = Cluster.new():add_node('node'):spawn()
    local types = node:exec(function()
        local types = {}
        for i, release in ipairs({ '2.8.4-0-g0', '2.10.0-beta2-0-g0', '2.10.0-0-g0', '2.10.8' }) do
            rawset(_G, '_TARANTOOL', release)
            package.loaded['vshard.host.tarantool'] = nil
            types[i] = require('vshard.host.tarantool').reply_timeout().type
        end
        return types
    end)
    t.eq(types, { 'ClientError', 'ClientError', 'TimedOut', 'TimedOut' })
end)
