-- `vshard.storage.internal`: the fields that crud, Cartridge and metrics read, as views.

local buckets = require('vshard.storage.bucket.records')
local make_objects = require('vshard.compat.objects')
local rebalancer = require('vshard.storage.rebalancer')
local state = require('vshard.storage.state')

---@type { config: vshard.Config?, replicasets: table?, outdate: fun()? }
local made = {}

---@return table<string, table>
local function replicasets()
    if made.config ~= state.config then
        if made.outdate then
            made.outdate()
        end
        made.config, made.replicasets, made.outdate = state.config, make_objects(state.cluster)
    end
    return made.replicasets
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
        local cfg = {}
        for key, value in pairs(state.config.options) do
            cfg[key] = value
        end
        cfg.sharding = state.config.source().sharding
        return cfg
    end,
    total_bucket_count = function()
        return state.config.options.bucket_count
    end,
    rebalancer_fiber = function()
        return rebalancer.service.fiber
    end,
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
