-- Replicasets that are short of memory.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local command = require('operators.command')
local fixtures = require('sizes.fixtures')
local t = require('harness.test')

local MIB = 1024 * 1024
local SMALL, ROW = 64 * MIB, 10000

local function raise_limit(node)
    node.config.memtx_memory = nil
    node:exec(function(limit)
        box.cfg({ memtx_memory = limit })
    end, 8 * SMALL)
end

t.test('a bucket that a replica has no room for is refused before the copy', function()
    local cluster = Cluster.start({
        replicasets = { 1, 2 },
        prepare = function(unstarted)
            unstarted.b2.config.memtx_memory = SMALL
        end,
    })
    local large = fixtures.buckets_of(cluster.a1)[1]
    fixtures.fill(cluster.a1, { [large] = 40 * MIB }, ROW)
    local sent, err = cluster.a1:call('vshard.storage.bucket_send', large, cluster.b.id)
    t.eq({ sent, err.name, err.bucket_id, err.replicaset }, { nil, 'NO_ROOM', large, cluster.b.id })
    t.contains(err.message, 'b2 has')
    t.eq(cluster.a1:call('vshard.storage.bucket_stat', large).opts, nil, 'it was never sending')

    cluster.a.config.weight = 0
    local plan, code = command.json({ 'plan', cluster.config })
    t.eq({ plan.replicasets[cluster.b.id].fits, code }, { false, 1 })
    t.eq(
        { plan.bytes, command.alert_names(plan) },
        { fixtures.held(cluster.a1).bytes, { 'NO_ROOM' } }
    )
    t.contains(command.run({ 'plan', cluster.config }), 'does not fit')

    -- The other buckets go past it.
    cluster:apply()
    local output = command.explains(cluster.config, {
        'it still owns 1 bucket.',
        'NO_ROOM: a1 cannot send buckets',
        ('has no room for bucket %d'):format(large),
        'Next: Raise memtx_memory',
    })
    t.lacks(output, 'REBALANCING_BLOCKED')
    t.eq(fixtures.total(cluster, 'received_bytes'), 0)
    raise_limit(cluster.b2)
    cluster:apply()
    t.contains(command.all_well(cluster.config), 'is safe to remove')
    -- The estimate errs on the safe side, and not by much.
    local used = command.json({ 'status', cluster.config }).replicasets[cluster.b.id].memory.used
    local foreseen = plan.replicasets[cluster.b.id].memory_after.used
    t.ok(foreseen >= used and foreseen < 1.15 * used, { foreseen, used })
end)

t.test('two buckets that fit only one at a time are not both let in', function()
    local cluster = Cluster.start({
        replicasets = { 1, 1 },
        config = { rebalancer_mode = 'off' },
        prepare = function(unstarted)
            unstarted.b1.config.memtx_memory = SMALL
        end,
    })
    local ids, names = fixtures.buckets_of(cluster.a1), {}
    fixtures.fill(cluster.a1, { [ids[1]] = 22 * MIB, [ids[2]] = 22 * MIB }, ROW)
    Cluster.each({ ids[1], ids[2] }, function(id)
        local _, err =
            cluster.a1:call('vshard.storage.bucket_send', id, cluster.b.id, { timeout = 60 })
        table.insert(names, err and err.name or 'sent')
    end)
    table.sort(names)
    t.ok(names[1] == 'TOO_MANY_RECEIVING' or names[1] == 'NO_ROOM', names)
    t.eq(names[2], 'sent')
end)

for _, row in ipairs({ 10000, 100 }) do
    t.test(('LOW_MEMORY comes before memtx refuses a row of %d bytes'):format(row), function()
        local config = { memtx_memory = 52 * MIB, wal_mode = 'none' }
        local cluster = Cluster.start({ replicasets = { 1 }, config = config })
        t.throws('Failed to allocate', fixtures.fill, cluster.a1, { 52 * MIB }, row)
        t.eq(command.alert_names((command.json({ 'status', cluster.config }))), { 'LOW_MEMORY' })
    end)
end

local function start_small_b1(options)
    return Cluster.start({
        replicasets = { 1, 1 },
        config = { rebalancer_mode = 'off' },
        prepare = function(unstarted)
            for key, value in pairs(options) do
                unstarted.b1.config[key] = value
            end
        end,
    })
end

local function check_no_room(cluster, bucket)
    local sent, err =
        cluster.a1:call('vshard.storage.bucket_send', bucket, cluster.b.id, { timeout = 60 })
    t.eq({ sent, err and err.name }, { nil, 'NO_ROOM' }, err)
    t.eq(command.alert_names((command.json({ 'status', cluster.config }))), { 'LOW_MEMORY' })
