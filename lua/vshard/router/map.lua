-- `map_callrw` and `map_callro`. The protocol is in src/router/map. This file reads the options,
-- and sends the user's function under the references that the protocol has taken.

local Scan = require('vshard.router.scan')
local call = require('vshard.cluster.call')
local consts = require('vshard.consts')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local functions_of = require('vshard.router.cluster')
local host = require('vshard.host')
local native = require('vshard.native')

local MOST_IDLE_CONDS = 256
local NO_ARGS = {}
local map_mt = { __serialize = 'map' }

---@class vshard.Target
---@field replicaset_id string
---@field link vshard.Link
---@field buckets? integer[]

---@class vshard.References
---@field [integer] vshard.Target
---@field id integer
---@field is_shared boolean
---@field config? vshard.Config The router's, when they were offered to other calls.

---@class vshard.Sharing
---@field native any
---@field [integer] vshard.References The last that were offered, by the kind of call.

---@class vshard.MapFailure
---@field target integer
---@field err any
---@field kind string? See `Failure` in src/routing/retry.rs.

---@class vshard.MapCall
---@field router vshard.Router
---@field request vshard.Request
---@field deadline number
---@field is_write boolean
---@field prefers_replica boolean
---@field results table<string, any>|false
---@field buckets? integer[] Absent if the call covers all.
---@field bucket_args? table<integer, any>
---@field failure? vshard.MapFailure That of a run which the protocol has yet to hear of.
---@field failed_at? string The replicaset that the call's error came from.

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
---@param waiter vshard.Future
---@param deadline number
---@return any result An array of it or a msgpack object, or nil if it gave none.
---@return any err, string? failure
local function await_result(waiter, deadline)
    waiter.link:wait_on(waiter, deadline)
    local value = waiter.value
    if waiter.outcome == 'result' then
        return not host.is_null(value) and { value } or nil
    elseif type(value) == 'userdata' then
        local ok, rest = host.wire.split_raw(value)
        if ok == true then
            return rest
        end
        waiter.value = (value --[[@as any]]):decode()
    end
    local ok, err, failure = call.finish(waiter, deadline)
    if ok then
        return not host.is_null(waiter.value[2]) and { waiter.value[2] } or nil
    end
    return nil, err or 'the storage gave no result', failure
end

---@param job vshard.MapCall
---@param references vshard.References
---@param waiters table[] It gains the requests.
---@param cond vshard.Cond
---@return vshard.MapFailure?
local function exchange(job, references, waiters, cond)
    local request = job.request
    local command, opts =
        references.is_shared and 'storage_map_shared' or 'storage_map', request.opts
    for i = 1, #references do
        local link, args =
            references[i].link, args_for(references[i], request.args, job.bucket_args)
        waiters[i] = {
            link = link,
            cond = cond,
            opts = opts,
            takes_result = not opts,
            outcome = false,
            value = false,
            slot = 0,
        }
        link:start(
            waiters[i],
            call.SERVICE,
            { command, references.id, request.func, args },
            0,
            false
        )
    end
    local results = {}
    for i = 1, #references do
        local result, err, failure = await_result(waiters[i], job.deadline)
        if err then
            return { target = i, err = err, kind = failure }
        end
        results[references[i].replicaset_id] = result
    end
    job.results = results
end

