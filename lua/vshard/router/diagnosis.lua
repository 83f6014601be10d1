-- Says where a routed call went and what it waited for: in its error, or in a slow call's log.

local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')

local NO_CONNECTION = 77

---@alias vshard.Awaited 'connection'|'function'|'master'|'move'|'replica'|'route'

---@type table<string, vshard.Awaited> A call returns these errors only when it cannot wait longer.
local AWAITED_BY_ERROR = {
    BUCKET_IS_LOCKED = 'move',
    MISSING_MASTER = 'master',
    NON_MASTER = 'master',
    NO_ROUTE_TO_BUCKET = 'route',
    REPLICASET_IN_BACKOFF = 'connection',
    REPLICA_IS_BEHIND = 'replica',
    STORAGE_IS_DISABLED = 'connection',
    TRANSFER_IS_IN_PROGRESS = 'move',
    UNREACHABLE_REPLICASET = 'connection',
    WRONG_BUCKET = 'move',
}

local diagnosis = {}

---@param request vshard.Request
---@param err vshard.Error
---@return vshard.Awaited?
local function awaited(request, err)
    local name, outcome, link = errors.name_of(err), request.outcome, request.link
    if name == 'OUTCOME_UNKNOWN' and type(err.prev) == 'table' then
        return awaited(request, err.prev)
    elseif name == 'MISSING_MASTER' and not request.is_write then
        -- Any instance would have served it.
        return 'connection'
    elseif name then
        return AWAITED_BY_ERROR[name]
    elseif err.code == NO_CONNECTION then
        -- Without a receipt, a write that may have run is not repeated, and so waits for nothing.
        local is_final = outcome == 'lost' and request.is_write and not request.has_receipt
        return not is_final and 'connection' or nil
    elseif not errors.is_timeout(err) then
        return nil
    elseif outcome == 'timed_out' then
        return link and link.is_silent and 'connection' or 'function'
    elseif host.clock() >= request.deadline then
        return outcome == 'values' and 'move' or 'route'
    end
end

---A copy of the error with fields that describe the call, since several calls may share one error.
---Fields that it has already stay as they are.
---@param request vshard.Request
---@param err any
---@param waited_for? vshard.Awaited|false By default, what the error shows.
---@return any
function diagnosis.explain(request, err, waited_for)
    if type(err) ~= 'table' then
        return err
    elseif waited_for == nil and not (request.opts and request.opts.is_async) then
        waited_for = awaited(request, err)
    end
    local explained = {
        func = request.users_func or request.func,
        bucket_id = request.bucket,
        instance = request.link and request.link.instance.id,
        attempts = request.attempts or 0,
        waited_for = waited_for or nil,
    }
    for key, value in pairs(err) do
        explained[key] = value
    end
    return setmetatable(explained, getmetatable(err))
end

---Makes the function with which a routed future explains its errors.
---@param request vshard.Request It has just been sent.
---@return fun(future: vshard.Future, err: any): any
local function explainer_of_future(request)
    local func, bucket, attempts =
        request.users_func or request.func, request.bucket, (request.attempts or 0) + 1
    return function(future, err)
        local sent = { func = func, bucket = bucket, link = future.link, attempts = attempts }
        local is_running = not future.outcome and errors.is_timeout(err)
        return diagnosis.explain(sent --[[@as vshard.Request]], err, is_running and 'function')
    end
end

---The log rations these lines by router. They never have the arguments.
---@param router vshard.Router
---@param seconds number
---@param func string
---@param bucket integer
---@param link? vshard.Link Of the last attempt.
---@param failures? integer Attempts that failed.
---@param err? any From `explain`.
function diagnosis.log_slow(router, seconds, func, bucket, link, failures, err)
    local ending = ('attempt %d succeeded'):format((failures or 0) + 1)
    if err ~= nil then
        local waited_for = type(err) == 'table' and err.waited_for
        ending = ('failed, with %d attempts made'):format(failures or 0)
            .. (waited_for and ', waiting for the ' .. tostring(waited_for) or '')
    end
    local format = 'router %s: a slow call of %s on bucket %s took %s s on %s, and %s'
    local instance = link and 'instance ' .. link.instance.label or 'no instance'
    log.warn(
        format,
        router.name,
        func:sub(1, 200),
        bucket,
        ('%.3f'):format(seconds),
        instance,
        ending
    )
end

---Ends a call on the general path. Returns its value, or its error explained.
---@param router vshard.Router
---@param request vshard.Request
---@param started number
---@param outcome? string Nil if it has failed.
---@param value any
---@return any
function diagnosis.conclude(router, request, started, outcome, value)
    if outcome == 'future' then
        value.explain = explainer_of_future(request)
    elseif not outcome then
        value = diagnosis.explain(request, value)
    end
    local seconds, bucket = host.clock() - started, request.bucket --[[@as integer]]
    if seconds > router.slow_after then
        local err = not outcome and value or nil
        diagnosis.log_slow(
            router,
            seconds,
            request.users_func or request.func,
            bucket,
            request.link,
            request.attempts,
            err
        )
    end
    return value
end

return diagnosis
