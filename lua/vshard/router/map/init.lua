-- `map_callrw` and `map_callro`: run a function on one instance of each replicaset while no bucket
-- moves on any of them, so that it sees each row once.

local call = require('vshard.cluster.call')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local references = require('vshard.router.map.references')
local sharing = require('vshard.router.map.sharing')

local fail = references.fail

local MOST_IDLE_CONDS = 256
local NO_ARGS = {}
local map_mt = { __serialize = 'map' }

---@type vshard.Cond[] Making one costs more than all else in a small call.
local idle_conds = {}

---@param target vshard.Target
---@param args any
---@param bucket_args? table<integer, any>
---@return table
local function args_for(target, args, bucket_args)
    if host.wire.sends_tuples and box.tuple.is(args) then
        -- It travels inside another list, where it would stay a tuple.
        args = args:totable()
    end
    if not bucket_args then
        return args
    end
    local own, all = setmetatable({}, map_mt), { host.unpack(args) }
    for _, bucket in ipairs(target.buckets) do
        own[bucket] = bucket_args[bucket]
    end
    all[#args + 1] = own
    return all
end

---Waits for one target's result.
---@param job vshard.MapCall
---@param target vshard.Target
---@param waiter vshard.Waiter
---@return boolean ok False if the call should start over.
---@return any result An array of it or a msgpack object, or nil if it gave none.
local function await_result(job, target, waiter)
    target.link:wait_on(waiter, job.deadline)
    local value = waiter.value
    if waiter.outcome == 'result' then
        return true, not host.is_null(value) and { value } or nil
    elseif type(value) == 'userdata' then
        local ok, rest = host.wire.split_raw(value)
        if ok == true then
            return true, rest
        end
        waiter.value = (value --[[@as any]]):decode()
    end
    local ok, err, failure = call.finish(waiter --[[@as vshard.Future]], job.deadline)
    if ok then
        return true, not host.is_null(waiter.value[2]) and { waiter.value[2] } or nil
    end
    local is_void = errors.name_of(err) == 'STORAGE_REF_USE'
    references.remedy(job, is_void and 'voided' or { no_result = failure or 'other' }, target, err)
    return false
end

---Runs the function under the references. Returns nil if the call should start over.
---@param job vshard.MapCall
---@return table<string, any>?
local function run_function(job)
    local hold = job.hold --[[@as vshard.Hold]]
    local request, targets, waiters = job.request, hold.targets, job.waiters
    local command = hold.is_shared and 'storage_map_shared' or 'storage_map'
    for i = 1, #targets do
        local link, opts = targets[i].link, request.opts
        local args = args_for(targets[i], request.args, job.bucket_args)
        waiters[i] = {
            link = link,
            cond = job.cond,
            opts = opts,
            takes_result = not opts,
            outcome = false,
            value = false,
            slot = 0,
        }
        link:start(waiters[i], call.SERVICE, { command, hold.id, request.func, args }, 0, false)
    end
    local results = {}
    for i = 1, #targets do
        local ok, result = await_result(job, targets[i], waiters[i])
        if not ok then
            return nil
        end
        results[targets[i].replicaset.id] = result
        targets[i].is_referenced = hold.is_shared and targets[i].is_referenced
    end
    return results
end

---Gives up what is left of an attempt.
---@param job vshard.MapCall
local function give_up(job)
    for i, waiter in ipairs(job.waiters) do
        job.hold.targets[i].link:abandon(waiter, true)
    end
    if job.hold then
        sharing.give_up(job)
    end
    job.hold, job.waiters = nil, {}
end

---The distinct buckets that `bucket_ids` names, and their arguments if it is a map of them.
---@param router vshard.Router
---@param bucket_ids table
---@return integer[], table?
local function read_bucket_ids(router, bucket_ids)
    local _, sample = next(bucket_ids)
    local is_list = type(sample) == 'number'
    local buckets, seen = {}, {}
    for key, value in pairs(bucket_ids) do
        local bucket = is_list and value or key
        if type(bucket) ~= 'number' then
            fail(("Bucket '%s' is not a number"):format(tostring(bucket)))
        elseif router.routes.map[bucket] == nil then
            fail(errors.new('NO_ROUTE_TO_BUCKET', bucket))
        elseif not seen[bucket] then
            seen[bucket], buckets[#buckets + 1] = true, bucket
        end
    end
    return buckets, not is_list and bucket_ids or nil
end

---@param job vshard.MapCall
---@param bucket_ids any
---@return table<string, any>
local function run(job, bucket_ids)
    local router, flaw = job.router, call.flaw(job.request)
    if flaw or (job.is_write and router.write_refusal) then
        fail(flaw or errors.new('INVALID_CFG', router.write_refusal))
    elseif not host.is_null(bucket_ids) then
        job.buckets, job.bucket_args = read_bucket_ids(router, bucket_ids)
    end
    local attempts, results = 0, nil
    while not results do
        if attempts > 0 then
            give_up(job)
            host.sleep((select(2, native.retry('unsent', false, true, attempts))))
        end
        if host.clock() >= job.deadline then
            local cause = job.cause
            error({ err = errors.timeout(cause and cause.err.message), id = cause and cause.id }, 0)
        end
        local extra_time
        if attempts == 0 then
            job.hold, extra_time = sharing.join(job)
        end
        attempts = attempts + 1
        if job.hold then
            results = run_function(job)
        elseif references.take(job, extra_time) then
            if job.hold.is_shared then
                sharing.offer(job)
            end
            results = run_function(job)
        end
    end
    return results
end

---@class vshard.MapOptions
---@field timeout? number
---@field return_raw? boolean
---@field bucket_ids? table
---@field prefer_replica? boolean For `map_callro`.

---Returns `{[replicaset_id] = {result}}`, or `nil, err` and the replicaset that it came from.
---@alias vshard.Mapper
---| fun(router: vshard.Router, func: string, args: any, opts: vshard.MapOptions?): ...

---@param is_write boolean
---@return vshard.Mapper
local function mapper(is_write)
    return function(router, func, args, opts)
        local request = call.request(
            func,
            host.is_null(args) and NO_ARGS or args,
            opts,
            consts.CALL_TIMEOUT_MIN
        )
        request.opts = request.opts and { return_raw = request.opts.return_raw }
        opts = type(opts) == 'table' and opts or NO_ARGS
        ---@type vshard.MapCall
        local job = {
            router = router,
            request = request,
            deadline = request.deadline,
            is_write = is_write,
            prefers_replica = not is_write and opts.prefer_replica == true,
            cond = table.remove(idle_conds) or host.quick_cond(),
            waiters = {},
        }
        local ok, result = pcall(run, job, opts.bucket_ids)
        if ok then
            idle_conds[#idle_conds + 1] = #idle_conds < MOST_IDLE_CONDS and job.cond or nil
            return result
        end
        give_up(job)
        if type(result) == 'table' and result.err then
            return nil, result.err, result.id
        end
        return nil, errors.make(result), nil
    end
end

return { callrw = mapper(true), callro = mapper(false) }
