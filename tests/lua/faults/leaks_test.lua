-- Memory, descriptors, threads and fibers stay flat. FULL_SIZE=1 runs the counts that
-- docs/testing.md gives, and prints what it measures.

local Cluster = require('harness.cluster')
local paths = require('harness.paths')
local probe = require('harness.probe')
local t = require('harness.test')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local IS_FULL_SIZE = os.getenv('FULL_SIZE') == '1'
-- Buffers, and connections that open on first use, come and go within this.
local SLACK = { lua_bytes = 128e3, native_bytes = 64e3, descriptors = 3, fibers = 6, threads = 0 }
-- There the Lua heap goes up and down by 300 KB, however many calls are made.
if _TARANTOOL:find('^3%.8%.') then
    SLACK.lua_bytes = 384e3
end

-- Otherwise up to 240 KB of free memory in each thread's cache would count as in use.
os.setenv('GLIBC_TUNABLES', 'glibc.malloc.tcache_count=0')

local function usage(node)
    return node:exec(function()
        local ffi, fiber, fio = require('ffi'), require('fiber'), require('fio')
        pcall(ffi.cdef, 'struct mallinfo2 { size_t field[10]; }; struct mallinfo2 mallinfo2(void);')
        local MAPPED, IN_USE, fibers = 4, 7, 0
        for _, info in pairs(fiber.info({ backtrace = false })) do
            fibers = fibers + (info.name:find('^vshard') and 1 or 0)
        end
        local threads = 0
        for _, task in ipairs(fio.listdir('/proc/self/task')) do
            -- Tarantool's own pool, which lists this directory, grows and shrinks as it likes.
            local file = io.open('/proc/self/task/' .. task .. '/comm')
            if file then
                threads = threads + (file:read('*l') == 'coio' and 0 or 1)
                file:close()
            end
        end
        jit.flush()
        for _ = 1, 6 do
            collectgarbage()
        end
        local heap = ffi.C.mallinfo2().field
        return {
            lua_bytes = collectgarbage('count') * 1024,
            native_bytes = tonumber(heap[IN_USE] + heap[MAPPED]),
            descriptors = #fio.listdir('/proc/self/fd'),
            threads = threads,
            fibers = fibers,
        }
    end)
end

-- Runs `work(count)`, after a tenth as much to fill the pools, and waits for usage to fall back.
local function check_flat(node, count, work, patience)
    work(math.ceil(count / 10))
    local before, after = usage(node), nil
    work(count)
    t.wait('usage to return to ' .. t.show(before), function()
        require('fiber').sleep(0.1)
        after = usage(node)
        local is_flat = true
        for name, slack in pairs(SLACK) do
            is_flat = is_flat and after[name] <= before[name] + slack
        end
        return is_flat, after
    end, patience)
    if IS_FULL_SIZE then
        print(('        %d times: %s, then %s'):format(count, t.show(before), t.show(after)))
    end
end

-- Two configs that differ in a weight, an option of the monitors, a URI and a whole replicaset.
local function two_configs(cluster)
    local first, second = table.deepcopy(cluster.config), table.deepcopy(cluster.config)
    second.failover_interval, second.sharding[cluster.a.id].weight = 2, 2
    second.sharding[cluster.c.id] = nil
    second.sharding[cluster.b.id].replicas[cluster.b1.id].uri = cluster.b1.address
    return { first, second }
end

local function reconfigurable()
    local cluster = Cluster.start({
        replicasets = { 1, 1, 1 },
        config = { log_level = 3, rebalancer_disbalance_threshold = 1000 },
        prepare = function(planned)
            planned.c.config.weight = 0
        end,
    })
    cluster.b1:call('box.schema.user.grant', 'guest', 'super')
    return cluster
end

t.test('the check notices leaked memory, descriptors and fibers', function()
    local router = Cluster.start({ replicasets = { 1 } }).router
    for _, leak in ipairs({
        'table.insert(app, ("x"):rep(_TARANTOOL:find("^3%.8%.") and 1e5 or 3e4) .. #app)',
        'local ffi = require("ffi"); ffi.cdef("void *malloc(size_t);"); app[0] = ffi.C.malloc(3e4)',
        'table.insert(app, io.open("/dev/null"))',
        'require("fiber").new(require("fiber").sleep, 600):name("vshard.leak")',
    }) do
        t.throws('usage to return', check_flat, router, 10, function(count)
            for _ = 1, count do
                router:call('dostring', leak)
            end
        end, 0)
    end
end)

