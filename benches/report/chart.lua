-- An SVG chart of how many times better than upstream each targeted figure is, with a bar for
-- each run. It has no background, and only mid-tones that show on both white and black.

local figures = require('benches.report.figures')

local INK = '#737d8a'
local COLOURS = { '#2f81f7', '#d9730d', '#1f9d6b', '#b362e0' }
local WIDTH, LEFT, RIGHT, TOP = 900, 370, 840, 84
local BAR, TEXT_HEIGHT, GAP = 13, 30, 12

---@class bench.ChartRow
---@field title string
---@field label string
---@field bars table<integer, {ratio: number, target: number}> by the run's position

---@param runs bench.Run[]
---@return bench.ChartRow[] rows
---@return number lowest the logarithms of the ends of the axis
---@return number highest
local function collect(runs)
    local rows, by_name, least, most = {}, {}, 1, 10
    for position, run in ipairs(runs) do
        for _, result in ipairs(run.results) do
            for _, metric in ipairs(result.metrics) do
                local ratio = metric.times and figures.ratio(metric, 'upstream')
                local name = result.title .. '\n' .. metric.key
                if ratio then
                    if by_name[name] == nil then
                        local label = metric.higher_is_better and figures.label(metric)
                            or metric.label
                        by_name[name] = { title = result.title, label = label, bars = {} }
                        table.insert(rows, by_name[name])
                    end
                    by_name[name].bars[position] = { ratio = ratio, target = metric.times }
                    least, most = math.min(least, ratio), math.max(most, ratio, metric.times)
                end
            end
        end
    end
    return rows, math.log10(least), math.log10(most)
end

---@param x number
---@param y number
---@param content string
---@param attributes? string
---@return string
local function text(x, y, content, attributes)
    local escaped = content:gsub('[<>&]', { ['<'] = '&lt;', ['>'] = '&gt;', ['&'] = '&amp;' })
    return ('<text x="%.1f" y="%.1f" %s>%s</text>'):format(x, y, attributes or '', escaped)
end

---@param x number
---@param y number
---@param width number
---@param height number
---@param colour string
---@param opacity? number
---@return string
local function box(x, y, width, height, colour, opacity)
    local format = '<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s" opacity="%g"/>'
    return format:format(x, y, width, height, colour, opacity or 1)
end

---@param x number
---@param y number
---@return string
local function target_mark(x, y)
    return box(x - 1.5, y - 1, 3, BAR + 1, '#e5484d')
end

---Nil if no run has both ours and upstream.
---@param runs bench.Run[]
---@return string?
return function(runs)
    local rows, lowest, highest = collect(runs)
    if #rows == 0 then
        return nil
    end
    local row_height = math.max(BAR * #runs, TEXT_HEIGHT)
    local bottom = TOP + #rows * (row_height + GAP)
    local parts = {}
    local function add(part)
        table.insert(parts, part)
    end
    local function x_of(ratio)
        return LEFT + (RIGHT - LEFT) * (math.log10(ratio) - lowest) / (highest - lowest)
    end
    local function colour_of(position)
        return COLOURS[(position - 1) % #COLOURS + 1]
    end

    local heading = 'Times better than upstream vshard (medians, logarithmic scale)'
    add(('<title>%s</title>'):format(heading))
    add(text(10, 22, heading, 'font-size="17" font-weight="bold"'))
    local legend_x = 10
    for position, run in ipairs(runs) do
        add(box(legend_x, 36, BAR, BAR, colour_of(position)))
        add(text(legend_x + BAR + 6, 47, run.name))
        legend_x = legend_x + 50 + 7 * #run.name
    end
    add(target_mark(legend_x, 37))
    add(text(legend_x + 8, 47, 'Target'))

    for power = math.ceil(lowest), math.floor(highest) do
        local x = x_of(10 ^ power)
        add(box(x - 0.5, TOP - 8, 1, bottom - TOP + 4, INK, power == 0 and 1 or 0.3))
        add(text(x, TOP - 14, figures.rounded(10 ^ power) .. '×', 'text-anchor="middle"'))
    end

    for index, row in ipairs(rows) do
        local top = TOP + (index - 1) * (row_height + GAP)
        local middle = top + row_height / 2
        add(text(LEFT - 12, middle - 3, row.label, 'text-anchor="end" font-weight="bold"'))
        add(text(LEFT - 12, middle + 12, row.title, 'text-anchor="end" font-size="12"'))
        for position = 1, #runs do
            local bar = row.bars[position]
            if bar then
                local y = middle + BAR * (position - 1 - #runs / 2)
                local from, to, goal = x_of(1), x_of(bar.ratio), x_of(bar.target)
                add(box(math.min(from, to), y, math.abs(to - from), BAR - 1, colour_of(position)))
                add(target_mark(goal, y))
                local value = figures.rounded(bar.ratio) .. '×'
                add(text(math.max(to, goal) + 6, y + BAR - 3, value, 'font-size="12"'))
            end
        end
    end

    local opening = '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" '
        .. 'viewBox="0 0 %d %d" role="img" font-family="sans-serif" font-size="13" fill="%s">\n'
    return opening:format(WIDTH, bottom, WIDTH, bottom, INK)
        .. table.concat(parts, '\n')
        .. '\n</svg>\n'
end
