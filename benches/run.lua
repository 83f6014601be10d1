-- Measures this vshard beside upstream's and beside the limit, and prints the results.
-- docs/performance.md has the method; `--help` lists the options.

local clock = require('clock')
local fio = require('fio')
local json = require('json')

local root = fio.dirname(fio.dirname(fio.abspath(arg[0])))
package.path = ('%s/?.lua;%s/tests/lua/?.lua;%s'):format(root, root, package.path)

local clusters = require('benches.lib.clusters')
local figures = require('benches.report.figures')
local files = require('benches.lib.files')
local measure = require('benches.lib.measure')
local memory = require('benches.node.memory')
local options = require('benches.lib.settings')
local terminal = require('benches.report.terminal')

local SCENARIOS = {
    'small_calls',
    'storage_call',
    'one_fiber',
    'large_args',
    'map_callrw',
    'many_keys',
    'crud_get',
    'crud_replace',
    'crud_select',
    'crud_count',
    'retry',
    'receipts',
    'switchover',
    'pause',
    'crash',
    'frozen',
    'idle_switch',
    'grow',
    'grow_large',
    'grow_huge',
    'grow_spaces',
    'one_bucket',
    'vinyl_bucket',
    'idle_router',
    'idle_requests',
    'plan_bytes',
}

---@class bench.Run
---@field name string
---@field tarantool string
---@field upstream? string its version
---@field baseline bench.Side what ours is compared with
---@field machine {cpu: string, cores: integer, memory: number, kernel: string}
---@field date string
---@field results bench.Result[]

---@param settings bench.Settings
---@return bench.Run
local function describe_run(settings)
    local cpuinfo = files.read('/proc/cpuinfo')
    local upstream = settings.runs.upstream and os.getenv('VSHARD_UPSTREAM')
    local scale = settings.scale == 1 and '' or (', sizes × %g'):format(settings.scale)
    local baseline = 'upstream'
    for _, side in ipairs({ 'net.box', 'previous', 'upstream' }) do
        baseline = settings.runs[side] and side or baseline
    end
    local rival = baseline == 'previous' and ', against the previous release' or ''
    return {
        name = 'Tarantool ' .. _TARANTOOL:match('%d+%.%d+') .. scale .. rival,
        tarantool = _TARANTOOL:match('[%d.]+'),
        upstream = upstream and dofile(upstream .. '/vshard/consts.lua').VERSION or nil,
        baseline = baseline,
        machine = {
            cpu = cpuinfo:match('model name%s*: ([^\n]+)') or jit.arch,
            cores = select(2, cpuinfo:gsub('processor%s*:', '')),
            memory = memory.read('/proc/meminfo', 'MemTotal'),
            kernel = files.read('/proc/sys/kernel/osrelease'):match('%d+%.%d+'),
        },
        date = os.date('!%Y-%m-%d'),
        results = {},
    }
end

---@param text string
local function say(text)
    io.stdout:write(text, '\n')
    io.stdout:flush()
end

if arg[1] == '--help' or arg[1] == '-h' then
    say(options.usage(SCENARIOS))
    os.exit(0)
end
local understood, settings = pcall(options.parse, arg, SCENARIOS)
if not understood then
    io.stderr:write(tostring(settings), '\n')
    os.exit(2)
end

local run, broken, began = describe_run(settings), {}, clock.monotonic()
local function save()
    if settings.save then
        files.write(settings.save, json.encode(run) .. '\n')
    end
end

save()
say(figures.conditions(run) .. '\nEach figure is a median, with the range of the rounds.\n')
for _, name in ipairs(settings.scenarios) do
    local started = clock.monotonic()
    local ok, result, why_not = xpcall(measure, debug.traceback, name, settings)
    clusters.stop_all(not ok)
    if not ok then
        table.insert(broken, name)
        say(('%s failed: %s\n'):format(name, result))
    elseif not result then
        say(('%s is skipped: %s\n'):format(name, why_not))
    elseif next(result.rounds) then
        table.insert(run.results, result)
        save()
        say(terminal.result(result, run.baseline))
        say(('  Took %.0f s.\n'):format(clock.monotonic() - started))
    end
end
say(('In %.0f s, %s'):format(clock.monotonic() - began, terminal.summary(run.results)))
if #broken > 0 then
    say('Failed: ' .. table.concat(broken, ', '))
end
os.exit(#broken == 0 and 0 or 1)
