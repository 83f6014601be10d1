-- Configs as people write them, given to running routers and storages.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local secrets = require('harness.secrets')
local socket = require('socket')
local t = require('harness.test')

-- Everything that a router shows of itself, as one text.
local function shown_by(router)
    return router:exec(function()
        local json, yaml = require('json'), require('yaml')
        local texts = { yaml.encode(vshard.router.info({ with_services = true })) }
        for _, replicaset in pairs(vshard.router.routeall()) do
            local objects = { replicaset }
            for _, replica in pairs(replicaset.replicas) do
                table.insert(objects, replica)
            end
            for _, object in ipairs(objects) do
                table.insert(texts, tostring(object))
                table.insert(texts, yaml.encode(object))
                table.insert(texts, json.encode(object))
            end
        end
        return table.concat(texts, '\n')
    end) .. router:log()
end

t.test('a wrong password is named by the error and the alert, and is shown nowhere', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    cluster.a1.config.uri = 'storage:wrong-hunter3@' .. cluster.a1.address
    local router = cluster:add_router('stranger')
    local err = t.wait('the cause in the error', function()
        local err = probe.write_error(router, 1)
        return err.message:find('password') and err, err
    end)
    t.eq(err.name, 'MISSING_MASTER')
    local alerts = t.show(router:call('vshard.router.info').alerts)
    for _, text in ipairs({ err.message, alerts }) do
        t.contains(text, 'a1')
        t.contains(text, 'password')
        secrets.check_hidden(text, 'hunter3')
    end
    secrets.check_hidden(shown_by(router), 'hunter3')

    cluster.a1.config.uri = Cluster.uri(cluster.a1.address)
    cluster:apply({ router })
    t.eq(probe.writer(router, 1), 'a1')
end)

t.test('no password is in a log, an error, info() or a printed object', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    t.eq(probe.writer(cluster.router, 1), 'a1')
    t.contains(shown_by(cluster.router), cluster.a1.address)
    secrets.check_hidden(shown_by(cluster.router), Cluster.PASSWORD)

    cluster.a1:kill()
    secrets.check_hidden(t.show(probe.write_error(cluster.router, 1)), Cluster.PASSWORD)
    probe.wait_alert(cluster.router, 'MISSING_MASTER')
    secrets.check_hidden(shown_by(cluster.router), Cluster.PASSWORD)
    local info = cluster.a2:call('vshard.storage.info', { with_services = true })
    secrets.check_hidden(t.show(info) .. cluster.a1:log() .. cluster.a2:log(), Cluster.PASSWORD)
end)

t.test('upper-case UUIDs and a 64-bit bucket count work', function()
    local cluster = Cluster.start({
        replicasets = { 2 },
        prepare = function(cluster)
            local replicas = {}
            for _, node in ipairs(cluster.a) do
                node.id = node.id:upper()
                replicas[node.id] = node.config
            end
            cluster.a.config.replicas = replicas
            cluster.config.sharding = { [cluster.a.id:upper()] = cluster.a.config }
        end,
    })
    t.eq(probe.writer(cluster.router, 1), 'a1')
    cluster:switch(cluster.a2)
    t.eq(probe.writer(cluster.router, 1), 'a2')

    -- MessagePack would make it a plain number on its way to the node.
    local count = cluster.router:exec(function(config)
        config.bucket_count = 30ULL
        local value = vshard.router.new('wide', config):bucket_count()
        return { type(value), value }
    end, cluster.config)
    t.eq(count, { 'number', 30 })
end)

t.test('a misspelt or obsolete option is accepted with a warning', function()
    local cluster = Cluster.start({
        replicasets = { 1 },
        config = { collect_lua_garbage = true, collect_bucket_garbage_interval = 1 },
        prepare = function(cluster)
            cluster.a.config.rebalacer = false
        end,
    })
    for _, node in ipairs({ cluster.router, cluster.a1 }) do
        local log = node:log()
        t.ok(log:find('rebalacer[^\n]*rebalancer'), log)
        t.contains(log, 'collect_lua_garbage')
        t.contains(log, 'collect_bucket_garbage_interval')
    end
    t.eq(probe.rebalancers(cluster), { 'a1' })
end)

t.test('a refused config changes nothing, and the previous one keeps serving', function()
    local cluster = Cluster.start({ replicasets = { 2 }, master = 'fixed' })
    local function refused(node, word, changes)
        -- Each also moves the master, which would show if a part of it were applied.
        local config = table.deepcopy(cluster.config)
        local replicas = config.sharding[cluster.a.id].replicas
        replicas[cluster.a1.id].master, replicas[cluster.a2.id].master = false, true
        for key, value in pairs(changes) do
            config[key] = value
        end
        local name = node.id and 'vshard.storage.cfg' or 'vshard.router.cfg'
        t.throws(word, node.call, node, name, config, changes.id or node.id)
        t.eq(
            { probe.call(cluster.router, 'callrw', 1, 'app.put', { 1, 1 }, probe.PATIENT) },
            { true }
        )
        t.eq(probe.writer(cluster.router, 1), 'a1')
        t.eq(probe.rebalancers(cluster), { 'a1' })
    end
    for _, node in ipairs({ cluster.router, cluster.a1 }) do
        refused(node, 'rebalancer_mode', { rebalancer_mode = 'never' })
        refused(node, 'bucket_count', { bucket_count = 31 })
        refused(node, 'no_such_option', { no_such_option = 1 })
        refused(node, 'readahead', { readahead = -1 })
    end
    refused(cluster.a1, 'shard_index', { shard_index = 'other' })
end)

