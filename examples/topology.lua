-- The cluster's config: one table, given alike to every storage and every router.

-- Replicasets and instances are known by their UUIDs.
local function uuid(replicaset, instance)
    return ('%s0000000-0000-4000-a000-%012d'):format(replicaset, instance)
end

local function replicaset(name)
    local replicas = {}
    for number = 1, 2 do
        local instance = name .. number
        replicas[uuid(name, number)] = {
            name = instance,
            -- Between machines this would be 'storage:secret@host:3301'.
            uri = ('storage:secret@unix/:./%s.sock'):format(instance),
        }
    end
    -- 'auto': no instance is named as the master. Whichever is writable is it.
    return { master = 'auto', replicas = replicas }
end

-- `names` has a letter for each replicaset, such as 'ab'.
return function(names)
    local sharding = {}
    for name in names:gmatch('.') do
        sharding[uuid(name, 0)] = replicaset(name)
    end
    return {
        sharding = sharding,
        -- The unit of moving data. It can never change, so take many more than replicasets.
        bucket_count = 300,
        -- Rebalancing is slowed down, or it would be over before you could watch it.
        rebalancer_max_bytes_per_second = 2000,
        -- Options that vshard does not know go to box.cfg.
        replication_connect_quorum = 0,
        replication_timeout = 0.2,
        feedback_enabled = false,
    }
end
