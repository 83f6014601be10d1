-- Routed calls: results, errors, options, futures and pushes. Buckets 1 to 15 are on
-- replicaset a, the others on b.

local buffer = require('buffer')
local msgpack = require('msgpack')
local probe = require('compat.probe')
local samples = require('harness.samples')

local router = probe.functions('router', vshard.router)
local KINDS = { 'callrw', 'callro', 'callbro', 'callre', 'callbre' }
local PATIENT = { timeout = 30 }

local probes = {}

local function with(options)
    options.timeout = 30
    return options
end

-- Each way in which a storage function can end, as a name and arguments.
local ENDINGS = {
    ['no result'] = { 'app.echo', {} },
    ['no arguments'] = { 'app.echo' },
    ['one result'] = { 'app.echo', { 'a' } },
    ['four results'] = { 'app.echo', { 1, 2, 3, 4 } },
    ['false'] = { 'app.echo', { false } },
    ['false and a reason'] = { 'app.echo', { false, 'why' } },
    ['null'] = { 'app.echo', { box.NULL } },
    ['null and a value'] = { 'app.echo', { box.NULL, 5 } },
    ['two nulls and a value'] = { 'app.echo', { box.NULL, box.NULL, 5 } },
    ['registered, two results'] = { 'samples.registered', { 'none', 2 } },
    ['a method'] = { 'box.space._bucket:len', {} },
    ['an unknown function'] = { 'no_such_function', {} },
}
for kind in pairs(samples.errors) do
    ENDINGS['raises ' .. kind] = { 'samples.raise', { kind } }
    ENDINGS['registered, raises ' .. kind] = { 'samples.registered', { kind } }
    ENDINGS['returns error ' .. kind] = { 'samples.refuse', { kind } }
end

function probes.results(ids)
    local replicaset = vshard.router.routeall()[ids.a]
    local direct = probe.methods('replicaset', replicaset)
    local replica = probe.methods('replica', replicaset.master)
    for case, call in pairs(ENDINGS) do
        for _, kind in ipairs(KINDS) do
            router[kind](case, 1, call[1], call[2], PATIENT)
            direct[kind](case, call[1], call[2], PATIENT)
        end
        direct.call(case, call[1], call[2], PATIENT)
        replica.call(case, call[1], call[2], with({}))
        probe.see('router.map_callrw: ' .. case, function()
            -- Which replicaset fails first is a matter of chance.
            return vshard.router.map_callrw(call[1], call[2], with({ bucket_ids = { 1 } }))
        end)
        probe.see('replicaset.map_call: ' .. case, function()
            return replicaset:map_call(call[1], call[2], with({ except = ids.a2 }))
        end)
    end
    direct.map_call('on every instance', 'app.whoami', {}, PATIENT)
    router.callrw('a stored row', 1, 'samples.row', { 1, 1 }, PATIENT)
    direct.callrw('a stored row', 'samples.row', { 1, 1 }, PATIENT)
    router.callrw('a duplicate key', 1, 'app.insert', { 1, 1 }, PATIENT)
    router.callre('a write on a replica', 1, 'app.put', { 2, 1 }, PATIENT)
end

function probes.values(ids)
    local direct = probe.methods('replicaset', vshard.router.routeall()[ids.a])
    for name, value in pairs(samples.values) do
        router.callrw('returning ' .. name, 1, 'samples.value', { name }, PATIENT)
        router.callrw('sending ' .. name, 1, 'samples.encoded', { value }, PATIENT)
        direct.callrw('returning ' .. name, 'samples.value', { name }, PATIENT)
        direct.callrw('sending ' .. name, 'samples.encoded', { value }, PATIENT)
    end
    for case, args in pairs({
        ['a tuple'] = box.tuple.new({ 1, 2 }),
        ['a sparse list'] = { 1, nil, 3 },
        ['null'] = box.NULL,
        ['a string'] = 'text',
        ['a map'] = { key = 1 },
        ['a function inside'] = { print },
        ['a msgpack object'] = msgpack.object and msgpack.object({ 1, 2 }),
    }) do
        router.callrw('arguments are ' .. case, 1, 'samples.encoded', args, PATIENT)
        direct.callrw('arguments are ' .. case, 'samples.encoded', args, PATIENT)
    end
end

-- A tuple whose fields have names, where this Tarantool can make one outside a space.
local function named(values, format)
    return box.tuple.format and box.tuple.new(values, { format = format }) or box.tuple.new(values)
end

local function serializing(value)
    local object = {}
    object.itself = object
    return setmetatable(object, {
        __serialize = function()
            return value
        end,
    })
end

