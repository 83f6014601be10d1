-- Buckets, replication and files between upstream's storages and ours.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function check_replication(cluster)
    cluster:sync()
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            for _, peer in pairs(box.info.replication) do
                local upstream = peer.upstream
                assert(not upstream or upstream.status ~= 'stopped', upstream and upstream.message)
            end
        end)
    end
end

-- Upstream's rebalancer sleeps for seconds between its rounds.
local function wait_counts(cluster, counts)
    local is_over = false
    require('fiber').create(function()
        while not is_over do
            for _, node in ipairs(cluster.storages) do
                pcall(node.call, node, 'vshard.storage.rebalancer_wakeup')
                pcall(node.call, node, 'vshard.storage.garbage_collector_wakeup')
            end
            require('fiber').sleep(0.2)
        end
    end)
    local ok, err = pcall(transfers.wait_counts, cluster, counts)
    is_over = true
    t.ok(ok, err)
end

-- The rebalancer runs on a1. Each master has a replica of the other kind.
for _, case in ipairs({
    { engine = 'memtx', kind = { a2 = 'upstream', b1 = 'upstream' } },
    { engine = 'vinyl', kind = { a1 = 'upstream', b2 = 'upstream', router = 'upstream' } },
}) do
    local name = 'buckets cross both ways between mixed replicasets (%s, the rebalancer is %s)'
    t.test(name:format(case.engine, case.kind.a1 or 'ours'), function()
        case.config = { bucket_count = 10 }
        local cluster = Cluster.start(case)
        transfers.fill_all(cluster, 1200)
        -- A new config fails the calls that wait for a master in upstream's router.
        probe.writer(cluster.router, 1)
        probe.writer(cluster.router, 10)
        local finish_writes = transfers.start_writes(cluster)
        for _, weights in ipairs({ { 1, 4 }, { 4, 1 } }) do
            cluster.a.config.weight, cluster.b.config.weight = weights[1], weights[2]
            cluster:apply()
            wait_counts(cluster, { a = 2 * weights[1], b = 2 * weights[2] })
        end
        finish_writes()
        t.eq(transfers.census(cluster).row, 12000)
        t.ok(cluster.a1:call('vshard.storage.bucket_force_create', 11))
        check_replication(cluster)
    end)
end

t.test("each kind restarts on the other's files, and finishes the other's transfer", function()
    t.needs('VSHARD_UPSTREAM')
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    for bucket, kind in ipairs({ 'upstream', 'ours' }) do
        transfers.fill(cluster.a1, bucket, 10)
        cluster.a1:call('box.snapshot')
        transfers.trap(cluster.b1, bucket, 'active', 'before')
        require('fiber').create(pcall, transfers.must_send, cluster.a1, bucket, cluster.b)
        transfers.wait_trapped(cluster.b1)
        for _, node in ipairs({ cluster.a1, cluster.b1 }) do
            node:kill()
            node.kind = kind
        end
        -- Upstream's collector would delete the source's rows without asking.
        cluster:start_storage(cluster.b1, true)
        cluster:start_storage(cluster.a1, true)
        t.eq(transfers.wait_one_owner(cluster, bucket, 10), 'b')
    end
    t.eq(transfers.census(cluster).row, 20)
end)

t.test('our changes to _bucket, forced and reverted ones too, suit an upstream replica', function()
    local kind = { a2 = 'upstream', b2 = 'upstream' }
    local cluster = Cluster.start({ kind = kind, config = { rebalancer_mode = 'off' } })
    transfers.fill(cluster.a1, 1, 10)
    cluster.b1:call('app.put', 1e6 + 5, 30, 'in the way')
    t.wait('the row to be rejected', function()
        local _, err = transfers.send(cluster.a1, 1, cluster.b)
        return err.name == 'BUCKET_RECV_DATA_ERROR', err
    end)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'a')
    for _, name in ipairs({ 'bucket_pin', 'bucket_unpin', 'bucket_pin', 'bucket_force_drop' }) do
        t.ok(cluster.a1:call('vshard.storage.' .. name, 1))
    end
    t.ok(cluster.a1:call('vshard.storage.bucket_force_create', 1))
    check_replication(cluster)
end)

t.test("upstream's recovery gets no result, not a null, for a bucket that is not here", function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    local conn = require('net.box').connect(Cluster.uri(cluster.a1.address))
    t.defer(function()
        conn:close()
    end)
    t.wait('an answer', function()
        return conn:call('vshard.storage._call', { 'recovery_bucket_stat', 1 }).status == 'active'
    end)
    t.eq(select('#', conn:call('vshard.storage._call', { 'recovery_bucket_stat', 30 })), 0)
end)

-- Such a release has neither the `extended` answer nor the commands that came with `readonly`.
local function pretend_to_be_old()
    local run = vshard.storage._call
    vshard.storage._call = function(name, ...)
        if name == 'info' then
            return run(name)
        end
        assert(name ~= 'bucket_test_send' and name ~= 'storage_bucket_checkpoint', 'unknown')
        return run(name, ...)
    end
end

for _, old in ipairs({ 'a2', 'b1' }) do
    t.test(
        ('nothing moves while %s runs a release that is too old, and an alert says so'):format(old),
        function()
            local cluster = Cluster.start({ replicasets = { 2, 1 } })
            cluster[old]:exec(pretend_to_be_old)
            cluster.a1:kill()
            cluster.a.config.weight = 0
            cluster:start_storage(cluster.a1, true)
            transfers.wait_complaint(cluster.a1, 'PEER_TOO_OLD')
            -- A new master cannot catch up with a replica that it may not ask.
            local reason = old == 'a2' and 'MASTER_NOT_SYNCED' or 'PEER_TOO_OLD'
            transfers.refused(reason, transfers.send(cluster.a1, 1, cluster.b))
            t.eq(cluster.a1:call('vshard.storage.buckets_info', 1)[1].generation, 0)
            t.eq(cluster.a1:call('vshard.storage.info').bucket.active, 15)
        end
    )
end
