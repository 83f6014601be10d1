-- Fibers for a Lua that has none. They are coroutines, and they run while the program itself
-- waits in one of the module's functions.

local native = require('vshard.native')

local clock = native.clock

---One wait of one coroutine, or of the program if `thread` is nil.
---@class vshard.Wait
---@field thread? thread
---@field deadline number
---@field is_woken? boolean
---@field [1]? integer A descriptor.
---@field [2]? 'R'|'W'

---@type { waits: table<vshard.Wait, true>, current: thread? }
local state = require('vshard.reload').keep('scheduler', { waits = {} })

local scheduler = {}

---Sleeps until some wait is over, and resumes every fiber whose wait is.
local function run_once()
    local watched, soonest = {}, math.huge
    for wait in pairs(state.waits) do
        soonest = math.min(soonest, wait.is_woken and 0 or wait.deadline)
        if wait[1] then
            table.insert(watched, wait)
        end
    end
    -- Sockets come first: the program may have been away, and a reply that has long been there
    -- must count before the deadline of its call.
    local due = {}
    for i, is_ready in ipairs(native.poll(watched, math.max(soonest - clock(), 0))) do
        if is_ready then
            watched[i].is_woken, state.waits[watched[i]] = true, nil
            table.insert(due, watched[i])
        end
    end
    local now = clock()
    for wait in pairs(state.waits) do
        if wait.is_woken or wait.deadline <= now then
            table.insert(due, wait)
        end
    end
    for _, wait in ipairs(due) do
        state.waits[wait] = nil
        if wait.thread then
            state.current = wait.thread
            local ok, err = coroutine.resume(wait.thread)
            state.current = nil
            if not ok then
                io.stderr:write('vshard: a background fiber failed: ', tostring(err), '\n')
            end
        end
    end
end

---@param wait table
---@param timeout number
---@return boolean is_woken
local function block(wait, timeout)
    wait.thread, wait.deadline = state.current, clock() + timeout
    state.waits[wait] = true
    if wait.thread then
        coroutine.yield()
    end
    while state.waits[wait] do
        run_once()
    end
    return wait.is_woken == true
end

---@param _ string A name, which coroutines lack.
---@param fn function
---@param ... any
---@return thread
function scheduler.spawn(_, fn, ...)
    local args, count = { ... }, select('#', ...)
    local thread = coroutine.create(function()
        fn((table.unpack or unpack)(args, 1, count))
    end)
    state.waits[{ thread = thread, deadline = 0 }] = true
    return thread
end

---@param seconds number
function scheduler.sleep(seconds)
    block({}, seconds)
end

---@param descriptor integer
---@param mode 'R'|'W'
---@param timeout number
function scheduler.iowait(descriptor, mode, timeout)
    block({ descriptor, mode }, timeout)
end

---Takes in what happened since the last call: a new master, a closed connection.
function scheduler.catch_up()
    if not state.current then
        scheduler.sleep(0)
    end
end

local Cond = require('vshard.reload').class('Cond')

---@param timeout number
---@return boolean
function Cond:wait(timeout)
    local wait = {}
    self[wait] = true
    local is_woken = block(wait, timeout)
    self[wait] = nil
    return is_woken
end

function Cond:broadcast()
    for wait in pairs(self) do
        wait.is_woken = true
    end
end

-- Every waiter checks its condition again, so waking more than one does no harm.
Cond.signal = Cond.broadcast

---@return vshard.Cond
function scheduler.cond()
    return setmetatable({}, Cond)
end

return scheduler
