-- What the rebalancer and the bootstrap do about a bucket, replica or move that is out of line.

local Cluster = require('harness.cluster')
local backups = require('backups.stage')
local fiber = require('fiber')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function blockers(cluster)
    return t.show(cluster.router:call('vshard.router.cluster_status').alerts)
end

t.test('bootstrap returns only once a replica that lags has the buckets', function()
    local cluster = Cluster.start({ replicasets = { 2 }, bootstrap = false })
    cluster.a2:exec(function()
        box.space._bucket:on_replace(function(old, new)
            if not old and new.id == 1 then
                require('ffi').cdef('int usleep(unsigned);')
                require('ffi').C.usleep(300000)
            end
        end)
    end)
    t.wait('the bootstrap', function()
        return cluster.router:call('vshard.router.bootstrap', { timeout = 10 })
    end)
    local confirmed = cluster.a1:exec(function()
        for _, member in pairs(box.info.replication) do
            if member.downstream then
                -- Only the deletion of the bootstrap's plan may be on its way.
                return box.info.lsn - member.downstream.vclock[box.info.id]
            end
        end
    end)
    t.ok(confirmed < 30, confirmed)
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    t.eq(probe.writer(cluster.router, 30), 'a2')
end)

t.test('instances that start together raise no alert about rebalancing', function()
    local cluster = Cluster.start()
    for _, node in ipairs(cluster.storages) do
        node:kill()
    end
    Cluster.each(cluster.a, function(node)
        cluster:start_storage(node, node == cluster.a1)
    end)
    local function check()
        t.lacks(t.show(cluster.a1:call('vshard.storage.info').alerts), 'REBALANCING_BLOCKED')
    end
    t.wait('the rebalancer to miss b', function()
        local services = cluster.a1:call('vshard.storage.info', { with_services = true }).services
        return services.rebalancer.status == 'error'
    end)
    check()
    Cluster.each(cluster.b, function(node)
        cluster:start_storage(node, node == cluster.b1)
    end)
    check()
end)

t.test('a bucket that was sent by hand stays until the rebalancer is woken', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    local function steps()
        local services = cluster.a1:call('vshard.storage.info', { with_services = true }).services
        return services.rebalancer.status_idx
    end
    transfers.wait_rebalancer(cluster.a1)
    for bucket = 1, 3 do
        transfers.must_send(cluster.a1, bucket, cluster.b)
    end
    transfers.wait_counts(cluster, { a = 12, b = 18 })
    -- As its timer would.
    for _ = 1, 2 do
        local before = steps()
        cluster.a1:exec(function()
            require('vshard.storage.state').core:wake('rebalancer')
        end)
        t.wait('a plan', function()
            return steps() > before
        end)
    end
    transfers.wait_counts(cluster, { a = 12, b = 18 })
    cluster.a1:call('vshard.storage.rebalancer_wakeup')
    transfers.wait_counts(cluster, { a = 15, b = 15 })
end)

t.test(
    'a sent bucket that nobody has is named by map_callrw and the status, with the way out',
    function()
        local cluster = Cluster.start({ replicasets = { 1, 1 } })
        transfers.fill(cluster.a1, 1, 10)
        cluster.a1:exec(function(destination)
            box.atomic(function()
                for _, status in ipairs({ 'sending', 'sent' }) do
                    box.space._bucket:replace({ 1, status, destination, { generation = 1 } })
                end
            end)
        end, cluster.b.id)
        t.wait('the status', function()
            t.contains(blockers(cluster), "bucket 1 stays 'sent'")
            return true
        end)
        t.contains(blockers(cluster), 'vshard doctor --repair')
        local _, err = probe.call(cluster.router, 'map_callrw', 'app.whoami', {}, { timeout = 2 })
        t.contains(t.show(err), "bucket 1 stays 'sent'")
        t.contains(t.show(err), 'vshard doctor --repair')

        backups.must_repair(cluster)
        t.eq(transfers.wait_one_owner(cluster, 1, 10), 'a')
        t.ok(probe.call(cluster.router, 'map_callrw', 'app.whoami', {}, probe.PATIENT))
    end
)

t.test('two replicasets even out while a write that never ends holds up two others', function()
    local cluster = Cluster.start({ replicasets = { 1, 1, 1, 1 }, config = { bucket_count = 40 } })
    t.ok(cluster.a1:call('vshard.storage.bucket_refrw', 1))
    fiber.create(pcall, transfers.send, cluster.a1, 1, cluster.b)
    transfers.wait_holding(cluster.a1, 1, 'readonly', 0)
    cluster.c.config.weight, cluster.d.config.weight = 0.5, 1.5
    cluster:apply()
    transfers.wait_counts(cluster, { c = 5, d = 15 })
    t.wait('the status', function()
        t.contains(blockers(cluster), 'a write is using bucket 1')
        return true
    end)
end)
