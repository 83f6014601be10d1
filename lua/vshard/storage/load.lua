-- What a master tells a rebalancer: how many buckets it has, and whether that number is final.

local buckets = require('vshard.storage.bucket.records')
local catch_up = require('vshard.storage.catch_up')
local host = require('vshard.host')
local mover = require('vshard.storage.mover')
local recovery = require('vshard.storage.recovery')
local state = require('vshard.storage.state')

local LONGEST_WAIT = 5
local POLL_PAUSE = 0.01

---@class vshard.Load
---@field buckets integer The pinned ones included.
---@field pinned integer
---@field is_busy? boolean Its buckets are moving, or something stops them.
---@field blocker? string

local load = {}

---@param traits table
---@return boolean
local function is_moving(traits)
    return traits.is_moving
end

---@return boolean
local function is_busy()
    return mover.is_busy() or buckets.has_pending_changes() or buckets.find_status(is_moving) ~= nil
end

---@return integer buckets, integer pinned
local function counts()
    local pinned = buckets.count('pinned')
    return buckets.count('active') + pinned, pinned
end

---What keeps buckets from moving here, if anything does.
---@return string?
function load.blocker()
    return catch_up.service.problem or recovery:lasting_problem() or mover.blocker()
end

---Answers as soon as nothing is moving here, or after the timeout.
---@param timeout number
---@return vshard.Load
function load.await(timeout)
    local deadline = host.clock() + math.min(timeout, LONGEST_WAIT)
    while state.is_master and (not state.is_caught_up or is_busy()) and host.clock() < deadline do
        local cond = mover.is_busy() and mover.idle or buckets.changed
        cond:wait(state.is_caught_up and deadline - host.clock() or POLL_PAUSE)
    end
    if not state.is_master then
        error(state.not_master(), 0)
    end
    local answer = { is_busy = not state.is_caught_up or not mover.is_enabled() or is_busy() }
    answer.buckets, answer.pinned = counts()
    answer.blocker = load.blocker()
    if not mover.is_enabled() then
        answer.blocker = 'rebalancer_disable() was called on instance ' .. state.instance.id
    end
    return answer
end

---Takes routes, unless another rebalancer has moved buckets since they were planned.
---@param routes table<string, integer>
---@param planned_from integer
---@return boolean
function load.assign(routes, planned_from)
    if is_busy() or not mover.is_enabled() or counts() ~= planned_from then
        return false
    end
    return mover.apply_routes(routes)
end

---The answer that upstream's rebalancer expects.
---@return { bucket_active_count: integer, bucket_pinned_count: integer }
function load.for_upstream()
    state.check_authority()
    if not mover.is_enabled() then
        error('Rebalancing is disabled here', 0)
    elseif is_busy() then
        error('Buckets are moving', 0)
    end
    local total, pinned = counts()
    return { bucket_active_count = total - pinned, bucket_pinned_count = pinned }
end

return load
