-- Metrics of real routers and storages, as Prometheus text and through the `metrics` module.

local Cluster = require('harness.cluster')
local shared = require('harness.shared')
local t = require('harness.test')

local running = shared(function()
    local config = { rebalancer_mode = 'off' }
    return Cluster.start({ replicasets = { 2, 1 }, config = config })
end)

-- The value of the series of that name whose labels contain each of `...`.
local function value_in(text, name, ...)
    for labels, value in text:gmatch('\nvshard_' .. name .. '(%b{}) (%S+)') do
        local is_match = true
        for _, part in ipairs({ ... }) do
            is_match = is_match and labels:find(part, 1, true)
        end
        if is_match then
            return tonumber(value)
        end
    end
    error(('no series %s with %s in %s'):format(name, t.show({ ... }), text))
end

local function read(node, ...)
    return value_in(node:call('vshard.metrics.prometheus'), ...)
end

local function bucket_of(node)
    return node:call('vshard.storage.buckets_discovery')[1]
end

local function call(cluster, bucket, name, args)
    return cluster.router:call('vshard.router.callrw', bucket, name, args, { timeout = 10 })
end

t.test('calls, errors and latency are counted by replicaset', function()
    local cluster = running()
    local bucket, a = bucket_of(cluster.a1), cluster.a.id
    t.ok(call(cluster, bucket, 'app.echo', { 1 }))
    t.ok(call(cluster, bucket, 'app.whoami', { 0.1 }))
    t.eq(call(cluster, bucket, 'app.missing'), nil)
    local text = cluster.router:call('vshard.metrics.prometheus')
    t.eq(value_in(text, 'router_calls_total', a, 'router="_static_router"'), 3)
    t.eq(value_in(text, 'router_calls_total', cluster.b.id), 0)
    t.eq(value_in(text, 'router_errors_total', a), 1)
    t.eq(value_in(text, 'router_call_seconds_count', a), 3)
    t.eq(value_in(text, 'router_call_seconds_bucket', a, 'le="+Inf"'), 3)
    t.ok(value_in(text, 'router_call_seconds_bucket', a, 'le="0.064"') <= 2)
    t.ok(value_in(text, 'router_call_seconds_sum', a) >= 0.09)
    t.contains(text, '# TYPE vshard_router_call_seconds histogram\n')
    t.lacks(text, 'vshard_storage_')
end)

t.test('a moved bucket is counted on both sides, and so is the retry that follows it', function()
    local cluster = running()
    local bucket = bucket_of(cluster.a1)
    t.wait('the discovery', function()
        return read(cluster.router, 'router_unknown_buckets') == 0
    end)
    cluster.router:call('vshard.router.discovery_set', 'off')
    for id = 1, 3 do
        t.ok(call(cluster, bucket, 'app.put', { id, bucket, ('x'):rep(100) }))
    end
    t.ok(cluster.a1:call('vshard.storage.bucket_send', bucket, cluster.b.id, { timeout = 10 }))
    for node, side in pairs({ [cluster.a1] = 'sent', [cluster.b1] = 'received' }) do
        t.eq(read(node, ('storage_%s_buckets_total'):format(side), node.replicaset.id), 1)
        t.eq(read(node, ('storage_%s_rows_total'):format(side)), 3)
        local bytes = read(node, ('storage_%s_bytes_total'):format(side))
        t.ok(bytes >= 300 and bytes < 400, bytes)
    end
    t.eq(read(cluster.b1, 'storage_buckets', 'state="active"'), 16)
    t.eq(read(cluster.b1, 'storage_buckets', 'state="receiving"'), 0)
    t.eq(read(cluster.router, 'router_retries_total', cluster.a.id), 0)
    t.eq(call(cluster, bucket, 'app.whoami'), 'b1')
    t.eq(read(cluster.router, 'router_retries_total', cluster.a.id), 1)
    t.eq(read(cluster.router, 'router_buckets', cluster.b.id), 16)
end)

t.test('a master change is counted, and so is the time without one while it lasts', function()
    local cluster = running()
    local function of_a(name)
        return read(cluster.router, name, cluster.a.id)
    end
    local before = of_a('router_masterless_seconds_total')
    cluster:set_writable(cluster.a1, false)
    t.wait('the time to grow', function()
        return of_a('router_masterless_seconds_total') > before + 0.1
    end)
    t.eq({ of_a('router_has_master'), of_a('router_master_changes_total') }, { 0, 0 })
    cluster:set_writable(cluster.a2, true)
    t.wait('the new master', function()
        return of_a('router_has_master') == 1
    end)
    t.eq(of_a('router_master_changes_total'), 1)
    local after = of_a('router_masterless_seconds_total')
    t.ok(after > before + 0.1)
    t.eq(of_a('router_masterless_seconds_total'), after)
end)

t.test("a router's name stays inside its label, and its series end with it", function()
    local cluster = running()
    local during, after = cluster.router:exec(function(config)
        local router = vshard.router.new('a"} 1\n\\', config)
        local text = vshard.metrics.prometheus()
        router:stop()
        return text, vshard.metrics.prometheus()
    end, cluster.config)
    t.contains(during, '\nvshard_router_unknown_buckets{router="a\\"} 1\\n\\\\"} ')
    t.lacks(after, 'router="a')
end)

t.test("Tarantool's metrics module has the same series, with its global labels", function()
    if not pcall(require, 'metrics') then
        t.skip('this Tarantool has no metrics module')
    end
    local cluster = running()
    local function export()
        require('metrics').set_global_labels({ alias = 'here' })
        assert(require('metrics.plugins.json').export():find('vshard_'))
        return '\n' .. require('metrics.plugins.prometheus').collect_http().body
    end
    t.ok(call(cluster, bucket_of(cluster.b1), 'app.echo', { 1 }))
    local text, b = cluster.router:exec(export), cluster.b.id
    local calls = read(cluster.router, 'router_calls_total', b)
    t.eq(value_in(text, 'router_calls_total', b, 'alias="here"'), calls)
    t.eq(value_in(text, 'router_call_seconds_bucket', b, 'le="+Inf"'), calls)
    t.eq(value_in(cluster.a1:exec(export), 'storage_buckets', 'state="pinned"'), 0)

    cluster.router:exec(function()
        require('metrics').clear()
        assert(vshard.metrics.register() and vshard.metrics.register())
    end)
    t.eq(value_in(cluster.router:exec(export), 'router_calls_total', b), calls)
end)
