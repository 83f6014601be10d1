-- crud's calls about one key: they follow their bucket, and a write runs at most once.

local probe = require('harness.probe')
local shared = require('harness.shared')
local stage = require('compat.crud_stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local must, try = stage.must, stage.try

local cluster = shared(function()
    return stage.start({ replicasets = { 2, 1 } })
end)

local last_key = 0

-- A new key whose bucket is in the replicaset a, and that bucket.
local function key_in_a(pair)
    while true do
        last_key = last_key + 1
        local bucket = pair.router:call('vshard.router.bucket_id_strcrc32', last_key)
        if transfers.holding(transfers.master(pair.a), bucket)[1] == 'active' then
            return last_key, bucket
        end
    end
end

t.test('a select or a count by key finds the row of a bucket that has moved', function()
    local router = cluster().router
    for _, options in ipairs({ {}, { mode = 'write' }, { prefer_replica = true } }) do
        for _, name in ipairs({ 'select', 'count' }) do
            local key, bucket = key_in_a(cluster())
            local rows = must(router, 'insert', { key, box.NULL, 'here' }, {})
            stage.move(cluster(), bucket, cluster().a, cluster().b)
            local found = must(router, name, { { '==', 'id', key } }, options)
            t.eq(found, name == 'count' and 1 or rows, { name, options })
        end
    end
end)

t.test("pairs over a bucket goes on at the bucket's next owner, and under a new config", function()
    local router, bucket = cluster().router, select(2, key_in_a(cluster()))
    transfers.fill(cluster().a1, bucket, 20)
    router:exec(function(id)
        local options = { bucket_id = id, batch_size = 3, mode = 'write', timeout = 30 }
        local step, param, state =
            require('crud').pairs('kv', { { '==', 'bucket_id', id } }, options):unwrap()
        function app.take(most)
            local ids = {}
            while #ids < most do
                local row
                state, row = step(param, state)
                if state == nil then
                    break
                end
                table.insert(ids, row[1] - id * 1e6)
            end
            return ids
        end
    end, bucket)
    t.eq(router:call('app.take', 4), { 1, 2, 3, 4 })
    stage.move(cluster(), bucket, cluster().a, cluster().b)
    cluster():apply({ router })
    router:call('vshard.router.discovery_set', 'off')
    t.eq(router:call('app.take', 100), require('fun').range(5, 20):totable())
end)

t.test("an application's own route does not narrow the select that follows it", function()
    local router = cluster().router
    must(router, 'replace_many', { { 9001, 15, 'far' }, { 9002, 30, 'far' } }, {})
    local rows = router:exec(function()
        vshard.router.route(15)
        return app.crud('select', { { '==', 'value', 'far' } }, { mode = 'write', timeout = 30 })
    end)
    t.eq(stage.ids(rows), { 9001, 9002 })
end)

t.test('an update whose answer comes too late runs once', function()
    local router, a1, key = cluster().router, cluster().a1, key_in_a(cluster())
    must(router, 'insert', { key, box.NULL, 100 }, {})
    t.defer(function()
        a1:thaw()
    end)
    a1:freeze()
    local result, err = try(router, 'update', key, { { '+', 'value', 10 } }, { timeout = 0.2 })
    a1:thaw()
    t.eq(result, nil)
    t.contains(err:lower(), 'time')
    -- It goes over the same connection, and so runs after whatever was sent before.
    t.eq(must(router, 'update', key, { { '+', 'value', 1 } }, {})[1][3], 111)
end)

t.test('an upsert whose connection breaks after it has run is not sent again', function()
    local router, a1, key = cluster().router, cluster().a1, key_in_a(cluster())
    must(router, 'insert', { key, box.NULL, 100 }, {})
    a1:exec(function()
        local ffi = require('ffi')
        pcall(ffi.cdef, 'int shutdown(int, int);')
        local function cut()
            box.space.kv:on_replace(nil, cut)
            ffi.C.shutdown(box.session.fd(), 2)
        end
        box.space.kv:on_replace(cut)
    end)
    local _, err = try(router, 'upsert', { key, box.NULL, 0 }, { { '+', 'value', 10 } }, {})
    t.ok(err)
    t.eq(must(router, 'get', key, { mode = 'write' })[1][3], 110)
end)

t.test('a read from the master does not wait for a bucket that takes no writes', function()
    local pair = stage.start({ replicasets = { 1, 1 } })
    must(pair.router, 'insert', { 1, 1, 'here' }, {})
    local resume = transfers.pause(pair, { transfer_seal = true })
    t.contains(probe.write_error(pair.router, 1).name, 'TRANSFER_IS_IN_PROGRESS')
    t.eq(#must(pair.router, 'get', 1, { bucket_id = 1, mode = 'write' }), 1)
    t.eq(#must(pair.router, 'select', { { '==', 'id', 1 } }, { bucket_id = 1, mode = 'write' }), 1)
    t.ok(resume())
end)

-- crud keeps its mode in a local space, and changes it only if it is running when a transfer is.
t.test('a master whose crud has missed a transfer serves no bucket that has left', function()
    local pair = stage.start({ replicasets = { 2, 1 } })
    local router = pair.router
    for bucket = 1, 7 do
        must(router, 'insert', { bucket, bucket, 0 }, {})
    end
    for bucket = 1, 7 do
        stage.move(pair, bucket, pair.a, pair.b)
    end
    pair.a2:call('_crud.rebalance_safe_mode_disable')
    pair.a2:kill()
    pair:start_storage(pair.a2)
    stage.serve(pair.a2)
    pair:switch(pair.a2)
    probe.wait_master(router, pair.a2)
    t.eq(pair.a2:call('_crud.rebalance_safe_mode_status'), false)

    local add = { { '+', 'value', 1 } }
    t.eq(must(router, 'get', 1, { bucket_id = 1 }), { { 1, 1, 0 } })
    t.eq(must(router, 'update', 2, add, { bucket_id = 2 }), { { 2, 2, 1 } })
    t.eq(must(router, 'delete', 3, { bucket_id = 3 }), { { 3, 3, 0 } })
    must(router, 'insert', { 14, 4, 0 }, {})
    must(router, 'replace', { 15, 5, 0 }, {})
    must(router, 'upsert', { 16, 6, 0 }, add, {})
    must(router, 'insert_many', { { 17, 7, 0 }, { 18, 8, 0 } }, {})
    t.eq(stage.ids(pair.a2), { 18 })
    t.eq(stage.ids(pair.b1), { 1, 2, 4, 5, 6, 7, 14, 15, 16, 17 })
end)

local three_hundred = shared(function()
    local config = { bucket_count = 300 }
    return stage.start({ replicasets = { 1, 1 }, master = 'fixed', config = config })
end)

local function miscounting_router(name, count)
    local config = table.deepcopy(three_hundred().config)
    config.bucket_count = count
    local router = stage.route(three_hundred():add_router(name .. count, config))
    t.defer(function()
        router:kill()
    end)
    return router
end

local function check_refusal(count, result, err)
    t.eq(result, nil)
    t.contains(t.show(err), ("bucket_count is %d, but the cluster's is 300"):format(count))
end

t.test('crud names a wrong bucket_count, and neither writes nor answers', function()
    for _, count in ipairs({ 200, 400 }) do
        local router = miscounting_router('router', count)
        for key = 1, 10 do
            check_refusal(count, try(router, 'insert', { key, box.NULL }, {}))
            check_refusal(count, try(router, 'insert_many', { { key, box.NULL } }, {}))
            check_refusal(count, try(router, 'get', key, {}))
            check_refusal(count, try(router, 'select', { { '==', 'id', key } }, {}))
            check_refusal(count, try(router, 'count', { { '==', 'id', key } }, {}))
        end
    end
    t.eq({ stage.ids(three_hundred().a1), stage.ids(three_hundred().b1) }, { {}, {} })
end)

t.test('calls made before any storage has answered are refused for a wrong count', function()
    local a1, b1 = three_hundred().a1, three_hundred().b1
    t.defer(function()
        a1:thaw()
        b1:thaw()
    end)
    a1:freeze()
    b1:freeze()
    local router = miscounting_router('early', 200)
    router:exec(function()
        local patient, routed = { timeout = 30 }, vshard.router
        app.early = {}
        for i, run in ipairs({
            function()
                return routed.callrw(1, 'app.put', { 1, 1 }, patient)
            end,
            function()
                return routed.callro(1, 'app.whoami', {}, patient)
            end,
            function()
                local results, errors = routed.callrw_many({ { 1, 'app.put', { 2, 1 } } }, patient)
                return results[1], errors[1]
            end,
            function()
                return app.crud('insert', { 3, 1 }, patient)
            end,
        }) do
            app.early[i] = require('fiber').new(run)
            app.early[i]:set_joinable(true)
        end
    end)
    -- The replicaset that has the highest bucket stays silent.
    a1:thaw()
    router:exec(function()
        app.early[1] = { app.early[1]:join() }
    end)
    b1:thaw()
    for i = 1, 4 do
        local _, result, err = router:exec(function(place)
            local early = app.early[place]
            return unpack(place == 1 and early or { early:join() }, 1, 3)
        end, i)
        check_refusal(200, result, err)
    end
    t.eq(stage.ids(a1), {})
end)
