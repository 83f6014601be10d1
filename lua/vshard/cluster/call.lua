-- Carries one request through its attempts in one replicaset. What follows each failure is
-- decided in src/routing/retry.rs.

local AsyncWrite = require('vshard.cluster.async_write')
local Future = require('vshard.cluster.future')
local Lease = require('vshard.cluster.lease')
local choice = require('vshard.cluster.choice')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

---@class vshard.CallOptions
---@field timeout? number Seconds for the whole call, with all its waits and retries.
---@field request_timeout? number Seconds for one attempt of a read.
---@field retry? boolean A routed write is sent again after a failure, and takes effect once.
---@field idempotency_key? string The same, across calls and routers.
---@field is_async? boolean Return a future at once.
---@field return_raw? boolean Leave the results encoded.
---@field on_push? fun(context: any, message: any)
---@field on_push_ctx? any
---@field buffer? any An `ibuf` to receive the encoded reply.
---@field skip_header? boolean

---@class vshard.Request
---@field func string
---@field args any
---@field deadline number
---@field switchover_deadline? number A later one, for the wait of an async write in a switchover.
---@field bucket? integer Present in a routed call.
---@field is_write? boolean It goes to the master, and is not repeated if it may have run.
---@field instance? vshard.Instance It goes to this instance, whatever its role.
---@field prefers_master? boolean
---@field prefers_replica? boolean
---@field is_balanced? boolean
---@field needs_reads? boolean No replica will do but one of ours.
---@field attempt_timeout? number
---@field send? vshard.Sender Makes each attempt, in place of a plain call.
---@field opts? vshard.CallOptions Present if they change how the reply is delivered.
---@field is_internal? boolean The function refuses by returning `nil, err`, as storages do.
---@field gives_up_on_dead? boolean It does not wait for an instance that is known to be down.
---@field written? any The token of its session.
---@field once? true|string The caller has asked for `retry`, or has given this key.
---@field has_receipt? boolean It has been made a call that takes effect once.
---@field may_have_run? boolean Such a call has had an attempt whose outcome is not known.
---@field users_func? string The function that was asked for, if `func` is one that runs it.
---@field attempts? integer
---@field tried? table<vshard.Instance, true>
---@field link? vshard.Link The one that carried the last attempt.
---@field outcome? string How that ended.

---@alias vshard.Sender
---| fun(link: vshard.Link, request: vshard.Request, timeout: number): vshard.Outcome, any

local ACCESS_DENIED, NO_SUCH_PROC = 42, 33

local FAILURE_BY_REFUSAL = {
    NON_MASTER = 'not_master',
    WRONG_BUCKET = 'wrong_bucket',
    BUCKET_IS_LOCKED = 'wrong_bucket',
    TRANSFER_IS_IN_PROGRESS = 'wrong_bucket',
    REPLICA_IS_BEHIND = 'behind',
    OUTCOME_UNKNOWN = 'lost',
    STORAGE_IS_DISABLED = 'unavailable',
}

-- Tuples and msgpack objects serve as arrays too.
local MAY_BE_ARRAY = { table = true, cdata = true, userdata = true }

local DELIVERY_OPTIONS = { 'is_async', 'on_push', 'return_raw', 'buffer', 'skip_header' }

local FOREVER = host.FOREVER

-- The caller of an async write may give its timeout only to the future, as crud does. Such a write
-- waits this long for a switchover, which by default has ended by then.
local SWITCHOVER_PATIENCE = 2 * native.SWITCHOVER_TIMEOUT

-- Upstream hands a write's options to `net.box`, which refuses unknown ones in every release from
-- 2.11 on. Applications on earlier ones may pass anything.
local MAJOR, MINOR = (rawget(_G, '_TARANTOOL') or ''):match('^(%d+)%.(%d+)')
local IGNORES_UNKNOWN_OPTIONS = MAJOR and MAJOR * 100 + MINOR < 211

local call = {}

call.SERVICE = 'vshard.storage._call'
call.NEEDS_BUCKET = 'only a routed write takes retry or idempotency_key: a receipt needs a bucket'

---@type vshard.Request
local OWN_REQUEST = { func = call.SERVICE, is_internal = true, deadline = 0 }

---Whether the options change how the reply is delivered.
---@param opts vshard.CallOptions
---@return any
local function is_special(opts)
    return opts.is_async or opts.on_push or opts.return_raw or opts.buffer
