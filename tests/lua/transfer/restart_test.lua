-- Map-reduce on a master that has restarted while its replica is dead.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

-- The replica of b dies while a bucket arrives, and b is left with an emptied record of it.
local function break_transfer()
    local cluster = Cluster.start({ replicasets = { 1, 2 }, config = { rebalancer_mode = 'off' } })
    local bucket = probe.bucket(cluster.a1)
    transfers.fill(cluster.a1, bucket, 20)
    transfers.trap(cluster.b2, bucket, 'rows', 'before')
    local sending = probe.background(function()
        return transfers.send(cluster.a1, bucket, cluster.b, probe.PATIENT)
    end)
    transfers.wait_trapped(cluster.b2)
    cluster.b2:kill()
    t.eq(sending(), nil)
    transfers.wait_holding(cluster.a1, bucket, 'active', 20)
    transfers.wait_holding(cluster.b1, bucket, 'garbage', 0)
    return cluster, bucket
end

local function restart(cluster)
    cluster.b1:kill()
    cluster.config.replication_connect_timeout = 0.1
    cluster:start_storage(cluster.b1, true)
end

local function map(cluster, timeout)
    return probe.call(cluster.router, 'map_callrw', 'app.echo', { 1 }, { timeout = timeout })
end

t.test('map-reduce does not wait for garbage that was emptied before a restart', function()
    local cluster = break_transfer()
    restart(cluster)
    t.eq({ map(cluster, 15) }, { { [cluster.a.id] = { 1 }, [cluster.b.id] = { 1 } } })
end)

t.test('garbage with rows that a restarted master may not delete is an alert', function()
    local cluster, bucket = break_transfer()
    -- The row must outlast a collector that is still at work. The restart drops this trigger.
    cluster.b1:exec(function()
        box.space.kv:on_replace(function(_, new)
            assert(new ~= nil, 'the row stays')
        end)
    end)
    transfers.fill(cluster.b1, bucket, 1)
    restart(cluster)
    transfers.wait_complaint(cluster.b1, 'map-reduce calls wait')
    local status = cluster.router:call('vshard.router.cluster_status')
    t.contains(t.show(status.alerts), 'map-reduce calls wait')
    local results, err = map(cluster, 1)
    transfers.refused('caught up with instance ' .. cluster.b2.id, results, err)
    cluster:start_storage(cluster.b2)
    t.ok(map(cluster, 30))
end)
