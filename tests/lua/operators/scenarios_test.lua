-- What goes wrong in real clusters. `vshard status` alone must name the cause, and what it
-- advises must end the trouble.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local shared = require('harness.shared')
local t = require('harness.test')

local running = shared(Cluster.start)

-- The cluster, well and balanced. Whatever a test does to its config and roles is undone.
local function start()
    local cluster = running()
    command.all_well(cluster.config)
    t.defer(function()
        cluster.config.rebalancer_mode = nil
        for _, replicaset in ipairs(cluster.replicasets) do
            replicaset.config.weight, replicaset.config.rebalancer = nil, nil
            replicaset.config.lock = nil
            if not replicaset[2]:is_running() then
                cluster:start_storage(replicaset[2])
            end
            cluster:switch(replicaset[1])
        end
        cluster:apply()
    end)
    return cluster
end

local function alert_names(config)
    return command.alert_names((command.json({ 'status', config })))
end

t.test('a wrong password is named, with the instance that rejects it', function()
    local cluster = start()
    local config = table.deepcopy(cluster.config)
    local uri = 'storage:mistyped@' .. cluster.b1.address
    config.sharding[cluster.b.id].replicas[cluster.b1.id].uri = uri
    local output = command.explains(config, {
        "AUTHENTICATION_FAILED: b1 rejected the user 'storage' or the password",
        "Next: Put the storage's user and password in the uri",
    })
    t.lacks(output, 'mistyped')
    t.eq(alert_names(config), { 'AUTHENTICATION_FAILED', 'MISSING_MASTER' })
end)

t.test('a replicaset whose instances are all read-only is named, with their states', function()
    local cluster = start()
    cluster:set_writable(cluster.b1, false)
    command.explains(cluster.config, {
        ('MISSING_MASTER: replicaset %s has no master'):format(cluster.b.id),
        'b1 is read-only, b2 is read-only',
        'box.cfg{read_only = false}',
    })
    t.eq(alert_names(cluster.config), { 'MISSING_MASTER' })
    t.eq(select(2, command.run({ 'wait', cluster.config, '--timeout', '0.5' })), 3)
    cluster:set_writable(cluster.b2, true)
    command.all_well(cluster.config)
end)

t.test('wait --healthy ends only once a restarted replica follows again', function()
    local cluster = start()
    cluster.b2:kill()
    t.eq(select(2, command.run({ 'wait', cluster.config, '--timeout', '10' })), 0)
    local output, code = command.run({ 'wait', '--healthy', cluster.config, '--timeout', '0.5' })
    t.contains(output, 'UNREACHABLE_INSTANCE: b2')
    t.contains(output, 'not known to be healthy')
    t.eq(code, 3)
    cluster:start_storage(cluster.b2)
    local status
    status, code = command.json({ 'wait', '--healthy', cluster.config, '--interval', '0.1' })
    t.eq({ status.alerts, code }, { {}, 0 })
    t.eq(status.replicasets[cluster.b.id].instances[cluster.b2.id].health, 'ok')
end)

t.test('two masters of one replicaset are both named', function()
    local cluster = start()
    cluster:set_writable(cluster.a2, true)
    command.explains(cluster.config, {
        ('MULTIPLE_MASTERS: replicaset %s has 2 masters: a1, a2'):format(cluster.a.id),
        'box.cfg{read_only = true}',
    })
    cluster:set_writable(cluster.a2, false)
    command.all_well(cluster.config)
end)

t.test('a rebalancer that is off is an alert only once buckets should move', function()
    local cluster = start()
    cluster.config.rebalancer_mode = 'off'
    cluster:apply()
    t.contains(command.all_well(cluster.config), 'Rebalancer: nowhere')
    cluster.b.config.weight = 2
    cluster:apply()
    command.explains(cluster.config, {
        "NO_REBALANCER: 5 buckets should move, but no rebalancer runs: rebalancer_mode is 'off'",
        "Next: Set rebalancer_mode = 'auto'",
    })
    local output, code = command.run({ 'wait', cluster.config, '--timeout', '1.5' })
    t.contains(output, 'blocked: 5 buckets should move')
    t.eq(code, 3)
    cluster.config.rebalancer_mode = 'auto'
    cluster:apply()
    command.all_well(cluster.config)
end)

