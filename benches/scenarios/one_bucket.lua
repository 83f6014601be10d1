-- Moving one large bucket that takes all the writes. Ours also moves one of ten times the size,
-- and both sizes while the source takes many writes to another bucket.

local clusters = require('benches.lib.clusters')
local figures = require('benches.report.figures')
local large_bucket = require('benches.lib.large_bucket')

local move = large_bucket.move

local QUIET, BUSY = { rate = 2000 }, { rate = 2000, is_busy = true }

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local rows = settings.scaled(400000)
    return {
        title = ('Moving one bucket of %s rows, under %s writes a second'):format(
            figures.whole(rows),
            figures.whole(QUIET.rate)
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
                local sample = move(clusters.kind(side, settings), rows, QUIET)
                if side ~= 'ours' then
                    return sample
                end
                local busy = move(side, rows, BUSY)
                sample.busy, sample.busy_memory = busy.slowest, busy.memory
                sample.churned = busy.churned
                if round == 1 then
                    local larger = move(side, 10 * rows, BUSY)
                    sample.busy_larger, sample.larger_memory = larger.slowest, larger.memory
                    sample.larger = move(side, 10 * rows, QUIET).slowest
                end
                return sample
            end
        end,
    }
end
