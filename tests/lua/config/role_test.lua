-- The roles that vshard gives Tarantool 3: `roles.vshard`, and the backend for recovery points.

local Declared = require('harness.declared')
local command = require('operators.command')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')

-- Notes every config that the instance parses, from its very first.
local RECORDER = [[
    local Config = require('vshard.config')
    local parse = Config.parse
    rawset(_G, 'seen', {})
    function Config.parse(...)
        local config = parse(...)
        local options = config.options
        table.insert(seen, options.rebalancer_max_sending .. '/' .. options.failover.interval)
        return config
    end
]]
local SENDING = 'return vshard.storage.internal.current_cfg.rebalancer_max_sending'

local function with_role(options)
    local cluster = Declared.new()
    cluster.config.roles = { 'roles.vshard' }
    cluster.config.roles_cfg = { ['roles.vshard'] = options }
    return cluster
end

-- What was parsed since the last look, without repeats.
local function seen(cluster, name)
    local distinct = {}
    for _, text in ipairs(cluster:eval(name, 'local all = seen seen = {} return all')) do
        if text ~= distinct[#distinct] then
            table.insert(distinct, text)
        end
    end
    return distinct
end

t.test("the role's options hold from the first cfg, and through every reload", function()
    local options = { rebalancer_max_sending = 7, failover_interval = 0.5 }
    local cluster = with_role(options)
    cluster:start({ 'west1', 'front1' }, RECORDER)
    local function all_saw(expected)
        t.eq({ seen(cluster, 'west1'), seen(cluster, 'front1') }, { { expected }, { expected } })
    end
    all_saw('7/0.5')
    cluster:reload()
    all_saw('7/0.5')
    options.rebalancer_max_sending = 9
    cluster:reload()
    all_saw('9/0.5')
    t.eq(cluster:eval('west1', SENDING), 9)
    cluster.config.roles = nil
    cluster:reload()
    all_saw('1/1')
end)

t.test('a reload with a bad option of the role is refused, and changes nothing', function()
    local options = { rebalancer_max_sending = 7 }
    local cluster = with_role(options)
    cluster:start({ 'west1' })
    options.rebalancer_max_sending = 99
    local path = 'roles_cfg.roles.vshard.rebalancer_max_sending: found 99'
    t.throws(path, cluster.reload, cluster)
    t.eq(cluster:eval('west1', SENDING), 7)
end)

t.test('an instance does not start with a bad option of the role', function()
    local cluster = with_role({ failover_intreval = 1 })
    cluster:save()
    local argv = { paths.tarantool, '--name', 'west1', '--config', cluster.file }
    local output, code = process.run(argv, { dir = cluster.dir, env = paths.environment('ours') })
    t.contains(output, "did you mean 'failover_interval'?")
    t.eq(code, 1)
end)

t.test("validate refuses bad values, unknown keys and what is Tarantool's to decide", function()
    local validate = require('roles.vshard').validate
    validate(nil)
    validate(box.NULL)
    validate({ zone = 1, weights = { { 0, 5 } }, rebalancer_max_bytes_per_second = 1e6 })
    for part, options in pairs({
        ['vshard.discovery_mode: found true'] = { discovery_mode = true },
        ['vshard.memtx_memory: is not an option of vshard'] = { memtx_memory = 1 },
        ["vshard.bucket_count: is for Tarantool's"] = { bucket_count = 30 },
        ["vshard.sharding: is for Tarantool's"] = { sharding = {} },
        ['vshard: found 5, expected a table'] = 5,
    }) do
        t.throws('roles_cfg.roles.' .. part, validate, options)
    end
end)

t.test('the role refuses to be applied where its options cannot be in force', function()
    t.throws('not in force', require('roles.vshard').apply, {})
end)

t.test("the role leaves an application's own routers alone", function()
    local cluster = with_role({ rebalancer_max_sending = 7, failover_interval = 0.5 })
    cluster:start({ 'front1' }, RECORDER)
    seen(cluster, 'front1')
    cluster:eval('front1', "vshard.router.new('own', { sharding = {}, box_cfg_mode = 'manual' })")
    t.eq(seen(cluster, 'front1'), { '15/1' })
end)

t.test("the role gives a router its zone, so reads go to the zone's instance", function()
    local cluster = with_role({ zone = 2, weights = { [2] = { [1] = 10 } } })
    cluster.east.instances.east1.sharding = { zone = 1 }
    cluster.east.instances.east2.sharding = { zone = 2 }
    cluster:start({ 'east1', 'east2', 'front1' })
    t.wait('east2 to be the reader', function()
        local info = cluster:eval('front1', 'return vshard.router.info()').replicasets.east
        return info.master.name == 'east1' and info.replica.name == 'east2'
    end)
end)

t.test('vshard check shows the very options that a storage runs with', function()
    local cluster = with_role({ rebalancer_max_bytes_per_second = 1000, failover_interval = 3 })
    cluster.config.groups.storages.roles_cfg = { ['roles.vshard'] = { failover_interval = 2 } }
    cluster.east.instances.east2.replication = { anon = true }
    cluster:start({ 'west1' })
    local running = "return require('vshard.storage.state').config.options"
    local checked = command.json({ 'check', cluster.file, '--tarantool', paths.tarantool })
    t.eq(checked.config.failover.interval, 2)
    for _, replicaset in pairs(checked.config.sharding) do
        for _, instance in pairs(replicaset.instances) do
            instance.distance = math.huge -- JSON has no infinity.
        end
    end
    t.eq(checked.config, cluster:eval('west1', running))
end)

t.test('the recovery point manager makes a point on every master through a router', function()
    Declared.needs(3, 8)
    local cluster = Declared.new()
    cluster.front.roles = { 'roles.recovery-point-manager' }
    cluster.front.roles_cfg = { ['roles.recovery-point-manager'] = { backend = 'vshard-router' } }
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    cluster:bootstrap()
    local manager = 'return box.backup.recovery_point.managers.default:'
    local points = t.ok(cluster:eval('front1', manager .. 'create_point({ label = "noon" })'))
    t.eq({ points.east[1].label, points.west[1].label }, { 'noon', 'noon' }, points)
    local info = cluster:eval('front1', manager .. 'info()')
    t.eq({ info.backend.backend_type, info.backend.bucket.unknown }, { 'vshard-router', 0 })
    t.eq(info.alerts, {})

    cluster:kill('west1')
    t.wait('the alert', function()
        t.contains(t.show(cluster:eval('front1', manager .. 'info()').alerts), 'MISSING_MASTER: ')
        return true
    end)
    local none, err = cluster:eval('front1', manager .. 'create_point({ timeout = 0.1 })')
    t.eq({ none, err.name, err.replicaset }, { nil, 'MISSING_MASTER', 'west' }, err)
end)

t.test('the backend for recovery points is refused where it has no router', function()
    Declared.needs(3, 8)
    local cluster, options = Declared.new(), { backend = 'vshard-router' }
    cluster:start({ 'west1' })
    cluster.config.roles = { 'roles.recovery-point-manager' }
    cluster.config.roles_cfg = { ['roles.recovery-point-manager'] = options }
    t.throws("needs 'router' among", cluster.reload, cluster)
    cluster.west.sharding = { roles = { 'storage', 'router' } }
    options.backends_cfg = { ['vshard-router'] = { router_name = 'other' } }
    t.throws('no router named "other"', cluster.reload, cluster)
    options.backends_cfg = { ['vshard-router'] = { router_name = 5 } }
    t.throws('router_name is a string', cluster.reload, cluster)
end)
