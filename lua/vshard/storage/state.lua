-- Who this storage is, and what it may do now. `cfg.lua`, `role.lua` and `catch_up.lua` write
-- it; every other part of the storage reads it, and listens for the changes that concern it.

local errors = require('vshard.error')
local host = require('vshard.host')
local reload = require('vshard.reload')

---@alias vshard.StorageEvent
---| 'config' A config has been applied.
---| 'role' This instance has become master, has caught up as one, or has stepped down.
---| 'masters' A replicaset has another master.
---| 'buckets' A record in `_bucket` has changed, or a bucket has been let go.
---| 'disconnect' The running fiber's session has ended.

---@class vshard.StorageState
---@field config vshard.Config Absent, like the next three, before the first `cfg`.
---@field cluster vshard.Cluster
---@field replicaset vshard.Replicaset
---@field instance vshard.Instance
---@field is_configured boolean The first `cfg` has ended.
---@field is_enabled boolean
---@field is_master boolean
---@field is_resigning boolean A `cfg` that makes it a replica is under way.
---@field is_caught_up boolean It is master, and has all that its predecessors wrote.
---@field reign integer Grows at each change of role. Work that began under another is void.
---@field role_changed vshard.Cond
local state = reload.keep('storage.state', {
    is_configured = false,
    is_enabled = true,
    is_master = false,
    is_resigning = false,
    is_caught_up = false,
    reign = 0,
    role_changed = host.cond(),
})

---@type table<vshard.StorageEvent, table<string, fun()>>
local listeners = reload.keep('storage.listeners', {})

-- A new master usually catches up within milliseconds, which callers would rather wait out.
local CATCH_UP_PATIENCE = 1

---Listeners must not yield: some events come from inside a transaction's trigger.
---@param events vshard.StorageEvent[]
---@param owner string After a reload, the new listener replaces the one of this name.
---@param listener fun()
function state.listen(events, owner, listener)
    for _, event in ipairs(events) do
        listeners[event] = listeners[event] or {}
        listeners[event][owner] = listener
    end
end

---@param event vshard.StorageEvent
function state.emit(event)
    if event == 'role' then
        state.role_changed:broadcast()
    end
    for _, listener in pairs(listeners[event] or {}) do
        listener()
    end
end

---Raises an error if the storage takes no calls.
---@param ignores_switch? boolean `disable()` does not count.
function state.check_open(ignores_switch)
    local reason
    if type(box.cfg) == 'function' then
        reason = 'box is not configured'
    elseif not state.is_configured then
        reason = 'its first cfg has not ended'
    elseif not state.is_enabled and not ignores_switch then
        reason = 'vshard.storage.disable() was called'
    end
    if reason then
        error(errors.new('STORAGE_IS_DISABLED', reason), 0)
    end
end

---@return vshard.Error
function state.not_master()
    local master = state.replicaset.master
    local hint = master and master ~= state.instance and master.id or nil
    return errors.new('NON_MASTER', state.instance.id, state.replicaset.id, hint)
end

---Raises an error unless this instance may decide about buckets. Returns its reign.
---@param reign? integer It must have been master ever since this reign began.
---@return integer
function state.check_authority(reign)
    if not state.is_master or reign and reign ~= state.reign then
        error(state.not_master(), 0)
    elseif not state.is_caught_up then
        error(errors.new('MASTER_NOT_SYNCED', state.instance.id, state.replicaset.id), 0)
    end
    return state.reign
end

---Like `check_authority`, after giving a new master a moment to catch up.
---@return integer
function state.await_authority()
    local deadline = host.clock() + CATCH_UP_PATIENCE
    while state.is_master and not state.is_caught_up and not box.is_in_txn() do
        if not state.role_changed:wait(math.max(deadline - host.clock(), 0)) then
            break
        end
    end
    return state.check_authority()
end

return state
