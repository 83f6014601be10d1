-- A router's calls, routes and hashes.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

local METHODS = { 'callrw', 'callro', 'callbro', 'callre', 'callbre' }

-- The set of nodes that serve a number of calls.
local function served_by(router, bucket_id, method, mode)
    return router:exec(function(bucket, name, call_mode)
        local names = {}
        for _ = 1, 12 do
            local options = { timeout = 30 }
            if call_mode then
                names[assert(vshard.router.call(bucket, call_mode, 'app.whoami', {}, options))] =
                    true
            else
                names[assert(vshard.router[name](bucket, 'app.whoami', {}, options))] = true
            end
        end
        return names
    end, bucket_id, method, mode)
end

t.test('each kind of call goes to the instances that it is meant for', function()
    local cluster = Cluster.start({ replicasets = { 3 }, master = 'fixed' })
    local function goes_to(names, method, mode)
        -- An instance is used once the router has connected to it.
        t.wait((method or t.show(mode)) .. ' to spread', function()
            t.eq(served_by(cluster.router, 1, method, mode), names)
            return true
        end)
    end
    goes_to({ a1 = true, a2 = true, a3 = true }, 'callbro')
    goes_to({ a1 = true, a2 = true, a3 = true }, nil, { mode = 'read', balance = true })
    goes_to({ a2 = true, a3 = true }, 'callbre')
    goes_to({ a2 = true, a3 = true }, nil, { mode = 'read', balance = true, prefer_replica = true })
    goes_to({ a1 = true }, 'callrw')
    goes_to({ a1 = true }, nil, 'write')
    goes_to({ a1 = true }, nil, { mode = 'write' })
    for _, names in ipairs({
        served_by(cluster.router, 1, 'callre'),
        served_by(cluster.router, 1, nil, { mode = 'read', prefer_replica = true }),
    }) do
        t.ok(not names.a1 and not (names.a2 and names.a3), names)
    end

    -- With the replicas gone, the master serves every read.
    cluster.a2:kill()
    cluster.a3:kill()
    for _, method in ipairs(METHODS) do
        t.eq(served_by(cluster.router, 1, method), { a1 = true }, method)
    end
    t.eq(served_by(cluster.router, 1, nil, 'read'), { a1 = true })
end)

