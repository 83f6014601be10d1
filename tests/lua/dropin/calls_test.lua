-- What a call returns and how its options work, without upstream to compare with.

local Cluster = require('harness.cluster')
local samples = require('harness.samples')
local shared = require('harness.shared')
local t = require('harness.test')

local cluster = shared(function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    samples.install(cluster.nodes)
    return cluster
end)

-- The body runs on the router, and gets the harness and the replicaset object.
local function test(sentence, body, is_possible, why_not)
    t.test(sentence, function()
        if why_not and not is_possible then
            t.skip(why_not)
        end
        cluster().router:exec(function(code)
            loadstring(code)(require('harness.test'), assert(vshard.router.route(1)))
        end, string.dump(body))
    end)
end

-- luacheck: ignore 431/t 432/t 431/samples

test('a routed call gives the first result, and a replicaset call three', function(t, replicaset)
    local options = { timeout = 30 }
    t.eq({ vshard.router.callrw(1, 'app.echo', { 1, 2, 3, 4 }, options) }, { 1 })
    t.eq(select('#', vshard.router.callro(1, 'app.echo', {}, options)), 1)
    t.eq({ vshard.router.callro(1, 'app.echo', { false, 'why' }, options) }, { false })
    t.eq({ vshard.router.callro(1, 'app.echo', { box.NULL, 'why' }, options) }, { nil, 'why' })
    t.eq({ replicaset:callrw('app.echo', { 1, 2, 3, 4 }, options) }, { 1, 2, 3 })
    t.eq({ replicaset.master:call('app.echo', { 1, 2, 3, 4 }, options) }, { true, 1, 2, 3 })
    t.eq(replicaset:map_call('app.echo', { 1, 2 }, options), { [replicaset.master.id] = { 1, 2 } })
    t.eq(options, { timeout = 30 }, 'the options are left as they were')
end)

test('values go and come back exactly as they do through net.box', function(t, replicaset)
    local facts = require('compat.facts')
    local connection = require('net.box').connect(replicaset.master.uri)
    local function through_netbox(name, args)
        return (select(2, connection:call('vshard.storage.call', { 1, 'write', name, args })))
    end
    local function routed(name, args)
        return vshard.router.callrw(1, name, args, { timeout = 30 })
    end
    local function direct(name, args)
        return (replicaset:callrw(name, args, { timeout = 30 }))
    end
    for name, value in pairs(require('harness.samples').values) do
        local ways = { ['samples.value'] = { name }, ['samples.encoded'] = { value } }
        for func, args in pairs(ways) do
            if name ~= 'null' or func == 'samples.encoded' then
                t.eq(
                    facts.of(pcall(routed, func, args)),
                    facts.of(pcall(through_netbox, func, args)),
                    name
                )
                t.eq(
                    facts.of(pcall(direct, func, args)),
                    facts.of(pcall(connection.call, connection, func, args)),
                    name
                )
            end
        end
    end
    connection:close()
end)

test('an error keeps its type, its code and its cause', function(t, replicaset)
    local _, err = replicaset:callrw('samples.raise', { 'chained' }, { timeout = 30 })
    t.eq({ err.type, err.code, err.message }, { 'Outer', 77, 'boom outside' })
    t.eq({ err.prev.type, err.prev.code }, { 'ClientError', box.error.NO_SUCH_SPACE })
    t.eq(require('json').decode(tostring(err)).code, 77)
    local _, routed = vshard.router.callrw(1, 'samples.raise', { 'string' }, { timeout = 30 })
    t.eq(
        { routed.type, routed.code, routed.message },
        { 'ClientError', box.error.PROC_LUA, 'boom' }
    )
    local _, unknown = vshard.router.callro(1, 'no_such_function', {}, { timeout = 30 })
    t.eq({ unknown.type, unknown.code }, { 'ClientError', box.error.NO_SUCH_PROC })
end)

