-- What the host may do to the module: cancel its fibers, fork, take signals, and exit.

local Cluster = require('harness.cluster')
local fio = require('fio')
local paths = require('harness.paths')
local probe = require('harness.probe')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local single = shared(function()
    return Cluster.start({ replicasets = { 1 } })
end)

-- Returns how many fibers of the module there were.
local function cancel_fibers(node, pattern)
    return node:exec(function(wanted)
        local fiber, count = require('fiber'), 0
        for id, info in pairs(fiber.info({ backtrace = false })) do
            if info.name:find(wanted) then
                count = count + (pcall(fiber.kill, id) and 1 or 0)
            end
        end
        return count
    end, pattern)
end

t.test('a router whose fibers are cancelled raises an alert, and goes on', function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    local router = cluster.router
    probe.writer(router, 1)
    t.eq(probe.alert(router, 'BACKGROUND_TASK_FAILED'), nil)
    t.ok(cancel_fibers(router, '^vshard%.') >= 4)
    t.contains(probe.wait_alert(router, 'BACKGROUND_TASK_FAILED'), 'cancelled')

    cluster:switch(cluster.a2)
    probe.wait_master(router, cluster.a2)
    t.eq(probe.writer(router, 1), 'a2')
    router:call('vshard.router._route_map_clear')
    router:call('vshard.router.discovery_wakeup')
    probe.wait_discovery(router)
end)

t.test('storages whose fibers are cancelled again and again still finish rebalancing', function()
    local cluster = Cluster.start({ config = { bucket_count = 40 } })
    transfers.fill_all(cluster, 50)
    cluster.a.config.weight = 0
    cluster:apply()
    for round = 1, 12 do
        -- Its progress is not waited for: the blows fall where they may.
        require('fiber').sleep(0.02)
        t.ok(cancel_fibers(cluster.storages[round % 4 + 1], '^vshard%.') > 0)
    end
    transfers.wait_counts(cluster, { a = 0, b = 40 })
    t.eq(transfers.census(cluster), { row = 2000 })
    t.contains(transfers.complaints(cluster.a1), 'BACKGROUND_TASK_FAILED')

    cluster:switch(cluster.b2)
    cluster.a.config.weight = 1
    cluster:apply()
    transfers.wait_counts(cluster, { a = 20, b = 20 })
end)

t.test('a destination whose intake is cancelled still gives its claim and its turn back', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    local bucket = probe.bucket(cluster.a1)
    transfers.fill(cluster.a1, bucket, 10)
    t.ok(cluster.a1:call('vshard.storage.bucket_refrw', bucket))
    local sent = probe.background(function()
        return transfers.send(cluster.a1, bucket, cluster.b, probe.PATIENT)
    end)
    transfers.wait_holding(cluster.a1, bucket, 'readonly', 10)
    t.eq(cancel_fibers(cluster.b1, '^vshard%.intake'), 1)
    cluster.a1:call('vshard.storage.bucket_unrefrw', bucket)
    t.ok(sent())
    t.ok(probe.call(cluster.router, 'map_callrw', 'app.whoami', {}, probe.PATIENT))
    transfers.must_send(cluster.b1, bucket, cluster.a)
    t.eq(transfers.wait_one_owner(cluster, bucket, 10), 'a')
end)

t.test('callers that are cancelled leave no reference behind', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    local bucket = probe.bucket(cluster.a1)
    probe.writer(cluster.router, bucket)
    cluster.b1:freeze()
    cluster.router:exec(function(id)
        local fiber, options = require('fiber'), { timeout = 600 }
        fiber.create(vshard.router.callrw, id, 'app.whoami', { 600 }, options):name('caller')
        fiber.create(vshard.router.map_callrw, 'app.whoami', {}, options):name('caller')
    end, bucket)
    local function is_referenced()
        return cluster.a1:call('vshard.storage.buckets_info', bucket)[bucket].ref_rw
    end
    t.wait('the call to run', is_referenced)
    t.eq(cancel_fibers(cluster.router, '^caller'), 2)
    cluster.b1:thaw()
    -- The storage's own fiber is cancelled too, in the middle of the user's function.
    cluster.a1:exec(function()
        local fiber = require('fiber')
        for id, info in pairs(fiber.info()) do
            local is_pooled = info.name == 'main' or info.name == 'pool'
            if is_pooled and id > 101 then
                pcall(fiber.kill, id)
            end
        end
    end)
    t.wait('the reference to go', function()
        return not is_referenced()
    end)
    transfers.must_send(cluster.a1, bucket, cluster.b)
end)

