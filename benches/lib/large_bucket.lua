-- What the scenarios of one large bucket share: it takes all the writes while it is moved.

local clock = require('clock')
local clusters = require('benches.lib.clusters')
local t = require('harness.test')

local large_bucket = {}

local CHURN_RATE, TIMEOUT = 20000, 600
-- Replicas catch up after each slice of the rows.
local LOAD_SLICE = 250000

---@param kind string
---@param rows integer
---@param how {rate: number, is_busy: boolean?, engine: string?} a busy source writes elsewhere too
---@return table<string, number>
function large_bucket.move(kind, rows, how)
    local is_busy, engine = how.is_busy, how.engine
    local data, options = { buckets = 1, rows = rows, bytes = 100 }, { rebalancer_mode = 'off' }
    local shape = { replicasets = 2, size = 2, buckets = 4, options = options, engine = engine }
    local cluster = clusters.start(kind, shape)
    local is_on_a = clusters.run(cluster.a1, 'rows.buckets')[1] == 1
    local from, to = is_on_a and cluster.a or cluster.b, is_on_a and cluster.b or cluster.a
    for first = 1, rows, LOAD_SLICE do
        clusters.run(
            from[1],
            'rows.load',
            data,
            { 1 },
            first,
            math.min(first + LOAD_SLICE - 1, rows)
        )
        cluster:sync(from)
    end
    clusters.run(cluster.router, 'writer.start', data, how.rate, TIMEOUT)
    clusters.run(cluster.router, 'writer.first_answer', from[1].name)

    clusters.run(from[1], 'memory.watch')
    if is_busy then
        clusters.run(from[1], 'churn.start', clusters.run(from[1], 'rows.buckets')[2], CHURN_RATE)
    end

    local began = clock.monotonic()
    t.ok(from[1]:call('vshard.storage.bucket_send', 1, to.id, { timeout = TIMEOUT }))
    local seconds = clock.monotonic() - began
    local churned = is_busy and clusters.run(from[1], 'churn.stop') or nil
    local memory = clusters.run(from[1], 'memory.peak_extra') / 1e6

    clusters.run(cluster.router, 'writer.first_answer', to[1].name)
    local writes = clusters.run(cluster.router, 'writer.stop')
    t.eq(writes.failures, {})
    cluster:sync(to)
    for _, node in ipairs(to) do
        local found = { clusters.run(node, 'rows.verify', data, { 1 }, writes.last, {}) }
        t.eq(found, { rows, writes.last - rows }, node.name)
    end
    clusters.stop(cluster)
    return { seconds = seconds, slowest = writes.slowest * 1e3, memory = memory, churned = churned }
end

return large_bucket
