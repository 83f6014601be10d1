-- The command on a cluster of upstream's storages, which tell less.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local shared = require('harness.shared')
local t = require('harness.test')

local running = shared(function()
    return Cluster.start({
        kind = 'upstream',
        replicasets = { 2, 1 },
        config = { bucket_count = 6 },
    })
end)

local function start()
    t.needs('VSHARD_UPSTREAM')
    return running()
end

t.test("roles and buckets of upstream's storages are shown", function()
    local cluster = start()
    command.all_well(cluster.config)
    local status = command.json({ 'status', cluster.config })
    local a = status.replicasets[cluster.a.id]
    t.eq({ a.master, a.buckets, a.ideal }, { cluster.a1.id, 3, 3 })
    t.eq(a.instances[cluster.a2.id].role, 'replica')
    t.eq(a.instances[cluster.a2.id].version, nil)
    t.eq(status.rebalancer.instance, cluster.a1.id)
end)

t.test("a drain of upstream's storages is followed to a pinned bucket, then to its end", function()
    local cluster = start()
    local pinned = cluster.b1:call('vshard.storage.buckets_discovery')[1]
    t.ok(cluster.b1:call('vshard.storage.bucket_pin', pinned))
    cluster.b.config.weight = 0
    local plan = command.json({ 'plan', cluster.config })
    t.eq(plan.moves, { { from = cluster.b.id, to = cluster.a.id, count = 2 } })
    command.explains(cluster.config, { 'DRAIN_BLOCKED', '1 pinned bucket: ' .. pinned })

    t.ok(cluster.b1:call('vshard.storage.bucket_unpin', pinned))
    cluster:apply()
    t.wait("upstream's rebalancer, which sleeps for 10 s after a false start", function()
        cluster.a1:call('vshard.storage.rebalancer_wakeup')
        return cluster.a1:call('vshard.storage.buckets_count') > 3
    end)
    local status, code = command.json({ 'wait', cluster.config, '--interval', '0.1' })
    t.eq(code, 0)
    t.eq(status.replicasets[cluster.b.id].removal.is_safe, true)
    t.eq(cluster.b1:call('vshard.storage.buckets_count'), 0)
end)

-- Last, because upstream refuses to drop the second copy.
t.test("the doctor finds a doubled bucket among upstream's, and says what it skipped", function()
    local cluster = start()
    local bucket = cluster.a1:call('vshard.storage.buckets_discovery')[1]
    cluster.b1:call('vshard.storage.bucket_force_create', bucket)
    local result, code = command.json({ 'doctor', cluster.config, '--stuck-after', '0.01' })
    t.eq(result.findings.doubled, { [tostring(bucket)] = { cluster.a.id, cluster.b.id } })
    t.contains(result.not_checked[1], 'the rows of ' .. cluster.a.id)
    t.eq(code, 1)
end)