t.test('every bucket is routed to the replicaset that has it, under concurrent calls', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    local routes = cluster.router:exec(function()
        local fiber = require('fiber')
        local routes, workers = {}, {}
        for bucket_id = 1, vshard.router.bucket_count() do
            workers[bucket_id] = fiber.new(function()
                local options = { timeout = 30 }
                for i = 1, 20 do
                    local id = bucket_id * 100 + i
                    local value = ('x'):rep(i == 1 and 300000 or i) .. id
                    local row = { id, bucket_id, value }
                    assert(vshard.router.callrw(bucket_id, 'app.insert', row, options))
                    assert(vshard.router.callro(bucket_id, 'app.get', { id }, options) == value)
                end
                local replicaset = vshard.router.route(bucket_id)
                assert(rawequal(replicaset, vshard.router.routeall()[replicaset.id]))
                routes[bucket_id] = replicaset.id
            end)
            workers[bucket_id]:set_joinable(true)
        end
        for _, worker in ipairs(workers) do
            assert(worker:join())
        end
        return routes
    end)
    t.eq(#routes, 30)
    for _, node in ipairs(cluster.storages) do
        for _, bucket_id in ipairs(node:call('vshard.storage.buckets_discovery')) do
            t.eq(routes[bucket_id], node.replicaset.id)
        end
        local rows = node:exec(function()
            for _, row in box.space.kv:pairs() do
                assert(box.space._bucket:get(row.bucket_id), 'a row is on the wrong replicaset')
            end
            return box.space.kv:count()
        end)
        t.eq(rows, 15 * 20)
    end
end)

t.test('a failed call returns nil and an error, and a misused one throws', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    local router = cluster.router
    local function failure(name, args, timeout)
        local result, err = probe.call(router, 'callrw', 1, name, args, { timeout = timeout or 30 })
        t.eq(result, nil)
        return err
    end
    t.contains(failure('error', { 'on purpose' }).message, 'on purpose')
    t.eq(failure('app.no_such_function', {}).code, box.error.NO_SUCH_PROC)
    t.ok(probe.call(router, 'callrw', 1, 'app.insert', { 1, 1 }, probe.PATIENT))
    t.contains(failure('app.insert', { 1, 1 }).message, 'Duplicate key')

    -- The answer to a call that timed out comes later, and must not be taken for another's.
    local outcome = router:exec(function()
        local _, err = vshard.router.callrw(1, 'app.whoami', { 0.3 }, { timeout = 0.05 })
        local deadline = require('clock').monotonic() + 0.5
        repeat
            local echo = vshard.router.callrw(1, 'app.echo', { deadline }, { timeout = 30 })
            assert(echo == deadline, echo)
        until require('clock').monotonic() > deadline
        return vshard.error.is_timeout(err)
    end)
    t.eq(outcome, true)

    for _, case in ipairs({
        { 'out of range', 0, 'app.echo', {} },
        { 'out of range', 31, 'app.echo', {} },
        { 'bucket_id is a number', '1', 'app.echo', {} },
        { 'opts is a table', 1, 'app.echo', {}, 'options' },
        { 'timeouts are numbers', 1, 'app.echo', {}, { timeout = '1' } },
    }) do
        t.throws(case[1], probe.call, router, 'callrw', unpack(case, 2))
    end
    t.eq(probe.writer(router, 1), 'a1')
end)

t.test('a cancelled fiber leaves its call, whether that waits for a reply or a master', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    local function cancelled()
        return cluster.router:exec(function()
            local fiber = require('fiber')
            local caller = fiber.new(
                vshard.router.callrw,
                1,
                'app.whoami',
                { 20 },
                { timeout = 10 }
            )
            caller:set_joinable(true)
            fiber.yield()
            caller:cancel()
            return tostring(select(2, caller:join()))
        end)
    end
    t.eq(probe.writer(cluster.router, 1), 'a1')
    t.contains(cancelled(), 'cancelled')
    t.eq(probe.writer(cluster.router, 1), 'a1')
    cluster:set_writable(cluster.a1, false)
    probe.wait_no_master(cluster.router, cluster.a)
    t.contains(cancelled(), 'cancelled')
end)

t.test("the hashes are Tarantool's CRC-32C of the key's text or MessagePack", function()
    local router = Cluster.new():add_router('router', { sharding = {}, feedback_enabled = false })
    -- The keys are made on the node: MessagePack would turn 1LL into 1.
    router:exec(function()
        local crc32, msgpack = require('digest').crc32, require('msgpack')
        local eq, hashes = require('harness.test').eq, vshard.router
        local function bucket_of(bytes)
            return crc32(bytes) % 3000 + 1
        end
        eq(hashes.bucket_id_strcrc32('123456789'), 0x1cf96d7c % 3000 + 1)
        for _, key in ipairs({ '', 'a\0\255', 0, 1, -1, 300, 2 ^ 40, 1.5, 1LL, 1ULL, true }) do
            local packed = type(key) == 'string' and key or msgpack.encode(key)
            eq(hashes.bucket_id_strcrc32(key), bucket_of(tostring(key)), key)
            eq(hashes.bucket_id(key), bucket_of(tostring(key)), key)
            eq(hashes.bucket_id_mpcrc32(key), bucket_of(packed), key)
            eq(hashes.bucket_id_strcrc32({ key, 'x' }), bucket_of(tostring(key) .. 'x'), key)
            eq(hashes.bucket_id_mpcrc32({ key, 'x' }), bucket_of(packed .. 'x'), key)
        end
        eq(pcall(hashes.bucket_id_strcrc32), false)
        eq(pcall(hashes.bucket_id_mpcrc32), false)
    end)
end)

t.test('a key has the same bucket in compiled code as in the interpreter', function()
    local router = Cluster.new():add_router('router', { sharding = {}, feedback_enabled = false })
    router:exec(function()
        local eq, hash = require('harness.test').eq, vshard.router.bucket_id_mpcrc32
        local keys = { 2 ^ 63, 1e19, 2 ^ 64, 2e19, 1e20, 9e63, 1e64, 1e70, -1e19, -1e20 }
        for _, key in ipairs(keys) do
            jit.flush()
            local interpreted = require('digest').crc32(require('msgpackffi').encode(key))
            for _ = 1, 500 do
                eq(hash(key), interpreted % 3000 + 1, key)
            end
        end
    end)
end)
