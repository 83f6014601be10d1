-- The tutorial in examples/ runs to its end, and leaves nothing behind.

local fio = require('fio')
local paths = require('harness.paths')
local popen = require('popen')
local process = require('harness.process')
local t = require('harness.test')

local DEMO = { paths.tarantool, paths.root .. '/examples/demo.lua' }

local function read(path)
    local file = io.open(path)
    local text = file and file:read('*a')
    if file then
        file:close()
    end
    return text or ''
end

-- The storages that run in a directory, by their /proc entries.
local function storages_in(dir)
    local found = {}
    for _, entry in ipairs(fio.glob('/proc/[0-9]*')) do
        if fio.readlink(entry .. '/cwd') == dir and read(entry .. '/cmdline'):find('storage') then
            table.insert(found, entry)
        end
    end
    return found
end

-- Starts the demo and waits for its first table. `finish` checks that all it made is gone.
local function start()
    local home = fio.tempdir()
    local env = paths.environment('ours')
    local demo =
        process.spawn(DEMO, home, '>output 2>&1', { env = env, stdin = popen.opts.DEVNULL })
    t.defer(function()
        demo:terminate()
        process.wait(demo, 30)
        demo:close()
        fio.rmtree(home)
    end)
    t.wait('the cluster to start', function()
        local output = read(home .. '/output')
        return output:find('a1  master') or demo.status.state ~= popen.state.ALIVE, output
    end, 120)
    local dir = t.ok(fio.readlink(('/proc/%d/cwd'):format(demo.pid)), read(home .. '/output'))
    local storages = storages_in(dir)
    t.ok(#storages >= 3, storages)

    return demo,
        function()
            local status = t.ok(process.wait(demo, 240), 'the demo did not end')
            t.eq(fio.path.exists(dir), false, dir)
            for _, entry in ipairs(storages) do
                t.eq(read(entry .. '/cmdline'), '', entry)
            end
            return status, read(home .. '/output')
        end
end

t.test(
    'the demo writes through a failover, a switchover and a rebalancing, and cleans up',
    function()
        local _, finish = start()
        local status, output = finish()
        t.eq(status.exit_code, 0, output)
        t.ok(output:find('a1  master [^\n]* runs the rebalancer'), output)
        t.ok(output:find('killed under 20 writers.*None of the 1000 inserts failed'), output)
        t.ok(output:find('a2  master [^\n]* runs the rebalancer'), output)
        t.ok(output:find('c has  [1-9]%d buckets'), output)
        t.ok(output:find('hands over.*b1  replica.*b2  master'), output)
        t.contains(output, 'c has 100 buckets')
        t.ok(output:find('No write failed[^\n]*\n$'), output)
    end
)

t.test('the demo cleans up on Ctrl-C', function()
    local demo, finish = start()
    demo:signal(popen.signal.SIGINT)
    local _, output = finish()
    t.lacks(output, 'failed')
end)