t.test('a router stays flat over reconfigurations, with a call after each', function()
    local cluster = reconfigurable()
    cluster.router.timeout = 600
    check_flat(cluster.router, IS_FULL_SIZE and 10000 or 300, function(count)
        cluster.router:exec(function(configs, times, bucket)
            for i = 1, times do
                vshard.router.cfg(configs[i % 2 + 1])
                assert(vshard.router.callrw(bucket, 'app.whoami', {}, { timeout = 30 }))
            end
        end, two_configs(cluster), count, probe.bucket(cluster.b1))
    end)
end)

t.test('a storage that runs the rebalancer stays flat over reconfigurations', function()
    local cluster = reconfigurable()
    cluster.a1.timeout = 600
    check_flat(cluster.a1, IS_FULL_SIZE and 10000 or 300, function(count)
        cluster.a1:exec(function(configs, times, id)
            for i = 1, times do
                vshard.storage.cfg(configs[i % 2 + 1], id)
                require('fiber').sleep(0.001)
            end
        end, two_configs(cluster), count, cluster.a1.id)
        t.wait('the rebalancer to rest', function()
            local info = cluster.a1:call('vshard.storage.info', { with_services = true })
            return info.services.rebalancer.activity == 'idling'
        end)
    end)
end)

t.test('routers that are made and stopped leave nothing', function()
    local cluster = Cluster.start({ replicasets = { 1 }, config = { log_level = 3 } })
    cluster.router.timeout = 600
    check_flat(cluster.router, IS_FULL_SIZE and 2000 or 200, function(count)
        cluster.router:exec(function(config, times)
            for i = 1, times do
                local router = assert(vshard.router.new('passing' .. i, config))
                assert(router:callrw(1, 'app.whoami', {}, { timeout = 30 }))
                router:stop()
            end
        end, cluster.config, count)
    end)
end)

t.test('a router stays flat over calls that time out on a frozen storage', function()
    local config = { failover_ping_timeout = 3600, failover_sequential_fail_count = 1e9 }
    local cluster = Cluster.start({ replicasets = { 1 }, config = config })
    local router = cluster.router
    router.timeout = 600
    probe.writer(router, 1)
    cluster.a1:freeze()
    -- Fills the kernel's buffers, so that from now on every request waits in the router's.
    router:exec(function()
        local args = { ('x'):rep(20000) }
        for _ = 1, 800 do
            vshard.router.callrw(1, 'app.get', args, { timeout = 0.001 })
        end
    end)
    check_flat(router, IS_FULL_SIZE and 1e6 or 30000, function(count)
        local timeouts = router:exec(function(times)
            local left, timed_out, options = times, 0, { timeout = 0.001 }
            require('vshard.parallel')(require('fun').range(300):totable(), function()
                while left > 0 do
                    left = left - 1
                    local _, err = vshard.router.callrw(1, 'app.whoami', {}, options)
                    timed_out = timed_out + (vshard.error.is_timeout(err) and 1 or 0)
                end
            end)
            return timed_out
        end, count)
        t.eq(timeouts, count)
    end)
    cluster.a1:thaw()
    t.eq(probe.writer(router, 1), 'a1')
end)

-- Eight hours with a reconnect every five seconds are 5,760 of them.
t.test('a router stays flat over reconnects', function()
    local Gate = require('chaos.gate')
    local cluster = Cluster.start({ replicasets = { 1 } })
    local config = table.deepcopy(cluster.config)
    local address = Cluster.free_address()
    local gate = Gate.open(address, cluster.a1.address)
    t.defer(function()
        gate:close()
    end)
    config.sharding[cluster.a.id].replicas[cluster.a1.id].uri = Cluster.uri(address)
    local router = cluster:add_router('gated', config)
    -- Each of these routers has two connections, and the pauses of all of them pass together.
    -- Each grows by 5 KB over its first reconnects, which a short run must fit in its slack.
    local ROUTERS = IS_FULL_SIZE and 20 or 8
    router:exec(function(same, count)
        for i = 2, count do
            assert(vshard.router.new('other' .. i, same))
        end
    end, config, ROUTERS)
    check_flat(router, IS_FULL_SIZE and 6000 or 120, function(count)
        for _ = 1, math.ceil(count / ROUTERS) do
            gate:reset()
            router:exec(function()
                local _, failures = require('vshard.parallel')(
                    vshard.router.internal.routers,
                    function(one)
                        return one:callro(1, 'app.whoami', {}, { timeout = 30 })
                    end
                )
                assert(not next(failures), select(2, next(failures)))
            end)
        end
    end)
end)
