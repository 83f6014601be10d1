-- Rewrites the tables and the chart of docs/performance.md from saved runs.
--
--   tarantool benches/render.lua RUN.json ...
--
-- Files from the same Tarantool at the same scale make one table, in which a scenario from a
-- later file replaces that from an earlier one.

local fio = require('fio')
local json = require('json')

local root = fio.dirname(fio.dirname(fio.abspath(arg[0])))
package.path = root .. '/?.lua;' .. package.path

local chart = require('benches.report.chart')
local files = require('benches.lib.files')
local markdown = require('benches.report.markdown')

local PAGE, CHART = root .. '/docs/performance.md', 'performance.svg'
local BEGIN, END = '<!-- results: written by benches/render.lua -->', '<!-- end of results -->'

---The position of the item called `name`, or the one after the last.
---@param list {name: string}[]
---@param name string
---@return integer
local function place_of(list, name)
    for i, item in ipairs(list) do
        if item.name == name then
            return i
        end
    end
    return #list + 1
end

if #arg == 0 then
    io.stderr:write('Usage: tarantool benches/render.lua RUN.json ...\n')
    os.exit(2)
end

---@type bench.Run[]
local runs = {}
for _, path in ipairs(arg) do
    local run = json.decode(files.read(path))
    local place = place_of(runs, run.name)
    runs[place] = runs[place] or run
    local results = runs[place].results
    for _, result in ipairs(run.results) do
        results[place_of(results, result.name)] = result
    end
end

local page = files.read(PAGE)
local _, head_end = page:find(BEGIN, 1, true)
local tail_start = page:find(END, head_end, true)
assert(head_end and tail_start, 'the markers of the results are missing from ' .. PAGE)

local section, svg = markdown(runs), chart(runs)
if svg then
    files.write(fio.pathjoin(fio.dirname(PAGE), CHART), svg)
    section = ('![How many times better than upstream](%s)\n\n%s'):format(CHART, section)
end
files.write(PAGE, page:sub(1, head_end) .. '\n\n' .. section .. '\n' .. page:sub(tail_start))
os.exit(0)
