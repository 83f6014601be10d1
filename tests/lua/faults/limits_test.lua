-- Input beyond the limits of src/limits.rs, and input that makes no sense, gets a clear error
-- from a router that may not grow by much.

local Cluster = require('harness.cluster')
local digest = require('digest')
local msgpack = require('msgpack')
local probe = require('harness.probe')
local shared = require('harness.shared')
local socket = require('socket')
local t = require('harness.test')

local MIB = 1024 * 1024

-- A server would log its start and its end.
require('log').level(2)

-- Lets a process map only that much more than it has. Beyond that, an allocation fails.
local function cap_memory(node, bytes)
    node:exec(function(allowance)
        local ffi = require('ffi')
        pcall(ffi.cdef, 'int setrlimit(int, const uint64_t *);')
        local RLIMIT_DATA = 2
        local file = assert(io.open('/proc/self/status'))
        local limit = tonumber(file:read('*a'):match('VmData:%s*(%d+)')) * 1024 + allowance
        file:close()
        assert(ffi.C.setrlimit(RLIMIT_DATA, ffi.new('uint64_t[2]', limit, limit)) == 0)
    end, bytes)
end

local capped = shared(function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    probe.writer(cluster.router, 1)
    cap_memory(cluster.router, 300 * MIB)
    return cluster
end)

