-- `map_callrw`: runs a function on many masters while no bucket moves on any of them. It takes
-- a reference on each master first. A reference belongs to the connection that took it.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

local shared = require('vshard.reload').keep('router.map', { last_reference = 0 })

local REFERENCE_OPTIONS = { [true] = { may_wait = true }, [false] = { may_wait = false } }
local map_mt = { __serialize = 'map' }

---@class vshard.Target
---@field replicaset vshard.Replicaset
---@field buckets? integer[]
---@field link? vshard.Link
---@field future? vshard.Future
---@field is_referenced? boolean A reference may exist there.

---@class vshard.MapCall
---@field router vshard.Router
---@field deadline number
---@field reference integer
---@field cond vshard.Cond Wakes the caller at each reply.
---@field targets vshard.Target[] In the order of turns.
---@field buckets? integer[] Absent if the call covers all.

---@param err any
---@param target? vshard.Target
local function fail(err, target)
    error({ err = errors.make(err), id = target and target.replicaset.id }, 0)
end

---@param job vshard.MapCall
---@param target vshard.Target
---@return vshard.Link?
local function await_link(job, target)
    local link, err = choice.link_to(target.replicaset, nil, job.deadline)
    if not link then
        fail(errors.name_of(err) and err or errors.timeout(errors.describe(err)), target)
    end
    return link
end

---@param job vshard.MapCall
local function choose_targets(job)
    local by_replicaset = {}
    for _, replicaset in pairs(job.buckets and {} or job.router.cluster.replicasets) do
        by_replicaset[replicaset.id] = { replicaset = replicaset }
    end
    for _, bucket in ipairs(job.buckets or {}) do
        local replicaset, err = job.router.routes:locate(bucket, job.deadline, true)
        if not replicaset then
            return fail(err)
        end
        by_replicaset[replicaset.id] = by_replicaset[replicaset.id]
            or { replicaset = replicaset, buckets = {} }
        table.insert(by_replicaset[replicaset.id].buckets, bucket)
    end
    local ids = {}
    for id in pairs(by_replicaset) do
        table.insert(ids, id)
    end
    job.targets = native.in_turn_order(ids)
    for i, id in ipairs(job.targets) do
        job.targets[i] = by_replicaset[id]
    end
    for _, target in ipairs(job.targets) do
        target.link = target.replicaset.write_link or await_link(job, target)
    end
end

---@param job vshard.MapCall
---@param first? integer Release the references from this target on.
local function release(job, first)
    for i = first or 1, #job.targets do
        local target = job.targets[i]
        if target.future then
            target.link:abandon(target.future, true)
        end
        if target.is_referenced then
            call.start(target.link, call.SERVICE, { 'storage_unref', job.reference }):discard()
        end
        target.future, target.is_referenced = nil, false
    end
end

---@param job vshard.MapCall
---@param target vshard.Target
---@param may_wait boolean Otherwise our storages answer `false` rather than wait.
local function request_reference(job, target, may_wait)
    local timeout = job.deadline - host.clock()
    local opts = target.link.instance.view.is_ours and REFERENCE_OPTIONS[may_wait] or nil
    local args
    if target.buckets then
        args = { 'storage_ref_make_with_buckets', job.reference, timeout, target.buckets, opts }
    else
        args = { 'storage_ref', job.reference, timeout, opts }
    end
    target.future = call.start(target.link, call.SERVICE, args, nil, job.cond)
    target.is_referenced = true
end

