-- One cluster's ordeal: bursts of faults, each begun as a transfer begins, and then the verdict.
-- The seed decides the faults and the weights. The timing of real processes is their own.

local Arena = require('chaos.arena')
local Cluster = require('harness.cluster')
local faults = require('chaos.faults')
local fiber = require('fiber')
local history = require('chaos.history')
local probe = require('harness.probe')
local t = require('harness.test')

local KINDS = {}
for kind in pairs(faults) do
    table.insert(KINDS, kind)
end
table.sort(KINDS)

-- Whole numbers from 1 to `most`, by the Park-Miller generator.
local function generator(seed)
    local state = seed % 2147483646 + 1
    local function random(most)
        state = state * 48271 % 2147483647
        return math.floor(state / 2147483647 * most) + 1
    end
    random(1)
    random(1)
    return random
end

local function shuffled(list, random)
    local result = {}
    for i, item in ipairs(list) do
        table.insert(result, random(i), item)
    end
    return result
end

-- The replicaset with the fewest buckets gets the most weight, so there is always much to move.
local function unsettle(arena, random)
    local counts, poorest, weights = {}, 1, {}
    for i, replicaset in ipairs(arena.cluster.replicasets) do
        counts[i], weights[i] =
            replicaset.master:call('vshard.storage.buckets_count'), random(3) - 1
        poorest = counts[i] < counts[poorest] and i or poorest
    end
    weights[poorest] = 8
    arena:set_weights(weights, random)
end

local function aim(replicaset, kind, random)
    local blow = { replicaset = replicaset, kind = kind, master = replicaset.master }
    local replicas = {}
    for _, node in ipairs(replicaset) do
        replicas[#replicas + 1] = node ~= blow.master and node or nil
    end
    blow.replica = replicas[random(#replicas)]
    blow.victim = random(3) == 1 and blow.replica or blow.master
    blow.delay = random(40) / 1000
    -- A few outlast `failover_ping_timeout`.
    blow.duration = random(10) == 1 and 1.2 or random(300) / 1000
    blow.random = generator(random(1e9))
    return blow
end

-- Returns violations, and counts of what was done. `tell` takes a line about each fault.
return function(seed, variant, fault_count, tell)
    local random = generator(seed)
    local arena = Arena.new(shuffled(variant.sizes, random), variant)
    local deck, kinds, dealt, polls = {}, {}, 0, 0
    arena:start_load(seed)
    while dealt < fault_count do
        unsettle(arena, random)
        arena:has_begun_transfer()
        arena:await('a transfer to begin', function()
            polls = polls + 1
            return arena:has_begun_transfer()
                or polls % 20 == 0 and arena:is_balanced() and unsettle(arena, random)
        end)
        local targets, blows = shuffled(arena.cluster.replicasets, random), {}
        for i = 1, math.min(math.max(random(#targets), random(#targets)), fault_count - dealt) do
            deck = deck[1] and deck or shuffled(KINDS, random)
            blows[i] = aim(targets[i], table.remove(deck), random)
        end
        Cluster.each(blows, function(blow)
            fiber.sleep(blow.delay)
            dealt, kinds[blow.kind] = dealt + 1, (kinds[blow.kind] or 0) + 1
            local text = 'fault %d: %s; master %s, replica %s, victim %s'
            tell(
                text:format(dealt, blow.kind, blow.master.name, blow.replica.name, blow.victim.name)
            )
            faults[blow.kind](arena, blow)
        end)
        arena:settle()
    end
    arena:await('balance', function()
        fiber.sleep(0.1)
        return arena:is_balanced()
    end)
    local record = arena:stop_load()
    for _, router in ipairs(arena.cluster.routers) do
        for _, replicaset in ipairs(arena.cluster.replicasets) do
            arena:await(router.name .. ' to reach ' .. replicaset.master.name, function()
                local bucket = replicaset.master:call('app.owned')[1]
                local name = bucket and probe.call(router, 'callrw', bucket, 'app.whoami', {})
                return not bucket or name == replicaset.master.name
            end)
        end
    end
    t.eq(#probe.rebalancers(arena.cluster), 1, 'rebalancers')
    arena:has_begun_transfer()
    record.holdings = arena:holdings()
    local violations, counts = history.judge(record)
    table.move(record.violations, 1, #record.violations, #violations + 1, violations)
    counts.faults, counts.buckets_moved, counts.maps = dealt, arena.moved, record.maps
    counts.traps_sprung = arena.trapped
    return violations, counts, kinds
end