-- The error of a config that `spoil`, run on the router, has changed. The router serves on.
local function refusal(spoil)
    local cluster = capped()
    local text = cluster.router:exec(function(config, code)
        assert(loadstring(code))(config)
        local ok, err = pcall(vshard.router.new, 'spoilt', config)
        assert(not ok and type(err) == 'string')
        return err
    end, cluster.config, string.dump(spoil))
    t.eq(probe.writer(cluster.router, 1), 'a1')
    t.ok(#text < 100000, #text)
    return text
end

-- The error of a write with the function and arguments that `make`, run on the router, returns.
local function call_error(make)
    local router = capped().router
    local text = router:exec(function(code)
        local func, args = assert(loadstring(code))()
        local result, err = vshard.router.callrw(1, func, args, { timeout = 30 })
        assert(result == nil)
        return err.message
    end, string.dump(make))
    t.eq(probe.writer(router, 1), 'a1')
    return text
end

t.test('the memory cap is real', function()
    local is_granted = capped().router:exec(function(bytes)
        local ffi = require('ffi')
        pcall(ffi.cdef, 'void *malloc(size_t);')
        return ffi.C.malloc(bytes) ~= nil
    end, 400 * MIB)
    t.eq(is_granted, false)
end)

t.test('a config that is cyclic or too deep is refused', function()
    local cyclic = refusal(function(config)
        config.sharding.again = config
    end)
    t.contains(cyclic, 'cyclic or nested deeper than 32')
    local deep = refusal(function(config)
        for _ = 1, 100000 do
            config.weights = { config.weights }
        end
    end)
    t.contains(deep, 'nested deeper than 32')
end)

t.test('a small config that unfolds into a billion values is refused', function()
    local text = refusal(function(config)
        config.weights = { 1 }
        for _ = 1, 30 do
            config.weights = { config.weights, config.weights }
        end
    end)
    t.contains(text, 'more than 1000000 values')
end)

t.test('a small config that unfolds into gigabytes of text is refused', function()
    local text = refusal(function(config)
        local megabyte = ('x'):rep(1e6)
        config.weights = {}
        for i = 1, 10000 do
            config.weights[i] = megabyte
        end
    end)
    t.contains(text, 'more than 67108864 bytes')
end)

t.test('a bucket count or a URI beyond its limit is refused', function()
    local count = refusal(function(config)
        config.bucket_count = 50000001
    end)
    t.contains(count, 'bucket_count')
    t.contains(count, '50000000')
    local uri = refusal(function(config)
        select(2, next(select(2, next(config.sharding)).replicas)).uri = ('a@:'):rep(1e6)
    end)
    t.contains(uri, '4096')
end)

t.test('NaN and bytes that are not UTF-8 are refused in a config, by their path', function()
    local text = refusal(function(config)
        local replicaset = select(2, next(config.sharding))
        config.sync_timeout, config.bucket_count, replicaset.weight = 0 / 0, 0 / 0, 0 / 0
        config.rebalancer_mode = '\xff\xfe\27[2J'
    end)
    for _, path in ipairs({ 'sync_timeout', 'bucket_count', '.weight', 'rebalancer_mode' }) do
        t.contains(text, path)
    end
    t.lacks(text, '\xff')
    t.lacks(text, '\27')
end)

t.test('arguments that are cyclic, too deep or of no known type fail their own call', function()
    local cyclic = call_error(function()
        local args = {}
        args[1], args[2] = args, args
        return 'app.echo', args
    end)
    t.contains(cyclic, 'nest')
    local deep = call_error(function()
        local args = {}
        for _ = 1, 100000 do
            args = { args }
        end
        return 'app.echo', args
    end)
    t.contains(deep, 'nest')
    local foreign = call_error(function()
        return 'app.echo', { print }
    end)
    t.contains(foreign, 'function')
end)

t.test('a result that is cyclic fails its own call', function()
    capped().a1:exec(function()
        function app.cyclic()
            local value = {}
            value[1] = value
            return value
        end
    end)
    local cyclic = call_error(function()
        return 'app.cyclic', {}
    end)
    t.contains(cyclic, 'nest')
end)

t.test('NaN and bytes that are not UTF-8 travel as values, and are no timeout or bucket', function()
    local router = capped().router
    local bytes = '\xff\0\xc0\x80'
    t.eq(probe.call(router, 'callrw', 1, 'app.echo', { bytes }, probe.PATIENT), bytes)
    local nan = probe.call(router, 'callrw', 1, 'app.echo', { 0 / 0 }, probe.PATIENT)
    t.ok(nan ~= nan)
    local _, err = probe.call(router, 'callrw', 1, '\xff\xfe', {}, probe.PATIENT)
    t.contains(err.message, 'not defined')
    t.throws('Usage', probe.call, router, 'callrw', 1, 'app.echo', {}, { timeout = 0 / 0 })
    t.throws('out of range', probe.call, router, 'callrw', 0 / 0, 'app.echo', {})
end)

t.test('requests to a frozen storage queue up to their limit, and no further', function()
    local cluster = Cluster.start({ replicasets = { 1 }, config = { failover_ping_timeout = 600 } })
    probe.writer(cluster.router, 1)
    -- The queue's buffer doubles as it grows.
    cap_memory(cluster.router, 700 * MIB)
    cluster.a1:freeze()
    local accepted, text = cluster.router:exec(function(size)
        local args, options = { ('x'):rep(size) }, { is_async = true }
        app.futures = {}
        for i = 1, 2000 do
            local future, err = vshard.router.callrw(1, 'app.get', args, options)
            if not future then
                return i - 1, err.message
            end
            app.futures[i] = future
        end
    end, MIB)
    t.contains(text, 'limit of 268435456 queued bytes')
    t.ok(accepted >= 255 and accepted < 300, accepted)

    cluster.a1:kill()
    cluster:start_storage(cluster.a1, true)
    t.eq(probe.writer(cluster.router, 1), 'a1')
end)

-- A capped router whose one storage is `serve(socket)`: no real server can be made to do these.
local function router_of(serve)
    local cluster = Cluster.new({ master = 'fixed', config = { failover_ping_timeout = 0.5 } })
    cluster:describe_replicaset(1)
    local host, port = cluster.a1.address:match('(.*):(%d+)')
    local server = assert(socket.tcp_server(host, port, function(peer)
        serve(peer, cluster.a1)
    end))
    t.defer(function()
        server:close()
    end)
    local router = cluster:add_router('router')
    cap_memory(router, 100 * MIB)
    return router
end

local function wait_error(router, part, other)
    t.wait('an error with ' .. part, function()
        local err = router:exec(function()
            local replicaset = select(2, next(vshard.router.routeall()))
            return select(2, replicaset:callrw('app.echo', {}, { timeout = 0.5 })).message
        end)
        return err:find(part, 1, true) or other and err:find(other, 1, true), err
    end)
end

-- Passes for a master, and answers the call of `app.echo` with what `reply(header)` returns.
local function impostor(reply)
    return function(peer, node)
        local version = 'Tarantool 2.6.0 (Binary) ' .. node.id
        peer:write(('%-63s\n%-63s\n'):format(version, digest.base64_encode(('s'):rep(32))))
        while true do
            local prefix = peer:read(5) or ''
            local request = #prefix == 5 and peer:read((msgpack.decode(prefix)))
            if not request then
                return
            end
            local header = msgpack.encode({ [0] = 0, [1] = msgpack.decode(request)[1] })
            local packet = header .. msgpack.encode({ [0x30] = { { is_master = true } } })
            local is_echo = request:find('app.echo', 1, true)
            peer:write(is_echo and reply(header) or msgpack.encode(#packet) .. packet)
        end
    end
end

t.test('a reply that announces more than the limit is refused before it is read', function()
    local router = router_of(impostor(function(header)
        return msgpack.encode(2 ^ 30 + 1) .. header
    end))
    wait_error(router, 'a reply of 1073741825 bytes, over the limit of 1073741824')
end)

t.test('a reply takes memory as it arrives, not as it is announced', function()
    local is_announced = false
    local router = router_of(impostor(function(header)
        is_announced = true
        return msgpack.encode(2 ^ 30) .. header
    end))
    t.wait('the announcement', function()
        wait_error(router, 'Timeout exceeded', 'timed out')
        return is_announced
    end)
    t.ok(router:is_running())
end)

t.test('a reply nested a million deep, or of four billion absent items, is an error', function()
    for data, part in pairs({
        [('\x91'):rep(1e6) .. '\1'] = 'nested too deeply',
        ['\xdd\xff\xff\xff\xff'] = 'malformed reply',
    }) do
        local router = router_of(impostor(function(header)
            local packet = header .. '\x81\x30' .. data
            return msgpack.encode(#packet) .. packet
        end))
        wait_error(router, part)
    end
end)

t.test('a port that answers HTTP is quoted', function()
    local router = router_of(function(peer)
        peer:write('HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n')
    end)
    wait_error(router, "does not greet as Tarantool's binary protocol: 'HTTP/1.1 400 Bad Request")
end)

t.test('a port that accepts and says nothing is an error', function()
    local router = router_of(function(peer)
        peer:read(1)
    end)
    wait_error(router, 'did not answer')
end)
