-- Replicas that lag, masters that change, and destinations that refuse: no row is lost, and a
-- bucket never has two writable owners.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(options)
    options = options or {}
    options.config = options.config or {}
    options.config.rebalancer_mode = options.config.rebalancer_mode or 'off'
    local cluster = Cluster.start(options)
    for _, replicaset in ipairs(cluster.replicasets) do
        t.wait(replicaset.name .. ' to catch up', function()
            return replicaset[1]:call('vshard.storage.rebalancer_request_state')
        end)
    end
    return cluster
end

-- Has a node stop replicating in the middle of a transfer: its replication fails at that row.
local function break_at_row(node, id)
    node:exec(function(key)
        app.breaker = box.space.kv:on_replace(function(_, new)
            if new and new.id == key then
                error('replication stops here')
            end
        end)
    end, id)
    return function()
        node:exec(function()
            box.space.kv:on_replace(nil, app.breaker)
        end)
        transfers.cut_off(node)()
    end
end

-- The same, where a bucket gets that status. The node's own changes, as master, go through.
local function break_at_status(node, status)
    node:exec(function(name)
        box.space._bucket:on_replace(function(_, new)
            if new and new.status == name and box.session.type() == 'applier' then
                error('replication stops here')
            end
        end)
    end, status)
end

for _, kind in ipairs({ 'ours', 'upstream' }) do
    local name =
        'the source keeps every row when a replica of the destination (%s) stops, then leads'
    t.test(name:format(kind), function()
        local cluster = start({ kind = { b1 = kind, b2 = kind } })
        local rows = 40000
        transfers.fill(cluster.a1, 1, rows)
        local mend = break_at_row(cluster.b2, 1e6 + rows / 2)
        local sent, err = transfers.send(cluster.a1, 1, cluster.b)
        t.eq(sent, nil)
        t.contains(err.message, kind == 'ours' and cluster.b2.id or cluster.b1.id)
        t.eq(transfers.holding(cluster.a1, 1), { 'active', rows })
        t.eq(probe.writer(cluster.router, 1), 'a1')

        cluster:set_writable(cluster.b1, false)
        cluster:set_writable(cluster.b2, true)
        t.eq(transfers.holding(cluster.b2, 1)[1], 'receiving')
        local reason = kind == 'ours' and 'MASTER_NOT_SYNCED' or 'BUCKET_ALREADY_EXISTS'
        transfers.refused(reason, transfers.send(cluster.a1, 1, cluster.b, { timeout = 2 }))
        mend()
        t.eq(transfers.wait_one_owner(cluster, 1, rows), 'a')
        transfers.must_send(cluster.a1, 1, cluster.b)
        t.eq(transfers.wait_one_owner(cluster, 1, rows), 'b')
    end)
end

t.test("upstream's source keeps every row when a replica of our destination stops", function()
    local cluster = start({ kind = { a1 = 'upstream', a2 = 'upstream' } })
    transfers.fill(cluster.a1, 1, 3000)
    local mend = break_at_row(cluster.b2, 1e6 + 2999)
    transfers.refused(cluster.b2.id, transfers.send(cluster.a1, 1, cluster.b))
    t.eq(transfers.holding(cluster.a1, 1)[2], 3000)
    mend()
    t.eq(transfers.wait_one_owner(cluster, 1, 3000), 'a')
end)

t.test(
    "a replica that missed 'sent' takes no writes to the bucket when it is made master",
    function()
        local cluster = start()
        transfers.fill(cluster.a1, 1, 10)
        break_at_status(cluster.a2, 'sent')
        t.ok(transfers.send(cluster.a1, 1, cluster.b))
        cluster.a1:kill()
        cluster:set_writable(cluster.a2, true)
        t.eq(transfers.holding(cluster.a2, 1), { 'sending', 10 })
        transfers.refused(
            'TRANSFER_IS_IN_PROGRESS',
            cluster.a2:call('vshard.storage.call', 1, 'write', 'app.whoami')
        )

        cluster.a.config.replicas[cluster.a1.id] = nil
        cluster:apply()
        t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    end
)

t.test('no bucket leaves while a replica of its source would go on taking it for active', function()
    local cluster = start()
    local resume = transfers.cut_off(cluster.a2)
    t.contains(select(2, transfers.send(cluster.a1, 1, cluster.b)).message, cluster.a2.id)
    t.eq(transfers.holding(cluster.b1, 1)[1], 'absent')
    resume()
    transfers.must_send(cluster.a1, 1, cluster.b)
end)