test('bad arguments are raised, and leave the connection usable', function(t)
    for _, case in ipairs({
        { 'out of range', 0, 'app.echo' },
        { 'out of range', 31, 'app.echo' },
        { 'bucket_id is a number', '1', 'app.echo' },
        { 'opts is a table', 1, 'app.echo', {}, 5 },
        { 'timeouts are numbers', 1, 'app.echo', {}, { timeout = '1' } },
        { 'request_timeout must', 1, 'app.echo', {}, { timeout = 1, request_timeout = 2 } },
    }) do
        t.throws(case[1], vshard.router.callro, unpack(case, 2))
    end
    local result, err = vshard.router.callrw(1, 'app.echo', { 'before', print }, { timeout = 30 })
    t.eq(result, nil)
    t.contains(err.message, 'unsupported Lua type')
    t.eq(vshard.router.callrw(1, 'app.echo', { 'after' }, { timeout = 30 }), 'after')
end)

test('the late reply to a call that timed out reaches no other call', function(t, replicaset)
    local result, err = vshard.router.callrw(1, 'samples.gate', { 'late' }, { timeout = 0.05 })
    t.ok(result == nil and vshard.error.is_timeout(err), err)
    local next_call = vshard.router.callrw(1, 'samples.gate', { 'next' }, { is_async = true })
    replicaset:callrw('samples.open', { 'late' }, { timeout = 30 })
    t.eq(replicaset:callrw('samples.gate', { 'late' }, { timeout = 30 }), 'late')
    t.eq(next_call:is_ready(), false)
    replicaset:callrw('samples.open', { 'next' }, { timeout = 30 })
    t.eq(next_call:wait_result(30), { 'next' })
end)

test('a future is pending, can be waited for by many, and keeps its result', function(t, replicaset)
    local future = vshard.router.callrw(1, 'samples.gate', { 'future' }, { is_async = true })
    t.eq({ future:is_ready(), (future:result()) }, { false })
    t.ok(vshard.error.is_timeout(select(2, future:wait_result(0.01))))
    local fiber = require('fiber')
    local results = fiber.channel(3)
    for _ = 1, 3 do
        fiber.create(function()
            results:put(future:wait_result(30))
        end)
    end
    replicaset:callrw('samples.open', { 'future' }, { timeout = 30 })
    for _ = 1, 3 do
        t.eq(results:get(30), { 'future' })
    end
    t.eq({ future:is_ready(), future:result() }, { true, { 'future' } })
    t.eq(
        replicaset:callro('app.echo', { 1, 2, 3, 4 }, { is_async = true }):wait_result(30),
        { 1, 2, 3, 4 }
    )
end)

test('a future gives the error of its call, or says that it was discarded', function(t, replicaset)
    local failed = vshard.router.callrw(1, 'samples.raise', { 'string' }, { is_async = true })
    t.eq(select(2, failed:wait_result(30)).message, 'boom')
    local discarded = vshard.router.callrw(1, 'samples.gate', { 'dropped' }, { is_async = true })
    discarded:discard()
    replicaset:callrw('samples.open', { 'dropped' }, { timeout = 30 })
    local result, err = discarded:wait_result(30)
    t.eq(result, nil)
    t.contains(err.message, 'discarded')
end)

test('pushes reach on_push in order, before the result', function(t)
    local pushed = {}
    local options = { timeout = 30, on_push = table.insert, on_push_ctx = pushed }
    t.eq(vshard.router.callrw(1, 'samples.push', { 3, 'end' }, options), 'end')
    t.eq(pushed, { 1, 2, 3 })
    t.eq(vshard.router.callrw(1, 'samples.push', { 3, 'ignored' }, { timeout = 30 }), 'ignored')
end)

test('a future yields its pushes and then its result', function(t)
    local future = vshard.router.callro(1, 'samples.push', { 2, 'end' }, { is_async = true })
    for _ = 1, 2 do
        local messages = {}
        for _, message in future:pairs(30) do
            table.insert(messages, message)
        end
        t.eq(messages, { 1, 2, { 'end' } })
    end
end)

