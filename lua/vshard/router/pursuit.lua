-- The general path of a routed call: it waits, retries, and follows its bucket.

local Lease = require('vshard.cluster.lease')
local call = require('vshard.cluster.call')
local consts = require('vshard.consts')
local diagnosis = require('vshard.router.diagnosis')
local errors = require('vshard.error')
local host = require('vshard.host')
local once = require('vshard.router.once')
local stats = require('vshard.cluster.stats')

local clock, count_call = host.clock, stats.count_call
local DEFAULT_TIMEOUT = consts.CALL_TIMEOUT_MIN

-- Redirects can be stale enough to form a loop, so every so many are replaced by a search.
local SEARCH_EVERY = 6
local SEARCH_PAUSE = 0.05

local array_mt = { __serialize = 'seq' }

local pursuit = {}

---@class vshard.Mode
---@field is_write boolean
---@field prefers_replica? boolean
---@field is_balanced? boolean
---@field has_receipts? boolean

---@type table<string, vshard.Mode> By the name of the function.
pursuit.MODES = {
    callrw = { is_write = true },
    callro = { is_write = false },
    callbro = { is_write = false, is_balanced = true },
    callre = { is_write = false, prefers_replica = true },
    callbre = { is_write = false, prefers_replica = true, is_balanced = true },
}

---An attempt on the fast path that gave anything but one result.
---@class vshard.FirstAttempt
---@field replicaset vshard.Replicaset
---@field link vshard.Link
---@field outcome vshard.Outcome
---@field value any

---What a routed call returns for the values of `vshard.storage.call` that begin with `true`.
---@param values any
---@return any, any
local function first_result(values)
    if type(values) == 'userdata' then
        return (select(2, host.wire.split_raw(values)))
    elseif type(values) ~= 'table' then
        return nil
    elseif host.is_null(values[2]) and not host.is_null(values[3]) then
        return values[2], values[3]
    end
    return values[2]
end

---The result of a routed future: its one value in an array, or `nil, err`.
---@param values any
---@param future vshard.Future
---@return any, any
local function unwrap(values, future)
    if type(values) == 'number' then
        return values
    elseif type(values) == 'userdata' then
        local ok, rest = host.wire.split_raw(values)
        if ok == true and rest then
            return rest
        end
        values = values:decode()
    end
    if values[1] ~= true then
        return nil, future:explain(errors.make(values[2]))
    elseif host.is_null(values[2]) and not host.is_null(values[3]) then
        return nil, errors.make(values[3])
    end
    return setmetatable({ values[2] }, array_mt)
end

---Corrects the route after a storage said that the bucket is not its to serve.
---@param router vshard.Router
---@param bucket integer
---@param attempts integer
---@param err vshard.Error
function pursuit.follow(router, bucket, attempts, err)
    if attempts % SEARCH_EVERY == 0 then
        router.routes:set(bucket, nil)
    elseif errors.name_of(err) ~= 'TRANSFER_IS_IN_PROGRESS' then
        router.routes:set(bucket, router.cluster:find(err.destination))
    end
end

---Searches for the request's bucket again and again, until the deadline.
---@param router vshard.Router
---@param request vshard.Request
---@return vshard.Replicaset?, vshard.Error?
function pursuit.find(router, request)
    local bucket = request.bucket --[[@as integer]]
    local routes, cluster, deadline = router.routes, router.cluster, request.deadline
    local found, cause = routes:locate(bucket, deadline, request.is_write)
    while not found and clock() < deadline and not (cluster.is_stopped or router.miscount) do
        host.sleep(math.min(SEARCH_PAUSE, deadline - clock()))
        local err
        found, err = routes:locate(bucket, deadline, request.is_write)
        -- A search that the deadline cut short tells less than the one before it.
        if err and not errors.is_timeout(err) then
            cause = err
        end
    end
    -- A first call learns of that while it waits for its route.
    if router.miscount then
        return nil, router:refusal()
    end
    return found, cause
end

