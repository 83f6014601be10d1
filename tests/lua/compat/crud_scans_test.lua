-- crud's requests to all replicasets, while buckets move. SCANS sets how many of each kind the
-- last tests make: 1000 takes them through 200 moves and 20 switchovers.

local crud_stage = require('compat.crud_stage')
local probe = require('harness.probe')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local BUCKETS, ROWS = 30, 600
local SCANS = tonumber(os.getenv('SCANS')) or 30

local MODES = { { mode = 'write' }, { mode = 'read' }, { mode = 'read', prefer_replica = true } }

local function serve_crud(cluster, replicaset)
    for _, node in ipairs(replicaset) do
        cluster:sync(replicaset)
        crud_stage.serve(node)
    end
end

local function install_router()
    local crud = require('crud')
    crud.init_router()
    -- Gives the ids of a select's rows, and an error as text.
    function app.crud(name, ...)
        local result, err = crud[name]('kv', ...)
        if type(result) == 'table' then
            result = require('fun').iter(result.rows):map(function(row)
                return row[1]
            end)
            result = result:totable()
        end
        return result, err and tostring(err)
    end
    function app.open(options)
        app.ids, app.step, app.param, app.state = {}, crud.pairs('kv', nil, options)
    end
    -- Reads so many more rows of that loop, or all.
    function app.go_on(count)
        local ok, err = pcall(function()
            for _ = 1, count or math.huge do
                local row
                app.state, row = app.step(app.param, app.state)
                if app.state == nil then
                    return
                end
                table.insert(app.ids, row[1])
            end
        end)
        return app.ids, not ok and tostring(err) or nil
    end
end

-- The rows 1 to ROWS, of which row `id` is in bucket `(id - 1) % BUCKETS + 1`.
local function start(options)
    t.needs('CRUD_LUA_PATH')
    local cluster = stage.start(options)
    for _, replicaset in ipairs(cluster.replicasets) do
        serve_crud(cluster, replicaset)
        replicaset[1]:exec(function(buckets, rows)
            for id = 1, rows do
                if box.space._bucket:get((id - 1) % buckets + 1) then
                    box.space.kv:insert({ id, (id - 1) % buckets + 1, id % 7 })
                end
            end
        end, BUCKETS, ROWS)
    end
    cluster:sync()
    cluster.router:exec(install_router)
    return cluster
end

local function range(first, last, step)
    return require('fun').range(first, last, step or 1):totable()
end

local function with(mode, options)
    options = table.copy(options or {})
    options.timeout, options.mode, options.prefer_replica = 30, mode.mode, mode.prefer_replica
    return options
end

local function ask(cluster, name, ...)
    local result, err = cluster.router:call('app.crud', name, ...)
    t.eq(err, nil, name)
    return result
end

-- Every kind of request gives the rows from `first` to ROWS.
local function check_exact(cluster, first)
    for _, mode in ipairs(MODES) do
        local all = with(mode, { fullscan = true })
        t.eq(ask(cluster, 'len', with(mode)), ROWS - first + 1, mode)
        t.eq(ask(cluster, 'count', nil, all), ROWS - first + 1, mode)
        t.eq(ask(cluster, 'count', { { '<=', 'id', 100 } }, all), 101 - first, mode)
        t.eq(ask(cluster, 'select', nil, all), range(first, ROWS), mode)
        local page = with(mode, { first = 40, after = { 25, 25 }, batch_size = 7 })
        t.eq(ask(cluster, 'select', { { '>', 'id', 10 } }, page), range(26, 65), mode)
        page.first = -40
        t.eq(ask(cluster, 'select', nil, page), range(first, 24), mode)
        local border = { mode = mode.mode, timeout = 30, fields = { 'id' } }
        t.eq(ask(cluster, 'min', 'pk', border), { first }, mode)
        t.eq(ask(cluster, 'max', 'pk', border), { ROWS }, mode)
    end
end

t.test('rows that are on both sides of a transfer are seen once', function()
    local cluster = start()
    check_exact(cluster, 1)
    local finish = transfers.pause(cluster, { transfer_seal = true })
    cluster:sync()
    t.eq(transfers.holding(cluster.b2, 1), { 'receiving', ROWS / BUCKETS })
    check_exact(cluster, 1)
    t.ok(finish())
    check_exact(cluster, 1)
end)

t.test('rows that have been given away and not yet taken are seen once', function()
    local cluster = start()
    local finish = transfers.pause(cluster, { transfer_activate = true })
    cluster:sync()
    t.eq(transfers.holding(cluster.a2, 1)[1], 'sent')
    check_exact(cluster, 1)
    t.ok(finish())
end)

t.test("a bucket's old rows do not stand in for its new owner's", function()
    local cluster = start()
    check_exact(cluster, 1)
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    transfers.must_send(cluster.a1, 1, cluster.b)
    cluster.b1:exec(function()
        box.space.kv:delete(1)
    end)
    cluster:sync()
    t.eq(transfers.holding(cluster.a1, 1), { 'sent', ROWS / BUCKETS })
    check_exact(cluster, 2)
end)

