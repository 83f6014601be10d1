-- Prints results as aligned text.

local figures = require('benches.report.figures')
local utf8 = require('utf8')

local terminal = {}

---@param result bench.Result
---@param baseline bench.Side
---@return string
function terminal.result(result, baseline)
    local rows, widths = { figures.headings(baseline) }, {}
    for _, metric in ipairs(result.metrics) do
        table.insert(rows, figures.row(metric, baseline))
    end
    for _, row in ipairs(rows) do
        for column, cell in ipairs(row) do
            widths[column] = math.max(widths[column] or 0, utf8.len(cell))
        end
    end
    local lines = { ('%s: %s'):format(result.name, result.title) }
    for _, row in ipairs(rows) do
        for column, cell in ipairs(row) do
            row[column] = cell .. string.rep(' ', widths[column] - utf8.len(cell))
        end
        table.insert(lines, ('  ' .. table.concat(row, '  ')):match('^(.-)%s*$'))
    end
    local limit = result.rounds.limit and (' The limit is %s.'):format(result.limit) or ''
    table.insert(lines, ('  Rounds: %s.%s'):format(figures.rounds(result), limit))
    return table.concat(lines, '\n')
end

---How many targets were met, and which were not.
---@param results bench.Result[]
---@return string
function terminal.summary(results)
    local judged, missed = 0, {}
    for _, result in ipairs(results) do
        for _, metric in ipairs(result.metrics) do
            local is_met = figures.is_met(metric)
            judged = judged + (is_met == nil and 0 or 1)
            if is_met == false then
                table.insert(missed, ('\n  missed in %s: %s'):format(result.name, metric.label))
            end
        end
    end
    return ('%d of %d targets met%s'):format(judged - #missed, judged, table.concat(missed))
end

return terminal