---Follows the bucket from one replicaset to the next.
---@param router vshard.Router
---@param request vshard.Request
---@param first? vshard.FirstAttempt
---@return vshard.Replicaset? last_tried, string? outcome, any value_or_error
local function pursue(router, request, first)
    local replicaset, outcome, value, pause
    if first then
        replicaset = first.replicaset
        outcome, value, pause =
            call.perform(replicaset, request, first.link, first.outcome, first.value)
    end
    while pause or not replicaset do
        if pause and replicaset then
            pursuit.follow(router, request.bucket, request.attempts or 0, value)
            replicaset.stats.retries = replicaset.stats.retries + 1
            if request.deadline - clock() <= pause * 2 then
                break
            end
            host.sleep(pause)
        end
        local found, err = pursuit.find(router, request)
        if not found then
            -- A storage that named a destination which the config lacks has said more.
            local was_redirected = value and not host.is_null(value.destination)
            if was_redirected and errors.name_of(err) == 'NO_ROUTE_TO_BUCKET' then
                err = value
            end
            return replicaset, nil, err
        end
        replicaset = found
        outcome, value, pause = call.perform(replicaset, request)
    end
    return replicaset, outcome, value
end

---Raises an error if the router takes no calls, or an argument is wrong.
---@param router vshard.Router
---@param mode vshard.Mode
---@param bucket any
---@param func any
---@param args any
---@param opts any
---@param is_checked? boolean The fast path has sent it, to a router that may have stopped since.
---@return vshard.Request
function pursuit.request(router, mode, bucket, func, args, opts, is_checked)
    if not is_checked then
        router:check_enabled()
        router:check_bucket(bucket)
    end
    local request = call.request(func, args, opts, DEFAULT_TIMEOUT)
    request.bucket, request.is_write = bucket, mode.is_write
    request.prefers_replica, request.is_balanced = mode.prefers_replica, mode.is_balanced
    return request
end

---Returns what the call does.
---@param router vshard.Router
---@param request vshard.Request
---@param started number
---@param first? vshard.FirstAttempt
---@return any, any
function pursuit.run(router, request, started, first)
    request.deadline = request.deadline - (clock() - started)
    if not first then
        local flaw = call.flaw(request)
        if flaw then
            return nil, errors.make(flaw)
        elseif router.miscount then
            return nil, router:refusal()
        elseif request.deadline <= started and not (request.opts and request.opts.is_async) then
            return nil, diagnosis.explain(request, errors.timeout(), false)
        elseif request.once and request.is_write then
            request.args = once.wrap(router, request, request.func, request.args)
            request.users_func, request.func, request.has_receipt = request.func, once.NAME, true
        end
    end
    local last, outcome, value = pursue(router, request, first)
    if last then
        count_call(last.stats, started, not outcome)
    end
    if not outcome and request.has_receipt then
        value = once.explain(value, request.may_have_run)
    end
    value = diagnosis.conclude(router, request, started, outcome, value)
    if outcome == 'values' then
        return first_result(value)
    elseif outcome == 'future' then
        value.unwrap = unwrap
    elseif not outcome then
        return nil, value
    end
    return value
end

---A routed read whose attempts `send` makes, as reads. By 'callrw' it goes to the master, yet needs
---no bucket that takes writes. The storage then does not check its role, so it goes under a lease.
---@param router vshard.Router
---@param method string
---@param bucket integer
---@param func string
---@param args any[]
---@param opts table
---@param send fun(link: vshard.Link, of: vshard.Request, deadline: number): vshard.Outcome, any
---@return any, any
function pursuit.read_with(router, method, bucket, func, args, opts, send)
    local started = clock()
    local request = pursuit.request(router, pursuit.MODES[method], bucket, func, args, opts)
    function request.send(link, _, timeout)
        local deadline = clock() + timeout
        if request.is_write then
            local outcome, reason = Lease.await(link, deadline)
            if outcome then
                return outcome, reason
            end
        end
        return send(link, request, deadline)
    end
    return pursuit.run(router, request, started)
end

return pursuit
