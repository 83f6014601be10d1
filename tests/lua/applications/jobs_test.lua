-- A storage's own fibers take no bucket reference. A move raises no error in them, and each of
-- their writes is on the new owner or is reported as late.

local Cluster = require('harness.cluster')
local fio = require('fio')
local probe = require('harness.probe')
local stage = require('applications.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

-- What a node reports, by row id: the value, or 'deleted'.
local function late_values(node)
    local values = {}
    for _, write in ipairs(node:call('vshard.storage.late_writes')) do
        t.eq({ write.space, write.bucket_id }, { 'kv', write.row[2] })
        values[tonumber(write.row[1])] = write.is_deleted and 'deleted' or write.row[3]
    end
    return values
end

local function has_alert(node)
    return t.show(node:call('vshard.storage.info').alerts):find('LATE_WRITES') ~= nil
end

-- Changes row 1 in a transaction, which the function that is returned commits.
local function begin_write(node)
    local committed = probe.background(function()
        node:exec(function()
            box.begin()
            app.put(1e6 + 1, 1, 'slow')
            app.has_begun = true
            while not app.may_commit do
                require('fiber').sleep(0.005)
            end
            box.commit()
        end)
    end)
    t.wait('the transaction', function()
        return stage.get(node, 'has_begun')
    end)
    return function()
        stage.set(node, 'may_commit', true)
        committed()
    end
end

local function write_each_way(node)
    node:exec(function()
        box.space.kv:update(1e6 + 1, { { '=', 3, 'updated' } })
        box.space.kv:delete(1e6 + 2)
        box.space.kv:insert({ 1e6, 1, 'inserted' })
    end)
end

for _, engine in ipairs({ 'vinyl', 'mvcc' }) do
    t.test(engine .. ': a transaction that is open throughout the copy arrives', function()
        local cluster = stage.start(engine, stage.LARGE)
        local commit = begin_write(cluster.a1)
        local sent = stage.send(cluster)
        t.wait('the last row', function()
            return stage.values(cluster.b1, { stage.LARGE })[1]
        end)
        commit()
        sent()
        t.eq(stage.values(cluster.b1, { 1 }), { 'slow' })
    end)
end

t.test('a transaction that outlasts the wait at the lock is a late write', function()
    local cluster = stage.start('vinyl', 10)
    local commit = begin_write(cluster.a1)
    -- A reader keeps the rows from being collected.
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    stage.send(cluster)()
    commit()
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
    t.eq(late_values(cluster.a1), { [1e6 + 1] = 'slow' })
end)

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(engine .. ": a job's writes to a small bucket under the lock arrive", function()
        local cluster = stage.start(engine, 10)
        stage.during_copy(cluster, function()
            t.eq(transfers.holding(cluster.a1, 1)[1], 'sending')
            write_each_way(cluster.a1)
        end)()
        t.eq(stage.values(cluster.b1, { 0, 1, 2, 3 }), { 'inserted', 'updated', false, 'row' })
    end)

    t.test(engine .. ": a job's writes to a bucket that has left are saved and reported", function()
        local cluster = stage.start(engine, 10)
        t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
        stage.send(cluster)()
        t.eq(
            { cluster.a1:call('vshard.storage.info').late_writes, has_alert(cluster.a1) },
            { nil, false }
        )
        write_each_way(cluster.a1)
        t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
        t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
        t.eq(
            late_values(cluster.a1),
            { [1e6] = 'inserted', [1e6 + 1] = 'updated', [1e6 + 2] = 'deleted' }
        )
        local info = cluster.a1:call('vshard.storage.info').late_writes
        t.eq({ info.saved, info.unsaved, has_alert(cluster.a1) }, { 3, 0, true })
        t.ok(
            fio.unlink(
                info.path:find('^/') and info.path or fio.pathjoin(cluster.a1.dir, info.path)
            )
        )
        t.wait('the alert to go', function()
            return not has_alert(cluster.a1)
        end)
    end)

    t.test(engine .. ": a job's writes while the rows are being collected are reported", function()
        local cluster = stage.start(engine, 10)
        local await, release = stage.hold(cluster.a1, 'bucket_data_gc_txn')
        stage.send(cluster)()
        await()
        write_each_way(cluster.a1)
        release()
        t.eq(transfers.wait_one_owner(cluster, 1, 10), 'b')
        t.eq(
            late_values(cluster.a1),
            { [1e6] = 'inserted', [1e6 + 1] = 'updated', [1e6 + 2] = 'deleted' }
        )
    end)
end

-- Vinyl logs a delete by this index with no primary key.
local function start_with_unique_values()
    local cluster = stage.start('vinyl', 0)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            local space = box.space.kv
            space:create_index('value', { parts = { { 3, 'string', is_nullable = true } } })
        end)
    end
    return cluster
end

t.test('vinyl: a late delete of a row whose late change is saved already is reported', function()
    local cluster = start_with_unique_values()
    cluster.a1:call('app.put', 1, 1, 'early')
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    stage.send(cluster)()
    cluster.a1:call('app.put', 1, 1, 'late')
    -- The collection of any bucket saves the late writes so far.
    transfers.must_send(cluster.a1, 2, cluster.b)
    transfers.wait_holding(cluster.a1, 2, 'absent', 0)
    t.eq(late_values(cluster.a1), { 'late' })
    cluster.a1:exec(function()
        box.space.kv.index.value:delete('late')
    end)
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    t.eq(transfers.wait_one_owner(cluster, 1, 1), 'b')
    t.eq(late_values(cluster.a1), { 'deleted' })
end)

