-- `callrw_many` and `callro_many`. The protocol is in src/router/batch.rs, and the methods of a
-- batch here stand behind its trait `Batch`: they hold the user's list, results and errors, and do
-- whatever takes a step for each call. A call is known by its place in the list.

local call = require('vshard.cluster.call')
local calls = require('vshard.router.calls')
local consts = require('vshard.consts')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local functions_of = require('vshard.router.cluster')
local host = require('vshard.host')
local native = require('vshard.native')
local once = require('vshard.router.once')
local pursuit = require('vshard.router.pursuit')
local stats = require('vshard.cluster.stats')

local clock, is_null = host.clock, host.is_null

-- Calls in flight to a storage that takes no batches.
local SINGLE_CALLS_AT_ONCE = 128

local NO_ARGS = {}
local WITH_RECEIPTS = { is_write = true, has_receipts = true }

---@class vshard.Batch
---@field router vshard.Router
---@field list [integer, string, any][]
---@field mode vshard.Mode
---@field started number
---@field deadline number
---@field results any[]
---@field errors table<integer, any>
---@field may_have_run? table<integer, true> With receipts: the calls that have had an attempt lost.
---@field searches? table<integer, vshard.Search> The latest for each bucket with no route.
---@field causes? table<integer, vshard.Error> Why an earlier search for it failed.
local Batch = {}
Batch.__index = Batch

---@param batch vshard.Batch
---@param places integer[]
---@return table<string, integer[]> groups, integer[]? unrouted
local function group_by_route(batch, places)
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
    local by_id = {}
    for replicaset, group in pairs(groups) do
        by_id[replicaset.id] = group
        for _, place in ipairs(next(batch.errors) and group or NO_ARGS) do
            batch.errors[place] = nil
        end
    end
    return by_id, unrouted[1] and unrouted
end

---Returns `nil, err` if the caller has spoilt its list meanwhile, or the router takes no calls.
---@param places integer[]
---@return table<string, integer[]>? groups, any unrouted
function Batch:route(places)
    if self.router.miscount then
        return nil, self.router:refusal()
    end
    local ok, groups, unrouted = pcall(group_by_route, self, places)
    if not ok then
        return nil, groups
    end
    return groups, unrouted
end

---@protected
---@param place integer
---@return integer? bucket Nil if the caller has spoilt its list meanwhile.
function Batch:bucket_at(place)
    local entry = self.list[place]
    return type(entry) == 'table' and self.router.routes.map[entry[1]] ~= nil and entry[1] or nil
end

---@param places integer[]
---@param attempts integer
function Batch:follow(places, attempts)
    for _, place in ipairs(places) do
        local bucket = self:bucket_at(place)
        if bucket and self.errors[place] then
            pursuit.follow(self.router, bucket, attempts, self.errors[place])
        end
    end
end

