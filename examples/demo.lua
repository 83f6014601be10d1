-- The tutorial, which `make demo` runs. This process is the router: it writes through a crash, a
-- failover, a switchover, and the arrival of a third replicaset. Read topology.lua and storage.lua
-- with it.

local fiber = require('fiber')
local fio = require('fio')

package.path = fio.dirname(fio.abspath(arg[0])) .. '/?.lua;' .. package.path

local config = require('topology')
local instances = require('instances')
local vshard = require('vshard')

local router = vshard.router
local written = 0

local function say(format, ...)
    io.stdout:write(format:format(...), '\n')
    io.stdout:flush()
end

local function configure_router(replicasets)
    local cfg = config(replicasets)
    -- A router stores nothing, so it can do without box.cfg.
    cfg.box_cfg_mode = 'manual'
    router.cfg(cfg)
end

-- A key's bucket is a hash of it. The router finds the bucket's replicaset and its master, and
-- within the timeout waits out a failover or a moving bucket. With `retry`, a write that was under
-- way in a crash is sent again, and takes effect once.
local function write_user()
    written = written + 1
    local id = written
    local bucket_id = router.bucket_id_strcrc32(id)
    local ok, err = router.callrw(bucket_id, 'put_user', { id, bucket_id, 'user ' .. id }, {
        timeout = 30,
        retry = true,
    })
    assert(ok, tostring(err))
end

local function read_user(id)
    return router.callro(router.bucket_id_strcrc32(id), 'get_user', { id }, { timeout = 30 })
end

local function write_users(count)
    for _ = 1, count do
        write_user()
    end
end

local function wait_until(what, condition)
    local deadline = fiber.clock() + 120
    while not condition() do
        assert(fiber.clock() < deadline, 'gave up waiting for ' .. what)
        fiber.sleep(0.1)
    end
end

local function storage_info(name)
    return instances.eval(name, 'return vshard.storage.info({ with_services = true })')
end

local function show_cluster()
    assert(router.sync(30))
    for _, name in ipairs(instances.running()) do
        local info = storage_info(name)
        say(
            '   %s  %-7s  %3d buckets  %5d users%s',
            name,
            info.replication.status == 'master' and 'master' or 'replica',
            info.bucket.active,
            instances.eval(name, 'return box.space.users:count()'),
            info.services.rebalancer and '  runs the rebalancer' or ''
        )
    end
end

local function start_replicaset(name, replicasets)
    instances.start(name .. '1', replicasets, 'master')
    instances.start(name .. '2', replicasets, 'replica')
end

local function wait_for_instances()
    for _, name in ipairs(instances.running()) do
        wait_until(name, function()
            return instances.eval(name, 'return reconfigure ~= nil')
        end)
    end
end

local function start()
    say('1. Two replicasets start, share out 300 buckets, and take 1000 writes.')
    start_replicaset('a', 'ab')
    start_replicaset('b', 'ab')
    wait_for_instances()
    configure_router('ab')
    -- Once in a cluster's life: creates the buckets.
    assert(router.bootstrap({ timeout = 30 }))
    write_users(1000)
    show_cluster()
end

local function crash()
    say('\n2. The master b1 is killed under 20 writers, and is started again.')
    local writers, halfway = {}, written + 500
    for i = 1, 20 do
        writers[i] = fiber.new(write_users, 50)
        writers[i]:set_joinable(true)
    end
    while written < halfway do
        fiber.sleep(0.001)
    end
    instances.kill('b1')
    instances.start('b1', 'ab', 'master')
    for _, writer in ipairs(writers) do
        assert(writer:join())
    end
    say('   None of the 1000 inserts failed, and none ran twice.')
    wait_for_instances()
    show_cluster()
end

local function fail_over()
    say('\n3. The master a1 is killed. A second later a2 is promoted; nobody tells the router.')
    instances.kill('a1')
    fiber.create(function()
        fiber.sleep(1)
        -- An operator, a failover service or an election would do this.
        instances.eval('a2', 'box.cfg({ read_only = false })')
    end)
    write_users(1000)
    say('   1000 more writes went through: those for "a" waited for its new master.')
    wait_until('the rebalancer to follow', function()
        return storage_info('a2').services.rebalancer
    end)
    -- Buckets leave a replicaset only when all of its instances are up.
    say('   a1 comes back as a replica.')
    instances.start('a1', 'ab', 'replica')
    wait_for_instances()
    show_cluster()
end

local function switch_over()
    say('\n4. The master b1 hands over to b2 by plan, while the writes go on.')
    local writer = fiber.new(write_users, 1000)
    writer:set_joinable(true)
    fiber.sleep(0.02)
    local b = 'b0000000-0000-4000-a000-000000000000'
    -- It waits for the calls under way, holds new ones, and picks the most advanced replica.
    assert(router.switchover(b, { timeout = 30 }))
    assert(writer:join())
    show_cluster()
end

local function is_settled(name)
    local buckets = storage_info(name).bucket
    return buckets.active == 100 and buckets.total == 100
end

local function grow()
    say('\n5. A third replicaset joins while the writes go on.')
    start_replicaset('c', 'abc')
    wait_for_instances()
    -- Routers first, so that they know of the place that buckets are about to move to.
    configure_router('abc')
    for _, name in ipairs({ 'a1', 'a2', 'b1', 'b2' }) do
        instances.eval(name, 'reconfigure(...)', 'abc')
    end
    local shown = -1
    wait_until('the buckets to arrive', function()
        write_users(10)
        local arrived = storage_info('c1').bucket.active
        if arrived ~= shown then
            say('   c has %3d buckets', arrived)
            shown = arrived
        end
        return shown == 100 and is_settled('a2') and is_settled('b2') and is_settled('c1')
    end)
    show_cluster()
end

local function verify()
    for id = 1, written do
        assert(read_user(id) == 'user ' .. id, 'a user is lost')
    end
    say('\n6. No write failed, and all %d users were read back.', written)
end

-- The log would drown the story.
require('log').level(1)

local ok, err = pcall(function()
    start()
    crash()
    fail_over()
    switch_over()
    grow()
    verify()
end)
if not ok and not instances.is_ending then
    say('The demo failed: %s', tostring(err))
end
os.exit(ok and 0 or 1)
