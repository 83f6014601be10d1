-- Starts, kills and talks to the demo's storages, as an init system and an operator would.
-- They live in a temporary directory, which goes with them when the demo ends.

local fiber = require('fiber')
local fio = require('fio')
local net_box = require('net.box')
local popen = require('popen')

local STORAGE = fio.dirname(fio.abspath(debug.getinfo(1, 'S').source:sub(2))) .. '/storage.lua'
local TARANTOOL = fio.readlink('/proc/self/exe')

local instances = { is_ending = false }
local processes = {}

local directory = assert(fio.tempdir())
fio.chdir(directory)

-- Runs on `os.exit`, Ctrl-C and SIGTERM alike.
box.ctl.on_shutdown(function()
    instances.is_ending = true
    for _, name in ipairs(instances.running()) do
        instances.kill(name)
    end
    fio.rmtree(directory)
end)

local function log_path(name)
    return ('%s/%s.log'):format(directory, name)
end

function instances.start(name, replicasets, role)
    assert(not instances.is_ending)
    local env = os.environ()
    env.LOG = log_path(name)
    local script = 'exec "$0" "$@" >>"$LOG" 2>&1'
    processes[name] = assert(popen.new(
        { '/bin/sh', '-c', script, TARANTOOL, STORAGE, name, replicasets, role },
        -- A session of its own keeps Ctrl-C from it: the shutdown above ends it instead.
        { env = env, stdin = popen.opts.DEVNULL, setsid = true }
    ))
end

function instances.kill(name)
    local process = processes[name]
    if process then
        process:kill()
        process:wait()
        processes[name] = nil
    end
end

-- The names of the running instances, in order.
function instances.running()
    local names = {}
    for name in pairs(processes) do
        table.insert(names, name)
    end
    table.sort(names)
    return names
end

-- Runs Lua code on an instance, once it is up.
function instances.eval(name, code, ...)
    local deadline = fiber.clock() + 60
    while processes[name].status.state == popen.state.ALIVE and fiber.clock() < deadline do
        local connection = net_box.connect(('operator:secret@unix/:./%s.sock'):format(name))
        if connection:is_connected() then
            local result = connection:eval(code, { ... })
            connection:close()
            return result
        end
        connection:close()
        fiber.sleep(0.05)
    end
    error(('%s is not up:\n%s'):format(name, assert(io.open(log_path(name))):read('*a')))
end

return instances
