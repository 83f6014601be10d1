-- `callrw_many` and `callro_many`: many routed calls, in one request to each replicaset. Each
-- request has a fiber, so a replicaset in trouble holds up no other. A call is known by its place
-- in the caller's list, and the calls to one bucket stay together and in order.

local call = require('vshard.cluster.call')
local calls = require('vshard.router.calls')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local pursuit = require('vshard.router.pursuit')
local stats = require('vshard.cluster.stats')

local clock, is_null = host.clock, host.is_null

-- A storage answers with what it has after this part of the time, so that the answer is in time.
local STORAGE_SHARE = 0.9
-- Buckets with no route: how many are looked for at a time, and the pauses between two looks.
local SEARCHES_AT_ONCE = 64
local FIRST_SEARCH_PAUSE, LONGEST_SEARCH_PAUSE = 0.002, 0.05
-- Calls in flight to a storage that takes no batches.
local SINGLE_CALLS_AT_ONCE = 128

local NO_ARGS = {}
-- What an attempt gives in place of a reply, where the request was not sent.
local TAKES_NO_BATCHES, NOTHING_LEFT = { true }, { true }

---@class vshard.Batch
---@field router vshard.Router
---@field list [integer, string, any][]
---@field mode vshard.Mode
---@field started number
---@field deadline number
---@field results any[]
---@field errors table<integer, any>
---@field fibers table<any, any> Those that are running.
---@field done vshard.Cond

---@class vshard.BatchRequest: vshard.Request
---@field batch vshard.Batch
---@field places integer[]

---Runs `job` in a fiber. If it raises an error, that is the error of the calls that have no end.
---@param batch vshard.Batch
---@param job fun(batch: vshard.Batch, places: integer[], ...)
---@param places integer[]
---@param a any
---@param b any
local function spawn(batch, job, places, a, b)
    local key = {}
    batch.fibers[key] = host.spawn('vshard.many', function()
        local ok, err = pcall(job, batch, places, a, b)
        for _, place in ipairs(ok and NO_ARGS or places) do
            if batch.results[place] == nil then
                batch.errors[place] = batch.errors[place] or errors.make(err)
            end
        end
        batch.fibers[key] = nil
        if not next(batch.fibers) then
            batch.done:signal()
        end
    end)
end

