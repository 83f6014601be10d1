-- The rebalancer service: gathers every master's load, has src/rebalancer plan the moves, and
-- hands them to their sources. It runs on the instance that src/rebalancer/select.rs names.

local Service = require('vshard.service')
local call = require('vshard.cluster.call')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local mover = require('vshard.storage.mover')
local parallel = require('vshard.parallel')
local peers = require('vshard.storage.peers')
local state = require('vshard.storage.state')

local CONNECT_TIME = 1
local ANSWER_TIME = 5
-- Our masters answer once they are idle, or after this long. Upstream's are polled.
local WAIT_TIME = 1
local UPSTREAM_POLL_PAUSE = 0.05
-- Upstream's master says only that it is busy. After this long, that is reported.
local UPSTREAM_PATIENCE = 30
-- Its routes cannot be taken back, so it gets this many buckets at a time.
local UPSTREAM_ROUTE_BUCKETS = 30
-- Nothing announces a bucket that was unpinned or sent by hand.
local IDLE_PAUSE = 30
-- Where pins alone keep buckets in a replicaset, someone is likely to be waiting on them.
local PINNED_PAUSE = 2

local private = require('vshard.reload').keep('storage.rebalancer', {
    ---@type table<vshard.Replicaset, true> Our sources that may still hold routes.
    sources = {},
    ---@type table<string, true> The replicasets whose masters decide if it runs here.
    deciding = {},
    ---@type table<string, number>
    busy_since = {},
    -- Grows whenever the plan so far becomes void.
    edition = 0,
    ---@type table<string, integer>? The last plan's ideal counts.
    ideal = nil,
    ---@type integer? How many buckets the last plan was to move.
    misplaced = nil,
    ---@type integer? The last total of buckets, if it was not `bucket_count`.
    odd_total = nil,
})

local rebalancer = {}

---@param link vshard.Link
---@param id string
---@return vshard.Load
local function upstream_load(link, id)
    local future = call.start(link, 'vshard.storage.rebalancer_request_state', {})
    local ok, answer = pcall(peers.finish, future, host.clock() + ANSWER_TIME)
    if ok then
        private.busy_since[id] = nil
        local pinned = answer.bucket_pinned_count
        return { buckets = answer.bucket_active_count + pinned, pinned = pinned }
    elseif future.outcome ~= 'values' or errors.name_of(answer) then
        error(answer, 0)
    end
    private.busy_since[id] = private.busy_since[id] or host.clock()
    local is_stuck = host.clock() > private.busy_since[id] + UPSTREAM_PATIENCE
    local blocker = ('replicaset %s says: %s'):format(id, errors.describe(answer))
    host.sleep(UPSTREAM_POLL_PAUSE)
    return { buckets = 0, pinned = 0, is_busy = true, blocker = is_stuck and blocker or nil }
end

---@param replicaset vshard.Replicaset
---@param id string
---@return vshard.Load
local function fetch_load(replicaset, id)
    return peers.with_master(replicaset, host.clock() + CONNECT_TIME, function(link)
        if link.kind == 'ours' then
            return peers.ask(link, host.clock() + ANSWER_TIME, 'rebalancer_load', WAIT_TIME)
        end
        return upstream_load(link, id)
    end)
end

---Takes back the routes that have been handed out.
local function recall()
    for source in pairs(private.sources) do
        private.sources[source] = nil
        host.spawn(
            'vshard.request',
            call.master,
            source,
            call.SERVICE,
            { 'rebalancer_recall' },
            ANSWER_TIME
        )
    end
end

---@param routes table<string, integer>
---@return table<string, integer>
local function first_part(routes)
    local part, room = {}, UPSTREAM_ROUTE_BUCKETS
    for id, count in pairs(routes) do
        part[id] = room > 0 and math.min(count, room) or nil
        room = room - count
    end
    return part
end

---Returns a source's id and its error, if one did not take its routes.
---@param plan vshard.Plan
---@param loads table<string, vshard.Load>
---@return string?, any
local function hand_out(plan, loads)
    local edition, by_source = private.edition, {}
    for _, move in ipairs(plan.moves) do
        by_source[move.from] = by_source[move.from] or {}
        by_source[move.from][move.to] = move.count
    end
    local _, failures = parallel(by_source, function(routes, id)
        local source = state.cluster.replicasets[id]
        local link = peers.link(source, nil, host.clock() + CONNECT_TIME)
        local deadline = host.clock() + ANSWER_TIME
        if edition ~= private.edition then
            return
        elseif link.kind == 'ours' then
            private.sources[source] = true
            peers.ask(link, deadline, 'rebalancer_assign', routes, loads[id].buckets)
        else
            local args = { first_part(routes) }
            peers.finish(call.start(link, 'vshard.storage.rebalancer_apply_routes', args), deadline)
        end
    end)
    return next(failures)
