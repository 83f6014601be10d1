-- What release 0.1 stored opens in this one. The two releases never run together.

local Cluster = require('harness.cluster')
local paths = require('harness.paths')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local BUCKETS, ROWS = 10, 50

local function start(options)
    options.kind, options.config = 'first', { bucket_count = BUCKETS, rebalancer_mode = 'off' }
    return Cluster.start(options)
end

-- Kills every process, and starts them all on this release.
local function reopen(cluster)
    for _, node in ipairs(cluster.nodes) do
        node:kill()
        node.kind = 'ours'
    end
    Cluster.each(cluster.storages, function(node)
        cluster:start_storage(node, node == node.replicaset[1])
    end)
    cluster.router:spawn():call('vshard.router.cfg', cluster.config)
    for _, node in ipairs(cluster.nodes) do
        t.contains(node:call('package.search', 'vshard'), paths.release('ours') .. '/lua/')
    end
end

local function stored(node)
    return node:exec(function()
        local spaces = {}
        for _, name in ipairs({ '_bucket', '_func', '_priv', '_schema', 'kv' }) do
            spaces[name] = box.space[name]:select()
        end
        -- This release adds one record, once a router has listed the buckets.
        for place, row in ipairs(spaces._schema) do
            if row[1] == 'vshard_bucket_count' then
                table.remove(spaces._schema, place)
            end
        end
        return spaces
    end)
end

local function move(cluster, bucket, from, to)
    t.wait('the transfer', function()
        return transfers.send(from[1], bucket, to)
    end)
    t.eq(transfers.wait_one_owner(cluster, bucket, ROWS), to.name)
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(
        ('its snapshots and logs open whole, and the buckets move on (%s)'):format(engine),
        function()
            local cluster = start({ engine = engine })
            transfers.fill_all(cluster, ROWS)
            move(cluster, 1, cluster.a, cluster.b)
            for _, node in ipairs(cluster.storages) do
                node:call('box.snapshot')
            end
            move(cluster, BUCKETS, cluster.b, cluster.a)
            t.ok(cluster.a1:call('vshard.storage.bucket_pin', 2))
            transfers.fill(cluster.a1, 3, ROWS, 'logged')
            cluster:sync()
            local before = {}
            for i, node in ipairs(cluster.storages) do
                t.eq(
                    node:exec(function()
                        return vshard.consts.VSHARD_RS_VERSION
                    end),
                    '0.1.0'
                )
                before[i] = stored(node)
            end

            reopen(cluster)
            for i, node in ipairs(cluster.storages) do
                t.eq(stored(node), before[i], node.name)
            end
            t.eq(transfers.census(cluster), { row = (BUCKETS - 1) * ROWS, logged = ROWS })
            t.eq(probe.writer(cluster.router, 1), 'b1')
            t.eq(probe.writer(cluster.router, BUCKETS), 'a1')
            t.eq(transfers.holding(cluster.a1, 2), { 'pinned', ROWS })
            move(cluster, 1, cluster.b, cluster.a)
        end
    )
end

for _, point in ipairs({ { 'b1', 'rows', 'a' }, { 'a1', 'sent', 'b' } }) do
    t.test(("a transfer that it left after '%s' is settled"):format(point[2]), function()
        local cluster = start({ replicasets = { 1, 1 } })
        transfers.fill_all(cluster, ROWS)
        move(cluster, 2, cluster.a, cluster.b)
        transfers.trap(cluster[point[1]], 1, point[2], 'after')
        local sent = probe.background(function()
            pcall(transfers.send, cluster.a1, 1, cluster.b)
        end)
        transfers.wait_trapped(cluster[point[1]])
        reopen(cluster)
        sent()
        t.eq(transfers.wait_one_owner(cluster, 1, ROWS), point[3])
        t.eq(transfers.census(cluster), { row = BUCKETS * ROWS })
    end)
end

t.test('a bootstrap that it left half done is finished by its plan', function()
    local cluster = start({ replicasets = { 1, 1 }, bootstrap = false })
    local plan = { { cluster.a.id, 1, 3 }, { cluster.b.id, 4, BUCKETS - 3 } }
    for _, node in ipairs(cluster.storages) do
        t.ok(node:call('vshard.storage._call', 'bootstrap_plan', plan))
    end
    t.ok(cluster.a1:call('vshard.storage._call', 'bootstrap_create', plan, 10000))
    reopen(cluster)
    t.wait('the bootstrap', function()
        return cluster.router:call('vshard.router.bootstrap', { timeout = 10 })
    end)
    t.eq(cluster.a1:call('vshard.storage.buckets_count'), 3)
    t.eq(cluster.b1:call('vshard.storage.buckets_count'), BUCKETS - 3)
end)
