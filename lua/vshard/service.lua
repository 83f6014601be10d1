-- A background fiber that repeats one step, at the pause that the step asks for or when woken.

local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local tasks = require('vshard.tasks')

local FIRST_BACKOFF = 0.02
local LONGEST_BACKOFF = 2
local LASTING_TIME = 2

---Returns the pause until the next step. With no pause, the service backs off; then the second
---result says what is wrong, if anything is.
---@alias vshard.Step fun(service: vshard.Service): number?, string?

---@class vshard.Service
---@field name string
---@field step vshard.Step
---@field activity string
---@field problem? string Why the last step failed.
---@field fiber? any
---@field private fiber_name string
---@field private steps integer
---@field private problem_since number
---@field private backoff number
---@field private run? { cond: vshard.Cond, is_due: boolean } Present while it runs.
local Service = require('vshard.reload').class('Service')

---@param name string
---@param fiber_name string
---@param step vshard.Step
---@return vshard.Service
function Service.new(name, fiber_name, step)
    local service = { name = name, fiber_name = fiber_name, step = step, steps = 0 }
    return setmetatable(service, Service)
end

---The process's one service of this name. After a reload its next step runs the new code.
---@param name string
---@param step vshard.Step
---@return vshard.Service
function Service.single(name, step)
    local fresh = Service.new(name, 'vshard.' .. name, step)
    local service = require('vshard.reload').keep('service.' .. name, fresh)
    service.step = step
    return service
end

---@private
---@param run { cond: vshard.Cond, is_due: boolean }
function Service:repeat_steps(run)
    local logged
    while self.run == run do
        run.is_due = false
        local ok, pause, problem = pcall(self.step, self)
        host.check_cancelled()
        if self.run ~= run then
            return
        end
        if not ok then
            pause, problem = nil, errors.describe(pause)
        end
        -- A first failure is often gone by the second try.
        if not problem then
            logged = nil
        elseif problem == self.problem and problem ~= logged then
            logged = problem
            log.warn('%s: %s', self.name, problem)
        end
        self.problem_since = problem == self.problem and self.problem_since or host.clock()
        self.problem, self.steps = problem, self.steps + 1
        self.activity = pause and 'idling' or 'backoff'
        local wait = pause or self.backoff
        self.backoff = pause and FIRST_BACKOFF or math.min(wait * 2, LONGEST_BACKOFF)
        run.cond:wait(run.is_due and 0 or wait)
        host.check_cancelled()
    end
end

function Service:start()
    if self.run then
        return
    end
    local run = { cond = host.cond(), is_due = true }
    self.run, self.activity, self.problem, self.backoff = run, 'starting', nil, FIRST_BACKOFF
    self.fiber = tasks.spawn(self.fiber_name, function()
        self:repeat_steps(run)
    end, function()
        if self.run == run then
            self:stop()
            self:start()
        end
    end)
end

---A step that is under way runs to its end: cancelling it could cut a write to disk short.
function Service:stop()
    self:wakeup()
    self.run, self.fiber, self.problem = nil, nil, nil
end

---@param should_run any
function Service:set_running(should_run)
    if should_run then
        self:start()
    else
        self:stop()
    end
end

---@return boolean
function Service:is_running()
    return self.run ~= nil
end

---A wakeup during a step brings on another step.
function Service:wakeup()
    if self.run then
        self.run.is_due = true
        self.run.cond:signal()
    end
end

---The problem, if it has outlasted those that come and go in normal work.
---@return string?
function Service:lasting_problem()
    return self.problem and host.clock() > self.problem_since + LASTING_TIME and self.problem or nil
end

---Nil unless the service runs.
---@return table?
function Service:info()
    if not self.run then
        return nil
    end
    return {
        name = self.name,
        status = self.problem and 'error' or 'ok',
        status_idx = self.steps,
        activity = self.activity,
        error = self.problem or '',
    }
end

return Service
