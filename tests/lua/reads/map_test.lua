-- `map_callro`, and the references that map-reduce calls share.

local probe = require('harness.probe')
local shared = require('harness.shared')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local COUNTS, ROWS = 1000, 20
local ON_REPLICAS = { timeout = 30, prefer_replica = true }

local function start(options)
    local cluster = stage.start(options)
    transfers.fill_all(cluster, ROWS)
    return cluster
end

local healthy = shared(start)

-- The rows that a call has seen, and who has served it.
local function count(cluster, opts, func)
    local results = t.ok(probe.call(cluster.router, 'map_callro', func or 'app.count', {}, opts))
    local total, names = 0, {}
    for _, result in pairs(results) do
        total = total + result[1][1]
        table.insert(names, result[1][2])
    end
    table.sort(names)
    return { total, table.concat(names, ' ') }
end

-- Twenty fibers count rows until `app.is_over`.
local function start_counting(router, method, func)
    router:exec(function(name, counter, opts)
        local tally = { calls = 0, by_replicas = 0, by_masters = 0, totals = {} }
        app.tally, app.fibers, app.is_over = tally, {}, false
        for i = 1, 20 do
            app.fibers[i] = require('fiber').new(function()
                while not app.is_over do
                    local results, err = vshard.router[name](counter, {}, opts)
                    local total = 0
                    for _, result in pairs(results or {}) do
                        local who = result[1][2]:find('2$') and 'by_replicas' or 'by_masters'
                        total, tally[who] = total + result[1][1], tally[who] + 1
                    end
                    tally.calls, tally.totals[tostring(err or total)] = tally.calls + 1, true
                end
            end)
            app.fibers[i]:set_joinable(true)
        end
    end, method, func, ON_REPLICAS)
    local function wait_for(calls)
        t.wait(calls .. ' calls', function()
            return router:exec(function()
                return app.tally.calls
            end) >= calls
        end, 120)
    end
    return wait_for,
        function()
            return router:exec(function()
                app.is_over = true
                for _, worker in ipairs(app.fibers) do
                    assert(worker:join())
                end
                return app.tally
            end)
        end
end

t.test('map_callro runs where callro or callre would, on all buckets or on some', function()
    local cluster = healthy()
    t.eq(count(cluster, probe.PATIENT), { 30 * ROWS, 'a1 b1' })
    t.eq(count(cluster, ON_REPLICAS), { 30 * ROWS, 'a2 b2' })
    local bucket = probe.bucket(cluster.b1)
    local opts = { timeout = 30, prefer_replica = true, bucket_ids = { bucket } }
    t.eq(count(cluster, opts), { 15 * ROWS, 'b2' })
    opts.bucket_ids = { [bucket] = { 'own' } }
    t.eq(
        probe.call(cluster.router, 'map_callro', 'app.echo', {}, opts),
        { [cluster.b.id] = { { [bucket] = { 'own' } } } }
    )
    local _, err, id =
        cluster.router:call('vshard.router.map_callro', 'error', { 'boom' }, ON_REPLICAS)
    t.eq({ err.message, id }, { 'boom', cluster.a.id })
end)

t.test('1,000 counts are all exact while buckets move and replication stops', function()
    local cluster = start({ config = { sched_ref_quota = 20 } })
    local calm = stage.stir(cluster)
    local wait_for, finish = start_counting(cluster.router, 'map_callro', 'app.count_slowly')
    wait_for(COUNTS)
    calm()
    local tally = finish()
    t.eq(tally.totals, { [tostring(30 * ROWS)] = true })
    t.ok(tally.by_replicas > 0 and tally.by_masters > 0, tally)
end)

t.test('a replica that is stuck in a transfer, or is dead, gives way to its master', function()
    local cluster = start()
    local bucket = probe.bucket(cluster.a1)
    stage.cut_off_at(cluster.a2, bucket, 'garbage')
    transfers.must_send(cluster.a1, bucket, cluster.b)
    transfers.wait_holding(cluster.a1, bucket, 'absent', 0)
    t.eq(transfers.holding(cluster.a2, bucket)[1], 'garbage')
    t.eq(count(cluster, ON_REPLICAS), { 30 * ROWS, 'a1 b2' })
    cluster.b2:freeze()
    t.eq(count(cluster, { timeout = 4, prefer_replica = true }), { 30 * ROWS, 'a1 b1' })
    cluster.b2:kill()
    t.eq(count(cluster, ON_REPLICAS), { 30 * ROWS, 'a1 b1' })
end)

t.test('a count that a transfer overtakes on a replica is made again on the masters', function()
    local cluster = start()
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            function app.count_later()
                app.has_begun = true
                while app.is_held do
                    require('fiber').sleep(0.005)
                end
                return app.count()
            end
        end)
    end
    cluster.b2:exec(function()
        app.is_held = true
    end)
    local counting = probe.background(function()
        return count(cluster, ON_REPLICAS, 'app.count_later')
    end)
    for _, node in ipairs({ cluster.a2, cluster.b2 }) do
        t.wait('the function to begin', function()
            return node:exec(function()
                return app.has_begun
            end)
        end)
    end
    transfers.must_send(cluster.a1, probe.bucket(cluster.a1), cluster.b)
    cluster.b2:exec(function()
        app.is_held = false
    end)
    t.eq(counting(), { 30 * ROWS, 'a1 b1' })
end)

