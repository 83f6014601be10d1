-- The functions on buckets that an operator calls, and transfers that wait long or end early.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local get_cluster = shared(function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    transfers.fill_all(cluster, 5)
    return cluster
end)

t.test("neither a null for force nor a fraction deletes an active bucket's rows", function()
    local node = get_cluster().a1
    local name = 'vshard.storage.bucket_delete_garbage'
    t.throws('Usage', node.call, node, name, 1.5)
    t.eq(transfers.holding(node, 1), { 'active', 5 })
    t.throws('not garbage', node.exec, node, function()
        vshard.storage.bucket_delete_garbage(1, { force = box.NULL })
    end)
    t.eq(transfers.holding(node, 1), { 'active', 5 })
end)

t.test('a null for is_last does not activate a bucket that is still arriving', function()
    local cluster = get_cluster()
    local status = cluster.b1:exec(function(source)
        local opts = { generation = 1 }
        assert(vshard.storage.bucket_recv(2, source, {}, opts))
        opts.is_last = box.NULL
        assert(vshard.storage.bucket_recv(2, source, {}, opts))
        local status = box.space._bucket:get(2).status
        vshard.storage.bucket_force_drop(2)
        return status
    end, cluster.a.id)
    t.eq(status, 'receiving')
end)

t.test('a copy that was dropped by force is no proof that the bucket has moved on', function()
    local cluster = get_cluster()
    transfers.must_send(cluster.a1, 3, cluster.b)
    transfers.wait_one_owner(cluster, 3, 5)
    cluster.b1:call('vshard.storage.bucket_force_drop', 3)
    cluster.b1:call('vshard.storage.bucket_delete_garbage', 3)
    t.ok(cluster.a1:call('vshard.storage.bucket_force_create', 3))
    transfers.fill(cluster.a1, 3, 5)
    -- This is the record that a source finds after a crash early in a transfer.
    cluster.a1:exec(function(destination)
        box.space._bucket:replace({ 3, 'sending', destination, { generation = 1 } })
    end, cluster.b.id)
    t.eq(transfers.wait_one_owner(cluster, 3, 5), 'a')
end)

t.test('a transfer keeps its connection for longer than an idle one is kept', function()
    local cluster = get_cluster()
    t.ok(cluster.a1:call('vshard.storage.bucket_refrw', 4))
    local finish = probe.background(function()
        return transfers.send(cluster.a1, 4, cluster.b, probe.PATIENT)
    end)
    transfers.wait_holding(cluster.a1, 4, 'readonly', 5)
    cluster.a1:exec(function(destination)
        local view = require('vshard.storage.state').cluster
        view.replicasets[destination].used_at, view.swept_at = -math.huge, -math.huge
        view:release_idle()
        vshard.storage.bucket_unrefrw(4)
    end, cluster.b.id)
    t.eq({ finish() }, { true })
    t.eq(transfers.wait_one_owner(cluster, 4, 5), 'b')
end)

t.test('a transfer that is called off while its destination hesitates holds nothing', function()
    local cluster = get_cluster()
    local answer, refusal = cluster.b1:exec(function(uri, source)
        app.conn = require('net.box').connect(uri)
        local offer =
            { from = source, buckets = { 5 }, spaces = {}, turn_timeout = 1, patience = 99 }
        assert(app.conn:call('vshard.storage._call', { 'transfer_reserve', 2, offer }))
        local args = { 'transfer_reserve', 1, offer }
        local reply = app.conn:call('vshard.storage._call', args, { is_async = true })
        assert(app.conn:call('vshard.storage._call', { 'transfer_abort', 1 }))
        assert(app.conn:call('vshard.storage._call', { 'transfer_abort', 2 }))
        local results, err = reply:wait_result(30)
        return results and results[1], results and results[2] or require('vshard.error').make(err)
    end, Cluster.uri(cluster.b1.address), cluster.a.id)
    transfers.refused('the source has called it off', answer, refusal)
    t.ok(transfers.send(cluster.a1, 5, cluster.b, probe.PATIENT))
end)

t.test('the collector backs off when its own transactions are rolled back', function()
    local node = get_cluster().a1
    local seconds = node:exec(function()
        local fiber, space, times = require('fiber'), box.space._bucket, {}
        local function refuse(old, new)
            if not new and old.id == 7 then
                table.insert(times, fiber.clock())
                error('refused')
            end
        end
        space:on_replace(refuse)
        box.atomic(function()
            for id = 6, 7 do
                for _, status in ipairs({ 'sending', 'sent', 'garbage' }) do
                    space:replace({ id, status, box.NULL, { generation = 1 } })
                end
            end
        end)
        while #times < 6 do
            fiber.sleep(0.01)
        end
        space:on_replace(nil, refuse)
        return times[6] - times[1]
    end)
    t.ok(seconds > 0.2, seconds)
    transfers.wait_holding(node, 7, 'absent', 0)
end)
