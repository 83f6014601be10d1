-- The rolling move of docs/migration.md: from upstream to this module, and back.

local Cluster = require('harness.cluster')
local t = require('harness.test')
local transfers = require('harness.transfers')

local BUCKETS = 10

t.test('a cluster moves over one instance at a time and back, and keeps every row', function()
    local cluster = Cluster.start({ kind = 'upstream', config = { bucket_count = BUCKETS } })
    local rows = 0

    local function serve()
        for bucket = 1, BUCKETS do
            rows = rows + 1
            t.wait('a write', function()
                local row = { rows, bucket, 'kept' }
                return cluster.router:call('vshard.router.callrw', bucket, 'app.put', row)
            end)
        end
        cluster:sync()
    end

    local function restart(node, kind)
        node:kill('SIGTERM')
        node.kind = kind
        if node.id then
            cluster:start_storage(node)
        else
            node:spawn():call('vshard.router.cfg', cluster.config)
        end
        local is_ours = node:exec(function()
            return vshard.consts.VSHARD_RS_VERSION ~= nil
        end)
        t.eq(is_ours, kind == 'ours')
        serve()
    end

    local function roll(kind)
        cluster.config.rebalancer_mode = 'off'
        cluster:apply()
        restart(cluster.router, kind)
        for _, replicaset in ipairs(cluster.replicasets) do
            local master = transfers.master(replicaset)
            local replica = replicaset[master == replicaset[1] and 2 or 1]
            restart(replica, kind)
            cluster:switch(replica)
            serve()
            restart(master, kind)
        end
        cluster.config.rebalancer_mode = 'auto'
    end

    local function rebalance(on_a)
        cluster.a.config.weight, cluster.b.config.weight = on_a, BUCKETS - on_a
        cluster:apply()
        t.wait('the buckets to move', function()
            for _, node in ipairs(cluster.storages) do
                node:call('vshard.storage.rebalancer_wakeup')
                node:call('vshard.storage.garbage_collector_wakeup')
            end
            for replicaset, count in pairs({ [cluster.a] = on_a, [cluster.b] = BUCKETS - on_a }) do
                local buckets = transfers.master(replicaset):call('vshard.storage.info').bucket
                t.eq({ buckets.active, buckets.total }, { count, count }, replicaset.name)
            end
            return true
        end, 60)
        serve()
        t.eq(transfers.census(cluster), { kept = rows })
    end

    serve()
    roll('ours')
    rebalance(2)
    roll('upstream')
    rebalance(7)
end)
