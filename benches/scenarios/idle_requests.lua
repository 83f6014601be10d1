-- How many requests the instances of a cluster get while no application calls them.

local clock = require('clock')
local clusters = require('benches.lib.clusters')
local fiber = require('fiber')

-- Time for the work that follows the bootstrap to end.
local SETTLE_SECONDS = 5

---@param node table
---@return integer
local function count_requests(node)
    return node:exec(function()
        return box.stat.net().REQUESTS.total
    end)
end

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local replicasets = settings.scaled(4)
    local function open(side)
        local cluster = clusters.start(side, { replicasets = replicasets, size = 2 })
        local settled = clock.monotonic() + SETTLE_SECONDS
        return function()
            fiber.sleep(math.max(settled - clock.monotonic(), 0))
            local before, began = {}, clock.monotonic()
            for i, node in ipairs(cluster.storages) do
                before[i] = count_requests(node)
            end
            -- The default covers the longest of upstream's idle intervals.
            fiber.sleep(settings.seconds or 10)
            local seconds, sum, most = clock.monotonic() - began, 0, 0
            for i, node in ipairs(cluster.storages) do
                local rate = (count_requests(node) - before[i]) / seconds
                sum, most = sum + rate, math.max(most, rate)
            end
            return { mean = sum / #cluster.storages, most = most }
        end
    end

    return {
        title = ('Idle cluster, %d replicasets of two and one router'):format(replicasets),
        rounds = 3,
        at_once = true,
        metrics = {
            { key = 'mean', label = 'Requests to an instance', unit = '/s', times = 1 },
            { key = 'most', label = 'Requests to the busiest instance', unit = '/s' },
        },
        open = open,
    }
end