function probes.tuples(ids)
    local replicaset = vshard.router.routeall()[ids.a]
    local direct = probe.methods('replicaset', replicaset)
    local user = named({ 1, 'Ann', 'extra' }, { { 'id', 'unsigned' }, { 'name', 'string' } })
    -- As it would come from another instance: the space of this foreign key is not here.
    local foreign = box.tuple.format
        and box.internal.tuple_format.new({
            { name = 'format', foreign_key = { owner = { space = 600, field = 1 } } },
            { name = 'note', type = 'string', is_nullable = true },
        }, true)
    local order = named({ 7 }, foreign)
    local deep, many, cycle = user, {}, { user }
    for i = 1, 40 do
        deep = { deep }
        many[i] = named({ i }, { { 'field' .. i % 20 } })
    end
    cycle[2] = cycle
    for case, args in pairs({
        ['one'] = { user },
        ['without names'] = { box.tuple.new({ 1, { 2 } }), box.tuple.new({}) },
        ['among other values'] = { 1, user, box.NULL, order, samples.values.decimal, user },
        ['in a map'] = { { rows = { user, order } } },
        ['in a list marked as a map'] = { setmetatable({ user }, { __serialize = 'map' }) },
        ['after a hole'] = { 1, nil, user },
        ['as a key'] = { { [user] = 1 } },
        ['deep'] = { deep },
        ['of many formats'] = { many },
        ['long'] = { named({ ('x'):rep(70000) }, { { 'text' } }) },
        ['from __serialize'] = { serializing(user), serializing({ order }), serializing(false) },
        ['none from __serialize'] = { serializing({ 1 }) },
        ['beside a function'] = { user, print },
        ['in a cycle'] = cycle,
    }) do
        case = 'tuples, ' .. case
        router.callrw(case, 1, 'samples.all_seen', args, PATIENT)
        router.callro(case, 16, 'samples.all_seen', args, PATIENT)
        direct.callrw(case, 'samples.all_seen', args, PATIENT)
        direct.map_call(case, 'samples.all_seen', args, with({ except = ids.a2 }))
        router.map_callrw(case, 'samples.all_seen', args, with({ bucket_ids = { 1 } }))
    end
    router.map_callrw('tuples, everywhere', 'samples.all_seen', { user }, PATIENT)
    local by_bucket = with({ bucket_ids = { [1] = user, [16] = { order } } })
    router.map_callrw('tuples, for each bucket', 'samples.all_seen', {}, by_bucket)
    router.callrw('tuples, there and back', 1, 'app.echo', { user }, PATIENT)
    router.callrw('tuples, to a registered function', 1, 'samples.registered', { 0, user }, PATIENT)
end

function probes.modes()
    for case, mode in pairs({
        read = 'read',
        write = 'write',
        ['an empty table'] = {},
        ['a table with write'] = { mode = 'write', prefer_replica = true },
        ['a table with prefer_replica'] = { mode = 'read', prefer_replica = true },
        ['a table with both'] = { mode = 'read', prefer_replica = true, balance = true },
        ['a number'] = 5,
        ['an unknown word'] = 'sideways',
    }) do
        -- A plain read of a is free to go to either instance; b has only one.
        router.call('mode is ' .. case, case == 'read' and 16 or 1, mode, 'app.whoami', {}, PATIENT)
    end
    router.call('no mode', 1, nil, 'app.whoami', {}, PATIENT)
    for case, id in pairs({ zero = 0, ['too large'] = 31, text = '1', cdata = 1ULL }) do
        router.callrw('the bucket is ' .. case, id, 'app.echo', {}, PATIENT)
        router.route('the bucket is ' .. case, id)
    end
    router.callrw('no bucket', nil, 'app.echo')
    router.callrw('options are not a table', 1, 'app.echo', {}, 5)
end

function probes.options(ids)
    local direct = probe.methods('replicaset', vshard.router.routeall()[ids.b])
    router.callrw('timeout is not a number', 1, 'app.echo', {}, { timeout = '1' })
    router.callro('request_timeout is not a number', 1, 'app.echo', {}, { request_timeout = '1' })
    router.callro('request_timeout is too long', 1, 'app.echo', {}, with({ request_timeout = 31 }))
    router.callro('request_timeout is zero', 1, 'app.echo', { 1 }, with({ request_timeout = 0 }))
    router.callrw('request_timeout is given', 1, 'app.echo', { 1 }, with({ request_timeout = 20 }))
    router.callro('request_timeout is ample', 1, 'app.echo', { 1 }, with({ request_timeout = 20 }))
    for _, kind in ipairs({ 'callrw', 'callro' }) do
        router[kind]('timeout passes', 16, 'samples.gate', { 'late' }, { timeout = 0.1 })
        direct[kind]('timeout passes', 'samples.gate', { 'late' }, { timeout = 0.1 })
    end
    direct.callrw('to end the calls that timed out', 'samples.open', { 'late' }, PATIENT)

    for case, call in pairs(msgpack.object and ENDINGS or {}) do
        local name, args = call[1], call[2]
        case = 'return_raw, ' .. case
        router.callrw(case, 1, name, args, with({ return_raw = true }))
        direct.callro(case, name, args, with({ return_raw = true }))
        router.map_callrw(case, name, args, with({ return_raw = true, bucket_ids = { 1 } }))
    end
    if not msgpack.object then
        router.callrw('return_raw is unsupported', 1, 'app.echo', {}, with({ return_raw = true }))
    end

    for case, options in pairs({
        ['buffer'] = {},
        ['buffer and skip_header'] = { skip_header = true },
        ['buffer and is_async'] = { is_async = true },
        ['buffer, skip_header and is_async'] = { skip_header = true, is_async = true },
    }) do
        for _, name in ipairs({ 'app.echo', 'samples.raise' }) do
            local bytes = buffer.ibuf()
            options.buffer = bytes
            local label = case .. ', ' .. name
            local result = direct.callro(label, name, { 'string', 2 }, with(options))
            if options.is_async then
                probe.methods('future', result).wait_result(label, 30)
            end
            probe.see('the bytes left by ' .. label, function()
                return require('ffi').string(bytes.rpos, bytes:size()):hex()
            end)
        end
    end
