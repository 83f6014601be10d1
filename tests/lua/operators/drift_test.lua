-- Replicasets whose schemas differ, and routers whose configs do.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local running = shared(function()
    return Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
end)

-- Gives a node a sharded space for the test, with those nullable fields and an index on each.
local function create(node, name, fields, indexed)
    node:exec(function(space_name, field_names, index_names)
        local format = { { 'id', 'unsigned' }, { 'bucket_id', 'unsigned' } }
        for _, field in ipairs(field_names) do
            table.insert(format, { field, 'unsigned', is_nullable = true })
        end
        local space = box.schema.space.create(space_name, { format = format })
        space:create_index('pk')
        for _, field in ipairs({ 'bucket_id', unpack(index_names) }) do
            space:create_index(field, { parts = { field }, unique = false })
        end
    end, name, fields, indexed or {})
    t.defer(function()
        node:exec(function(space_name)
            box.space[space_name]:drop()
        end, name)
    end)
end

local function alert_of(status, name)
    for _, alert in ipairs(status.alerts) do
        if alert.name == name then
            return alert.message
        end
    end
end

local function status_of(cluster)
    return assert(cluster.router:call('vshard.router.cluster_status', probe.PATIENT))
end

-- Every command that looks at the cluster fails, and says this of the schemas.
local function check_told(cluster, ...)
    for _, name in ipairs({ 'status', 'plan', 'doctor' }) do
        local result, code = command.json({ name, cluster.config })
        for _, part in ipairs({ ... }) do
            t.contains(alert_of(result, 'SCHEMA_DRIFT'), part, name)
        end
        t.eq(code, 1, name)
    end
end

local function there_and_back(cluster)
    transfers.must_send(cluster.a1, 1, cluster.b)
    transfers.must_send(cluster.b1, 1, cluster.a)
    transfers.wait_holding(cluster.b1, 1, 'absent', 0)
end

t.test('a bucket stays where two fields were added in opposite orders', function()
    local cluster = running()
    create(cluster.a1, 'orders', { 'tax', 'discount' })
    create(cluster.b1, 'orders', { 'discount', 'tax' })
    cluster.a1:exec(function()
        box.space.orders:insert({ 1, 1, 20, 0 })
    end)
    local sent, err = transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT)
    t.eq({ sent, t.ok(err).name }, { nil, 'SCHEMA_DRIFT' })
    t.contains(err.message, "field 3 is 'tax' at the source, but is 'discount'")
    t.eq(transfers.holding(cluster.a1, 1)[1], 'active')
    check_told(
        cluster,
        "in 'orders', field 3 is 'discount', not 'tax'",
        'No bucket can move between'
    )
    t.wait('the gauge', function()
        local text = cluster.router:call('vshard.metrics.prometheus')
        return text:find('name="SCHEMA_DRIFT"[^\n]*source="cluster"} 1')
    end)
    local gauges = command.run({ 'doctor', cluster.config, '--prometheus' })
    t.contains(gauges, 'name="SCHEMA_DRIFT",severity="warning",source="doctor"} 1')

    cluster.b1:exec(function()
        local format = box.space.orders:format()
        format[3], format[4] = format[4], format[3]
        box.space.orders:format(format)
    end)
    t.eq(alert_of(status_of(cluster), 'SCHEMA_DRIFT'), nil)
    there_and_back(cluster)
end)

t.test('a space that one replicaset lacks is named', function()
    local cluster = running()
    create(cluster.a1, 'orders', {})
    check_told(
        cluster,
        "'orders' is missing",
        'No bucket can move from the others to ' .. cluster.b.id
    )
    t.eq(transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT), nil)
end)

t.test('indexes in another order are named, and stop no move', function()
    local cluster, fields = running(), { 'tax', 'discount' }
    create(cluster.a1, 'orders', fields, fields)
    create(cluster.b1, 'orders', fields, { 'discount', 'tax' })
    check_told(cluster, "index 'tax' has the number 3, not 2", 'This stops no move')
    there_and_back(cluster)
end)

