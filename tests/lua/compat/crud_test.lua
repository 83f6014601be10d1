-- The crud package, unmodified, on top of our router and storages.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local ROWS = 200

local function serve_crud(cluster, replicaset)
    replicaset[1]:exec(function()
        local space = box.schema.space.create('people', {
            format = {
                { 'id', 'unsigned' },
                { 'bucket_id', 'unsigned' },
                { 'name', 'string' },
                { 'age', 'unsigned' },
            },
        })
        space:create_index('id')
        space:create_index('bucket_id', { parts = { 'bucket_id' }, unique = false })
        space:create_index('age', { parts = { 'age' }, unique = false })
    end)
    for _, node in ipairs(replicaset) do
        cluster:sync(replicaset)
        node:exec(function()
            require('crud').init_storage({ async = false })
        end)
    end
end

local function start(config)
    t.needs('CRUD_LUA_PATH')
    local cluster = Cluster.start({ replicasets = { 2, 1 }, config = config })
    for _, replicaset in ipairs(cluster.replicasets) do
        serve_crud(cluster, replicaset)
    end
    cluster.router:exec(function()
        rawset(_G, 'crud', require('crud'))
        require('crud').init_router()
    end)
    return cluster
end

local cluster = shared(start)

-- Calls `crud[name]` on the space; the last argument is its options.
local function crud(name, ...)
    select(-1, ...).timeout = 30
    local result, err = cluster().router:call('crud.' .. name, 'people', ...)
    t.eq(err, nil, name)
    return result
end

local function column(rows, field)
    local values = {}
    for i, row in ipairs(rows) do
        values[i] = row[field]
    end
    return values
end

local function range(first, last, step)
    return require('fun').range(first, last, step or 1):totable()
end

