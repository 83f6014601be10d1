-- Makes the same calls on an upstream cluster and on ours, and compares what they return.
-- The calls are in `probes/`, and the differences that are meant in `differences.lua`.

local Cluster = require('harness.cluster')
local differences = require('compat.differences')
local samples = require('harness.samples')
local shared = require('harness.shared')
local t = require('harness.test')
local use_names = require('harness.names')

local SEED = tonumber(os.getenv('SEED')) or 1

-- The public names, each of which some probe has to use.
local SURFACE = {
    vshard = 'router storage error consts _VERSION',
    router = [[cfg call callro callbro callre callbre callrw map_callrw route routeall bucket_id
        bucket_id_strcrc32 bucket_id_mpcrc32 bucket_count bootstrap sync info buckets_info
        discovery_wakeup discovery_set master_search_wakeup enable disable new static
        create_cluster_recovery_point module_version _bucket_reset _route_map_clear]],
    replicaset = [[call callrw callro callbro callre callbre map_call locate_master wait_master
        wait_connected wait_connected_all connect connect_master connect_all id uuid name master
        replicas weight bucket_count is_master_auto]],
    replica = 'call is_connected safe_uri id uuid name uri zone conn',
    future = 'is_ready result wait_result discard pairs',
    storage = [[cfg call _call info sync enable disable is_locked sharded_spaces bucket_ref
        bucket_refro bucket_refrw bucket_unref bucket_unrefro bucket_unrefrw bucket_pin
        bucket_unpin bucket_stat bucket_send bucket_recv bucket_collect bucket_force_create
        bucket_force_drop bucket_delete_garbage buckets_info buckets_count buckets_discovery
        rebalancer_wakeup rebalancer_enable rebalancer_disable rebalancer_apply_routes
        rebalancer_request_state rebalancing_is_in_progress recovery_wakeup
        garbage_collector_wakeup master_sync_wakeup on_master_enable on_master_disable
        on_bucket_event module_version internal]],
    error = 'code make vshard box alert timeout is_timeout from_string',
}

local used_names = {}

local function is_meant(label, path, expected)
    for _, known in ipairs(differences) do
        if label:find(known.call) and path:find(known.fact) and not (known.added and expected) then
            return true
        end
    end
end

