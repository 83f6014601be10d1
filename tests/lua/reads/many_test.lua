-- `callrw_many` and `callro_many`.

local probe = require('harness.probe')
local shared = require('harness.shared')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local healthy = shared(stage.start)

-- The results, and the messages of the errors.
local function many(cluster, method, calls, opts)
    return cluster.router:exec(function(name, list, options)
        local results, errors = vshard.router[name](list, options)
        for place, err in pairs(errors) do
            errors[place] = type(err) == 'table' and (err.name or '') .. ': ' .. err.message or err
        end
        local as_map = { __serialize = 'map' }
        return setmetatable(results, as_map), setmetatable(errors, as_map)
    end, method, calls, opts or probe.PATIENT)
end

-- Five appends to a row in each bucket. The earlier ones take longer.
local function appends(first_id)
    local calls, lengths = {}, {}
    for round = 1, 5 do
        for bucket = 1, 30 do
            local args = { first_id + bucket, bucket, round, (5 - round) / 1000 }
            table.insert(calls, { bucket, 'app.append', args })
            table.insert(lengths, round)
        end
    end
    return calls, lengths
end

local function check_appends(cluster, first_id)
    local calls, lengths = appends(first_id)
    t.eq({ many(cluster, 'callrw_many', calls) }, { lengths, {} })
    local reads, lists = {}, {}
    for bucket = 1, 30 do
        reads[bucket], lists[bucket] =
            { bucket, 'app.get', { first_id + bucket } }, { 1, 2, 3, 4, 5 }
    end
    t.eq({ many(cluster, 'callro_many', reads) }, { lists, {} })
end

t.test('a batch is one request to each replicaset, and keeps the order within a bucket', function()
    local cluster = healthy()
    cluster.a1:exec(function()
        local serve = vshard.storage._call
        app.batches = 0
        vshard.storage._call = function(name, ...)
            app.batches = app.batches + (name == 'call_many' and 1 or 0)
            return serve(name, ...)
        end
    end)
    check_appends(cluster, 0)
    t.eq(
        cluster.a1:exec(function()
            return app.batches
        end),
        2
    )
    local calls = { { 1, 'app.whoami' }, { 30, 'app.whoami' } }
    local names = many(cluster, 'callro_many', calls, { timeout = 30, prefer_replica = true })
    table.sort(names)
    t.eq(names, { 'a2', 'b2' })
    t.eq({ many(cluster, 'callrw_many', {}) }, { {}, {} })
end)

local function check_failures(cluster)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            function app.unsendable()
                return { print }
            end
            function app.leave_open()
                box.begin()
                box.space.kv:replace({ 999, 1 })
            end
            function app.tally()
                app.list = app.list or {}
                table.insert(app.list, #app.list)
                return app.list
            end
        end)
    end
    local results, errors = cluster.router:exec(function()
        local results, errors = vshard.router.static:callrw_many({
            { 1, 'app.echo', { 'first', 'second' } },
            { 1, 'error', { 'boom' } },
            { 1, 'app.echo', { box.NULL, 'why' } },
            { 1, 'app.missing' },
            { 31, 'app.echo' },
            'call',
            { 1, 5 },
            { 1, 'app.echo', { print } },
            { 1, 'app.unsendable' },
            { 1, 'app.leave_open' },
            { 1, 'app.get', { 999 } },
            { 1, 'app.echo', { false } },
            { 1, 'app.tally' },
            { 1, 'app.tally' },
            { 1, 'app.echo', box.tuple.new({ 7 }) },
        }, { timeout = 30 })
        for place, err in pairs(errors) do
            errors[place] = err.message
        end
        assert(type(results[11]) == 'nil')
        local as_map = { __serialize = 'map' }
        return setmetatable(results, as_map), setmetatable(errors, as_map)
    end)
    t.eq(results, { 'first', [12] = false, [13] = { 0 }, [14] = { 0, 1 }, [15] = 7 })
    for place, text in pairs({
        [2] = 'boom',
        [3] = 'why',
        [4] = 'app.missing',
        [5] = 'out of range',
        [6] = '{bucket_id, func, args}',
        [7] = 'must be a string',
        [8] = 'function',
        [9] = 'function',
        [10] = 'Transaction is active',
    }) do
        t.contains(errors[place], text, place)
        errors[place] = nil
    end
    t.eq(errors, {})
end

t.test("one call's failure, of whatever kind, fails no other", function()
    check_failures(healthy())
end)

t.test('a call that hangs times out alone, with those after it in its bucket', function()
    local results, errors = many(healthy(), 'callrw_many', {
        { 1, 'app.whoami', { 20 } },
        { 1, 'app.put', { 777, 1, 'late' } },
        { 2, 'app.echo', { 'near' } },
        { 30, 'app.echo', { 'far' } },
    }, { timeout = 3 })
    t.eq(results, { [3] = 'near', [4] = 'far' })
    t.contains(errors[1], 'Timeout')
    t.contains(errors[2], 'Timeout')
end)

t.test('functions in a batch see the users that they see in a single call', function()
    local cluster = healthy()
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            function app.users()
                require('fiber').sleep(0)
                return { box.session.user(), box.session.effective_user() }
            end
        end)
    end
    local users = probe.call(cluster.router, 'callro', 1, 'app.users', {}, probe.PATIENT)
    t.eq(users[1], 'storage')
    t.eq(many(cluster, 'callro_many', { { 1, 'app.users' }, { 2, 'app.users' } }), { users, users })
