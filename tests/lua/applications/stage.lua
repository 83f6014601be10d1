-- Sets the scene for application code beside a move, through the public API alone.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local schemas = require('harness.schemas')
local t = require('harness.test')
local transfers = require('harness.transfers')

local stage = {}

-- More chunks than a source sends ahead, so a copy that is held has rows yet to read.
stage.LARGE = 6000

-- Two lone masters, with `rows` rows in bucket 1 on a1. `engine` may be 'mvcc'.
function stage.start(engine, rows)
    if engine == 'mvcc' then
        schemas.needs_tarantool(2, 10, 'a working MVCC')
    end
    local cluster = Cluster.start({
        replicasets = { 1, 1 },
        engine = engine ~= 'mvcc' and engine or nil,
        config = { rebalancer_mode = 'off', memtx_use_mvcc_engine = engine == 'mvcc' or nil },
    })
    transfers.fill(cluster.a1, 1, rows)
    return cluster
end

-- Makes the node's next transaction for that bucket event wait. Returns a function that waits until
-- it does, and one that lets it go on.
function stage.hold(node, event)
    node:exec(function(wanted)
        app.is_holding, app.is_released = false, false
        vshard.storage.on_bucket_event(function(name)
            while name == wanted and not app.is_released do
                app.is_holding = true
                require('fiber').sleep(0.005)
            end
        end)
    end, event)
    return function()
        t.wait(node.name .. ' to reach ' .. event, function()
            return stage.get(node, 'is_holding')
        end)
    end, function()
        stage.set(node, 'is_released', true)
    end
end

function stage.get(node, name)
    return node:exec(function(key)
        return app[key]
    end, name)
end

function stage.set(node, name, value)
    node:exec(function(key, new)
        app[key] = new
    end, name, value)
end

-- Begins to send bucket 1 to b. The function that is returned checks that this one try succeeds.
function stage.send(cluster)
    local sent = probe.background(function()
        return transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT)
    end)
    return function()
        t.eq({ sent() }, { true })
    end
end

-- Sends bucket 1, and runs `fn` when its first rows have been read and are about to be stored.
-- Returns what `stage.send` does.
function stage.during_copy(cluster, fn)
    local await, release = stage.hold(cluster.b1, 'bucket_data_recv_txn')
    local sent = stage.send(cluster)
    await()
    fn()
    release()
    return sent
end

-- The values of some rows of bucket 1, by their numbers in it, with false for no row.
function stage.values(node, numbers)
    local values = {}
    for i, number in ipairs(numbers) do
        values[i] = node:call('app.get', 1e6 + number) or false
    end
    return values
end

function stage.call(cluster, name, ...)
    return t.ok(probe.call(cluster.router, 'callrw', 1, name, { ... }, probe.PATIENT))
end

-- Two lone masters with a rebalancer. Its copies are slow enough for jobs to meet them.
function stage.start_paced(bucket_count, bytes_per_second, engine)
    return Cluster.start({
        replicasets = { 1, 1 },
        engine = engine,
        config = {
            bucket_count = bucket_count,
            rebalancer_max_bytes_per_second = bytes_per_second,
        },
    })
end

-- Gives a and b new weights, and waits until they have that many buckets.
function stage.rebalance(cluster, a_count, b_count)
    cluster.a.config.weight, cluster.b.config.weight = a_count, b_count
    cluster:apply()
    transfers.wait_counts(cluster, { a = a_count, b = b_count })
end

return stage
