-- Runs the Lua suites, each in a process of its own, several at a time.
--
--   tarantool tests/lua/run.lua [PART OF A FILE NAME [PART OF A TEST NAME]]

local fiber = require('fiber')
local fio = require('fio')

package.path = fio.dirname(fio.abspath(arg[0])) .. '/?.lua;' .. package.path

local paths = require('harness.paths')
local process = require('harness.process')

local JOBS = tonumber(os.getenv('JOBS')) or 4
local SUITE_TIMEOUT = 600

if os.getenv('OURS') == 'previous' and not fio.path.exists(paths.previous .. '/build/5.1') then
    print('OURS=previous needs `make previous`')
    os.exit(1)
end

if arg[1] == '--suite' then
    dofile(arg[2])
    require('harness.test').run(arg[3])
    os.exit(0)
end

local suites = {}
for _, file in ipairs(fio.glob(paths.suites .. '/*/*_test.lua')) do
    if file:sub(#paths.suites + 2):find(arg[1] or '', 1, true) then
        table.insert(suites, file)
    end
end

local totals = { passed = 0, failed = 0, skipped = 0 }
local failures = {}

local function run_suite(file)
    local output, code = process.run(
        { paths.tarantool, paths.suites .. '/run.lua', '--suite', file, arg[2] },
        { env = paths.environment('ours'), timeout = SUITE_TIMEOUT, group = true }
    )
    if code ~= 0 then
        output = output .. 'failed  the suite did not run to its end\n'
    end
    for outcome in ('\n' .. output):gmatch('\n(%a+) ') do
        if totals[outcome] then
            totals[outcome] = totals[outcome] + 1
        end
    end
    local name = file:sub(#paths.suites + 2)
    for test, cause in ('\n' .. output):gmatch('%f[^\n]failed  ([^\n]*)\n( *[^\n]*)') do
        table.insert(failures, ('%s: %s\n%s'):format(name, test, cause:sub(1, 500)))
    end
    io.stdout:write('== ', name, '\n', output)
    io.stdout:flush()
end

local finished = fiber.channel(JOBS)
for _ = 1, JOBS do
    fiber.create(function()
        while #suites > 0 do
            local ok, err = pcall(run_suite, table.remove(suites, 1))
            if not ok then
                print('failed  ' .. tostring(err))
                totals.failed = totals.failed + 1
            end
        end
        finished:put(true)
    end)
end
for _ = 1, JOBS do
    finished:get()
end

if failures[1] then
    print('== what failed\n' .. table.concat(failures, '\n'))
end
print(('%d passed, %d failed, %d skipped'):format(totals.passed, totals.failed, totals.skipped))
os.exit((totals.failed > 0 or totals.passed + totals.skipped == 0) and 1 or 0)
