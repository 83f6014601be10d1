-- `rebalancer_balance_by = 'bytes'` on real clusters.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local fixtures = require('sizes.fixtures')
local shared = require('harness.shared')
local sketch = require('harness.sketch')
local t = require('harness.test')

local function settle(cluster)
    local args = { 'wait', cluster.config, '--interval', '0.1', '--timeout', '60' }
    local status, code = command.json(args)
    t.eq(code, 0, status)
    return status
end

local function loads_of(cluster)
    local loads, sum = {}, 0
    for i, replicaset in ipairs(cluster.replicasets) do
        loads[i] = fixtures.held(replicaset[1]).bytes
        sum = sum + loads[i]
    end
    return loads, sum / #loads
end

-- Has the rebalancer plan afresh, and waits until it has nothing more to do.
local function replan(cluster)
    local function service()
        return cluster.a1:call('vshard.storage.info', { with_services = true }).services.rebalancer
    end
    local before = service().status_idx
    cluster.a1:call('vshard.storage.rebalancer_wakeup')
    t.wait('a plan', function()
        local now = service()
        return now.status_idx > before and now.activity == 'idling', now
    end)
    return settle(cluster)
end

local skewed = shared(function()
    local cluster = Cluster.start({ replicasets = { 1, 1, 1, 1 }, config = { bucket_count = 200 } })
    local rank = 0
    for _, replicaset in ipairs(cluster.replicasets) do
        local bytes = {}
        for _, id in ipairs(fixtures.buckets_of(replicaset[1])) do
            rank = rank + 1
            bytes[id] = 2e6 / rank
        end
        fixtures.fill(replicaset[1], bytes)
    end
    return cluster
end)

t.test('a power law ends within a tenth of the mean, for the bytes that the plan named', function()
    local cluster = skewed()
    local loads, mean = loads_of(cluster)
    local over, under = loads[1] - 1.1 * mean, 0
    for i = 2, #loads do
        under = under + 0.9 * mean - loads[i]
    end
    t.ok(loads[1] > 2.64 * mean, loads)
    t.eq(settle(cluster).replicasets[cluster.a.id].bytes, loads[1])

    cluster.config.rebalancer_balance_by = 'bytes'
    command.explains(cluster.config, { "rebalancer_balance_by is 'buckets', not 'bytes'" })
    local plan, code = command.json({ 'plan', cluster.config })
    t.eq(code, 0, plan)
    -- The rebalancer comes last, so that no config cuts its plan short.
    cluster:apply({ cluster.router, cluster.b1, cluster.c1, cluster.d1 })
    cluster:apply({ cluster.a1 })
    local status, after = settle(cluster), loads_of(cluster)
    for i, replicaset in ipairs(cluster.replicasets) do
        t.ok(math.abs(after[i] / mean - 1) <= 0.1, after)
        local shown, foreseen = status.replicasets[replicaset.id], plan.replicasets[replicaset.id]
        t.eq({ shown.bytes, foreseen.bytes_after, foreseen.fits }, { after[i], after[i], true })
        t.ok(math.abs(shown.ideal_bytes - mean) < 2, shown)
    end
    local moved = fixtures.total(cluster, 'sent_bytes')
    t.eq(moved, plan.bytes)
    t.ok(moved <= 1.2 * math.max(over, under), moved / math.max(over, under))
end)

t.test('it then moves nothing, also while rows are written', function()
    local cluster = skewed()
    cluster.config.rebalancer_balance_by = 'bytes'
    cluster:apply()
    settle(cluster)
    local moved = fixtures.total(cluster, 'sent_buckets')
    cluster.router:exec(function()
        app.written = 0
        app.writer = require('fiber').create(function()
            while app.writer ~= false do
                local bucket, slot = app.written % 200 + 1, math.random(3)
                local row = { bucket * 1e6 + 9e5 + slot, bucket, ('x'):rep(math.random(300)) }
                assert(vshard.router.callrw(bucket, 'app.put', row, { timeout = 30 }))
                app.written = app.written + 1
            end
        end)
    end)
    for round = 1, 4 do
        t.wait('more writes', function()
            return cluster.router:exec(function()
                return app.written
            end) > 200 * round
        end)
        replan(cluster)
    end
    cluster.router:exec(function()
        app.writer = false
    end)
    t.eq(fixtures.total(cluster, 'sent_buckets'), moved)
end)

t.test('a bucket that is sent by hand stays, until the rebalancer is woken', function()
    local cluster = skewed()
    cluster.config.rebalancer_balance_by = 'bytes'
    cluster:apply()
    settle(cluster)
    local largest = cluster.router:call('vshard.router.top_buckets', { limit = 1 })[1]
    local from, to = cluster.a, cluster.b
    for _, replicaset in ipairs(cluster.replicasets) do
        from = replicaset.id == largest.replicaset and replicaset or from
    end
    to = from == to and cluster.c or to
    t.ok(from[1]:call('vshard.storage.bucket_send', largest.id, to.id, { timeout = 30 }))
    t.eq(settle(cluster).rebalancer.keeps_manual_moves, true)
    t.eq(replan(cluster).rebalancer.keeps_manual_moves, nil)
    local loads, mean = loads_of(cluster)
    t.ok(math.max(unpack(loads)) <= 1.1 * mean, loads)
end)