test('a buffer receives the reply undecoded', function(t, replicaset)
    local buffer = require('buffer').ibuf()
    local function take()
        local bytes = require('ffi').string(buffer.rpos, buffer:size())
        buffer:reset()
        return (require('msgpack').decode(bytes))
    end
    local size = replicaset:callro('app.echo', { 1, 'a' }, { buffer = buffer, timeout = 30 })
    t.eq(size, tonumber(buffer:size()))
    t.eq(take()[0x30], { 1, 'a' }, 'IPROTO_DATA')
    local options = { buffer = buffer, skip_header = true, is_async = true }
    t.ok(replicaset:callro('app.echo', { 1, 'a' }, options):wait_result(30))
    t.eq(take(), { 1, 'a' })
end)

test('an async call keeps the buffer that its options named at the time', function(t, replicaset)
    local buffers, futures, options = {}, {}, { skip_header = true, is_async = true }
    for i = 1, 2 do
        buffers[i] = require('buffer').ibuf()
        options.buffer = buffers[i]
        futures[i] = replicaset:callro('app.echo', { i }, options)
    end
    for i = 1, 2 do
        t.ok(futures[i]:wait_result(30))
        t.eq(require('ffi').string(buffers[i].rpos, buffers[i]:size()):byte(-1), i)
    end
end)

test('a null among the options, or in their place, is no option', function(t, replicaset)
    for _, name in ipairs({ 'is_async', 'buffer', 'return_raw', 'on_push', 'request_timeout' }) do
        local options = { timeout = 30, [name] = box.NULL }
        t.eq({ vshard.router.callrw(1, 'app.echo', { 1 }, options) }, { 1 }, name)
    end
    t.ok(replicaset:wait_connected_all(box.NULL))
end)

test('a read with no time for an attempt fails, and runs nothing', function(t, replicaset)
    local function check(result, err)
        t.eq({ result, vshard.error.is_timeout(t.ok(err)) }, { nil, true }, err)
    end
    local args = { 7001, 1, 'ran' }
    for _, name in ipairs({ 'callro', 'callbro', 'callre', 'callbre' }) do
        for _, time in ipairs({ 0, -1 }) do
            local options = { timeout = 1, request_timeout = time }
            check(vshard.router[name](1, 'app.put', args, options))
            check(replicaset[name](replicaset, 'app.put', args, options))
            check(replicaset[name](replicaset, 'app.put', args, { timeout = time }))
        end
    end
    t.eq(vshard.router.callrw(1, 'app.get', { 7001 }, { timeout = 30 }), nil)
end)

test('a write with a request_timeout is refused, and runs nothing', function(t, replicaset)
    local args, options = { 7002, 1, 'ran' }, { timeout = 30, request_timeout = 1 }
    local function check(result, err)
        t.eq(result, nil)
        t.contains(err.message, 'request_timeout')
    end
    check(vshard.router.callrw(1, 'app.put', args, options))
    check(replicaset:callrw('app.put', args, options))
    check(select(2, replicaset.master:call('app.put', args, options)))
    t.eq(vshard.router.callrw(1, 'app.get', { 7002 }, { timeout = 30 }), nil)
end, require('harness.declared').is_at_least(2, 11), 'before Tarantool 2.11 the option is ignored')

test('return_raw gives a msgpack object', function(t, replicaset)
    local options = { return_raw = true, timeout = 30 }
    t.eq(vshard.router.callrw(1, 'app.echo', { 1, { 2 } }, options):decode(), { 1, { 2 } })
    t.eq({ vshard.router.callrw(1, 'app.echo', {}, options) }, {})
    t.eq(replicaset:callro('app.echo', { 1 }, options):decode(), { 1 })
    t.eq(vshard.router.map_callrw('app.echo', { 1 }, options)[replicaset.id]:decode(), { 1 })
end, require('msgpack').object, 'msgpack objects need Tarantool 2.10')

test('a value of many megabytes goes and comes back whole', function(t)
    local value = require('digest').urandom(1024):rep(8 * 1024)
    t.ok(vshard.router.callrw(1, 'app.echo', { value }, { timeout = 60 }) == value)
end)