-- Runs a script that has the cluster's config as `config`. Returns its output and exit code.
local function run_script(cluster, text)
    local dir = fio.tempdir()
    t.defer(function()
        fio.rmtree(dir)
    end)
    local file = assert(io.open(dir .. '/script.lua', 'w'))
    local prelude = "vshard, fiber = require('vshard'), require('fiber')\n"
        .. "config = require('json').decode(%q)\n"
    file:write(prelude:format(require('json').encode(cluster.config)), text)
    file:close()
    local options = { dir = dir, env = paths.environment('ours') }
    local output, code = process.run({ paths.tarantool, 'script.lua' }, options)
    return output, code, dir
end

-- Each ends by itself, whatever happens.
local DAEMONS = {
    ['by its config'] = [[
        config.background, config.log, config.pid_file = true, 'log', 'pid'
        vshard.router.cfg(config)
    ]],
    ['after it has made calls'] = [[
        config.box_cfg_mode = 'manual'
        vshard.router.cfg(config)
        assert(vshard.router.callrw(1, 'app.whoami', {}, { timeout = 30 }))
        box.cfg({ background = true, log = 'log', pid_file = 'pid', feedback_enabled = false })
    ]],
}

for name, start in pairs(DAEMONS) do
    t.test('a router that goes into the background ' .. name .. ' follows a switch', function()
        local cluster = Cluster.start({ replicasets = { 2 } })
        local _, code, dir = run_script(cluster, start .. [[
            local deadline, name = fiber.clock() + 30, nil
            while name ~= 'a2' and fiber.clock() < deadline do
                name = vshard.router.callrw(1, 'app.whoami', {})
                require('log').info('written on %s', name)
                fiber.sleep(0.05)
            end
            os.exit(0)
        ]])
        t.eq(code, 0)
        for _, node in ipairs(cluster.a) do
            cluster:switch(node)
            t.wait('a write on ' .. node.name, function()
                local file = assert(io.open(dir .. '/log'))
                local log = file:read('*a')
                file:close()
                return log:find('written on ' .. node.name), log
            end)
        end
        t.wait('the daemon to remove its pid file', function()
            return not fio.path.exists(dir .. '/pid')
        end)
    end)
end

t.test('a link and a survey that were under way at the fork begin again', function()
    local cluster = Cluster.start({ replicasets = { 1 }, master = 'fixed' })
    cluster.config.failover_ping_timeout = 600
    cluster.a1:freeze()
    local _, code, dir = run_script(
        cluster,
        [[
        config.box_cfg_mode = 'manual'
        vshard.router.cfg(config)
        local _, replicaset = next(vshard.router.routeall())
        local future = assert(replicaset:callrw('app.whoami', {}, { is_async = true }))
        local surveyed = fiber.channel(1)
        fiber.create(function()
            surveyed:put(vshard.router.cluster_status({ timeout = 600 }))
        end)
        box.cfg({ background = true, log = 'log', pid_file = 'pid', feedback_enabled = false })
        local names, status = future:wait_result(20), surveyed:get(5)
        require('log').info('ended: %s %s', names and names[1], status and status.bucket_count)
        os.exit(0)
    ]]
    )
    t.eq(code, 0)
    cluster.a1:thaw()
    local ending = t.wait('the daemon to end', function()
        local file = assert(io.open(dir .. '/log'))
        local log = file:read('*a')
        file:close()
        return log:match('ended: ([^\n]*)')
    end, 60)
    t.eq(ending, 'a1 30')
end)

