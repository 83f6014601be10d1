-- `map_callrw`, and the turns that it takes with transfers.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(config)
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = config })
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            function app.count()
                return box.space.kv:count()
            end
            function app.hold()
                app.is_held = true
                while app.is_held do
                    require('fiber').sleep(0.005)
                end
            end
        end)
    end
    return cluster
end

local function map(cluster, func, args, opts)
    return cluster.router:call('vshard.router.map_callrw', func, args, opts or probe.PATIENT)
end

t.test('map_callrw sees each row exactly once while buckets move, and they do move', function()
    local cluster = start({ rebalancer_max_sending = 1, sched_ref_quota = 3 })
    transfers.fill_all(cluster, 50)
    cluster.router:exec(function()
        app.totals = {}
        for _ = 1, 5 do
            require('fiber').create(function()
                while not app.is_over do
                    local counts, err = vshard.router.map_callrw('app.count', {}, { timeout = 30 })
                    local total = 0
                    for _, count in pairs(counts or {}) do
                        total = total + count[1]
                    end
                    app.totals[tostring(err or total)] = true
                end
            end)
        end
    end)
    for _, weights in ipairs({ { 0, 1 }, { 1, 0 } }) do
        cluster.a.config.weight, cluster.b.config.weight = weights[1], weights[2]
        cluster:apply()
        transfers.wait_counts(cluster, { a = 30 * weights[1], b = 30 * weights[2] })
    end
    t.eq(
        cluster.router:exec(function()
            app.is_over = true
            return app.totals
        end),
        { ['1500'] = true }
    )
end)

t.test('with bucket_ids it runs where those buckets are, even after they have moved', function()
    local cluster = start({ rebalancer_mode = 'off' })
    local a, b = cluster.a.id, cluster.b.id
    t.eq(map(cluster, 'app.whoami', {}, { bucket_ids = { 1, 2 } }), { [a] = { 'a1' } })
    transfers.must_send(cluster.a1, 1, cluster.b)
    local opts = { bucket_ids = { 1 }, timeout = 30 }
    t.eq(map(cluster, 'app.whoami', {}, opts), { [b] = { 'b1' } })
    local own_arguments = cluster.router:exec(function()
        local ids = { [1] = { 'one' }, [2] = { 'two' } }
        return vshard.router.map_callrw('app.echo', {}, { bucket_ids = ids, timeout = 30 })
    end)
    t.eq(own_arguments, { [a] = { { [2] = { 'two' } } }, [b] = { { { 'one' } } } })
end)

t.test('no bucket moves under a running map function, and a failed one frees its turn', function()
    local cluster = start({ rebalancer_mode = 'off' })
    local finish = probe.background(function()
        return map(cluster, 'app.hold', {}, { bucket_ids = { 30 }, timeout = 30 })
    end)
    t.wait('the function to start', function()
        return cluster.b1:exec(function()
            return app.is_held
        end)
    end)
    for _, move in ipairs({ { cluster.a1, 1, cluster.b }, { cluster.b1, 30, cluster.a } }) do
        local _, err = transfers.send(move[1], move[2], move[3], { ref_timeout = 0.1 })
        t.eq(err.name, 'STORAGE_IS_REFERENCED')
        t.eq(transfers.holding(move[1], move[2])[1], 'active')
    end
    cluster.b1:exec(function()
        app.is_held = false
    end)
    t.ok(finish())

    local results, err, id = map(cluster, 'error', { 'on purpose' })
    t.eq({ results, id }, { nil, cluster.a.id })
    t.contains(err.message, 'on purpose')
    t.ok(transfers.send(cluster.a1, 1, cluster.b, { ref_timeout = 10 }))
end)

