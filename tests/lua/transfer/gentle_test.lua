-- How a rebalancing leaves the processors to calls: it deletes late, and in short transactions.

local Cluster = require('harness.cluster')
local fiber = require('fiber')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local ROWS = 20

-- Drains a into b, one bucket at a time. Returns once three have left and the fourth is held.
local function start_drain(config)
    config = config or {}
    config.rebalancer_max_sending = 1
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = config })
    transfers.fill_all(cluster, ROWS)
    cluster.b1:exec(function()
        local serve = vshard.storage._call
        function vshard.storage._call(name, ...)
            while name == 'transfer_open' and box.space._bucket:len() >= 18 and not app.is_open do
                app.is_waiting = true
                require('fiber').sleep(0.005)
            end
            return serve(name, ...)
        end
    end)
    cluster.a.config.weight = 0
    cluster:apply()
    t.wait('the fourth transfer', function()
        return cluster.b1:exec(function()
            return app.is_waiting
        end)
    end)
    return cluster
end

local function rows_on(node)
    return node:exec(function()
        return box.space.kv:len()
    end)
end

local function finish_drain(cluster)
    cluster.b1:exec(function()
        app.is_open = true
    end)
    transfers.wait_counts(cluster, { a = 0, b = 30 })
    t.eq(transfers.census(cluster).row, 30 * ROWS)
end

-- Well before the delay would end by itself.
local function wait_deleted(cluster)
    t.wait('the rows of three buckets to go', function()
        return rows_on(cluster.a1) == 12 * ROWS
    end, 10)
end

t.test('a source that is sending at full speed deletes once it has finished', function()
    local cluster = start_drain()
    fiber.sleep(0.5)
    t.eq(rows_on(cluster.a1), 15 * ROWS)
    finish_drain(cluster)
end)

for cause, act in pairs({
    ['garbage_collector_wakeup'] = function(cluster)
        cluster.a1:call('vshard.storage.garbage_collector_wakeup')
    end,
    ['a map-reduce call'] = function(cluster)
        cluster.router:call('vshard.router.map_callrw', 'box.space.kv:len', {}, { timeout = 0.1 })
    end,
    ['a shortage of memory'] = function(cluster)
        cluster.a1:exec(function()
            local ballast = box.schema.space.create('ballast', { temporary = true })
            ballast:create_index('id')
            while box.slab.info().arena_used < 0.75 * box.cfg.memtx_memory do
                ballast:insert({ ballast:len(), ('x'):rep(100000) })
            end
        end)
    end,
}) do
    t.test(cause .. ' has a busy source delete at once', function()
        local cluster = start_drain()
        act(cluster)
        wait_deleted(cluster)
        finish_drain(cluster)
    end)
end

t.test('a source that keeps to a byte rate deletes as it goes', function()
    local cluster = start_drain({ rebalancer_max_bytes_per_second = 1e9 })
    wait_deleted(cluster)
    finish_drain(cluster)
end)

t.test('rows that are slow to write are stored and deleted in small transactions', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    transfers.fill(cluster.a1, 1, 1900)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            local clock = require('clock')
            app.sizes = {}
            vshard.storage.on_bucket_event(function()
                table.insert(app.sizes, 0)
            end)
            box.space.kv:on_replace(function()
                app.sizes[#app.sizes] = app.sizes[#app.sizes] + 1
                local enough = clock.thread() + 0.0001
                repeat
                until clock.thread() > enough
            end)
        end)
    end
    t.eq({ transfers.send(cluster.a1, 1, cluster.b, probe.PATIENT) }, { true })
    t.eq(transfers.wait_one_owner(cluster, 1, 1900), 'b')
    for _, node in ipairs(cluster.storages) do
        local sizes = node:exec(function()
            return app.sizes
        end)
        t.ok(math.max(unpack(sizes)) <= 250, { node.name, sizes })
    end
end)
