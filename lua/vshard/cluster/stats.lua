-- Counters of one replicaset's calls, cheap enough for the path of every call.

local clock = require('vshard.host').clock

local ceil, log, max, min = math.ceil, math.log, math.max, math.min

local FIRST_BOUND = 0.00025
local BOUND_COUNT = 16

---@class vshard.Stats
---@field calls integer Users' calls that have ended.
---@field errors integer Those of them that returned an error.
---@field retries integer
---@field latency integer[] Calls by the first of `BOUNDS` that they were within, then the rest.
---@field latency_sum number
---@field master_changes integer
---@field masterless_seconds number Spells that have ended.
---@field masterless_since? number When the present one began.

local stats = {}

---Upper bounds of the latency histogram, in seconds. Each is twice the last.
---@type number[]
stats.BOUNDS = {}
for i = 1, BOUND_COUNT do
    stats.BOUNDS[i] = FIRST_BOUND * 2 ^ (i - 1)
end

---@return vshard.Stats
function stats.new()
    local latency = {}
    for i = 1, BOUND_COUNT + 1 do
        latency[i] = 0
    end
    return {
        calls = 0,
        errors = 0,
        retries = 0,
        latency = latency,
        latency_sum = 0,
        master_changes = 0,
        masterless_seconds = 0,
    }
end

---@param seconds number
---@return integer
local function latency_index(seconds)
    return min(ceil(log(max(seconds * (1 / FIRST_BOUND), 1), 2)), BOUND_COUNT) + 1
end

---It reads the clock itself: its caller has just been woken, and may not be compiled.
---@param counters vshard.Stats
---@param started number
---@return number seconds
local function time_call(counters, started)
    local seconds = clock() - started
    local index, latency = latency_index(seconds), counters.latency
    latency[index] = latency[index] + 1
    counters.calls = counters.calls + 1
    counters.latency_sum = counters.latency_sum + seconds
    return seconds
end

-- For a call that has succeeded.
stats.time_call = time_call

---@param counters vshard.Stats
---@param started number
---@param has_failed? boolean
function stats.count_call(counters, started, has_failed)
    time_call(counters, started)
    if has_failed then
        counters.errors = counters.errors + 1
    end
end

---Like `count_call`, for calls that began and ended together.
---@param counters vshard.Stats
---@param started number
---@param count integer
---@param failed integer
function stats.count_calls(counters, started, count, failed)
    local seconds = clock() - started
    local index = latency_index(seconds)
    counters.latency[index] = counters.latency[index] + count
    counters.calls, counters.errors = counters.calls + count, counters.errors + failed
    counters.latency_sum = counters.latency_sum + seconds * count
end

return stats
