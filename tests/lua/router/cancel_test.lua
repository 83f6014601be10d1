-- A caller that is cancelled takes back a request that has not left.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

t.test("a cancelled caller's request is withdrawn if it has not left", function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    probe.wait_discovery(cluster.router)
    t.eq(probe.writer(cluster.router, 1), 'a1')
    cluster.a1:freeze()
    local outcomes = cluster.router:exec(function()
        local fiber, router, opts = require('fiber'), vshard.router, { timeout = 60 }
        local replicaset, session = router.route(1), router.session()
        -- More than the socket's buffers take, so whatever follows stays in the router.
        replicaset:callro('tonumber', { ('x'):rep(64 * 2 ^ 20) }, { is_async = true })
        local callers = {
            fiber.new(router.callrw, 1, 'app.put', { 1, 1 }, opts),
            fiber.new(router.callbro, 1, 'app.put', { 2, 1 }, opts),
            fiber.new(router.callrw, 1, 'app.put', { 3, 1 }, { timeout = 60, on_push = print }),
            fiber.new(replicaset.callrw, replicaset, 'app.put', { 4, 1 }, opts),
            fiber.new(session.callrw, session, 1, 'app.put', { 5, 1 }, opts),
            fiber.new(router.callrw_many, { { 1, 'app.put', { 6, 1 } } }, opts),
        }
        for _, caller in ipairs(callers) do
            caller:set_joinable(true)
        end
        app.kept = fiber.new(router.callrw, 1, 'app.put', { 100, 1 }, opts)
        app.kept:set_joinable(true)
        -- Each runs until it waits for its reply, and a batch starts one more fiber.
        for _ = 1, 3 do
            fiber.yield()
        end
        local outcomes = {}
        for i, caller in ipairs(callers) do
            caller:cancel()
            outcomes[i] = tostring(select(2, caller:join()))
        end
        return outcomes
    end)
    for _, outcome in ipairs(outcomes) do
        t.contains(outcome, 'cancelled')
    end
    cluster.a1:thaw()
    t.eq({ cluster.router:exec(function()
        return app.kept:join()
    end) }, { true, true })
    t.eq(probe.writer(cluster.router, 1), 'a1')
    local ids = cluster.a1:exec(function()
        local ids = {}
        for _, row in box.space.kv:pairs() do
            table.insert(ids, row.id)
        end
        return ids
    end)
    t.eq(ids, { 100 })
end)
