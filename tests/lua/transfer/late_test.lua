-- What code with no reference writes to a bucket after its cut is saved and reported.

local Cluster = require('harness.cluster')
local fio = require('fio')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(options)
    options = options or {}
    options.replicasets, options.config = options.replicasets or { 1, 1 }, options.config or {}
    options.config.rebalancer_mode = 'off'
    local cluster = Cluster.start(options)
    transfers.fill(cluster.a1, 1, options.rows or 10)
    cluster:sync()
    return cluster
end

-- A read reference keeps the bucket `sent`.
local function send_and_keep(cluster)
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    transfers.must_send(cluster.a1, 1, cluster.b)
end

local function write_late(node)
    node:exec(function()
        box.space.kv:update(1e6 + 1, { { '=', 3, 'changed' } })
        box.space.kv:delete(1e6 + 2)
        app.put(7, 1, 'added')
        app.put(8, 2, 'of a bucket that stays')
        box.space.kv:delete(8)
    end)
end

local LATE = { [1e6 + 1] = 'changed', [1e6 + 2] = 'row deleted', [7] = 'added' }

local function late_writes(node)
    local found = {}
    for _, late in ipairs(node:call('vshard.storage.late_writes')) do
        t.eq({ late.bucket_id, late.space }, { 1, 'kv' })
        found[late.row[1]] = late.row[3] .. (late.is_deleted and ' deleted' or '')
    end
    return found
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(engine .. ': late writes are saved, and reported until the file is removed', function()
        local cluster = start({ engine = engine })
        send_and_keep(cluster)
        write_late(cluster.a1)
        t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
        t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
        t.eq(late_writes(cluster.a1), LATE)

        cluster.a1:kill()
        cluster:start_storage(cluster.a1, true)
        local info = cluster.a1:call('vshard.storage.info')
        t.eq({ info.late_writes.saved, info.late_writes.unsaved }, { 3, 0 })
        t.contains(t.show(info.alerts), 'LATE_WRITES')
        t.wait('the alert in the status', function()
            local alerts = t.show(cluster.router:call('vshard.router.cluster_status').alerts)
            t.contains(alerts, 'LATE_WRITES')
            t.contains(alerts, '3 rows saved in')
            return true
        end)
        t.ok(fio.unlink(info.late_writes.path))
        t.eq(cluster.a1:call('vshard.storage.info').alerts, {})
    end)
end

t.test('a master that restarts before the collection finds them in its log', function()
    local cluster = start()
    send_and_keep(cluster)
    cluster.a1:exec(function()
        box.space.kv:update(1e6 + 1, { { '=', 3, 'changed' } })
        box.snapshot()
    end)
    write_late(cluster.a1)
    cluster.a1:kill()
    fio.unlink(cluster.a1.dir .. '/vshard_late_writes.msgpack')
    cluster:start_storage(cluster.a1, true)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_writes(cluster.a1), LATE)
end)

t.test('so does a replica that becomes master', function()
    local cluster = start({ replicasets = { 2, 1 } })
    send_and_keep(cluster)
    write_late(cluster.a1)
    cluster:switch(cluster.a2)
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_writes(cluster.a2), LATE)
end)

t.test('where the log no longer has the transfer, every row is saved', function()
    local cluster = start({ config = { checkpoint_count = 1 } })
    send_and_keep(cluster)
    local first = fio.glob(cluster.a1.dir .. '/*.xlog')[1]
    t.wait('the log to be collected', function()
        cluster.a1:call('app.put', 8, 2)
        cluster.a1:call('box.snapshot')
        return not fio.path.exists(first)
    end)
    cluster.a1:kill()
    cluster:start_storage(cluster.a1, true)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(#cluster.a1:call('vshard.storage.late_writes'), 10)
end)

t.test('a write that comes just before its row is deleted is saved too', function()
    local cluster = start()
    cluster.a1:exec(function()
        local host = require('vshard.storage.host')()
        local erase = host.erase_rows
        function host.erase_rows(eraser)
            box.space.kv:update(1e6 + 1, { { '=', 3, 'changed' } })
            return erase(eraser)
        end
    end)
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_writes(cluster.a1), { [1e6 + 1] = 'changed' })
end)

t.test('past the limit of the file, rows are counted and the bucket is collected', function()
    local cluster = start()
    send_and_keep(cluster)
    cluster.a1:exec(function()
        for id = 1, 70 do
            app.put(id, 1, ('x'):rep(1e6))
        end
    end)
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    local late = cluster.a1:call('vshard.storage.info').late_writes
    t.eq({ late.saved, late.unsaved }, { 67, 3 })
end)

