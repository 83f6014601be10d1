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

---@param router vshard.Router
---@param request vshard.Request
---@param replicaset? vshard.Replicaset Where the caller made a first attempt, which `...` describes.
---@return vshard.Replicaset? last_tried, string? outcome, any value_or_error
local function pursue(router, request, replicaset, ...)
    local routes, bucket = router.routes, request.bucket --[[@as integer]]
    local outcome, value, pause
    if replicaset then
        outcome, value, pause = call.perform(replicaset, request, ...)
    end
    while not replicaset or pause do
        if replicaset then
            follow(router, request, value)
            replicaset.stats.retries = replicaset.stats.retries + 1
            if request.deadline - clock() <= pause * 2 then
                break
            end
            host.sleep(pause)
        end
        local found, err = routes:locate(bucket, request.deadline, request.is_write)
        while not found and clock() < request.deadline and not router.cluster.is_stopped do
            host.sleep(math.min(SEARCH_PAUSE, math.max(request.deadline - clock(), 0)))
            local earlier = err
            found, err = routes:locate(bucket, request.deadline, request.is_write)
            err = err and errors.is_timeout(err) and earlier or err
        end
        if not found then
            return replicaset,
                nil,
                errors.name_of(err) == 'NO_ROUTE_TO_BUCKET' and value and host.lower(
                    value.destination
                ) and value or err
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
---@param replicaset? vshard.Replicaset
---@param ... any As for `pursue`.
---@return any, any
local function call_generally(router, mode, bucket, func, args, opts, started, replicaset, ...)
    if not replicaset then
        router:check_enabled()
        router:check_bucket(bucket)
    end
    local request = call.request(func, args, opts, DEFAULT_TIMEOUT)
    request.deadline = request.deadline - (clock() - started)
    request.bucket, request.is_write = bucket, mode.is_write
    request.prefers_replica, request.is_balanced = mode.prefers_replica, mode.is_balanced
    if not replicaset then
        local flaw = call.flaw(request)
        if flaw then
            return nil, errors.make(flaw)
        elseif mode.is_write and router.write_refusal then
            return nil, errors.new('INVALID_CFG', router.write_refusal)
        elseif request.deadline <= started and not (request.opts and request.opts.is_async) then
            return nil, errors.timeout()
        end
    end
    local last, outcome, value = pursue(router, request, replicaset, ...)
    if last then
        count_call(last.stats, clock() - started)
        last.stats.errors = last.stats.errors + (outcome and 0 or 1)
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

---@param mode vshard.Mode
---@param shortcut? 'write_link'|'read_link' The field of a replicaset that holds the link to use.
---@return fun(router: vshard.Router, bucket: integer, func: string, args: table?, opts: vshard.CallOptions?): any, any
local function caller(mode, shortcut)
    local is_write = mode.is_write
    return function(router, bucket, func, args, opts)
        local started = clock()
        local replicaset = router.fast_routes[bucket]
        local link = replicaset and replicaset[shortcut]
        local timeout = DEFAULT_TIMEOUT
        if opts ~= nil then
            local is_plain = type(opts) == 'table'
                and not is_special(opts)
                and not opts.request_timeout
            timeout = is_plain and (opts.timeout or DEFAULT_TIMEOUT)
        end
        if
            not link
            or type(timeout) ~= 'number'
            or not (timeout > 0 and timeout < FOREVER)
            or type(func) ~= 'string'
            or args ~= nil and type(args) ~= 'table'
        then
            return call_generally(router, mode, bucket, func, args, opts, started)
        end
        ---@cast replicaset vshard.Replicaset
        local outcome, value = link:call(func, args, bucket, is_write, timeout)
        if outcome == 'result' then
            count_call(replicaset.stats, clock() - started)
            return value
        end
        return call_generally(
            router,
            mode,
            bucket,
            func,
            args,
            opts,
            started,
            replicaset,
            link,
            outcome,
            value
        )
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
        mode, prefers_replica, is_balanced =
            how.mode, how.prefer_replica == true, how.balance == true
    end
    if mode == 'write' or host.is_null(mode) or mode == false then
        return calls.callrw(router, bucket, func, args, opts)
    elseif type(mode) ~= 'string' then
        error("Usage: call(bucket_id, mode, func, args, opts), where mode is 'read' or 'write'", 0)
    elseif mode ~= 'read' then
        return nil, errors.make("Unknown mode: expected 'read' or 'write'")
    end
    local name = prefers_replica and (is_balanced and 'callbre' or 'callre')
        or is_balanced and 'callbro'
        or 'callro'
    return calls[name](router, bucket, func, args, opts)
end

return calls
