-- Planning by bytes for a large cluster, in this process. Sizes follow a power law, and each
-- replicaset starts with a run of them, so the first ones have all the large buckets.

local clock = require('clock')
local paths = require('harness.paths')

local REPLICASETS, BUCKETS = 1000, 1e6
-- With this exponent the largest bucket is about half of a fair share.
local LARGEST, EXPONENT = 1e10, 0.5

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local replicasets = settings.scaled(REPLICASETS, 2)
    local each = BUCKETS / REPLICASETS

    local function open(side)
        if side ~= 'ours' then
            return function()
                return {}
            end
        end
        local env = paths.environment('ours')
        package.path, package.cpath = env.LUA_PATH .. package.path, env.LUA_CPATH .. package.cpath
        local plan_bytes = require('vshard.rebalancer').plan_bytes
        local config = {
            sharding = {},
            bucket_count = replicasets * each,
            identification_mode = 'name_as_key',
        }
        local sizes = {}
        for number = 1, replicasets do
            local id, held = 'r' .. number, {}
            config.sharding[id] = { replicas = { [id .. 'a'] = { uri = id .. ':3301' } } }
            for bucket = (number - 1) * each + 1, number * each do
                held[bucket] = math.floor(LARGEST / bucket ^ EXPONENT)
            end
            sizes[id] = held
        end

        return function()
            local began = clock.monotonic()
            local plan = plan_bytes(config, sizes)
            local seconds, loads, mean, moved = clock.monotonic() - began, {}, 0, 0
            for id, held in pairs(sizes) do
                for _, bytes in pairs(held) do
                    loads[id], mean = (loads[id] or 0) + bytes, mean + bytes / replicasets
                end
            end
            local over, under, worst = 0, 0, 0
            for _, load in pairs(loads) do
                over = over + math.max(load - 1.1 * mean, 0)
                under = under + math.max(0.9 * mean - load, 0)
            end
            for _, move in ipairs(plan.moves) do
                loads[move.from] = loads[move.from] - move.bytes
                loads[move.to], moved = loads[move.to] + move.bytes, moved + move.bytes
            end
            for _, load in pairs(loads) do
                worst = math.max(worst, math.abs(load / mean - 1) * 100)
            end
            return { seconds = seconds, worst = worst, cost = moved / math.max(over, under) }
        end
    end

    return {
        title = ('A plan by bytes, %d replicasets of %d buckets'):format(replicasets, each),
        rounds = 3,
        metrics = {
            { key = 'seconds', label = 'Planning', unit = 's', at_most = 1 },
            {
                key = 'worst',
                label = 'Furthest from the mean afterwards',
                unit = '%',
                at_most = 10,
            },
            { key = 'cost', label = 'Bytes moved, over the least', unit = '', at_most = 1.2 },
        },
        open = open,
    }
end
