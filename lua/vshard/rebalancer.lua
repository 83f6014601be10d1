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

---The moves that balancing by buckets would make. A replicaset that `counts` omits is empty.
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

---@class vshard.BytePlan
---@field ideal table<string, integer> In bytes.
---@field moves { from: string, to: string, buckets: integer[], bytes: integer }[]

---The moves that balancing by bytes would make. A replicaset that `sizes` omits is empty.
---@param cfg table
---@param sizes table<string, table<integer, integer>> For each replicaset, bytes by bucket id.
---@param pinned? table<integer, boolean> By bucket id.
---@return vshard.BytePlan
function rebalancer.plan_bytes(cfg, sizes, pinned)
    local config = Config.parse(cfg)
    pinned = host.lower(pinned) or {}
    if type(sizes) ~= 'table' or type(pinned) ~= 'table' then
        local usage = 'vshard.rebalancer.plan_bytes(cfg, {[replicaset_id] = {[bucket_id] = bytes}}'
        error(('Usage: %s[, {[bucket_id] = true}])'):format(usage), 2)
    end
    local lists, is_seen, total, count = {}, {}, 0, config.options.bucket_count
    for key, held in pairs(sizes) do
        local id, flat, length = tostring(key), {}, 0
        if type(held) ~= 'table' then
            error(('the sizes of %s must be a table of bytes by bucket id'):format(id), 2)
        end
        for bucket, size in pairs(held) do
            local bytes = host.lower(size)
            if not is_count(bucket) or bucket < 1 or bucket > count or is_seen[bucket] then
                error(('%s is no bucket id, or is given twice'):format(tostring(bucket)), 2)
            elseif type(bytes) ~= 'number' or not (bytes >= 0 and bytes < 2 ^ 53) then
                error(('the size of bucket %d must be a number of bytes'):format(bucket), 2)
            end
            flat[length + 1], flat[length + 2] = bucket, bytes
            flat[length + 3] = pinned[bucket] and 1 or 0
            is_seen[bucket], length, total = true, length + 3, total + 1
        end
        if length > 0 and not config.options.sharding[id] then
            error(('%s holds buckets but is not in the config; give it weight 0'):format(id), 2)
        end
        lists[id] = host.wire.encode(flat)
    end
    if total ~= count then
        error(('there are sizes of %d buckets, but bucket_count is %d'):format(total, count), 2)
    end
    local plan = config.native:plan_bytes(lists)
    for _, move in ipairs(plan.moves) do
        move.rows, move.memory = nil, nil
    end
    return plan
end

return rebalancer