end

local function iterate(future, timeout)
    local steps = {}
    for i, message in future:pairs(timeout) do
        table.insert(steps, { i, message })
    end
    return steps
end

-- The same cases through `vshard.router.callrw` and through `replicaset:callrw`.
local function each_way(ids, fn)
    local replicaset = vshard.router.routeall()[ids.b]
    fn('routed', function(...)
        return vshard.router.callrw(16, ...)
    end)
    fn('direct', function(...)
        return replicaset:callrw(...)
    end)
end

function probes.futures(ids)
    each_way(ids, function(way, call)
        local function start(name, args)
            return assert(call(name, args, { is_async = true }))
        end
        probe.see('is_async: ' .. way, call, 'app.echo', {}, { is_async = true })
        for case, ending in pairs(ENDINGS) do
            local label = way .. ', ' .. case
            local future = start(ending[1], ending[2])
            local methods = probe.methods('future', future)
            methods.wait_result(label, 30)
            methods.is_ready(label)
            methods.result(label)
            probe.see('future.pairs: ' .. label, iterate, future, 30)
        end

        local pending = probe.methods('future', start('samples.gate', { way }))
        local discarded = probe.methods('future', start('samples.gate', { way }))
        pending.is_ready(way .. ', pending')
        pending.result(way .. ', pending')
        pending.wait_result(way .. ', pending', 0.01)
        pending.wait_result(way .. ', no time at all', 0)
        pending.wait_result(way .. ', a negative timeout', -1)
        probe.see('future.pairs: pending, ' .. way, iterate, start('samples.gate', { way }), 0.01)
        discarded.discard(way)
        call('samples.open', { way }, PATIENT)
        pending.wait_result(way .. ', no timeout')
        pending.discard(way .. ', finished')
        pending.result(way .. ', discarded when finished')
        discarded.is_ready(way .. ', discarded')
        discarded.result(way .. ', discarded')
        discarded.wait_result(way .. ', discarded', 1)

        probe.see('a future keeps fields of its user: ' .. way, function()
            local future = start('app.echo', {})
            future.mine = 5
            return future.mine
        end)
        if msgpack.object and way == 'direct' then
            local raw = call('app.echo', { 1, 2 }, { is_async = true, return_raw = true })
            probe.methods('future', raw).wait_result('return_raw', 30)
        end
    end)
end

function probes.pushes(ids)
    each_way(ids, function(way, call)
        local pushed = {}
        local options = with({ on_push = table.insert, on_push_ctx = pushed })
        probe.see('on_push: ' .. way, call, 'samples.push', { 3, 'end' }, options)
        probe.see('on_push_ctx: ' .. way, unpack, pushed)
        probe.see('pushes that nobody takes: ' .. way, call, 'samples.push', { 3, 'end' }, PATIENT)
        options.is_async = true
        probe.see('on_push with is_async: ' .. way, call, 'samples.push', { 1 }, options)

        local future = call('samples.push', { 3, 'end', 'more' }, { is_async = true })
        probe.see('future.pairs: pushes as they come, ' .. way, iterate, future, 30)
        probe.see('future.pairs: pushes again, ' .. way, iterate, future)
    end)
end

function probes.map_reduce()
    router.map_callrw('everywhere', 'app.whoami', {}, PATIENT)
    for case, bucket_ids in pairs({
        ['one replicaset'] = { 1, 2, 2 },
        ['both replicasets'] = { 1, 30 },
        ['nothing'] = {},
        ['text'] = { 'one' },
        ['a bucket that does not exist'] = { 31 },
        ['arguments by bucket'] = { [2] = { 'x' }, [5] = 'y', [30] = { 'z' } },
    }) do
        local options = with({ bucket_ids = bucket_ids })
        router.map_callrw('bucket_ids has ' .. case, 'app.echo', {}, options)
        router.map_callrw('with arguments, bucket_ids has ' .. case, 'table.maxn', { {} }, options)
    end
    router.create_cluster_recovery_point('no label')
    router.create_cluster_recovery_point('a label', 'label', with({ bucket_ids = { 1 } }))
end

return probes
