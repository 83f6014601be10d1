-- Moving one large bucket that takes all the writes. Ours also moves one of ten times the size.

local clock = require('clock')
local clusters = require('benches.lib.clusters')
local figures = require('benches.report.figures')
local t = require('harness.test')

local WRITE_RATE, TIMEOUT = 2000, 600
-- Replicas catch up after each slice of the rows.
local LOAD_SLICE = 250000

---@param kind string
---@param rows integer
---@return table<string, number>
local function move(kind, rows)
    local data, options = { buckets = 1, rows = rows, bytes = 100 }, { rebalancer_mode = 'off' }
    local cluster =
        clusters.start(kind, { replicasets = 2, size = 2, buckets = 2, options = options })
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

    local began = clock.monotonic()
    t.ok(from[1]:call('vshard.storage.bucket_send', 1, to.id, { timeout = TIMEOUT }))
    local seconds = clock.monotonic() - began

    clusters.run(cluster.router, 'writer.first_answer', to[1].name)
    local writes = clusters.run(cluster.router, 'writer.stop')
    t.eq(writes.failures, {})
    cluster:sync(to)
    for _, node in ipairs(to) do
        local found = { clusters.run(node, 'rows.verify', data, { 1 }, writes.last, {}) }
        t.eq(found, { rows, writes.last - rows }, node.name)
    end
    clusters.stop(cluster)
    return { seconds = seconds, slowest = writes.slowest * 1e3 }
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
            { key = 'seconds', label = 'Until it has moved', unit = 's', times = 1 },
        },
        open = function(side)
            return function(round)
                local sample = move(clusters.kind(side, settings), rows)
                sample.larger = side == 'ours' and round == 1 and move(side, 10 * rows).slowest
                    or nil
                return sample
            end
        end,
    }
end
