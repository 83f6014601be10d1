-- Sessions, batches and map-reduce while masters are switched, and beside an anonymous replica.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local probe = require('harness.probe')
local stage = require('reads.stage')
local t = require('harness.test')

t.test('no session, batch or map-reduce fails or misses a write across switchovers', function()
    local cluster = stage.start({ replicasets = { 2, 1 } })
    cluster.router:exec(function(bucket)
        local router, opts = vshard.router, { timeout = 30, prefer_replica = true }
        local session = router.session()
        local jobs = {
            function(round)
                assert(session:callrw(bucket, 'app.put', { 1, bucket, round }, opts))
                assert(assert(session:callre(bucket, 'app.read', { 1 }, opts))[1] == round)
            end,
            function(round)
                local calls = { { bucket, 'app.insert', { 100 + round, bucket } } }
                local results, errors = router.callrw_many(calls, opts)
                assert(results[1], errors[1])
            end,
            function(round)
                assert(router.map_callrw('app.put', { 2, bucket, round }, opts))
            end,
            function()
                assert(router.map_callro('app.count', {}, opts))
            end,
        }
        app.rounds, app.failures, app.fibers = { 0, 0, 0, 0 }, {}, {}
        for i, job in ipairs(jobs) do
            app.fibers[i] = require('fiber').new(function()
                while not app.is_over do
                    local ok, err = pcall(job, app.rounds[i] + 1)
                    app.rounds[i] = app.rounds[i] + 1
                    app.failures[#app.failures + 1] = not ok and { i, tostring(err) } or nil
                end
            end)
            app.fibers[i]:set_joinable(true)
        end
    end, probe.bucket(cluster.a1))
    for switch = 1, 4 do
        t.wait('every kind of call', function()
            return cluster.router:exec(function()
                local before = app.seen or { 0, 0, 0, 0 }
                for i, rounds in ipairs(app.rounds) do
                    assert(rounds > before[i] + 40)
                end
                app.seen = table.copy(app.rounds)
                return true
            end)
        end)
        local opts = { to = cluster.a[switch % 2 + 1].id, timeout = 30 }
        t.eq({ cluster.router:call('vshard.router.switchover', cluster.a.id, opts) }, { true })
    end
    local failures = cluster.router:exec(function()
        app.is_over = true
        for _, worker in ipairs(app.fibers) do
            worker:join()
        end
        return app.failures
    end)
    t.eq(failures, {})
end)

t.test('an anonymous replica serves plain reads, but no session and no map_callro', function()
    local cluster = Declared.new()
    cluster.east.instances.east2.replication = { anon = true }
    cluster.east.replication.peers =
        { ('tester:%s@unix/:%s/east1.sock'):format(Cluster.PASSWORD, cluster.dir) }
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    for _, name in ipairs({ 'east1', 'east2', 'west1' }) do
        cluster:eval(name, ('function whoami() return %q end'):format(name))
    end
    cluster:bootstrap()
    local bucket = cluster:eval('east1', 'return box.space._bucket.index.pk:min().id')
    local function run(code)
        return cluster:eval('front1', 'local bucket, opts = ... return ' .. code, bucket, {
            timeout = 20,
            prefer_replica = true,
        })
    end
    t.wait('a plain read from it', function()
        return run("vshard.router.callre(bucket, 'whoami', {}, opts)") == 'east2'
    end)
    t.eq(run("vshard.router.session():callre(bucket, 'whoami', {}, opts)"), 'east1')
    t.eq(
        run("vshard.router.map_callro('whoami', {}, opts)"),
        { east = { 'east1' }, west = { 'west1' } }
    )
end)
