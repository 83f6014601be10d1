-- A large bucket moves while it is written to. FULL_SIZE=1 takes 400,000 rows, and gives each
-- write only the default timeout.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local IS_FULL = os.getenv('FULL_SIZE') ~= nil
local ROWS = IS_FULL and 400000 or 20000

for name, setup in pairs({
    memtx = { engine = 'memtx' },
    vinyl = { engine = 'vinyl' },
    ['memtx with MVCC'] = { engine = 'memtx', is_mvcc = true },
}) do
    t.test(
        ('a bucket on %s moves under mixed writes, and equals their model'):format(name),
        function()
            if setup.is_mvcc and _TARANTOOL:find('^2%.%d%.') then
                t.skip('MVCC is not ready before Tarantool 2.10')
            end
            local config = { rebalancer_mode = 'off', memtx_use_mvcc_engine = setup.is_mvcc }
            local cluster = Cluster.start({ config = config })
            for _, node in ipairs(cluster.nodes) do
                node:exec(function()
                    rawset(_G, 'writers', require('harness.writers'))
                end)
            end
            cluster.a1:call('writers.create_space', setup.engine)
            cluster.b1:call('writers.create_space', setup.engine)
            cluster.a1:call('writers.fill', ROWS)
            cluster:sync()
            cluster.router:call('writers.start', ROWS, 2000, not IS_FULL and 30 or nil)
            t.eq({ transfers.send(cluster.a1, 1, cluster.b) }, { true })
            local run = cluster.router:call('writers.stop')
            t.eq(run.failures, {})
            cluster:sync(cluster.b)
            t.eq(cluster.b1:call('writers.digest'), run.digest)
            t.eq(cluster.b2:call('writers.digest'), run.digest)
            print(
                ('        %.0f writes a second; the slowest took %.3f s'):format(
                    run.rate,
                    run.slowest
                )
            )
        end
    )
end

local function start(options)
    options = options or {}
    options.replicasets, options.config = options.replicasets or { 1, 1 }, options.config or {}
    options.config.rebalancer_mode = options.config.rebalancer_mode or 'off'
    local cluster = Cluster.start(options)
    transfers.fill(cluster.a1, 1, 5000)
    return cluster
end

local function large_transfer(cluster)
    return cluster.router:call('vshard.router.cluster_status').rebalancer.large_transfers[1]
end

local function pause_copy(cluster)
    return transfers.pause(cluster, { transfer_settle = true, transfer_seal = true })
end

local function rows_of(node)
    return node:exec(function()
        return box.space.kv.index.bucket_id:pairs(1):map(box.tuple.totable):totable()
    end)
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(
        ('%s: unreferenced writes, and rows that change their bucket, arrive'):format(engine),
        function()
            local cluster = start({ engine = engine })
            cluster.a1:call('app.put', 7, 2, 'comes in')
            -- The destination has another bucket's row under a key that the source briefly uses.
            cluster.b1:call('app.put', 8, 30, 'theirs')
            local finish = pause_copy(cluster)
            t.eq(transfers.holding(cluster.a1, 1), { 'active', 5000 })
            cluster.a1:exec(function()
                local kv = box.space.kv
                kv:update(1e6 + 1, { { '=', 3, 'changed' } })
                kv:update(1e6 + 2, { { '=', 2, 2 } })
                kv:update(7, { { '=', 2, 1 } })
                kv:delete(1e6 + 3)
                kv:insert({ 8, 1 })
                kv:delete(8)
            end)
            local expected = rows_of(cluster.a1)
            t.wait('the backlog', function()
                local status = large_transfer(cluster)
                t.eq({ status.phase, status.backlog, status.rows }, { 'catching_up', 6, 5000 })
                return true
            end)
            t.eq({ finish() }, { true })
            t.eq(rows_of(cluster.b1), expected)
            t.eq(cluster.b1:call('app.get', 8), 'theirs')
            transfers.wait_holding(cluster.a1, 1, 'absent', 0)
            t.eq(cluster.a1:call('app.get', 1e6 + 2), 'row')
            t.eq(cluster.a1:call('vshard.storage.late_writes'), {})
        end
    )
end

t.test('the lock waits for a transaction that is open, and writes go on meanwhile', function()
    local cluster = start({ engine = 'vinyl' })
    local finish = pause_copy(cluster)
    cluster.a1:exec(function()
        app.go = require('fiber').channel()
        require('fiber').create(function()
            box.begin()
            app.put(1e6 + 1, 1, 'slow')
            app.go:get()
            app.put(1e6 + 2, 1, 'slow')
            box.commit()
        end)
    end)
    local finished = probe.background(finish)
    cluster.a1:call('app.put', 1e6 + 3, 1, 'meanwhile')
    t.wait('a round', function()
        return cluster.b1:call('app.get', 1e6 + 3) == 'meanwhile'
    end)
    t.eq(transfers.holding(cluster.a1, 1), { 'active', 5000 })
    cluster.a1:exec(function()
        app.go:put(true)
    end)
    t.eq({ finished() }, { true })
    for id, value in ipairs({ 'slow', 'slow', 'meanwhile' }) do
        t.eq(cluster.b1:call('app.get', 1e6 + id), value)
    end
end)

