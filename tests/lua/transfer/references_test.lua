-- Map-reduce references of a client that gives its timeout in nanoseconds.

local Cluster = require('harness.cluster')
local net_box = require('net.box')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local HALF_A_SECOND = 500000000

local function start()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    local client = net_box.connect(Cluster.uri(cluster.a1.address))
    t.defer(function()
        client:close()
    end)
    return cluster,
        function(...)
            return client:call('vshard.storage._call', { ... }, { is_async = true })
        end
end

t.test('storage_unref withdraws a request that waits behind a move', function()
    local cluster, ask = start()
    t.ok(cluster.a1:call('vshard.storage.bucket_refrw', 1))
    local sending = probe.background(function()
        return transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT)
    end)
    transfers.wait_holding(cluster.a1, 1, 'readonly', 0)
    local request = ask('storage_ref', 1, HALF_A_SECOND)
    t.eq(ask('storage_unref', 1):wait_result(30), { true })
    t.eq(request:wait_result(30)[2].name, 'STORAGE_REF_ADD')
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefrw', 1))
    t.ok(sending())
    t.ok(transfers.send(cluster.a1, 2, cluster.b, probe.PATIENT))
end)

t.test('an unused reference that blocks a move is an alert, and ends within minutes', function()
    local cluster, ask = start()
    local function alerts()
        return t.show(cluster.router:call('vshard.router.cluster_status').alerts)
    end
    t.eq(ask('storage_ref', 1, HALF_A_SECOND):wait_result(30), { 15 })
    t.eq(transfers.send(cluster.a1, 1, cluster.b, { timeout = 0.5 }), nil)
    transfers.wait_complaint(cluster.a1, 'IDLE_REFERENCE')
    t.contains(alerts(), 'IDLE_REFERENCE')

    cluster.a1:exec(function()
        local functions = require('vshard.reload').keep('storage.host', {})
        local clock = functions.clock
        -- The next look at the references is five minutes later.
        function functions.clock()
            return clock() + 301
        end
        assert(vshard.storage._call('storage_ref', 1, 1))
        assert(vshard.storage._call('storage_unref', 1))
        functions.clock = clock
    end)
    t.lacks(alerts(), 'IDLE_REFERENCE')
    t.ok(transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT))
end)
