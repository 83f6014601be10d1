-- The `bucket_count` that a cluster stores, and storages that are started with another.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

local function stored(node)
    return node:exec(function()
        local row = box.space._schema:get('vshard_bucket_count')
        return row and row[2]
    end)
end

local function restart(cluster, node, count)
    local usual = cluster.config.bucket_count
    node:kill()
    cluster.config.bucket_count = count
    local ok, err = pcall(cluster.start_storage, cluster, node, node == node.replicaset[1])
    cluster.config.bucket_count = usual
    return ok, err
end

t.test('a storage that is started with another count refuses, and serves nothing', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    t.ok(probe.call(cluster.router, 'callrw', 7, 'app.put', { 1, 7, 'kept' }, probe.PATIENT))
    cluster:sync()
    for node, count in pairs({ [cluster.a1] = 3000, [cluster.a2] = 29 }) do
        local ok, err = restart(cluster, node, count)
        t.eq(ok, false)
        t.contains(
            err,
            ('bucket_count is %d, but this storage belongs to a cluster of 30'):format(count)
        )
        t.throws(
            'of 30 buckets',
            node.call,
            node,
            'vshard.storage.call',
            7,
            'read',
            'app.get',
            { 1 }
        )
    end
    local alerts = cluster.router:call('vshard.router.cluster_status', probe.PATIENT).alerts
    t.contains(t.show(alerts), 'belongs to a cluster of 30')
    cluster:apply({ cluster.a1 })
    t.eq(probe.call(cluster.router, 'callro', 7, 'app.get', { 1 }, probe.PATIENT), 'kept')
end)

-- Returns once the router has finished a listing that began after it had heard from every master.
local function list_again(cluster, counts)
    t.wait("the masters' counts", function()
        return cluster.router:exec(function(expected)
            for id, replicaset in pairs(vshard.router.static.cluster.replicasets) do
                local view = replicaset.master.view
                assert(view.bucket_count == expected[id] and view.is_connected)
            end
            return true
        end, { [cluster.a.id] = counts[1], [cluster.b.id] = counts[2] })
    end)
    local function steps()
        cluster.router:call('vshard.router.discovery_wakeup')
        local info = cluster.router:call('vshard.router.info', { with_services = true })
        return info.services.discovery.status_idx
    end
    local before = steps()
    t.wait('two listings', function()
        return steps() >= before + 2
    end)
end

t.test('an older cluster stores its count once the masters and the buckets agree', function()
    local kind = { a1 = 'previous', b1 = 'previous' }
    local config = { rebalancer_mode = 'off' }
    local cluster = Cluster.start({ replicasets = { 1, 1 }, kind = kind, config = config })
    local a1, b1 = cluster.a1, cluster.b1
    local function check_unstored(counts, why)
        list_again(cluster, counts)
        t.eq({ stored(a1), stored(b1) }, {}, why)
    end
    a1.kind, b1.kind = 'ours', 'ours'
    t.ok(restart(cluster, b1, 40))
    t.ok(restart(cluster, a1, 30))
    check_unstored({ 30, 40 }, 'a master has another count')

    a1:call('vshard.storage.bucket_force_create', 31)
    t.ok(restart(cluster, b1, 30))
    check_unstored({ 30, 30 }, 'a bucket is higher')

    a1:call('vshard.storage.bucket_force_drop', 1)
    a1:call('vshard.storage.bucket_force_drop', 31)
    check_unstored({ 30, 30 }, 'a bucket is missing')

    a1:call('vshard.storage.bucket_force_create', 1)
    cluster:add_replicaset(1)
    cluster:apply()
    t.wait('the count on every replicaset', function()
        cluster.router:call('vshard.router.discovery_wakeup')
        t.eq({ stored(a1), stored(b1), stored(cluster.c1) }, { 30, 30, 30 })
        return true
    end)
    t.eq(restart(cluster, b1, 40), false)
end)

t.test("the runbook's command lets a storage start with another count", function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    t.eq(restart(cluster, cluster.a1, 40), false)
    t.ok(restart(cluster, cluster.a1, 30))
    local file = assert(io.open(require('harness.paths').root .. '/docs/runbook.md'))
    local code = file:read('*a'):match('`(box.space._schema:replace[^`]*vshard_bucket_count.-)`')
    file:close()
    cluster.a1:exec(function(text)
        assert(loadstring('local N = 40 ' .. text))()
    end, code)
    t.ok(restart(cluster, cluster.a1, 40))
end)