end

---A copy of those options, if any is set. The caller may change its table before the reply comes.
---@param opts vshard.CallOptions
---@return vshard.CallOptions?
local function delivery_options(opts)
    if not is_special(opts) then
        return nil
    end
    local copy = { on_push_ctx = opts.on_push_ctx }
    for _, name in ipairs(DELIVERY_OPTIONS) do
        if not host.is_null(opts[name]) then
            copy[name] = opts[name]
        end
    end
    return is_special(copy) and copy or nil
end

---What a storage's refusal means for the next attempt: see `Failure` in src/routing/retry.rs.
---@param err any
---@return string
function call.failure_of(err)
    return FAILURE_BY_REFUSAL[errors.name_of(err)] or 'other'
end

---The timeout of a call whose options suit a fast path, or nil.
---@param opts any
---@param default? number
---@return number?
function call.plain_timeout(opts, default)
    if opts == nil then
        return default
    elseif type(opts) ~= 'table' or is_special(opts) or opts.request_timeout then
        return nil
    elseif opts.retry or opts.idempotency_key then
        return nil
    end
    local timeout = opts.timeout or default
    if type(timeout) == 'number' and timeout > 0 and timeout < FOREVER then
        return timeout
    end
end

---@param value any
---@return boolean
local function is_number(value)
    return type(value) == 'number' and value == value
end

