-- What the tests of sessions, batches and map-reduce reads share: a cluster with their functions,
-- and the trouble that they run under.

local Cluster = require('harness.cluster')
local fiber = require('fiber')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local stage = {}

local function install()
    local name = os.getenv('NODE_NAME')
    function app.read(id)
        return { app.get(id) or 0, name }
    end
    function app.count()
        return { box.space.kv:count(), name }
    end
    -- It yields between buckets, as a long scan does.
    function app.count_slowly()
        local count = 0
        for bucket = 1, 30 do
            count = count + box.space.kv.index.bucket_id:count(bucket)
            if bucket % 10 == 0 then
                require('fiber').sleep(0.001)
            end
        end
        return { count, name }
    end
    -- Appends to a row's list, after a pause.
    function app.append(id, bucket, value, pause)
        require('fiber').sleep(pause or 0)
        local list = app.get(id) or {}
        table.insert(list, value)
        return app.put(id, bucket, list) and #list
    end
end

stage.install = install

-- Like `Cluster.start`, with the rebalancer off. The router knows every bucket and instance.
function stage.start(options)
    options = options or {}
    options.config = options.config or {}
    options.config.rebalancer_mode = 'off'
    -- Routers go on choosing a replica whose replication has stopped.
    options.config.failover_replica_lag_limit = math.huge
    local cluster = Cluster.start(options)
    for _, node in ipairs(cluster.storages) do
        node:exec(install)
    end
    stage.settle(cluster.router)
    return cluster
end

function stage.settle(router)
    probe.wait_discovery(router)
    t.wait(router.name .. ' to hear from every instance', function()
        return router:exec(function()
            for _, replicaset in pairs(vshard.router.routeall()) do
                for _, replica in pairs(replicaset.replicas) do
                    assert(replicaset.master and replica:is_connected())
                end
            end
            return true
        end)
    end)
end

-- Sends buckets to and fro between a and b, and now and then stops a replica's replication, until
-- the function that is returned is called. That gives the numbers of moves and of stops.
function stage.stir(cluster)
    local is_over, moves, stops = false, 0, 0
    local mover = probe.background(function()
        local from, to = cluster.a, cluster.b
        while not is_over do
            local master = transfers.master(from)
            local owned = master:call('vshard.storage.buckets_discovery')
            local bucket = owned[math.random(#owned)]
            if transfers.send(master, bucket, to, probe.PATIENT) then
                moves, from, to = moves + 1, to, from
            end
            fiber.sleep(0.01)
        end
    end)
    local stopper = probe.background(function()
        while not is_over do
            local resume = transfers.cut_off(stops % 2 == 0 and cluster.a2 or cluster.b2)
            fiber.sleep(0.05 + math.random() * 0.15)
            resume()
            stops = stops + 1
            fiber.sleep(0.1 + math.random() * 0.2)
        end
    end)
    return function()
        t.wait('some moves and stops', function()
            return moves >= 4 and stops >= 2
        end, 60)
        is_over = true
        mover()
        stopper()
        return moves, stops
    end
end

-- Has a replica's replication stop at the change that would take the bucket out of that status.
-- The function that is returned resumes it.
function stage.cut_off_at(node, bucket, status)
    node:exec(function(id, wanted)
        app.sources = box.cfg.replication
        app.trigger = box.space._bucket:on_replace(function(old)
            if old and old.id == id and old.status == wanted then
                error('replication is stopped for the test')
            end
        end)
    end, bucket, status)
    return function()
        node:exec(function()
            box.space._bucket:on_replace(nil, app.trigger)
            box.cfg({ replication = {} })
            box.cfg({ replication = app.sources })
        end)
    end
end

return stage
