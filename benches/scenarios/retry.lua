-- What `retry` adds to a write. A round makes the same write with and without it, on one cluster.

local clusters = require('benches.lib.clusters')

local IS_TARANTOOL_3 = tonumber(_TARANTOOL:match('%d+')) >= 3

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local fibers = settings.scaled(20)

    ---@return fun(func: string, has_retry: boolean): number rate
    local function start(side, is_sync)
        local shape = { replicasets = 1, size = is_sync and 3 or 2 }
        local cluster = clusters.start(clusters.kind(side, settings), shape)
        clusters.run(cluster.a1, 'retry.install', is_sync)
        return function(func, has_retry)
            local work = { func = func, has_retry = has_retry, fibers = fibers }
            return clusters.run(cluster.router, 'retry.run', work, settings.seconds or 2).rate
        end
    end

    local function open(side)
        local rates = { [''] = start(side, false) }
        rates.sync_ = side == 'ours' and IS_TARANTOOL_3 and start(side, true) or nil
        return function()
            local sample = {}
            for prefix, rate in pairs(rates) do
                local plain = rate('app.add', false)
                sample[prefix .. 'plain'] = plain
                if side == 'ours' then
                    sample[prefix .. 'as_one'] = plain / rate('app.add_as_one', true)
                    sample[prefix .. 'any'] = IS_TARANTOOL_3 and plain / rate('app.add', true)
                        or nil
                end
            end
            return sample
        end
    end

    return {
        title = ('Writes with retry, %d fibers'):format(fibers),
        rounds = 7,
        metrics = {
            { key = 'plain', label = 'Plain writes', unit = '/s', higher_is_better = true },
            { key = 'as_one', label = 'Cost of a transactional function', unit = '×' },
            { key = 'any', label = 'Cost of another function', unit = '×' },
            {
                key = 'sync_plain',
                label = 'Synchronous writes',
                unit = '/s',
                higher_is_better = true,
            },
            { key = 'sync_as_one', label = 'Their cost in a transactional function', unit = '×' },
            { key = 'sync_any', label = 'Their cost in another function', unit = '×' },
        },
        open = open,
    }
end