local function compare(upstream, ours)
    local lines = {}
    t.ok(next(upstream), 'the probe recorded nothing')
    for label, expected in pairs(upstream) do
        local actual = t.ok(ours[label], label)
        used_names[label:match('^[%w_.]*')] = true
        local paths = table.copy(expected)
        for path in pairs(actual) do
            paths[path] = true
        end
        for path in pairs(paths) do
            if expected[path] ~= actual[path] and not is_meant(label, path, expected[path]) then
                local format = '%s | %s: upstream %s, ours %s'
                table.insert(lines, format:format(label, path, expected[path], actual[path]))
            end
        end
    end
    table.sort(lines)
    if #lines > 0 then
        error(('%d differences\n%s'):format(#lines, table.concat(lines, '\n')), 0)
    end
end

local function run(cluster, node, file, name, ...)
    local ids = {}
    for _, group in ipairs({ cluster.replicasets, cluster.storages }) do
        for _, member in ipairs(group) do
            ids[member.name] = member.id
        end
    end
    return cluster[node]:exec(function(...)
        return require('compat.probe').run(...)
    end, file, name, ids, ...)
end

-- Two clusters alike but for their kind. In each, `guest` is a router of the other kind.
local function twins(options, finish)
    t.needs('VSHARD_UPSTREAM')
    local pair = {}
    Cluster.each({ 'upstream', 'ours' }, function(kind)
        local kinds = setmetatable({ guest = kind == 'ours' and 'upstream' or 'ours' }, {
            __index = function()
                return kind
            end,
        })
        local cluster = Cluster.start({
            kind = kinds,
            master = options.master,
            replicasets = options.replicasets,
            bootstrap = false,
            config = { rebalancer_disbalance_threshold = 1000 },
            prepare = function(new)
                new.a1.config.zone, new.a2.config.zone = 1, 2
                if options.has_names then
                    use_names(new)
                end
            end,
        })
        samples.install(cluster.storages)
        pair[kind] = cluster
        finish(cluster)
    end)
    return pair
end

-- Reads prefer a1, so that both routers have the same instance to report.
local function router_config(cluster)
    local config = table.deepcopy(cluster.config)
    config.zone, config.weights = 1, { { 0, 10 } }
    return config
end

local function settle(router)
    router:exec(function()
        require('compat.probe').settle(vshard.router.static)
    end)
end

local function fill(cluster)
    t.ok(cluster.a1:call('vshard.storage.bucket_force_create', 1, 15))
    t.ok(cluster.b1:call('vshard.storage.bucket_force_create', 16, 15))
    cluster:sync()
    cluster.router:call('vshard.router.cfg', router_config(cluster))
    cluster:add_router('guest', router_config(cluster))
    Cluster.each(cluster.routers, settle)
end

local auto = shared(function()
    return twins({ replicasets = { 2, 1 } }, fill)
end)

-- `argument` is given to the probe; a function is first applied to the cluster.
local function same(pair, node, file, name, argument, ...)
    local records, rest = {}, { ... }
    Cluster.each({ 'upstream', 'ours' }, function(kind)
        local cluster = pair[kind]
        local value = type(argument) == 'function' and argument(cluster) or argument
        records[kind] = run(cluster, node, file, name, value, unpack(rest))
    end)
    compare(records.upstream, records.ours)
end

local function test(sentence, ...)
    local arguments = { ... }
    t.test(sentence, function()
        same(auto(), unpack(arguments))
    end)
end

for _, case in ipairs({
    { 'results', 'every kind of call returns the same results and errors' },
    { 'values', 'values of every type go and come back alike' },
    { 'tuples', 'tuples among the arguments arrive alike' },
    { 'modes', 'modes and bad arguments are treated alike' },
    { 'options', 'timeouts, raw results and buffers are alike' },
    { 'futures', 'futures are alike' },
    { 'pushes', 'pushes are alike' },
    { 'map_reduce', 'map_callrw is alike' },
}) do
    test(case[2], 'router', 'calls', case[1])
end

t.test('either router gets the same from the storages of the other kind', function()
    local pair = auto()
    for _, name in ipairs({ 'results', 'values', 'tuples', 'map_reduce' }) do
        local expected = run(pair.upstream, 'router', 'calls', name)
        compare(expected, run(pair.ours, 'guest', 'calls', name))
        compare(expected, run(pair.upstream, 'guest', 'calls', name))
    end
end)

test('replicaset and replica objects are alike', 'router', 'router', 'objects')
test('the reports of a router are alike', 'router', 'router', 'reports')
test(
    'several routers, disabling and outdating are alike',
    'router',
    'router',
    'switches',
    router_config
)
test('generated keys get the same bucket ids', 'router', 'router', 'hashes', router_config, SEED)
test('errors are made alike', 'router', 'modules', 'errors')
test('constants are alike', 'router', 'modules', 'constants')
test('the hashes, the heap and the versions are alike', 'router', 'modules', 'helpers')
test('a storage refuses alike before cfg', 'router', 'storage', 'unconfigured')
test('the stored schema and the exports are alike', 'a1', 'storage', 'schema')
test('the reports of a master are alike', 'a1', 'storage', 'reports', 'master')
test('the reports of a replica are alike', 'a2', 'storage', 'reports', 'replica')
test('references and pins are alike on a replica', 'a2', 'storage', 'references', 'replica')
test('references and pins are alike on a master', 'a1', 'storage', 'references', 'master')
test('the switches and triggers of a storage are alike', 'a1', 'storage', 'switches')

t.test('sending, receiving and deleting buckets are alike', function()
    same(auto(), 'a1', 'storage', 'transfers', function(cluster)
        return cluster.config
    end)
    same(auto(), 'b1', 'storage', 'received')
end)

t.test('with names as keys, objects, reports and refusals are alike', function()
    if tonumber(_TARANTOOL:match('^%d+')) < 3 then
        t.skip('instance names need Tarantool 3')
    end
    local pair = twins({ replicasets = { 2, 1 }, has_names = true }, fill)
    for _, name in ipairs({ 'objects', 'reports' }) do
        same(pair, 'router', 'router', name)
    end
    same(pair, 'guest', 'calls', 'map_reduce')
    same(pair, 'a1', 'storage', 'reports', 'master')
    same(pair, 'a2', 'storage', 'references', 'replica')
end)

local fixed = shared(function()
    return twins({ replicasets = { 2 }, master = 'fixed' }, function(cluster)
        cluster.router:call('vshard.router.cfg', router_config(cluster))
    end)
end)

t.test('an empty cluster and its bootstrap are alike', function()
    same(fixed(), 'router', 'router', 'empty')
end)

t.test('the reports of a fixed master are alike', function()
    same(fixed(), 'a1', 'storage', 'reports', 'fixed master')
end)

t.test('the reports of a fixed replica are alike', function()
    for _, cluster in pairs(fixed()) do
        cluster:sync()
    end
    same(fixed(), 'a2', 'storage', 'reports', 'fixed replica')
end)

t.test('a missing or wrong master in the config gives the same errors', function()
    same(fixed(), 'router', 'router', 'masterless', router_config)
end)

t.test('a dead master gives the same errors and alerts', function()
    for _, cluster in pairs(fixed()) do
        settle(cluster.router)
        cluster.a1:kill()
    end
    same(fixed(), 'router', 'router', 'outage', 'master')
end)

t.test('a dead replicaset gives the same errors and alerts', function()
    for _, cluster in pairs(fixed()) do
        cluster.a2:kill()
    end
    same(fixed(), 'router', 'router', 'outage', 'instances')
end)

t.test('the probes above used every public name', function()
    t.needs('VSHARD_UPSTREAM')
    local unused = {}
    for owner, names in pairs(SURFACE) do
        for name in names:gmatch('%S+') do
            if not used_names[owner .. '.' .. name] then
                table.insert(unused, owner .. '.' .. name)
            end
        end
    end
    t.eq(unused, {})
end)