end

---@param plan vshard.Plan
---@return integer buckets
local function misplaced(plan)
    local count = 0
    for _, move in ipairs(plan.moves) do
        count = count + move.count
    end
    return count
end

---@param id? string
---@param err any
---@return string
local function describe_failure(id, err)
    return ('replicaset %s: %s'):format(id, errors.describe(err))
end

---@param service vshard.Service
---@return number?, string?
local function step(service)
    if not mover.is_enabled() then
        return host.FOREVER
    end
    local edition, config = private.edition, state.config
    service.activity = 'gathering loads'
    local loads, failures = parallel(state.cluster.replicasets, fetch_load)
    if edition ~= private.edition then
        return 0
    elseif next(failures) then
        return nil, describe_failure(next(failures))
    end
    local total, is_busy, is_held, blocker = 0, false, false, nil
    for _, load in pairs(loads) do
        total, is_busy = total + load.buckets, is_busy or load.is_busy
        is_held = is_held or load.pinned > 0 and load.pinned == load.buckets
        blocker = blocker or host.lower(load.blocker)
    end
    if is_busy and blocker then
        return nil, blocker
    elseif is_busy then
        return 0
    elseif total == 0 then
        return nil
    elseif total ~= config.options.bucket_count then
        -- Loads are not read at one instant, so a bucket may have been counted twice or missed.
        local text = 'the replicasets in the config hold %d buckets, but bucket_count is %d'
        local is_repeat = private.odd_total == total
        private.odd_total = total
        return nil, is_repeat and text:format(total, config.options.bucket_count) or nil
    end
    local plan = config.native:plan(loads)
    private.ideal, private.sources, private.odd_total = plan.ideal, {}, nil
    if not plan.moves[1] then
        return is_held and PINNED_PAUSE or IDLE_PAUSE
    end
    service.activity = 'handing out routes'
    local id, err = hand_out(plan, loads)
    if id then
        return nil, describe_failure(id, err)
    end
    -- Routes that come back with nothing moved are not handed out again at full speed.
    local has_progressed = private.misplaced ~= misplaced(plan)
    private.misplaced = misplaced(plan)
    if has_progressed and not blocker then
        return 0
    end
    return nil, blocker
end

local service = Service.single('rebalancer', step)
rebalancer.service = service

---The service's entry in `info`.
---@return table?
function rebalancer.info()
    local info = service:info()
    if info then
        info.ideal = private.ideal
        info.activity = mover.is_enabled() and info.activity or 'disabled'
    end
    return info
end

---Nil unless it runs here.
---@return { is_paused: boolean, blocker: string? }?
function rebalancer.report()
    if not service:is_running() then
        return nil
    end
    return { is_paused = not mover.is_enabled(), blocker = service.problem }
end

---Whether a replicaset must be watched for the rebalancer's sake.
---@param replicaset vshard.Replicaset
---@return boolean
function rebalancer.needs(replicaset)
    return service:is_running() or private.deciding[replicaset.id] == true
end

local function void_plan()
    private.edition, private.ideal = private.edition + 1, nil
    recall()
    service:wakeup()
end

---@param is_enabled boolean
function rebalancer.set_enabled(is_enabled)
    mover.set_enabled(is_enabled)
    void_plan()
end

---Starts or stops the service, as the config and the masters say.
local function place()
    local own, masters = state.replicaset, {}
    private.deciding = {}
    local deciding = state.is_master and state.config.native:deciding_replicasets(own.id) or {}
    for _, id in ipairs(deciding) do
        local replicaset = state.cluster.replicasets[id]
        replicaset:demand()
        private.deciding[id], masters[id] = true, replicaset.master and replicaset.master.id
        -- While this one has the job or may have it, those after it do not matter.
        if state.config.native:select(masters).replicaset == id then
            break
        end
    end
    masters[own.id] = state.is_master and state.instance.id or nil
    local placement = state.config.native:select(masters)
    local should_run = state.is_configured and placement.instance == state.instance.id
    if should_run ~= service:is_running() then
        log.info(
            'the rebalancer %s',
            should_run and 'runs here: ' .. placement.reason or 'stops here'
        )
        void_plan()
        service:set_running(should_run)
    end
    service:wakeup()
end

state.listen({ 'masters', 'role' }, 'rebalancer', place)

state.listen({ 'config' }, 'rebalancer', function()
    void_plan()
    place()
end)

return rebalancer
