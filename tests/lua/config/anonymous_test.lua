-- Anonymous replicas: they serve reads, cannot become master, and hold no transfer up.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local command = require('operators.command')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function with_anonymous_east2()
    local cluster = Declared.new()
    cluster.east.instances.east2.replication = { anon = true }
    -- Tarantool derives no peers for an instance that has only anonymous company.
    cluster.east.replication.peers =
        { ('tester:%s@unix/:%s/east1.sock'):format(Cluster.PASSWORD, cluster.dir) }
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    cluster:bootstrap()
    -- Nothing else waits for an anonymous replica, and it takes no call before it has the grants.
    t.wait('east2 to catch up', function()
        return cluster:eval('east2', 'return box.space._bucket:count()') > 0
    end)
    return cluster
end

local function wait_for_buckets(cluster, east, west)
    t.wait('the buckets to move', function()
        local count = 'return box.space._bucket:count()'
        t.eq({ cluster:eval('east1', count), cluster:eval('west1', count) }, { east, west })
        return true
    end, 60)
end

t.test('an anonymous replica is known to routers and the command, and serves reads', function()
    local cluster = with_anonymous_east2()
    t.contains(command.all_well(cluster.file), 'ok, anonymous')
    t.contains(command.run({ 'check', cluster.file }), 'no transfer waits for them: east2')
    local status = cluster:eval('front1', 'return vshard.router.cluster_status({ timeout = 30 })')
    local east = status.replicasets.east.instances
    t.eq({ east.east1.is_anonymous, east.east2.is_anonymous }, { false, true })
    t.wait('a read from it, and no alert', function()
        t.eq(cluster:eval('front1', 'return vshard.router.info().alerts'), {})
        local read = "return vshard.router.routeall().east:callre('vshard.storage._call', {'info'})"
        return cluster:eval('front1', read).name == 'east2'
    end)
    cluster.east.sharding = { weight = 2 }
    cluster:reload()
    wait_for_buckets(cluster, 20, 10)
end)

t.test("each instance has its own settings where Tarantool tells only the caller's", function()
    local cluster = with_anonymous_east2()
    -- Tarantool 3.0 overlooks the option `instance`, and any later one is made to do so here.
    local settings = cluster:eval(
        'front1',
        [[
        local data = require('config')._configdata
        local get = data.get
        rawset(data, 'get', function(self, path, opts)
            local is_affected = opts and tostring(path):startswith('replication.')
            return get(self, path, is_affected and { use_default = opts.use_default } or opts)
        end)
        local sharding = require('vshard.declarative').complete(data:sharding()).sharding
        return {
            east1 = sharding.east.replicas.east1.replication_anon,
            east2 = sharding.east.replicas.east2.replication_anon,
            east = sharding.east.failover_mode,
            west = sharding.west.failover_mode,
        }
        ]]
    )
    t.eq(settings, { east2 = true, east = 'manual', west = 'off' })
end)

t.test('buckets move while an anonymous replica is down, also after a restart', function()
    local cluster = with_anonymous_east2()
    cluster:kill('east2')
    cluster:kill('east1')
    cluster.west.sharding = { weight = 2 }
    cluster:start({ 'east1' })
    cluster:reload()
    wait_for_buckets(cluster, 10, 20)
    t.eq(command.alert_names(command.json({ 'status', cluster.file })), { 'UNREACHABLE_INSTANCE' })
    t.eq(cluster:eval('east1', 'return vshard.storage.info().alerts'), {})
end)

t.test('a router whose own config does not mark it still knows it by its name', function()
    local cluster = with_anonymous_east2()
    local function config(name)
        local uri = Cluster.uri(('unix/:%s/east2.sock'):format(cluster.dir))
        local east = { master = 'auto', replicas = { [name] = { uri = uri } } }
        return { identification_mode = 'name_as_key', sharding = { east = east } }
    end
    local instances = command.json({ 'status', config('east2') }).replicasets.east.instances
    t.eq(instances.east2.health, 'ok', instances)
    command.explains(config('east3'), { 'expected east3, found east2' })
end)

t.test(
    'in a config table, replication_anon marks an instance that no transfer waits for',
    function()
        local cluster = Cluster.start({ replicasets = { 1, 1 } })
        local id, node = cluster.a1.id:gsub('1$', '2'), cluster:add_node('a2')
        node.id = id
        cluster.a.config.replicas[id] =
            { uri = Cluster.uri(Cluster.free_address()), replication_anon = true }
        local function wait_for_a(count)
            t.wait('the buckets to move', function()
                return cluster.a1:call('vshard.storage.buckets_count') == count
            end, 60)
        end
        cluster.b.config.weight = 2
        cluster:apply()
        wait_for_a(10)

        node:spawn():call('vshard.storage.cfg', cluster.config, id)
        table.insert(cluster.storages, node)
        t.eq(
            node:exec(function()
                return box.cfg.replication_anon
            end),
            true
        )
        cluster.b.config.weight = 1
        cluster:apply()
        wait_for_a(15)
        t.contains(command.all_well(cluster.config), 'ok, anonymous')
    end
)

t.test('a read on an anonymous replica is made again if its rows are deleted meanwhile', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    local reader = cluster:add_node('a2')
    reader.id, reader.replicaset = cluster.a1.id:gsub('1$', '2'), cluster.a
    cluster.a.config.replicas[reader.id] =
        { uri = Cluster.uri(Cluster.free_address()), replication_anon = true }
    cluster.a1:call('app.put', 1, 1, 'there')
    cluster:start_storage(reader)
    cluster:apply()
    for _, node in ipairs({ cluster.a1, reader, cluster.b1 }) do
        node:exec(function()
            function app.slow_get(id)
                while box.cfg.replication_anon and box.space.kv:get(id) do
                    app.is_reading = true
                    require('fiber').sleep(0.01)
                end
                return app.get(id) or 'gone'
            end
        end)
    end
    t.wait('reads to go there', function()
        return probe.call(cluster.router, 'callre', 1, 'app.whoami', {}) == 'a2'
    end)
    local read = probe.background(function()
        return probe.call(cluster.router, 'callre', 1, 'app.slow_get', { 1 }, probe.PATIENT)
    end)
    t.wait('the read', function()
        return reader:exec(function()
            return app.is_reading
        end)
    end)
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(read(), 'there')
end)
