-- Two replicasets; the rebalancer is placed by hand.
local function instance(port)
    return { uri = ('storage:hunter2-secret@127.0.0.1:%d'):format(port) }
end

local config = {
    identification_mode = 'name_as_key',
    bucket_count = 300ULL,
    rebalancer_mode = 'manual',
    sharding = {
        east = {
            master = 'auto',
            rebalancer = box.NULL,
            replicas = { east1 = instance(3301), east2 = instance(3302) },
        },
        west = {
            master = 'auto',
            weight = 2.5,
            lock = true,
            rebalancer = true,
            replicas = { west1 = instance(3303) },
        },
    },
}
return config