t.test('a reference that is never used ends with its timeout or its connection', function()
    local cluster = start({ rebalancer_mode = 'off' })
    local conn = require('net.box').connect(Cluster.uri(cluster.a1.address))
    t.eq(conn:call('vshard.storage._call', { 'storage_ref', 1, 0.2 }), 15)
    t.ok(transfers.send(cluster.a1, 1, cluster.b, { ref_timeout = 10 }))
    t.eq(
        select(2, conn:call('vshard.storage._call', { 'storage_map', 1, 'app.count' })).name,
        'STORAGE_REF_USE'
    )

    t.eq(conn:call('vshard.storage._call', { 'storage_ref', 2, 1000 }), 14)
    transfers.refused(
        'STORAGE_IS_REFERENCED',
        transfers.send(cluster.a1, 2, cluster.b, { ref_timeout = 0.1 })
    )
    conn:close()
    t.ok(transfers.send(cluster.a1, 2, cluster.b, { ref_timeout = 10 }))
end)

t.test('while both wait, references and moves alternate as their quotas say', function()
    local cluster = start({ rebalancer_mode = 'off', sched_ref_quota = 3, sched_move_quota = 2 })
    local order = cluster.a1:exec(function(source)
        local fiber, run = require('fiber'), vshard.storage._call
        local offer = { from = source, buckets = {}, spaces = {}, turn_timeout = 30, patience = 30 }
        local order, workers = {}, {}
        for i = 1, 6 do
            for _, kind in ipairs({ 'r', 'm' }) do
                local worker = fiber.new(function()
                    if kind == 'r' then
                        assert(run('storage_ref', i, 30))
                    else
                        assert(run('transfer_reserve', i, offer))
                    end
                    table.insert(order, kind)
                    fiber.sleep(0.01)
                    assert(run(kind == 'r' and 'storage_unref' or 'transfer_abort', i))
                end)
                worker:set_joinable(true)
                table.insert(workers, worker)
            end
        end
        for _, worker in ipairs(workers) do
            assert(worker:join())
        end
        return table.concat(order)
    end, cluster.b.id)
    t.eq(order, 'rrrmmrrrmmmm')
end)

t.test("a former master's reference is refused once its successor has moved a bucket", function()
    local config = { rebalancer_mode = 'off' }
    local cluster = Cluster.start({ replicasets = { 2, 1 }, config = config })
    local conn = require('net.box').connect(Cluster.uri(cluster.a1.address))
    t.defer(function()
        conn:close()
    end)
    t.eq(conn:call('vshard.storage._call', { 'storage_ref', 1, 1000 }), 15)
    cluster:switch(cluster.a2)
    transfers.must_send(cluster.a2, 1, cluster.b)
    transfers.wait_one_owner(cluster, 1, 0)
    local ok, err = conn:call('vshard.storage._call', { 'storage_map', 1, 'app.whoami' })
    t.eq({ ok, err.name }, { nil, 'STORAGE_REF_USE' })
    t.contains(err.message, 'before the function could run')
end)

t.test("a function fails if its master's successor moves a bucket while it runs", function()
    local config = { rebalancer_mode = 'off' }
    local cluster = Cluster.start({ replicasets = { 2, 1 }, config = config })
    for _, node in ipairs({ cluster.a1, cluster.b1 }) do
        node:exec(function(waits)
            function app.count_late()
                app.has_begun = true
                while waits and not app.may_end do
                    require('fiber').sleep(0.01)
                end
                return box.space._bucket:len()
            end
        end, node == cluster.a1)
    end
    local caller = require('fiber').new(function()
        return cluster.router:call('vshard.router.map_callrw', 'app.count_late', {}, probe.PATIENT)
    end)
    caller:set_joinable(true)
    t.wait('the function to begin', function()
        return cluster.a1:exec(function()
            return app.has_begun
        end)
    end)
    cluster:switch(cluster.a2)
    transfers.must_send(cluster.a2, 1, cluster.b)
    transfers.wait_one_owner(cluster, 1, 0)
    cluster.a1:exec(function()
        app.may_end = true
    end)
    local _, results, err, id = caller:join()
    t.eq({ results, err.name, id }, { nil, 'STORAGE_REF_USE', cluster.a.id })
    t.contains(err.message, 'while the function ran')
end)
