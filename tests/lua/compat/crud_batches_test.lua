-- crud's batches beside moves and changes of master. CRUD_BATCHES sets the size of the last tests:
-- so many batches on each engine, a move for each 50 of them, and a switchover for each 500.

local probe = require('harness.probe')
local shared = require('harness.shared')
local stage = require('compat.crud_stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local BATCHES = tonumber(os.getenv('CRUD_BATCHES')) or 500

local ids, must, try = stage.ids, stage.must, stage.try

-- The replicaset a begins with the buckets 1 to 15.
local cluster = shared(function()
    return stage.start({ replicasets = { 1, 1 } })
end)

local function empty()
    must(cluster().router, 'truncate', {})
    return cluster()
end

local function failed_ids(errors)
    local rows = {}
    for i, err in ipairs(errors) do
        rows[i] = { err.id }
    end
    return ids(rows)
end

t.test('each kind of batch follows a bucket that has moved, and writes each row once', function()
    local add = { { '+', 'value', 1 } }
    local kinds =
        { 'insert', 'insert_object', 'replace', 'replace_object', 'upsert', 'upsert_object' }
    for moved, kind in ipairs(kinds) do
        local pair, batch = empty(), {}
        stage.move(pair, moved, pair.a, pair.b)
        for id, bucket in ipairs({ 15, moved, 30, moved }) do
            local object = { id = id, bucket_id = bucket, value = 0 }
            local row = kind:find('object') and object or { id, bucket, 0 }
            batch[id] = kind:find('upsert') and { row, add } or row
        end
        local options = { fetch_latest_metadata = true }
        local rows = must(pair.router, kind .. '_many', batch, options)
        if not kind:find('upsert') then
            t.eq(ids(rows), { 1, 2, 3, 4 }, kind)
        end
        t.eq({ ids(pair.a1), ids(pair.b1) }, { { 1 }, { 2, 3, 4 } }, kind)
        t.eq(must(pair.router, 'count', { { '==', 'value', 0 } }, {}), 4, kind)
    end
end)

t.test('an upsert that follows its bucket keeps its own operations, and their order', function()
    local pair = empty()
    must(pair.router, 'insert_many', { { 1, 15, 0 }, { 2, 7, 0 } }, {})
    stage.move(pair, 7, pair.a, pair.b)
    must(pair.router, 'upsert_many', {
        { { 2, 7, 0 }, { { '=', 'value', 20 } } },
        { { 1, 15, 0 }, { { '+', 'value', 1 } } },
        { { 2, 7, 0 }, { { '+', 'value', 2 } } },
    }, {})
    t.eq({ pair.a1:call('app.get', 1), pair.b1:call('app.get', 2) }, { 1, 22 })
end)

t.test('stop_on_error and rollback_on_error hold among the rows that have moved', function()
    for moved, case in pairs({
        [8] = { options = {}, on_b = { 2, 3, 4 }, failed = { 3 } },
        [9] = { options = { stop_on_error = true }, on_b = { 2, 3 }, failed = { 3, 4 } },
        [10] = { options = { rollback_on_error = true }, on_b = { 3 }, failed = { 2, 3, 4 } },
    }) do
        local pair = empty()
        must(pair.router, 'insert', { 3, moved }, {})
        stage.move(pair, moved, pair.a, pair.b)
        local batch = { { 1, 15 }, { 2, moved }, { 3, moved }, { 4, moved } }
        local rows, errors = try(pair.router, 'insert_many', batch, case.options)
        t.eq(failed_ids(errors), case.failed, case.options)
        t.eq(#rows + #errors, #batch)
        t.eq({ ids(pair.a1), ids(pair.b1) }, { { 1 }, case.on_b }, case.options)
    end
end)

t.test('a locked bucket holds back only its own rows, unless an error is to undo all', function()
    local pair = stage.start({ replicasets = { 1, 1 } })
    local resume = transfers.pause(pair, { transfer_seal = true })
    local options = { rollback_on_error = true, timeout = 0.5 }
    pair.router:call('vshard.router._bucket_reset', 1)
    t.eq(try(pair.router, 'insert_many', { { 1, 1 }, { 2, 2 } }, options), nil)
    t.eq(ids(pair.a1), {})

    local waiting = probe.background(function()
        return must(pair.router, 'insert_many', { { 3, 1 }, { 4, 2 } }, {})
    end)
    t.wait('the row whose bucket is free', function()
        return ids(pair.a1)[1] == 4
    end)
    t.ok(resume())
    t.eq(ids(waiting()), { 3, 4 })
    t.eq({ ids(pair.a1), ids(pair.b1) }, { { 4 }, { 3 } })
end)

t.test('a batch names each row whose bucket is not found, and writes the others', function()
    local pair = empty()
    t.ok(pair.a1:call('vshard.storage.bucket_force_drop', 14))
    local batch = { { 1, 14 }, { 2, 15 }, { 3, 14 } }
    local rows, errors = try(pair.router, 'insert_many', batch, { timeout = 1 })
    t.eq({ ids(rows), failed_ids(errors) }, { { 2 }, { 1, 3 } })
    t.contains(errors[1].text, 'WRONG_BUCKET')
end)

t.test('a batch that gets no answer in time is not sent again', function()
    local pair, add = empty(), { { '+', 'value', 10 } }
    must(pair.router, 'insert_many', { { 1, 15, 100 }, { 2, 30, 100 } }, {})
    t.defer(function()
        pair.b1:thaw()
    end)
    pair.b1:freeze()
    local batch = { { { 2, 30, 0 }, add } }
    local _, errors = try(pair.router, 'upsert_many', batch, { timeout = 0.2 })
    pair.b1:thaw()
    t.eq(#errors, 1)
    must(pair.router, 'upsert_many', batch, {})
    t.eq(pair.b1:call('app.get', 2), 120)
end)

t.test('a batch waits for the successor of a dead master, and holds up no other part', function()
    local pair = stage.start({ replicasets = { 2, 2 } })
    -- crud itself waits for the master of the first replicaset, whose schema it reads.
    local first = pair.router:exec(function()
        return (next(vshard.router.routeall()))
    end)
    local alive, dead, buckets = pair.a, pair.b, { 1, 30 }
    if first == pair.b.id then
        alive, dead, buckets = pair.b, pair.a, { 30, 1 }
    end
    dead[1]:kill()
    probe.wait_no_master(pair.router, dead)
    local batch = probe.background(function()
        return try(pair.router, 'insert_many', { { 1, buckets[1] }, { 2, buckets[2] } }, {})
    end)
    t.wait('the part that has a master', function()
        return ids(alive[1])[1] == 1
    end, 10)
    pair:set_writable(dead[2], true)
    local rows, errors = batch()
    t.eq(errors, nil)
    t.eq({ ids(rows), ids(dead[2]) }, { { 1, 2 }, { 2 } })
end)

for _, kind in ipairs({ 'previous', 'upstream' }) do
    t.test(
        ('crud works on a replicaset of the %s vshard beside one of ours'):format(kind),
        function()
            local pair = stage.start({ replicasets = { 1, 1 }, kind = { b1 = kind } })
            t.eq(ids(must(pair.router, 'insert_many', { { 1, 1, 0 }, { 2, 30, 0 } }, {})), { 1, 2 })
            local _, errors = try(pair.router, 'insert_many', { { 2, 30, 0 }, { 3, 30, 0 } }, {})
            t.eq(failed_ids(errors), { 2 })
            must(pair.router, 'update', 2, { { '+', 'value', 1 } }, { bucket_id = 30 })
            local options = { bucket_id = 30, batch_size = 1 }
            t.eq(must(pair.router, 'select', box.NULL, options), { { 2, 30, 1 }, { 3, 30, 0 } })
        end
    )
end

-- Runs on the router. A row that is written twice fails its insert, or has the value 1.
local function start_batches()
    local fiber = require('fiber')
    local run = { begun = 0, ended = 0, allowed = 0, failures = {} }
    local kinds = { 'insert_many', 'upsert_many', 'insert_object_many', 'replace_many' }
    local function write(number)
        local kind, batch = kinds[number % #kinds + 1], {}
        for i = 1, 20 do
            local id = number * 20 + i
            local row = kind:find('object') and { id = id, value = 0 } or { id, box.NULL, 0 }
            batch[i] = kind == 'upsert_many' and { row, { { '+', 'value', 1 } } } or row
        end
        local options = { timeout = 30, rollback_on_error = number % 3 == 0 }
        local rows, errors = app.crud(kind, batch, options)
        if errors or (kind ~= 'upsert_many' and #rows ~= #batch) then
            table.insert(run.failures, errors or rows)
        end
    end
    for _ = 1, 4 do
        fiber.new(function()
            while true do
                if run.begun < run.allowed then
                    run.begun = run.begun + 1
                    write(run.begun)
                    run.ended = run.ended + 1
                else
                    fiber.sleep(0.001)
                end
            end
        end)
    end
    app.run = run
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(engine .. ': batches through moves and switchovers write each row once', function()
        local pair = stage.start({ replicasets = { 2, 2 }, engine = engine })
        local router, moves, switchovers = pair.router, math.ceil(BATCHES / 50), 0
        local function progress(allowed)
            return router:exec(function(most)
                app.run.allowed = most or app.run.allowed
                return app.run.ended, app.run.failures
            end, allowed)
        end
        -- Up to 100 batches run beside the step, and then more up to that total. With no limit, a
        -- slow move would let the buckets grow, and so make the next one slower still.
        local function under_load(least, step)
            progress(progress() + 100)
            step()
            t.wait('the batches', function()
                return progress(least) >= least
            end, 60)
        end
        router:exec(start_batches)
        for move = 1, moves do
            local bucket, is_back = (move - 1) % 15 + 1, math.floor((move - 1) / 15) % 2 == 1
            local from, to = is_back and pair.b or pair.a, is_back and pair.a or pair.b
            under_load(move * 50, function()
                transfers.must_send(transfers.master(from), bucket, to)
                t.eq(transfers.holding(transfers.master(to), bucket)[1], 'active')
                if move % 10 == 5 then
                    switchovers = switchovers + 1
                    local replicaset = pair.replicasets[switchovers % 2 + 1]
                    t.ok(probe.call(router, 'switchover', replicaset.id, probe.PATIENT))
                end
            end)
        end
        progress(0)
        local batches = router:exec(function()
            return app.run.begun
        end)
        t.wait('the last batches', function()
            return progress() == batches
        end, 60)
        t.eq(select(2, progress()), {})
        t.wait('the rows that have left to be deleted', function()
            local total = 0
            for _, replicaset in ipairs(pair.replicasets) do
                total = total + transfers.master(replicaset):call('vshard.storage.buckets_count')
            end
            return total == 30
        end, 60)
        local rows, sum = 0, 0
        for _, replicaset in ipairs(pair.replicasets) do
            local count, ids_sum = transfers.master(replicaset):exec(function()
                local here, total = 0, 0
                if require('fiber').set_max_slice then
                    require('fiber').self():set_max_slice(100)
                end
                for _, bucket in ipairs(vshard.storage.buckets_discovery()) do
                    for _, row in box.space.kv.index.bucket_id:pairs(bucket) do
                        assert(row.value == 0, 'a row was written twice')
                        here, total = here + 1, total + row.id - 20
                    end
                end
                assert(box.space.kv:count() == here, 'a row is outside its bucket')
                return here, total
            end)
            rows, sum = rows + count, sum + ids_sum
        end
        t.eq({ rows, sum }, { batches * 20, batches * 20 * (batches * 20 + 1) / 2 })
        local text = '        %d batches, %d rows, %d moves, %d switchovers'
        print(text:format(batches, rows, moves, switchovers))
    end)
end
