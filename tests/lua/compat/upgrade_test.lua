-- A rolling upgrade from the previous release, and back, while buckets move and writes go on.

local Cluster = require('harness.cluster')
local paths = require('harness.paths')
local t = require('harness.test')
local transfers = require('harness.transfers')

local BUCKETS = 20

-- Inserts through a router. The function that is returned stops that, and gives the ids of the
-- writes that were acknowledged.
local function start_writes(router, first_id)
    router:exec(function(last)
        local fiber = require('fiber')
        app.writes = { done = {}, fibers = {} }
        for i = 1, 4 do
            app.writes.fibers[i] = fiber.new(function()
                while not app.writes.is_over do
                    last = last + 1
                    local row = { last, last % vshard.router.bucket_count() + 1, 'written' }
                    if vshard.router.callrw(row[2], 'app.insert', row, { timeout = 30 }) then
                        table.insert(app.writes.done, row[1])
                    end
                    fiber.sleep(0.005)
                end
            end)
            app.writes.fibers[i]:set_joinable(true)
        end
    end, first_id)
    return function()
        return router:exec(function()
            app.writes.is_over = true
            for _, writer in ipairs(app.writes.fibers) do
                assert(writer:join())
            end
            return app.writes.done
        end)
    end
end

local function wait_for_writes(router)
    local function count()
        return #app.writes.done
    end
    local before = router:exec(count)
    t.wait('more writes', function()
        return router:exec(count) >= before + BUCKETS
    end)
end

local function ids_on(node)
    return node:exec(function()
        local ids = {}
        for _, row in box.space.kv:pairs() do
            table.insert(ids, row.id)
        end
        return ids
    end)
end

for _, master in ipairs({ 'auto', 'fixed' }) do
    local name = 'with %s masters, an upgrade and its reversal under writes and moves lose no write'
    t.test(name:format(master), function()
        local cluster = Cluster.start({
            kind = 'previous',
            master = master,
            config = { bucket_count = BUCKETS, sync_timeout = 30 },
        })
        local router, acknowledged, sessions, on_a = cluster.router, {}, 1, BUCKETS / 2
        transfers.fill_all(cluster, 50)
        local stop_writes = start_writes(router, 1e9)

        local function restart(node, kind)
            node:kill('SIGTERM')
            node.kind = kind
            if node.id then
                cluster:start_storage(node)
            else
                node:spawn():call('vshard.router.cfg', cluster.config)
            end
            t.contains(node:call('package.search', 'vshard'), paths.release(kind) .. '/lua/')
        end

        -- Buckets set off, `change` is made meanwhile, and they all arrive.
        local function during_moves(change)
            on_a = on_a < BUCKETS / 2 and BUCKETS - 6 or 6
            cluster.a.config.weight, cluster.b.config.weight = on_a, BUCKETS - on_a
            cluster:apply()
            change()
            wait_for_writes(router)
            transfers.wait_counts(cluster, { a = on_a, b = BUCKETS - on_a })
        end

        for _, kind in ipairs({ 'ours', 'previous' }) do
            for _, replicaset in ipairs(cluster.replicasets) do
                local old = transfers.master(replicaset)
                local heir = replicaset[old == replicaset[1] and 2 or 1]
                during_moves(function()
                    restart(heir, kind)
                end)
                during_moves(function()
                    cluster:switch(heir)
                    cluster:apply()
                end)
                during_moves(function()
                    restart(old, kind)
                end)
            end
            during_moves(function()
                table.insert(acknowledged, stop_writes())
                restart(router, kind)
                sessions = sessions + 1
                stop_writes = start_writes(router, sessions * 1e9)
            end)
        end
        table.insert(acknowledged, stop_writes())

        cluster:sync()
        t.eq(transfers.census(cluster).row, BUCKETS * 50)
        local is_stored = {}
        for _, replicaset in ipairs(cluster.replicasets) do
            local ids = ids_on(replicaset[1])
            t.eq(ids_on(replicaset[2]), ids, replicaset.name)
            for _, id in ipairs(ids) do
                is_stored[id] = true
            end
        end
        for _, ids in ipairs(acknowledged) do
            for _, id in ipairs(ids) do
                t.ok(is_stored[id], id)
            end
        end
    end)
end
