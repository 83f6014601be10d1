-- `vshard.storage.internal`: the fields that crud, Cartridge and metrics read, as views.

local current_cfg = require('vshard.compat.current_cfg')
local driver = require('vshard.driver')
local make_objects = require('vshard.compat.objects')

---@type { config: vshard.Config?, cfg: table?, replicasets: table?, outdate: fun()? }
local made = {}

---@param state vshard.StorageState
local function up_to_date(state)
    if made.config ~= state.config then
        if made.outdate then
            made.outdate()
        end
        made.config, made.replicasets, made.outdate = state.config, make_objects(state.cluster)
        made.cfg = current_cfg(state.config, false)
    end
    return made
end

---These are absent before the first `cfg`.
---@type table<string, fun(state: vshard.StorageState): any>
local views = {}

function views.replicasets(state)
    return up_to_date(state).replicasets
end

function views.this_replicaset(state)
    return views.replicasets(state)[state.replicaset.id]
end

function views.this_replica(state)
    return views.this_replicaset(state).replicas[state.instance.id]
end

function views.current_cfg(state)
    return up_to_date(state).cfg
end

function views.total_bucket_count(state)
    return state.config.options.bucket_count
end

function views.rebalancer_service(state)
    return state.core:condition().services.rebalancer
end

function views.rebalancer_fiber(state)
    return views.rebalancer_service(state) and driver.fibers.rebalancer
end

---@param state vshard.StorageState
---@param buckets vshard.Buckets
---@return table
return function(state, buckets)
    return setmetatable({}, {
        __index = function(_, key)
            if key == 'is_enabled' or key == 'is_master' or key == 'is_configured' then
                return state[key]
            elseif key == 'is_bucket_protected' then
                return buckets.is_protected
            end
            return state.instance and views[key] and views[key](state)
        end,
        __newindex = function(_, key, value)
            if key ~= 'is_bucket_protected' then
                error(('vshard.storage.internal.%s cannot be set'):format(tostring(key)), 2)
            end
            buckets.is_protected = value
        end,
    })
end
