-- The rebalancer's ideal counts, in the form in which other packages' tests ask for them.

local rebalancer = require('vshard.rebalancer')

---Sets `etalon_bucket_count` in each table, from the `weight` and `pinned_count` of all.
---@param replicasets table<any, { weight: number, pinned_count: integer?, [string]: any }>
---@param bucket_count integer
return function(replicasets, bucket_count)
    local sharding, counts, by_name, unpinned, number = {}, {}, {}, bucket_count, 0
    for _, replicaset in pairs(replicasets) do
        number = number + 1
        local name, pinned = 'r' .. number, replicaset.pinned_count or 0
        sharding[name] = { weight = replicaset.weight, replicas = {} }
        counts[name], by_name[name] = { buckets = pinned, pinned = pinned }, replicaset
        unpinned = unpinned - pinned
    end
    if number == 0 then
        error('Usage: calculate_etalon_balance(replicasets, bucket_count), with a replicaset', 2)
    end
    counts.r1.buckets = counts.r1.buckets + unpinned
    local cfg = { sharding = sharding, bucket_count = bucket_count }
    cfg.identification_mode = 'name_as_key'
    for name, ideal in pairs(rebalancer.plan(cfg, counts).ideal) do
        local replicaset = by_name[name]
        replicaset.etalon_bucket_count = ideal
    end
end
