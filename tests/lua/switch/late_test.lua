-- A switchover that a router hears of late, or not at all.

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local Cluster = require('harness.cluster')
local Gate = require('chaos.gate')
local fio = require('fio')
local probe = require('harness.probe')
local succession = require('harness.succession')
local t = require('harness.test')
local transfers = require('harness.transfers')

-- The router `late` reaches each storage through a gate, and never gives a silent one up.
local function start()
    local cluster = Cluster.start({ replicasets = { 2 } })
    succession.install(cluster)
    local config = table.deepcopy(cluster.config)
    config.failover_ping_timeout = 1000
    for _, node in ipairs(cluster.a) do
        local address = Cluster.free_address()
        node.gate = Gate.open(address, node.address)
        t.defer(function()
            node.gate:close()
        end)
        config.sharding[cluster.a.id].replicas[node.id].uri = Cluster.uri(address)
    end
    local late = cluster:add_router('late', config)
    probe.wait_discovery(late)
    t.eq(probe.writer(late, 1), 'a1')
    t.wait('a connection to each instance', function()
        return late:exec(function(id)
            return vshard.router.route(1).replicas[id]:is_connected()
        end, cluster.a2.id)
    end)
    return cluster
end

local function switch(cluster, timeout)
    return probe.call(cluster.router, 'switchover', cluster.a.id, { timeout = timeout or 30 })
end

-- Runs on the router. It keeps the thread from the moment it has made the file until that is gone,
-- and makes three async writes to one counter before or after that.
local function write_beside_a_standstill(kind, is_before, file)
    local ffi, router = require('ffi'), vshard.router
    pcall(ffi.cdef, 'int usleep(unsigned);')
    local function stand_still()
        io.open(file, 'w'):close()
        repeat
            ffi.C.usleep(1000)
            local handle = io.open(file)
        until not (handle and handle:close())
    end
    if not is_before then
        stand_still()
    end
    local futures, results, args = {}, {}, {}
    for i = 1, 3 do
        args[1] = 2
        local opts = { timeout = 30, is_async = kind ~= 'direct' }
        if kind == 'routed async' then
            futures[i] = assert(router.callrw(2, 'raise', args, opts))
        else
            local result, err = router.route(2):callrw('raise', args, opts)
            futures[i], results[i] = opts.is_async and result or nil, result or tostring(err)
        end
        args[1] = 'the caller uses its table again'
    end
    if is_before then
        stand_still()
    end
    for i, future in ipairs(futures) do
        local values, err = future:wait_result(30)
        results[i] = values and values[1] or tostring(err)
    end
    return results
end

for _, case in ipairs({
    { 'direct', 'as its first writes' },
    { 'direct', 'after earlier writes' },
    { 'direct async', 'as its first writes' },
    { 'direct async', 'just before it stood still' },
    { 'routed async', 'as its first writes' },
    { 'routed async', 'just before it stood still' },
}) do
    local kind, when = case[1], case[2]
    t.test(('a router that stood still loses no %s call made %s'):format(kind, when), function()
        local cluster = start()
        local file = cluster.dir .. '/standstill'
        if when ~= 'as its first writes' then
            t.eq(succession.call_directly({ router = cluster.late }, 1, 'raise', 1), 1)
        end
        local results = probe.background(function()
            local is_before = when == 'just before it stood still'
            return cluster.late:exec(write_beside_a_standstill, kind, is_before, file)
        end)
        t.wait('the router to stand still', function()
            return fio.path.exists(file)
        end)
        t.eq(switch(cluster), true)
        fio.unlink(file)
        t.eq(results(), { 1, 2, 3 })
        t.eq(cluster.a2:call('app.get', 2), 3)
    end)
end

