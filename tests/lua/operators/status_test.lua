-- `cluster_status()`, `on_master_change()`, and following a rebalancing from outside.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local json = require('json')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')

local running = shared(function()
    return Cluster.start({ replicasets = { 2, 1 } })
end)

local function start()
    local cluster = running()
    command.all_well(cluster.config)
    return cluster
end

local function status_of(cluster, opts)
    return assert(cluster.router:call('vshard.router.cluster_status', opts))
end

t.test('the status has every role, the buckets, and the rebalancer with its reason', function()
    local cluster = start()
    local status = status_of(cluster)
    local a = status.replicasets[cluster.a.id]
    t.eq({ a.master, a.buckets, a.ideal, a.bucket_states.active }, { cluster.a1.id, 15, 15, 15 })
    t.eq(a.removal, nil)
    local replica = a.instances[cluster.a2.id]
    t.eq({ replica.name, replica.role, replica.health }, { 'a2', 'replica', 'ok' })
    t.eq(replica.uri, 'storage@' .. cluster.a2.address)
    t.ok(replica.version and replica.lag < 30, replica)
    t.eq(status.rebalancer, {
        replicaset = cluster.a.id,
        instance = cluster.a1.id,
        reason = 'master of the eligible replicaset with the lowest id',
        running_on = { cluster.a1.id },
        state = 'balanced',
        moves = {},
        large_transfers = {},
        blockers = {},
    })
    t.eq(status.alerts, {})
end)

t.test('a frozen instance gives a partial answer, with the cause', function()
    local cluster = start()
    cluster.b1:freeze()
    t.defer(function()
        cluster.b1:thaw()
    end)
    local status = status_of(cluster, { timeout = 1 })
    local frozen = status.replicasets[cluster.b.id].instances[cluster.b1.id]
    t.eq({ frozen.role, frozen.health }, { 'unknown', 'down' })
    t.eq(frozen.cause, { kind = 'silent', text = 'did not answer in 1 s' })
    t.eq(status.replicasets[cluster.a.id].buckets, 15)
    t.eq(status.rebalancer.state, 'unknown')
    t.eq(command.alert_names(status), { 'UNREACHABLE_INSTANCE', 'MISSING_MASTER' })
    t.eq(select(2, command.run({ 'plan', cluster.config, '--timeout', '0.2' })), 3)

    local result, err = cluster.router:exec(function(config)
        local router = vshard.router.new('brief', config)
        require('fiber').new(router.stop, router)
        return router:cluster_status({ timeout = 1000 })
    end, cluster.config)
    t.eq({ result, err.name }, { nil, 'ROUTER_IS_DISABLED' })
end)

t.test('a replica that has stopped replicating is behind, and a disabled one says so', function()
    local cluster = start()
    cluster.a2:exec(function()
        box.cfg({ replication = {} })
    end)
    command.explains(cluster.config, { 'BROKEN_REPLICATION: replication from a1 to a2', 'behind' })
    cluster:apply({ cluster.a2 })
    cluster.a2:call('vshard.storage.disable')
    command.explains(cluster.config, { 'STORAGE_IS_DISABLED: a2', 'vshard.storage.enable()' })
    cluster.a2:call('vshard.storage.enable')
end)

t.test('bad options of cluster_status are refused', function()
    local cluster = start()
    for _, opts in ipairs({ 5, { timeout = 0 }, { timeout = '1' }, { timeout = 0 / 0 } }) do
        t.throws('Usage: cluster_status', status_of, cluster, opts)
    end
end)

for _, host in ipairs({ { 'luajit', '5.1' }, { 'lua5.4', '5.4' } }) do
    t.test('the status and the metrics are there in ' .. host[1], function()
        local cluster = start()
        local script = [[
            local vshard, host = require('vshard'), require('vshard.host')
            vshard.router.cfg(host.from_json(io.open(arg[1]):read('*a')))
            assert(vshard.router.callrw(1, 'app.echo', { 1 }, { timeout = 10 }))
            print(host.to_json(vshard.router.cluster_status()))
            print(vshard.metrics.prometheus())
        ]]
        local config = command.file('cluster.json', json.encode(cluster.config))
        local output, code = process.run(
            { host[1], command.file('status.lua', script), config },
            { env = paths.environment('ours', host[2]) }
        )
        t.eq(code, 0, output)
        local status = json.decode(output:match('{"[^\n]*'))
        t.eq(status.replicasets[cluster.b.id].buckets, 15)
        t.eq(status.rebalancer.instance, cluster.a1.id)
        t.ok(output:find('\nvshard_router_calls_total%b{} 1\n'), output)
    end)
