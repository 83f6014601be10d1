-- The cluster of examples/cluster.yaml, started by Tarantool 3 from that file alone.

local fio = require('fio')
local netbox = require('net.box')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')

local ELECTORS = { 'storage-a-1', 'storage-a-2', 'storage-a-3' }
local BUCKETS = 300

local function start(dir, name)
    local env = paths.environment('ours')
    env.TT_REPLICATION_TIMEOUT = '0.25'
    local handle = process.spawn(
        { paths.tarantool, '--config', paths.root .. '/examples/cluster.yaml', '--name', name },
        dir,
        ('>>%s.log 2>&1'):format(name),
        { env = env }
    )
    t.defer(function()
        handle:close()
    end)
    return { name = name, handle = handle, socket = ('unix/:%s/%s.iproto'):format(dir, name) }
end

local function connect(instance)
    local options = { user = 'client', password = 'change-me-3', reconnect_after = 0.1 }
    options.wait_connected = false
    instance.connection = netbox.connect(instance.socket, options)
    t.defer(function()
        instance.connection:close()
    end)
    t.wait(instance.name .. ' to serve', function()
        local status = 'return require("config"):info().status'
        return instance.connection:eval(status, {}, { timeout = 1 }) == 'ready'
    end, 60)
end

local function leader(instances)
    return t.wait('a leader', function()
        for _, name in ipairs(ELECTORS) do
            local connection = instances[name].connection
            if connection:is_connected() and not connection:eval('return box.info.ro') then
                return instances[name]
            end
        end
    end, 60)
end

local cluster = shared(function()
    if tonumber(_TARANTOOL:match('^%d+')) < 3 then
        t.skip('the declarative config needs Tarantool 3')
    end
    require('log').level(1) -- net.box reports every attempt to reconnect
    local dir, instances = fio.tempdir(), {}
    t.defer(function(failed)
        if failed then
            print('        logs are in ' .. dir)
        else
            fio.rmtree(dir)
        end
    end)
    for _, name in ipairs({ 'router-1', 'storage-b-1', unpack(ELECTORS) }) do
        instances[name] = start(dir, name)
    end
    for _, instance in pairs(instances) do
        connect(instance)
        instance.connection:eval('app = require("harness.app")')
    end
    instances['storage-b-1'].connection:eval('app.create_space("kv")')
    leader(instances).connection:eval(
        'app.create_space("kv"); box.space.kv:alter({ is_sync = true })'
    )
    local router = instances['router-1'].connection
    t.wait('the bootstrap', function()
        return router:call('vshard.router.bootstrap', { { timeout = 10 } })
    end, 60)
    return instances, router
end)

local function write_every_bucket(router, first_id)
    for bucket_id = 1, BUCKETS, 10 do
        local row = { first_id + bucket_id, bucket_id, 'kept' }
        local done, err =
            router:call('vshard.router.callrw', { bucket_id, 'app.insert', row, { timeout = 60 } })
        t.eq(done, true, err)
    end
end

t.test('a cluster from the YAML file knows its instances by name', function()
    local instances, router = cluster()
    write_every_bucket(router, 0)
    local info = router:call('vshard.router.info')
    t.eq(info.identification_mode, 'name_as_key')
    t.eq(info.replicasets['storage-a'].master.name, leader(instances).name)
    t.eq(info.replicasets['storage-b'].master.name, 'storage-b-1')
    local counts = router:call(
        'vshard.router.map_callrw',
        { 'vshard.storage.buckets_count', {}, { timeout = 30 } }
    )
    t.eq(counts, { ['storage-a'] = { BUCKETS / 2 }, ['storage-b'] = { BUCKETS / 2 } })
end)

t.test('the rebalancer runs where the role `rebalancer` puts it', function()
    local instances = cluster()
    for _, name in ipairs({ 'storage-b-1', unpack(ELECTORS) }) do
        local info =
            instances[name].connection:call('vshard.storage.info', { { with_services = true } })
        t.eq(info.services.rebalancer ~= nil, name == 'storage-b-1', name)
    end
end)

t.test('the cluster goes on serving after its config is reloaded', function()
    local instances, router = cluster()
    for _, instance in pairs(instances) do
        instance.connection:eval('require("config"):reload()')
    end
    write_every_bucket(router, 1000)
end)

t.test('the cluster loses its leader and goes on writing, with every row kept', function()
    local instances, router = cluster()
    write_every_bucket(router, 2000)
    local old = leader(instances)
    old.handle:kill()
    t.wait('the router to miss the leader', function()
        local master = router:call('vshard.router.info').replicasets['storage-a'].master
        return master.name ~= old.name or master.status ~= 'available'
    end)
    write_every_bucket(router, 3000)
    local master = router:call('vshard.router.info').replicasets['storage-a'].master
    t.ok(master.name ~= old.name)
    t.eq(master.name, leader(instances).name)
    for bucket_id = 1, BUCKETS, 10 do
        local read = { bucket_id, 'app.get', { 2000 + bucket_id }, { timeout = 30 } }
        t.eq(router:call('vshard.router.callrw', read), 'kept')
    end
end)

t.test('a router and a storage exit cleanly on SIGTERM', function()
    local instances = cluster()
    for _, name in ipairs({ 'storage-b-1', 'router-1' }) do
        instances[name].handle:terminate()
        t.eq(t.ok(process.wait(instances[name].handle, 30), name).exit_code, 0, name)
    end
end)
