-- What `retry` adds to a write. A round makes the same write with and without it, on one cluster.

local clusters = require('benches.lib.clusters')

local IS_TARANTOOL_3 = tonumber(_TARANTOOL:match('%d+')) >= 3

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local fibers = settings.scaled(20)

    local function open(side)
        local cluster = clusters.start(clusters.kind(side, settings), { replicasets = 1, size = 2 })
        clusters.run(cluster.a1, 'retry.install')
        local function rate(func, has_retry)
            local work = { func = func, has_retry = has_retry, fibers = fibers }
            return clusters.run(cluster.router, 'retry.run', work, settings.seconds or 2).rate
        end
        return function()
            local plain = rate('app.add', false)
            if side ~= 'ours' then
                return { plain = plain }
            end
            return {
                plain = plain,
                transactional = plain / rate('app.add_as_one', true),
                any = IS_TARANTOOL_3 and plain / rate('app.add', true) or nil,
            }
        end
    end

    return {
        title = ('Writes with retry, %d fibers'):format(fibers),
        rounds = 7,
        metrics = {
            { key = 'plain', label = 'Plain writes', unit = '/s', higher_is_better = true },
            { key = 'transactional', label = 'Cost of a transactional function', unit = '×' },
            { key = 'any', label = 'Cost of another function', unit = '×' },
        },
        open = open,
    }
end
