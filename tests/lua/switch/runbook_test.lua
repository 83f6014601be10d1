-- `vshard switchover`, and the runbook's procedures step by step, while a router writes.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local fio = require('fio')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function vshard(...)
    local output, code = command.run({ ... })
    t.eq(code, 0, output)
    return output
end

local function wait_healthy(cluster)
    vshard('wait', cluster.config, '--healthy', '--timeout', '60', '--interval', '0.1')
end

t.test('the command switches by id or by name, and says who is master if it cannot', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    local config, id = cluster.config, cluster.a.id
    t.contains(vshard('switchover', config, id, '--to', 'a2'), ('of %s is a2.'):format(id))
    t.eq(
        { command.json({ 'switchover', config, id, '--to', cluster.a1.id }) },
        { { replicaset = id, master = cluster.a1.id }, 0 }
    )
    local mistakes = { { 'has no replicaset', 'z' }, { 'it has a1, a2', id, '--to', 'a9' } }
    for _, case in ipairs(mistakes) do
        local output, code = command.run({ 'switchover', config, unpack(case, 2) })
        t.contains(output, case[1])
        t.eq(code, 2)
    end
    transfers.cut_off(cluster.a2)
    local answer, code = command.json({ 'switchover', config, id })
    t.eq({ answer.master, code }, { cluster.a1.id, 1 })
    t.contains(answer.error, 'does not replicate')
    cluster.a1:kill()
    local output
    output, code = command.run({ 'switchover', config, id })
    t.contains(output, 'does not have exactly one master')
    t.eq(code, 1)
end)

t.test('a rolling restart fails no write', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    local check_writes = transfers.start_writes(cluster)
    local function restart(node)
        node:kill('SIGTERM')
        cluster:start_storage(node)
        wait_healthy(cluster)
    end
    wait_healthy(cluster)
    restart(cluster.a2)
    vshard('switchover', cluster.config, cluster.a.id)
    restart(cluster.a1)
    check_writes()
    t.eq(transfers.master(cluster.a).name, 'a2')
end)

t.test('a replica is replaced, and its successor can be master', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    -- Tarantool 2.6 can lose a row that is written as a replica joins.
    local joins_under_writes = box.ctl.promote ~= nil
    transfers.fill_all(cluster, 2)
    local check_writes = joins_under_writes and transfers.start_writes(cluster)
    local node, replicas, old_id = cluster.a2, cluster.a.config.replicas, cluster.a2.id
    node:kill('SIGTERM')
    replicas[old_id] = nil
    cluster:apply()
    cluster.a1:exec(function(uuid)
        box.space._cluster.index.uuid:delete(uuid)
    end, old_id)

    fio.rmtree(node.dir)
    fio.mktree(node.dir)
    node.id, node.address = old_id:sub(1, -2) .. '9', Cluster.free_address()
    node.config = { uri = Cluster.uri(node.address), name = node.name }
    replicas[node.id] = node.config
    cluster:start_storage(node)
    cluster:apply()
    wait_healthy(cluster)

    check_writes = check_writes or transfers.start_writes(cluster)
    vshard('switchover', cluster.config, cluster.a.id)
    check_writes()
    t.eq({ transfers.master(cluster.a).name, transfers.census(cluster).row }, { 'a2', 60 })
end)
