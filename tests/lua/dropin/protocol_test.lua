-- Our client against the corners of Tarantool's binary protocol, on real servers.

local Cluster = require('harness.cluster')
local process = require('harness.process')
local samples = require('harness.samples')
local shared = require('harness.shared')
local t = require('harness.test')

local cluster = shared(function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    samples.install(cluster.nodes)
    return cluster
end)

-- Waits until a write fails for a reason that holds `part`, and returns that reason.
local function wait_for_cause(router, part)
    return t.wait('a failure with ' .. part, function()
        local _, err = router:call('vshard.router.callrw', 1, 'app.echo', {}, { timeout = 0.05 })
        t.contains(t.show(err), part)
        return t.show(err)
    end)
end

-- A new router that reaches a1 at `uri`.
local function router_for(name, uri)
    local config = table.deepcopy(cluster().config)
    config.sharding[cluster().a.id].replicas[cluster().a1.id].uri = uri
    local router = cluster():add_router(name, config)
    t.defer(function()
        router:kill()
    end)
    return router
end

t.test('an instance that is still starting is not said to reject the password', function()
    local starting = Cluster.new({ config = { replication_connect_timeout = 1000 } })
    starting:describe_replicaset(2)
    -- It listens, and waits for a2 to bootstrap with.
    starting.a1:spawn():exec(function(config, id)
        require('fiber').new(vshard.storage.cfg, config, id)
    end, starting.config, starting.a1.id)
    t.lacks(wait_for_cause(starting:add_router('router'), 'still starting'), 'password')
end)

t.test('a server that turns a connection away is quoted', function()
    cluster().a1:exec(function()
        box.session.on_connect(function()
            error('closed for the night')
        end)
    end)
    t.defer(function()
        cluster().a1:exec(function()
            box.session.on_connect(nil, box.session.on_connect()[1])
        end)
    end)
    wait_for_cause(router_for('refused', cluster().a1.config.uri), 'closed for the night')
end)

t.test('the text console is told from the binary port by its greeting', function()
    local address = Cluster.free_address()
    cluster().a1:exec(function(uri)
        require('console').listen(uri)
    end, address)
    wait_for_cause(router_for('misdirected', Cluster.uri(address)), 'Lua console')
end)

t.test('guest needs no password', function()
    cluster().a1:call('box.schema.user.grant', 'guest', 'execute', 'universe')
    local router = router_for('guest', 'guest@' .. cluster().a1.address)
    t.eq(router:call('vshard.router.callrw', 1, 'app.echo', { 1 }, { timeout = 30 }), 1)
end)

t.test('tuples and errors travel as they do through net.box', function()
    cluster().router:exec(function()
        local facts, check = require('compat.facts'), require('harness.test')
        local replicaset = vshard.router.route(1)
        local connection = require('net.box').connect(replicaset.master.uri)
        local function both(name, args, look)
            local function ours()
                return look(replicaset:callrw(name, args, { timeout = 30 }))
            end
            local function theirs()
                local ok, result = pcall(connection.call, connection, name, args)
                if ok then
                    return look(result)
                end
                return look(nil, vshard.error.make(result))
            end
            check.eq(facts.of(pcall(ours)), facts.of(pcall(theirs)), name)
        end
        both('samples.row', { 1, 1 }, function(row)
            return row, row.bucket_id
        end)
        local row = connection:call('samples.row', { 1, 1 })
        both('samples.inspect', { row }, function(seen)
            return seen
        end)
        for _, kind in ipairs({ 'client', 'chained', 'large_code', 'system' }) do
            both('samples.raise', { kind }, function(_, err)
                return err, err.message
            end)
        end
        connection:close()
    end)
end)

t.test('a storage that is stopping answers the calls it has, and is not kept waiting', function()
    local a1, router = cluster().a1, cluster().router
    if not rawget(box, 'watch') then
        t.skip('graceful shutdown needs Tarantool 2.10')
    end
    a1:exec(function()
        box.ctl.set_on_shutdown_timeout(1000)
        box.ctl.on_shutdown(function()
            require('harness.samples').open('stopping')
        end)
    end)
    router:exec(function()
        local future = vshard.router.callrw(1, 'samples.gate', { 'stopping' }, { is_async = true })
        rawset(_G, 'future', future)
        -- Requests start in order, so once this is answered the first is running.
        assert(vshard.router.callrw(1, 'app.echo', { 1 }, { timeout = 30 }))
        -- The application holds on to its net.box connection too.
        assert(vshard.router.route(1).master.conn:ping())
    end)
    a1:signal('SIGTERM')
    t.eq(
        router:exec(function()
            return rawget(_G, 'future'):wait_result(30)
        end),
        { 'stopping' }
    )
    t.eq(t.ok(process.wait(a1.handle, 30), 'it is still running').exit_code, 0)
end)