t.test('a rebalancer that was disabled by hand is named', function()
    local cluster = start()
    cluster.a1:call('vshard.storage.rebalancer_disable')
    cluster.b.config.weight = 2
    cluster:apply()
    command.explains(cluster.config, { 'the rebalancer on a1 is disabled', 'rebalancer_enable()' })
    cluster.a1:call('vshard.storage.rebalancer_enable')
    command.all_well(cluster.config)
end)

t.test('a drain that a pinned bucket blocks names the bucket', function()
    local cluster = start()
    local pinned = cluster.b1:call('vshard.storage.buckets_discovery')[1]
    t.ok(cluster.b1:call('vshard.storage.bucket_pin', pinned))
    cluster.b.config.weight = 0
    cluster:apply()
    command.explains(cluster.config, {
        'DRAIN_BLOCKED',
        ('it has 1 pinned bucket: %d\n'):format(pinned),
        'bucket_unpin(id)',
        'is not safe to remove: it still owns 1 bucket.',
    })
    t.ok(cluster.b1:call('vshard.storage.bucket_unpin', pinned))
    t.contains(command.all_well(cluster.config), cluster.b.id .. ' is safe to remove')
    t.eq(cluster.b1:call('vshard.storage.buckets_count'), 0)
end)

t.test('a drain that a dead replica blocks names the replica', function()
    local cluster = start()
    cluster.b2:kill()
    cluster.b.config.weight = 0
    cluster:apply()
    command.explains(cluster.config, {
        ('rebalancing waits for b2 of replicaset %s, which is unreachable'):format(cluster.b.id),
        'Next: Bring b2 back. If it is gone for good, remove it from the config.',
        'is not safe to remove: it still owns 15 buckets.',
    })
    local without = table.deepcopy(cluster.config)
    without.sharding[cluster.b.id].replicas[cluster.b2.id] = nil
    cluster.router:call('vshard.router.cfg', without)
    Cluster.each({ cluster.a1, cluster.a2, cluster.b1 }, function(node)
        node:call('vshard.storage.cfg', without, node.id)
    end)
    t.contains(command.all_well(without), cluster.b.id .. ' is safe to remove')
end)

t.test('configs that differ are named, with the instances and the options', function()
    local cluster = start()
    local before = table.deepcopy(cluster.config)
    cluster.b.config.lock = true
    cluster:apply({ cluster.a1, cluster.b2 })
    local option = ('sharding.%s.lock'):format(cluster.b.id)
    command.explains(cluster.config, {
        ('CONFIG_DRIFT: the config on a2, b1 differs: %s is false, not true'):format(option),
        'Next: Apply one config everywhere',
    })
    command.explains(before, { ('on a1, b2 differs: %s is true, not false'):format(option) })
    cluster:apply()
    command.all_well(cluster.config)
end)

t.test('configs that leave two rebalancers, or none, are alerts on a router too', function()
    local cluster = start()
    local function wait_for(expected)
        return t.wait(t.show(expected), function()
            local status = cluster.router:call('vshard.router.cluster_status')
            t.eq(command.alert_names(status), expected)
            return status.alerts
        end)
    end
    cluster.b.config.rebalancer = true
    cluster:apply({ cluster.b1 })
    local alerts = wait_for({ 'CONFIG_DRIFT', 'MULTIPLE_REBALANCERS' })
    t.eq(alerts[1].instances, { cluster.b1.id })
    t.contains(alerts[1].message, 'rebalancer is true, not absent')
    t.eq(alerts[2].instances, { cluster.a1.id, cluster.b1.id })

    -- Each master now takes the job to be the other's.
    cluster:apply({ cluster.a1 })
    cluster.b.config.rebalancer, cluster.b.config.weight = nil, 2
    cluster:apply({ cluster.b1, cluster.router })
    alerts = wait_for({ 'CONFIG_DRIFT', 'CONFIG_DRIFT', 'NO_REBALANCER' })
    t.contains(alerts[3].message, 'this config puts it on a1, which does not run it')
    t.contains(alerts[3].advice, 'Apply this config')
end)
