-- The functions through which the protocols reach Tarantool raise errors, again and again.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

-- Lets the named function succeed that many times. From then on all of `others` fail with it.
local function break_host(node, name, successes, others)
    node:exec(function(first, left, rest)
        local functions = require('vshard.reload').keep('storage.host', {})
        app.sound = table.copy(functions)
        for _, each in ipairs({ first, unpack(rest) }) do
            functions[each] = function(...)
                left = left - (each == first and 1 or 0)
                assert(left >= 0, 'the host has failed')
                return app.sound[each](...)
            end
        end
    end, name, successes, others or {})
end

local function mend_host(node)
    node:exec(function()
        local functions = require('vshard.reload').keep('storage.host', {})
        for name, func in pairs(app.sound) do
            functions[name] = func
        end
    end)
end

t.test('a master whose host keeps failing in a switchover lives, and takes writes again', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    for successes = 1, 2 do
        break_host(cluster.a1, 'publish', successes)
        local done, err = cluster.a1:call('vshard.storage._call', 'switchover', cluster.a2.id, 30)
        transfers.refused('the host has failed', done, err)
        mend_host(cluster.a1)
        t.wait('a1 to say that it is master', function()
            return transfers.master(cluster.a) == cluster.a1
        end)
        t.eq(probe.writer(cluster.router, 1), 'a1')
    end
end)

t.test('a source whose host keeps failing in a transfer lives, and keeps the bucket', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    transfers.fill(cluster.a1, 1, 20)
    break_host(cluster.a1, 'references', 0, { 'send', 'log', 'is_pending', 'record' })
    transfers.refused(
        'the host has failed',
        transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT)
    )
    mend_host(cluster.a1)
    t.eq(transfers.wait_one_owner(cluster, 1, 20), 'a')
end)