-- A router of its own reaches a1 through `uri`.
local function reaches(cluster, uri)
    local config = table.deepcopy(cluster.config)
    config.sharding[cluster.a.id].replicas[cluster.a1.id].uri = uri
    local name, err = cluster.router:exec(function(cfg)
        local router = vshard.router.new(require('uuid').str(), cfg)
        local result, call_err = router:callrw(1, 'app.whoami', {}, { timeout = 10 })
        router:stop()
        return result, tostring(call_err)
    end, config)
    t.eq(name, 'a1', { uri, err })
end

-- Moves a1's listener and returns its port.
local function listen(cluster, address)
    return cluster.a1:exec(function(new)
        box.cfg({ listen = new })
        return tonumber(tostring(box.info.listen):match(':(%d+)$'))
    end, address)
end

t.test('a password may hold @, :, / or #', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    for i, password in ipairs({ 'a@b', 'a:b', 'a/b', 'a#b', '@:/#?%41 é' }) do
        local user = 'user' .. i
        cluster.a1:exec(function(name, secret)
            box.schema.user.create(name, { password = secret })
            box.schema.user.grant(name, 'execute', 'universe')
        end, user, password)
        reaches(cluster, ('%s:%s@%s'):format(user, password, cluster.a1.address))
        reaches(cluster, { uri = cluster.a1.address, login = user, password = password })
    end
end)

t.test('storages replicate with such a password, unless their Tarantool cannot', function()
    local cluster = Cluster.new()
    cluster:describe_replicaset(2)
    for _, node in ipairs(cluster.a) do
        node.config.uri = 'storage:a@b:c/d#hunter3@' .. node.address
    end
    -- Before 3.0 Tarantool reads a peer's password only from a string, and stops at these.
    local ok, err = pcall(cluster.start_replicaset, cluster, cluster.a)
    t.eq(ok, not _TARANTOOL:find('^2%.'), err)
    if ok then
        local router = cluster:add_router('router')
        t.ok(router:call('vshard.router.bootstrap', probe.PATIENT))
        t.eq(probe.writer(router, 1), 'a1')
    else
        t.contains(err, '.uri: this Tarantool cannot replicate')
    end
    secrets.check_hidden(tostring(err) .. cluster.a1:log() .. cluster.a2:log(), 'hunter3')
end)

t.test('a URI may be a bare port, a host name or a Unix socket', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    cluster.a1:call('box.schema.user.grant', 'guest', 'execute', 'universe')
    local port = listen(cluster, '127.0.0.1:0')
    reaches(cluster, port)
    reaches(cluster, tostring(port))
    reaches(cluster, Cluster.uri('localhost:' .. port))

    local path = cluster.dir .. '/a1.sock'
    listen(cluster, path)
    reaches(cluster, path)
    reaches(cluster, Cluster.uri('unix/:' .. path))
end)

t.test('a URI may be an IPv6 address', function()
    local trial = socket('AF_INET6', 'SOCK_STREAM', 'tcp')
    if not (trial and trial:bind('::1', 0) and trial:close()) then
        t.skip('this machine has no IPv6 loopback')
    end
    local cluster = Cluster.start({ replicasets = { 1 } })
    reaches(cluster, Cluster.uri('[::1]:' .. listen(cluster, '[::1]:0')))
end)

t.test("a URI's interface is the one that connections leave from, or the error names it", function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    local uri = cluster.a1.config.uri
    cluster.a1.config.uri = { uri = uri .. '?interface=lo', params = { interface = 'absent0' } }
    cluster:apply({ cluster.router })
    t.wait('the cause in the error', function()
        t.contains(probe.write_error(cluster.router, 1).message, "no interface 'absent0'")
        return true
    end)
    local function conn_error()
        return cluster.router:exec(function()
            local replicas = select(2, next(vshard.router.routeall())).replicas
            local conn = select(2, next(replicas)).conn
            return conn:wait_state({ active = true, error = true, error_reconnect = true }, 30)
                and tostring(conn.error)
        end)
    end
    if require('harness.declared').is_at_least(3, 6) then
        t.contains(conn_error(), 'absent0')
    end
    cluster.a1.config.uri = uri .. '?interface=lo'
    cluster:apply({ cluster.router })
    t.eq(probe.writer(cluster.router, 1), 'a1')
    t.eq(conn_error(), 'nil')

    cluster.a1.config.uri = 'unix/:' .. cluster.dir .. '/a1.sock?interface=lo'
    t.throws('a Unix socket cannot have', cluster.apply, cluster, { cluster.router })
end)
