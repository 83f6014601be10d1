-- Reloading the module in a process that is serving.

local Cluster = require('harness.cluster')
local fio = require('fio')
local shared = require('harness.shared')
local t = require('harness.test')

local RELOADS = 10

local cluster = shared(function()
    return Cluster.start({ replicasets = { 2, 1 } })
end)

-- Forgets the modules whose names match `pattern`, and requires vshard again.
local function reload(node, pattern)
    node:exec(function(names)
        for name in pairs(package.loaded) do
            if name:find(names) then
                package.loaded[name] = nil
            end
        end
        rawset(_G, 'vshard', require('vshard'))
        vshard.router, vshard.storage = require('vshard.router'), require('vshard.storage')
    end, pattern)
end

-- What a reload could leak. Tarantool's own pools of threads and fibers are left out.
local function resources(node)
    local used = node:exec(function()
        collectgarbage()
        collectgarbage()
        local fibers = 0
        for _, info in pairs(require('fiber').info({ backtrace = false })) do
            fibers = fibers + (info.name:find('^vshard') and 1 or 0)
        end
        return {
            fibers = fibers,
            bucket_triggers = box.space._bucket and #box.space._bucket:on_replace(),
        }
    end)
    used.descriptors = #fio.listdir(('/proc/%d/fd'):format(node.pid))
    used.threads = 0
    for _, path in ipairs(fio.glob(('/proc/%d/task/*/comm'):format(node.pid))) do
        local file = io.open(path)
        if file then
            used.threads = used.threads + (file:read('*a'):find('^vshard') and 1 or 0)
            file:close()
        end
    end
    return used
end

local function touch_every_instance()
    for bucket_id = 1, 30 do
        for _, kind in ipairs({ 'callrw', 'callre' }) do
            local done, err = cluster().router:call(
                'vshard.router.' .. kind,
                bucket_id,
                'app.echo',
                { 1 },
                { timeout = 30 }
            )
            t.eq(done, 1, err)
        end
    end
end

local function reload_under_writes(node, role, pattern)
    touch_every_instance()
    local before, version = resources(node), node:call('vshard.' .. role .. '.module_version')
    t.eq(before.threads, 1)
    cluster().router:exec(function()
        local fiber = require('fiber')
        local writer = { count = 0 }
        rawset(_G, 'writer', writer)
        writer.fiber = fiber.new(function()
            repeat
                writer.count = writer.count + 1
                local bucket_id = writer.count % 30 + 1
                assert(vshard.router.callrw(bucket_id, 'app.whoami', { 0.002 }, { timeout = 30 }))
            until writer.stop
        end)
        writer.fiber:set_joinable(true)
    end)
    for _ = 1, RELOADS do
        reload(node, pattern)
        touch_every_instance()
    end
    cluster().router:exec(function()
        local writer = rawget(_G, 'writer')
        writer.stop = true
        assert(writer.fiber:join())
    end)
    t.eq(node:call('vshard.' .. role .. '.module_version'), version + RELOADS)
    t.wait('what the old modules held to be released', function()
        for name, count in pairs(resources(node)) do
            t.ok(count <= before[name], { name, before[name], count })
        end
        return true
    end)
end

local EXTENTS = { ['alone'] = '^vshard%%.%s$', ['with all of vshard'] = '^vshard' }

for sentence, pattern in pairs(EXTENTS) do
    t.test(('a router reloaded %s fails no call and leaks nothing'):format(sentence), function()
        reload_under_writes(cluster().router, 'router', pattern:format('router'))
    end)
    t.test(('a storage reloaded %s fails no call and leaks nothing'):format(sentence), function()
        reload_under_writes(cluster().a1, 'storage', pattern:format('storage'))
    end)
end

t.test('references, triggers and named routers outlive a reload', function()
    local a1, router = cluster().a1, cluster().router
    local bucket_id = a1:call('vshard.storage.buckets_discovery')[1]
    t.ok(a1:call('vshard.storage.bucket_refrw', bucket_id))
    a1:exec(function()
        vshard.storage.on_master_disable(function()
            rawset(_G, 'resigned', true)
        end)
    end)
    router:exec(function(config)
        rawset(_G, 'named', vshard.router.new('named', config))
    end, cluster().config)
    reload(a1, '^vshard')
    reload(router, '^vshard')
    t.eq(a1:call('vshard.storage.buckets_info', bucket_id)[bucket_id].ref_rw, 1)
    t.ok(a1:call('vshard.storage.bucket_unrefrw', bucket_id))

    cluster():switch(cluster().a2)
    t.wait('the trigger', function()
        return a1:exec(function()
            return rawget(_G, 'resigned')
        end)
    end)
    t.eq(
        router:exec(function(id)
            local named = rawget(_G, 'named')
            assert(rawequal(vshard.router.internal.routers.named, named))
            return named:callrw(id, 'app.whoami', {}, { timeout = 30 })
        end, bucket_id),
        'a2'
    )
end)