end)

t.test('a batch at the limit runs, and a longer or a wrong one sends nothing', function()
    local cluster, calls = healthy(), {}
    for place = 1, 10000 do
        calls[place] = { place % 30 + 1, 'app.echo', { place } }
    end
    local results, errors = many(cluster, 'callro_many', calls)
    t.eq({ #results, results[1], results[10000], errors }, { 10000, 1, 10000, {} })
    calls[10001] = { 1, 'app.put', { 888, 1, 'sent' } }
    t.throws('limited to 10000 calls', many, cluster, 'callrw_many', calls)
    t.throws('an array of calls', many, cluster, 'callrw_many', { calls[10001], extra = {} })
    t.throws('no options but', many, cluster, 'callrw_many', { calls[10001] }, { is_async = true })
    t.eq({ many(cluster, 'callro_many', { { 1, 'app.get', { 888 } } }) }, { {}, {} })
end)

t.test('each write runs once and in order, with no routes and while buckets move', function()
    local cluster = stage.start({ config = { discovery_mode = 'once' } })
    cluster.router:call('vshard.router._route_map_clear')
    check_appends(cluster, 0)
    local calm, first_id, is_over = stage.stir(cluster), 0, false
    local writing = probe.background(function()
        repeat
            first_id = first_id + 100
            check_appends(cluster, first_id)
        until is_over
    end)
    calm()
    is_over = true
    writing()
end)

t.test('a write that may have run is not sent again, and fails no other replicaset', function()
    local cluster = stage.start({ replicasets = { 2, 1 } })
    local near, far = probe.bucket(cluster.a1), probe.bucket(cluster.b1)
    cluster.a1:exec(function()
        function app.append()
            app.has_begun = true
            require('fiber').sleep(30)
        end
    end)
    local calling = probe.background(function()
        local calls =
            { { near, 'app.append', { 1, near, 1 } }, { far, 'app.append', { 2, far, 1 } } }
        return many(cluster, 'callrw_many', calls)
    end)
    t.wait('the write to begin', function()
        return cluster.a1:exec(function()
            return app.has_begun
        end)
    end)
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    local results, errors = calling()
    t.eq(results, { [2] = 1 })
    t.contains(errors[1], 'a1')
    t.eq(
        { many(cluster, 'callrw_many', { { near, 'app.append', { 1, near, 2 } } }) },
        { { 1 }, {} }
    )
end)

t.test('a batch whose caller is cancelled sends no more of its calls', function()
    local cluster = stage.start({ replicasets = { 1, 1 } })
    local bucket = probe.bucket(cluster.a1)
    local function has_waiting_request()
        return cluster.router:exec(function()
            for _, info in pairs(require('fiber').info()) do
                if info.name == 'vshard.request' then
                    return true
                end
            end
            return false
        end)
    end
    cluster:set_writable(cluster.a1, false)
    probe.wait_no_master(cluster.router, cluster.a)
    cluster.router:exec(function(id)
        local calls = { { id, 'app.append', { 1, id, 'cancelled' } } }
        app.caller = require('fiber').new(vshard.router.callrw_many, calls, { timeout = 600 })
        app.caller:set_joinable(true)
    end, bucket)
    t.wait('the batch to wait for a master', has_waiting_request)
    local has_returned = cluster.router:exec(function()
        app.caller:cancel()
        return (app.caller:join())
    end)
    t.eq(has_returned, false)
    t.wait('the wait for a master to end', function()
        return not has_waiting_request()
    end)
    cluster:set_writable(cluster.a1, true)
    local calls = { { bucket, 'app.append', { 1, bucket, 'later' } } }
    t.eq({ many(cluster, 'callrw_many', calls) }, { { 1 }, {} })
end)

t.test('a batch waits for the next master, and is written there once', function()
    local cluster = stage.start({ replicasets = { 2, 1 } })
    local near, far = probe.bucket(cluster.a1), probe.bucket(cluster.b1)
    cluster.a1:exec(function()
        local serve = vshard.storage._call
        vshard.storage._call = function(name, ...)
            if name == 'call_many' then
                box.cfg({ read_only = true })
                while serve('info').is_master do
                    require('fiber').sleep(0.005)
                end
                app.has_batch = true
            end
            return serve(name, ...)
        end
    end)
    local calling = probe.background(function()
        local calls =
            { { near, 'app.append', { 1, near, 1 } }, { far, 'app.append', { 2, far, 1 } } }
        return { many(cluster, 'callrw_many', calls) }
    end)
    t.wait('the former master to get the batch', function()
        return cluster.a1:exec(function()
            return app.has_batch
        end)
    end)
    cluster:switch(cluster.a2)
    t.eq(calling(), { { 1, 1 }, {} })
    t.eq(cluster.a2:call('app.get', 1), { 1 })
end)

for _, kind in ipairs({ 'upstream' }) do
    t.test(('to %s storages a batch goes as single calls'):format(kind), function()
        local cluster = stage.start({ replicasets = { 1, 1 }, kind = { a1 = kind, b1 = 'ours' } })
        check_appends(cluster, 0)
        check_failures(cluster)
        transfers.must_send(cluster.b1, probe.bucket(cluster.b1), cluster.a)
        transfers.must_send(cluster.a1, probe.bucket(cluster.a1), cluster.b)
        check_appends(cluster, 100)
    end)
end