---Fails the calls whose arguments cannot be encoded. Returns the places of the others.
---@param batch vshard.Batch
---@param places integer[]
---@return integer[]
local function without_unsendable(batch, places)
    local kept = {}
    for _, place in ipairs(places) do
        local ok, bytes, reason = pcall(host.wire.encode, { { batch.list[place][3] } })
        if ok and bytes then
            kept[#kept + 1] = place
        else
            batch.errors[place] = errors.make(ok and reason or bytes)
        end
    end
    return kept
end

---@param link vshard.Link
---@param request vshard.BatchRequest
---@param timeout number
---@return vshard.Outcome, any
local function send(link, request, timeout)
    local batch, places = request.batch, request.places
    host.check_cancelled()
    if not places[1] then
        return 'values', NOTHING_LEFT
    elseif not link.instance.view.has_reads then
        return 'values', TAKES_NO_BATCHES
    end
    local list, flat = batch.list, host.new_array(#places * 3)
    for i = 1, #places do
        local entry = list[places[i]]
        flat[i * 3 - 2], flat[i * 3 - 1], flat[i * 3] = entry[1], entry[2], entry[3] or NO_ARGS
    end
    local args = { 'call_many', batch.mode.is_write, timeout * STORAGE_SHARE, flat }
    local future = call.start(link, call.SERVICE, args)
    if future.outcome == 'raised' then
        request.places = without_unsendable(batch, places)
        if #request.places < #places then
            return send(link, request, timeout)
        end
    end
    link:wait_on(future, clock() + timeout)
    local outcome = future.outcome --[[@as vshard.Outcome]]
    return outcome, future.value
end

---For a storage that takes no batches: makes routed calls of them.
---@param batch vshard.Batch
---@param places integer[]
local function call_singly(batch, places)
    local mode, lanes, lane_of, buckets = batch.mode, {}, {}, 0
    local how = { prefer_replica = mode.prefers_replica, balance = mode.is_balanced }
    how.mode = mode.is_write and 'write' or 'read'
    for _, place in ipairs(places) do
        local bucket = batch.list[place][1]
        if not lane_of[bucket] then
            buckets = buckets + 1
            lanes[buckets] = {}
            lane_of[bucket] = lanes[buckets]
        end
        table.insert(lane_of[bucket], place)
    end
    local taken = 0
    local function call_one(place)
        host.check_cancelled()
        local entry, opts = batch.list[place], { timeout = batch.deadline - clock() }
        return calls.call(batch.router, entry[1], how, entry[2], entry[3], opts)
    end
    local function work()
        while taken < buckets do
            taken = taken + 1
            for _, place in ipairs(lanes[taken]) do
                local ok, result, err = pcall(call_one, place)
                if not ok or (is_null(result) and not is_null(err)) then
                    batch.errors[place] = errors.make(ok and err or result)
                elseif not is_null(result) then
                    batch.results[place] = result
                end
            end
        end
    end
    for _ = 1, math.min(buckets, SINGLE_CALLS_AT_ONCE) do
        spawn(batch, work, NO_ARGS)
    end
end

local dispatch

---Takes in a storage's answer. Returns the calls to send again, in order, and the pause before.
---@param request vshard.BatchRequest
---@param replicaset vshard.Replicaset
---@param answer vshard.BatchAnswer
---@return integer[] again, number pause
local function take_answer(request, replicaset, answer)
    local values, failures, packed_places = answer.values, answer.failures, answer.packed_places
    local batch, places, again, longest = request.batch, request.places, {}, 0
    local results, attempts = batch.results, (request.attempts or 0) + 1
    for i = 1, #packed_places do
        values[packed_places[i]] = answer.packed[i]
    end
    for i = 1, #places do
        local value = values[i]
        if not is_null(value) then
            results[places[i]] = value
        end
    end
    for i = 1, #failures, 3 do
        local place, err = places[failures[i]], errors.make(failures[i + 1])
        local failure = failures[i + 2] and call.failure_of(err) or 'other'
        local next_step, pause, recheck =
            native.retry(failure, batch.mode.is_write, replicaset.is_auto, attempts)
        batch.errors[place] = err
        if next_step == 'reroute' then
            pursuit.follow(batch.router, batch.list[place][1], attempts, err)
        elseif recheck and not again[1] then
            replicaset:recheck()
        end
        if next_step ~= 'return' and clock() + pause * 2 < batch.deadline then
            again[#again + 1], longest = place, math.max(longest, pause)
        end
    end
    table.sort(again)
    local counters = replicaset.stats
    stats.count_calls(counters, batch.started, #places - #again, #failures / 3 - #again)
    counters.retries = counters.retries + #again
    return again, longest
end

---@param batch vshard.Batch
---@param places integer[]
---@param replicaset vshard.Replicaset
---@param attempts integer Those made so far.
local function call_replicaset(batch, places, replicaset, attempts)
    local mode = batch.mode
    ---@type vshard.BatchRequest
    local request = {
        func = call.SERVICE,
        is_internal = true,
        deadline = batch.deadline,
        is_write = mode.is_write,
        prefers_replica = mode.prefers_replica,
        is_balanced = mode.is_balanced,
        -- A replica that is behind may go on refusing a bucket that has arrived.
        prefers_master = attempts > 0,
        attempts = attempts,
        send = send,
        batch = batch,
        places = places,
    }
    local outcome, value, pause = call.perform(replicaset, request)
    places = request.places
    if value == TAKES_NO_BATCHES then
        return call_singly(batch, places)
    elseif value == NOTHING_LEFT then
        return
    elseif outcome then
        places, pause = take_answer(request, replicaset, value[1])
    elseif not pause or clock() >= batch.deadline then
        for _, place in ipairs(places) do
            batch.errors[place] = value
        end
        return stats.count_calls(replicaset.stats, batch.started, #places, #places)
    end
    if places[1] then
        host.sleep(pause or 0)
        dispatch(batch, places, (request.attempts or 0) + 1)
    end
end

---Sends the calls whose buckets have a route. Returns the places of the others.
---@param batch vshard.Batch
---@param places integer[]
---@param attempts integer
---@return integer[]
local function send_routed(batch, places, attempts)
    local routes, list, groups, unrouted = batch.router.routes.map, batch.list, {}, {}
    for i = 1, #places do
        local place = places[i]
        local replicaset = routes[list[place][1]]
        local group = replicaset and groups[replicaset] or unrouted
        if replicaset and group == unrouted then
            group = {}
            groups[replicaset] = group
        end
        group[#group + 1] = place
    end
    for replicaset, group in pairs(groups) do
        for _, place in ipairs(attempts > 0 and group or NO_ARGS) do
            batch.errors[place] = nil
        end
        spawn(batch, call_replicaset, group, replicaset, attempts)
    end
    return unrouted
end

---Looks for buckets until the deadline, and sends the calls to each as it is found.
---@param batch vshard.Batch
---@param places integer[]
---@param attempts integer
local function find_and_send(batch, places, attempts)
    local router, routes = batch.router, batch.router.routes
    local searches, causes, pause, cursor = {}, {}, FIRST_SEARCH_PAUSE, 0
    if #places > SEARCHES_AT_ONCE then
        router.discovery:wakeup()
    end
    while places[1] and clock() + pause < batch.deadline and not router.cluster.is_stopped do
        local before = #places
        for _ = 1, math.min(before, SEARCHES_AT_ONCE) do
            cursor = cursor % before + 1
            local bucket = batch.list[places[cursor]][1]
            causes[bucket] = searches[bucket] and searches[bucket].err or causes[bucket]
            searches[bucket] = routes:look_for(bucket)
        end
        host.sleep(pause)
        places = send_routed(batch, places, attempts)
        pause = #places < before and FIRST_SEARCH_PAUSE or math.min(pause * 2, LONGEST_SEARCH_PAUSE)
    end
    for _, place in ipairs(places) do
        local bucket = batch.list[place][1]
        local search = searches[bucket]
        batch.errors[place] = batch.errors[place]
            or routes:obstacle(bucket, batch.mode.is_write)
            or (search and search.err)
            or causes[bucket]
            or errors.timeout(('bucket %d was not found'):format(bucket))
    end
end

---@param batch vshard.Batch
---@param places integer[]
---@param attempts integer
function dispatch(batch, places, attempts)
    local unrouted = send_routed(batch, places, attempts)
    if unrouted[1] then
        spawn(batch, find_and_send, unrouted, attempts)
    end
end

---Why an entry of the list is no call, if it is not.
---@param router vshard.Router
---@param entry any
---@return any
local function flaw_of(router, entry)
    if type(entry) ~= 'table' then
        return 'Usage: a call is {bucket_id, func, args}'
    end
    local ok, err = pcall(router.check_bucket, router, entry[1])
    return not ok and err or call.flaw({ func = entry[2], args = entry[3], deadline = 0 })
end

---Fails the entries that are no calls. Returns the places of the others.
---@param batch vshard.Batch
---@param refusal? vshard.Error That of every call.
---@return integer[]
local function sound_places(batch, refusal)
    local router, list = batch.router, batch.list
    local routes, places, count = router.routes.map, host.new_array(#list), 0
    for place = 1, #list do
        local entry = list[place]
        local is_usual = type(entry) == 'table'
            and routes[entry[1]] ~= nil
            and type(entry[2]) == 'string'
            and type(entry[3]) == 'table'
        local flaw = refusal or not is_usual and flaw_of(router, entry)
        if flaw then
            batch.errors[place] = errors.make(flaw)
        else
            count = count + 1
            places[count] = place
        end
    end
    return places
end

---@param batch vshard.Batch
local function await_end(batch)
    while next(batch.fibers) do
        batch.done:wait(host.FOREVER)
        host.check_cancelled()
    end
end

---@param list any
---@return boolean
local function is_array(list)
    local count = 0
    for _ in pairs(list) do
        count = count + 1
    end
    return count == #list
end

---@param router vshard.Router
---@param mode vshard.Mode
---@param list any
---@param opts any
---@return any[] results, table<integer, any> errors
local function call_many(router, mode, list, opts)
    local request = call.request('', nil, opts, consts.CALL_TIMEOUT_MIN)
    if type(list) ~= 'table' or not is_array(list) then
        error('Usage: a batch is an array of calls, each {bucket_id, func, args}', 0)
    elseif #list > native.CALLS_IN_BATCH then
        local text = 'A batch is limited to %d calls, and this has %d'
        error(text:format(native.CALLS_IN_BATCH, #list), 0)
    elseif request.opts or request.attempt_timeout then
        error('A batch takes no options but timeout, prefer_replica and balance', 0)
    end
    ---@type vshard.Batch
    local batch = {
        router = router,
        list = list,
        mode = mode,
        started = clock(),
        deadline = request.deadline,
        results = host.new_array(#list),
        errors = {},
        fibers = {},
        done = host.cond(),
    }
    local refusal = batch.deadline <= batch.started and errors.timeout() or nil
    if mode.is_write and router.write_refusal then
        refusal = errors.new('INVALID_CFG', router.write_refusal)
    end
    dispatch(batch, sound_places(batch, refusal), 0)
    local ok, err = pcall(await_end, batch)
    if not ok then
        for _, fiber in pairs(batch.fibers) do
            host.cancel(fiber)
        end
        error(err, 0)
    end
    return batch.results, batch.errors
end

local many = {}

---Returns each call's first value, and each failed call's error, by place.
---@param router vshard.Router
---@param list [integer, string, any][]
---@param opts? { timeout: number? }
---@return any[] results, table<integer, any> errors
function many.callrw(router, list, opts)
    return call_many(router, pursuit.MODES.callrw, list, opts)
end

---@param router vshard.Router
---@param list [integer, string, any][]
---@param opts? { timeout: number?, prefer_replica: boolean?, balance: boolean? }
---@return any[] results, table<integer, any> errors
function many.callro(router, list, opts)
    local mode = { is_write = false }
    if type(opts) == 'table' then
        mode.prefers_replica, mode.is_balanced = opts.prefer_replica == true, opts.balance == true
    end
    return call_many(router, mode, list, opts)
end

return many
