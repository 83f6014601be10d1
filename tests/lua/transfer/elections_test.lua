-- With elections, a transfer waits for a quorum and not for every replica.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(config)
    if _TARANTOOL:find('^2%.%d%.') or _TARANTOOL:find('^2%.10%.') then
        t.skip("before 2.11, Tarantool may apply a deposed leader's changes")
    end
    local cluster = Cluster.start({ replicasets = { 3, 3 }, config = config })
    transfers.fill_all(cluster, 20)
    for _, replicaset in ipairs(cluster.replicasets) do
        local options = { election_timeout = 0.5, replication_synchro_timeout = 3600 }
        for i = #replicaset, 1, -1 do
            options.election_mode = i == 1 and 'candidate' or 'voter'
            replicaset[i]:call('box.cfg', options)
        end
        t.wait('the leader', function()
            return replicaset[1]:exec(function()
                box.space._bucket:alter({ is_sync = true })
                box.space.kv:alter({ is_sync = true })
                return vshard.storage.rebalancer_request_state()
            end)
        end)
    end
    return cluster
end

t.test('a dead replica on each side stops no rebalancing', function()
    local cluster = start()
    cluster.a3:kill()
    cluster.b3:kill()
    cluster.a.config.weight = 0
    cluster:apply()
    transfers.wait_counts(cluster, { a = 0, b = 30 })
    t.eq(transfers.census(cluster), { row = 600 })
end)

t.test('with no quorum, no bucket is locked', function()
    local cluster = start({ rebalancer_mode = 'off' })
    for _, node in ipairs({ cluster.b2, cluster.b3 }) do
        node:freeze()
    end
    t.eq(transfers.send(cluster.a1, 1, cluster.b, { timeout = 1 }), nil)
    t.eq(cluster.a1:call('vshard.storage.buckets_info', 1)[1].generation, 0)
end)

t.test('a new leader settles what the dead one left, and goes on without it', function()
    local cluster = start()
    transfers.trap(cluster.a1, 1, 'sent', 'before')
    cluster.a.config.weight = 0
    cluster:apply({ cluster.router, cluster.b1, cluster.b2, cluster.b3, cluster.a2, cluster.a3 })
    local applied = probe.background(function()
        pcall(cluster.apply, cluster, { cluster.a1 })
    end)
    transfers.wait_trapped(cluster.a1)
    cluster.a1:kill()
    applied()
    for _, node in ipairs({ cluster.a2, cluster.a3 }) do
        node:call('box.cfg', { election_mode = 'candidate', read_only = false })
    end
    transfers.wait_counts(cluster, { a = 0, b = 30 })
    t.eq(transfers.census(cluster), { row = 600 })
end)

t.test('a replica that a transfer has passed by serves no session from its old rows', function()
    local cluster = start({ rebalancer_mode = 'off' })
    local function read_on(node)
        return node:exec(function()
            return vshard.storage._call('session_call', 1, false, {}, 5, 'app.get', { 1e6 + 1 })
        end)
    end
    t.wait('a read', function()
        return read_on(cluster.a3)
    end)
    transfers.cut_off(cluster.a3)
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(transfers.holding(cluster.a3, 1), { 'active', 20 })
    transfers.refused('REPLICA_IS_BEHIND', read_on(cluster.a3))
end)

t.test('a call that outlasts two elections cannot write to a bucket that has left', function()
    local cluster = start({ rebalancer_mode = 'off' })
    local function elect(node)
        for _, member in ipairs(cluster.a) do
            local mode = member == node and 'candidate' or 'voter'
            member:call('box.cfg', { election_mode = mode, read_only = false })
        end
        t.wait(node.name .. ' to lead', function()
            return node:call('vshard.storage.rebalancer_request_state')
        end)
    end
    t.ok(cluster.a1:call('vshard.storage.bucket_refrw', 1))
    elect(cluster.a2)
    transfers.must_send(cluster.a2, 1, cluster.b)
    cluster:sync()
    elect(cluster.a1)

    t.throws('TRANSFER_IS_IN_PROGRESS', cluster.a1.call, cluster.a1, 'app.put', 1, 1, 'late')
    t.ok(cluster.a1:call('app.put', 2, 2, 'another bucket'))
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefrw', 1))
    t.eq(transfers.wait_one_owner(cluster, 1, 20), 'b')
end)
