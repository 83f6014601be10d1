-- `vshard.router.switchover`: what it refuses, and that it always leaves one master at most.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local succession = require('harness.succession')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(options)
    options = options or {}
    options.replicasets = options.replicasets or { 2 }
    local cluster = Cluster.start(options)
    succession.install(cluster)
    probe.wait_discovery(cluster.router)
    return cluster
end

local function switch(cluster, opts, router)
    opts.timeout = opts.timeout or 30
    return probe.call(router or cluster.router, 'switchover', cluster.a.id, opts)
end

local function writable(cluster)
    local names = {}
    for _, node in ipairs(cluster.a) do
        if
            node:is_running()
            and not node:exec(function()
                return box.info.ro
            end)
        then
            table.insert(names, node.name)
        end
    end
    return names
end

-- Checks that a switchover fails for that reason, and that a1 goes on as master.
local function refused(cluster, opts, reason)
    local ok, err = switch(cluster, opts)
    t.eq({ ok, err.name, err.master }, { nil, 'SWITCHOVER_FAILED', cluster.a1.id })
    t.contains(err.message, reason)
    t.contains(err.message, 'The master now is ' .. cluster.a1.id)
    t.eq(probe.writer(cluster.router, 1), 'a1')
end

-- Starts a call on a1 that lasts until the function that is returned is called.
local function hold(cluster, how)
    cluster.a1:exec(function()
        rawset(_G, 'held', 'idle')
        rawset(_G, 'linger', function()
            rawset(_G, 'held', 'running')
            while rawget(_G, 'held') == 'running' do
                require('fiber').sleep(0.005)
            end
            return app.put(1, 1, 'lingered')
        end)
    end)
    local call = probe.background(function()
        if how == 'direct' then
            return succession.call_directly(cluster, 1, 'linger')
        elseif how == 'map' then
            return probe.call(cluster.router, 'map_callrw', 'linger', {}, probe.PATIENT)
        end
        return probe.call(cluster.router, 'callrw', 1, 'linger', {}, probe.PATIENT)
    end)
    t.wait('the call to run', function()
        return cluster.a1:exec(function()
            return rawget(_G, 'held') == 'running'
        end)
    end)
    return function()
        cluster.a1:exec(function()
            rawset(_G, 'held', 'released')
        end)
        t.ok(call())
    end
end

-- Has a2 stop its process as it is about to become writable, or as soon as it has.
local function trap_promotion(cluster, moment)
    cluster.a2:exec(function(when)
        local ffi = require('ffi')
        pcall(ffi.cdef, 'int raise(int);')
        local meta = getmetatable(box.cfg)
        local configure = meta.__call
        function meta.__call(...)
            meta.__call = configure
            if when == 'refuse' then
                error('no promotion today')
            elseif when == 'after' then
                configure(...)
            end
            ffi.C.raise(require('popen').signal.SIGSTOP)
            configure(...)
        end
    end, moment)
end

t.test('it takes the named instance, or the most advanced, and the router knows at once', function()
    local cluster = start({ replicasets = { 3 } })
    t.eq(switch(cluster, { to = cluster.a1.id }), true)
    t.eq(writable(cluster), { 'a1' })
    t.eq(switch(cluster, { to = cluster.a3.id }), true)
    t.eq(
        { probe.master(cluster.router, cluster.a), writable(cluster) },
        { cluster.a3.id, { 'a3' } }
    )
    transfers.cut_off(cluster.a1)
    t.ok(probe.call(cluster.router, 'callrw', 1, 'raise', { 1 }, probe.PATIENT))
    t.eq(switch(cluster, {}), true)
    t.eq({ writable(cluster), cluster.a2:call('app.get', 1) }, { { 'a2' }, 1 })
end)

t.test('bad arguments are refused, and so are fixed masters', function()
    local cluster = start({ master = 'fixed' })
    local mistakes = { 1, { to = 1 }, { timeout = 0 }, { timeout = 'soon' }, { too = 'a2' } }
    for _, opts in ipairs(mistakes) do
        t.throws('Usage: switchover', probe.call, cluster.router, 'switchover', cluster.a.id, opts)
    end
    t.eq(select(2, probe.call(cluster.router, 'switchover', 'none')).name, 'NO_SUCH_REPLICASET')
    refused(cluster, {}, 'Move master = true there')
    -- Only the storages know that they are fixed.
    cluster.a.config.master, cluster.a1.config.master, cluster.a2.config.master = 'auto', nil, nil
    cluster:apply({ cluster.router })
    refused(cluster, {}, 'Move master = true there')
end)

t.test('an unknown, cut off, disabled, unwilling, frozen or dead target changes nothing', function()
    local cluster = start()
    refused(cluster, { to = 'a9' }, 'it has no instance a9')
    local resume = transfers.cut_off(cluster.a2)
    refused(cluster, {}, 'does not replicate from the master')
    resume()
    cluster.a2:call('vshard.storage.disable')
    refused(cluster, {}, 'disable() was called')
    cluster.a2:call('vshard.storage.enable')
    succession.wait_no_alerts(cluster)
    trap_promotion(cluster, 'refuse')
    refused(cluster, {}, 'no promotion today')
    t.eq(writable(cluster), { 'a1' })
    cluster.a2:freeze()
    refused(cluster, { timeout = 0.3 }, 'did not answer')
    cluster.a2:kill()
    refused(cluster, { timeout = 0.3 }, 'cannot be master')
end)

