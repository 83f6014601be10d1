-- What the simulator's model takes for granted of a storage, staged on real ones.

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local Cluster = require('harness.cluster')
local Gate = require('chaos.gate')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(replicasets, prepare)
    local config = { rebalancer_mode = 'off' }
    local cluster = Cluster.start({ replicasets = replicasets, prepare = prepare, config = config })
    for _, replicaset in ipairs(cluster.replicasets) do
        t.wait(replicaset.name .. ' to catch up', function()
            return replicaset[1]:call('vshard.storage.rebalancer_request_state')
        end)
    end
    return cluster
end

t.test("a new master waits until its predecessor has ended deleting a bucket's rows", function()
    local cluster = start({ 2, 1 })
    transfers.fill(cluster.a1, 1, 10)
    cluster.a1:exec(function()
        app.gate = require('fiber').channel()
        vshard.storage.on_bucket_event(function()
            app.gate:get()
        end)
    end)
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.wait('the collector to begin', function()
        return cluster.a1:exec(function()
            return app.gate:has_readers()
        end)
    end)
    cluster:switch(cluster.a2)
    transfers.wait_complaint(cluster.a2, 'it is still writing')
    t.eq(transfers.holding(cluster.a2, 1), { 'garbage', 10 })
    cluster.a1:exec(function()
        app.gate:close()
    end)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
end)

t.test('a new master asks its replicas again once its predecessor leaves the config', function()
    local cluster = start({ 3 })
    transfers.cut_off(cluster.a2)
    cluster:set_writable(cluster.a2, true)
    transfers.wait_complaint(cluster.a2, 'it is master too')
    -- a3 has answered by now, and these rows reach it alone.
    transfers.fill(cluster.a1, 1, 10)
    transfers.wait_holding(cluster.a3, 1, 'active', 10)
    cluster.a1:kill()
    cluster.a.config.replicas[cluster.a1.id] = nil
    cluster.config.box_cfg_mode = 'manual'
    cluster:apply({ cluster.a2 })
    transfers.wait_complaint(cluster.a2, cluster.a3.id .. ': it has changes that have not arrived')
    cluster.a2:call('box.cfg', { replication = { cluster.a3.config.uri } })
    t.wait('a2 to catch up', function()
        return cluster.a2:call('vshard.storage.rebalancer_request_state')
    end)
    t.eq(transfers.holding(cluster.a2, 1), { 'active', 10 })
end)

t.test('a destination that gives a transfer up drops no bucket that it did not receive', function()
    local cluster = start({ 1, 1 })
    cluster.a1:exec(function(destination)
        assert(vshard.storage.bucket_refrw(1))
        app.sender =
            require('fiber').new(vshard.storage.bucket_send, 1, destination, { timeout = 30 })
        app.sender:set_joinable(true)
    end, cluster.b.id)
    transfers.wait_holding(cluster.a1, 1, 'readonly', 0)
    t.ok(cluster.b1:call('vshard.storage.bucket_force_create', 1))
    transfers.fill(cluster.b1, 1, 10)
    local function let_go()
        assert(vshard.storage.bucket_unrefrw(1))
        return select(2, app.sender:join())
    end
    transfers.refused('Duplicate key', cluster.a1:exec(let_go))
    transfers.must_send(cluster.a1, 2, cluster.b)
    t.eq(transfers.holding(cluster.b1, 1), { 'active', 10 })
end)

t.test("a send that waits for catch-up does not take back its predecessor's transfer", function()
    local gate
    local cluster = start({ 2, 1, 1 }, function(unstarted)
        local address = Cluster.free_address()
        gate = Gate.open(address, unstarted.a1.address)
        unstarted.a2.config.replication = { Cluster.uri(address) }
        unstarted.config.master_catch_up_timeout = 0
    end)
    t.defer(function()
        gate:close()
    end)
    -- While the destination is silent, recovery must leave the record alone.
    cluster.b1:freeze()
    gate:set_stalled(true)
    cluster.a1:exec(function(destination)
        box.space._bucket:replace({ 1, 'sending', destination, { generation = 1 } })
    end, cluster.b.id)
    cluster:set_writable(cluster.a1, false)
    cluster:set_writable(cluster.a2, true)
    t.wait('a2 to lead', function()
        return transfers.master(cluster.a) == cluster.a2
    end)
    -- Once the send has begun to wait, the record arrives. On a slow machine that wait may run out.
    local status_at_start = cluster.a2:exec(function(destination)
        app.outcome = require('fiber').channel(1)
        require('fiber').create(function()
            local sent, err
            repeat
                sent, err = vshard.storage.bucket_send(1, destination)
            until sent or err.name ~= 'MASTER_NOT_SYNCED'
            app.outcome:put({ sent, err })
        end)
        return box.space._bucket:get(1).status
    end, cluster.c.id)
    t.eq(status_at_start, 'active')
    gate:set_stalled(false)
    local function outcome()
        return unpack(app.outcome:get(), 1, 2)
    end
    transfers.refused('TRANSFER_IS_IN_PROGRESS', cluster.a2:exec(outcome))
    cluster:sync(cluster.a)
    t.eq(transfers.holding(cluster.a2, 1), { 'sending', 0 })
    cluster.b1:thaw()
    t.eq(transfers.wait_one_owner(cluster, 1, 0), 'a')
end)

t.test('sync waits for a replica that the config knows by name alone', function()
    local cluster = start({ 2 })
    local replicas = { a1 = { uri = cluster.a1.config.uri }, a2 = { uri = cluster.a2.config.uri } }
    cluster.a1:call('vshard.storage.cfg', {
        sharding = { a = { master = 'auto', replicas = replicas } },
        bucket_count = cluster.config.bucket_count,
        identification_mode = 'name_as_key',
        box_cfg_mode = 'manual',
    }, 'a1')
    local resume = transfers.cut_off(cluster.a2)
    transfers.fill(cluster.a1, 1, 1)
    transfers.refused('Timeout exceeded', cluster.a1:call('vshard.storage.sync', 0.1))
    resume()
    t.eq(cluster.a1:call('vshard.storage.sync', 30), true)
end)

t.test('a master watches no replicaset beyond the first that runs the rebalancer', function()
    local cluster = start({ 2, 2, 2 }, function(unstarted)
        unstarted.config.rebalancer_mode = 'auto'
        for _, replicaset in ipairs(unstarted.replicasets) do
            replicaset[2].config.rebalancer = false
        end
    end)
    local function watched()
        return cluster.c1:exec(function(a, b)
            local replicasets = require('vshard.storage.state').cluster.replicasets
            return { replicasets[a].is_watched == true, replicasets[b].is_watched == true }
        end, cluster.a.id, cluster.b.id)
    end
    t.eq(watched(), { true, false })
    cluster:switch(cluster.a2)
    t.wait('c1 to watch b', function()
        return watched()[2]
    end)
end)