local function fill()
    crud('truncate', {})
    local people = {}
    for id = 1, ROWS do
        people[id] = { id = id, name = 'person ' .. id, age = id % 50 }
    end
    t.eq(#crud('insert_object_many', people, {}).rows, ROWS)
end

local function all_ids_in_pages(options)
    local ids, after = {}, nil
    repeat
        options.first, options.after, options.batch_size = 17, after, 5
        local rows = crud('select', box.NULL, options).rows
        for _, row in ipairs(rows) do
            table.insert(ids, row[1])
        end
        after = rows[#rows]
    until after == nil
    return ids
end

t.test('crud inserts, reads, updates and deletes a row in the bucket of its key', function()
    local bucket_id = cluster().router:call('vshard.router.bucket_id_strcrc32', 1)
    local write = { mode = 'write' }
    t.eq(crud('insert', { 1, box.NULL, 'Ada', 36 }, {}).rows, { { 1, bucket_id, 'Ada', 36 } })
    t.eq(crud('update', 1, { { '+', 'age', 1 } }, {}).rows[1][4], 37)
    crud('upsert', { 1, box.NULL, 'Other', 0 }, { { '+', 'age', 1 } }, {})
    t.eq(crud('get', 1, write).rows, { { 1, bucket_id, 'Ada', 38 } })
    t.eq(crud('replace_object', { id = 1, name = 'Grace', age = 85 }, {}).rows[1][3], 'Grace')
    t.eq(#crud('delete', 1, {}).rows, 1)
    t.eq(crud('get', 1, write).rows, {})
end)

local function rows_on(node)
    return node:exec(function()
        return box.space.people:len()
    end)
end

t.test('crud spreads a batch over the replicasets and names the row that failed', function()
    fill()
    local on_a, on_b = rows_on(cluster().a1), rows_on(cluster().b1)
    t.ok(on_a > 0 and on_b > 0 and on_a + on_b == ROWS, { on_a, on_b })

    local batch = { { 5, box.NULL, 'twice', 1 }, { ROWS + 1, box.NULL, 'new', 1 } }
    local result, errors =
        cluster().router:call('crud.insert_many', 'people', batch, { timeout = 30 })
    t.eq(column(result.rows, 1), { ROWS + 1 })
    t.eq(#errors, 1)
    t.contains(errors[1].err, 'Duplicate key')
    t.eq(errors[1].operation_data[1], 5)
    t.eq(#crud('replace_many', batch, {}).rows, 2)
end)

t.test('crud selects in pages, in order, from masters and from replicas', function()
    fill()
    cluster():sync()
    t.eq(all_ids_in_pages({ mode = 'write' }), range(1, ROWS))
    t.eq(all_ids_in_pages({ prefer_replica = true, balance = true }), range(1, ROWS))
    t.eq(column(crud('select', { { '==', 'age', 7 } }, {}).rows, 1), range(7, ROWS, 50))
    t.eq(column(crud('select', { { '==', 'id', 9 } }, {}).rows, 3), { 'person 9' })
    local streamed = cluster().router:exec(function()
        local options = { batch_size = 7, use_tomap = true, timeout = 30 }
        return require('crud')
            .pairs('people', { { '<=', 'id', 40 } }, options)
            :map(function(row)
                return row.id
            end)
            :totable()
    end)
    t.eq(streamed, range(40, 1, -1))
end)

t.test('crud counts rows, finds the borders and sees every storage', function()
    fill()
    t.eq(crud('len', {}), ROWS)
    t.eq(crud('count', { { '>=', 'age', 40 } }, { mode = 'write' }), ROWS / 5)
    t.eq(crud('max', 'age', { mode = 'write' }).rows[1][4], 49)
    local storages = cluster().router:call('crud.storage_info', { timeout = 30 })
    for _, node in ipairs(cluster().storages) do
        t.eq(storages[node.id], { status = 'running', is_master = node.name:endswith('1') })
    end
end)

t.test('crud merges by an index that was altered after its first select', function()
    fill()
    local function alter(parts)
        for _, master in ipairs({ cluster().a1, cluster().b1 }) do
            master:exec(function(new)
                box.space.people.index.age:alter({ parts = new })
            end, parts)
        end
        for _, id in ipairs(range(1, 30)) do
            crud('get', id, { mode = 'write' })
        end
    end
    local function names()
        return column(crud('select', { { '==', 'age', 7 } }, { mode = 'write' }).rows, 3)
    end
    t.eq(names(), { 'person 7', 'person 57', 'person 107', 'person 157' })
    alter({ 'age', 'name' })
    t.defer(function()
        alter({ 'age' })
    end)
    t.eq(names(), { 'person 107', 'person 157', 'person 57', 'person 7' })
end)

t.test('crud follows a switch of the master', function()
    cluster():switch(cluster().a2)
    t.wait('a batch on the new master', function()
        fill()
        return true
    end)
    t.eq(crud('len', {}), ROWS)
end)

t.test('crud loses no row that it wrote while a new replicaset filled up', function()
    fill()
    local router = cluster().router
    serve_crud(cluster(), cluster():add_replicaset(1))
    cluster():apply({ router })
    router:exec(function(id)
        local writer = { written = {} }
        rawset(_G, 'writer', writer)
        writer.fiber = require('fiber').new(function()
            repeat
                id = id + 1
                local row = { id, box.NULL, 'late', 1 }
                assert(require('crud').insert('people', row, { timeout = 30 }))
                table.insert(writer.written, id)
                require('fiber').sleep(0.002)
            until writer.stop
        end)
        writer.fiber:set_joinable(true)
    end, ROWS)
    t.wait('the writer to start', function()
        return crud('len', {}) > ROWS
    end)
    cluster():apply(cluster().storages)
    t.wait('the balance', function()
        for _, node in ipairs({ cluster().a2, cluster().b1, cluster().c1 }) do
            local buckets = node:call('vshard.storage.info').bucket
            t.eq({ buckets.active, buckets.total }, { 10, 10 }, node.name)
        end
        return true
    end, 90)
    local expected = range(1, ROWS)
    for _, id in
        ipairs(router:exec(function()
            local writer = rawget(_G, 'writer')
            writer.stop = true
            assert(writer.fiber:join())
            return writer.written
        end))
    do
        table.insert(expected, id)
    end

    t.ok(cluster().c1:call('_crud.rebalance_safe_mode_status'), 'crud noticed the transfers')
    t.ok(rows_on(cluster().c1) > 0)
    t.eq(all_ids_in_pages({ mode = 'write' }), expected)
    router:call('crud.rebalance.router_cache_clear')
    for id = 1, ROWS do
        t.eq(column(crud('get', id, { mode = 'write' }).rows, 1), { id })
    end
end)

-- crud itself checks no bucket on a storage that has not seen one arrive.
t.test('crud writes no row to a destination that has yet to hear of its bucket', function()
    local pair = start({ rebalancer_mode = 'off' })
    local function insert(id, timeout)
        local options = { bucket_id = 1, timeout = timeout }
        return pair.router:call('crud.insert', 'people', { id, box.NULL, 'Ada', 36 }, options)
    end
    t.ok(insert(1, 30))
    transfers.trap(pair.a2, 1, 'sending', 'before')
    local sending = probe.background(function()
        transfers.must_send(pair.a1, 1, pair.b)
    end)
    transfers.wait_trapped(pair.a2)
    t.eq(pair.b1:call('_crud.rebalance_safe_mode_status'), false)
    local inserted, err = insert(2, 0.5)
    pair.a2:thaw()
    sending()
    t.eq(rows_on(pair.b1), inserted and 2 or 1, 'the rows that were acknowledged')
    t.ok(inserted or err.err:find('TRANSFER_IS_IN_PROGRESS'), err)
end)

t.test('no write of ten writers fails while large buckets go back and forth', function()
    local pair, buckets, size = start({ rebalancer_mode = 'off' }), 2, 10000
    pair.a1:exec(function(count, rows)
        box.atomic(function()
            for id = 1, count * rows do
                box.space.people:insert({ id, id % count + 1, 'filler', 0 })
            end
        end)
    end, buckets, size)
    pair.router:exec(function(count)
        local fiber = require('fiber')
        app.run = { last = 1e6, failures = {}, writers = {} }
        for i = 1, 10 do
            app.run.writers[i] = fiber.new(function()
                while not app.run.is_over do
                    app.run.last = app.run.last + 1
                    local row = { app.run.last, app.run.last % count + 1, 'Ada', 36 }
                    local _, err = require('crud').insert('people', row)
                    app.run.failures[#app.run.failures + 1] = err and tostring(err)
                    fiber.sleep(0.005)
                end
            end)
            app.run.writers[i]:set_joinable(true)
        end
    end, buckets)
    for round = 1, tonumber(os.getenv('ROUNDS')) or 4 do
        local from, to = pair.replicasets[2 - round % 2], pair.replicasets[round % 2 + 1]
        for id = 1, buckets do
            transfers.must_send(from[1], id, to)
        end
    end
    local failures, written = pair.router:exec(function()
        app.run.is_over = true
        for _, writer in ipairs(app.run.writers) do
            assert(writer:join())
        end
        return app.run.failures, app.run.last - 1e6
    end)
    t.eq(failures, {})
    t.wait('each row to be there once', function()
        return rows_on(pair.a1) + rows_on(pair.b1) == buckets * size + written
    end)
end)
