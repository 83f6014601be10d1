-- One real Tarantool process with vshard loaded, under a test's control.

local channel = require('harness.channel')
local fio = require('fio')
local paths = require('harness.paths')
local popen = require('popen')
local process = require('harness.process')
local socket = require('socket')
local t = require('harness.test')

local Node = {}
Node.__index = Node

-- `kind` is one that `paths.environment` takes. It may be changed between `kill` and `spawn`.
function Node.new(name, dir, kind)
    assert(fio.mktree(dir))
    return setmetatable({ name = name, dir = dir, kind = kind or 'ours', idle = {} }, Node)
end

function Node:spawn()
    local env = paths.environment(self.kind)
    env.NODE_NAME = self.name
    fio.unlink(self.dir .. '/control.sock')
    self.handle = process.spawn(
        { paths.tarantool, paths.suites .. '/harness/node_main.lua' },
        self.dir,
        '>>node.log 2>&1',
        { env = env, stdin = popen.opts.PIPE }
    )
    self.pid = self.handle.pid
    local control = t.wait(self.name .. ' to start', function()
        local peer = socket.tcp_connect('unix/', self.dir .. '/control.sock')
        return peer or (not self:is_running() and 'ended'), self:log()
    end)
    if control == 'ended' then
        error(self.name .. ' ended as it started:\n' .. self:log(), 2)
    end
    self.idle = { control }
    return self
end

-- Runs `fn(...)` on the node and returns its results. `fn` travels as bytecode, so it can
-- have no upvalues. Several fibers may call at once.
function Node:exec(fn, ...)
    assert(debug.getupvalue(fn, 1) == nil, 'a function sent to a node can have no upvalues')
    local idle = self.idle
    local control = table.remove(idle) or socket.tcp_connect('unix/', self.dir .. '/control.sock')
    local reply = control
        and channel.send(control, { code = string.dump(fn), args = channel.pack(...) })
        and channel.receive(control, self.timeout or 120)
    if not reply then
        error(self.name .. ' did not answer', 2)
    end
    table.insert(idle, control)
    if not table.remove(reply, 1) then
        error(self.name .. ': ' .. tostring(reply[1]), 2)
    end
    return channel.unpack(reply)
end

-- Calls a function of the node by its dotted name.
function Node:call(name, ...)
    return self:exec(function(path, ...)
        local target = _G
        for part in path:gmatch('[^.]+') do
            target = target[part]
        end
        return target(...)
    end, name, ...)
end

function Node:signal(name)
    self.handle:signal(popen.signal[name])
end

function Node:freeze()
    self:signal('SIGSTOP')
end

function Node:thaw()
    self:signal('SIGCONT')
end

function Node:is_running()
    return self.handle ~= nil and self.handle.status.state == popen.state.ALIVE
end

-- Ends the process, with SIGKILL unless told otherwise, and returns how it ended.
function Node:kill(signal)
    if self.handle == nil then
        return nil
    end
    if self:is_running() then
        self:signal(signal or 'SIGKILL')
    end
    local status = process.wait(self.handle, 30)
    self.handle:close()
    self.handle = nil
    for _, control in ipairs(self.idle) do
        control:close()
    end
    self.idle = {}
    return status
end

function Node:log()
    local file = io.open(self.dir .. '/node.log')
    if file == nil then
        return ''
    end
    local text = file:read('*a')
    file:close()
    return text
end

return Node