t.test('a bucket goes to one more nullable field, and does not come back to one less', function()
    local cluster = running()
    create(cluster.a1, 'orders', { 'tax' })
    create(cluster.b1, 'orders', { 'tax', 'discount' })
    t.contains(alert_of(status_of(cluster), 'SCHEMA_DRIFT'), "field 'discount' is extra")
    transfers.must_send(cluster.a1, 2, cluster.b)
    transfers.refused('has no name', transfers.send(cluster.b1, 2, cluster.a, probe.PATIENT))
end)

t.test('a schema that changes after the offer keeps the bucket too', function()
    local cluster = running()
    create(cluster.a1, 'orders', { 'tax' })
    create(cluster.b1, 'orders', { 'tax' })
    local finish = transfers.pause(cluster, { transfer_open = true })
    cluster.b1:exec(function()
        local format = box.space.orders:format()
        format[3].name = 'discount'
        box.space.orders:format(format)
    end)
    transfers.refused('SCHEMA_DRIFT', finish())
    transfers.wait_holding(cluster.a1, 1, 'active', 0)
end)

t.test("the module's own spaces, and the ids of spaces, are not compared", function()
    local cluster = running()
    create(cluster.a1, '_vshard_own', {})
    create(cluster.a1, 'orders', {})
    create(cluster.b1, 'orders', {})
    t.eq(alert_of(status_of(cluster), 'SCHEMA_DRIFT'), nil)
end)

local function wait_routers(cluster, count)
    return t.wait(count .. ' routers', function()
        local routers = status_of(cluster).routers
        return #routers == count and routers, routers
    end)
end

t.test('the status lists each router once, and names one that has missed a config', function()
    local cluster = running()
    -- It may have options of its own that only storages read.
    local config = table.deepcopy(cluster.config)
    config.rebalancer_mode = nil
    local late = cluster:add_router('late', config)
    local version = late:exec(function()
        return vshard.consts.VSHARD_RS_VERSION
    end)
    for _, router in ipairs(wait_routers(cluster, 2)) do
        t.ok(router.pid == late.pid or router.pid == cluster.router.pid, router)
        t.eq({ router.version, router.config_differs }, { version, false })
    end

    cluster:add_replicaset(1).config.weight = 0
    cluster:apply({ cluster.router, cluster.a1, cluster.b1, cluster.c1 })
    local output = command.explains(cluster.config, {
        ('CONFIG_DRIFT: the config on the router pid %d at 127.'):format(late.pid),
        ('differs: sharding.%s is missing'):format(cluster.c.id),
    })
    t.ok(output:find(('\npid %d at [%%d.]+ +%s +differs\n'):format(late.pid, version)), output)
    cluster:apply({ late })
    t.wait('the alert to end', function()
        return not alert_of(status_of(cluster), 'CONFIG_DRIFT')
    end)
    late:kill()
    t.eq(wait_routers(cluster, 1)[1].pid, cluster.router.pid)
end)

t.test('a router of the last release is listed, without a release', function()
    local cluster = running()
    local old = cluster:add_node('old', 'previous')
    old:spawn():call('vshard.router.cfg', cluster.config)
    local listed = wait_routers(cluster, 2)[2]
    t.eq(listed, { host = listed.host })
    old:kill()
    wait_routers(cluster, 1)
end)

t.test('a card that makes no sense lists no router, and spoils no status', function()
    local cluster = running()
    local connection = require('net.box').connect(cluster.a1.config.uri)
    t.defer(function()
        connection:close()
    end)
    local function check(card, outline)
        local options = { extended = true, router = card, outline = outline }
        t.ok(connection:call('vshard.storage._call', { 'info', options }).is_master)
    end
    local card = { id = 'x', name = 'a\nb', version = '9', digest = 'y', interval = 60, pid = -1 }
    for _, nonsense in ipairs({ 7, {}, card }) do
        check(nonsense)
    end
    wait_routers(cluster, 1)
    card.pid = 1
    check(card, { 1, 2 })
    t.contains(alert_of(status_of(cluster), 'CONFIG_DRIFT'), 'router a\\nb (pid 1 at')
end)
