-- The real expirationd and sharded-queue keep working through a rebalancing of large buckets.

local stage = require('applications.stage')
local t = require('harness.test')

local ROWS = 5000

local function start(variable, engine)
    local path = t.needs(variable)
    local cluster = stage.start_paced(4, 200000, engine)
    for _, node in ipairs(cluster.nodes) do
        node:exec(function(more)
            package.path = more .. ';' .. package.path
        end, path)
    end
    return cluster
end

-- Calls `app.produce(number)` on the router in several fibers. The function that is returned stops
-- that, and gives the number of calls.
local function produce(cluster)
    cluster.router:exec(function()
        local fiber = require('fiber')
        app.produced, app.producers = 0, {}
        for i = 1, 4 do
            app.producers[i] = fiber.new(function()
                while not app.is_over do
                    app.produced = app.produced + 1
                    app.produce(app.produced)
                    fiber.sleep(0.001)
                end
            end)
            app.producers[i]:set_joinable(true)
        end
    end)
    return function()
        return cluster.router:exec(function()
            app.is_over = true
            for _, producer in ipairs(app.producers) do
                assert(producer:join())
            end
            return app.produced
        end)
    end
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(
        engine .. ': expirationd deletes what expires, and no more, while buckets move',
        function()
            local cluster = start('EXPIRATIOND_LUA_PATH', engine)
            for _, node in ipairs(cluster.storages) do
                node:exec(function(rows)
                    local fiber = require('fiber')
                    box.space.kv:format({
                        { 'id', 'unsigned' },
                        { 'bucket_id', 'unsigned' },
                        { 'value', 'number' },
                    })
                    for _, bucket in ipairs(vshard.storage.buckets_discovery()) do
                        box.begin()
                        for number = 1, rows do
                            app.put(bucket * 1e6 + number, bucket, fiber.time() + 1e6)
                        end
                        box.commit()
                    end
                    require('expirationd').start('expire', 'kv', function(_, row)
                        return row.value < fiber.time()
                    end, {
                        full_scan_time = 0.05,
                        full_scan_delay = 0.05,
                        iteration_delay = 0.005,
                    })
                end, ROWS)
            end
            -- Each odd row lives for a tenth of a second. Low ids are the first to be copied.
            cluster.router:exec(function()
                function app.produce(id)
                    local bucket = math.floor(id / 2) % 4 + 1
                    local args =
                        { id, bucket, require('fiber').time() + (id % 2 == 1 and 0.1 or 1e6) }
                    assert(vshard.router.callrw(bucket, 'app.insert', args, { timeout = 30 }))
                end
            end)
            local stop = produce(cluster)
            stage.rebalance(cluster, 0, 4)
            stage.rebalance(cluster, 1, 3)
            local produced = stop()
            t.wait('the short-lived rows to expire', function()
                local lasting, expiring = 0, 0
                for _, node in ipairs(cluster.storages) do
                    local long, short = node:exec(function()
                        local long, short, soon = 0, 0, require('fiber').time() + 1000
                        for _, row in box.space.kv:pairs() do
                            long, short =
                                long + (row.value > soon and 1 or 0),
                                short + (row.value > soon and 0 or 1)
                        end
                        return long, short
                    end)
                    lasting, expiring = lasting + long, expiring + short
                end
                t.eq({ lasting, expiring }, { 4 * ROWS + math.floor(produced / 2), 0 })
                return true
            end)
            for _, node in ipairs(cluster.storages) do
                local stats = node:exec(function()
                    return require('expirationd').stats('expire')
                end)
                -- An error would have ended the worker, and another would have been started.
                t.eq(stats.restarts, 1, node.name)
                t.ok(stats.expired_count > 0, node.name)
            end
        end
    )
end

t.test("sharded-queue's timers release each delayed task while buckets move", function()
    local cluster = start('SHARDED_QUEUE_LUA_PATH')
    for _, node in ipairs(cluster.storages) do
        node:exec(function(rows)
            local statistics = require('sharded_queue.stats.storage')
            local tubes = require('sharded_queue.storage.tubes').new()
            statistics.init()
            tubes:update({ tasks = { driver = 'sharded_queue.drivers.fifottl' } })
            statistics.reset('tasks')
            require('sharded_queue.storage.methods').init(
                require('sharded_queue.storage.metrics'),
                tubes
            )
            for _, bucket in ipairs(vshard.storage.buckets_discovery()) do
                for _ = 1, rows do
                    local task = { tube_name = 'tasks', bucket_id = bucket, bucket_count = 4 }
                    task.data, task.options = 0, {}
                    tubes:call('tasks', 'put', task)
                end
            end
        end, ROWS / 2)
    end
    cluster.router:exec(function()
        local queue = require('sharded_queue.router.queue')
        queue.add('tasks', require('sharded_queue.router.metrics'), {})
        app.tube = queue.map().tasks
        -- The package gives a call half a second, and a test's machine may be slower.
        local call = vshard.router.call
        function vshard.router.call(bucket, mode, name, args)
            return call(bucket, mode, name, args, { timeout = 30 })
        end
        function app.produce(number)
            assert(app.tube:put(number, { delay = number % 10 / 50 + 0.002 }))
        end
    end)
    local stop = produce(cluster)
    stage.rebalance(cluster, 0, 4)
    stage.rebalance(cluster, 2, 2)
    -- A timer sleeps until the next task that it knows of, and only a call wakes it sooner.
    local puts = {}
    for _, node in ipairs(cluster.storages) do
        puts[node] = node:call('tube_statistic', { tube_name = 'tasks' }).calls.put
    end
    t.wait('a new task on each storage', function()
        for node, before in pairs(puts) do
            t.ok(node:call('tube_statistic', { tube_name = 'tasks' }).calls.put > before)
        end
        return true
    end)
    local produced = stop()
    t.wait('each task to be ready', function()
        local tasks = cluster.router:exec(function()
            return require('sharded_queue.router.queue').statistics('tasks').tasks
        end)
        t.eq({ tasks.delayed, tasks.ready }, { 0, 2 * ROWS + produced })
        return true
    end)
    local distinct = cluster.router:exec(function(count)
        local seen, distinct = {}, 0
        for _ = 1, count do
            local task = assert(app.tube:take(10))
            distinct = distinct + (seen[task[1]] and 0 or 1)
            seen[task[1]] = assert(app.tube:ack(task[1]))
        end
        return distinct
    end, 200)
    t.eq(distinct, 200)
end)
