-- A replica serves sessions and `map_callro` on its master's word, whatever its own settings are.

local probe = require('harness.probe')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function read_on(node, bucket)
    return node:call('vshard.storage._call', 'session_call', bucket, false, {}, 5, 'app.get', { 1 })
end

local function refer_on(node)
    return node:call('vshard.storage._call', 'storage_ref', 1, 10, { is_read = true })
end

-- Moves a bucket from a to b behind the back of a replica that has just served it.
local function pass_by(cluster, replica, estrange)
    local bucket = probe.bucket(cluster.a1)
    cluster.a1:call('app.put', 1, bucket, 'old')
    t.wait('a read on the replica', function()
        return read_on(replica, bucket)[2] == 'old'
    end)
    transfers.cut_off(replica)
    estrange()
    transfers.must_send(cluster.a1, bucket, cluster.b)
    cluster.b1:call('app.put', 1, bucket, 'new')
    t.eq(transfers.holding(replica, bucket), { 'active', 1 })
    transfers.refused('REPLICA_IS_BEHIND', read_on(replica, bucket))
    transfers.refused('REPLICA_IS_BEHIND', refer_on(replica))
    return bucket
end

t.test("a replica that only its master's config lacks serves no bucket that has left", function()
    local cluster = stage.start({ replicasets = { 2, 1 } })
    local a2, replicas = cluster.a2, cluster.a.config.replicas
    local bucket = pass_by(cluster, a2, function()
        replicas[a2.id] = nil
        cluster:apply({ cluster.a1 })
    end)

    replicas[a2.id] = a2.config
    a2:call('box.cfg', { replication = {} })
    cluster:apply({ cluster.a1 })
    transfers.refused('REPLICA_IS_BEHIND', read_on(a2, bucket))

    cluster.a1:kill()
    t.wait('the word of the new owner', function()
        transfers.refused(('bucket %d has left'):format(bucket), refer_on(a2))
        return true
    end)
    transfers.refused('REPLICA_IS_BEHIND', read_on(a2, bucket))
end)

t.test('a replica that takes no part in the elections serves no bucket that has left', function()
    if _TARANTOOL:find('^2%.%d%.') or _TARANTOOL:find('^2%.10%.') then
        t.skip('before 2.11, a transfer waits for every replica')
    end
    local cluster = stage.start({ replicasets = { 3, 1 } })
    cluster.a2:call('box.cfg', { election_mode = 'voter' })
    cluster.a1:call('box.cfg', { election_mode = 'candidate', election_timeout = 0.5 })
    t.wait('the leader', function()
        return cluster.a1:exec(function()
            return box.info.election.state == 'leader' and vshard.storage.rebalancer_request_state()
        end)
    end)
    pass_by(cluster, cluster.a3, function() end)
end)
