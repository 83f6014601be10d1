-- Tuples among a call's arguments, on Tarantool 3.

local Cluster = require('harness.cluster')
local samples = require('harness.samples')
local shared = require('harness.shared')
local t = require('harness.test')

-- Replicaset b declines tuples in the handshake, as Tarantool 2 does.
local start = shared(function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, master = 'fixed' })
    samples.install(cluster.storages)
    cluster.b1:exec(function()
        require('compat').box_tuple_extension = 'old'
    end)
    return cluster
end)

local function cluster()
    if not box.tuple.format then
        t.skip('tuples travel with their formats from Tarantool 3 on')
    end
    return start()
end

-- What a storage saw of calls that a new router made while it was connecting, and afterwards.
local function seen_by(name)
    local nodes = cluster()
    return nodes.router:exec(function(config, id)
        -- Discovery would open the connection early.
        config.discovery_mode = 'off'
        local replicaset = vshard.router.new(id, config):routeall()[id]
        local user = box.tuple.new({ 1, 'Ann' }, { format = { { 'id' }, { 'name' } } })
        local function start_call(args)
            local options = { is_async = true, timeout = 30 }
            return assert(replicaset:callrw('samples.seen', args, options))
        end
        local seen, futures = {}, {}
        for i, args in ipairs({ { user }, { 'between' }, { { rows = { user, user } } } }) do
            futures[i] = start_call(args)
        end
        assert(futures[3].link.state == 'connecting', 'the calls waited for the handshake')
        for i, future in ipairs(futures) do
            seen[i] = assert(future:wait_result(30))[1]
        end
        seen[4] = assert(start_call({ user }):wait_result(30))[1]
        return seen
    end, nodes.config, nodes[name].replicaset.id)
end

t.test('a tuple arrives with its names, even if it was queued before the handshake', function()
    local seen, user = seen_by('a1'), { 1, 'Ann', id = 1, name = 'Ann' }
    t.eq({ seen[1].tuple, seen[2], seen[3].rows[2].tuple }, { user, 'between', user })
    t.eq(seen[4].tuple, user)
end)

t.test('a server that takes no tuples gets arrays, even those queued before it said so', function()
    local user = { 1, 'Ann' }
    t.eq(seen_by('b1'), { user, 'between', { rows = { user, user } }, user })
end)

t.test('names are found where Tarantool cannot show the format of a tuple', function()
    local nodes = cluster()
    local seen = nodes.router:exec(function(id)
        local format = { { 'b' }, { 'a.b', is_nullable = true }, { 'a', is_nullable = true } }
        local short = box.tuple.new({ 1 }, { format = format })
        local long = box.tuple.new({ 1, box.NULL, 3, 4 }, { format = format })
        local replicaset, meta = vshard.router.routeall()[id], getmetatable(box.tuple.format)
        setmetatable(box.tuple.format, nil)
        local result, err = replicaset:callrw('samples.all_seen', { short, long }, { timeout = 30 })
        setmetatable(box.tuple.format, meta)
        return (assert(result, tostring(err)))
    end, nodes.a1.replicaset.id)
    t.eq({ seen[1].tuple.b, seen[2].tuple.b, seen[2].tuple.a }, { 1, 1, 3 })
    t.eq({ #seen[2].format, seen[2].format[2].name }, { 3, 'a.b' })
end)

t.test('a returned tuple is its row where box.tuple.new takes fields as arguments', function()
    local nodes = cluster()
    nodes.a1:call('app.put', 7, 1, 'seven')
    local row, value = nodes.router:exec(function(id)
        require('compat').box_tuple_new_vararg = 'old'
        local replicaset = vshard.router.routeall()[id]
        local tuple, err = replicaset:callrw('box.space.kv:get', { 7 }, { timeout = 30 })
        require('compat').box_tuple_new_vararg = 'default'
        return assert(tuple, tostring(err)):totable(), tuple.value
    end, nodes.a.id)
    t.eq({ row, value }, { { 7, 1, 'seven' }, 'seven' })
end)

t.test('a tuple that is the whole list of arguments is spread, in every kind of call', function()
    local nodes = cluster()
    local results = nodes.router:exec(function(id)
        local args, options = box.tuple.new({ 1, 2 }), { timeout = 30 }
        return {
            { vshard.router.callrw(1, 'samples.all_seen', args, options) },
            { vshard.router.routeall()[id]:callrw('samples.all_seen', args, options) },
            assert(vshard.router.map_callrw('samples.all_seen', args, options))[id],
        }
    end, nodes.a1.replicaset.id)
    t.eq(results, { { { 1, 2 } }, { { 1, 2 } }, { { 1, 2 } } })
end)
