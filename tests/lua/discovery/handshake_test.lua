-- What a router says of a server that turns it away, and that it is back once the server relents.

local Cluster = require('harness.cluster')
local digest = require('digest')
local msgpack = require('msgpack')
local probe = require('harness.probe')
local scripted = require('harness.scripted')
local socket = require('socket')
local t = require('harness.test')

-- Waits until MISSING_MASTER gives this cause. The credentials are not to be blamed for it.
local function wait_cause(router, cause)
    t.wait('the cause', function()
        t.contains(probe.alert(router, 'MISSING_MASTER'), cause)
        return true
    end)
    t.eq(probe.alert(router, 'AUTHENTICATION_FAILED'), nil)
end

t.test('an instance that is still starting has not rejected the password', function()
    local cluster = Cluster.new()
    cluster:describe_replicaset(1)
    local node = cluster.a1
    -- It listens, and waits for a peer that never comes.
    node:spawn():exec(function(id, address, peer)
        require('fiber').create(function()
            box.cfg({
                instance_uuid = id,
                listen = address,
                replication = peer,
                replication_connect_timeout = 1000,
                feedback_enabled = false,
            })
        end)
    end, node.id, node.address, Cluster.free_address())
    local router = cluster:add_router('router')
    wait_cause(router, 'still starting')

    node:kill()
    scripted.start(cluster, node, true)
    t.eq(probe.writer(router, 1), 'a1')
end)

t.test("an on_connect trigger's refusal is reported in its own words", function()
    local cluster = scripted.cluster(1)
    cluster.a1:exec(function()
        app.is_closed = true
        box.session.on_connect(function()
            assert(not app.is_closed, 'closed for repairs')
        end)
    end)
    local router = cluster:add_router('router')
    wait_cause(router, 'closed for repairs')

    cluster.a1:exec(function()
        app.is_closed = false
    end)
    t.eq(probe.writer(router, 1), 'a1')
end)

-- No real server can be made to fail this request, so a socket stands in for one.
t.test('an error in answer to the ID request is reported', function()
    local cluster = Cluster.new()
    cluster:describe_replicaset(1)
    local host, port = cluster.a1.address:match('(.*):(%d+)')
    require('log').level(2) -- The server would log its start and its end.
    local server = socket.tcp_server(host, port, function(peer)
        local version = 'Tarantool 2.11.0 (Binary) ' .. cluster.a1.id
        peer:write(('%-63s\n%-63s\n'):format(version, digest.base64_encode(('s'):rep(32))))
        local size = msgpack.decode(peer:read(5))
        local sync = msgpack.decode(peer:read(size))[1]
        local header = { [0] = 0x8000 + box.error.MEMORY_ISSUE, [1] = sync }
        local reply = msgpack.encode(header) .. msgpack.encode({ [0x31] = 'out of memory' })
        peer:write(msgpack.encode(#reply) .. reply)
        peer:read(1)
    end)
    t.defer(function()
        server:close()
    end)
    wait_cause(cluster:add_router('router'), 'refused to agree on the protocol: out of memory')
end)