t.test('a bucket too large to count at once is left out of len', function()
    local cluster = start({ replicasets = { 1, 1 } })
    transfers.fill(cluster.a1, 1, 12000)
    local finish = transfers.pause(cluster, { transfer_seal = true })
    t.eq(ask(cluster, 'len', { timeout = 30 }), ROWS + 12000)
    t.ok(finish())
end)

t.test('a paused loop gets every row after a new replicaset has taken its share', function()
    local cluster = start()
    cluster.router:call('app.open', { batch_size = 10, timeout = 30 })
    cluster.router:call('app.go_on', 50)
    serve_crud(cluster, cluster:add_replicaset(1))
    cluster:apply()
    for bucket = 11, 20 do
        transfers.must_send(bucket <= 15 and cluster.a1 or cluster.b1, bucket, cluster.c)
    end
    t.eq({ cluster.router:call('app.go_on') }, { range(1, ROWS) })
end)

t.test('a paused loop goes on after its master has died', function()
    local cluster = start()
    cluster.router:call('app.open', { batch_size = 10, timeout = 30, mode = 'write' })
    cluster.router:call('app.go_on', 50)
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    t.eq({ cluster.router:call('app.go_on') }, { range(1, ROWS) })
end)

-- Pauses a loop on the replicas, and has bucket 1 leave under it.
local function pause_and_move()
    local cluster = start()
    cluster.router:call('app.open', { batch_size = 10, timeout = 30, prefer_replica = true })
    cluster.router:call('app.go_on', 50)
    transfers.must_send(cluster.a1, 1, cluster.b)
    return cluster
end

