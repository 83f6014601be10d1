-- `vshard bootstrap` and `vshard snapshot`.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local fio = require('fio')
local json = require('json')
local process = require('harness.process')
local stage = require('backups.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function copy_files(part, to)
    for _, engine in ipairs({ part.memtx, part.vinyl }) do
        for _, name in ipairs(engine.files) do
            assert(fio.mktree(fio.dirname(to .. '/' .. name)))
            assert(fio.copyfile(engine.directory .. '/' .. name, to .. '/' .. name))
        end
    end
    return to
end

local function is_keeping_files(node)
    return node:exec(function()
        return require('json').encode(box.info.gc().checkpoints):find('backup') ~= nil
    end)
end

t.test('a bootstrap needs no router, the config that the masters have, and no buckets', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, bootstrap = false })
    local partial = table.deepcopy(cluster.config)
    partial.sharding[cluster.b.id] = nil
    local output, code = command.run({ 'bootstrap', partial })
    t.contains(output, 'the config on a1 has other replicasets')
    t.eq({ code, cluster.a1:call('vshard.storage.buckets_count') }, { 1, 0 })
    t.eq(
        { command.run({ 'bootstrap', cluster.config }) },
        { 'Created 30 buckets on 2 replicasets.\n', 0 }
    )
    command.all_well(cluster.config)
    t.eq(
        { command.json({ 'bootstrap', cluster.config }) },
        { { is_created = false, bucket_count = 30 }, 1 }
    )
    t.eq(select(2, command.run({ 'bootstrap', cluster.config, '--if-not-bootstrapped' })), 0)
    cluster.b1:kill()
    output, code = command.run({ 'bootstrap', cluster.config, '--timeout', '0.3' })
    t.contains(output, cluster.b.id .. ' does not have exactly one master')
    t.eq(code, 3)
end)

t.test('snapshots from a rebalancing under writes have each bucket and each row once', function()
    local config =
        { bucket_count = 200, rebalancer_mode = 'auto', rebalancer_max_bytes_per_second = 2000 }
    local cluster = stage.start({ replicasets = { 1, 1 }, engine = 'vinyl', config = config })
    -- One master is slow, so that a bucket would have time to move between the two snapshots.
    cluster.b1:exec(function()
        local snapshot = box.snapshot
        function box.snapshot() -- luacheck: ignore
            require('fiber').sleep(0.7)
            return snapshot()
        end
    end)
    cluster.a.config.weight = 0
    cluster:apply()
    transfers.start_writes(cluster)
    local path = cluster.dir .. '/manifest.json'
    t.wait('the first moves', function()
        return cluster.b1:call('vshard.storage.buckets_count') > 102
    end)
    local written = cluster.router:exec(function()
        -- The four writers may each have one write under way.
        local id = app.writes.last + 1e9
        assert(vshard.router.callrw(1, 'app.insert', { id, 1, 'last' }, { timeout = 30 }))
        return app.writes.last
    end)
    local output, code = command.run({ 'snapshot', cluster.config, '--manifest', path })
    t.eq(code, 0, output)
    t.contains(output, 'not one point in time')
    local parts = json.decode(assert(io.open(path)):read('*a')).replicasets
    local left = parts[cluster.a.id].buckets
    t.ok(0 < left and left < 100, left)
    t.wait('the moves to go on', function()
        return cluster.a1:call('vshard.storage.info').bucket.active < left
    end)
    t.eq(
        cluster.router:exec(function()
            app.writes.is_over = true
            return app.writes.failures
        end),
        {}
    )
    t.contains(command.run({ 'snapshot', cluster.config, '--manifest', path }), 'File exists')

    local backups = {}
    for _, replicaset in ipairs(cluster.replicasets) do
        backups[replicaset] = copy_files(parts[replicaset.id], replicaset[1].dir .. '.backup')
        replicaset[1]:kill()
    end
    cluster.router:kill()
    cluster.config.rebalancer_mode = 'off'
    for replicaset, backup in pairs(backups) do
        stage.restore(cluster, replicaset, backup, true)
    end
    transfers.wait_counts(cluster, { a = left, b = 200 - left })
    local rows = transfers.census(cluster)
    t.eq({ rows.row, rows.last, rows.written >= written - 4 }, { 600, 1, true })
    t.eq(select(2, command.run({ 'doctor', cluster.config })), 0)
end)

t.test('moves go on when the command dies, and snapshots that do not fit are refused', function()
    local cluster = stage.start({ replicasets = { 1, 1 } })
    cluster.b1:exec(function()
        app.snapshot = box.snapshot
        function box.snapshot() -- luacheck: ignore
            app.is_called, box.snapshot = true, app.snapshot -- luacheck: ignore
            require('fiber').sleep(3600)
        end
    end)
    local file, path =
        command.file('cluster.json', json.encode(cluster.config)), cluster.dir .. '/m.json'
    local handle = process.spawn({ command.PATH, 'snapshot', file, '--manifest', path }, '.', '')
    t.defer(function()
        handle:close()
    end)
    t.wait('the snapshot to begin', function()
        return cluster.b1:exec(function()
            return app.is_called
        end)
    end)
    transfers.refused(
        'holding the moves',
        transfers.send(cluster.a1, 1, cluster.b, { timeout = 0.1 })
    )
    t.ok(cluster.router:call('vshard.router.callrw', 1, 'app.put', { 1, 1 }, { timeout = 30 }))
    handle:kill()
    -- Sooner than the hold would run out by itself.
    t.ok(transfers.send(cluster.a1, 1, cluster.b, { timeout = 4 }))

    cluster.b1:call('vshard.storage.bucket_force_drop', 20)
    local output, code = command.run({ 'snapshot', file, '--manifest', path, '--keep', '0.2' })
    t.contains(output, 'do not fit together (buckets in none: 20)')
    t.eq({ code, fio.path.exists(path) }, { 1, false })
    t.wait('the files to be let go', function()
        return not is_keeping_files(cluster.a1)
    end)
    cluster.a1:call('box.backup.start')
    t.contains(
        command.run({ 'snapshot', file, '--manifest', path }),
        'another backup is in progress'
    )
    t.ok(is_keeping_files(cluster.a1))
end)
