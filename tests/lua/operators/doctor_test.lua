-- `vshard doctor` on a cluster that is damaged by hand.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local shared = require('harness.shared')
local t = require('harness.test')

-- More buckets than one answer lists.
local running = shared(function()
    local config = { bucket_count = 2500, rebalancer_mode = 'off' }
    return Cluster.start({ replicasets = { 1, 1 }, config = config })
end)

local function doctor(cluster)
    return command.json({ 'doctor', cluster.config, '--stuck-after', '0.05' })
end

local function last_bucket(node)
    return node:exec(function()
        return box.space._bucket.index.pk:max().id
    end)
end

t.test('a sound cluster has no problem', function()
    local output, code = command.run({ 'doctor', running().config })
    t.eq({ output, code }, { '2500 buckets on 2 replicasets: no problem.\n', 0 })
end)

t.test('doubled and lost buckets are named, and the doctor writes nothing', function()
    local cluster = running()
    local doubled, lost = last_bucket(cluster.a1), last_bucket(cluster.b1)
    cluster.b1:call('vshard.storage.bucket_force_create', doubled)
    cluster.b1:call('vshard.storage.bucket_force_drop', lost)
    local function lsn()
        return box.info.lsn
    end
    local before = { cluster.a1:exec(lsn), cluster.b1:exec(lsn) }
    local result, code = doctor(cluster)
    t.eq(result.findings.doubled, { [tostring(doubled)] = { cluster.a.id, cluster.b.id } })
    t.eq(result.findings.lost, { lost })
    t.eq({ command.alert_names(result), code }, { { 'DOUBLED_BUCKETS', 'LOST_BUCKETS' }, 1 })
    t.eq({ cluster.a1:exec(lsn), cluster.b1:exec(lsn) }, before)

    cluster.b1:call('vshard.storage.bucket_force_drop', doubled)
    cluster.b1:call('vshard.storage.bucket_delete_garbage', doubled)
    cluster.b1:call('vshard.storage.bucket_force_create', lost)
    t.eq(select(2, doctor(cluster)), 0)
end)

t.test('rows of a bucket that is owned elsewhere, or of none, are counted in any space', function()
    local cluster = running()
    local own, foreign = last_bucket(cluster.a1), last_bucket(cluster.b1)
    cluster.a1:exec(function(own_bucket, foreign_bucket)
        app.put(1, own_bucket)
        app.put(2, foreign_bucket)
        app.put(3, foreign_bucket)
        local loose = box.schema.space.create('loose', { engine = 'vinyl' })
        loose:create_index('pk')
        local parts = { { 2, 'number', is_nullable = true }, { 1, 'unsigned' } }
        loose:create_index('bucket_id', { parts = parts, unique = false })
        for id, bucket in ipairs({ box.NULL, -1, own_bucket, 1.5 }) do
            loose:insert({ id, bucket })
        end
    end, own, foreign)
    t.defer(function()
        cluster.a1:exec(function()
            box.space.kv:truncate()
            box.space.loose:drop()
        end)
    end)
    local result, code = doctor(cluster)
    t.eq(result.findings.stray_rows, {
        [cluster.a.id] = {
            { space = 'kv', bucket = tostring(foreign), rows = 2 },
            { space = 'loose', bucket = 'null', rows = 1 },
            { space = 'loose', bucket = '-1', rows = 1 },
            { space = 'loose', bucket = '1.5', rows = 1 },
        },
    })
    t.contains(result.alerts[1].message, ("2 rows of bucket %d in 'kv'"):format(foreign))
    t.eq(code, 1)
end)

t.test('a sent bucket that a reader keeps from being cleared is a stuck transfer', function()
    local cluster = running()
    local bucket = last_bucket(cluster.a1)
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', bucket))
    t.ok(cluster.a1:call('vshard.storage.bucket_send', bucket, cluster.b.id, { timeout = 10 }))
    local result, code = doctor(cluster)
    local stuck = { bucket = bucket, status = 'sent', peer = cluster.b.id }
    t.eq({ result.findings.stuck, code }, { { [cluster.a.id] = { stuck } }, 1 })
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', bucket))
    t.wait('the bucket to be cleared', function()
        return select(2, doctor(cluster)) == 0
    end)
end)

t.test('the buckets of a dead master are not checked, and not called lost', function()
    local cluster = running()
    cluster.b1:kill()
    local result, code = doctor(cluster)
    t.eq({ result.alerts, code }, { {}, 3 })
    t.contains(result.not_checked[1], cluster.b.id .. ': no master')
end)
