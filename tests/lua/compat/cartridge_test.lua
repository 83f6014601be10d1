-- Cartridge's own vshard roles, unmodified, on top of our router and storages.

local Cluster = require('harness.cluster')
local shared = require('harness.shared')
local t = require('harness.test')

local BUCKETS = 30

local function run_cartridge(tree, address, bucket_count)
    local lua = tree .. '/share/tarantool'
    package.path = ('%s;%s/?.lua;%s/?/init.lua'):format(package.path, lua, lua)
    package.cpath = ('%s;%s/lib/tarantool/?.so'):format(package.cpath, tree)
    -- Its dependencies take this function for granted, and Tarantool 2.6 loads it on demand.
    require('table.clear')
    -- Its gossip would listen on every interface.
    local probe = require('socket')('AF_INET', 'SOCK_DGRAM', 'udp')
    local methods = getmetatable(probe).__index
    local bind = methods.bind
    probe:close()
    function methods.bind(socket, host, port)
        return bind(socket, host == '0.0.0.0' and address:match('^[^:]+') or host, port)
    end
    assert(require('cartridge').cfg({
        advertise_uri = address,
        bucket_count = bucket_count,
        cluster_cookie = 'test-cookie',
        http_enabled = false,
        swim_broadcast = false,
        roles_reload_allowed = true,
        upload_prefix = require('fio').cwd(),
        roles = { 'cartridge.roles.vshard-storage', 'cartridge.roles.vshard-router' },
    }, { feedback_enabled = false, replication_timeout = 0.2 }))
end

-- Calls a function of the module `cartridge`, or of another of its modules, until it succeeds.
local function admin(cluster, name, argument, module)
    return t.wait(name, function()
        return cluster.router:exec(function(path, func, value)
            local result, err = require(path)[func](value)
            -- A topology refers to itself, and cannot be sent.
            return result and (func == 'admin_edit_topology' or result), err and tostring(err)
        end, module or 'cartridge', name, argument)
    end, 60)
end

local function edit(cluster, replicaset, changes)
    changes.uuid = replicaset.id
    admin(cluster, 'admin_edit_topology', { replicasets = { changes } })
end

local cluster = shared(function()
    local tree = t.needs('CARTRIDGE_ROCKS')
    if tonumber(_TARANTOOL:match('^%d+')) >= 3 then
        t.skip('Cartridge does not run on Tarantool 3')
    end
    local cluster = Cluster.new()
    cluster:describe_replicaset(2)
    cluster:describe_replicaset(1)
    cluster:add_node('router').address = Cluster.free_address()
    Cluster.each(cluster.nodes, function(node)
        node:spawn():exec(run_cartridge, tree, node.address, BUCKETS)
    end)
    local replicasets = {
        { roles = { 'vshard-router' }, join_servers = { { uri = cluster.router.address } } },
    }
    for _, replicaset in ipairs(cluster.replicasets) do
        local servers = {}
        for i, node in ipairs(replicaset) do
            admin(cluster, 'admin_probe_server', node.address)
            servers[i] = { uri = node.address, uuid = node.id }
        end
        local roles = { 'vshard-storage', replicaset == cluster.b and 'vshard-router' or nil }
        table.insert(replicasets, { uuid = replicaset.id, roles = roles, join_servers = servers })
    end
    admin(cluster, 'admin_edit_topology', { replicasets = replicasets })
    for _, node in ipairs(cluster.nodes) do
        t.wait(node.name .. ' to take its roles', function()
            return node:exec(function()
                return require('cartridge.confapplier').get_state() == 'RolesConfigured'
            end)
        end, 60)
    end
    for _, master in ipairs({ cluster.a1, cluster.b1 }) do
        master:call('app.create_space', 'kv', 'memtx')
    end
    admin(cluster, 'admin_bootstrap_vshard')
    return cluster
end)

-- Runs a function for every bucket, and counts its results.
local function on_every_bucket(func, args_of)
    local counts = {}
    for bucket = 1, BUCKETS do
        local args = args_of and args_of(bucket) or {}
        local result, err =
            cluster().router:call('vshard.router.callrw', bucket, func, args, { timeout = 30 })
        t.ok(result, err)
        counts[result] = (counts[result] or 0) + 1
    end
    return counts
end

local function wait_for_owners(counts)
    cluster()
    t.wait('the buckets to be on ' .. t.show(counts), function()
        t.eq(on_every_bucket('app.whoami'), counts)
        return true
    end, 60)
end

t.test('Cartridge bootstraps the cluster, and reports on it', function()
    wait_for_owners({ a1 = 15, b1 = 15 })
    local function report(node)
        return admin(cluster(), 'get_info', node.address, 'cartridge.lua-api.boxinfo')
    end
    t.eq(report(cluster().router).vshard_router[1].buckets_available_rw, BUCKETS)
    local on_a, on_b = report(cluster().a1).vshard_storage, report(cluster().b1).vshard_storage
    t.eq({ on_a.buckets_active, on_a.rebalancer_enabled }, { 15, true })
    t.eq({ on_b.buckets_active, on_b.rebalancer_enabled }, { 15, false })
    t.eq(admin(cluster(), 'find_doubled_buckets', nil, 'cartridge.vshard-utils'), {})
end)

t.test('Cartridge switches a leader', function()
    edit(cluster(), cluster().a, { failover_priority = { cluster().a2.id, cluster().a1.id } })
    wait_for_owners({ a2 = 15, b1 = 15 })
end)

t.test('Cartridge reloads its roles, which stops them and starts them again', function()
    local function space_name()
        return vshard.router.route(1).master.conn.space.kv.name
    end
    t.eq(cluster().router:exec(space_name), 'kv')
    for _, node in ipairs(cluster().nodes) do
        node:exec(function()
            assert(require('cartridge').reload_roles())
        end)
        t.lacks(node:log(), 'StopRoleError')
        t.lacks(node:log(), 'background task failed')
    end
    wait_for_owners({ a2 = 15, b1 = 15 })
    t.eq(cluster().router:exec(space_name), 'kv')
end)

t.test('Cartridge drains a replicaset and takes its roles away, and every row stays', function()
    on_every_bucket('app.put', function(bucket)
        return { bucket, bucket, 'kept' }
    end)
    edit(cluster(), cluster().b, { weight = 0 })
    wait_for_owners({ a2 = BUCKETS })
    edit(cluster(), cluster().b, { roles = {} })
    t.lacks(cluster().b1:log(), 'detach_conn')
    t.lacks(cluster().b1:log(), 'ApplyConfigError')
    local values = on_every_bucket('app.get', function(bucket)
        return { bucket }
    end)
    t.eq(values, { kept = BUCKETS })
end)