t.test('a paused loop gives way to a map-reduce call, and then fails', function()
    local cluster = pause_and_move()
    t.ok(probe.call(cluster.router, 'map_callrw', 'app.count', {}, { timeout = 20 }))
    cluster:sync()
    local ids, err = cluster.router:call('app.go_on')
    t.contains(err, 'VIEW_IS_LOST')
    t.eq(ids, range(1, #ids))
end)

t.test('a paused loop gives way to a bucket that comes back, and reads its new rows', function()
    local cluster = pause_and_move()
    transfers.must_send(cluster.b1, 1, cluster.a)
    t.eq({ cluster.router:call('app.go_on') }, { range(1, ROWS) })
end)

t.test('a scan whose first rows fit in one page keeps no bucket that leaves', function()
    local cluster = start({ replicasets = { 1, 1 } })
    t.eq(ask(cluster, 'select', nil, { first = 10, timeout = 30 }), range(1, 10))
    local backwards = { first = -5, after = { 25, 25 }, batch_size = 7, timeout = 30 }
    t.eq(ask(cluster, 'select', nil, backwards), range(20, 24))
    cluster.router:call('app.open', { first = 12, timeout = 30 })
    t.eq({ cluster.router:call('app.go_on') }, { range(1, 12) })
    transfers.must_send(cluster.a1, 1, cluster.b)
    transfers.wait_holding(cluster.a1, 1, 'absent', 0)
    local two_pages = { first = 11, batch_size = 10, timeout = 30 }
    t.eq(ask(cluster, 'select', { { '>', 'id', 1 } }, two_pages), range(2, 12))
end)

t.test('the same conditions mean what the schema says now', function()
    local cluster = start({ replicasets = { 1, 1 } })
    local conditions, all = { { '>', 'value', 6 } }, { timeout = 30, fullscan = true }
    local function name_fields(...)
        for _, node in ipairs(cluster.storages) do
            node:exec(function(third, fourth)
                local format = box.space.kv:format()
                format[3] = { third, 'unsigned', is_nullable = true }
                format[4] = { fourth, 'unsigned', is_nullable = true }
                box.space.kv:format(format)
            end, ...)
        end
    end
    cluster.a1:exec(function()
        box.space.kv:replace({ 1, 1, 0, 100 })
    end)
    name_fields('value', 'other')
    t.eq(ask(cluster, 'count', conditions, all), 0)
    name_fields('other', 'value')
    t.eq(ask(cluster, 'count', conditions, all), 1)
end)

t.test('a router that lacks a replicaset gets an error that names it', function()
    local cluster = start({ replicasets = { 1, 1 } })
    t.eq(ask(cluster, 'len', {}), ROWS)
    serve_crud(cluster, cluster:add_replicaset(1))
    cluster:apply(cluster.storages)
    transfers.must_send(cluster.a1, 1, cluster.c)
    transfers.wait_holding(cluster.a1, 1, 'absent', 0)
    local options = { timeout = 30, fullscan = true }
    for _, request in ipairs({ { 'len', { timeout = 30 } }, { 'select', box.NULL, options } }) do
        local result, err = cluster.router:call('app.crud', unpack(request))
        t.eq(result, nil)
        t.contains(err, 'lacks replicaset ' .. cluster.c.id)
    end
    cluster:apply()
    t.eq(ask(cluster, 'len', { timeout = 30 }), ROWS)
end)

t.test('at rest a scan makes one request to each replicaset, and sees stray rows', function()
    local cluster = start()
    cluster.a1:exec(function()
        box.space.kv:insert({ 1e6, 999 })
    end)
    cluster:sync()
    local balanced = { timeout = 30, fullscan = true, balance = true }
    ask(cluster, 'count', nil, balanced)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            local serve = vshard.storage._call
            app.requests = 0
            function vshard.storage._call(name, ...)
                app.requests = app.requests + (name:startswith('view_') and 1 or 0)
                return serve(name, ...)
            end
        end)
    end
    for _ = 1, 4 do
        t.eq(ask(cluster, 'count', nil, balanced), ROWS + 1)
    end
    for _, node in ipairs(cluster.storages) do
        local requests = node:exec(function()
            return app.requests
        end)
        t.eq(requests, 2, node.name)
    end
    t.eq(probe.alert(cluster.router, 'CRUD_UNGUARDED'), nil)
end)

t.test('a scan reads with the rights of its caller', function()
    local cluster = start({ replicasets = { 1, 1 } })
    t.eq(ask(cluster, 'len', {}), ROWS)
    for _, node in ipairs(cluster.nodes) do
        node:exec(function()
            if type(box.cfg) == 'function' then
                box.cfg({ feedback_enabled = false })
            end
            box.schema.user.create('stranger')
        end)
    end
    local rows, err = cluster.router:exec(function()
        return box.session.su('stranger', app.crud, 'min')
    end)
    t.eq(rows, nil)
    t.contains(err, "Read access to space 'kv' is denied")
end)

for _, kind in ipairs({ 'upstream', 'previous' }) do
    t.test(
        ('beside a storage of kind %s, scans work and an alert is raised'):format(kind),
        function()
            local cluster = start({ replicasets = { 1, 1 }, kind = { b1 = kind } })
            check_exact(cluster, 1)
            t.contains(probe.alert(cluster.router, 'CRUD_UNGUARDED'), 'b1')
        end
    )
end

for _, name in ipairs({ 'router', 'b1' }) do
    t.test(('with another crud on %s, scans work and an alert is raised'):format(name), function()
        local cluster = start({ replicasets = { 1, 1 } })
        cluster[name]:exec(function()
            package.loaded['crud.version'] = '2.0.0'
        end)
        check_exact(cluster, 1)
        t.contains(probe.alert(cluster.router, 'CRUD_UNGUARDED'), '1.7')
    end)
end

local function start_load(modes, buckets, rows, has_len)
    local fiber = require('fiber')
    local load = { made = {}, wrong = {}, fibers = {} }
    local function repeat_job(kind, expected, job)
        load.made[kind] = 0
        local worker = fiber.new(function()
            while not load.is_over do
                local turn = load.made[kind]
                local options = table.copy(modes[turn % #modes + 1])
                options.timeout = 30
                local ok, result, err = pcall(job, options, turn)
                if not ok or result ~= expected then
                    table.insert(load.wrong, { kind, tostring(result), tostring(err) })
                end
                load.made[kind] = turn + 1
                fiber.sleep(0.005)
            end
        end)
        worker:set_joinable(true)
        table.insert(load.fibers, worker)
    end
    repeat_job('count', rows, function(options)
        options.fullscan, options.yield_every = true, 100
        return app.crud('count', nil, options)
    end)
    if has_len then
        repeat_job('len', rows, function(options)
            return app.crud('len', options)
        end)
    end
    repeat_job('pairs', rows, function(options)
        local last = 0
        for _, row in require('crud').pairs('kv', nil, options) do
            last = row[1] == last + 1 and row[1] or error(('%d follows %d'):format(row[1], last))
        end
        return last
    end)
    repeat_job('write', true, function(_, turn)
        local id, bucket = turn % rows + 1, turn % buckets + 1
        return vshard.router.callrw(bucket, 'app.put', { id, bucket, turn }, { timeout = 30 })
    end)
    app.load = load
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(('scans of %s are exact through moves and switchovers'):format(engine), function()
        local cluster = start({ engine = engine })
        local router, moves = cluster.router, math.max(SCANS / 5, 20)
        router:exec(start_load, MODES, BUCKETS, ROWS, engine == 'memtx')
        for move = 1, moves do
            local bucket = (move * 7) % BUCKETS + 1
            local from, to = cluster.a, cluster.b
            if transfers.holding(transfers.master(to), bucket)[1] == 'active' then
                from, to = to, from
            end
            transfers.must_send(transfers.master(from), bucket, to)
            if move % 10 == 0 then
                t.wait('a switchover', function()
                    return probe.call(router, 'switchover', from.id, probe.PATIENT)
                end)
            end
            t.wait('more scans', function()
                return router:exec(function(least)
                    return require('fun').iter(app.load.made):all(function(_, made)
                        return made >= least
                    end)
                end, SCANS * move / moves)
            end, 60)
        end
        local made, wrong = router:exec(function()
            app.load.is_over = true
            for _, worker in ipairs(app.load.fibers) do
                assert(worker:join())
            end
            return app.load.made, app.load.wrong
        end)
        print(('        %d moves, %d wrong of %s'):format(moves, #wrong, t.show(made)))
        t.eq({ unpack(wrong, 1, math.min(#wrong, 3)) }, {})
    end)
end