-- Has a1 grant its reference, and lets a bucket go from its successor a2 to b before b1 grants its
-- own. The router's config names a1 as master throughout.
local function count_around_a_move(method, is_switched_first)
    local cluster = start({ master = 'fixed', replicasets = { 2, 1 } })
    for _, node in ipairs({ cluster.a1, cluster.b1 }) do
        node:exec(function(is_held)
            local serve = vshard.storage._call
            app.is_held = is_held
            local function note(...)
                app.has_granted = true
                return ...
            end
            vshard.storage._call = function(name, ...)
                if name ~= 'storage_ref' then
                    return serve(name, ...)
                end
                while app.is_held do
                    require('fiber').sleep(0.005)
                end
                return note(serve(name, ...))
            end
        end, node == cluster.b1)
    end
    if is_switched_first then
        cluster:switch(cluster.a2)
    end
    local counting = probe.background(function()
        return { probe.call(cluster.router, method, 'app.count', {}, probe.PATIENT) }
    end)
    t.wait('a1 to grant its reference', function()
        return cluster.a1:exec(function()
            return app.has_granted
        end)
    end)
    if not is_switched_first then
        cluster:switch(cluster.a2)
    end
    local bucket = probe.bucket(cluster.a2)
    transfers.must_send(cluster.a2, bucket, cluster.b)
    transfers.wait_one_owner(cluster, bucket, ROWS)
    if method == 'map_callrw' then
        cluster:apply({ cluster.router })
    end
    cluster.b1:exec(function()
        app.is_held = false
    end)
    local results = t.ok(unpack(counting(), 1, 2))
    return results[cluster.a.id][1][1] + results[cluster.b.id][1][1]
end

t.test(
    'map_callro counts again if a bucket has left an instance that it took for master',
    function()
        t.eq(count_around_a_move('map_callro', true), 30 * ROWS)
    end
)

t.test(
    "map_callrw counts again if a master's successor moves a bucket between two grants",
    function()
        t.eq(count_around_a_move('map_callrw', false), 30 * ROWS)
    end
)

t.test('map-reduce gives UNKNOWN_BUCKETS, and no timeout, if the masters lack a bucket', function()
    local cluster = start({ replicasets = { 2, 1 } })
    t.ok(cluster.b1:call('vshard.storage.bucket_force_drop', probe.bucket(cluster.b1)))
    for _, method in ipairs({ 'map_callrw', 'map_callro' }) do
        local _, err = probe.call(cluster.router, method, 'app.count', {}, ON_REPLICAS)
        t.eq({ err.name, err.not_discovered_cnt }, { 'UNKNOWN_BUCKETS', 1 })
    end
end)

t.test('with its master dead, a replicaset is counted on its replica', function()
    local cluster = start()
    cluster.a1:kill()
    t.eq(count(cluster, probe.PATIENT), { 30 * ROWS, 'a2 b1' })
end)

t.test('calls in a row share references, see each row once, and let buckets move', function()
    local cluster = start({ replicasets = { 1, 1 } })
    cluster.a1:exec(function()
        local serve = vshard.storage._call
        app.commands = {}
        vshard.storage._call = function(name, ...)
            app.commands[name] = (app.commands[name] or 0) + 1
            return serve(name, ...)
        end
    end)
    local _, finish = start_counting(cluster.router, 'map_callrw', 'app.count')
    for _ = 1, 3 do
        t.wait('references to be shared', function()
            return cluster.a1:exec(function()
                local commands = app.commands
                local is_shared = (commands.storage_map_shared or 0) > 100
                app.commands = is_shared and {} or commands
                return is_shared
            end)
        end)
        t.ok(transfers.send(cluster.a1, probe.bucket(cluster.a1), cluster.b, probe.PATIENT))
    end
    t.eq(finish().totals, { [tostring(30 * ROWS)] = true })
    -- The calls' own timeout is 30 s, so a reference that was left behind would outlast this.
    t.ok(transfers.send(cluster.b1, probe.bucket(cluster.b1), cluster.a, { timeout = 15 }))
end)

for _, kind in ipairs({ 'upstream' }) do
    t.test(('map_callro uses the master of %s storages'):format(kind), function()
        local cluster = start({ kind = { a1 = kind, a2 = kind, b1 = 'ours', b2 = 'ours' } })
        t.eq(count(cluster, ON_REPLICAS), { 30 * ROWS, 'a1 b2' })
        local wait_for, finish = start_counting(cluster.router, 'map_callro', 'app.count')
        wait_for(200)
        t.eq(finish().totals, { [tostring(30 * ROWS)] = true })
        cluster.a1:kill()
        probe.wait_no_master(cluster.router, cluster.a)
        transfers.refused(
            'MISSING_MASTER',
            probe.call(cluster.router, 'map_callro', 'app.count', {}, { timeout = 0.3 })
        )
    end)
end

t.test('a read does not take a bucket that is shown twice for one that is missing', function()
    local cluster = stage.start({ replicasets = { 1, 1 } })
    t.ok(cluster.b1:call('vshard.storage.bucket_force_drop', 30))
    t.ok(cluster.b1:call('vshard.storage.bucket_force_create', 1))
    t.wait('the refusal', function()
        local counts, err = probe.call(cluster.router, 'map_callro', 'app.count', {})
        t.eq(counts, nil)
        t.contains(err.message, 'some buckets twice')
        return true
    end)
end)
