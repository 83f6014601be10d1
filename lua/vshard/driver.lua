-- Runs the tasks of the native module in fibers; src/bindings/storage/tasks.rs is the other half.
-- A task says what it waits for, and the fiber does the waiting, so none yields in a Rust frame.

local host = require('vshard.host')
local native = require('vshard.native')
local tasks = require('vshard.tasks')

-- A background task that has failed is not begun again sooner than this.
local RESTART_PAUSE = 1

local shared = require('vshard.reload').keep('driver', {
    ---@type table<integer, vshard.Cond> Of the tasks that have had to wait.
    conds = {},
    ---@type table<string, any> The latest fiber of each name, for as long as it runs.
    fibers = {},
})

local driver = { fibers = shared.fibers }

---@param id integer
function driver.wake(id)
    local cond = shared.conds[id]
    if cond then
        cond:signal()
    end
end

---@param id integer
---@param step 'done'|'failed'|'wait'|'effect'
---@param first any
---@param second any
---@param ... any
---@return string step, any, any The step is 'done' or 'failed'.
local function carry_on(id, step, first, second, ...)
    if step == 'wait' then
        shared.conds[id] = shared.conds[id] or host.cond()
        shared.conds[id]:wait(first)
        host.check_cancelled()
    elseif step == 'effect' then
        local ok, value = pcall(second, ...)
        native.complete(first, ok, value)
    else
        shared.conds[id] = nil
        return step, first, second
    end
    return carry_on(id, native.poll_task(id, host.clock()))
end

---Runs a task in a fiber of its own. A fiber that is cancelled hands its task to a new one.
---@param name string
---@param id integer
---@param after_failure? fun()
function driver.spawn(name, id, after_failure)
    local fiber
    fiber = tasks.spawn('vshard.' .. name, function()
        local step, text = carry_on(id, native.poll_task(id, host.clock()))
        if shared.fibers[name] == fiber then
            shared.fibers[name] = nil
        end
        if step == 'failed' then
            tasks.note_crash(('%s: %s'):format(name, text))
            if after_failure then
                host.sleep(RESTART_PAUSE)
                after_failure()
            end
        end
    end, function()
        driver.spawn(name, id, after_failure)
    end)
    shared.fibers[name] = fiber
end

---Runs a task that has just been started to its end. If the caller is cancelled, another fiber
---does, since a protocol must not be cut short between two steps.
---@param id integer
---@param ... any What its first poll gave.
---@return any value, any err
function driver.finish(id, ...)
    local ok, step, value, err = pcall(carry_on, id, ...)
    if not ok then
        pcall(driver.spawn, 'task', id)
        error(step, 0)
    elseif step == 'failed' then
        tasks.note_crash(value)
        error(value, 0)
    end
    return value, err
end

---Like `finish`, for a task that only its caller wants: it ends where the caller is cancelled.
---@param id integer
---@param ... any What its first poll gave.
---@return any value, any err
function driver.run(id, ...)
    local ok, step, value, err = pcall(carry_on, id, ...)
    if not ok then
        shared.conds[id] = nil
        native.drop_task(id)
        error(step, 0)
    end
    return driver.finish(id, step, value, err)
end

return driver
