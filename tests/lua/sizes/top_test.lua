-- `top_buckets()` and `vshard top` on real clusters, with both engines.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local fixtures = require('sizes.fixtures')
local json = require('json')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function top(cluster, opts)
    local list, err = cluster.router:call('vshard.router.top_buckets', opts)
    return t.ok(list, err)
end

-- Runs `job` on the router again and again, until the test ends.
local function keep_calling(cluster, job, ...)
    cluster.router:exec(function(code, ...)
        app.is_calling, app.failure = true, nil
        require('fiber').create(function(...)
            local step = loadstring(code)
            while app.is_calling do
                local ok, err = pcall(step, ...)
                app.failure = app.failure or not ok and tostring(err) or nil
                require('fiber').sleep(0.001)
            end
        end, ...)
    end, string.dump(job), ...)
    t.defer(function()
        local failure = cluster.router:exec(function()
            app.is_calling = false
            return app.failure
        end)
        t.eq(failure, nil)
    end)
end

local function hottest(cluster, by, id)
    return t.wait(('bucket %d to have the most %s'):format(id, by), function()
        local list = top(cluster, { by = by, limit = 2, timeout = 2 })
        return list[1].id == id and list[1][by] > list[2][by] and list[1], list
    end)
end

local clusters = {}

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    local running = shared(function()
        local cluster = Cluster.start({ replicasets = { 2, 1 }, engine = engine })
        cluster.on_a, cluster.on_b =
            fixtures.buckets_of(cluster.a1), fixtures.buckets_of(cluster.b1)
        fixtures.fill(cluster.a1, { [cluster.on_a[2]] = 3e4 }, 10)
        fixtures.fill(cluster.b1, { [cluster.on_b[2]] = 1e6, [cluster.on_b[3]] = 5e5 }, 1e4)
        return cluster
    end)
    clusters[engine] = running

    t.test(engine .. ': the largest buckets are named, with their exact sizes', function()
        local cluster = running()
        local list = top(cluster, { limit = 3 })
        local expected = { cluster.on_b[2], cluster.on_b[3], cluster.on_a[2] }
        t.eq(#list, 3)
        for i, replicaset in ipairs({ cluster.b, cluster.b, cluster.a }) do
            local entry, held = list[i], fixtures.held(replicaset[1], expected[i])
            t.eq({ entry.id, entry.replicaset }, { expected[i], replicaset.id })
            t.eq(
                { entry.rows, entry.bytes, entry.reads, entry.writes },
                { held.rows, held.bytes, 0, 0 }
            )
            t.ok(entry.age >= 0, entry)
        end
        fixtures.fill(cluster.a1, { [cluster.on_a[3]] = 4e4 }, 10)
        t.wait('a size that has changed', function()
            local all = top(cluster, { by = 'rows', limit = math.huge, timeout = 2 })
            t.eq({ #all, all[1].id, all[1].rows }, { 30, cluster.on_a[3], 4000 })
            return true
        end)
    end)

    t.test(engine .. ': the hottest buckets are named, with the reads of replicas', function()
        local cluster = running()
        local read, written, warm = cluster.on_a[5], cluster.on_b[5], cluster.on_b[6]
        keep_calling(cluster, function(to_read, to_write, other)
            local opts = { timeout = 30 }
            for _ = 1, 3 do
                assert(vshard.router.callre(to_read, 'app.echo', { 1 }, opts))
                assert(vshard.router.callrw(to_write, 'app.put', { 1, to_write }, opts))
            end
            assert(vshard.router.callro(other, 'app.echo', { 1 }, opts))
            assert(vshard.router.callrw(other, 'app.put', { 2, other }, opts))
        end, read, written, warm)
        t.eq(hottest(cluster, 'reads', read).writes, 0)
        t.eq(hottest(cluster, 'writes', written).reads, 0)
        -- One write a round, like one read: a call is not counted again for its row.
        t.wait('enough rounds to compare', function()
            local other = top(cluster, { by = 'writes', limit = 2, timeout = 2 })[2]
            t.eq(other.id, warm)
            return math.abs(other.writes / other.reads - 1) < 0.2, other
        end)
    end)

    t.test(engine .. ": each of crud's writes and reads counts once", function()
        t.needs('CRUD_LUA_PATH')
        local cluster = Cluster.start({ replicasets = { 1, 1 }, engine = engine })
        Cluster.each(cluster.storages, function(node)
            node:exec(function()
                require('crud').init_storage({ async = false })
            end)
        end)
        cluster.router:exec(function()
            require('crud').init_router()
        end)
        keep_calling(cluster, function()
            local crud = require('crud')
            assert(crud.replace('kv', { 1, 7, 'x' }, { bucket_id = 7, timeout = 30 }))
            assert(crud.get('kv', 2, { bucket_id = 22, timeout = 30 }))
            for _ = 1, 3 do
                assert(vshard.router.callro(23, 'app.whoami', {}, { timeout = 30 }))
            end
        end)
        hottest(cluster, 'writes', 7)
        t.wait('a third as many reads through crud', function()
            local first, second = unpack(top(cluster, { by = 'reads', timeout = 2 }))
            t.eq({ first.id, second.id }, { 23, 22 })
            return first.reads > 2.5 * second.reads
        end)
    end)
end

t.test('writes that take no reference count while someone asks, and no trigger stays', function()
    local cluster = clusters.memtx()
    local id = cluster.on_a[7]
    keep_calling(cluster, function(bucket)
        assert(vshard.router.route(bucket):callrw('app.put', { 3, bucket }, { timeout = 30 }))
    end, id)
    t.wait('the writes to show', function()
        for _, entry in ipairs(top(cluster, { by = 'writes', timeout = 2 })) do
            if entry.id == id then
                return entry.writes > 0
            end
        end
    end)
    t.eq(
        cluster.a1:exec(function()
            return #box.space.kv:on_replace()
        end),
        0
    )
end)

t.test('nothing is measured until somebody asks for sizes', function()
    local cluster = Cluster.start({ replicasets = { 1 }, engine = 'vinyl' })
    fixtures.fill(cluster.a1, { 1e5 })
    local function rows_read()
        return cluster.a1:exec(function()
            return box.space.kv.index.bucket_id:stat().get.rows
        end)
    end
    t.ok(command.json({ 'status', cluster.config }).replicasets[cluster.a.id].bytes >= 1e5)
    cluster.router:call('vshard.metrics.prometheus')
    cluster.a1:call('vshard.metrics.prometheus')
    t.eq(rows_read(), 0)
    top(cluster)
    t.eq(rows_read(), 100)
end)

t.test('bad options are refused, and a missing master leaves no verdict', function()
    local cluster = clusters.vinyl()
    local bad = { 5, { by = 'size' }, { limit = 0 }, { limit = 1.5 }, { timeout = 0 }, { top = 1 } }
    for _, opts in ipairs(bad) do
        t.throws('Usage: top_buckets', top, cluster, opts)
    end
    t.eq(select(2, command.run({ 'top', cluster.config, '--limit', '0' })), 2)
    cluster:set_writable(cluster.b1, false)
    t.defer(function()
        cluster:set_writable(cluster.b1, true)
    end)
    local output, code = command.run({ 'top', cluster.config })
    t.contains(output, ('Not checked: no master of %s answers'):format(cluster.b.id))
    t.contains(output, '\n' .. cluster.a.id)
    t.eq(code, 3)
end)

t.test('top_buckets is there in Lua 5.4', function()
    local cluster = clusters.vinyl()
    local script = [[
        local vshard, host = require('vshard'), require('vshard.host')
        vshard.router.cfg(host.from_json(io.open(arg[1]):read('*a')))
        print('largest ' .. assert(vshard.router.top_buckets({ limit = 1.0 }))[1].id)
    ]]
    local config = command.file('cluster.json', json.encode(cluster.config))
    local argv = { 'lua5.4', command.file('top.lua', script), config }
    local output = process.run(argv, { env = paths.environment('ours', '5.4') })
    t.contains(output, ('largest %d\n'):format(cluster.on_b[2]))
end)

t.test('the runbook moves a hot bucket for good, under its writes', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    local id = fixtures.buckets_of(cluster.a1)[1]
    keep_calling(cluster, function(bucket)
        assert(vshard.router.callrw(bucket, 'app.put', { 1, bucket }, { timeout = 30 }))
    end, id)
    transfers.wait_rebalancer(cluster.a1)
    local steps = fixtures.runbook(cluster, 'A bucket is hot')
    local function first_of(output)
        return { output:match('\n(%S+) +(%d+)') }
    end
    local by_writes = 'vshard top cluster.yaml --by writes'
    t.eq(first_of(steps.shell(by_writes)), { cluster.a.id, tostring(id) })
    local names = { id = id, quiet = cluster.b.id }
    t.ok(steps.lua(cluster.a1, 'vshard.storage.bucket_send(id, quiet)', names))
    t.ok(steps.lua(cluster.b1, 'vshard.storage.bucket_pin(id)', names))
    local output, code = steps.shell('vshard wait cluster.yaml')
    t.contains(output, 'Balanced, but for buckets that were sent by hand.')
    t.eq(code, 0)
    cluster:apply()
    t.contains(command.all_well(cluster.config), '1 pinned')
    t.eq(first_of(steps.shell(by_writes)), { cluster.b.id, tostring(id) })
end)
