-- A new master first catches up, and says so if it cannot.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local succession = require('harness.succession')
local t = require('harness.test')
local transfers = require('harness.transfers')

local function start(options)
    options.replicasets = options.replicasets or { 2 }
    local cluster = Cluster.start(options)
    succession.install(cluster)
    probe.wait_discovery(cluster.router)
    return cluster
end

local function raise(cluster, bucket)
    return t.ok(probe.call(cluster.router, 'callrw', bucket, 'raise', { bucket }, probe.PATIENT))
end

local function wait_taking_over(node)
    t.wait(node.name .. ' to be taking over', function()
        local info = node:call('vshard.storage._call', 'info', { extended = true })
        return info.extended.is_taking_over and not info.is_master
    end)
end

-- Raises a counter to 5 while a2 receives nothing.
local function leave_behind(cluster)
    local resume = transfers.cut_off(cluster.a2)
    for count = 1, 5 do
        t.eq(raise(cluster, 1), count)
    end
    return resume
end

t.test('a replica that is behind takes no write until it has caught up', function()
    local cluster = start({})
    local resume = leave_behind(cluster)
    -- A reload of a config does the two in any order.
    cluster:set_writable(cluster.a2, true)
    wait_taking_over(cluster.a2)
    t.eq(raise(cluster, 1), 6)
    cluster:set_writable(cluster.a1, false)
    local write = probe.background(function()
        return raise(cluster, 1)
    end)
    t.contains(succession.wait_alert(cluster, 'MISSING_MASTER'), 'until it has the changes of a1')
    t.contains(probe.write_error(cluster.router, 1).message, 'is taking over')
    resume()
    t.eq(write(), 7)
    cluster:sync()
    t.eq(cluster.a1:call('app.get', 1), 7)
    succession.wait_no_alerts(cluster)
end)

t.test('a fixed master holds calls, and refuses writes that take no reference', function()
    local cluster = start({ master = 'fixed' })
    cluster.config.sync_timeout = 0.01
    cluster.a2.config.replication = {}
    cluster:apply({ cluster.a2 })
    for count = 1, 5 do
        t.eq(raise(cluster, 1), count)
    end
    cluster.a2:exec(function()
        vshard.storage.on_master_enable(function()
            rawset(_G, 'seen', app.get(1))
        end)
    end)
    cluster.a1.config.master, cluster.a2.config.master = false, true
    cluster:apply({ cluster.a1, cluster.router })
    local cfg = probe.background(function()
        cluster:apply({ cluster.a2 })
    end)
    wait_taking_over(cluster.a2)
    local write = probe.background(function()
        return raise(cluster, 1)
    end)
    t.contains(t.show(select(2, succession.call_directly(cluster, 1, 'raise', 1))), 'NON_MASTER')
    cluster.a2:call('box.cfg', { replication = { cluster.a1.config.uri } })
    t.eq(write(), 6)
    cfg()
    t.ok(cluster.a2:exec(function()
        return rawget(_G, 'seen') >= 5
    end))
    t.eq(succession.call_directly(cluster, 1, 'raise', 1), 7)
    t.eq(
        cluster.a2:exec(function()
            return #box.space.kv:on_replace()
        end),
        0
    )
end)

t.test('no direct write gets in while cfg is still making a fixed master writable', function()
    local cluster = start({ master = 'fixed' })
    cluster.a2:exec(function()
        local meta = getmetatable(box.cfg)
        local configure = meta.__call
        function meta.__call(...)
            meta.__call = configure
            configure(...)
            while not rawget(_G, 'may_go_on') do
                require('fiber').sleep(0.01)
            end
        end
    end)
    cluster.a1.config.master, cluster.a2.config.master = false, true
    cluster:apply({ cluster.a1, cluster.router })
    local cfg = probe.background(function()
        cluster:apply({ cluster.a2 })
    end)
    cluster.a2:call('box.ctl.wait_rw', 30)
    t.contains(t.show(select(2, succession.call_directly(cluster, 1, 'raise', 1))), 'NON_MASTER')
    cluster.a2:exec(function()
        rawset(_G, 'may_go_on', true)
    end)
    cfg()
    t.eq(succession.call_directly(cluster, 1, 'raise', 1), 1)
end)

t.test('what a frozen master had sent is applied before its successor writes', function()
    local cluster = start({ replicasets = { 3 }, engine = 'vinyl' })
    cluster.a2:exec(function()
        box.space.kv:on_replace(function()
            repeat
                require('fiber').sleep(0.01)
            until not box.info.ro
        end)
    end)
    for count = 1, 40 do
        t.eq(raise(cluster, 1), count)
    end
    -- The other replica shows that the changes have left the master.
    t.wait('a3 to have them', function()
        return cluster.a3:call('app.get', 1) == 40
    end)
    cluster.a3:kill()
    cluster.a1:freeze()
    cluster:set_writable(cluster.a2, true)
    probe.wait_master(cluster.router, cluster.a2)
    t.eq(raise(cluster, 1), 41)
end)

t.test('past the timeout it serves, says what it lacks, and then that it came late', function()
    local cluster = start({ config = { master_catch_up_timeout = 0.3 } })
    local resume = leave_behind(cluster)
    cluster:set_writable(cluster.a1, false)
    cluster:set_writable(cluster.a2, true)
    t.eq(raise(cluster, 1), 1)
    t.contains(succession.wait_alert(cluster, 'UNREPLICATED_WRITES'), 'without 5 changes on a1')
    t.contains(succession.own_alert(cluster.a2, 'UNREPLICATED_WRITES'), 'lacks 5 changes')
    resume()
    t.contains(
        succession.wait_alert(cluster, 'INSTANCES_DIVERGED'),
        'of another instance reached a2'
    )
    cluster:sync()
    t.contains(succession.own_alert(cluster.a2, 'INSTANCES_DIVERGED'), '5 changes')
    cluster.a2:call('vshard.storage.dismiss_late_changes')
    succession.wait_no_alerts(cluster)
end)

