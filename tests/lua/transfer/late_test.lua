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