---@param places integer[]
---@param first integer Counted from 0.
---@param count integer
function Batch:search(places, first, count)
    local searches, causes = self.searches or {}, self.causes or {}
    self.searches, self.causes = searches, causes
    for i = first, first + count - 1 do
        local bucket = self:bucket_at(places[i % #places + 1])
        if bucket then
            causes[bucket] = searches[bucket] and searches[bucket].err or causes[bucket]
            searches[bucket] = self.router.routes:look_for(bucket)
        end
    end
end

function Batch:discover()
    self.router.discovery:wakeup()
end

---@param places integer[]
function Batch:fail_unrouted(places)
    for _, place in ipairs(places) do
        local bucket = self:bucket_at(place) or 0
        local search = (self.searches or NO_ARGS)[bucket]
        self.errors[place] = self.errors[place]
            or self.router.routes:obstacle(bucket, self.mode.is_write)
            or (search and search.err)
            or (self.causes or NO_ARGS)[bucket]
            or errors.timeout(('bucket %d was not found'):format(bucket))
    end
end

---@param places integer[]
---@param err any
function Batch:fail(places, err)
    err = errors.make(err)
    for _, place in ipairs(places) do
        if self.results[place] == nil then
            self.errors[place] = err
        end
    end
end

---@param id string
---@param ended integer
---@param failed integer
---@param retried integer
function Batch:record(id, ended, failed, retried)
    local replicaset = self.router.cluster.replicasets[id]
    if replicaset then
        stats.count_calls(replicaset.stats, self.started, ended, failed)
        replicaset.stats.retries = replicaset.stats.retries + retried
    end
end

---Fails the calls whose arguments cannot be encoded, and takes them out of `places`.
---@param batch vshard.Batch
---@param places integer[]
---@return boolean has_found_any
local function drop_unsendable(batch, places)
    local count, kept = #places, 0
    for i = 1, count do
        local place = places[i]
        local ok, bytes, reason = pcall(host.wire.encode, { { batch.list[place][3] } })
        places[i] = nil
        if ok and bytes then
            kept = kept + 1
            places[kept] = place
        else
            batch.errors[place] = errors.make(ok and reason or bytes)
        end
    end
    return kept < count
end

---@param link vshard.Link
---@return boolean
function Batch.is_taken_by(_, link)
    return link.instance.view.is_ours == true
end

---Stands in for a waiter's cond, and tells a task that the reply has come.
---@param waiter { ticket: integer }
local function complete_ticket(waiter)
    native.complete(waiter.ticket, true)
end

---Queues a command of `_call`, whose reply will complete the ticket.
---@param link vshard.Link
---@param command any[]
---@param ticket integer
---@return table waiter
local function start_command(link, command, ticket)
    local waiter = { link = link, ticket = ticket, outcome = false, broadcast = complete_ticket }
    waiter.cond = waiter
    link:start(waiter, call.SERVICE, command, 0, false)
    return waiter
end

---@param batch vshard.Batch
---@param link vshard.Link
---@param places integer[]
---@param timeout number
---@param ticket integer
---@return table? waiter
local function start_request(batch, link, places, timeout, ticket)
    local list, flat = batch.list, host.new_array(#places * 3)
    for i = 1, #places do
        local entry = list[places[i]]
        flat[i * 3 - 2], flat[i * 3 - 1], flat[i * 3] = entry[1], entry[2], entry[3] or NO_ARGS
    end
    local waiter = start_command(link, { 'call_many', batch.mode.is_write, timeout, flat }, ticket)
    waiter.has_receipt = batch.mode.has_receipts
    if waiter.outcome == 'raised' and drop_unsendable(batch, places) then
        return places[1] and start_request(batch, link, places, timeout, ticket)
    elseif waiter.outcome then
        complete_ticket(waiter)
    end
    return waiter
end

---@param link vshard.Link
---@param places integer[]
---@param timeout number The storage's.
---@param ticket integer It is completed when the request has ended.
---@return table? waiter Nil if no call was fit to send.
function Batch:send(link, places, timeout, ticket)
    local ok, waiter = pcall(start_request, self, link, places, timeout, ticket)
    if not ok then
        return self:fail(places, waiter)
    end
    return waiter
end

---@param batch vshard.Batch
---@param places integer[]
---@param answer vshard.BatchAnswer
---@return integer failed, [integer, string][]? refused
local function record_answer(batch, places, answer)
    local values, failures, packed_places = answer.values, answer.failures, answer.packed_places
    local results, refused = batch.results, nil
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
        batch.errors[place] = err
        if failures[i + 2] then
            refused = refused or {}
            refused[#refused + 1] = { place, call.failure_of(err) }
            if batch.may_have_run and call.failure_of(err) == 'lost' then
                batch.may_have_run[place] = true
            end
        end
    end
    return math.floor(#failures / 3), refused
end

---Returns the fields of an `Answer`; or nil, an error and the kind of failure.
---@param places integer[]
---@param waiter vshard.Future
---@return integer?, any, string?
function Batch:take_answer(places, waiter)
    local answer, err, failure = call.finish(waiter, 0)
    if failure then
        for _, place in ipairs(failure == 'lost' and self.may_have_run and places or NO_ARGS) do
            self.may_have_run[place] = true
        end
        return nil, err, failure
    end
    local ok, failed, refused = pcall(record_answer, self, places, answer)
    if not ok then
        return nil, failed, 'other'
    end
    return failed, refused
end

---It yields until each of the calls has ended.
---@param places integer[]
function Batch:send_singly(places)
    local mode, lanes, lane_of, buckets = self.mode, {}, {}, 0
    local how = { prefer_replica = mode.prefers_replica, balance = mode.is_balanced }
    how.mode = mode.is_write and 'write' or 'read'
    for _, place in ipairs(places) do
        local bucket = self.list[place][1]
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
        local entry, opts = self.list[place], { timeout = self.deadline - clock() }
        return calls.call(self.router, entry[1], how, entry[2], entry[3], opts)
    end
    local function work()
        while taken < buckets do
            taken = taken + 1
            for _, place in ipairs(lanes[taken]) do
                local ok, result, err = pcall(call_one, place)
                if not ok or (is_null(result) and not is_null(err)) then
                    self.errors[place] = errors.make(ok and err or result)
                elseif not is_null(result) then
                    self.results[place] = result
                end
            end
        end
    end
    local fibers, running, done = {}, math.min(buckets, SINGLE_CALLS_AT_ONCE), host.cond()
    for i = 1, running do
        fibers[i] = host.spawn('vshard.many', function()
            work()
            running = running - 1
            done:signal()
        end)
    end
    local ok, err = pcall(function()
        while running > 0 do
            host.check_cancelled()
            done:wait(host.FOREVER)
        end
    end)
    if not ok then
        for _, fiber in ipairs(fibers) do
            host.cancel(fiber)
        end
        error(err, 0)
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
        error(
            'A batch takes no options but timeout, prefer_replica, balance, retry '
                .. 'and idempotency_key',
            0
        )
    end
    local batch = setmetatable({
        router = router,
        list = list,
        mode = mode,
        started = clock(),
        deadline = request.deadline,
        results = host.new_array(#list),
        errors = {},
    }, Batch)
    local refusal = router:refusal() or batch.deadline <= batch.started and errors.timeout() or nil
    local places = sound_places(batch, refusal)
    if request.once and mode.is_write then
        batch.list, batch.mode, batch.may_have_run = {}, WITH_RECEIPTS, {}
        for _, place in ipairs(places) do
            local entry = list[place]
            local args = once.wrap(router, request, entry[2], entry[3], place)
            batch.list[place] = { entry[1], once.NAME, args }
        end
    end
    driver.run(native.call_many(functions_of(router), batch, places))
    for place, err in pairs(batch.may_have_run and batch.errors or NO_ARGS) do
        batch.errors[place] = once.explain(err, batch.may_have_run[place])
    end
    return batch.results, batch.errors
end

local many = { Batch = Batch, start_command = start_command }

---Returns each call's first value, and each failed call's error, by place.
---@param router vshard.Router
---@param list [integer, string, any][]
---@param opts? { timeout: number?, retry: boolean?, idempotency_key: string? }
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
