-- What `vshard.storage.cfg` sets up, and the role that a storage takes.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

local FUNCTIONS = [[
    _call bucket_collect bucket_force_create bucket_force_drop bucket_recv bucket_send bucket_stat
    buckets_count buckets_discovery buckets_info call rebalancer_apply_routes
    rebalancer_request_state sync
]]

local function role(node)
    return node:exec(function()
        return { is_master = vshard.storage._call('info').is_master, read_only = box.info.ro }
    end)
end

t.test('cfg sets up box, replication, the user and the schema', function()
    local cluster = Cluster.start({
        replicasets = { 2 },
        config = { readahead = 32768 },
        prepare = function(cluster)
            cluster.a2.config.readahead = 65536
        end,
    })
    for node, readahead in pairs({ [cluster.a1] = 32768, [cluster.a2] = 65536 }) do
        local state = node:exec(function(user)
            local functions = {}
            for _, func in box.space._func:pairs() do
                local name = func.name:match('^vshard%.storage%.(.*)')
                if name then
                    local grant = box.space._priv:get({
                        box.space._user.index.name:get(user).id,
                        'function',
                        func.id,
                    })
                    functions[name] = func.setuid == 1 and grant ~= nil
                end
            end
            local fields = {}
            for i, field in ipairs(box.space._bucket:format()) do
                fields[i] = field.name
            end
            return {
                ids = { box.info.uuid, (box.info.replicaset or box.info.cluster).uuid },
                readahead = box.cfg.readahead,
                version = box.space._schema:get('vshard_version'):totable(),
                fields = fields,
                indexes = { box.space._bucket.index[0].name, box.space._bucket.index[1].name },
                functions = functions,
                buckets = box.space._bucket.index.status:count('active'),
            }
        end, Cluster.USER)
        local functions = {}
        for name in FUNCTIONS:gmatch('%S+') do
            functions[name] = true
        end
        t.eq(state, {
            ids = { node.id, cluster.a.id },
            readahead = readahead,
            version = { 'vshard_version', 0, 1, 41, 0 },
            fields = { 'id', 'status', 'destination', 'opts' },
            indexes = { 'pk', 'status' },
            functions = functions,
            buckets = 30,
        })
    end

    -- The same config again writes nothing, and a restart finds everything in place. The
    -- signature would also count what Tarantool 3 notes locally about its replicas.
    local function position()
        return cluster.a1:exec(function()
            return box.info.lsn
        end)
    end
    local before = position()
    cluster:apply()
    cluster.a1:kill()
    cluster:start_storage(cluster.a1, true)
    t.eq(probe.writer(cluster.router, 1), 'a1')
    t.eq(position(), before)
end)

t.test('an instance that the config does not have is refused before box starts', function()
    local cluster = Cluster.new()
    cluster:describe_replicaset(1)
    local node = cluster.a1:spawn()
    local stranger = 'ffffffff-0000-4000-a000-000000000001'
    t.throws(stranger, node.call, node, 'vshard.storage.cfg', cluster.config, stranger)
    t.throws('Usage', node.call, node, 'vshard.storage.cfg', cluster.config)
    t.eq(
        node:exec(function()
            return type(box.cfg)
        end),
        'function'
    )
    node:call('vshard.storage.cfg', cluster.config, node.id)
    t.eq(role(node).is_master, true)
end)

t.test('in a fixed replicaset the config decides who is the master', function()
    local cluster = Cluster.start({ replicasets = { 2 }, master = 'fixed' })
    t.eq(role(cluster.a1), { is_master = true, read_only = false })
    t.eq(role(cluster.a2), { is_master = false, read_only = true })
    cluster:switch(cluster.a2)
    t.eq(role(cluster.a1), { is_master = false, read_only = true })
    t.eq(role(cluster.a2), { is_master = true, read_only = false })

    cluster:set_writable(cluster.a1, true)
    t.eq(role(cluster.a1), { is_master = false, read_only = false })
    local _, err = cluster.a1:call('vshard.storage.call', 1, 'write', 'app.whoami', {})
    t.eq(
        { err.name, err.replica, err.replicaset, err.master },
        { 'NON_MASTER', cluster.a1.id, cluster.a.id, cluster.a2.id }
    )
end)

t.test('in an auto replicaset the writable instance is the master, and cfg leaves it so', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    for _, master in ipairs({ cluster.a2, cluster.a1 }) do
        cluster:switch(master)
        for _, reconfigure in ipairs({ false, true }) do
            if reconfigure then
                cluster:apply()
            end
            for _, node in ipairs(cluster.a) do
                t.wait('the role of ' .. node.name, function()
                    t.eq(role(node), { is_master = node == master, read_only = node ~= master })
                    return true
                end)
            end
        end
    end
end)

t.test('info tells the buckets, the replication and what is wrong', function()
    local cluster = Cluster.start({ replicasets = { 2 }, master = 'fixed' })
    local function info(node, status, alert)
        return t.wait(node.name .. ' to report ' .. (alert or 'no alert'), function()
            local state = node:call('vshard.storage.info')
            t.eq(state.replication.status, status)
            t.eq(state.alerts[1] and state.alerts[1][1], alert)
            t.eq(state.status > 0, alert ~= nil)
            return state
        end)
    end
    info(cluster.a2, 'follow')
    local state = info(cluster.a1, 'master')
    t.eq({ state.bucket.total, state.bucket.active, state.bucket.sending }, { 30, 30, 0 })
    t.eq(state.uri, 'storage@' .. cluster.a1.address)
    t.eq(state.replicasets[cluster.a.id].master.uri, state.uri)
    t.eq(state.services, nil)

    cluster.a2:kill()
    info(cluster.a1, 'master', 'UNREACHABLE_REPLICA')
end)
