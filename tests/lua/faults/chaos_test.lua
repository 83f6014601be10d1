-- A short run of `make chaos`, and proof that its verdict can be "guilty".

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local Arena = require('chaos.arena')
local history = require('chaos.history')
local probe = require('harness.probe')
local round = require('chaos.round')
local shared = require('harness.shared')
local t = require('harness.test')
local variants = require('chaos.variants')

local function survives(variant, fault_count)
    if variant.lack then
        t.skip(variant.lack)
    end
    local violations, counts = round(1, variant, fault_count, function() end)
    t.eq(violations, {})
    t.ok(counts.acknowledged > 0 and counts.buckets_moved > 0, counts)
    return counts
end

t.test('a fault of each kind during rebalancing loses no write and doubles no bucket', function()
    t.ok(survives(variants.all.memtx, 14).coins_deleted > 0)
end)

for _, name in ipairs({ 'vinyl', 'fixed', 'mvcc', 'elections' }) do
    t.test(('a few faults lose nothing in the variant %s'):format(name), function()
        survives(variants.all[name], 3)
    end)
end

-- A cluster with no faults, the record of its writes, and one of them that `a1` acknowledged.
local quiet = shared(function()
    local arena = Arena.new({ 1, 1 }, variants.all.memtx)
    arena:start_load(1)
    t.wait('some writes', function()
        return arena.cluster.a1:exec(function()
            return box.space.kv:len() > 10
        end)
    end)
    local record = arena:stop_load()
    for _, write in ipairs(record.writes) do
        if write.receipt and write.receipt.replicaset == 'a' then
            return arena, record, write
        end
    end
end)

local function verdict(arena, record)
    record.holdings = arena:holdings()
    return table.concat(history.judge(record), '\n')
end

-- Deletes the rows of a write, and puts them back when the test ends.
local function delete_rows(node, write)
    local rows = node:exec(function(bucket, id)
        local deleted = {}
        for _, row in ipairs(box.space.kv.index.bucket_id:select(bucket)) do
            deleted[#deleted + 1] = row.value == id and box.space.kv:delete(row.id):totable() or nil
        end
        return deleted
    end, write.bucket, write.id)
    t.defer(function()
        node:call('app.put', unpack(rows[1]))
    end)
end

t.test('the checker finds a row that was deleted behind its back', function()
    local arena, record, write = quiet()
    t.eq(verdict(arena, record), '')
    delete_rows(arena.cluster.a1, write)
    t.contains(
        verdict(arena, record),
        ('write %d to bucket %d is lost'):format(write.id, write.bucket)
    )
end)

t.test('the checker finds a lost update, and a deleted row that has come back', function()
    local arena, record, write = quiet()
    local a1, bucket = arena.cluster.a1, write.bucket
    local function change(method, ...)
        a1:exec(function(name, ...)
            box.space.purse[name](box.space.purse, ...)
        end, method, ...)
    end
    local text = ('bucket %d on a adds up to %%d'):format(bucket)
    change('update', bucket, { { '-', 3, 5 } })
    t.contains(verdict(arena, record), text:format(record.bucket_sum - 5))
    change('update', bucket, { { '+', 3, 5 } })
    change('insert', { 1e6, bucket, 7 })
    t.contains(verdict(arena, record), text:format(record.bucket_sum + 7))
    change('replace', { 1e6, record.bucket_count, 7 })
    t.contains(verdict(arena, record), 'a has coins or the account of bucket')
    change('delete', 1e6)
    t.eq(verdict(arena, record), '')
end)

t.test('the checker excuses a lost write only beyond the log that outlived its disk', function()
    local arena, record, write = quiet()
    delete_rows(arena.cluster.a1, write)
    record = table.copy(record)
    record.salvaged = { [write.receipt.disk] = write.receipt.lsn }
    t.contains(verdict(arena, record), 'is lost')
    record.salvaged = { [write.receipt.disk] = write.receipt.lsn - 1 }
    t.eq(verdict(arena, record), '')
end)

t.test('the checker finds a write that ran twice, and a refused one that ran', function()
    local arena, record, write = quiet()
    record = table.deepcopy(record)
    for _, id in ipairs({ 1, 1, 2 }) do
        local args = { id, write.bucket, 0 }
        t.ok(
            probe.call(
                arena.cluster.router,
                'callrw',
                write.bucket,
                'app.record',
                args,
                probe.PATIENT
            )
        )
    end
    table.insert(record.writes, { id = 1, bucket = write.bucket, error = 'other' })
    table.insert(record.writes, { id = 2, bucket = write.bucket, error = 'NON_MASTER' })
    local text = verdict(arena, record)
    t.contains(text, ('write 1 to bucket %d ran 2 times'):format(write.bucket))
    t.contains(text, 'write 2 was refused with NON_MASTER, yet it ran')
end)

t.test('the checker finds a doubled bucket, even after it has gone, and a lost one', function()
    local arena, record, write = quiet()
    local a1, b1, bucket = arena.cluster.a1, arena.cluster.b1, write.bucket
    record = table.deepcopy(record)
    a1:call('vshard.storage.rebalancer_disable')
    t.ok(b1:call('vshard.storage.bucket_force_create', bucket))
    t.contains(verdict(arena, record), ('bucket %d is doubled'):format(bucket))

    local receipt = b1:call('app.record', 3, bucket, 0)
    table.insert(record.writes, { id = 3, bucket = bucket, receipt = receipt })
    t.ok(b1:call('vshard.storage.bucket_force_drop', bucket))
    local text = verdict(arena, record)
    t.contains(text, ('bucket %d took a write on b in generation 0 after one on a'):format(bucket))
    t.contains(text, ('write 3 is on b, which does not have bucket %d'):format(bucket))

    t.ok(a1:call('vshard.storage.bucket_force_drop', bucket))
    t.contains(verdict(arena, record), ('bucket %d is lost'):format(bucket))
end)
