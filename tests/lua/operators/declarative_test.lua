-- The command on a cluster that Tarantool 3 runs from the same file.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local command = require('operators.command')
local fio = require('fio')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')

local TEMPLATE = [[
credentials:
  users:
    storage: {password: PASSWORD, roles: [sharding]}
iproto:
  advertise:
    sharding: {login: storage}
feedback: {enabled: false}
sharding:
  bucket_count: 30
  rebalancer_disbalance_threshold: 3
groups:
  storages:
    sharding: {roles: [storage]}
    replicasets:
      east:
        instances:
          east1: {iproto: {listen: [{uri: 'EAST'}]}}
      west:
        sharding: {roles: [storage, rebalancer], lock: false}
        instances:
          west1: {iproto: {listen: [{uri: 'WEST'}]}}
]]

t.test('the command derives from a cluster config what Tarantool does', function()
    if not pcall(require, 'config') then
        t.skip('this Tarantool has no cluster config')
    end
    local words = {
        PASSWORD = Cluster.PASSWORD,
        EAST = Cluster.free_address(),
        WEST = Cluster.free_address(),
    }
    local text = TEMPLATE:gsub('%u+', words)
    local file = command.file('cluster.yaml', text)
    for _, name in ipairs({ 'east1', 'west1' }) do
        local handle = process.spawn(
            { paths.tarantool, '--name', name, '--config', file },
            fio.dirname(file),
            '>>' .. name .. '.log 2>&1',
            { env = paths.environment('ours') }
        )
        t.defer(function()
            handle:kill()
            process.wait(handle, 30)
            handle:close()
        end)
    end
    t.wait('both storages', function()
        local status = command.json({ 'status', file })
        t.eq(command.alert_names(status), { 'NOT_BOOTSTRAPPED' })
        t.eq(status.rebalancer.running_on, { 'west1' })
        return true
    end)
    command.explains(command.file('edited.yaml', (text:gsub('lock: false', 'lock: true'))), {
        'CONFIG_DRIFT: the config on east1, west1 differs: sharding.west.lock is false, not true',
    })
    t.eq(#command.json({ 'doctor', file, '--stuck-after', '0.01' }).findings.lost, 30)
end)

t.test('the advice for a missing master fits the failover mode', function()
    local cluster = Declared.new()
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    cluster:bootstrap()
    cluster.east.leader, cluster.west.database = nil, { mode = 'ro' }
    cluster:reload()
    local function check(status)
        local advice = {}
        for _, alert in ipairs(status.alerts) do
            advice[alert.name == 'MISSING_MASTER' and alert.replicaset or ''] = alert.advice
        end
        t.contains(advice.east, '`leader`')
        t.contains(advice.west, 'database.mode: rw')
        t.lacks(advice.east .. advice.west, 'read_only')
        return true
    end
    t.wait('the advice', function()
        return check(command.json({ 'status', cluster.file }))
            and check(cluster:eval('front1', 'return vshard.router.cluster_status()'))
    end)
    for mode, advice in pairs({ election = 'quorum', supervised = 'coordinator' }) do
        cluster.east.replication.failover = mode
        cluster:save()
        command.explains(cluster.file, { advice })
    end
end)

t.test('routers go by their instance names, and another bucket_count stops a storage', function()
    local cluster = Declared.new()
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    cluster:bootstrap()
    t.contains(command.all_well(cluster.file), '\nfront1 (pid ')
    cluster.west.sharding = { lock = true }
    cluster:save()
    command.explains(cluster.file, { 'the config on the router front1 (pid ' })

    cluster:kill('west1')
    cluster.config.sharding.bucket_count = 3000
    cluster:save()
    local argv = { paths.tarantool, '--name', 'west1', '--config', cluster.file }
    local env = paths.environment('ours')
    local output, code = process.run(argv, { env = env, dir = cluster.dir, timeout = 60 })
    t.contains(output, 'bucket_count is 3000, but this storage belongs to a cluster of 30')
    t.eq(code, 1)
end)
