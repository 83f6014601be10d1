-- Creates a new cluster's buckets. The plan is stored on our storages before the first bucket
-- and cleared after the last, so that a second call finishes what a first one began.

local call = require('vshard.cluster.call')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local parallel = require('vshard.parallel')

local DEFAULT_TIMEOUT = 10
local BUCKETS_PER_CALL = 50000

---One replicaset's part of the plan: its id, its first bucket, and their number.
---@alias vshard.Share [string, integer, integer]

---@class vshard.BootstrapState
---@field count integer Its buckets, in any state.
---@field is_ours? boolean
---@field plan? vshard.Share[]
---@field is_done? boolean It has created its part of that plan.

---@param replicaset vshard.Replicaset
---@param timeout number
---@return vshard.BootstrapState?, vshard.Error?
local function read_state(replicaset, timeout)
    local info, err =
        call.master(replicaset, call.SERVICE, { 'info', { extended = true } }, timeout)
    if info and info.extended then
        return call.master(replicaset, call.SERVICE, { 'bootstrap_state' }, timeout)
    elseif not info then
        return nil, err
    end
    local count
    count, err = call.master(replicaset, 'vshard.storage.buckets_count', {}, timeout)
    return count and { count = count }, err
end

---@param router vshard.Router
---@return vshard.Share[]
local function new_plan(router)
    local plan, first = {}, 1
    for id, count in pairs(router.config.native:initial_counts()) do
        table.insert(plan, { id, 0, count })
    end
    table.sort(plan, function(a, b)
        return a[1] < b[1]
    end)
    for _, share in ipairs(plan) do
        share[2], first = first, first + share[3]
    end
    return plan
end

---Returns the result of a master's function, or raises its error.
---@param ... any As for `call.master`.
---@return any
local function must(...)
    local result, err = call.master(...)
    if err then
        error(err, 0)
    end
    return result
end

---Upstream's storages keep no plan, so they go first: once one of ours has begun, they are
---known to be complete, whatever the rebalancer has done since.
---@param router vshard.Router
---@param plan vshard.Share[]
---@param states table<string, vshard.BootstrapState>
---@param timeout number
local function carry_out(router, plan, states, timeout)
    local replicasets, have_ours_begun = router.cluster.replicasets, false
    for _, share in ipairs(plan) do
        local state = states[share[1]]
        if not state then
            error(errors.new('NO_SUCH_REPLICASET', share[1]), 0)
        elseif state.is_ours and (state.is_done or state.count > 0) then
            have_ours_begun = true
        end
    end
    for _, share in ipairs(plan) do
        local id, first, count = share[1], share[2], share[3]
        if not states[id].is_ours and not have_ours_begun then
            for offset = states[id].count, count - 1, BUCKETS_PER_CALL do
                local range = { first + offset, math.min(count - offset, BUCKETS_PER_CALL) }
                must(replicasets[id], 'vshard.storage.bucket_force_create', range, timeout)
            end
        end
    end
    for _, share in ipairs(plan) do
        local state = states[share[1]]
        while state.plan and not state.is_done do
            local args = { 'bootstrap_create', plan, BUCKETS_PER_CALL }
            state.is_done = must(replicasets[share[1]], call.SERVICE, args, timeout)
        end
    end
    for _, share in ipairs(plan) do
        if states[share[1]].plan then
            must(replicasets[share[1]], call.SERVICE, { 'bootstrap_clear' }, timeout)
        end
    end
end

---@param router vshard.Router
---@param timeout number
local function bootstrap(router, timeout)
    local replicasets = router.cluster.replicasets
    local states, failures = parallel(replicasets, function(replicaset)
        return read_state(replicaset, timeout)
    end)
    local plan, has_buckets = nil, false
    for _, state in pairs(states) do
        plan, has_buckets = plan or state.plan, has_buckets or state.count > 0
    end
    if has_buckets and not plan then
        error(errors.new('NON_EMPTY'), 0)
    elseif next(failures) then
        error(select(2, next(failures)), 0)
    elseif not next(replicasets) then
        error(errors.new('INVALID_CFG', 'it has no replicasets'), 0)
    elseif router.findings.miscount then
        error(errors.new('INVALID_CFG', router.findings.miscount), 0)
    end
    if not has_buckets then
        plan = new_plan(router)
        for _, share in ipairs(plan) do
            local state = states[share[1]]
            if state.is_ours then
                must(replicasets[share[1]], call.SERVICE, { 'bootstrap_plan', plan }, timeout)
                state.plan, state.is_done = plan, false
            end
        end
    end
    carry_out(router, plan, states, timeout)
    -- Buckets that an earlier call created may have moved since.
    if not has_buckets then
        for _, share in ipairs(plan) do
            for bucket = share[2], share[2] + share[3] - 1 do
                router.routes:set(bucket, replicasets[share[1]])
            end
        end
    end
    router.discovery:wakeup()
    log.info('router %s has created the buckets', router.name)
end

---@param router vshard.Router
---@param opts? { timeout: number?, if_not_bootstrapped: boolean? } The timeout is for each request.
---@return true?, vshard.Error?
return function(router, opts)
    opts = host.lower(opts) or {}
    local timeout = type(opts) == 'table' and (host.lower(opts.timeout) or DEFAULT_TIMEOUT)
    if type(timeout) ~= 'number' then
        error('Usage: vshard.router.bootstrap({timeout = seconds, if_not_bootstrapped = flag})', 0)
    end
    local ok, err = pcall(bootstrap, router, math.min(timeout, host.FOREVER))
    if ok or (opts.if_not_bootstrapped == true and errors.name_of(err) == 'NON_EMPTY') then
        return true
    end
    return nil, errors.make(err)
end
