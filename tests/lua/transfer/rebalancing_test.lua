-- The rebalancer on real clusters: the data follows the config, under writes.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

for _, case in ipairs({ { 'memtx', 'auto' }, { 'vinyl', 'fixed' } }) do
    local name = 'grow, reweigh and drain end balanced with every row once (%s, %s masters)'
    t.test(name:format(case[1], case[2]), function()
        local cluster = Cluster.start({ engine = case[1], master = case[2] })
        transfers.fill_all(cluster, 150)
        local finish_writes = transfers.start_writes(cluster)

        cluster:add_replicaset(2)
        cluster:apply()
        transfers.wait_counts(cluster, { a = 10, b = 10, c = 10 })
        cluster.b.config.weight = 4
        cluster:apply()
        transfers.wait_counts(cluster, { a = 5, b = 20, c = 5 })
        cluster.a.config.weight = 0
        cluster:apply()
        transfers.wait_counts(cluster, { a = 0, b = 24, c = 6 })

        finish_writes()
        t.eq(transfers.census(cluster).row, 30 * 150)
    end)
end

local FORGETS_TRANSACTIONS = _TARANTOOL:find('^2%.6%.0%-')

local function make_synchronous(master, space)
    master:exec(function(name)
        if box.ctl.promote then
            box.ctl.promote()
        end
        box.space._space:update(box.space[name].id, { { '=', 'flags', { is_sync = true } } })
    end, space)
end

t.test('a drain works on synchronous spaces, and on 3.x under MVCC', function()
    local has_manager = tonumber(_TARANTOOL:match('^%d+')) >= 3 or nil
    local config = {
        replication_synchro_quorum = 2,
        replication_synchro_timeout = 30,
        memtx_use_mvcc_engine = has_manager,
    }
    local cluster = Cluster.start({ config = config })
    for _, master in ipairs({ cluster.a1, cluster.b1 }) do
        make_synchronous(master, 'kv')
        if FORGETS_TRANSACTIONS then
            make_synchronous(master, '_bucket')
        end
    end
    transfers.fill_all(cluster, 150)
    local finish_writes = transfers.start_writes(cluster)
    cluster.a.config.weight = 0
    cluster:apply()
    transfers.wait_counts(cluster, { a = 0, b = 30 })
    finish_writes()
    t.eq(transfers.census(cluster).row, 30 * 150)
end)

t.test(
    'on 2.6.0 no bucket leaves or arrives beside a synchronous space, until _bucket is one',
    function()
        if not FORGETS_TRANSACTIONS then
            t.skip('only Tarantool 2.6.0 has the fault that this guards against')
        end
        local cluster =
            Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
        make_synchronous(cluster.a1, 'kv')
        for _, move in ipairs({ { cluster.a1, 1, cluster.b }, { cluster.b1, 30, cluster.a } }) do
            local _, err = transfers.send(move[1], move[2], move[3], probe.PATIENT)
            t.contains(err.message, cluster.a.id .. ', space kv is synchronous and _bucket is not')
            t.eq(transfers.holding(move[1], move[2]), { 'active', 0 })
        end
        make_synchronous(cluster.a1, '_bucket')
        transfers.must_send(cluster.a1, 1, cluster.b)
        transfers.must_send(cluster.b1, 30, cluster.a)
    end
)

t.test('pinned buckets stay, and a locked replicaset neither gives nor takes', function()
    local cluster = Cluster.start({ replicasets = { 1, 1, 1 } })
    for bucket = 1, 3 do
        t.ok(cluster.a1:call('vshard.storage.bucket_pin', bucket))
    end
    cluster.a.config.weight, cluster.c.config.lock = 0, true
    cluster:apply()
    transfers.wait_counts(cluster, { a = 3, b = 17, c = 10 })
    t.eq(cluster.a1:call('vshard.storage.buckets_discovery'), { 1, 2, 3 })
    t.eq(select(2, transfers.send(cluster.a1, 1, cluster.b)).name, 'BUCKET_IS_PINNED')
    t.eq(select(2, transfers.send(cluster.b1, 11, cluster.c)).name, 'REPLICASET_IS_LOCKED')
    t.eq(select(2, transfers.send(cluster.c1, 21, cluster.b)).name, 'REPLICASET_IS_LOCKED')
end)

