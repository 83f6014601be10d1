-- What a routed call's error and the router's log say of the call.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local running = shared(function()
    local config = { rebalancer_mode = 'off' }
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = config })
    probe.wait_discovery(cluster.router)
    probe.writer(cluster.router, 1)
    return cluster
end)

local function facts(err)
    return { err.func, err.bucket_id, err.instance, err.attempts, err.waited_for }
end

local function failure(cluster, method, bucket, func, args, timeout)
    local result, err =
        probe.call(cluster.router, method, bucket, func, args, { timeout = timeout })
    t.eq(result, nil)
    return t.ok(err)
end

t.test('an error names the function, the bucket, the instance and the attempts', function()
    local cluster = running()
    for _, method in ipairs({ 'callrw', 'callbro' }) do
        local err = failure(cluster, method, 2, 'error', { 'no' }, 30)
        t.eq(facts(err), { 'error', 2, cluster.a1.id, 1 }, method)
    end
    local retried = { retry = true, timeout = 30 }
    local _, err = probe.call(cluster.router, 'callrw', 2, 'absent', {}, retried)
    t.eq(facts(err), { 'absent', 2, cluster.a1.id, 1 })
    local raised, late = cluster.router:exec(function()
        local async = { is_async = true }
        local _, failed = vshard.router.callrw(2, 'error', { 'no' }, async):wait_result(30)
        return failed,
            select(2, vshard.router.callro(2, 'app.whoami', { 5 }, async):wait_result(0.01))
    end)
    t.eq(facts(raised), { 'error', 2, cluster.a1.id, 1 })
    t.eq(facts(late), { 'app.whoami', 2, cluster.a1.id, 1, 'function' })
end)

t.test('an error that the function returns is left as it is', function()
    local _, err = probe.call(running().router, 'callrw', 2, 'app.echo', { box.NULL, { code = 1 } })
    t.eq(err, { code = 1 })
end)

t.test('a timeout says that it waited for the function', function()
    local cluster = running()
    local err = failure(cluster, 'callrw', 2, 'app.whoami', { 5 }, 0.05)
    t.eq(facts(err), { 'app.whoami', 2, cluster.a1.id, 1, 'function' })
end)

t.test('a timeout says that it waited for a move', function()
    local cluster = running()
    local finish = transfers.pause(cluster, { transfer_seal = true })
    t.defer(finish)
    t.wait('several refusals', function()
        local err = failure(cluster, 'callrw', 1, 'app.whoami', {}, 0.2)
        t.eq({ err.waited_for, err.instance }, { 'move', cluster.a1.id })
        return err.attempts > 1
    end)
end)

t.test('slow calls are logged at a bounded rate, without their arguments', function()
    local cluster = running()
    local config = table.deepcopy(cluster.config)
    config.slow_call_threshold = 0.01
    local router = cluster:add_router('logging', config)
    probe.wait_discovery(router)
    router:exec(function()
        vshard.router.callrw(3, 'app.whoami', { 5, 'private' }, { timeout = 0.02 })
        for _ = 1, 30 do
            assert(vshard.router.callrw(2, 'app.whoami', { 0.015, 'private' }, { timeout = 30 }))
        end
    end)
    local log = router:log()
    t.ok(log:find('call of app.whoami on bucket 3 took [%d.]+ s .-, waiting for the %a+\n'), log)
    t.ok(
        log:find('on bucket 2 took [%d.]+ s on instance [^\n]*a1[^\n]*, and attempt 1 succeeded'),
        log
    )
    t.ok(select(2, log:gsub('a slow call', '')) <= 20, log)
    t.eq(log:find('private'), nil)

    config.slow_call_threshold = 1000
    local patient = cluster:add_router('patient', config)
    t.ok(probe.call(patient, 'callrw', 2, 'app.whoami', { 0.015 }, probe.PATIENT))
    t.eq(patient:log():find('a slow call'), nil)
end)

t.test('a timeout says that it waited for a master, or for a connection', function()
    local cluster = running()
    cluster:set_writable(cluster.b1, false)
    probe.wait_no_master(cluster.router, cluster.b)
    local err = failure(cluster, 'callrw', 30, 'app.whoami', {}, 0.05)
    t.eq(facts(err), { 'app.whoami', 30, nil, 0, 'master' })
    cluster.b1:kill()
    t.eq(failure(cluster, 'callro', 30, 'app.whoami', {}, 0.2).waited_for, 'connection')
end)
