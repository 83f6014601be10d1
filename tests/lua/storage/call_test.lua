-- What routers ask of a storage: calls under a bucket's reference, and its list of buckets.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

local function call(node, ...)
    return { node:call('vshard.storage.call', ...) }
end

t.test(
    'call runs a function only for a bucket that is here, and writes only on a master',
    function()
        local cluster = Cluster.start({ replicasets = { 2, 1 } })
        local here, elsewhere = probe.bucket(cluster.a1), probe.bucket(cluster.b1)
        t.eq(call(cluster.a1, here, 'write', 'app.echo', { 1, 'two', 3 }), { true, 1, 'two', 3 })
        t.eq(call(cluster.a1, here, 'read', 'app.echo', {}), { true })
        t.eq(call(cluster.a2, here, 'read', 'app.whoami', {}), { true, 'a2' })

        local err = call(cluster.a2, here, 'write', 'app.whoami', {})[2]
        t.eq({ err.type, err.name, err.code }, { 'ShardingError', 'NON_MASTER', 2 })
        for _, mode in ipairs({ 'read', 'write' }) do
            err = call(cluster.a1, elsewhere, mode, 'app.put', { 1, elsewhere, 'x' })[2]
            t.eq({ err.name, err.code, err.bucket_id }, { 'WRONG_BUCKET', 1, elsewhere })
        end
        t.eq(cluster.a1:call('app.get', 1), nil)
    end
)

t.test('a call holds a reference to its bucket until it ends, however it ends', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    local seen = cluster.a1:exec(function()
        local function references()
            local bucket = vshard.storage.buckets_info(1)[1]
            return { rw = bucket.ref_rw or 0, ro = bucket.ref_ro or 0 }
        end
        app.references = references
        local seen = {}
        seen.write = select(2, vshard.storage.call(1, 'write', 'app.references', {}))
        seen.read = select(2, vshard.storage.call(1, 'read', 'app.references', {}))
        for _, mode in ipairs({ 'read', 'write' }) do
            assert(not vshard.storage.call(1, mode, 'error', { 'on purpose' }))
            assert(not vshard.storage.call(1, mode, 'app.no_such_function', {}))
            local caller =
                require('fiber').create(vshard.storage.call, 1, mode, 'app.whoami', { 99 })
            caller:set_joinable(true)
            caller:cancel()
            caller:join()
        end
        seen.after = references()
        return seen
    end)
    t.eq(seen, {
        write = { rw = 1, ro = 0 },
        read = { rw = 0, ro = 1 },
        after = { rw = 0, ro = 0 },
    })
end)

t.test('buckets_discovery lists active and pinned buckets, whole or in pages', function()
    local options = { replicasets = { 1 }, bootstrap = false, config = { bucket_count = 2500 } }
    local node = Cluster.start(options).a1
    t.ok(node:call('vshard.storage.bucket_force_create', 1, 7))
    t.ok(node:call('vshard.storage.bucket_force_create', 9, 2492))
    t.ok(node:call('vshard.storage.bucket_pin', 7))
    local expected = {}
    for id = 1, 2500 do
        expected[#expected + 1] = id ~= 8 and id or nil
    end

    local whole = node:call('vshard.storage.buckets_discovery')
    table.sort(whole)
    t.eq(whole, expected)

    local paged, from = {}, 1
    while from do
        local page = node:call('vshard.storage.buckets_discovery', { from = from })
        for _, id in ipairs(page.buckets) do
            table.insert(paged, id)
        end
        from = page.next_from
    end
    t.eq(paged, expected)
end)

t.test('no arguments and no kind of error make a call keep its reference or its turn', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    local outcomes = cluster.a1:exec(function()
        local many, cyclic = {}, {}
        for i = 1, 10000 do
            many[i] = i
        end
        cyclic.itself = cyclic
        local unprintable = setmetatable({}, { __tostring = error })
        function app:count(...)
            return select('#', self, ...)
        end
        local outcomes = {}
        for name, request in pairs({
            many = { 'app.count', many },
            method = { 'app:count', many },
            nothing = { 'error', {} },
            func = { 'error', { print } },
            cyclic = { 'error', { cyclic } },
            unprintable = { 'error', { unprintable } },
        }) do
            local is_called, ok, err = pcall(vshard.storage.call, 1, 'write', unpack(request))
            vshard.storage._call('storage_ref', name, 30)
            vshard.storage._call('storage_map', name, unpack(request))
            outcomes[name] = is_called and ok == false and type(err.message) or 'raised'
        end
        return outcomes
    end)
    for name, outcome in pairs(outcomes) do
        t.eq(outcome, 'string', { name, outcomes })
    end
    t.ok(cluster.a1:call('vshard.storage.bucket_send', 1, cluster.b.id, { ref_timeout = 5 }))
end)

t.test('a name means what it means over the network: stored, then exported, then global', function()
    if not (rawget(box, 'iproto') and box.iproto.export) then
        t.skip('this Tarantool has no box.iproto.export')
    end
    local node = Cluster.start({ replicasets = { 1 } }).a1
    local function both_give(expected)
        local connection = require('net.box').connect(node.config.uri)
        t.eq(connection:call('app.whoami'), expected)
        connection:close()
        -- The second call of a name takes a shorter way.
        for _ = 1, 2 do
            t.eq(call(node, 1, 'read', 'app.whoami', {}), { true, expected })
        end
    end
    both_give('a1')
    node:exec(function()
        box.iproto.export('app.whoami', function()
            return 'exported'
        end)
    end)
    both_give('exported')
    node:call('box.schema.func.create', 'app.whoami', { body = "function() return 'stored' end" })
    both_give('stored')
end)

t.test('a registered function runs as its owner if it is setuid, and else as the caller', function()
    local node = Cluster.start({ replicasets = { 1 } }).a1
    node:exec(function()
        box.schema.user.create('owner')
        box.schema.user.grant('owner', 'super')
        for name, setuid in pairs({ as_owner = true, as_caller = false }) do
            app[name] = function(...)
                return box.session.effective_user(), select('#', ...)
            end
            box.session.su('owner', box.schema.func.create, 'app.' .. name, { setuid = setuid })
        end
    end)
    for _ = 1, 2 do
        t.eq(call(node, 1, 'read', 'app.as_owner', { 1, 2, 3, 4, 5 }), { true, 'owner', 5 })
        t.eq(call(node, 1, 'read', 'app.as_caller', { 1, 2, 3, 4, 5 }), { true, 'admin', 5 })
    end
end)
