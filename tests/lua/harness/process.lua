-- Runs a program to its end and gives its output.

local clock = require('clock')
local fiber = require('fiber')
local popen = require('popen')

local process = {}

-- Starts `argv` in `dir`. The shell execs it, so the handle's pid is the program's.
function process.spawn(argv, dir, redirect, options)
    local script = 'cd "$0" && exec "$@" ' .. redirect
    return assert(popen.new({ '/bin/sh', '-c', script, dir, unpack(argv) }, options))
end

-- The status of an ended process, or nil if it is still running after `timeout`.
function process.wait(handle, timeout)
    local deadline = clock.monotonic() + timeout
    while handle.status.state == popen.state.ALIVE do
        if clock.monotonic() > deadline then
            return nil
        end
        fiber.sleep(0.005)
    end
    return handle.status
end

-- Returns both output streams as one text, and the exit code: nil after a signal or a timeout.
-- Options: `env`, `dir`, `timeout`, and `group` to end the program's children with it.
function process.run(argv, options)
    options = options or {}
    local deadline = clock.monotonic() + (options.timeout or 60)
    local handle = process.spawn(argv, options.dir or '.', '2>&1', {
        env = options.env,
        stdin = popen.opts.DEVNULL,
        stdout = popen.opts.PIPE,
        setsid = options.group,
        group_signal = options.group,
    })
    local output = {}
    repeat
        local chunk = handle:read({ timeout = math.max(deadline - clock.monotonic(), 0) })
        table.insert(output, chunk or '')
    until chunk == nil or chunk == ''
    local status = process.wait(handle, deadline - clock.monotonic())
    handle:close()
    return table.concat(output), status and status.exit_code
end

return process
