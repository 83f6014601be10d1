-- `vshard.storage`: the storage's public functions.

require('vshard.release_check').before('vshard.storage')

local reload = require('vshard.reload')

local loads = reload.begin('storage')

local bucket_api = require('vshard.storage.bucket.api')
local buckets = require('vshard.storage.bucket.records')
local driver = require('vshard.driver')
local host = require('vshard.host')
local info = require('vshard.storage.status.info')
local late_writes = require('vshard.storage.bucket.late_writes')
local role = require('vshard.storage.setup.role')
local routers = require('vshard.storage.status.routers')
local rows = require('vshard.storage.bucket.rows')
local run_command = require('vshard.storage.call.commands')
local state = require('vshard.storage.state')
local view = require('vshard.storage.call.view')

-- These raise an error while the storage is disabled.
local guarded = { _call = run_command, is_visible = view.is_visible }

for name, func in pairs(bucket_api) do
    guarded[name] = func
end

for _, name in ipairs({ 'bucket_recv', 'rebalancer_apply_routes', 'rebalancer_request_state' }) do
    guarded[name] = function(...)
        return run_command(name, ...)
    end
end

for name, service in pairs({
    garbage_collector_wakeup = 'gc',
    master_sync_wakeup = 'master_sync',
    recovery_wakeup = 'recovery',
}) do
    guarded[name] = function()
        state.core:wake(service)
    end
end

---@param opts? { from: integer }
---@return table
function guarded.buckets_discovery(opts)
    routers.note_listing(opts)
    return bucket_api.buckets_discovery(opts)
end

function guarded.rebalancer_wakeup()
    state.core:wake_rebalancer()
end

function guarded.rebalancer_enable()
    state.core:enable_rebalancer(true)
end

function guarded.rebalancer_disable()
    state.core:enable_rebalancer(false)
end

---Ends the alert about changes that arrived late, once they have been dealt with.
function guarded.dismiss_late_changes()
    state.core:dismiss_late_changes()
end

guarded.late_writes = late_writes.list

---@return boolean
function guarded.rebalancing_is_in_progress()
    return (state.core:is_rebalancing())
end

---@return true?
function guarded.is_locked()
    return state.replicaset.options.lock or nil
end

---Waits until the replicas have all that this instance has.
---@param timeout? number By default, `sync_timeout`.
---@return true?, vshard.Error?
function guarded.sync(timeout)
    timeout = host.lower(timeout) or state.config.options.sync_timeout
    if type(timeout) ~= 'number' or timeout ~= timeout then
        error('Usage: vshard.storage.sync([timeout])', 0)
    end
    local is_synced, err = driver.finish(state.core:serve('sync', 0, timeout))
    if err then
        return nil, err
    end
    return is_synced
end

local storage = reload.keep('storage.module', {})
reload.keep('package', {}).storage = storage

for name, func in pairs(guarded) do
    storage[name] = function(...)
        if not (state.is_configured and state.is_enabled) then
            state.check_open()
        end
        return func(...)
    end
end

storage.call = require('vshard.storage.call')
storage.cfg = require('vshard.storage.cfg')
storage.internal = require('vshard.compat.storage_internal')(state, buckets)
storage.transactional = require('vshard.storage.call.transactional').wrap
storage.on_master_enable = role.trigger_setter(true)
storage.on_master_disable = role.trigger_setter(false)

---@param opts? { with_services: boolean? }
---@return table
function storage.info(opts)
    state.check_open(true)
    return info.full(opts)
end

---Sets, replaces, removes or lists the triggers that run in each transaction of a transfer or
---of the collector.
---@param new? fun(event: string, bucket_id: integer, data: { spaces: string[] })
---@param old? function
---@return any
function storage.on_bucket_event(new, old)
    return rows.on_bucket_event(new, old)
end

function storage.enable()
    state.is_enabled = true
end

function storage.disable()
    state.is_enabled = false
end

---How many times the module has been reloaded.
---@return integer
function storage.module_version()
    return loads.version
end

return storage