---Runs the function on every target, and sets `job.results` unless that fails.
---@param job vshard.MapCall
---@param references vshard.References
---@return vshard.MapFailure?
local function run_function(job, references)
    local waiters, cond = {}, table.remove(idle_conds) or host.quick_cond()
    local ok, failure = pcall(exchange, job, references, waiters, cond)
    if ok and not failure then
        idle_conds[#idle_conds + 1] = #idle_conds < MOST_IDLE_CONDS and cond or nil
        return nil
    end
    for _, waiter in ipairs(waiters) do
        waiter.link:abandon(waiter, true)
    end
    return ok and failure or error(failure, 0)
end

---@param job vshard.MapCall
---@return integer
local function kind_of(job)
    return job.is_write and 1 or job.prefers_replica and 2 or 3
end

---`Function::run` in src/router/map/call.rs.
---@param job vshard.MapCall
---@param references vshard.References
---@return vshard.MapFailure?
local function run_for_protocol(job, references)
    local failure = job.failure
    if failure then
        job.failure = nil
        return failure
    elseif references.is_shared then
        references.config, job.router.sharing[kind_of(job)] = job.router.config, references
    end
    return run_function(job, references)
end

---The shared references with that id, if they are where the call would take its own.
---@param job vshard.MapCall
---@param id any
---@return vshard.References?
local function joinable(job, id)
    local references = job.router.sharing[kind_of(job)]
    if not references or references.id ~= id or references.config ~= job.router.config then
        return nil
    end
    for i = 1, #references do
        local link = references[i].link
        local instance = link.instance
        if link ~= instance.link or (job.is_write and link ~= instance.replicaset.write_link) then
            return nil
        end
    end
    return references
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
            error(("Bucket '%s' is not a number"):format(tostring(bucket)), 0)
        elseif router.routes.map[bucket] == nil then
            error(errors.new('NO_ROUTE_TO_BUCKET', bucket), 0)
        elseif not seen[bucket] then
            seen[bucket], buckets[#buckets + 1] = true, bucket
        end
    end
    return buckets, not is_list and bucket_ids or nil
end

---Sets `job.results`, unless it fails or some storage has no views.
---@param job vshard.MapCall
---@return any err
local function run_in_view(job)
    local router, request = job.router, job.request
    local scan = Scan.new(router, { prefers_replica = job.prefers_replica }, 'view_map')
    local args, results = { request.func, args_for(NO_ARGS, request.args) }, {}
    for id in pairs(router.cluster.replicasets) do
        scan:add({ replicaset_id = id, args = args, opts = request.opts })
    end
    local err = scan:begin(job.deadline)
    if err or scan.unsupported then
        job.failed_at = scan.failed_at
        return err
    end
    for _, page in ipairs(scan.pages) do
        results[page.replicaset_id], err = await_result(page.future, job.deadline)
        if err then
            job.failed_at = page.replicaset_id
            return err
        end
    end
    job.results = results
end

---@param job vshard.MapCall
---@param bucket_ids any
---@param is_during_moves boolean
---@return any err
local function run(job, bucket_ids, is_during_moves)
    local router, flaw = job.router, call.flaw(job.request)
    if flaw or router.miscount then
        return flaw or router:refusal()
    elseif is_during_moves and (job.is_write or not host.is_null(bucket_ids)) then
        return 'during_moves is only for a map_callro on all buckets'
    elseif is_during_moves then
        local err = run_in_view(job)
        if err or job.results then
            return err
        end
    elseif not host.is_null(bucket_ids) then
        job.buckets, job.bucket_args = read_bucket_ids(router, bucket_ids)
    end
    router.sharing = router.sharing or { native = native.map_sharing() }
    local sharing, now, start = router.sharing.native, host.clock(), nil
    -- Outside Tarantool nothing would drop shared references while the program is away.
    if host.is_tarantool and not job.buckets and now < job.deadline then
        start = sharing:start(job.is_write, job.prefers_replica, now, job.deadline)
        local references = joinable(job, start)
        -- Under shared references there is nothing to decide unless the function fails, so the
        -- usual call starts no task.
        if references then
            job.failure, start = run_function(job, references), references
            if job.results then
                return nil
            end
        end
    end
    local _, err =
        driver.run(sharing:map_reduce(functions_of(router), run_for_protocol, job, start))
    return err
end

---@class vshard.MapOptions
---@field timeout? number
---@field return_raw? boolean
---@field bucket_ids? table
---@field prefer_replica? boolean For `map_callro`, like the next.
---@field during_moves? boolean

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
        if is_write and request.once then
            return nil, errors.make(call.NEEDS_BUCKET)
        end
        request.opts = request.opts and { return_raw = request.opts.return_raw }
        opts = type(opts) == 'table' and opts or NO_ARGS
        ---@type vshard.MapCall
        local job = {
            router = router,
            request = request,
            deadline = request.deadline,
            is_write = is_write,
            prefers_replica = not is_write and opts.prefer_replica == true,
            results = false,
        }
        local _, err = pcall(run, job, opts.bucket_ids, opts.during_moves == true)
        if job.results then
            return job.results
        end
        return nil, errors.make(err), job.failed_at
    end
end

return { callrw = mapper(true), callro = mapper(false) }
