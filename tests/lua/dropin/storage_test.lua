-- A storage's modes, schema upgrades, exports, switches and master triggers.

local Cluster = require('harness.cluster')
local t = require('harness.test')

local FUNCTIONS = 14

-- One storage that has been spawned and not configured.
local function lone_storage(config)
    local cluster = Cluster.new({ config = config })
    cluster:describe_replicaset(1)
    return cluster.a1:spawn(), cluster
end

local function configure(node, cluster)
    node:call('vshard.storage.cfg', cluster.config, node.id)
end

local function schema(node)
    return node:exec(function(user)
        local found = { functions = 0, setuid = 0, grants = 0 }
        for _, func in box.space._func:pairs() do
            if func.name:startswith('vshard.') then
                found.functions = found.functions + 1
                found.setuid = found.setuid + func.setuid
                found.grants = found.grants
                    + box.space._priv.index.object:count({ 'function', func.id })
            end
        end
        found.user = box.schema.user.exists(user)
        found.version = table.concat(box.space._schema:get('vshard_version'):totable(2), '.')
        found.fields = #box.space._bucket:format()
        return found
    end, Cluster.USER)
end

local COMPLETE = {
    functions = FUNCTIONS,
    setuid = FUNCTIONS,
    grants = FUNCTIONS,
    user = true,
    version = '0.1.41.0',
    fields = 4,
}

local function start_box(node, cluster)
    node:call('box.cfg', {
        feedback_enabled = false,
        instance_uuid = node.id,
        replicaset_uuid = cluster.a.id,
    })
end

t.test('with box_cfg_mode manual, box.cfg is left to the user', function()
    local node, cluster = lone_storage({ box_cfg_mode = 'manual', readahead = 54321 })
    t.throws('STORAGE_IS_DISABLED', configure, node, cluster)
    node:call('vshard.router.cfg', cluster.config)
    t.eq(
        node:exec(function()
            return type(box.cfg)
        end),
        'function'
    )

    start_box(node, cluster)
    configure(node, cluster)
    t.eq(schema(node), COMPLETE)
    t.eq(
        node:exec(function()
            return { box.cfg.listen, box.cfg.readahead == 54321 }
        end),
        { box.NULL, false }
    )
end)

t.test('with manual_access no user or function is made, and exports deploys them', function()
    local node, cluster =
        lone_storage({ schema_management_mode = 'manual_access', replication = {} })
    configure(node, cluster)
    local bare =
        { functions = 0, setuid = 0, grants = 0, user = false, version = '0.1.41.0', fields = 4 }
    t.eq(schema(node), bare)

    local function deploy(user)
        local exports = require('vshard.storage.exports')
        local latest = exports.compile(exports.log[#exports.log])
        exports.deploy_funcs(latest)
        box.schema.user.create(user, { if_not_exists = true })
        exports.deploy_privs(latest, user)
    end
    node:exec(deploy, Cluster.USER)
    t.eq(schema(node), COMPLETE)

    -- A function that is declared wrongly is mended, and keeps its grants.
    node:exec(function(user)
        box.schema.func.drop('vshard.storage.sync')
        box.schema.func.create('vshard.storage.sync')
        box.schema.user.grant(user, 'execute', 'function', 'vshard.storage.sync')
        local exports = require('vshard.storage.exports')
        exports.deploy_funcs(exports.compile(exports.log[#exports.log]))
    end, Cluster.USER)
    t.eq(schema(node), COMPLETE)
end)

for name, marker in pairs({
    ['0.1.15'] = { 'oncevshard:storage:1' },
    ['0.1.16'] = { 'vshard_version', 0, 1, 16, 0 },
}) do
    t.test(('the schema of upstream %s is upgraded, and its buckets stay'):format(name), function()
        local node, cluster = lone_storage()
        start_box(node, cluster)
        node:exec(function(record, user, password)
            local format = { { 'id', 'unsigned' }, { 'status', 'string' } }
            format[3] = { 'destination', 'string', is_nullable = true }
            local buckets = box.schema.space.create('_bucket', { format = format })
            buckets:create_index('pk')
            buckets:create_index('status', { parts = { 'status' }, unique = false })
            buckets:insert({ 1, 'active' })
            buckets:insert({ 2, 'pinned' })
            box.space._schema:insert(record)
            box.schema.user.create(user, { password = password })
            box.schema.user.grant(user, 'replication')
            box.schema.func.create('vshard.storage.call', { setuid = true })
            box.schema.user.grant(user, 'execute', 'function', 'vshard.storage.call')
        end, marker, Cluster.USER, Cluster.PASSWORD)
        configure(node, cluster)
        t.eq(schema(node), COMPLETE)
        t.eq(
            node:exec(function()
                return box.space._schema:get('oncevshard:storage:1')
            end),
            nil
        )
        t.eq(node:call('vshard.storage.bucket_stat', 2).status, 'pinned')
        t.eq({ node:call('vshard.storage.call', 1, 'write', 'app.echo', { 5 }) }, { true, 5 })
    end)
end

t.test('a disabled storage refuses everything but info, until it is enabled', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    local function write()
        return cluster.router:call(
            'vshard.router.callrw',
            1,
            'app.put',
            { 1, 1, 'x' },
            { timeout = 1 }
        )
    end
    t.wait('a first write', write)
    cluster.a1:call('vshard.storage.disable')
    t.eq(cluster.a1:call('vshard.storage.info').is_enabled, false)
    t.throws('STORAGE_IS_DISABLED', cluster.a1.call, cluster.a1, 'vshard.storage.buckets_count')
    cluster:apply({ cluster.a1 })
    t.contains(t.show({ select(2, write()) }), 'STORAGE_IS_DISABLED')
    cluster.a1:call('vshard.storage.enable')
    t.wait('a write', write)
end)

for _, master in ipairs({ 'auto', 'fixed' }) do
    t.test(
        ('master triggers run once for each change of a master that is %s'):format(master),
        function()
            local cluster = Cluster.start({ replicasets = { 2 }, master = master })
            for _, node in ipairs(cluster.a) do
                node:exec(function()
                    local events = {}
                    rawset(_G, 'events', events)
                    vshard.storage.on_master_enable(function()
                        table.insert(events, box.info.ro and 'enabled while read-only' or 'enabled')
                    end)
                    vshard.storage.on_master_disable(function()
                        table.insert(events, 'disabled')
                    end)
                end)
            end
            local function expect(on_a1, on_a2)
                t.wait('the triggers', function()
                    for node, events in pairs({ [cluster.a1] = on_a1, [cluster.a2] = on_a2 }) do
                        t.eq(
                            node:exec(function()
                                return rawget(_G, 'events')
                            end),
                            events,
                            node.name
                        )
                    end
                    return true
                end)
            end
            -- A trigger runs as it is set, if the instance has that role already.
            expect({ 'enabled' }, { 'disabled' })
            cluster:apply()
            cluster:switch(cluster.a2)
            expect({ 'enabled', 'disabled' }, { 'disabled', 'enabled' })
            cluster:switch(cluster.a1)
            expect({ 'enabled', 'disabled', 'enabled' }, { 'disabled', 'enabled', 'disabled' })

            cluster.a2:kill()
            t.wait('the master to miss its replica', function()
                local info = cluster.a1:call('vshard.storage.info')
                t.contains(t.show(info.alerts), 'UNREACHABLE_REPLICA"')
                return info.status == 3
            end)
        end
    )
end
