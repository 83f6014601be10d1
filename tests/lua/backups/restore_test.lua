-- One replicaset is restored from a backup that is older than the rest of the cluster.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local crud = require('compat.crud_stage')
local fio = require('fio')
local probe = require('harness.probe')
local json = require('json')
local process = require('harness.process')
local stage = require('backups.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function routed(router, mode, bucket, name, ...)
    local opts = { timeout = 30 }
    local result, err = router:call('vshard.router.' .. mode, bucket, name, { ... }, opts)
    t.eq(err, nil)
    return result
end

local function map(router, timeout)
    return router:call('vshard.router.map_callrw', 'app.whoami', {}, { timeout = timeout })
end

t.test('only the higher generation serves, and neither moves, until a repair', function()
    local cluster = stage.start({ replicasets = { 1, 2, 1 } })
    local backup, router = stage.back_up(cluster.b1), cluster.router
    probe.wait_discovery(router)
    router:call('vshard.router.discovery_set', 'off')
    stage.move({ 11, 12, 13 }, cluster.b, cluster.a)
    cluster.a1:exec(function()
        app.put(11000001, 11, 'new')
        box.space.kv:delete(11000002)
    end)
    stage.restore(cluster, cluster.b, backup)

    -- The router still has its routes to b.
    t.eq(routed(router, 'callre', 11, 'app.get', 11000001), 'new')
    t.eq(routed(router, 'callrw', 12, 'app.whoami'), 'a1')
    for _, node in ipairs(cluster.b) do
        t.wait('the comparison', function()
            t.eq(stage.read_at(node, 13) == 'served', false)
            return stage.read_at(node, 14) == 'served'
        end)
        t.eq(stage.read_at(node, 13), 'WRONG_BUCKET')
    end
    t.eq(routed(cluster:add_router('new_router'), 'callro', 13, 'app.whoami'), 'a1')
    transfers.refused('newer record', transfers.send(cluster.b1, 11, cluster.c))
    t.wait('the owner to hear of the old copy', function()
        return stage.alerts(cluster.a1).DOUBLED_BUCKETS
    end)
    transfers.refused('claims it too', transfers.send(cluster.a1, 11, cluster.c))
    transfers.refused('newer record', map(router, 1))
    t.contains(stage.alerts(cluster.b1).STALE_BUCKETS, 'withholds 3 buckets')
    command.explains(cluster.config, { 'STALE_BUCKETS: b1 withholds its old copies of 3 buckets' })

    local output, code, file = stage.repair(cluster)
    t.contains(output, ('3 buckets (11-13): keep the copy on %s, and delete'):format(cluster.a.id))
    t.contains(output, 'nothing was changed')
    t.eq(
        { code, fio.path.exists(file), transfers.holding(cluster.b1, 11) },
        { 1, false, { 'active', 3 } }
    )
    output, file = stage.must_repair(cluster)
    t.contains(output, 'Saved 9 rows')
    t.eq(transfers.census(cluster), { row = 88, new = 1 })
    t.ok(map(router, 30))
    stage.move({ 11 }, cluster.a, cluster.b)

    -- A load brings back the deleted row, and overwrites a newer one only if it is told to.
    t.eq(command.json({ 'load', cluster.config, file }), { written = 1, skipped = 8 })
    t.eq(transfers.census(cluster), { row = 89, new = 1 })
    local loaded = command.json({ 'load', cluster.config, file, '--replace', '--buckets', '11' })
    t.eq({ loaded, transfers.census(cluster) }, { { written = 3, skipped = 0 }, { row = 90 } })
    assert(fio.truncate(file, fio.stat(file).size - 1))
    output, code = command.run({ 'load', cluster.config, file })
    t.contains(output, 'cut short')
    t.eq(code, 1)
end)

t.test('with the owner away it serves after a wait, or with the mark not at all', function()
    local cluster = stage.start({ replicasets = { 1, 1 } })
    local backup = stage.back_up(cluster.b1)
    stage.move({ 16 }, cluster.b, cluster.a)
    cluster.a1:kill()
    stage.restore(cluster, cluster.b, backup)
    t.eq(stage.read_at(cluster.b1, 17), 'served')
    t.contains(stage.alerts(cluster.b1).BUCKETS_UNVERIFIED, cluster.a.id)
    command.explains(cluster.config, { 'BUCKETS_UNVERIFIED: b1 has started and serves' })
    cluster:start_storage(cluster.a1, true)
    t.wait('the answer', function()
        return stage.read_at(cluster.b1, 16) == 'WRONG_BUCKET'
    end)
    t.eq(stage.alerts(cluster.b1).BUCKETS_UNVERIFIED, nil)

    cluster.a1:kill()
    stage.restore(cluster, cluster.b, backup, true)
    t.eq(stage.read_at(cluster.b1, 17), 'STORAGE_IS_DISABLED')
    command.explains(cluster.config, { 'RESTORE_PENDING: b1 was restored, and serves nothing' })
    local output, code = stage.repair(cluster, '--yes')
    t.contains(output, 'nothing is repaired without exactly one master in ' .. cluster.a.id)
    t.eq({ code, stage.read_at(cluster.b1, 16) }, { 3, 'STORAGE_IS_DISABLED' })
    cluster:start_storage(cluster.a1, true)
    t.eq(routed(cluster.router, 'callrw', 17, 'app.whoami'), 'b1')
    -- A restart would need the mark for as long as there are old copies.
    t.eq(
        { stage.read_at(cluster.b1, 16), fio.path.exists(stage.mark(cluster.b1)) },
        { 'WRONG_BUCKET', true }
    )
    local file = command.file('cluster.json', json.encode(cluster.config))
    local script = 'echo y | "$0" doctor "$1" --repair --stuck-after 0.1'
    output, code = process.run({ 'sh', '-c', script, command.PATH, file }, { dir = cluster.dir })
    t.contains(output, 'Carry it out?')
    t.eq({ code, #fio.glob(cluster.dir .. '/vshard-saved-*.msgpack') }, { 0, 1 }, output)
    t.wait('the mark to go', function()
        return not fio.path.exists(stage.mark(cluster.b1))
    end)
end)

t.test('a lost and a doubled bucket are alerts and errors, although the counts add up', function()
    local cluster = stage.start({ replicasets = { 1, 1 } })
    cluster.b1:call('vshard.storage.bucket_force_drop', 16)
    cluster.b1:call('vshard.storage.bucket_force_create', 1)
    transfers.fill(cluster.b1, 1, 2, 'twin')
    local output = command.explains(cluster.config, { 'DOUBLED_BUCKETS', 'no owner: 16' })
    t.lacks(output, 'Balanced')
    transfers.refused('some buckets twice', map(cluster.router, 30))
    cluster.config.rebalancer_mode, cluster.b.config.weight = 'auto', 2
    cluster:apply()
    transfers.wait_complaint(cluster.a1, 'some buckets are doubled and others lost')
    t.eq(cluster.a1:call('vshard.storage.buckets_count'), 15)

    local code
    output, code = stage.repair(cluster, '--yes')
    t.contains(output, 'Choose one with --keep 1=REPLICASET')
    t.contains(output, 'begin again with no rows with --create 16')
    t.eq({ code, transfers.holding(cluster.b1, 1) }, { 1, { 'active', 2 } })
    output, code = stage.repair(cluster, '--yes', '--create', '2')
    t.eq({ code, output:match('bucket 2 is not lost') }, { 2, 'bucket 2 is not lost' })
    local _, file = stage.must_repair(cluster, '--keep', '1=' .. cluster.a.id, '--create', '16')
    transfers.wait_counts(cluster, { a = 10, b = 20 })
    t.eq(transfers.census(cluster), { row = 87 })
    t.eq(command.json({ 'load', cluster.config, file }), { written = 3, skipped = 2 })
    t.eq(transfers.census(cluster), { row = 90 })
end)

t.test('after a power cut the cluster serves, and a promotion asks no other replicaset', function()
    local cluster = stage.start({ replicasets = { 2, 1 } })
    stage.move({ 1 }, cluster.a, cluster.b)
    stage.move({ 1, 16 }, cluster.b, cluster.a)
    -- This replica has missed the last move.
    cluster:sync()
    cluster.a2:kill()
    cluster.a.config.replicas[cluster.a2.id] = nil
    cluster:apply()
    stage.move({ 2 }, cluster.a, cluster.b)
    cluster.a.config.replicas[cluster.a2.id] = cluster.a2.config
    cluster:apply()
    cluster.a1:kill()
    cluster.b1:kill()
    Cluster.each(cluster.storages, function(node)
        cluster:start_storage(node, node ~= cluster.a2)
    end)
    command.all_well(cluster.config)
    t.eq(
        { stage.read_at(cluster.a2, 1), stage.read_at(cluster.a2, 2) },
        { 'served', 'WRONG_BUCKET' }
    )
    t.ok(map(cluster.router, 30))
    t.wait('the comparison that a2 began at its start to end', function()
        local info = cluster.a2:call('vshard.storage.info', { with_services = true })
        return info.services.ownership == nil
    end)

    cluster.b1:kill()
    cluster:switch(cluster.a2)
    t.eq(routed(cluster.router, 'callrw', 1, 'app.whoami'), 'a2')
    local info = cluster.a2:call('vshard.storage.info', { with_services = true })
    t.eq({ info.services.ownership, stage.alerts(cluster.a2).BUCKETS_UNVERIFIED }, {})
end)

-- Bucket 1 goes from a to b, and both are backed up when b has a part of its rows.
local function backed_up_in_transfer(options)
    local cluster = stage.start(options)
    transfers.fill(cluster.a1, 1, 1500)
    local resume = transfers.pause(cluster, { transfer_rows = true })
    transfers.wait_holding(cluster.b1, 1, 'receiving', 500)
    return cluster, { a = stage.back_up(cluster.a1), b = stage.back_up(cluster.b1) }, resume
end

t.test('a source that is restored from the middle of a transfer gives the bucket up', function()
    local cluster, backups, resume = backed_up_in_transfer({ replicasets = { 1, 1 } })
    t.ok(resume())
    routed(cluster.router, 'callrw', 1, 'app.put', 1000001, 1, 'new')
    stage.restore(cluster, cluster.a, backups.a, true)
    t.eq(stage.read_at(cluster.a1, 1), 'WRONG_BUCKET')
    t.eq(transfers.wait_one_owner(cluster, 1, 1500), 'b')
    stage.must_repair(cluster)
    t.eq(routed(cluster.router, 'callro', 1, 'app.get', 1000001), 'new')
end)

t.test('half a copy from a backup never becomes active, whatever its source remembers', function()
    local cluster, backups, resume = backed_up_in_transfer({ replicasets = { 1, 1 } })
    -- A reader keeps the source's rows.
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    t.ok(resume())
    local function restore_half()
        stage.restore(cluster, cluster.b, backups.b)
        transfers.wait_complaint(cluster.b1, 'its copy here may lack rows')
        t.eq(transfers.holding(cluster.b1, 1), { 'receiving', 500 })
        command.explains(cluster.config, { 'LOST_BUCKETS: buckets with no owner: 1' })
    end
    local sent = stage.back_up(cluster.a1)
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    transfers.wait_holding(cluster.a1, 1, 'absent', 0)

    restore_half()
    t.contains(stage.repair(cluster, '--yes'), 'may lack rows. Serve that with --keep 1=')
    local _, file = stage.must_repair(cluster, '--create', '1')
    t.eq(command.json({ 'load', cluster.config, file }), { written = 500, skipped = 0 })

    cluster.b1:kill()
    stage.restore(cluster, cluster.a, sent)
    restore_half()
    t.contains(stage.must_repair(cluster), "serve the 'sent' copy on " .. cluster.a.id)
    t.eq(transfers.wait_one_owner(cluster, 1, 1500), 'a')
end)

t.test('crud reads and writes no old copy, on any path', function()
    local cluster = crud.start({ replicasets = { 1, 1 } })
    local router, rows = cluster.router, {}
    for id = 1, 60 do
        rows[id] = { id, box.NULL, 'old' }
    end
    crud.must(router, 'insert_many', rows, {})
    local backup = stage.back_up(cluster.b1)
    local row = cluster.b1:exec(function()
        return box.space.kv.index.pk:min():totable()
    end)
    crud.move(cluster, row[2], cluster.b, cluster.a)
    cluster.a1:call('app.put', row[1], row[2], 'new')
    stage.restore(cluster, cluster.b, backup)
    crud.serve(cluster.b1)
    t.eq(crud.must(router, 'get', row[1], {})[1][3], 'new')
    t.eq(
        { crud.must(router, 'count', box.NULL, { fullscan = true }), crud.must(router, 'len', {}) },
        { 60, 60 }
    )
    crud.must(router, 'replace_many', { { row[1], box.NULL, 'newer' } }, {})
    t.eq(cluster.a1:call('app.get', row[1]), 'newer')
    -- A client that takes no reference, as crud behind upstream's router may.
    local client = require('net.box').connect(cluster.b1.config.uri)
    t.throws('newer record', client.space.kv.replace, client.space.kv, row)
    client:close()
    t.eq(cluster.b1:call('app.get', row[1]), 'old')
end)

for _, kind in ipairs({ 'previous', 'upstream' }) do
    t.test(('the buckets are compared with a master that runs %s too'):format(kind), function()
        local cluster = stage.start({ replicasets = { 1, 1 }, kind = { a1 = kind } })
        local backup = stage.back_up(cluster.b1)
        stage.move({ 16 }, cluster.b, cluster.a)
        stage.restore(cluster, cluster.b, backup, true)
        t.eq(routed(cluster.router, 'callrw', 17, 'app.whoami'), 'b1')
        t.eq(stage.read_at(cluster.b1, 16), 'WRONG_BUCKET')
    end)
end