t.test('a script that exits with calls in flight ends with its own code', function()
    local output, code = run_script(
        single(),
        [[
        vshard.router.cfg(config)
        assert(vshard.router.callrw(1, 'app.whoami', {}, { timeout = 30 }))
        for _ = 1, 50 do
            fiber.create(vshard.router.callrw, 1, 'app.whoami', { 2 }, { timeout = 600 })
            fiber.create(vshard.router.map_callrw, 'app.whoami', { 2 }, { timeout = 600 })
        end
        fiber.create(vshard.router.cluster_status)
        os.exit(7)
    ]]
    )
    t.eq(code, 7, output)
    t.lacks(output, 'background task failed')
end)

local function start_calls(router)
    router:exec(function()
        local fiber = require('fiber')
        local options = { timeout = 600 }
        app.done, app.failures = 0, {}
        for _ = 1, 10 do
            fiber.create(function()
                while pcall(fiber.testcancel) do
                    local ok, err = vshard.router.callrw(1, 'app.whoami', { 0.01 }, options)
                    app.done = app.done + 1
                    app.failures[#app.failures + 1] = not ok and tostring(err) or nil
                end
            end)
        end
    end)
end

local function wait_calls(router, count)
    local function progress()
        return app.done, app.failures
    end
    local goal = router:exec(progress) + count
    t.wait('calls to end', function()
        return router:exec(progress) >= goal
    end)
    return select(2, router:exec(progress))
end

t.test("signals fail no call, and the module's thread blocks them all", function()
    local cluster = single()
    local router = cluster:add_router('signalled')
    start_calls(router)
    for _, signal in ipairs({ 'SIGUSR1', 'SIGHUP', 'SIGPIPE', 'SIGWINCH', 'SIGCHLD', 'SIGCONT' }) do
        router:signal(signal)
        cluster.a1:signal(signal)
        t.eq(wait_calls(router, 20), {}, signal)
    end
    local masks = {}
    for _, task in ipairs(fio.glob(('/proc/%d/task/*'):format(router.pid))) do
        local file = assert(io.open(task .. '/status'))
        masks[#masks + 1] = file:read('*a'):match('^Name:%s+vshard\n.*SigBlk:%s+%x-(%x%x%x%x)\n')
        file:close()
    end
    -- Of the first sixteen signals only SIGKILL cannot be blocked.
    t.eq(masks, { 'feff' })
    router:kill()
end)

t.test('SIGTERM and SIGINT end a router in mid-call cleanly', function()
    for _, signal in ipairs({ 'SIGTERM', 'SIGINT' }) do
        local router = single():add_router(signal)
        start_calls(router)
        wait_calls(router, 20)
        t.eq((router:kill(signal) or {}).exit_code, 0, router:log())
        t.lacks(router:log(), 'background task failed')
    end
end)

t.test('SIGTERM ends either side of a transfer cleanly, and the bucket keeps its rows', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
    local bucket = probe.bucket(cluster.a1)
    transfers.fill(cluster.a1, bucket, 10)
    for _, node in ipairs({ cluster.a1, cluster.b1 }) do
        t.ok(cluster.a1:call('vshard.storage.bucket_refrw', bucket))
        cluster.a1:exec(function(id, destination)
            require('fiber').create(vshard.storage.bucket_send, id, destination, { timeout = 600 })
        end, bucket, cluster.b.id)
        transfers.wait_holding(cluster.a1, bucket, 'readonly', 10)
        t.eq((node:kill('SIGTERM') or {}).exit_code, 0, node:log())
        cluster:start_storage(node, true)
        cluster.a1:call('vshard.storage.bucket_unrefrw', bucket)
        t.eq(transfers.wait_one_owner(cluster, bucket, 10), 'a')
    end
end)
