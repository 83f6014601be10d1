-- Runs one scenario: its sides take turns, round after round, and the samples are collected.

local Cluster = require('harness.cluster')

---@class bench.Metric
---@field key string its name in a sample
---@field label string
---@field unit string
---@field higher_is_better? boolean
---@field times? number the target: this many times better than upstream, by the medians
---@field at_most? number the target: no round of ours exceeds this
---@field default_label? string if it is also shown against `defaults`, its label there
---@field samples? table<bench.Side, number[]>

---@alias bench.Round fun(round: integer, rounds: integer): table<string, number>

---@class bench.Scenario
---@field title string
---@field limit? string what the side `limit` does; absent where there is none
---@field has_net_box? boolean whether bare net.box can do this work
---@field rounds integer
---@field is_tuned? boolean upstream gets better settings than its own, and also runs as `defaults`
---@field at_once? boolean whether the sides are measured together, not in turn
---@field metrics bench.Metric[]
---@field open fun(side: bench.Side): bench.Round

---@class bench.Result
---@field name string
---@field title string
---@field limit? string
---@field rounds table<bench.Side, integer>
---@field metrics bench.Metric[]

---The metrics that have samples, each followed by its comparison with `defaults`, if it has one.
---@param metrics bench.Metric[]
---@return bench.Metric[]
local function with_defaults(metrics)
    local all = {}
    for _, metric in ipairs(metrics) do
        local samples = metric.samples or {}
        all[#all + 1] = next(samples) and metric or nil
        if metric.default_label and samples.defaults then
            table.insert(all, {
                key = metric.key .. '_by_default',
                label = metric.default_label,
                unit = metric.unit,
                higher_is_better = metric.higher_is_better,
                samples = { ours = samples.ours, upstream = samples.defaults },
            })
        end
    end
    return all
end

---@param name string
---@param settings bench.Settings
---@return bench.Result?, string? why_not
return function(name, settings)
    ---@type bench.Scenario?, string?
    local scenario, why_not = require('benches.scenarios.' .. name)(settings)
    if not scenario then
        return nil, why_not
    end
    local listed = { unpack(settings.sides) }
    listed[#listed + 1] = scenario.is_tuned and settings.runs.upstream and 'defaults' or nil
    local absent = { limit = not scenario.limit, ['net.box'] = not scenario.has_net_box }
    local sides, rounds, run, most = {}, {}, {}, 0
    for _, side in ipairs(listed) do
        if not absent[side] then
            table.insert(sides, side)
            rounds[side] = settings.rounds or scenario.rounds
            run[side] = scenario.open(side)
            most = math.max(most, rounds[side])
        end
    end
    for _, metric in ipairs(scenario.metrics) do
        metric.samples = {}
    end

    for round = 1, most do
        local function take_turn(side)
            local sample = round <= rounds[side] and run[side](round, rounds[side]) or {}
            for _, metric in ipairs(scenario.metrics) do
                if sample[metric.key] then
                    metric.samples[side] = metric.samples[side] or {}
                    table.insert(metric.samples[side], sample[metric.key])
                end
            end
        end
        if scenario.at_once then
            Cluster.each(sides, take_turn)
        else
            -- Another side begins each round, so that none always follows the same one.
            for i = 1, #sides do
                take_turn(sides[(i + round - 2) % #sides + 1])
            end
        end
    end
    return {
        name = name,
        title = scenario.title,
        limit = scenario.limit,
        rounds = rounds,
        metrics = with_defaults(scenario.metrics),
    }
end
