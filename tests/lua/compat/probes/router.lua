-- The router apart from calls: its objects, reports, switches and hashes.

local decimal = require('decimal')
local ffi = require('ffi')
local fiber = require('fiber')
local probe = require('compat.probe')
local samples = require('harness.samples')
local t = require('harness.test')
local uuid = require('uuid')

local router = probe.functions('router', vshard.router)
local PATIENT = { timeout = 30 }

local probes = {}

function probes.empty()
    router.route('before bootstrap', 1)
    router.callrw('before bootstrap', 1, 'app.echo', {}, { timeout = 0.3 })
    router.map_callrw('before bootstrap', 'app.echo', {}, PATIENT)
    router.buckets_info('before bootstrap', 0, 2)
    router.bootstrap('options are not a table', 5)
    router.bootstrap('an empty cluster', PATIENT)
    router.bootstrap('again', PATIENT)
    router.bootstrap('if_not_bootstrapped', { timeout = 30, if_not_bootstrapped = true })
end

function probes.objects(ids)
    router.routeall('two replicasets')
    local replicaset = router.route('a known bucket', 1)
    probe.see(
        'route and routeall share objects',
        rawequal,
        replicaset,
        vshard.router.routeall()[ids.a]
    )
    local fields = probe.fields('replicaset', replicaset)
    for name in ('id uuid name master replicas weight bucket_count is_master_auto'):gmatch('%S+') do
        fields[name]('a field')
    end
    local methods = probe.methods('replicaset', replicaset)
    methods.locate_master('a known master')
    methods.connect('a known master')
    methods.connect_master('a known master')
    methods.connect_all('all are up')
    probe.types('replicaset.wait_master: a known master', replicaset.wait_master, replicaset, 30)
    probe.types('replicaset.wait_connected: it is', replicaset.wait_connected, replicaset, 30)
    probe.types(
        'replicaset.wait_connected_all: all',
        replicaset.wait_connected_all,
        replicaset,
        PATIENT
    )
    probe.see('a replicaset method called with a dot', replicaset.callrw, 'app.echo')

    local replica = replicaset.replicas[ids.a2]
    for name in ('id uuid name uri zone conn'):gmatch('%S+') do
        probe.fields('replica', replica)[name]('a field')
    end
    probe.methods('replica', replica).is_connected('it is up')
    probe.methods('replica', replica).safe_uri('a password is set')
    probe.see('replica.conn has the schema', function()
        return replica.conn.space.kv.index.bucket_id.parts[1].fieldno
    end)
end

function probes.reports()
    router.info('a healthy cluster')
    router.bucket_count('configured')
    router.buckets_info('everything')
    router.buckets_info('a page', 14, 2)
    router.buckets_info('past the end', 29, 5)
    router.buckets_info('a bad offset', 'x')
    router.sync('in time', 30)
    router.sync('a bad timeout', 'x')
    router.sync('a negative timeout', -1)
    router.module_version('never reloaded')
    router.discovery_wakeup('running')
    router.master_search_wakeup('running')
    probe.fields('router', vshard.router).static('configured')
    probe.see('router.internal.routers', function()
        return vshard.router.internal.routers, vshard.router.static.replicasets
    end)
    probe.see('router.info: the keys of its services', function()
        local info = vshard.router.info({ with_services = true })
        local _, replicaset = next(info.replicasets)
        local services = replicaset.services
        return info.services.discovery, type(services.failover), type(services.master_search)
    end)
end

function probes.switches(ids, config)
    router.new('no config', 'second')
    router.new('a refused config', 'second', { sharding = 5 })
    config = table.deepcopy(config)
    config.discovery_mode = 'off'
    local second = router.new('a second router', 'second', config)
    router.new('the name is taken', 'second', config)
    local methods = probe.methods('router', second)
    probe.see('a router method called with a dot', second.bucket_count)
    methods.buckets_info('discovery is off', 0, 1)
    methods.callrw('on a second router', 1, 'app.whoami', {}, PATIENT)
    methods.discovery_set('once', 'once')
    probe.settle(second)
    methods.discovery_set('off', 'off')
    methods._bucket_reset('a known bucket', 1)
    methods.buckets_info('one bucket is forgotten', 0, 2)
    methods.info('one bucket is forgotten')
    methods._route_map_clear('all are known')
    methods.info('every bucket is forgotten')

    methods.disable('enabled')
    methods.callrw('disabled', 1, 'app.echo')
    methods.route('disabled', 1)
    methods.bucket_id_mpcrc32('disabled', 1)
    router.callrw('another router is disabled', 1, 'app.echo', { 1 }, PATIENT)
    methods.info('disabled')
    methods.enable('disabled')
    methods.callrw('enabled again', 1, 'app.echo', { 1 }, PATIENT)

    local old = second:route(1)
    local old_master = old.master
    methods.cfg('again', config)
    t.wait('the old objects to be outdated', function()
        return old.is_outdated
    end)
    probe.methods('replicaset', old).callrw('outdated', 'app.echo')
    probe.methods('replica', old_master).is_connected('outdated')
    probe.fields('replicaset', old).uuid('outdated')
    probe.fields('replicaset', second:routeall()[ids.a]).is_outdated('current')
    config.bucket_count = 31
    methods.cfg('another bucket_count', config)
end

