-- Names as keys, election terms, and URIs that ask for what our client does not have.

local Cluster = require('harness.cluster')
local secrets = require('harness.secrets')
local socket = require('socket')
local t = require('harness.test')
local transfers = require('harness.transfers')
local use_names = require('harness.names')

local function needs_tarantool_3(feature)
    if tonumber(_TARANTOOL:match('^%d+')) < 3 then
        t.skip(feature .. ' need Tarantool 3')
    end
end

local function whoami(router, timeout)
    return router:call('vshard.router.callrw', 1, 'app.whoami', {}, { timeout = timeout or 30 })
end

t.test('with names as keys, instances take their names and an impostor is not used', function()
    needs_tarantool_3('instance names')
    local cluster = Cluster.start({ replicasets = { 1, 1 }, prepare = use_names })
    t.eq(
        cluster.b1:exec(function()
            return { box.info.name, box.info.replicaset.name }
        end),
        { 'b1', 'b' }
    )
    local names = cluster.router:call(
        'vshard.router.map_callrw',
        'app.whoami',
        {},
        { timeout = 30 }
    )
    t.eq(names, { a = { 'a1' }, b = { 'b1' } })
    local report = cluster.router:call('vshard.router.info').replicasets.a
    t.eq({ report.name, report.uuid, report.master.name }, { 'a', box.NULL, 'a1' })

    cluster.a1.config.uri, cluster.b1.config.uri = cluster.b1.config.uri, cluster.a1.config.uri
    local misled = cluster:add_router('misled')
    t.wait('the alert', function()
        return t.show(misled:call('vshard.router.info').alerts):find('MISMATCH')
    end)
    transfers.refused('MISMATCH', whoami(misled, 1))
end)

for _, master in ipairs({ 'fixed', 'auto' }) do
    t.test(('a call to a misnamed master, %s, says so at once'):format(master), function()
        local cluster = Cluster.start({ replicasets = { 1 }, master = master })
        use_names(cluster)
        local router = cluster:add_router('named')
        -- Waiting for this timeout would outlast the harness's patience.
        local function ask(method)
            return router:exec(function(name)
                local replicaset = vshard.router.routeall().a
                return replicaset[name](replicaset, 'app.whoami', {}, { timeout = 3600 })
            end, method)
        end
        router.timeout = 30
        for _, method in ipairs({ 'callrw', 'callro' }) do
            local _, err = ask(method)
            t.eq({ err.name, err.expected_name }, { 'INSTANCE_NAME_MISMATCH', 'a1' }, err)
            t.eq(err.actual_name, nil)
        end
        t.eq(select(2, whoami(router, 0.3)).name, 'INSTANCE_NAME_MISMATCH')
        if box.tuple.format then
            cluster.a1:call('box.cfg', { instance_name = 'other' })
            t.wait('the other name to be seen', function()
                return select(2, ask('callrw')).actual_name == 'other'
            end)
            cluster.a.config.replicas = { other = cluster.a1.config }
            cluster:apply({ router })
            t.eq(whoami(router), 'a1')
        end
    end)
end

t.test('a running storage that has no name refuses a config with names as keys', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    use_names(cluster)
    t.throws('Instance name mismatch: it is not set', cluster.apply, cluster, { cluster.a1 })
    t.eq(whoami(cluster.router), 'a1')
end)

t.test('a router moves to names as keys while the storages still have no names', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    cluster.a.config.uuid, cluster.a1.config.uuid = cluster.a.id, cluster.a1.id
    use_names(cluster)
    cluster:apply({ cluster.router })
    t.eq(whoami(cluster.router), 'a1')
    local report = cluster.router:call('vshard.router.info').replicasets.a
    t.eq({ report.master.name, report.master.uuid }, { 'a1', cluster.a1.config.uuid })
end)

t.test('of two leaders, the one with the higher election term gets the writes', function()
    needs_tarantool_3('these elections')
    local cluster = Cluster.start({ replicasets = { 2 } })
    local a1, a2 = cluster.a1, cluster.a2
    -- Cut off from each other, each wins any election that it holds.
    for _, node in ipairs(cluster.a) do
        node:call('box.cfg', { replication = {}, replication_synchro_quorum = 1 })
    end
    local function elect(node, term)
        node:exec(function(wanted)
            box.cfg({ read_only = false })
            for _ = box.info.election.term + 1, wanted do
                box.cfg({ election_mode = 'voter' })
                box.cfg({ election_mode = 'manual' })
                box.ctl.promote()
            end
            assert(box.info.election.term == wanted)
            box.ctl.wait_rw(30)
        end, term)
    end
    local function wait_for_two(router, winner)
        t.wait('the alert', function()
            return t.show(router:call('vshard.router.info').alerts):find('MULTIPLE_MASTERS')
        end)
        t.wait(winner .. ' to get the writes', function()
            return whoami(router) == winner
        end)
    end
    elect(a1, 10)
    t.eq(whoami(cluster.router), 'a1')
    elect(a2, 4)
    wait_for_two(cluster.router, 'a1')
    elect(a2, 20)
    wait_for_two(cluster.router, 'a2')
    wait_for_two(cluster:add_router('newcomer'), 'a2')
end)

t.test('a URI that asks for SSL or pap-sha256 is refused by name, and nothing is sent', function()
    local cluster = Cluster.new()
    cluster:describe_replicaset(1)
    local visitors = 0
    local host, port = unpack(cluster.a1.address:split(':'))
    local server = assert(socket.tcp_server(host, tonumber(port), function()
        visitors = visitors + 1
    end))
    t.defer(function()
        server:close()
    end)
    local router = cluster:add_node('router'):spawn()
    local plain = cluster.a1.config.uri
    for _, case in ipairs({
        { 'ssl', plain .. '?transport=ssl' },
        { 'ssl', { uri = plain, params = { transport = 'ssl' } } },
        { 'ssl', { plain, params = { transport = { 'ssl' } } } },
        { 'pap-sha256', { uri = plain, params = { auth_type = 'pap-sha256' } } },
    }) do
        cluster.a1.config.uri = case[2]
        local err = t.throws(case[1], router.call, router, 'vshard.router.cfg', cluster.config)
        secrets.check_hidden(err, Cluster.PASSWORD)
    end
    t.eq(visitors, 0)

    cluster.a1.config.uri = { uri = plain, params = { transport = 'plain' } }
    router:call('vshard.router.cfg', cluster.config)
    t.wait('a connection in the clear, now that it is asked for', function()
        return visitors > 0
    end)
end)
