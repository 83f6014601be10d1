-- The tables of the performance page, one for each run.

local figures = require('benches.report.figures')

---@param cells string[]
---@return string
local function line(cells)
    return '| ' .. table.concat(cells, ' | ') .. ' |'
end

---@param runs bench.Run[]
---@return string
return function(runs)
    local lines = {}
    for _, run in ipairs(runs) do
        local headings = figures.headings(run.baseline)
        table.insert(lines, ('### %s\n\n%s\n'):format(run.name, figures.conditions(run)))
        table.insert(lines, line(headings))
        table.insert(lines, '| --- | --: | --: | --: | --- | --- | --: |')
        for _, result in ipairs(run.results) do
            local title = ('**%s** (rounds: %s)'):format(result.title, figures.rounds(result))
            table.insert(lines, line({ title }) .. string.rep(' |', #headings - 1))
            for _, metric in ipairs(result.metrics) do
                table.insert(lines, line(figures.row(metric, run.baseline)))
            end
        end
        table.insert(lines, '')
    end
    return table.concat(lines, '\n')
end
