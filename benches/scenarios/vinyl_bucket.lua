-- Moving one large bucket of a vinyl space, while it takes all the writes.

local clusters = require('benches.lib.clusters')
local figures = require('benches.report.figures')
local large_bucket = require('benches.lib.large_bucket')

-- With more writes, upstream's retries of those that wait would be what is measured.
local HOW = { engine = 'vinyl', rate = 200 }

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local rows = settings.scaled(200000)
    return {
        title = ('Moving one vinyl bucket of %s rows, under %s writes a second'):format(
            figures.whole(rows),
            figures.whole(HOW.rate)
        ),
        rounds = 3,
        metrics = {
            { key = 'seconds', label = 'Until it has moved', unit = 's', times = 1 },
            { key = 'slowest', label = 'Slowest write', unit = 'ms', times = 1 },
        },
        open = function(side)
            return function()
                return large_bucket.move(clusters.kind(side, settings), rows, HOW)
            end
        end,
    }
end