t.test(
    'a bucket that was sent on before its first source recovered is not revived there',
    function()
        local cluster = start({ replicasets = { 2, 1, 1 } })
        transfers.fill(cluster.a1, 1, 10)
        break_at_status(cluster.a2, 'sent')
        t.ok(transfers.send(cluster.a1, 1, cluster.b))
        cluster.a1:kill()
        cluster.a2:kill()
        transfers.must_send(cluster.b1, 1, cluster.c)
        transfers.wait_holding(cluster.b1, 1, 'absent', 0)
        -- Now b does not even remember the bucket.
        cluster.b1:kill()
        cluster:start_storage(cluster.b1, true)

        cluster.a.config.replicas[cluster.a1.id] = nil
        cluster:apply()
        cluster:start_storage(cluster.a2, true)
        t.eq(transfers.wait_one_owner(cluster, 1, 10), 'c')
    end
)

t.test("the source deletes nothing until the destination's replica knows that it owns", function()
    local cluster = start()
    transfers.fill(cluster.a1, 1, 10)
    break_at_status(cluster.b2, 'active')
    t.ok(transfers.send(cluster.a1, 1, cluster.b))
    transfers.wait_complaint(cluster.a1, 'is waiting for its replicas')
    t.eq(transfers.holding(cluster.a1, 1), { 'sent', 10 })

    cluster.b1:kill()
    t.eq(transfers.holding(cluster.b2, 1), { 'receiving', 10 })
    cluster:set_writable(cluster.b2, true)
    cluster.b.config.replicas[cluster.b1.id] = nil
    cluster:apply()
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
end)

t.test(
    'a write that a former master is still running holds the bucket, and travels with it',
    function()
        local cluster =
            start({ master = 'fixed', config = { read_only = false, sync_timeout = 0 } })
        t.ok(cluster.a1:call('vshard.storage.bucket_refrw', 1))
        cluster:switch(cluster.a2)
        local sent, err = transfers.send(cluster.a2, 1, cluster.b, { ref_timeout = 0.1 })
        t.eq(sent, nil)
        t.contains(err.message, 'a write is using it on ' .. cluster.a1.id)

        local sending = probe.background(function()
            return transfers.send(cluster.a2, 1, cluster.b)
        end)
        transfers.wait_holding(cluster.a1, 1, 'readonly', 0)
        cluster.a1:exec(function()
            app.put(1, 1, 'late')
            assert(vshard.storage.bucket_unrefrw(1))
        end)
        t.ok(sending())
        t.eq(transfers.wait_one_owner(cluster, 1, 1), 'b')
    end
)

t.test('rows stay for as long as a call reads them, on the master or on a replica', function()
    local cluster = start()
    for bucket, reader in ipairs({ cluster.a1, cluster.a2 }) do
        transfers.fill(cluster.a1, bucket, 10)
        t.ok(reader:call('vshard.storage.bucket_refro', bucket))
        transfers.must_send(cluster.a1, bucket, cluster.b)
        transfers.wait_complaint(
            cluster.a1,
            ("bucket %d stays 'sent': a call is reading it"):format(bucket)
        )
        t.eq(transfers.holding(reader, bucket), { 'sent', 10 })
        t.eq(
            select(2, reader:call('vshard.storage.bucket_refro', bucket)).destination,
            cluster.b.id
        )
        t.ok(reader:call('vshard.storage.bucket_unrefro', bucket))
        t.eq(transfers.wait_one_owner(cluster, bucket, 10), 'b')
    end
end)

local REFUSALS = {
    ['lacks a space'] = {
        says = 'kv',
        harm = function()
            box.space.kv:rename('other')
        end,
        mend = function()
            box.space.other:rename('kv')
        end,
    },
    ['rejects a row'] = {
        says = 'Duplicate key',
        harm = function()
            box.space.kv:insert({ 1e6 + 1500, 30, 'in the way' })
        end,
        mend = function()
            box.space.kv:delete(1e6 + 1500)
        end,
    },
    ['drops rows in a trigger'] = {
        says = 'a trigger dropped it',
        harm = function()
            app.filter = box.space.kv:before_replace(function(old, new)
                if new and new[1] == 1e6 + 7 then
                    return old
                end
            end)
        end,
        mend = function()
            box.space.kv:before_replace(nil, app.filter)
        end,
    },
    ['runs out of memory'] = {
        says = 'of its memtx_memory',
        harm = function()
            local ballast = box.schema.space.create('ballast', { temporary = true })
            ballast:create_index('pk')
            local count = 0
            while pcall(ballast.insert, ballast, { count, ('x'):rep(10000) }) do
                count = count + 1
            end
        end,
        mend = function()
            box.cfg({ memtx_memory = 256 * 1024 * 1024 })
        end,
    },
}

