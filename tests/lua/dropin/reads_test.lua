-- Which instance serves a read: zones, balancing, replicas first, and what is passed over.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')

-- The master a1 is in zone 1, and the replicas a2 and a3 in zones 2 and 3.
local cluster = shared(function()
    return Cluster.start({
        replicasets = { 3 },
        master = 'fixed',
        prepare = function(new)
            for zone, node in ipairs(new.a) do
                node.config.zone = zone
            end
        end,
    })
end)

local function read(kind, options)
    options = options or { timeout = 30 }
    local name, err = cluster().router:call('vshard.router.' .. kind, 1, 'app.whoami', {}, options)
    return name or error(t.show(err), 2)
end

local function six_reads(kind)
    local counts = {}
    for _ = 1, 6 do
        local name = read(kind)
        counts[name] = (counts[name] or 0) + 1
    end
    return counts
end

local function wait_for_reads(kind, expected)
    t.wait(kind .. ' to reach ' .. t.show(expected), function()
        t.eq(six_reads(kind), expected)
        return true
    end)
end

-- Starts the router afresh, with these distances to the three zones.
local function place_router(distances, options)
    local config = table.deepcopy(cluster().config)
    config.zone, config.weights = 'here', { here = distances }
    config.failover_interval = 0.05
    for key, value in pairs(options or {}) do
        config[key] = value
    end
    cluster().router:kill()
    cluster().router:spawn():call('vshard.router.cfg', config)
    wait_for_reads('callbro', { a1 = 2, a2 = 2, a3 = 2 })
end

local function disable(node)
    node:call('vshard.storage.disable')
    t.defer(function()
        node:call('vshard.storage.enable')
    end)
end

local function freeze(node)
    node:freeze()
    t.defer(function()
        node:thaw()
    end)
end

t.test('callro reads from the nearest zone, and callrw from the master wherever it is', function()
    place_router({ 30, 20, 10 })
    wait_for_reads('callro', { a3 = 6 })
    t.eq(six_reads('callrw'), { a1 = 6 })
end)

t.test('among equally near instances callro prefers the master', function()
    place_router({ 10, 10, 10 })
    wait_for_reads('callro', { a1 = 6 })
end)

t.test('callre takes the nearest replica, and callbre takes the replicas in turn', function()
    place_router({ 0, 20, 10 })
    t.eq(six_reads('callre'), { a3 = 6 })
    t.eq(six_reads('callbre'), { a2 = 3, a3 = 3 })
    local mode = { mode = 'read', prefer_replica = true }
    t.eq(
        cluster().router:call('vshard.router.call', 1, mode, 'app.whoami', {}, { timeout = 30 }),
        'a3'
    )
end)

t.test('a read passes over disabled storages, and says so when none is left', function()
    place_router({ 30, 20, 10 })
    disable(cluster().a3)
    t.eq(read('callro'), 'a2')
    disable(cluster().a2)
    t.eq(read('callre'), 'a1')
    disable(cluster().a1)
    local _, err = cluster().router:call(
        'vshard.router.callro',
        1,
        'app.whoami',
        {},
        { timeout = 1 }
    )
    t.eq({ err.name, err.error.name }, { 'REPLICASET_IN_BACKOFF', 'STORAGE_IS_DISABLED' }, err)
    cluster().a3:call('vshard.storage.enable')
    wait_for_reads('callro', { a3 = 6 })
end)

t.test('request_timeout moves a read on from a frozen instance', function()
    place_router({ 30, 20, 10 }, { failover_ping_timeout = 1000 })
    wait_for_reads('callro', { a3 = 6 })
    freeze(cluster().a3)
    t.ok(read('callro', { timeout = 30, request_timeout = 0.3 }) ~= 'a3')
end)

t.test('health checks take a frozen instance out of the reads, and bring it back', function()
    place_router(
        { 30, 20, 10 },
        { failover_ping_timeout = 0.3, failover_sequential_fail_count = 1 }
    )
    freeze(cluster().a3)
    t.wait('the router to give a3 up', function()
        local info = cluster().router:call('vshard.router.info')
        t.contains(t.show(info.alerts), 'SUBOPTIMAL_REPLICA')
        return info.replicasets[cluster().a.id].replica.uuid == cluster().a2.id
    end)
    t.ok(read('callro') ~= 'a3')
    cluster().a3:thaw()
    wait_for_reads('callro', { a3 = 6 })
end)

t.test('a replica that is further behind than the lag limit gets no reads', function()
    place_router({ 30, 20, 10 }, { failover_replica_lag_limit = 1 })
    local function replicate(node, is_on)
        node:exec(function(uri)
            box.cfg({ replication = { uri } })
        end, is_on and cluster().a1.config.uri or nil)
    end
    replicate(cluster().a3, false)
    wait_for_reads('callro', { a2 = 6 })
    wait_for_reads('callbro', { a1 = 3, a2 = 3 })
    replicate(cluster().a3, true)
    wait_for_reads('callro', { a3 = 6 })
end)

t.test('replicas that are all behind still share the balanced reads', function()
    local own = Cluster.start({
        replicasets = { 3 },
        master = 'fixed',
        config = { failover_replica_lag_limit = 0.3, failover_interval = 0.05 },
    })
    own.a1:kill()
    t.wait('the router to find both behind', function()
        return own.router:exec(function(id)
            local replicaset = vshard.router.static.cluster.replicasets[id]
            return #replicaset.readers == 2 and replicaset.healthy_readers == 0
        end, own.a.id)
    end)
    for _, kind in ipairs({ 'callbro', 'callbre' }) do
        local counts = { a2 = 0, a3 = 0 }
        for _ = 1, 6 do
            local name =
                own.router:call('vshard.router.' .. kind, 1, 'app.whoami', {}, probe.PATIENT)
            counts[name] = counts[name] + 1
        end
        t.eq(counts, { a2 = 3, a3 = 3 }, kind)
    end
end)

t.test('a read succeeds as long as one instance is alive', function()
    place_router({ 10, 20, 30 }, { failover_replica_lag_limit = 1 })
    cluster().a1:kill()
    cluster().a2:kill()
    for _, kind in ipairs({ 'callro', 'callbro', 'callre', 'callbre' }) do
        t.eq(six_reads(kind), { a3 = 6 }, kind)
    end
    t.wait('a3 to fall behind', function()
        return cluster().a3:exec(function()
            for _, peer in pairs(box.info.replication) do
                if peer.upstream then
                    return peer.upstream.idle > 1.2
                end
            end
        end)
    end)
    cluster().router:call('vshard.router._route_map_clear')
    t.eq(read('callro'), 'a3', 'behind, and with the bucket yet to be found')
end)
