-- A bootstrap takes a replicaset for empty only on the word of a master that has caught up.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function bootstrap(cluster)
    local opts = { if_not_bootstrapped = true, timeout = 10 }
    return cluster.router:call('vshard.router.bootstrap', opts)
end

for _, kind in ipairs({ 'ours', 'upstream' }) do
    t.test(
        ('a master that lacks the buckets stops a second bootstrap (%s)'):format(kind),
        function()
            local cluster = Cluster.start({
                replicasets = { 2, 1 },
                kind = { a1 = kind, a2 = kind },
                bootstrap = false,
                config = { bucket_count = 10, rebalancer_mode = 'off' },
                prepare = function(new)
                    new.b.config.weight = 0
                    new.config.master_catch_up_timeout = kind == 'ours' and 0.1 or nil
                end,
            })
            local resume = transfers.cut_off(cluster.a2)
            t.wait('the bootstrap', function()
                return bootstrap(cluster)
            end)
            cluster:set_writable(cluster.a1, false)
            cluster:set_writable(cluster.a2, true)
            probe.wait_master(cluster.router, cluster.a2)
            cluster.b.config.weight = 1
            cluster:apply({ cluster.router })

            local done, err = bootstrap(cluster)
            transfers.refused('MASTER_NOT_SYNCED', done, err)
            t.contains(err.message, cluster.a2.id)
            resume()
            t.wait('the master to catch up', function()
                return bootstrap(cluster)
            end)
            t.eq(cluster.a2:call('vshard.storage.buckets_count'), 10)
            t.eq(cluster.b1:call('vshard.storage.buckets_count'), 0)
        end
    )
end

t.test('a bootstrap does not wait for an instance that has never started', function()
    local cluster = Cluster.start({ replicasets = { 2 }, bootstrap = false })
    cluster.a.config.replicas['00000001-0000-4000-a000-0000000000ff'] =
        { uri = Cluster.uri(Cluster.free_address()), name = 'a3' }
    cluster.config.replication_connect_timeout = 0.1
    cluster:apply()
    cluster:switch(cluster.a2)
    probe.wait_master(cluster.router, cluster.a2)
    t.wait('the bootstrap', function()
        return bootstrap(cluster)
    end)
    t.eq(cluster.a2:call('vshard.storage.buckets_count'), 30)
end)