t.test('vinyl: a late delete by a unique value that another row then takes is reported', function()
    local cluster = start_with_unique_values()
    cluster.a1:call('app.put', 1, 1, 'passed on')
    cluster.a1:call('app.put', 2, 1, 'kept')
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    stage.send(cluster)()
    cluster.a1:exec(function()
        box.space.kv.index.value:delete('passed on')
        box.space.kv:insert({ 3, 1, 'passed on' })
        box.space.kv.index.value:delete('kept')
        box.space.kv:insert({ 2, 1, 'kept' })
    end)
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    t.eq(transfers.wait_one_owner(cluster, 1, 2), 'b')
    t.eq(late_values(cluster.a1), { [1] = 'deleted', [2] = 'kept', [3] = 'passed on' })
end)

-- Starts a fiber that goes round the rows that it finds on its instance, and gives each a new
-- value. The function that is returned stops it, and gives its last value for each row, and the
-- statuses that it wrote under.
local function start_job(node)
    local ended = probe.background(function()
        return node:exec(function()
            local written, statuses, last, count = {}, {}, 0, 0
            while not app.is_job_over do
                local row = box.space.kv:select(last, { iterator = 'GT', limit = 1 })[1]
                last, count = row and row.id or 0, count + 1
                local record = row and box.space._bucket:get(row.bucket_id)
                if row and box.space.kv:update(row.id, { { '=', 3, count } }) then
                    written[row.id], statuses[record.status] = count, true
                else
                    require('fiber').sleep(0.001)
                end
            end
            return setmetatable(written, { __serialize = 'map' }), statuses
        end)
    end)
    return function()
        stage.set(node, 'is_job_over', true)
        return ended()
    end
end

local function check_none_is_lost(cluster, written)
    local values = cluster.b1:exec(function()
        local values = setmetatable({}, { __serialize = 'map' })
        for _, row in box.space.kv:pairs() do
            values[row.id] = row.value
        end
        return values
    end)
    local late
    for id, value in pairs(written) do
        if values[id] ~= value then
            late = late or late_values(cluster.a1)
            t.eq(late[id], value, id)
        end
    end
end

t.test('a job that updates rows through a drain of small buckets loses no change', function()
    local cluster = stage.start_paced(200)
    for bucket = 1, 100 do
        transfers.fill(cluster.a1, bucket, 2)
    end
    local stop = start_job(cluster.a1)
    stage.rebalance(cluster, 0, 200)
    local written, statuses = stop()
    t.ok(statuses.sending or statuses.sent or statuses.garbage, statuses)
    check_none_is_lost(cluster, written)
end)

t.test('a job that writes all through the move of a large bucket sees no error', function()
    local cluster = stage.start('memtx', stage.LARGE)
    local stop = start_job(cluster.a1)
    stage.send(cluster)()
    t.eq(transfers.wait_one_owner(cluster, 1, stage.LARGE), 'b')
    local written, statuses = stop()
    t.ok(statuses.sending, statuses)
    check_none_is_lost(cluster, written)
end)

t.test('deleting an absent key on vinyl, and then writing, crashes no new master', function()
    local cluster = Cluster.start({ replicasets = { 2 }, engine = 'vinyl' })
    -- The same fault of Tarantool's can hang an instance.
    cluster.a2.timeout = 30
    -- A replica that is behind takes over until it has caught up.
    local resume = transfers.cut_off(cluster.a2)
    cluster.a1:call('app.put', 1, 1, 'missed')
    cluster:set_writable(cluster.a1, false)
    cluster:set_writable(cluster.a2, true)
    t.wait('a2 to be taking over', function()
        local info = cluster.a2:call('vshard.storage._call', 'info', { extended = true })
        return info.extended.is_taking_over
    end)
    cluster.a2:exec(function()
        for number = 1, 50 do
            box.atomic(function()
                box.space.kv:delete(5e6 + number)
                app.put(1e6 + number, 1, 'written')
            end)
        end
    end)
    resume()
    t.eq(probe.writer(cluster.router, 1), 'a2')
    t.eq(stage.values(cluster.a2, { 1, 50 }), { 'written', 'written' })
end)

t.test('a drain ends while every master deletes expired rows, and loses no other', function()
    local ROWS, LIFETIME = 50000, 600
    local cluster = stage.start_paced(2, 1e6)
    local born_at = require('clock').time()
    for _, node in ipairs(cluster.storages) do
        node:exec(function(rows, lifetime, from)
            local kv, fiber = box.space.kv, require('fiber')
            box.begin()
            for id = 1, box.space._bucket:get(1) and rows or 0 do
                kv:insert({ id, 1, from + id / rows * lifetime })
            end
            box.commit()
            fiber.create(function()
                while true do
                    local row = kv.index.pk:min()
                    if row and row.value < fiber.time() then
                        kv:delete(row.id)
                        local record = box.space._bucket:get(1)
                        app.has_met_copy = app.has_met_copy
                            or record and record.status == 'receiving'
                    else
                        fiber.sleep(0.1)
                    end
                end
            end)
        end, ROWS, LIFETIME, born_at)
    end
    stage.rebalance(cluster, 0, 2)
    t.ok(stage.get(cluster.b1, 'has_met_copy'))
    local missing = cluster.b1:exec(function(rows, lifetime, from)
        local missing, now = 0, require('clock').time()
        for id = 1, rows do
            local is_due = from + id / rows * lifetime < now
            missing = missing + ((is_due or box.space.kv:get(id)) and 0 or 1)
        end
        return missing
    end, ROWS, LIFETIME, born_at)
    t.eq(missing, 0)
end)
