-- Moving one large bucket that takes all the writes. Ours also moves one of ten times the size,
-- and both sizes while the source takes many writes to another bucket.

local clock = require('clock')
local clusters = require('benches.lib.clusters')
local figures = require('benches.report.figures')
local t = require('harness.test')

local WRITE_RATE, CHURN_RATE, TIMEOUT = 2000, 20000, 600
-- Replicas catch up after each slice of the rows.
local LOAD_SLICE = 250000

---@param kind string
---@param rows integer
---@param is_busy? boolean whether another bucket of the source takes writes too
---@return table<string, number>
local function move(kind, rows, is_busy)
    local data, options = { buckets = 1, rows = rows, bytes = 100 }, { rebalancer_mode = 'off' }
    local cluster =
        clusters.start(kind, { replicasets = 2, size = 2, buckets = 4, options = options })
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
    clusters.run(cluster.router, 'writer.start', data, WRITE_RATE, TIMEOUT)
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

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local rows = settings.scaled(400000)
    return {
        title = ('Moving one bucket of %s rows, under %s writes a second'):format(
            figures.whole(rows),
            figures.whole(WRITE_RATE)
        ),
        rounds = 3,
        metrics = {
            { key = 'slowest', label = 'Slowest write', unit = 'ms', times = 50, at_most = 50 },
            {
                key = 'larger',
                label = 'Slowest write, with ten times the rows',
                unit = 'ms',
                at_most = 50,
            },
            { key = 'busy', label = 'Slowest write, on a busy source', unit = 'ms', at_most = 50 },
            {
                key = 'busy_larger',
                label = 'The same, with ten times the rows',
                unit = 'ms',
                at_most = 50,
            },
            {
                key = 'churned',
                label = 'Other writes of the busy source',
                unit = '/s',
                higher_is_better = true,
            },
            { key = 'busy_memory', label = 'Extra memory of the busy source', unit = 'MB' },
            { key = 'larger_memory', label = 'The same, with ten times the rows', unit = 'MB' },
            { key = 'seconds', label = 'Until it has moved', unit = 's', times = 1 },
        },
        open = function(side)
            return function(round)
                local sample = move(clusters.kind(side, settings), rows)
                if side ~= 'ours' then
                    return sample
                end
                local busy = move(side, rows, true)
                sample.busy, sample.busy_memory = busy.slowest, busy.memory
                sample.churned = busy.churned
                if round == 1 then
                    local larger = move(side, 10 * rows, true)
                    sample.busy_larger, sample.larger_memory = larger.slowest, larger.memory
                    sample.larger = move(side, 10 * rows).slowest
                end
                return sample
            end
        end,
    }
end