---@param opts vshard.CallOptions
---@return true|string|nil
local function read_once(opts)
    local retry, key = host.lower(opts.retry), host.lower(opts.idempotency_key)
    if retry ~= nil and type(retry) ~= 'boolean' then
        error('Usage: the option retry is true or false', 0)
    elseif key ~= nil and (type(key) ~= 'string' or key == '' or #key > native.KEY_BYTES) then
        error(('Usage: idempotency_key is a string of 1 to %d bytes'):format(native.KEY_BYTES), 0)
    end
    return key or retry or nil
end

---A request from a user's arguments. Raises an error if they are of the wrong types.
---@param func any
---@param args any
---@param opts any
---@param default_timeout number
---@return vshard.Request
function call.request(func, args, opts, default_timeout)
    if host.is_null(opts) or opts == false then
        opts = {}
    elseif type(opts) ~= 'table' then
        error('Usage: call(..., func, args, opts), where opts is a table', 0)
    end
    local timeout, attempt_timeout = host.lower(opts.timeout), host.lower(opts.request_timeout)
    local has_timeout = timeout
    timeout = timeout or default_timeout
    local longest_attempt = attempt_timeout or timeout
    if not (is_number(timeout) and is_number(longest_attempt)) then
        error('Usage: call(..., func, args, opts), where the timeouts are numbers', 0)
    elseif longest_attempt > timeout then
        error('request_timeout must be <= timeout', 0)
    end
    local delivery = delivery_options(opts)
    if delivery and delivery.buffer and not host.is_tarantool then
        error('the option buffer needs Tarantool', 0)
    elseif delivery and delivery.return_raw and not host.wire.has_raw_values then
        error('the option return_raw needs Tarantool 2.10 or later', 0)
    end
    return {
        func = func,
        args = args,
        deadline = host.clock() + math.min(timeout, host.FOREVER),
        switchover_deadline = delivery and not has_timeout and host.clock() + SWITCHOVER_PATIENCE
            or nil,
        attempt_timeout = attempt_timeout,
        opts = delivery,
        once = read_once(opts),
    }
end

---Why a request cannot be sent at all, if it cannot.
---@param request vshard.Request
---@return any
function call.flaw(request)
    local args, opts = request.args, request.opts
    if type(request.func) ~= 'string' then
        return "the function's name must be a string"
    elseif not host.is_null(args) and not MAY_BE_ARRAY[type(args)] then
        return "the function's arguments must be an array"
    elseif opts and opts.is_async and (opts.on_push or opts.on_push_ctx) then
        return 'an async call takes no on_push: read its pushes with future:pairs()'
    elseif request.once and request.is_write and not request.bucket then
        return call.NEEDS_BUCKET
    elseif request.once and request.is_write and opts and opts.is_async then
        return 'an async call takes no retry or idempotency_key: make the call in a fiber instead'
    elseif request.attempt_timeout and request.is_write and not request.send then
        if IGNORES_UNKNOWN_OPTIONS then
            return nil
        end
        local text = 'a write takes no request_timeout: it is never repeated after a timeout'
        return host.is_tarantool and box.error.new(box.error.ILLEGAL_PARAMS, text) or text
    end
end

---Gives `on_push` each pushed message, until the call ends or the deadline passes.
---@param future vshard.Future
---@param opts vshard.CallOptions
---@param deadline number
local function relay_pushes(future, opts, deadline)
    local seen = 0
    while future:await(math.max(deadline - host.clock(), 0), seen) and future.pushes[seen + 1] do
        seen = seen + 1
        opts.on_push(opts.on_push_ctx, future.pushes[seen][1])
        future.pushes[seen] = {}
    end
end

---Waits until a direct write may be queued. Otherwise returns how its attempt has ended.
---@param link vshard.Link
---@param request vshard.Request
---@return vshard.Outcome?, string?
local function await_lease(link, request)
    if request.instance then
        return Lease.request(link)
    end
    -- The async writes that were made before this one go first.
    local replicaset = link.instance.replicaset
    while replicaset.last_async_write do
        if not replicaset:wait(request.deadline) then
            return 'timed_out'
        end
    end
    return Lease.await(link, request.deadline)
end

---@param link vshard.Link
---@param request vshard.Request
---@return vshard.Outcome|'future', any
local function attempt(link, request)
    local opts = request.opts
    if request.is_write and not (request.is_internal or request.send) then
        if opts and opts.is_async then
            local future = AsyncWrite.start(link, request)
            return future.outcome or 'future', future.outcome and future.value or future
        elseif not request.bucket then
            local outcome, reason = await_lease(link, request)
            if outcome then
                return outcome, reason
            end
        end
    end
    local timeout = math.max(request.deadline - host.clock(), 0)
    if request.attempt_timeout and not request.is_write then
        timeout = math.max(math.min(timeout, request.attempt_timeout), 0)
    end
    if request.send then
        return request.send(link, request, timeout)
    elseif not opts then
        local bucket, is_write = request.bucket or 0, request.is_write == true
        return link:call(request.func, request.args, bucket, is_write, timeout)
    end
    local future, deadline = Future.start(link, request), host.clock() + timeout
    if opts.is_async and not future.outcome then
        return 'future', future
    end
    if opts.on_push then
        link:guard(future, relay_pushes, opts, deadline)
    end
    link:wait_on(future, deadline)
    local outcome = future.outcome --[[@as vshard.Outcome]]
    return outcome, future.value
end

---An error that one of the storage's own functions raised, and whether it shows that the storage
---ran nothing. A user's function may raise the same errors after it has done a part of its work.
---@param err vshard.Error
---@return string failure, vshard.Error
local function classify_raised(err)
    err = errors.from_string(err.message) or err
    local is_shut = (err.code == ACCESS_DENIED or err.code == NO_SUCH_PROC)
        and err.type ~= 'ShardingError'
        and err.message:find("'vshard.storage.", 1, true)
    local is_unavailable = is_shut or errors.name_of(err) == 'STORAGE_IS_DISABLED'
    return is_unavailable and 'unavailable' or 'other', err
end

call.classify_raised = classify_raised

---Nothing if the attempt went well.
---@param request vshard.Request
---@param link vshard.Link
---@param outcome vshard.Outcome|'future'
---@param value any
---@return string? failure, vshard.Error?
local function classify(request, link, outcome, value)
    if outcome == 'result' or outcome == 'future' then
        return nil
    elseif outcome ~= 'values' then
        local err = Future.error_of(link, outcome --[[@as vshard.Outcome]], value)
        if outcome ~= 'raised' then
            return outcome, err
        elseif request.bucket or request.func:find('^vshard%.') then
            return classify_raised(err)
        end
        return 'other', err
    elseif type(value) == 'number' or not (request.bucket or request.is_internal) then
        return nil
    end
    if type(value) == 'userdata' then
        if host.wire.split_raw(value) == true then
            return nil
        end
        value = value:decode()
    end
    -- A storage refuses with `nil, err`. A routed function that failed gives `false, err`.
    if host.is_null(value[1]) and not host.is_null(value[2]) then
        local failure = FAILURE_BY_REFUSAL[errors.name_of(value[2])]
        -- Only a routed call can look for its bucket elsewhere.
        if not failure or (failure == 'wrong_bucket' and not request.bucket) then
            failure = 'other'
        end
        return failure, errors.make(value[2])
    elseif request.bucket and value[1] ~= true then
        return 'other', errors.make(host.lower(value[2]) or 'the storage gave no result')
    end
end

---Returns the outcome 'result', 'values' or 'future' and its value; or nil, an error, and for a
---bucket that is elsewhere the pause before it is looked for.
---The last three arguments describe a first attempt that the caller has made itself.
---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@param link? vshard.Link
---@param outcome? vshard.Outcome|'future'
---@param value? any
---@return string? outcome, any value_or_error, number? pause
function call.perform(replicaset, request, link, outcome, value)
    if not request.is_write and (request.attempt_timeout or FOREVER) <= 0 then
        return nil, errors.timeout()
    end
    local failure, err
    while true do
        if not outcome then
            local outage
            link, outage = choice.link(replicaset, request)
            if not link then
                return nil, outage, replicaset.is_removed and 0 or nil
            end
            outcome, value = attempt(link, request)
        end
        ---@cast link vshard.Link
        request.link, request.outcome = link, outcome
        local earlier = err
        failure, err = classify(request, link, outcome, value)
        if not failure then
            return outcome, value
        end
        request.attempts = (request.attempts or 0) + 1
        local is_write = request.is_write == true
        local next_step, pause, recheck = native.retry(
            failure,
            is_write,
            replicaset.is_auto,
            request.attempts,
            request.has_receipt
        )
        request.may_have_run = request.may_have_run or request.has_receipt and failure == 'lost'
        if failure == 'timed_out' then
            replicaset.cluster.native:note_timeout(replicaset.id, link.instance.id)
        end
        if recheck then
            replicaset:recheck()
        end
        if failure == 'not_master' then
            replicaset:connect_candidates()
        end
        if not is_write then
            choice.pass_over(request, link.instance)
            request.prefers_master = request.prefers_master or failure == 'behind'
        end
        if next_step == 'reroute' then
            return nil, err, pause
        elseif next_step == 'return' or (request.opts and request.opts.is_async) then
            return nil, err
        end
        -- An attempt with no time left could only turn a known refusal into an unknown outcome.
        replicaset:wait(request.deadline, pause)
        if request.deadline - host.clock() <= pause then
            if failure == 'unavailable' and not is_write and not request.instance then
                err = errors.new('REPLICASET_IN_BACKOFF', replicaset.id, err)
            elseif failure == 'timed_out' and earlier then
                err = earlier
            end
            return nil, err
        end
        replicaset.stats.retries = replicaset.stats.retries + 1
        outcome = nil
    end
end

---Makes one of the module's own calls. Returns the first result, or `nil, err`.
---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@return any, vshard.Error?
function call.ask(replicaset, request)
    request.is_internal = true
    local outcome, value = call.perform(replicaset, request)
    if outcome then
        return host.lower(value[1])
    end
    return nil, value
end

---Like `ask`, of a replicaset's master.
---@param replicaset vshard.Replicaset
---@param func string
---@param args table
---@param timeout number
---@return any, vshard.Error?
function call.master(replicaset, func, args, timeout)
    local deadline = host.clock() + timeout
    return call.ask(replicaset, { func = func, args = args, deadline = deadline, is_write = true })
end

---Starts one of the module's own calls on one connection, with no retries.
---@param link vshard.Link
---@param func string
---@param args table|string
---@param opts? vshard.CallOptions
---@param cond? vshard.Cond As for `Future.start`.
---@return vshard.Future
function call.start(link, func, args, opts, cond)
    return Future.start(link, { func = func, args = args, opts = opts, deadline = 0 }, cond)
end

---Waits for a call from `start`, and gives it up at the deadline. Returns its first result, or
---`nil, err` and the kind of failure.
---@param future vshard.Future
---@param deadline number
---@return any, vshard.Error?, string?
function call.finish(future, deadline)
    future.link:wait_on(future, deadline)
    local failure, err =
        classify(OWN_REQUEST, future.link, future.outcome --[[@as vshard.Outcome]], future.value)
    if failure then
        return nil, err, failure
    end
    return host.lower(future.value[1])
end

return call