end

t.test('master triggers hear of each change, outlive one that fails, and can be removed', function()
    local cluster = start()
    cluster.router:exec(function()
        app.changes = {}
        app.failing = vshard.router.on_master_change(function()
            error('a faulty trigger')
        end)
        app.trigger = vshard.router.on_master_change(function(replicaset, master, previous)
            table.insert(app.changes, { replicaset, master or 'none', previous or 'none' })
        end)
    end)
    local function changes()
        return cluster.router:exec(function()
            return app.changes
        end)
    end
    for count, step in ipairs({ { cluster.a1, false }, { cluster.a2, true } }) do
        cluster:set_writable(step[1], step[2])
        t.wait('the trigger', function()
            return #changes() >= count
        end)
    end
    local id = cluster.a.id
    local expected = { { id, 'none', cluster.a1.id }, { id, cluster.a2.id, 'none' } }
    t.eq(changes(), expected)
    t.contains(cluster.router:log(), 'a faulty trigger')

    cluster.router:exec(function()
        vshard.router.on_master_change(nil, app.failing)
        vshard.router.on_master_change(function(_, master)
            app.master = master
        end, app.trigger)
    end)
    cluster:switch(cluster.a1)
    t.wait('the new trigger', function()
        return cluster.router:exec(function()
            return app.master
        end) == cluster.a1.id
    end)
    t.eq(changes(), expected)
end)

t.test('a planned, capped rebalancing shows its progress, and wait sees it end', function()
    local cluster = start()
    local ROW = 10000
    cluster.router:exec(function(size)
        for bucket = 1, 30 do
            local row = { bucket, bucket, ('x'):rep(size) }
            assert(vshard.router.callrw(bucket, 'app.put', row, { timeout = 10 }))
        end
    end, ROW)
    local c = cluster:describe_replicaset(1)
    local plan, code = command.json({ 'plan', cluster.config })
    local from_a, from_b = { from = cluster.a.id }, { from = cluster.b.id }
    from_a.to, from_a.count, from_b.to, from_b.count = c.id, 5, c.id, 5
    for _, move in ipairs(plan.moves) do
        t.ok(move.bytes >= 5 * ROW and move.bytes < 5.1 * ROW, move)
        move.bytes = nil
    end
    t.eq({ plan.moves, code }, { { from_a, from_b }, 0 })

    -- At this cap each source sends one bucket, and then owes a pause of 1,000 s.
    cluster.config.rebalancer_max_bytes_per_second = ROW / 1000
    cluster:start_replicaset(c)
    cluster:apply({ cluster.router, cluster.a2, cluster.b1 })
    cluster:apply({ cluster.a1 })
    t.wait('two buckets to move', function()
        return status_of(cluster).rebalancer.progress.moved.buckets >= 2
    end)
    local output
    output, code = command.run({ 'wait', cluster.config, '--timeout', '1.5' })
    t.contains(output, '[######------------------------] 2 of 10 buckets moved')
    t.eq(code, 3)
    local rebalancer = status_of(cluster).rebalancer
    local progress = rebalancer.progress
    t.eq({ rebalancer.state, progress.buckets_left, progress.moved.rows }, { 'moving', 8, 2 })
    t.ok(progress.moved.bytes >= 2 * ROW and progress.moved.bytes < 2.1 * ROW, progress)
    t.ok(math.abs(progress.seconds_left * progress.per_second.buckets - 8) < 1e-6, progress)

    cluster.config.rebalancer_max_bytes_per_second = nil
    cluster:apply()
    output, code = command.run({ 'wait', cluster.config, '--interval', '0.1' })
    t.contains(output, 'Balanced.')
    t.eq(code, 0)
    t.eq(cluster.c1:call('vshard.storage.buckets_count'), 10)
    t.contains(command.run({ 'plan', cluster.config }), 'Nothing would move.')
end)