t.test('no more buckets are sending or receiving at once than the config allows', function()
    for option, status in pairs({ max_sending = 'sending', max_receiving = 'receiving' }) do
        local config = { ['rebalancer_' .. option] = 2 }
        local cluster = Cluster.start({ replicasets = { 1, 1, 1 }, config = config })
        local watched = status == 'sending' and cluster.a1 or cluster.c1
        watched:exec(function(name)
            app.most = 0
            box.space._bucket:on_replace(function()
                app.most = math.max(app.most, box.space._bucket.index.status:count(name))
            end)
        end, status)
        cluster.a.config.weight, cluster.b.config.weight = 0, 0
        cluster:apply()
        transfers.wait_counts(cluster, { a = 0, b = 0, c = 30 })
        t.eq(
            watched:exec(function()
                return app.most
            end),
            2,
            option
        )
    end
end)

-- Makes b1 hold each arriving bucket until `app.is_open` is set.
local function gate(cluster)
    cluster.b1:exec(function()
        local host = require('vshard.storage.host')()
        local commit = host.commit
        function host.commit(changes)
            commit(changes)
            while box.space._bucket.index.status:count('receiving') > 0 and not app.is_open do
                require('fiber').sleep(0.01)
            end
        end
    end)
    return function()
        cluster.b1:exec(function()
            app.is_open = true
        end)
    end
end

local function start_gated_drain()
    local cluster =
        Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_max_sending = 1 } })
    local open = gate(cluster)
    cluster.a.config.weight = 0
    cluster:apply({ cluster.b1 })
    cluster:apply({ cluster.a1 })
    t.wait('the first transfer', function()
        return cluster.b1:call('vshard.storage.info').bucket.receiving == 1
    end)
    return cluster, open
end

local function generations(cluster)
    local sum = 0
    for _, node in ipairs(cluster.storages) do
        for _, bucket in pairs(node:call('vshard.storage.buckets_info')) do
            sum = sum + bucket.generation
        end
    end
    return sum
end

t.test("with rebalancer_mode 'off' the transfer under way ends, and no other begins", function()
    local cluster, open = start_gated_drain()
    cluster.config.rebalancer_mode = 'off'
    cluster:apply()
    open()
    transfers.wait_counts(cluster, { a = 14, b = 16 })
    t.eq(probe.rebalancers(cluster), {})
    t.eq(generations(cluster), 1)
end)

t.test('a weight that is put back drops the old plan at once', function()
    local cluster, open = start_gated_drain()
    cluster.a.config.weight = 1
    cluster:apply()
    open()
    t.wait('one bucket to leave and one to return', function()
        return generations(cluster) >= 2
    end)
    transfers.wait_counts(cluster, { a = 15, b = 15 })
    t.eq(generations(cluster), 2)
end)

t.test('rebalancer_disable on any master stops the moves until rebalancer_enable', function()
    local cluster, open = start_gated_drain()
    cluster.a1:call('vshard.storage.rebalancer_disable')
    cluster.b1:call('vshard.storage.rebalancer_disable')
    open()
    transfers.wait_counts(cluster, { a = 14, b = 16 })
    cluster.a1:call('vshard.storage.rebalancer_enable')
    transfers.wait_complaint(
        cluster.a1,
        'rebalancer_disable() was called on instance ' .. cluster.b1.id
    )
    t.eq(generations(cluster), 1)
    cluster.b1:call('vshard.storage.rebalancer_enable')
    transfers.wait_counts(cluster, { a = 0, b = 30 })
end)