-- `gone` names the instances that have been killed.
function probes.outage(ids, gone)
    local replicaset = vshard.router.routeall()[ids.a]
    t.wait('the router to notice', function()
        local info = vshard.router.info().replicasets[ids.a]
        local is_readable = info.replica.status == 'available'
        return info.master.status ~= 'available' and is_readable == (gone == 'master'), info
    end)
    local brief = { timeout = 0.2 }
    local methods = probe.methods('replicaset', replicaset)
    gone = 'without its ' .. gone
    router.info(gone)
    router.buckets_info(gone, 0, 1)
    router.callrw(gone, 1, 'app.whoami', {}, brief)
    router.callro(gone, 1, 'app.whoami', {}, gone:find('master') and PATIENT or brief)
    router.map_callrw(gone, 'app.whoami', {}, brief)
    router.sync(gone, 0.2)
    methods.callrw(gone, 'app.whoami', {}, brief)
    methods.callrw(gone .. ', is_async', 'app.whoami', {}, { is_async = true })
    methods.wait_connected(gone, 0.05)
    methods.wait_connected_all(gone, { timeout = 0.05, except = ids.a2 })
    probe.methods('replica', replicaset.replicas[ids.a1]).is_connected(gone)
end

function probes.masterless(ids, config)
    config = table.deepcopy(config)
    config.sharding[ids.a].replicas[ids.a1].master = false
    local headless = vshard.router.new('headless', config)
    local replicaset = probe.methods('replicaset', headless:routeall()[ids.a])
    replicaset.callrw('no master is configured', 'app.echo', {}, { timeout = 0.1 })
    replicaset.wait_master('no master is configured', 0.1)
    replicaset.connect_master('no master is configured')
    replicaset.locate_master('no master is configured')

    config.sharding[ids.a].replicas[ids.a2].master = true
    headless:cfg(config)
    probe
        .methods('router', headless)
        .callrw('the master is wrong', 1, 'app.echo', {}, { timeout = 2 })
end

local function random_bytes(size)
    local bytes = {}
    for i = 1, size do
        bytes[i] = string.char(math.random(0, 255))
    end
    return table.concat(bytes)
end

-- An integer of a random width, often next to a power of two, where encodings change.
local function random_integer()
    local bits = math.random(0, 2 ^ 32 - 1) * 0x100000000ULL + math.random(0, 2 ^ 32 - 1)
    local shift = math.random(0, 63)
    if math.random(2) == 1 then
        return bit.lshift(1ULL, shift) - 1 + math.random(0, 2)
    end
    return bit.rshift(bits, shift)
end

local KEYS = {
    string = function()
        return random_bytes(math.random(0, 300))
    end,
    number = function()
        return tonumber(random_integer()) * (math.random(2) == 1 and 1 or -1)
    end,
    fraction = function()
        return (math.random() - 0.5) * 10 ^ math.random(-30, 30)
    end,
    unsigned = random_integer,
    signed = function()
        return ffi.cast('int64_t', random_integer()) * (math.random(2) == 1 and 1 or -1)
    end,
    decimal = function()
        return decimal.new(math.random(-1e9, 1e9)) / 10 ^ math.random(0, 9)
    end,
    uuid = function()
        return uuid.frombin(random_bytes(16))
    end,
    boolean = function()
        return math.random(2) == 1
    end,
    tuple = function()
        return box.tuple.new({ math.random(1e6), 'part' })
    end,
}

-- Sorted, so that both sides draw the same random numbers for the same kind.
local KINDS = require('fun').iter(KEYS):totable()
table.sort(KINDS)

local function composite()
    local parts = {}
    for i = 1, math.random(0, 5) do
        parts[i] = KEYS[KINDS[math.random(#KINDS)]]()
    end
    return parts
end

function probes.hashes(_, config, seed)
    -- With a large prime for a count, equal bucket ids mean equal hashes.
    config = table.deepcopy(config)
    config.bucket_count, config.discovery_mode = 999983, 'off'
    local wide = vshard.router.new('wide', config)
    local methods = probe.methods('router', wide)
    -- Compiled, the `msgpackffi` of Tarantool 2.6 encodes some numbers differently from run to run.
    jit.off()
    jit.flush()
    for _, hash in ipairs({ 'bucket_id', 'bucket_id_strcrc32', 'bucket_id_mpcrc32' }) do
        local function generated(kind, generate)
            probe.see(('router.%s: generated, %s'):format(hash, kind), function()
                local ids = {}
                for i = 1, 500 do
                    ids[i] = wide[hash](wide, generate())
                end
                return ids
            end)
            fiber.yield()
        end
        math.randomseed(seed)
        for _, kind in ipairs(KINDS) do
            generated(kind, KEYS[kind])
        end
        generated('composite', composite)
        methods[hash]('no key')
        methods[hash]('negative zero', -1 / math.huge)
        methods[hash]('a hole', { 1, nil, 3 })
        for name, value in pairs(samples.values) do
            -- These print as addresses, so their `strcrc32` is different in every process.
            local has_address = name == 'float' or name == 'whole_double'
            if hash == 'bucket_id_mpcrc32' or not has_address then
                methods[hash](name, value)
            end
        end
    end
    methods.bucket_id_mpcrc32('nested parts', { { 1, 'a' }, { key = 2 } })
    jit.on()
end

return probes
