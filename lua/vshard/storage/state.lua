-- Who this storage is, and what it may do now. `cfg.lua`, `setup/` and the protocols write it;
-- every other part of the storage reads it.

local errors = require('vshard.error')
local host = require('vshard.host')

---@class vshard.StorageState
---@field config vshard.Config Absent, like the next four, before the first `cfg`.
---@field cluster vshard.Cluster
---@field replicaset vshard.Replicaset
---@field instance vshard.Instance
---@field core any The protocols: see src/bindings/storage/mod.rs.
---@field is_configured boolean The first `cfg` has ended.
---@field refusal? string Why the first `cfg` found its config unfit for the data.
---@field is_enabled boolean
---@field is_master boolean
---@field says_master boolean This and the next four are `RoleState` of src/storage/host/role.rs.
---@field is_taking_over boolean
---@field takes_writes boolean
---@field is_draining boolean Somebody waits for the writes under way to end.
---@field life vshard.Life
---@field is_being_promoted? boolean `cfg` is making it writable, and it has yet to take over.
---@field epoch integer Grows at each change of role.
---@field registered_call? thread That of the last routed call to a function listed in `_func`.
---@field role_changed vshard.Cond
local state = require('vshard.reload').keep('storage.state', {
    is_configured = false,
    is_enabled = true,
    is_master = false,
    says_master = false,
    is_taking_over = false,
    takes_writes = false,
    is_draining = false,
    life = 'running',
    epoch = 0,
    role_changed = host.cond(),
})

---Raises an error if the storage takes no calls.
---@param ignores_switch? boolean `disable()` does not count.
function state.check_open(ignores_switch)
    local reason
    if type(box.cfg) == 'function' then
        reason = 'box is not configured'
    elseif not state.is_configured then
        reason = state.refusal or 'its first cfg has not ended'
    elseif not state.is_enabled and not ignores_switch then
        reason = 'vshard.storage.disable() was called'
    end
    if reason then
        error(errors.new('STORAGE_IS_DISABLED', reason), 0)
    end
end

---Raises an error for a user's call that comes to an instance which is about to exit. The router
---sends it elsewhere.
function state.check_alive()
    if state.life == 'closed' and box.session.type() == 'binary' then
        error(errors.new('STORAGE_IS_DISABLED', 'the instance is stopping'), 0)
    end
end

return state