t.test('a row with no record is saved before an arriving one takes its key', function()
    local cluster = start()
    cluster.b1:call('app.put', 1e6 + 1, 1, 'stray')
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(cluster.b1:call('app.get', 1e6 + 1), 'row')
    t.eq(late_writes(cluster.b1), { [1e6 + 1] = 'stray' })
end)

t.test('a row with no record does not become a row of the arriving bucket', function()
    local cluster = start()
    cluster.b1:call('app.put', 7, 1, 'stray')
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_writes(cluster.b1), { [7] = 'stray' })
end)

t.test('a write to a bucket that leaves later is not late', function()
    local cluster = start()
    send_and_keep(cluster)
    cluster.a1:call('vshard.storage.garbage_collector_wakeup')
    cluster.a1:call('app.put', 8, 2, 'in time')
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 2))
    transfers.must_send(cluster.a1, 2, cluster.b)
    cluster.a1:exec(function()
        app.put(9, 3, 'of a bucket that stays')
        vshard.storage.bucket_unrefro(1)
        vshard.storage.bucket_unrefro(2)
    end)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(transfers.wait_one_owner(cluster, 2, 1), 'b')
    t.eq(cluster.a1:call('vshard.storage.late_writes'), {})
end)

t.test('a key of an index that has been dropped does not stop the collector', function()
    local cluster = start()
    cluster.a1:exec(function()
        box.space.kv:create_index('extra', { parts = { { 1, 'unsigned' }, { 2, 'unsigned' } } })
    end)
    send_and_keep(cluster)
    cluster.a1:exec(function()
        box.space.kv:update(1e6 + 1, { { '=', 3, 'changed' } })
        box.space.kv.index.extra:delete({ 5, 5 })
        require('fiber').sleep(0.2)
        box.space.kv.index.extra:drop()
        vshard.storage.bucket_unrefro(1)
    end)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_writes(cluster.a1)[1e6 + 1], 'changed')
end)

-- Has `write` run once, just before the collector's first transaction on the space.
local function write_before_erasing(node, write)
    node:exec(function(code)
        local host = require('vshard.storage.host')()
        local erase = host.erase_rows
        function host.erase_rows(eraser)
            host.erase_rows = erase
            loadstring(code)()
            return erase(eraser)
        end
    end, write)
end

local function create_words(cluster)
    for _, node in ipairs({ cluster.a1, cluster.b1 }) do
        node:exec(function()
            local space = box.schema.space.create('words')
            space:create_index('pk', { parts = { { 1, 'string', collation = 'unicode_ci' } } })
            space:create_index('bucket_id', { parts = { 2, 'unsigned' }, unique = false })
        end)
    end
    cluster.a1:exec(function()
        box.space.words:insert({ 'abc', 1, 'row' })
    end)
end

local function late_rows(node)
    local rows = {}
    for _, late in ipairs(node:call('vshard.storage.late_writes')) do
        rows[late.row[1]] = late.row[3] .. (late.is_deleted and ' deleted' or '')
    end
    return rows
end

t.test('a late write is found however it spells its key', function()
    local cluster = start()
    create_words(cluster)
    write_before_erasing(cluster.a1, "box.space.words:update('ABC', { { '=', 3, 'changed' } })")
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_rows(cluster.a1), { abc = 'changed' })
end)

t.test("a job's transaction is not taken for the collector's", function()
    local cluster = start()
    create_words(cluster)
    write_before_erasing(
        cluster.a1,
        [[box.atomic(function()
            box.space.words:delete('abc')
            box.space.words:insert({ 'abc', 1, 'again' })
            box.space.kv:update(1e6 + 1, { { '=', 3, 'changed' } })
        end)]]
    )
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_rows(cluster.a1), { abc = 'again', [1e6 + 1] = 'changed' })
end)

t.test('a read that finds nothing is followed by a wait for the commits', function()
    local cluster = start({ rows = 1 })
    local err = cluster.a1:exec(function()
        -- A log that refuses one write cannot be had on demand, so the wait fails in its place.
        local reader = require('vshard.storage.bucket.rows').open({ 2 })
        return select(
            2,
            pcall(reader.next, reader, function()
                error('rolled back', 0)
            end)
        )
    end)
    t.eq(err, 'rolled back')
end)