---All references are asked for at once. If one is not free, the rest are taken one by one in the
---order in which transfers take their turns, so that neither waits for the other in a circle.
---Returns false if the call should start over.
---@param job vshard.MapCall
---@return boolean
local function take_references(job)
    for _, target in ipairs(job.targets) do
        request_reference(job, target, false)
    end
    local covered, is_placed = 0, true
    for i, target in ipairs(job.targets) do
        local replicaset, answer, err, failure = target.replicaset, false, nil, nil
        if target.future then
            answer, err, failure = call.finish(target.future, job.deadline)
        end
        if answer == false then
            target.is_referenced = false
            release(job, i)
            request_reference(job, target, true)
            answer, err, failure = call.finish(target.future, job.deadline)
        end
        -- Taking a reference is like a read: it can be repeated.
        local is_repeatable = failure and failure ~= 'timed_out' and failure ~= 'unavailable'
        if is_repeatable and native.retry(failure, false, replicaset.is_auto, 0) == 'retry' then
            replicaset:recheck()
            return false
        elseif not answer then
            fail(err, target)
        elseif target.buckets then
            for _, moved in ipairs(answer.moved) do
                job.router.routes:set(moved.id, job.router.cluster:find(moved.dst))
                is_placed = false
            end
        else
            covered = covered + answer
        end
    end
    local missing = job.router.config.options.bucket_count - covered
    if not job.buckets and missing ~= 0 then
        fail(errors.new('UNKNOWN_BUCKETS', missing))
    end
    return is_placed
end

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

---Waits for one target's result: an array of it or a msgpack object, or nil if it gave none.
---@param job vshard.MapCall
---@param target vshard.Target
---@return any
local function await_result(job, target)
    local future = target.future --[[@as vshard.Future]]
    future.link:wait_on(future, job.deadline)
    local raw = future.value
    if type(raw) == 'userdata' then
        local ok, rest = host.wire.split_raw(raw)
        if ok == true then
            return rest
        end
        future.value = (raw --[[@as any]]):decode()
    end
    local ok, err = call.finish(future, job.deadline)
    if not ok then
        fail(err, target)
    elseif not host.is_null(future.value[2]) then
        return { future.value[2] }
    end
end

---@param job vshard.MapCall
---@param request vshard.Request
---@param bucket_args? table<integer, any>
---@return table<string, any>
local function run(job, request, bucket_args)
    local attempts = 0
    repeat
        release(job)
        if attempts > 0 then
            host.sleep((select(2, native.retry('unsent', false, true, attempts))))
        end
        if host.clock() >= job.deadline then
            fail(errors.timeout())
        end
        shared.last_reference, attempts = shared.last_reference + 1, attempts + 1
        job.reference = shared.last_reference
        choose_targets(job)
    until take_references(job)

    for _, target in ipairs(job.targets) do
        local own_args = args_for(target, request.args, bucket_args)
        local args = { 'storage_map', job.reference, request.func, own_args }
        target.future = call.start(target.link, call.SERVICE, args, request.opts, job.cond)
    end
    local results = {}
    for _, target in ipairs(job.targets) do
        results[target.replicaset.id] = await_result(job, target)
        target.is_referenced = false
    end
    return results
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

---Returns `{[replicaset_id] = {result}}`, or `nil, err` and the replicaset that it came from.
---@param router vshard.Router
---@param func string
---@param args? table
---@param opts? { timeout: number?, return_raw: boolean?, bucket_ids: table? }
---@return table<string, any>?, vshard.Error?, string?
return function(router, func, args, opts)
    local request =
        call.request(func, host.is_null(args) and {} or args, opts, consts.CALL_TIMEOUT_MIN)
    request.opts = request.opts and { return_raw = request.opts.return_raw }
    local job = {
        router = router,
        deadline = request.deadline,
        targets = {},
        reference = 0,
        cond = host.cond(),
    }
    local ok, result = pcall(function()
        local flaw, bucket_args = call.flaw(request), nil
        if flaw or router.write_refusal then
            fail(flaw or errors.new('INVALID_CFG', router.write_refusal))
        elseif type(opts) == 'table' and not host.is_null(opts.bucket_ids) then
            job.buckets, bucket_args = read_bucket_ids(router, opts.bucket_ids)
        end
        return run(job, request, bucket_args)
    end)
    if ok then
        return result
    end
    release(job)
    if type(result) == 'table' and result.err then
        return nil, result.err, result.id
    end
    return nil, errors.make(result), nil
end