t.test('a bucket that a long write holds is passed over, and goes once it is free', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    t.ok(cluster.a1:call('vshard.storage.bucket_refrw', 1))
    cluster.a.config.weight = 0
    cluster:apply()
    t.wait('the other buckets to leave', function()
        return cluster.a1:call('vshard.storage.buckets_count') == 1
    end)
    transfers.wait_complaint(cluster.a1, 'a write is using bucket 1')
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefrw', 1))
    transfers.wait_counts(cluster, { a = 0, b = 30 })
end)

t.test('two rebalancers at once lose nothing, and the cluster ends balanced', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    transfers.fill_all(cluster, 20)
    local finish_writes = transfers.start_writes(cluster)
    cluster:add_replicaset(1)
    cluster:apply({ cluster.router })
    for _, node in ipairs(cluster.storages) do
        node.config.rebalancer = true
        cluster:apply({ node })
        node.config.rebalancer = nil
    end
    t.eq(probe.rebalancers(cluster), { 'a1', 'b1', 'c1' })
    transfers.wait_counts(cluster, { a = 10, b = 10, c = 10 })
    finish_writes()
    t.eq(transfers.census(cluster).row, 30 * 20)
end)

t.test('a dead replica of the source is found before any bucket is locked, and named', function()
    local cluster = Cluster.start({ replicasets = { 2, 1 } })
    t.wait('the master to catch up', function()
        return cluster.a1:call('vshard.storage.rebalancer_request_state')
    end)
    cluster.a2:kill()
    cluster.a1:exec(function()
        app.changes = 0
        box.space._bucket:on_replace(function()
            app.changes = app.changes + 1
        end)
    end)
    cluster.a.config.weight = 0
    cluster:apply()
    t.wait('the alert', function()
        local alerts = cluster.a1:call('vshard.storage.info').alerts
        t.eq(alerts[#alerts][1], 'REBALANCING_BLOCKED')
        t.contains(alerts[#alerts][2], cluster.a2.id)
        return true
    end)
    t.eq(
        cluster.a1:exec(function()
            return app.changes
        end),
        0
    )
    cluster:start_storage(cluster.a2)
    transfers.wait_counts(cluster, { a = 0, b = 30 })
end)

t.test('a dead former master blocks moves, and the status names it and the way out', function()
    local cluster = Cluster.start({ replicasets = { 1, 2 } })
    cluster.b1:kill()
    cluster:set_writable(cluster.b2, true)
    cluster.b.config.weight = 0
    cluster:apply()
    for _, node in ipairs({ cluster.a1, cluster.b2 }) do
        transfers.wait_complaint(node, 'caught up with instance ' .. cluster.b1.id)
        transfers.wait_complaint(node, 'remove it from the config')
    end
    t.eq(probe.writer(cluster.router, 30), 'b2')
    cluster.b.config.replicas[cluster.b1.id] = nil
    cluster:apply()
    transfers.wait_counts(cluster, { a = 30, b = 0 })
end)

t.test('a bootstrap that one replicaset refused is finished by the next', function()
    local cluster = Cluster.start({ replicasets = { 1, 1, 1 }, bootstrap = false })
    cluster.b1:exec(function()
        app.refuse = box.space._bucket:on_replace(function()
            error('not now')
        end)
    end)
    local done, err = cluster.router:call('vshard.router.bootstrap')
    t.eq(done, nil)
    t.contains(err.message, 'not now')
    t.eq(cluster.a1:call('vshard.storage.buckets_count'), 10)
    cluster.b1:kill()
    cluster:start_storage(cluster.b1, true)

    t.wait('the second bootstrap', function()
        return cluster.router:call('vshard.router.bootstrap')
    end)
    transfers.wait_counts(cluster, { a = 10, b = 10, c = 10 })
    t.eq(select(2, cluster.router:call('vshard.router.bootstrap')).name, 'NON_EMPTY')

    -- To a router whose config is behind, the buckets of c are missing. It must not create them.
    local stale = table.deepcopy(cluster.config)
    stale.sharding[cluster.c.id] = nil
    t.eq(
        select(2, cluster:add_router('stale', stale):call('vshard.router.bootstrap')).name,
        'NON_EMPTY'
    )
end)
