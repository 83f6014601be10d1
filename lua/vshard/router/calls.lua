-- Routed calls. The usual one, to a known bucket over an open link, makes its attempt here and
-- leaves no garbage. Anything else takes the general path, which waits, retries and reroutes.

local call = require('vshard.cluster.call')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local host = require('vshard.host')
local stats = require('vshard.cluster.stats')

local clock, count_call, is_special = host.clock, stats.count_call, call.is_special
local DEFAULT_TIMEOUT, FOREVER = consts.CALL_TIMEOUT_MIN, host.FOREVER

-- Redirects can be stale enough to form a loop, so every so many are replaced by a search.
local SEARCH_EVERY = 6
local SEARCH_PAUSE = 0.05

local array_mt = { __serialize = 'seq' }

---@class vshard.Mode
---@field is_write boolean
---@field prefers_replica? boolean
---@field is_balanced? boolean

---An attempt on the fast path that gave anything but one result.
---@class vshard.FirstAttempt
---@field replicaset vshard.Replicaset
---@field link vshard.Link
---@field outcome vshard.Outcome
---@field value any

---@alias vshard.Caller
---| fun(router: vshard.Router, bucket: integer, func: string, args: any, opts: any): any, any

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
---@return any, any
local function unwrap(values)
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
        return nil, errors.make(values[2])
    elseif host.is_null(values[2]) and not host.is_null(values[3]) then
        return nil, errors.make(values[3])
    end
    return setmetatable({ values[2] }, array_mt)
end

---Corrects the route after a storage said that the bucket is not its to serve.
---@param router vshard.Router
---@param request vshard.Request
---@param err vshard.Error
local function follow(router, request, err)
    local name = errors.name_of(err)
    if (request.attempts or 0) % SEARCH_EVERY == 0 then
        router.routes:set(request.bucket, nil)
    elseif name ~= 'TRANSFER_IS_IN_PROGRESS' then
        router.routes:set(request.bucket, router.cluster:find(err.destination))
    end
end

---Searches for the request's bucket again and again, until the deadline.
---@param router vshard.Router
---@param request vshard.Request
---@return vshard.Replicaset?, vshard.Error?
local function find(router, request)
    local bucket = request.bucket --[[@as integer]]
    local routes, cluster, deadline = router.routes, router.cluster, request.deadline
    local found, cause = routes:locate(bucket, deadline, request.is_write)
    while not found and clock() < deadline and not cluster.is_stopped do
        host.sleep(math.min(SEARCH_PAUSE, deadline - clock()))
        local err
        found, err = routes:locate(bucket, deadline, request.is_write)
        -- A search that the deadline cut short tells less than the one before it.
        if err and not errors.is_timeout(err) then
            cause = err
        end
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
            follow(router, request, value)
            replicaset.stats.retries = replicaset.stats.retries + 1
            if request.deadline - clock() <= pause * 2 then
                break
            end
            host.sleep(pause)
        end
        local found, err = find(router, request)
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

---@param router vshard.Router
---@param mode vshard.Mode
---@param bucket any
---@param func any
---@param args any
---@param opts any
---@param started number
---@param first? vshard.FirstAttempt
---@return any, any
local function call_generally(router, mode, bucket, func, args, opts, started, first)
    if not first then
        router:check_enabled()
        router:check_bucket(bucket)
    end
    local request = call.request(func, args, opts, DEFAULT_TIMEOUT)
    request.deadline = request.deadline - (clock() - started)
    request.bucket, request.is_write = bucket, mode.is_write
    request.prefers_replica, request.is_balanced = mode.prefers_replica, mode.is_balanced
    if not first then
        local flaw = call.flaw(request)
        if flaw then
            return nil, errors.make(flaw)
        elseif mode.is_write and router.write_refusal then
            return nil, errors.new('INVALID_CFG', router.write_refusal)
        elseif request.deadline <= started and not (request.opts and request.opts.is_async) then
            return nil, errors.timeout()
        end
    end
    local last, outcome, value = pursue(router, request, first)
    if last then
        count_call(last.stats, started, not outcome)
    end
    if outcome == 'values' then
        return first_result(value)
    elseif outcome == 'future' then
        value.unwrap = unwrap
    elseif not outcome then
        return nil, value
    end
    return value
end

---The timeout of a call whose options suit the fast path, or nil.
---@param opts any
---@return number?
local function plain_timeout(opts)
    if opts == nil then
        return DEFAULT_TIMEOUT
    elseif type(opts) ~= 'table' or is_special(opts) or opts.request_timeout then
        return nil
    end
    local timeout = opts.timeout or DEFAULT_TIMEOUT
    if type(timeout) == 'number' and timeout > 0 and timeout < FOREVER then
        return timeout
    end
end

---@param mode vshard.Mode
---@param shortcut? 'write_link'|'read_link' The field of a replicaset that holds the link to use.
---@return vshard.Caller
local function caller(mode, shortcut)
    local is_write = mode.is_write
    return function(router, bucket, func, args, opts)
        local started = clock()
        local owner = router.fast_routes[bucket]
        local link, timeout = owner and owner[shortcut], plain_timeout(opts)
        local is_well_formed = type(func) == 'string' and (args == nil or type(args) == 'table')
        if not (owner and link and timeout and is_well_formed) then
            return call_generally(router, mode, bucket, func, args, opts, started)
        end
        local outcome, value = link:call(func, args, bucket, is_write, timeout)
        if outcome == 'result' then
            count_call(owner.stats, started)
            return value
        end
        local first = { replicaset = owner, link = link, outcome = outcome, value = value }
        return call_generally(router, mode, bucket, func, args, opts, started, first)
    end
end

local calls = {
    callrw = caller({ is_write = true }, 'write_link'),
    callro = caller({ is_write = false }, 'read_link'),
    callbro = caller({ is_write = false, is_balanced = true }),
    callre = caller({ is_write = false, prefers_replica = true }),
    callbre = caller({ is_write = false, prefers_replica = true, is_balanced = true }),
}

---@param router vshard.Router
---@param bucket integer
---@param how? 'read'|'write'|{ mode: string?, prefer_replica: boolean?, balance: boolean? }
---@param func string
---@param args? table
---@param opts? vshard.CallOptions
---@return any, any
function calls.call(router, bucket, how, func, args, opts)
    local mode, prefers_replica, is_balanced = how, false, false
    if type(how) == 'table' then
        mode = how.mode
        prefers_replica, is_balanced = how.prefer_replica == true, how.balance == true
    end
    if mode == 'write' or host.is_null(mode) or mode == false then
        return calls.callrw(router, bucket, func, args, opts)
    elseif type(mode) ~= 'string' then
        error("Usage: call(bucket_id, mode, func, args, opts), where mode is 'read' or 'write'", 0)
    elseif mode ~= 'read' then
        return nil, errors.make("Unknown mode: expected 'read' or 'write'")
    end
    local read = is_balanced and calls.callbro or calls.callro
    if prefers_replica then
        read = is_balanced and calls.callbre or calls.callre
    end
    return read(router, bucket, func, args, opts)
end

return calls
