-- A connection that goes silent for good, while the monitor's own to the same instance is well.

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local Arena = require('chaos.arena')
local errors = require('vshard.error')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')
local variants = require('chaos.variants')

local gated = shared(function()
    local cluster = Arena.new({ 1, 1 }, variants.all.memtx).cluster
    cluster.a1:call('vshard.storage.rebalancer_disable')
    return cluster
end)

-- Silences the connections on which `marker` passes to the node while `job` runs.
local function silence(node, marker, job)
    node.call_gate:watch_for(marker)
    job()
    local count = 0
    node.call_gate:forget(function(pipe)
        count = count + (pipe.marker == marker and 1 or 0)
        return pipe.marker == marker
    end)()
    t.ok(count > 0)
end

local function recovers(node, marker, job)
    silence(node, marker, function()
        t.wait('the first call', job)
    end)
    local result, err = job()
    t.eq({ result, errors.is_timeout(t.ok(err)) }, { nil, true }, err)
    t.wait('a new connection', job)
end

t.test('map_callrw gets a new connection in place of a silent one', function()
    local cluster = gated()
    recovers(cluster.b1, 'storage_ref', function()
        return probe.call(cluster.router, 'map_callrw', 'app.whoami', {}, { timeout = 0.5 })
    end)
end)

t.test('async calls get a new connection in place of a silent one', function()
    local cluster = gated()
    recovers(cluster.b1, 'app.echo', function()
        return cluster.router:exec(function(id)
            local replicaset = vshard.router.routeall()[id]
            local future = replicaset:callrw('app.echo', { 1 }, { is_async = true })
            local result, err = future:wait_result(0.5)
            return result, err and vshard.error.make(err)
        end, cluster.b.id)
    end)
end)

t.test('replica.conn is replaced once it is silent, and shows a new space', function()
    local cluster = gated()
    local function has_space(name)
        return cluster.router:exec(function(id, wanted)
            local conn = vshard.router.routeall()[id].master.conn
            return conn:call('app.echo', { 'by conn' }, { is_async = true })
                and conn.space[wanted] ~= nil
        end, cluster.b.id, name)
    end
    cluster.b1.call_gate:watch_for('by conn')
    t.wait('the first connection', function()
        return has_space('kv')
    end)
    t.wait('that connection to go silent', function()
        local is_found = false
        cluster.b1.call_gate:forget(function(pipe)
            is_found = is_found or pipe.marker == 'by conn'
            return pipe.marker == 'by conn'
        end)
        return is_found
    end)
    cluster.b1:exec(function()
        box.schema.space.create('added')
    end)
    t.wait('the new space', function()
        return has_space('added')
    end)
end)

t.test('a storage gets a new connection to its peer in place of a silent one', function()
    local cluster = gated()
    recovers(cluster.b1, 'transfer_reserve', function()
        return transfers.send(cluster.a1, probe.bucket(cluster.a1), cluster.b, { timeout = 1 })
    end)
end)

t.test(
    'a bucket is unlocked when its connection goes silent in the long wait for the seal',
    function()
        local cluster = gated()
        local bucket, gate = probe.bucket(cluster.a1), cluster.b1.call_gate
        transfers.fill(cluster.a1, bucket, 10)
        local tell_server
        gate:watch_for('transfer_seal', function()
            tell_server = tell_server
                or gate:forget(function(pipe)
                    return pipe.marker == 'transfer_seal'
                end)
        end)
        local sent, err = transfers.send(cluster.a1, bucket, cluster.b, { timeout = 60 })
        t.eq(sent, nil)
        t.contains(t.show(err), 'stopped answering')
        t.eq(transfers.holding(cluster.a1, bucket), { 'active', 10 })
        tell_server()
        t.eq(transfers.wait_one_owner(cluster, bucket, 10), 'a')
    end
)
