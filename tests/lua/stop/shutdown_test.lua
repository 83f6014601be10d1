-- An instance that is told to stop gets out of the way first, so no call fails.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local elected = require('harness.elected')
local probe = require('harness.probe')
local process = require('harness.process')
local t = require('harness.test')
local transfers = require('harness.transfers')

local STOPS = tonumber(os.getenv('STOPS')) or 4

local FOLLOWS_ALL = [[for id, peer in pairs(box.info.replication) do
    if id ~= box.info.id and (peer.upstream or {}).status ~= 'follow' then return false end
end
return box.info.status == 'running']]

local function check_counters(report)
    t.eq(report.failures, {})
    t.eq(report.stored, report.counts)
end

local function stop(node)
    t.eq(node:kill('SIGTERM').exit_code, 0, node.name)
end

local function pause_of(router)
    local pause, failure = router:call('counters.await_writes')
    t.eq(failure, nil)
    return pause
end

t.test('with elections, stopping leaders and replicas fails no call', function()
    local cluster, pauses = elected.start(), {}
    cluster.router:call('counters.start', { has_readers = true })
    for round = 1, STOPS do
        local victim = elected.leader(cluster.a)
        if round % 2 == 0 then
            victim = cluster.a[victim == cluster.a1 and 2 or 1]
        end
        pause_of(cluster.router)
        stop(victim)
        pauses[round] = pause_of(cluster.router)
        elected.restart(cluster, victim)
    end
    check_counters(cluster.router:call('counters.stop'))
    print(
        ('        %d stops; the slowest write took %.3f s'):format(STOPS, math.max(unpack(pauses)))
    )
end)

t.test("under a cluster config with crud's roles, no call through crud fails either", function()
    Declared.needs(3, 1)
    t.needs('CRUD_LUA_PATH')
    local cluster, names = Declared.new(), { 'east1', 'east2', 'east3' }
    local groups = cluster.config.groups
    cluster.config.replication, groups.storages.replicasets.west = nil, nil
    cluster.east.replication, cluster.east.leader = { failover = 'election' }, nil
    cluster.east.instances.east3 = cluster.east.instances.east1
    groups.storages.roles, groups.routers.roles = { 'roles.crud-storage' }, { 'roles.crud-router' }
    local script = 'require("harness.counters")'
    local function leader()
        return t.wait('a leader', function()
            for _, name in ipairs(names) do
                if cluster.running[name] and not cluster:eval(name, 'return box.info.ro') then
                    return name
                end
            end
        end)
    end
    cluster:start({ 'east1', 'east2', 'east3', 'front1' }, script)
    cluster:eval(
        leader(),
        [[require('harness.app').create_space('kv')
        box.space.kv:alter({ is_sync = true })
        box.space._bucket:alter({ is_sync = true })]]
    )
    cluster:bootstrap()
    cluster:eval('front1', 'counters.start({ kind = "crud", has_readers = true })')
    for round = 1, STOPS do
        for _, name in ipairs(names) do
            t.wait(name .. ' to follow the others', function()
                return cluster:eval(name, FOLLOWS_ALL)
            end)
        end
        local victim = leader()
        if round % 2 == 0 then
            victim = victim == 'east1' and 'east2' or 'east1'
        end
        t.eq(select(2, cluster:eval('front1', 'return counters.await_writes()')), nil)
        t.eq(cluster:kill(victim, 'SIGTERM').exit_code, 0)
        t.eq(select(2, cluster:eval('front1', 'return counters.await_writes()')), nil)
        cluster:start({ victim }, script)
    end
    check_counters(cluster:eval('front1', 'return counters.stop()'))
end)

t.test("Tarantool's roles are stopped only after the hand-over", function()
    local cluster = Declared.new()
    cluster.config.roles = { 'farewell' }
    local script = [[package.preload.farewell = function()
        local function nothing() end
        return { validate = nothing, apply = nothing, stop = function()
            local info = vshard.storage._call('info', { extended = true })
            print('the role stops while ' .. info.extended.life)
            io.stdout:flush()
        end }
    end]]
    cluster:start({ 'west1' }, script)
    cluster:kill('west1', 'SIGTERM')
    t.contains(io.open(cluster.dir .. '/west1.log'):read('*a'), 'the role stops while closed')
end)