t.test('a drain leaves a pinned bucket and a locked replicaset, and loses no row', function()
    local cluster = skewed()
    local _, mean = loads_of(cluster)
    local pinned, locked = fixtures.buckets_of(cluster.b1)[1], fixtures.buckets_of(cluster.c1)
    t.ok(cluster.b1:call('vshard.storage.bucket_pin', pinned))
    cluster.config.rebalancer_balance_by = 'bytes'
    cluster.b.config.weight, cluster.c.config.lock, cluster.d.config.weight = 0, true, 2
    cluster:apply()
    command.explains(cluster.config, { 'DRAIN_BLOCKED', 'Blocked: what can move has moved.' })
    t.eq(
        { fixtures.buckets_of(cluster.b1), fixtures.buckets_of(cluster.c1) },
        { { pinned }, locked }
    )
    local loads, now = loads_of(cluster)
    t.ok(math.abs(3 * loads[1] / (loads[1] + loads[4]) - 1) <= 0.1, loads)
    t.ok(math.abs(now / mean - 1) < 1e-3, { now, mean })
end)

t.test('an empty cluster spreads over a new replicaset, and a giant bucket stays', function()
    local config = { rebalancer_balance_by = 'bytes' }
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = config })
    replan(cluster)
    t.eq(fixtures.total(cluster, 'sent_buckets'), 0)
    cluster:add_replicaset(1)
    cluster:apply()
    local count = settle(cluster).replicasets[cluster.c.id].buckets
    t.ok(count >= 9 and count <= 10, count)

    local bytes, ids = {}, fixtures.buckets_of(cluster.a1)
    for i, id in ipairs(ids) do
        bytes[id] = i == 1 and 3e6 or 2e5
    end
    fixtures.fill(cluster.a1, bytes)
    t.wait('the small ones to leave', function()
        replan(cluster)
        return #fixtures.buckets_of(cluster.a1) == 1
    end)
    t.eq(fixtures.buckets_of(cluster.a1), { ids[1] })
    local moved = fixtures.total(cluster, 'sent_buckets')
    replan(cluster)
    t.eq(fixtures.total(cluster, 'sent_buckets'), moved)
end)

for kind, cause in pairs({ upstream = 'tarantool/vshard' }) do
    t.test(('with a master that runs %s, only drains go on'):format(cause), function()
        local cluster = Cluster.start({ replicasets = { 1, 1, 1 }, kind = { c1 = kind } })
        local bytes = {}
        for _, id in ipairs(fixtures.buckets_of(cluster.a1)) do
            bytes[id] = 2e5
        end
        fixtures.fill(cluster.a1, bytes)
        cluster.b.config.weight = 0
        cluster:apply({ cluster.c1 })
        cluster.config.rebalancer_balance_by = 'bytes'
        cluster:apply({ cluster.router, cluster.b1 })
        cluster:apply({ cluster.a1 })
        command.explains(cluster.config, {
            'SIZES_UNKNOWN: only drains go on, since c1 cannot report sizes: it runs ' .. cause,
            'Next: Upgrade it',
            'Blocked: what can move has moved.',
        })
        t.eq({ #fixtures.buckets_of(cluster.a1), #fixtures.buckets_of(cluster.b1) }, { 15, 0 })
        t.eq(fixtures.held(cluster.a1).rows, 2000)
        local top, err = cluster.router:call('vshard.router.top_buckets', { limit = 3 })
        t.eq({ top, err.name, #err.buckets }, { nil, 'SIZES_UNKNOWN', 3 })
        t.contains(err.message, 'c1 runs ' .. cause)
    end)
end

t.test('plan_bytes needs no cluster, and refuses sizes that cannot be of it', function()
    local plan = require('vshard.rebalancer').plan_bytes
    local config = sketch.config('a(auto): a1 | b(auto): b1', { bucket_count = 4 })
    local a, b = sketch.id('a'), sketch.id('b')
    local sizes = { [a] = { 5e6, 3e6, 2e6, 0 } }
    t.eq(plan(config, sizes).ideal, { [a] = 5e6, [b] = 5e6 })
    t.eq(
        plan(config, sizes, { true }).moves,
        { { from = a, to = b, buckets = { 2, 3 }, bytes = 5e6 } }
    )
    t.throws('sizes of 3 buckets, but bucket_count is 4', plan, config, { [a] = { 1, 1, 1 } })
    t.throws('is given twice', plan, config, { [a] = { 1, 1, 1 }, [b] = { 1 } })
    t.throws('must be a number of bytes', plan, config, { [a] = { 1, 1, 1, 0 / 0 } })
    t.throws('gone holds buckets', plan, config, { gone = { 1, 1, 1, 1 } })
    t.throws('Usage', plan, config)
end)
