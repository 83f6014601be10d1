-- Backups of single replicasets, taken and restored as someone with no runbook would.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local fio = require('fio')
local t = require('harness.test')
local transfers = require('harness.transfers')

local stage = {}

-- Takes the options of `Cluster.start`. Buckets move only by hand, and each has three rows.
function stage.start(options)
    options.config = options.config or {}
    options.config.rebalancer_mode = options.config.rebalancer_mode or 'off'
    local cluster = Cluster.start(options)
    transfers.fill_all(cluster, 3)
    return cluster
end

-- A copy of a new snapshot, which lasts as long as the cluster.
function stage.back_up(node)
    local name = node:exec(function()
        box.snapshot()
        local checkpoints = box.info.gc().checkpoints
        return ('%020d.snap'):format(checkpoints[#checkpoints].signature)
    end)
    local dir = ('%s.backup.%s'):format(node.dir, name)
    assert(fio.mktree(dir))
    assert(fio.copyfile(node.dir .. '/' .. name, dir))
    return dir
end

function stage.mark(node)
    return node.dir .. '/vshard_restored'
end

-- Gives the first instance the backup, and has the others join it with no data.
function stage.restore(cluster, replicaset, backup, is_marked)
    for _, node in ipairs(replicaset) do
        node:kill()
        assert(fio.rename(node.dir, ('%s.lost.%d'):format(node.dir, node.pid)))
        assert(fio.mktree(node.dir))
        if is_marked then
            assert(io.open(stage.mark(node), 'w')):close()
        end
    end
    assert(fio.copytree(backup, replicaset[1].dir))
    Cluster.each(replicaset, function(node)
        cluster:start_storage(node, node == replicaset[1])
    end)
end

-- Moves buckets, and waits until nothing of them is left behind.
function stage.move(buckets, from, to)
    for _, bucket in ipairs(buckets) do
        transfers.must_send(from[1], bucket, to)
    end
    for _, bucket in ipairs(buckets) do
        transfers.wait_holding(from[1], bucket, 'absent', 0)
    end
end

-- The name of the error with which a storage refuses to read the bucket, or 'served'.
function stage.read_at(node, bucket)
    return node:exec(function(id)
        local has_returned, ok, err = pcall(vshard.storage.call, id, 'read', 'app.whoami', {})
        return not has_returned and ok.name or ok and 'served' or err.name
    end, bucket)
end

function stage.alerts(node)
    local names = {}
    for _, alert in ipairs(node:call('vshard.storage.info').alerts) do
        names[alert[1]] = alert[2]
    end
    return names
end

-- Runs `doctor --repair`. Returns its output, its exit code and the file of the saved rows.
function stage.repair(cluster, ...)
    cluster.repairs = (cluster.repairs or 0) + 1
    local file = ('%s/saved%d.msgpack'):format(cluster.dir, cluster.repairs)
    local output, code = command.run({
        'doctor',
        cluster.config,
        '--stuck-after',
        '0.1',
        '--repair',
        '--save',
        file,
        ...,
    })
    return output, code, file
end

-- The same with `--yes`, where the cluster must be well afterwards.
function stage.must_repair(cluster, ...)
    local output, code, file = stage.repair(cluster, '--yes', ...)
    t.eq(code, 0, output)
    t.wait('a clean status', function()
        local names = command.alert_names((command.json({ 'status', cluster.config })))
        -- With the rebalancer off, it is an alert that the buckets are uneven.
        return #names == 0 or #names == 1 and names[1] == 'NO_REBALANCER', names
    end)
    return output, file
end

return stage