for _, master in ipairs({ 'auto', 'fixed' }) do
    t.test(
        ('a master that is %s promotes nobody, and writes wait for it'):format(master),
        function()
            local cluster = Cluster.start({ replicasets = { 2 }, master = master })
            cluster.router:call('counters.start', { has_readers = true, opts = { timeout = 30 } })
            pause_of(cluster.router)
            stop(cluster.a2)
            cluster:start_storage(cluster.a2)
            cluster:sync()
            local slow = probe.background(function()
                return probe.call(
                    cluster.router,
                    'callrw',
                    1,
                    'app.whoami',
                    { 0.5 },
                    { timeout = 30 }
                )
            end)
            pause_of(cluster.router)
            stop(cluster.a1)
            t.eq(slow(), 'a1')
            t.eq(cluster.a2:call('vshard.storage._call', 'info').is_master, false)
            cluster:start_storage(cluster.a1, true)
            pause_of(cluster.router)
            check_counters(cluster.router:call('counters.stop'))
        end
    )
end

for _, side in ipairs({ 'a1', 'b1' }) do
    t.test(('a transfer is undone before %s, which is part of it, exits'):format(side), function()
        local config = { rebalancer_max_bytes_per_second = 1000, bucket_count = 2 }
        local cluster = Cluster.start({ replicasets = { 2, 2 }, config = config })
        transfers.fill(cluster.a1, 1, 5000)
        cluster.a.config.weight = 0
        cluster:apply()
        t.wait('the copy', function()
            return transfers.holding(cluster.b2, 1)[1] == 'receiving'
        end)
        stop(cluster[side])
        t.eq(transfers.holding(cluster.a2, 1), { 'active', 5000 })
        t.wait('the copy to be dropped', function()
            return transfers.holding(cluster.b2, 1)[1] ~= 'receiving'
        end)
    end)
end

t.test('a replicaset whose instances all stop at once exits by itself', function()
    local cluster = elected.start()
    for _, node in ipairs(cluster.a) do
        node:signal('SIGTERM')
    end
    for _, node in ipairs(cluster.a) do
        t.eq(process.wait(node.handle, 30).exit_code, 0)
        t.lacks(node:log(), 'on_shutdown triggers failed')
    end
end)

t.test('a leader with frozen replicas and a call that never ends still exits in time', function()
    local cluster = elected.start()
    cluster.router:exec(function()
        require('fiber').create(vshard.router.callrw, 1, 'app.whoami', { 1000 }, { timeout = 2.5 })
    end)
    cluster.a2:freeze()
    cluster.a3:freeze()
    stop(cluster.a1)
    t.contains(cluster.a1:log(), 'the switchover failed')
end)

t.test("a replica's subscription is no call that a stop waits for", function()
    local cluster = Cluster.start({ replicasets = { 3 } })
    t.wait('the master to have no calls', function()
        return cluster.a1:exec(function()
            return not require('vshard.storage.host')().has_requests()
        end)
    end)
end)

t.test('a leader hands over although one instance has only just started again', function()
    local cluster = elected.start()
    stop(cluster.a2)
    cluster:start_storage(cluster.a2, true)
    t.wait('the leader to hear from it', function()
        return cluster.a1:exec(function(id)
            return require('vshard.storage.state').replicaset.instances[id].view.life == 'running'
        end, cluster.a2.id)
    end)
    stop(cluster.a1)
    t.contains(cluster.a1:log(), 'has taken over as master')
    t.lacks(cluster.a2:log() .. cluster.a3:log(), 'resigning from leader state')
end)

t.test('a write that never ends does not keep a leader from handing over', function()
    local cluster = elected.start()
    cluster.router:exec(function()
        require('fiber').create(vshard.router.callrw, 1, 'app.whoami', { 1000 }, { timeout = 30 })
    end)
    t.wait('the write to begin', function()
        return cluster.a1:call('vshard.storage.buckets_info', 1)[1].ref_rw
    end)
    stop(cluster.a1)
    t.contains(cluster.a1:log(), 'has taken over as master')
end)

t.test('an async write waits for a master that restarts', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    stop(cluster.a1)
    require('fiber').sleep(1.2)
    local answer = probe.background(function()
        return cluster.router:exec(function()
            local options = { is_async = true, timeout = 30 }
            local future = assert(vshard.router.callrw(1, 'counters.add', { 1 }, options))
            return future:wait_result(30)
        end)
    end)
    cluster:start_storage(cluster.a1, true)
    t.eq(answer(), { 1 })
end)

t.test('with shutdown_switchover = false, a leader just stops', function()
    local cluster = elected.start({ config = { shutdown_switchover = false } })
    local term = elected.term(cluster.a2)
    stop(cluster.a1)
    t.eq(elected.term(cluster.a2), term)
    t.lacks(cluster.a1:log(), 'hands over')
    -- It has announced its stop, so the survivors leave the election to Tarantool.
    t.lacks(elected.leader(cluster.a):log(), 'asking for an election')
end)
