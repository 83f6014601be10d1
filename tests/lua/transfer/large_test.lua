-- Large buckets, and many: the work is linear, and other fibers run meanwhile. FULL_SIZE=1 takes
-- a bucket that is too large for one fiber's slice.

local Cluster = require('harness.cluster')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local ROWS = os.getenv('FULL_SIZE') and 300000 or 40000

-- Notes the most rows that the shard index gave between two turns of another fiber.
local function watch_reads()
    local fiber, index = require('fiber'), box.space.kv.index.bucket_id
    app.longest = 0
    fiber.create(function()
        while true do
            local before = index:stat().get.rows
            fiber.sleep(0.001)
            app.longest = math.max(app.longest, index:stat().get.rows - before)
        end
    end)
end

-- Moves one vinyl bucket. Returns the cluster and what the collector's iterators walked over.
local moved = shared(function()
    local config = { rebalancer_mode = 'off', vinyl_cache = 0 }
    local cluster = Cluster.start({ replicasets = { 1, 1 }, engine = 'vinyl', config = config })
    transfers.fill(cluster.a1, 1, ROWS)
    cluster.a1:exec(watch_reads)
    cluster.b1:exec(watch_reads)
    t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
    t.eq({ transfers.send(cluster.a1, 1, cluster.b, { timeout = 100 }) }, { true })
    local function walked()
        local stat = box.space.kv.index.bucket_id:stat()
        return stat.memory.iterator.get.rows + stat.disk.iterator.get.rows
    end
    local before = cluster.a1:exec(walked)
    t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
    t.wait('the collector', function()
        return cluster.a1:call('vshard.storage.buckets_count') == 14
    end, 100)
    return cluster, cluster.a1:exec(walked) - before
end)

local function longest()
    require('fiber').sleep(0.002)
    return app.longest
end

t.test('other fibers run while a large vinyl bucket is copied, counted and collected', function()
    local cluster = moved()
    t.eq(
        cluster.b1:exec(function()
            return #vshard.storage.bucket_collect(1)[1][2]
        end),
        ROWS
    )
    for _, node in ipairs(cluster.storages) do
        local rows = node:exec(longest)
        t.ok(rows > 0 and rows < ROWS / 2, { node.name, rows })
    end
end)

t.test('deleting a sent vinyl bucket walks over each row only a few times', function()
    local cluster, walked = moved()
    t.ok(walked >= ROWS and walked < 4 * ROWS, walked)
    t.eq(transfers.holding(cluster.a1, 1), { 'absent', 0 })
end)

t.test('a storage that lists its buckets makes way for fibers that have waited', function()
    local config = { rebalancer_mode = 'off', bucket_count = 2500, discovery_mode = 'off' }
    local cluster = Cluster.start({ replicasets = { 1 }, config = config, bootstrap = false })
    t.ok(cluster.a1:call('vshard.storage.bucket_force_create', 1, config.bucket_count))
    for _, name in ipairs({ 'buckets_info', 'buckets_discovery' }) do
        local outcome = cluster.a1:exec(function(func)
            local has_run = false
            require('fiber').new(function()
                has_run = true
            end)
            -- As if a great many buckets had been listed already.
            local clock = require('clock')
            local started = clock.monotonic()
            repeat
            until clock.monotonic() > started + 0.01
            return { #vshard.storage[func](), has_run }
        end, name)
        t.eq(outcome, { config.bucket_count, true }, name)
    end
end)
