-- The long poll by which a storage announces its role where Tarantool has no watchers.

local Cluster = require('harness.cluster')
local net_box = require('net.box')
local t = require('harness.test')

local NET_MSG_MAX = 32

-- A master with few messages to spare, and a connection to it. No router takes up its room.
local function start(master)
    local cluster = Cluster.new({ master = master, config = { net_msg_max = NET_MSG_MAX } })
    cluster:add_replicaset(1)
    local connection = net_box.connect(cluster.a1.config.uri)
    t.defer(function()
        connection:close()
    end)
    return cluster, connection
end

local function poll(connection, is_master, timeout)
    local args = { 'role_wait', is_master, timeout }
    return connection:call('vshard.storage._call', args, { is_async = true })
end

local function answer(future)
    return t.ok(future:wait_result(30))[1]
end

t.test('a long poll is answered when the role changes, or at once if it has', function()
    local cluster, connection = start('auto')
    t.eq(answer(poll(connection, false, 1000)), 'changed')
    t.eq(answer(poll(connection, true, 0.01)), 'unchanged')

    local parked = poll(connection, true, 1000)
    t.ok(connection:ping())
    t.eq(parked:is_ready(), false)
    cluster:set_writable(cluster.a1, false)
    t.eq(answer(parked), 'changed')
end)

t.test('an eighth of net_msg_max is parked, for a few seconds; the rest must poll', function()
    -- In an auto replicaset the storage's own search would park a call too.
    local _, connection = start('fixed')
    local polls = {}
    for i = 1, 3 * NET_MSG_MAX do
        polls[i] = poll(connection, true, 1000)
    end
    local answers = {}
    for _, future in ipairs(polls) do
        local word = answer(future)
        answers[word] = (answers[word] or 0) + 1
    end
    local parked = NET_MSG_MAX / 8
    t.eq(answers, { unchanged = parked, full = #polls - parked })
    t.eq(answer(poll(connection, true, 0.01)), 'unchanged', 'the room is given back')
end)
