-- What the rebalancer would do with a config. Nothing here needs a cluster.

local Config = require('vshard.config')
local host = require('vshard.host')

local rebalancer = {}

---@class vshard.Placement
---@field replicaset? string Nil where the rebalancer runs nowhere.
---@field instance? string Nil too while that replicaset's master is unknown.
---@field reason string

---Where the rebalancer runs. Raises an error if the config is bad.
---@param cfg table
---@param masters? table<string, string> The masters of auto replicasets, by replicaset id.
---@return vshard.Placement
function rebalancer.select(cfg, masters)
    local config = Config.parse(cfg)
    if not host.is_null(masters) and type(masters) ~= 'table' then
        error('Usage: vshard.rebalancer.select(cfg[, {[replicaset_id] = instance_id}])', 2)
    end
    local known = {}
    for id, master in pairs(type(masters) == 'table' and masters or {}) do
        if not host.is_null(master) then
            if type(master) ~= 'string' and type(master) ~= 'number' then
                error(('the master of %s must be an instance id'):format(tostring(id)), 2)
            end
            -- What the config does not list is no master that it could choose.
            local replicaset_id, instance_id = config.native:locate(tostring(master))
            if replicaset_id and replicaset_id:lower() == tostring(id):lower() then
                known[replicaset_id] = instance_id
            end
        end
    end
    return config.native:select(known)
end

---@class vshard.Plan
---@field ideal table<string, integer>
---@field disbalance number The largest distance from an ideal count, in percent.
---@field moves { from: string, to: string, count: integer }[]

---@param value any
---@return boolean
local function is_count(value)
    return type(value) == 'number' and value >= 0 and value < 2 ^ 32 and value % 1 == 0
end

---The moves that a config would cause. A replicaset that `counts` omits is empty.
---@param cfg table
---@param counts table<string, integer|{ buckets: integer, pinned: integer? }>
---@return vshard.Plan
function rebalancer.plan(cfg, counts)
    local config = Config.parse(cfg)
    if type(counts) ~= 'table' then
        error('Usage: vshard.rebalancer.plan(cfg, {[replicaset_id] = bucket_count})', 2)
    end
    local loads, total = {}, 0
    for key, count in pairs(counts) do
        local id = tostring(key)
        local load = type(count) == 'table' and count or { buckets = count }
        local buckets, pinned = host.lower(load.buckets), host.lower(load.pinned) or 0
        if not is_count(buckets) or not is_count(pinned) or pinned > buckets then
            error(('the count of %s must be a whole number or {buckets, pinned}'):format(id), 2)
        end
        if config.options.sharding[id] then
            loads[id], total = { buckets = buckets, pinned = pinned }, total + buckets
        elseif buckets > 0 then
            error(('%s holds buckets but is not in the config; give it weight 0'):format(id), 2)
        end
    end
    if total ~= config.options.bucket_count then
        local text = 'the counts add up to %d, but bucket_count is %d'
        error(text:format(total, config.options.bucket_count), 2)
    end
    return config.native:plan(loads)
end

return rebalancer
