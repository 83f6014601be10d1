-- What an idle cluster costs its storages, counted on the real processes.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

-- The connections that all storages have accepted, for each storage. Every one of them carries
-- pings, so they are what grows if every storage watches every other.
local function connections_each(cluster)
    local total = 0
    for _, node in ipairs(cluster.storages) do
        total = total + node:call('box.stat.net').CONNECTIONS.current
    end
    return total / #cluster.storages
end

local function start(count)
    local sizes = require('fun').ones():take(count):totable()
    local cluster = Cluster.start({ replicasets = sizes })
    t.wait('a plan', function()
        return #probe.rebalancers(cluster) == 1
            and cluster.router:call('vshard.router.cluster_status').alerts[1] == nil
    end)
    cluster.router:kill()
    return cluster
end

t.test('an idle storage has no more connections in a larger cluster', function()
    local small, large = start(3), start(10)
    t.wait('the surveys to end', function()
        local few, many = connections_each(small), connections_each(large)
        print(few, many)
        return few > 0 and many < few + 1.5, { few, many }
    end, 10)
end)
