-- `vshard.storage.internal`: the fields that crud, Cartridge and metrics read, as views.

local buckets = require('vshard.storage.bucket.records')
local current_cfg = require('vshard.compat.current_cfg')
local driver = require('vshard.driver')
local make_objects = require('vshard.compat.objects')
local state = require('vshard.storage.state')

---@type { config: vshard.Config?, cfg: table?, replicasets: table?, outdate: fun()? }
local made = {}

local function up_to_date()
    if made.config ~= state.config then
        if made.outdate then
            made.outdate()
        end
        made.config, made.replicasets, made.outdate = state.config, make_objects(state.cluster)
        made.cfg = current_cfg(state.config, false)
    end
    return made
end

---@return table<string, table>
local function replicasets()
    return up_to_date().replicasets
end

---@return table?
local function rebalancer_service()
    return state.core:condition().services.rebalancer
end

-- These are absent before the first `cfg`.
local views = {
    replicasets = replicasets,
    this_replicaset = function()
        return replicasets()[state.replicaset.id]
    end,
    this_replica = function()
        return replicasets()[state.replicaset.id].replicas[state.instance.id]
    end,
    current_cfg = function()
        return up_to_date().cfg
    end,
    total_bucket_count = function()
        return state.config.options.bucket_count
    end,
    rebalancer_fiber = function()
        return rebalancer_service() and driver.fibers.rebalancer
    end,
    rebalancer_service = rebalancer_service,
}

return setmetatable({}, {
    __index = function(_, key)
        if key == 'is_enabled' or key == 'is_master' or key == 'is_configured' then
            return state[key]
        elseif key == 'is_bucket_protected' then
            return buckets.is_protected
        end
        return state.instance and views[key] and views[key]()
    end,
    __newindex = function(_, key, value)
        if key ~= 'is_bucket_protected' then
            error(('vshard.storage.internal.%s cannot be set'):format(tostring(key)), 2)
        end
        buckets.is_protected = value
    end,
})