t.test('a target that lags is refused before any write is paused', function()
    local cluster = start({ engine = 'vinyl', config = { replication_timeout = 2 } })
    cluster.a2:exec(function()
        box.space.kv:on_replace(function()
            require('fiber').sleep(1000)
        end)
    end)
    t.ok(probe.call(cluster.router, 'callrw', 1, 'raise', { 1 }, probe.PATIENT))
    refused(cluster, {}, 'is behind, by 1 change')
    t.lacks(cluster.a1:log(), 'no longer master')
end)

t.test('a call that never ends keeps the old master, and is not cut short', function()
    local cluster = start()
    for _, how in ipairs({ 'routed', 'direct', 'map' }) do
        local release = hold(cluster, how)
        refused(cluster, { timeout = 0.8 }, 'did not end in time')
        release()
    end
end)

t.test('a second switchover is refused, and the first ends without its caller', function()
    local cluster = start()
    local caller = cluster:add_router('caller')
    local release = hold(cluster, 'direct')
    local first = probe.background(function()
        return pcall(switch, cluster, {}, caller)
    end)
    probe.wait_alert(cluster.router, 'MISSING_MASTER')
    t.contains(select(2, switch(cluster, {})).message, 'another switchover is under way')
    local _, err = cluster.a1:call('vshard.storage._call', 'switchover', box.NULL, 30)
    t.contains(err.message, 'another switchover is under way')
    caller:kill()
    t.eq(first(), false)
    release()
    probe.wait_master(cluster.router, cluster.a2)
    t.eq({ writable(cluster), cluster.a2:call('app.get', 1) }, { { 'a2' }, 'lingered' })
end)

t.test('a target that dies while writes are paused leaves the old master writable', function()
    local cluster = start()
    local release = hold(cluster, 'routed')
    local refusal = probe.background(function()
        refused(cluster, {}, cluster.a2.id)
    end)
    probe.wait_alert(cluster.router, 'MISSING_MASTER')
    cluster.a2:kill()
    release()
    refusal()
    t.contains(cluster.a1:log(), 'no longer master')
end)

t.test('a frozen router does not stop it', function()
    local cluster = start()
    t.eq(succession.call_directly(cluster, 1, 'raise', 1), 1)
    local caller = cluster:add_router('caller')
    cluster.router:freeze()
    t.eq(switch(cluster, {}, caller), true)
end)

t.test('once the target may have been told, the old master waits for the outcome', function()
    local cluster = start()
    for _, moment in ipairs({ 'before', 'after' }) do
        trap_promotion(cluster, moment)
        local ok, err = switch(cluster, { timeout = 1 })
        t.eq({ ok, err.master }, {})
        t.contains(err.message, 'stays read-only until it does')
        t.ok(cluster.a1:exec(function()
            return box.info.ro
        end))
        if moment == 'before' then
            cluster.a2:kill()
            cluster:start_storage(cluster.a2)
            t.eq(probe.writer(cluster.router, 1), 'a1')
            succession.wait_no_alerts(cluster)
        else
            cluster.a2:thaw()
            t.eq(probe.writer(cluster.router, 1), 'a2')
            t.eq(writable(cluster), { 'a2' })
        end
    end
end)

t.test('a request to take over that comes after the question about it does nothing', function()
    local cluster = start()
    local _, err = cluster.a2:exec(function()
        assert(vshard.storage._call('switchover_offer', 7, box.info.id == 1 and 2 or 1, false))
        assert(vshard.storage._call('switchover_outcome', 7) == false)
        return vshard.storage._call('switchover_take', 7)
    end)
    t.contains(err.message, 'called off')
    t.eq(writable(cluster), { 'a1' })
end)

for _, kind in ipairs({ 'upstream' }) do
    t.test(('a storage of the %s release is refused on either side'):format(kind), function()
        local cluster = start({ kind = { a2 = kind } })
        refused(cluster, {}, 'a release that has no switchover')
        cluster:switch(cluster.a2)
        probe.wait_master(cluster.router, cluster.a2)
        local _, err = switch(cluster, {})
        t.eq(err.master, cluster.a2.id)
        t.contains(err.message, 'a release that has no switchover')
    end)

    t.test(('a router of the %s release sees an ordinary switch'):format(kind), function()
        local cluster = start({ kind = { other = kind } })
        local other = cluster:add_router('other')
        t.eq(probe.writer(other, 1), 'a1')
        t.eq(switch(cluster, {}), true)
        t.eq(probe.writer(other, 1), 'a2')
    end)
end

t.test('the target takes the queue of synchronous writes too', function()
    if not box.ctl.demote then
        t.skip('this Tarantool has no owner of that queue')
    end
    local cluster = start()
    cluster.a1:exec(function()
        box.ctl.promote()
        box.space.kv:alter({ is_sync = true })
    end)
    for count, name in ipairs({ 'a2', 'a1' }) do
        t.eq(switch(cluster, {}), true)
        t.eq(probe.call(cluster.router, 'callrw', 1, 'raise', { 1 }, probe.PATIENT), count)
        t.eq(writable(cluster), { name })
    end
end)
