-- Map-reduce calls that follow each other closely share one set of references for a moment, and so
-- need one round trip each, not two. A storage agrees to that only while no bucket is moving.

local host = require('vshard.host')
local references = require('vshard.router.map.references')

-- References are shared for this long, which is how long they can hold up a transfer for nothing.
local SHARING_TIME = 0.02

---What one kind of call on one router shares.
---@class vshard.Sharing
---@field called_at number
---@field asked_at number When references were last asked for, to be shared.
---@field hold? vshard.Hold
---@field config? vshard.Config
---@field expires_at number No storage lets them expire before this.

local sharing = {}

---@param job vshard.MapCall
---@return vshard.Sharing
local function state_of(job)
    local router = job.router
    local kind = job.is_write and 'write' or job.prefers_replica and 'replica' or 'read'
    router.sharing = router.sharing or {}
    router.sharing[kind] = router.sharing[kind] or { called_at = 0, asked_at = 0, expires_at = 0 }
    return router.sharing[kind]
end

---@param job vshard.MapCall
---@param state vshard.Sharing
---@return boolean
local function may_join(job, state)
    if job.deadline > state.expires_at or state.config ~= job.router.config then
        return false
    end
    local targets = state.hold.targets
    for i = 1, #targets do
        local link, replicaset = targets[i].link, targets[i].replicaset
        if link ~= link.instance.link or (job.is_write and link ~= replicaset.write_link) then
            return false
        end
    end
    return true
end

---References that the call may use, if it sends its requests before it yields. Otherwise, if it
---should take some for sharing: how long those must outlast it.
---@param job vshard.MapCall
---@return vshard.Hold?, number? extra_time
function sharing.join(job)
    -- Outside Tarantool nothing would drop them while the program is away.
    if job.buckets or not host.is_tarantool then
        return nil
    end
    local state, now = state_of(job), host.clock()
    local is_busy = now < state.called_at + SHARING_TIME
    state.called_at = now
    -- The next references are taken before these end, so that no call is left without.
    if is_busy and now >= state.asked_at + SHARING_TIME / 2 then
        state.asked_at = now
        return nil, SHARING_TIME
    end
    return state.hold and may_join(job, state) and state.hold or nil
end

---Ends the sharing. Requests leave in order, so those that were sent still find the references.
---@param state vshard.Sharing
---@param hold vshard.Hold
local function stop(state, hold)
    if state.hold == hold then
        state.hold = nil
    end
    references.drop(hold)
end

---Lets other calls use the references that this one has taken, and drops them in a moment. Like
---theirs, its own requests must be sent before it yields.
---@param job vshard.MapCall
function sharing.offer(job)
    local state, hold = state_of(job), job.hold --[[@as vshard.Hold]]
    state.hold, state.config, state.expires_at =
        hold, job.router.config, job.deadline + SHARING_TIME
    host.spawn('vshard.map', function()
        pcall(host.sleep, SHARING_TIME)
        stop(state, hold)
    end)
end

---After a failure, no later call trusts the references that this one used.
---@param job vshard.MapCall
function sharing.give_up(job)
    stop(state_of(job), job.hold)
end

return sharing