for _, has_reference in ipairs({ true, false }) do
    local name = 'a transaction that was open before the copy, with%s a reference, is not missed'
    t.test(name:format(has_reference and '' or 'out'), function()
        local cluster = start({ engine = 'vinyl' })
        cluster.a1:exec(function(takes_reference)
            local fiber = require('fiber')
            fiber.create(function()
                assert(not takes_reference or vshard.storage.bucket_refrw(1))
                box.begin()
                app.put(1e6 + 1, 1, 'early')
                -- A copy that did not wait for this would have passed the row by then.
                local deadline = fiber.clock() + (takes_reference and 3 or 1)
                while not app.has_copied and fiber.clock() < deadline do
                    fiber.sleep(0.01)
                end
                box.commit()
                assert(not takes_reference or vshard.storage.bucket_unrefrw(1))
            end)
        end, has_reference)
        local finish = pause_copy(cluster)
        cluster.a1:exec(function()
            app.has_copied = true
        end)
        t.wait('the commit', function()
            return cluster.a1:call('app.get', 1e6 + 1) == 'early'
        end)
        t.eq({ finish() }, { true })
        t.eq(cluster.b1:call('app.get', 1e6 + 1), 'early')
    end)
end

t.test('a write that waits for its quorum, and is then rolled back, does not arrive', function()
    if _TARANTOOL:find('^2%.%d%.') then
        t.skip('before 2.10, Tarantool cannot mix synchronous and other transactions')
    end
    local cluster = start()
    cluster.a1:exec(function()
        box.space.kv:alter({ is_sync = true })
        box.ctl.promote()
    end)
    local finish = pause_copy(cluster)
    cluster.a1:exec(function()
        box.cfg({ replication_synchro_quorum = 2, replication_synchro_timeout = 0.5 })
        require('fiber').create(function()
            for id = 1, 200 do
                require('fiber').create(pcall, app.put, 1e6 + id, 1, 'unconfirmed')
            end
        end)
        assert(app.get(1e6 + 1) == 'unconfirmed')
    end)
    -- The lock waits behind those writes, and is rolled back with them.
    local is_sent = finish()
    cluster.a1:call('box.cfg', { replication_synchro_quorum = 1 })
    if not is_sent then
        transfers.must_send(cluster.a1, 1, cluster.b)
    end
    t.eq(transfers.wait_one_owner(cluster, 1, 5000), 'b')
    t.eq(transfers.census(cluster), { row = 5000 })
end)

for name, harm in pairs({
    ['a truncation at the source'] = { 'a1', 'box.space.kv:truncate()', 0 },
    ['a truncation at the destination'] = { 'b1', 'box.space.kv:truncate()', 5000 },
    ['a new index'] = {
        'a1',
        "box.space.kv:create_index('more', { parts = { 1, 'unsigned' } })",
        5000,
    },
}) do
    t.test(name .. ' abandons the copy, and the next one is exact', function()
        local cluster = start()
        local finish = pause_copy(cluster)
        cluster[harm[1]]:exec(loadstring(harm[2]))
        t.eq(finish(), nil)
        t.eq(transfers.wait_one_owner(cluster, 1, harm[3]), 'a')
        transfers.must_send(cluster.a1, 1, cluster.b)
        t.eq(transfers.wait_one_owner(cluster, 1, harm[3]), 'b')
    end)
end

t.test('a bucket that is pinned during its copy stays, and stays pinned', function()
    local cluster = start()
    local finish = pause_copy(cluster)
    t.ok(cluster.a1:call('vshard.storage.bucket_pin', 1))
    transfers.refused('BUCKET_IS_PINNED', finish())
    transfers.wait_holding(cluster.b1, 1, 'absent', 0)
    t.eq(transfers.holding(cluster.a1, 1), { 'pinned', 5000 })
end)

local function check_next_is_locked(cluster, reason, rows)
    transfers.wait_holding(cluster.b1, 1, 'absent', 0)
    local finish = pause_copy(cluster)
    t.contains(large_transfer(cluster).locked_because, reason)
    t.eq(transfers.holding(cluster.a1, 1), { 'sending', rows })
    t.eq({ finish() }, { true })
    t.eq(transfers.holding(cluster.b1, 1), { 'active', rows })