end

t.test("memory that the system's allocator holds is counted", function()
    Declared.needs(2, 10)
    local cluster = start_small_b1({ memtx_memory = SMALL, memtx_allocator = 'system' })
    local bucket, own = fixtures.buckets_of(cluster.a1)[1], fixtures.buckets_of(cluster.b1)[1]
    fixtures.fill(cluster.a1, { [bucket] = MIB }, ROW)
    t.throws('Failed to allocate', fixtures.fill, cluster.b1, { [own] = SMALL }, ROW)
    check_no_room(cluster, bucket)
end)

t.test('holes that deleted rows have left are no room for larger rows', function()
    local cluster = start_small_b1({ memtx_memory = SMALL })
    local bucket, own = fixtures.buckets_of(cluster.a1)[1], fixtures.buckets_of(cluster.b1)[1]
    fixtures.fill(cluster.a1, { [bucket] = 10 * MIB }, 3 * ROW)
    t.throws('Failed to allocate', fixtures.fill, cluster.b1, { [own] = SMALL }, ROW)
    local items = cluster.b1:exec(function()
        box.rollback() -- The transaction that met the limit is still open.
        for _, row in box.space.kv:pairs() do
            if row.id % 3 ~= 0 then
                box.space.kv:delete(row.id)
            end
        end
        collectgarbage()
        collectgarbage()
        return box.slab.info()
    end)
    t.ok(items.items_used < items.items_size / 2, items)
    check_no_room(cluster, bucket)
end)

t.test('large rows of many sizes are stopped before memtx is full', function()
    local cluster = start_small_b1({ memtx_memory = 128 * MIB })
    cluster.a1:exec(function()
        box.cfg({ memtx_memory = 2048 * 1024 * 1024 })
    end)
    local bucket, own = fixtures.buckets_of(cluster.a1)[1], fixtures.buckets_of(cluster.b1)[1]
    cluster.a1:exec(function(id)
        for i = 1, 220 do
            box.space.kv:replace({ i, id, ('x'):rep(900000 * 0.975 ^ (i % 80)) })
        end
    end, bucket)
    local sent, err =
        cluster.a1:call('vshard.storage.bucket_send', bucket, cluster.b.id, { timeout = 60 })
    t.eq({ sent, err and err.name }, { nil, 'NO_ROOM' }, err)
    fixtures.fill(cluster.b1, { [own] = MIB }, 100)
    t.eq(fixtures.held(cluster.a1, bucket).rows, 220)
end)

t.test('the runbook mends a replicaset that is running out of memory', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { memtx_memory = SMALL } })
    local ids = fixtures.buckets_of(cluster.a1)
    local bytes = { [ids[1]] = 8 * MIB }
    for i = 2, #ids do
        bytes[ids[i]] = 2.25 * MIB
    end
    fixtures.fill(cluster.a1, bytes, ROW)
    -- Memory that is not the buckets' brings it over the line.
    cluster.a1:exec(function()
        local other = box.schema.space.create('other')
        other:create_index('pk')
        for _ = 1, 200 do
            other:auto_increment({ ('x'):rep(10000) })
        end
    end)

    local steps = fixtures.runbook(cluster, 'A replicaset is running out of memory')
    local output, code = steps.shell('vshard status cluster.yaml')
    t.contains(output, 'LOW_MEMORY: memtx is at least 90% full on a1')
    t.ok(output:find(' 39%.%d MiB +9%d%%'), output)
    t.eq(code, 1)
    steps.lua(cluster.a1, 'box.cfg{memtx_memory = box.cfg.memtx_memory * 1.25}')
    cluster.a1.config.memtx_memory = SMALL * 1.25
    t.ok(steps.shell('vshard top cluster.yaml'):find('\n%S+ +' .. ids[1] .. ' +839 +8%.0 MiB'))
    steps.set("rebalancer_balance_by = 'bytes'")
    output, code = steps.shell('vshard plan cluster.yaml')
    t.eq({ select(2, output:gsub(' fits\n', '')), code }, { 2, 0 }, output)
    cluster:apply()
    output, code = steps.shell('vshard wait cluster.yaml')
    t.eq(code, 0, output)
    t.lacks(output, 'LOW_MEMORY')
    local here, there = fixtures.held(cluster.a1).bytes, fixtures.held(cluster.b1).bytes
    t.ok(math.abs(2 * here / (here + there) - 1) <= 0.1, { here, there })
end)