t.test('an async write waits for a successor, in a router that missed the switchover', function()
    local cluster = start()
    cluster.a1.gate:set_stalled(true)
    cluster.a2.gate:set_stalled(true)
    t.eq(switch(cluster), true)
    cluster.a1.gate:set_stalled(false)
    probe.wait_alert(cluster.late, 'MISSING_MASTER')
    cluster.late:exec(function()
        app.outcome = require('fiber').channel(1)
        require('fiber').create(function()
            local opts = { timeout = 30, is_async = true }
            local future, err = vshard.router.callrw(1, 'app.whoami', {}, opts)
            app.outcome:put(future and future:wait_result(30) or tostring(err))
        end)
    end)
    cluster.a2.gate:set_stalled(false)
    local outcome = cluster.late:exec(function()
        return app.outcome:get(30)
    end)
    t.eq(outcome, { 'a2' })
end)

t.test('an async write with no timeout outlasts a slow switchover', function()
    local cluster = start()
    local function write_async()
        local fiber, replicaset = require('fiber'), vshard.router.route(1)
        app.outcomes = app.outcomes or fiber.channel(2)
        fiber.create(function()
            local future, err = replicaset:callrw('app.whoami', {}, { is_async = true })
            local values
            if future then
                values, err = future:wait_result(30)
            end
            app.outcomes:put(values or tostring(err))
        end)
    end
    cluster.a1.gate:set_stalled(true)
    cluster.a2.gate:set_stalled(true)
    t.eq(switch(cluster), true)
    cluster.late:exec(write_async)
    cluster.a1.gate:set_stalled(false)
    probe.wait_alert(cluster.late, 'MISSING_MASTER')
    cluster.late:exec(write_async)
    t.eq(probe.write_error(cluster.late, 1, 0.8).name, 'MISSING_MASTER')
    cluster.a2.gate:set_stalled(false)
    local outcomes = cluster.late:exec(function()
        return { app.outcomes:get(30), app.outcomes:get(30) }
    end)
    t.eq(outcomes, { { 'a2' }, { 'a2' } })
end)

t.test('a long direct write is waited for, although the master search hears nothing', function()
    local cluster = start()
    cluster.a1.gate:watch_for('linger')
    cluster.a1:exec(function()
        app.release = require('fiber').channel()
        rawset(_G, 'linger', function()
            app.release:get(30)
            return app.put(1, 1, 'lingered')
        end)
    end)
    local call = probe.background(function()
        return succession.call_directly({ router = cluster.late }, 1, 'linger')
    end)
    t.wait('the call to run', function()
        return cluster.a1:exec(function()
            return app.release:has_readers()
        end)
    end)
    cluster.a1.gate:forget(function(pipe)
        return pipe.marker == nil
    end)
    local ok, err = switch(cluster, 2.5)
    t.eq(ok, nil)
    t.contains(err.message, 'did not end in time')
    cluster.a1:exec(function()
        app.release:put(true)
    end)
    t.eq(call(), true)
    t.eq(succession.call_directly({ router = cluster.late }, 2, 'raise', 2), 1)
end)

t.test('a map-reduce call that waits for another replicaset gives way to a switchover', function()
    local cluster = Cluster.start({ replicasets = { 2, 1 }, config = { rebalancer_mode = 'off' } })
    local bucket = probe.bucket(cluster.b1)
    -- The read keeps the bucket `sent`, and so keeps b from giving a reference.
    t.ok(cluster.b1:call('vshard.storage.bucket_refro', bucket))
    transfers.must_send(cluster.b1, bucket, cluster.a)
    cluster.b1:exec(function()
        local serve = vshard.storage._call
        function vshard.storage._call(name, ...)
            app.is_awaited = app.is_awaited or name == 'storage_ref' and select(3, ...).may_wait
            return serve(name, ...)
        end
    end)
    local mapped = probe.background(function()
        return probe.call(cluster.router, 'map_callrw', 'app.whoami', {}, { timeout = 60 })
    end)
    t.wait('the call to wait at b', function()
        return cluster.b1:exec(function()
            return app.is_awaited
        end)
    end)
    t.eq({ switch(cluster, 5) }, { true })
    t.ok(cluster.b1:call('vshard.storage.bucket_unrefro', bucket))
    t.eq(mapped(), { [cluster.a.id] = { 'a2' }, [cluster.b.id] = { 'b1' } })
end)
