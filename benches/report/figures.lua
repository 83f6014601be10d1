-- From samples to the figures that every report shows: medians, spreads, ratios and verdicts.

local figures = {}

---An integer with its thousands set apart.
---@param number number
---@return string
function figures.whole(number)
    local reversed = ('%.0f'):format(number):reverse():gsub('(%d%d%d)', '%1,')
    return (reversed:reverse():gsub('^(%-?),', '%1'))
end

---A number to three significant digits.
---@param number number
---@return string
function figures.rounded(number)
    local rounded = assert(tonumber(('%.3g'):format(number)))
    return math.abs(rounded) >= 1000 and figures.whole(rounded) or tostring(rounded)
end

---@param samples number[]
---@return number median
---@return number least
---@return number most
local function summarise(samples)
    local sorted = { unpack(samples) }
    table.sort(sorted)
    local middle = (#sorted + 1) / 2
    return (sorted[math.floor(middle)] + sorted[math.ceil(middle)]) / 2, sorted[1], sorted[#sorted]
end

---The median, and the range where the rounds differ.
---@param samples number[]?
---@return string
local function spread(samples)
    if samples == nil then
        return ''
    end
    local median, least, most = summarise(samples)
    local low, high = figures.rounded(least), figures.rounded(most)
    return figures.rounded(median) .. (low == high and '' or (' (%s to %s)'):format(low, high))
end

---How many times better than `side` ours is, by the medians. Nil unless both are above zero.
---@param metric bench.Metric
---@param side bench.Side
---@return number?
function figures.ratio(metric, side)
    if metric.samples.ours == nil or metric.samples[side] == nil then
        return nil
    end
    local ours, theirs = summarise(metric.samples.ours), summarise(metric.samples[side])
    if ours <= 0 or theirs <= 0 then
        return nil
    end
    return metric.higher_is_better and ours / theirs or theirs / ours
end

---Whether the target is met. Nil with no target, or without the samples to judge by.
---@param metric bench.Metric
---@return boolean?
function figures.is_met(metric)
    local ours, upstream = metric.samples.ours, metric.samples.upstream
    if ours and metric.at_most then
        return select(3, summarise(ours)) <= metric.at_most
    elseif ours and upstream and metric.times then
        if metric.higher_is_better then
            return summarise(ours) >= summarise(upstream) * metric.times
        end
        return summarise(ours) * metric.times <= summarise(upstream)
    end
    return nil
end

---@param metric bench.Metric
---@return string
local function target(metric)
    if metric.at_most then
        return metric.at_most == 0 and 'none' or ('at most %g'):format(metric.at_most)
    end
    return metric.times == 1 and 'no worse' or metric.times and ('%g×'):format(metric.times) or ''
end

---The metric's name with its unit.
---@param metric bench.Metric
---@return string
function figures.label(metric)
    local separator = (metric.unit == '' or metric.unit:sub(1, 1) == '/') and '' or ', '
    return metric.label .. separator .. metric.unit
end

---The headings of the cells that `figures.row` gives.
---@param baseline bench.Side
---@return string[]
function figures.headings(baseline)
    local name = ({ upstream = 'Upstream', previous = 'Previous' })[baseline] or baseline
    return { '', 'Ours', name, 'Better by', 'Target', 'Met', 'Limit' }
end

---@param metric bench.Metric
---@param baseline bench.Side
---@return string[]
function figures.row(metric, baseline)
    local ratio, is_met = figures.ratio(metric, baseline), figures.is_met(metric)
    return {
        figures.label(metric),
        spread(metric.samples.ours),
        spread(metric.samples[baseline]),
        ratio and figures.rounded(ratio) .. '×' or '',
        (baseline == 'upstream' or metric.at_most) and target(metric) or '',
        is_met == nil and '' or is_met and 'yes' or 'NO',
        spread(metric.samples.limit),
    }
end

---How many rounds each side of a result had.
---@param result bench.Result
---@return string
function figures.rounds(result)
    local parts = {}
    for side, count in pairs(result.rounds) do
        table.insert(
            parts,
            ('%s %d'):format(side == 'defaults' and 'upstream on its defaults' or side, count)
        )
    end
    table.sort(parts)
    return table.concat(parts, ', ')
end

---@param run bench.Run
---@return string
function figures.conditions(run)
    return ('Tarantool %s%s; %d cores of %s, %.0f GB, Linux %s; %s.'):format(
        run.tarantool,
        run.upstream and ', upstream vshard ' .. run.upstream or '',
        run.machine.cores,
        run.machine.cpu,
        run.machine.memory / 1e9,
        run.machine.kernel,
        run.date
    )
end

return figures
