-- `vshard.storage.cfg`. A config that is refused, here or by `box.cfg`, changes nothing. Only a
-- wrong `bucket_count` is found later, once `box.cfg` has recovered the data.

local Cluster = require('vshard.cluster')
local Config = require('vshard.config')
local box_config = require('vshard.storage.setup.box_config')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local guard = require('vshard.storage.setup.guard')
local host = require('vshard.host')
local host_functions = require('vshard.storage.host')
local log = require('vshard.log')
local native = require('vshard.native')
local reload = require('vshard.reload')
local role = require('vshard.storage.setup.role')
local routers = require('vshard.storage.status.routers')
local schema = require('vshard.storage.setup.schema')
local shutdown = require('vshard.storage.setup.shutdown')
local state = require('vshard.storage.state')
local stored_count = require('vshard.storage.stored_count')
local traffic = require('vshard.storage.bucket.traffic')

local private = reload.keep('storage.cfg', { is_running = false })

---@type vshard.ClusterEvents
local events = {
    master_changed = function()
        if private.adopted == state.config then
            state.core:reconcile()
        end
    end,
    -- With the links open, a new master learns in one round trip what it has to wait for.
    updated = function()
        for _, instance in pairs(state.replicaset.instances) do
            if instance ~= state.instance and instance.view.is_connected then
                instance:connect()
            end
        end
        state.core:note_news()
    end,
    is_needed = function(replicaset)
        return replicaset == state.replicaset or state.core:needs(replicaset.id)
    end,
}

---A master that hands its role over lets its writes end, and its successor receive them.
---@param options table For `box.cfg`.
---@param timeout number
local function resign(options, timeout)
    local was_read_only = box.cfg.read_only
    local ok, err = pcall(function()
        local _, failure = driver.finish(state.core:resign(timeout))
        if failure then
            error(failure, 0)
        end
        box.cfg(options)
    end)
    if not ok then
        pcall(box.cfg, { read_only = was_read_only })
    end
    state.core:end_resignation()
    if not ok then
        error(err, 0)
    end
end

---@param config vshard.Config
---@param replicaset_id string
---@param id string
local function configure_box(config, replicaset_id, id)
    if config.options.box_cfg_mode == 'manual' then
        if type(box.cfg) == 'function' then
            local reason = "with box_cfg_mode = 'manual', box.cfg must be called first"
            error(errors.new('STORAGE_IS_DISABLED', reason), 0)
        end
        return
    end
    local options = box_config(config, replicaset_id, id)
    if state.is_master and options.read_only == true then
        resign(options, config.options.sync_timeout)
    elseif state.is_configured and box.info.ro and options.read_only == false then
        -- `box.cfg` may yield after it has made the instance writable.
        state.is_being_promoted = config.options.master_catch_up_timeout > 0
        guard()
        local ok, err = pcall(box.cfg, options)
        state.is_being_promoted = false
        guard()
        if not ok then
            error(err, 0)
        end
    else
        box.cfg(options)
    end
end

---Does not yield, so that nobody sees a part of a config.
---@param config vshard.Config
---@param replicaset_id string
---@param id string
local function adopt(config, replicaset_id, id)
    if not state.cluster then
        state.cluster = Cluster.new('storage', config, events)
        state.core = native.storage(host_functions(), config.native, id)
        box.session.on_disconnect(function()
            state.core:end_session(box.session.id())
            routers.forget(box.session.id())
        end)
    end
    state.core:configure(config.native, id)
    state.config, state.cluster.events = config, events
    state.cluster:configure(config)
    state.replicaset = state.cluster.replicasets[replicaset_id]
    state.instance, private.adopted = state.replicaset.instances[id], config
    if state.replicaset.is_auto then
        role.set(not box.info.ro)
    else
        role.set(state.replicaset.master == state.instance)
    end
    role.reconcile()
end

---@param cfg table
---@param given_id string
local function apply(cfg, given_id)
    host.check_support('storage')
    local config = Config.parse(cfg, state.config)
    local replicaset_id, id = config.native:locate(tostring(given_id))
    if not id then
        error(('The config has no instance %s'):format(given_id), 0)
    end
    -- Routers call the storage's functions by their global names.
    if rawget(_G, 'vshard') == nil then
        rawset(_G, 'vshard', reload.keep('package', {}))
    end
    configure_box(config, replicaset_id, id)
    if not state.config then
        local refusal = stored_count.refusal(config.options.bucket_count)
        state.refusal = refusal and refusal.reason
        if refusal then
            error(refusal.message, 0)
        end
    end
    config:log_warnings()
    adopt(config, replicaset_id, id)
    schema.ensure()
    -- Any earlier, and a first master would be turned away by itself, having no user yet.
    state.replicaset:demand()
    if not state.is_configured then
        state.is_configured = true
        traffic.start()
        shutdown.watch()
        state.core:open()
        role.reconcile()
    end
    log.info('storage %s is configured', state.instance.label)
end

---@param cfg table
---@param id string This instance's key in the config.
return function(cfg, id)
    if type(id) ~= 'string' and type(id) ~= 'number' then
        error('Usage: vshard.storage.cfg(cfg, instance_id)', 2)
    elseif private.is_running then
        error(errors.new('STORAGE_CFG_IS_IN_PROGRESS'), 0)
    end
    private.is_running = true
    local ok, err = pcall(apply, cfg, id)
    private.is_running = false
    role.run_triggers()
    if not ok then
        error(err, 0)
    end
end