for name, refusal in pairs(REFUSALS) do
    t.test(
        ('when the destination %s, the source keeps serving and says why'):format(name),
        function()
            local config = { rebalancer_mode = 'auto', memtx_memory = 64 * 1024 * 1024 }
            local cluster = start({ replicasets = { 1, 1 }, config = config })
            transfers.fill(cluster.a1, 1, 2000, ('x'):rep(5000))
            cluster.b1:exec(refusal.harm)
            cluster.a.config.weight = 0
            cluster:apply()
            transfers.wait_complaint(cluster.a1, refusal.says)
            t.contains(transfers.complaints(cluster.a1), 'REBALANCING_BLOCKED')
            t.eq(probe.writer(cluster.router, 1), 'a1')
            t.eq(transfers.holding(cluster.a1, 1)[2], 2000)
            cluster.b1:exec(refusal.mend)
            transfers.wait_counts(cluster, { a = 0, b = 30 })
            t.eq(transfers.holding(cluster.b1, 1), { 'active', 2000 })
        end
    )
end

t.test('retries against a destination that keeps refusing back off', function()
    local cluster = start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'auto' } })
    cluster.b1:exec(function()
        app.attempts = {}
        box.space._bucket:on_replace(function()
            table.insert(app.attempts, require('clock').monotonic())
            error('not now')
        end)
    end)
    cluster.a.config.weight = 0
    cluster:apply()
    local times = t.wait('seven attempts', function()
        return cluster.b1:exec(function()
            return #app.attempts >= 7 and app.attempts
        end)
    end)
    t.ok(times[7] - times[6] >= 1.5, times)
end)

t.test('a row written with no reference during a locked copy arrives', function()
    local cluster = start({ replicasets = { 1, 1 } })
    transfers.fill(cluster.a1, 1, 10)
    transfers.trap(cluster.b1, 1, 'rows', 'after')
    local sending = probe.background(function()
        return transfers.send(cluster.a1, 1, cluster.b)
    end)
    transfers.wait_trapped(cluster.b1)
    cluster.a1:call('app.put', 1, 1, 'unannounced')
    cluster.b1:thaw()
    t.eq({ sending() }, { true })
    t.eq(transfers.wait_one_owner(cluster, 1, 11), 'b')
end)

t.test('_bucket refuses a change that no transfer could make', function()
    local node = start({ replicasets = { 1 } }).a1
    for _, change in ipairs({
        'box.space._bucket:delete(1)',
        "box.space._bucket:replace({ 1, 'garbage' })",
        "box.space._bucket:replace({ 1, 'sending', 'b' })",
        "box.space._bucket:insert({ 31, 'active' })",
    }) do
        t.throws('BUCKET_INVALID_UPDATE', node.exec, node, loadstring(change))
    end
    t.throws('truncating _bucket', node.exec, node, loadstring('box.space._bucket:truncate()'))
    t.eq(node:call('vshard.storage.info').bucket.active, 30)

    -- A change that is rolled back leaves the bucket as it was.
    t.ok(node:exec(function()
        assert(vshard.storage.call(1, 'write', 'app.whoami'))
        box.begin()
        box.space._bucket:replace({ 1, 'readonly' })
        assert(not vshard.storage.bucket_refrw(1))
        box.rollback()
        return vshard.storage.call(1, 'write', 'app.whoami')
    end))
end)

t.test(
    'a replica that freezes amid a large bucket stops neither its return nor the clean-up',
    function()
        local cluster, count = start({ replicasets = { 1, 2 } }), 35000
        transfers.fill(cluster.a1, 1, count)
        transfers.trap(cluster.b2, 1, 'rows', 'before')
        local sent, err = transfers.send(cluster.a1, 1, cluster.b, { timeout = 60 })
        t.eq(sent, nil)
        t.contains(t.show(err), cluster.b2.id)
        t.eq(transfers.holding(cluster.a1, 1), { 'active', count })
        transfers.wait_holding(cluster.b1, 1, 'garbage', 0)
        cluster.b2:thaw()
        t.eq(transfers.wait_one_owner(cluster, 1, count), 'a')
    end
)