end

t.test('past the limit of changed keys the copy is given up, and the next is locked', function()
    local cluster = start()
    for _, node in ipairs({ cluster.a1, cluster.b1 }) do
        node:exec(function()
            local space = box.schema.space.create('named')
            space:create_index('pk', { parts = { 1, 'string' } })
            space:create_index('bucket_id', { parts = { 2, 'unsigned' }, unique = false })
        end)
    end
    local finish = pause_copy(cluster)
    cluster.a1:exec(function()
        for i = 1, 70 do
            box.space.named:delete(('k'):rep(1e6) .. i)
        end
    end)
    transfers.refused('more rows changed', finish())
    check_next_is_locked(cluster, 'writers change it faster', 5000)
end)

t.test('writers that outrun the copy meet the lock, and the log says why', function()
    local cluster = start()
    cluster.a1:exec(function()
        local host, round = require('vshard.storage.host')(), 0
        local read = host.find_rows
        function app.rewrite()
            round = round + 1
            if box.space._bucket:get(1).status == 'active' then
                box.begin()
                for id = 1, 2500 do
                    app.put(1e6 + id, 1, round)
                end
                box.commit()
                app.last = round
            end
        end
        function host.find_rows(index, ids, keys)
            if keys:find(require('msgpack').encode({ 1e6 + 1 }), 1, true) then
                app.rewrite()
            end
            return read(index, ids, keys)
        end
    end)
    local finish = pause_copy(cluster)
    cluster.a1:call('app.rewrite')
    t.eq({ finish() }, { true })
    t.contains(cluster.a1:log(), 'takes no writes for the rest of its transfer')
    transfers.wait_holding(cluster.a1, 1, 'absent', 0)
    local last = cluster.a1:exec(function()
        return app.last
    end)
    t.eq(
        cluster.b1:exec(function(value)
            return box.space.kv
                :pairs()
                :filter(function(row)
                    return row.value == value
                end)
                :length()
        end, last),
        2500
    )
end)

t.test("a destination's trigger that keeps a changed row gets the locked copy", function()
    local cluster = start()
    cluster.b1:exec(function()
        box.space.kv:before_replace(function(old, new)
            local record = box.space._bucket:get(1)
            return not new and record.status == 'receiving' and old or new
        end)
    end)
    local finish = pause_copy(cluster)
    cluster.a1:exec(function()
        box.space.kv:delete(1e6 + 1)
    end)
    transfers.refused('a trigger kept it', finish())
    check_next_is_locked(cluster, 'refused a row', 4999)
end)

for _, kind in ipairs({ 'previous', 'upstream' }) do
    t.test(
        ('a large bucket goes to the %s release and back under the lock'):format(kind),
        function()
            local cluster = start({ kind = { b1 = kind } })
            transfers.must_send(cluster.a1, 1, cluster.b)
            t.eq(transfers.wait_one_owner(cluster, 1, 5000), 'b')
            transfers.must_send(cluster.b1, 1, cluster.a)
            t.eq(transfers.wait_one_owner(cluster, 1, 5000), 'a')
        end
    )
end

t.test('a large vinyl bucket is counted once the status asks about it', function()
    local cluster = start({ engine = 'vinyl' })
    local finish = pause_copy(cluster)
    t.eq(large_transfer(cluster).total_rows, 0)
    t.wait('the count', function()
        return large_transfer(cluster).total_rows == 5000
    end)
    t.eq({ finish() }, { true })
end)

t.test('the byte rate paces the copy itself, and the bucket takes writes meanwhile', function()
    local cluster =
        start({ config = { rebalancer_mode = 'auto', rebalancer_max_bytes_per_second = 1000 } })
    cluster.a.config.weight = 0
    cluster:apply()
    local status = t.wait('the first chunk', function()
        local transfer = large_transfer(cluster)
        return transfer.rows > 0 and transfer
    end)
    t.eq({ status.bucket, status.phase, status.total_rows }, { 1, 'copying', 5000 })
    t.eq(probe.writer(cluster.router, 1), 'a1')
    t.ok(large_transfer(cluster).rows < 5000)
    local file = command.file('cluster.json', require('json').encode(cluster.config))
    t.contains(command.run({ 'status', file }), 'of 5,000 rows copied')
    local metrics = cluster.a1:exec(function()
        return require('vshard.metrics').prometheus()
    end)
    t.ok(metrics:match('\nvshard_storage_transfer_pauses_total%b{} 0\n'), metrics)
    cluster.config.rebalancer_max_bytes_per_second = nil
    cluster:apply()
    transfers.wait_counts(cluster, { a = 0, b = 30 })
end)