t.test('with a timeout of 0 it serves at once', function()
    local cluster = start({ config = { master_catch_up_timeout = 0 } })
    leave_behind(cluster)
    cluster:set_writable(cluster.a1, false)
    t.ok(cluster.a2:exec(function()
        box.cfg({ read_only = false })
        return vshard.storage._call('info').is_master
    end))
end)

t.test('past the timeout it withholds a bucket that another instance knows to have left', function()
    local cluster = start({
        replicasets = { 2, 1 },
        config = { master_catch_up_timeout = 0.3, rebalancer_mode = 'off' },
    })
    local resume = transfers.cut_off(cluster.a2)
    -- A transfer waits for every configured replica.
    cluster.a.config.replicas[cluster.a2.id] = nil
    cluster.config.replication = {}
    cluster:apply({ cluster.a1 })
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(raise(cluster, 1), 1)
    cluster:set_writable(cluster.a1, false)
    cluster:set_writable(cluster.a2, true)
    t.eq(raise(cluster, 2), 1)
    for _, mode in ipairs({ 'read', 'write' }) do
        local _, err = cluster.a2:call('vshard.storage.call', 1, mode, 'raise', { 1 })
        t.eq({ err.name, err.destination }, { 'WRONG_BUCKET', cluster.b.id })
    end
    t.contains(t.show(select(2, succession.call_directly(cluster, 2, 'raise', 1))), 'WRONG_BUCKET')
    t.eq(succession.call_directly(cluster, 2, 'raise', 2), 2)
    t.eq(probe.call(cluster.router, 'map_callrw', 'app.whoami', {}, { timeout = 0.2 }), nil)
    t.contains(succession.wait_alert(cluster, 'UNREPLICATED_WRITES'), 'withholds 1 bucket')
    resume()
    t.wait('the bucket to be known as sent', function()
        return succession.alerts(cluster).UNREPLICATED_WRITES == nil
    end)
    t.eq(raise(cluster, 1), 2)
end)

t.test('the writes of a dead master are reported once it is back, and so is a conflict', function()
    local cluster = start({})
    local function insert(value)
        t.ok(probe.call(cluster.router, 'callrw', 1, 'app.insert', { 1, 1, value }, probe.PATIENT))
    end
    local resume = transfers.cut_off(cluster.a2)
    insert('secret of the old master')
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    probe.wait_master(cluster.router, cluster.a2)
    insert('secret of the new master')
    cluster:start_storage(cluster.a1)
    t.contains(succession.wait_alert(cluster, 'UNREPLICATED_WRITES'), 'without 1 change on a1')
    resume()
    t.contains(succession.wait_alert(cluster, 'INSTANCES_DIVERGED'), 'Duplicate key')
    t.lacks(succession.wait_alert(cluster, 'INSTANCES_DIVERGED'), 'secret')
end)

t.test('the writes of a dead master are reported when they land on newer ones', function()
    local cluster = start({})
    leave_behind(cluster)
    cluster.a1:kill()
    -- It keeps trying to reach a1 from now on.
    cluster.a2:call('box.cfg', {
        replication = { cluster.a1.config.uri, cluster.a2.config.uri },
        replication_connect_timeout = 0.1,
    })
    cluster:set_writable(cluster.a2, true)
    t.eq(raise(cluster, 1), 1)
    cluster:start_storage(cluster.a1)
    t.contains(
        succession.wait_alert(cluster, 'INSTANCES_DIVERGED'),
        'of another instance reached a2'
    )
    cluster:sync()
    t.contains(succession.own_alert(cluster.a2, 'INSTANCES_DIVERGED'), '5 changes')
end)

t.test('sync covers the writes that were waiting for the log', function()
    local cluster = start({})
    local before = cluster.a1:exec(function()
        return box.info.lsn
    end)
    for round = 1, 30 do
        local confirmed, is_synced = cluster.a1:exec(function(first)
            box.cfg({ read_only = false })
            for id = first, first + 99 do
                require('fiber').create(app.put, id, 1, string.rep('x', 1000))
            end
            box.cfg({ read_only = true })
            local ok = vshard.storage.sync(30)
            for _, entry in pairs(box.info.replication) do
                if entry.downstream then
                    return entry.downstream.vclock[box.info.id], ok
                end
            end
        end, round * 100)
        t.ok(is_synced)
        t.eq(confirmed, before + round * 100)
    end
end)

t.test('a fixed master that steps down lets a map_callrw end', function()
    local cluster = start({ master = 'fixed', config = { sync_timeout = 30 } })
    cluster.a1:exec(function()
        rawset(_G, 'in_two_steps', function()
            app.put(1, 1, 'first')
            while vshard.storage.call(2, 'write', 'app.echo', {}) do
                require('fiber').sleep(0.01)
            end
            require('fiber').sleep(0.05)
            return app.put(2, 1, 'second')
        end)
    end)
    local map = probe.background(function()
        return probe.call(cluster.router, 'map_callrw', 'in_two_steps', {}, probe.PATIENT)
    end)
    t.wait('the first step', function()
        return cluster.a1:call('app.get', 1)
    end)
    cluster:switch(cluster.a2)
    t.ok(map())
    t.eq(cluster.a2:call('app.get', 2), 'second')
end)
