-- Changing a master under a Tarantool 3 cluster config, as the runbook has it.

local Declared = require('harness.declared')
local command = require('operators.command')
local t = require('harness.test')

local APP = [[
    function raise()
        return box.space.counter:update(1, { { '+', 'count', 1 } }).count
    end
]]

local function start(edit, roles)
    local cluster = Declared.new()
    local names = { 'east1', 'east2', 'west1', 'front1' }
    cluster.config.credentials.users.storage.roles = roles or { 'sharding', 'super' }
    edit(cluster.east, names)
    cluster:start(names, APP)
    cluster:bootstrap()
    return cluster
end

local function writable(cluster)
    local names = {}
    for _, name in ipairs({ 'east1', 'east2', 'east3' }) do
        if cluster.running[name] and not cluster:eval(name, 'return box.info.ro') then
            table.insert(names, name)
        end
    end
    return table.concat(names, ' ')
end

local function vshard(cluster, expected_code, name, ...)
    cluster:save()
    local output, code = command.run({ name, cluster.file, ... })
    t.eq(code, expected_code, output)
    return output
end

local function wait_healthy(cluster)
    vshard(cluster, 0, 'wait', '--healthy', '--timeout', '60', '--interval', '0.1')
end

-- Raises a counter in `east` through the router. The function that is returned stops that, and
-- gives the answers that were not the last one plus one.
local function start_counting(cluster, is_sync)
    cluster:eval(
        writable(cluster),
        [[
        local format = { { 'id', 'unsigned' }, { 'count', 'unsigned' } }
        box.schema.space.create('counter', { format = format, is_sync = ... }):create_index('pk')
        box.space.counter:insert({ 1, 0 })
    ]],
        is_sync
    )
    cluster:eval(
        'front1',
        [[
        counting = { last = 0, surprises = {} }
        local east = vshard.router.routeall().east
        local bucket = east:callrw('vshard.storage.buckets_discovery', {}, { timeout = 30 })[1]
        counting.fiber = require('fiber').new(function()
            while not counting.is_over do
                local count, err = vshard.router.callrw(bucket, 'raise', {}, { timeout = 30 })
                if count ~= counting.last + 1 then
                    table.insert(counting.surprises, count and count - counting.last or 'failed')
                end
                counting.last = count or counting.last
                require('fiber').sleep(0.002)
            end
        end)
        counting.fiber:set_joinable(true)
    ]]
    )
    return function()
        local before = cluster:eval('front1', 'return counting.last')
        t.wait('more writes', function()
            return cluster:eval('front1', 'return counting.last') > before + 1
        end)
        local stop =
            'counting.is_over = true assert(counting.fiber:join()) return counting.surprises'
        return cluster:eval('front1', stop)
    end
end

t.test('under failover: manual the file must name the target, so no restart undoes it', function()
    local cluster = start(function() end)
    local stop_counting = start_counting(cluster)
    t.contains(vshard(cluster, 1, 'switchover', 'east'), 'Name the target as `leader`')
    cluster.east.leader = nil
    t.contains(vshard(cluster, 1, 'switchover', 'east'), 'does not make it the master')
    t.eq(writable(cluster), 'east1')

    cluster.east.leader = 'east2'
    t.contains(vshard(cluster, 0, 'switchover', 'east'), 'The master of east is east2.')
    cluster:kill('east1')
    cluster:start({ 'east1' }, APP)
    wait_healthy(cluster)
    t.eq(writable(cluster), 'east2')
    cluster:reload()
    t.eq(writable(cluster), 'east2')
    t.eq(stop_counting(), {})
end)

t.test('under failover: off it is database.mode that must have moved', function()
    local cluster = start(function(east)
        east.replication, east.leader = nil, nil
        east.instances.east1 = { database = { mode = 'rw' } }
    end, { 'sharding' })
    t.contains(vshard(cluster, 1, 'switchover', 'east'), 'Move `database.mode: rw`')
    local instances = cluster.east.instances
    instances.east1, instances.east2 = instances.east2, instances.east1
    vshard(cluster, 0, 'switchover', 'east')
    cluster:reload()
    t.eq(writable(cluster), 'east2')
end)

t.test('with elections and a voter it promotes, and a death needs nobody', function()
    local cluster = start(function(east, names)
        east.replication, east.leader = { failover = 'election', election_timeout = 1 }, nil
        east.instances.east3 = { replication = { election_mode = 'voter' } }
        table.insert(names, 'east3')
    end)
    wait_healthy(cluster)
    local stop_counting = start_counting(cluster, true)
    t.contains(vshard(cluster, 1, 'switchover', 'east', '--to', 'east3'), 'it only votes')
    for _ = 1, 4 do
        local old = writable(cluster)
        vshard(cluster, 0, 'switchover', 'east')
        t.eq(writable(cluster), old == 'east1' and 'east2' or 'east1')
    end
    local dead = writable(cluster)
    cluster:kill(dead)
    -- The one write that was in flight has an unknown outcome. None that was answered is lost.
    local surprises = t.show(stop_counting())
    t.ok(({ ['[]'] = true, ['["failed"]'] = true, ['["failed",2]'] = true })[surprises], surprises)
    cluster:start({ dead }, APP)
    wait_healthy(cluster)
end)
