-- Runs one case in a Lua that is not Tarantool, and prints what it found, a line for each name.
--
--   plain_client.lua CASE CONFIG_AS_LUA [NAME...]

local vshard = require('vshard')

local router, PATIENT = vshard.router, { timeout = 30 }
local names = { select(3, ...) }

local function report(name, ...)
    local texts = {}
    for i = 1, select('#', ...) do
        texts[i] = tostring((select(i, ...)))
    end
    print(name .. ' = ' .. table.concat(texts, ' '))
end

local function call(func, ...)
    local result, err = router.callrw(1, func, { ... }, PATIENT)
    assert(err == nil, tostring(err))
    return result
end

local function fetch(name)
    return call('samples.boxed', name)[1]
end

local cases = {}

function cases.received()
    for _, name in ipairs(names) do
        local value = fetch(name)
        local hint = type(value) == 'table' and (getmetatable(value).__serialize or value.type)
        if value == vshard.NULL then
            report(name, 'NULL')
        elseif hint then
            report(name, 'table', hint)
        else
            report(name, type(value), value)
        end
    end
end

function cases.returned()
    for _, name in ipairs(names) do
        report(name, call('samples.encoded', fetch(name)))
    end
end

function cases.sent()
    local cyclic = {}
    cyclic[1] = cyclic
    for name, value in pairs({
        null = vshard.NULL,
        empty = {},
        empty_map = setmetatable({}, { __serialize = 'map' }),
        holes = { 1, nil, 3 },
        sparse = { [100] = 1 },
        whole = 2 ^ 40,
        uuid = vshard.extension(2, ('\1'):rep(16)),
        ['function'] = print,
        cyclic = cyclic,
    }) do
        local text, err = router.callrw(1, 'samples.encoded', { value }, PATIENT)
        report(name, text or err.message)
    end
end

function cases.hashed()
    for _, name in ipairs(names) do
        local key = fetch(name)
        local is_hashed, by_text = pcall(router.bucket_id_strcrc32, key)
        report(name, router.bucket_id_mpcrc32(key), is_hashed and by_text or 'refused')
    end
end

function cases.api(config)
    local replicaset = router.route(1)
    for _, kind in ipairs({ 'callrw', 'callro', 'callbro', 'callre', 'callbre' }) do
        local routed = router[kind](1, 'app.echo', { 1, 2 }, PATIENT)
        report(kind, routed, replicaset[kind](replicaset, 'app.echo', { 1, 2, 3, 4 }, PATIENT))
    end
    report('map_callrw', router.map_callrw('app.whoami', {}, PATIENT)[replicaset.id][1])
    report('map_call', replicaset:map_call('app.whoami', {}, PATIENT)[replicaset.master.id][1])

    local first = router.callrw(1, 'samples.gate', { _VERSION }, { is_async = true })
    local second = router.callrw(1, 'samples.push', { 2, 'end' }, { is_async = true })
    local messages = {}
    for _, message in second:pairs(30) do
        table.insert(messages, type(message) == 'table' and message[1] or message)
    end
    report('futures', first:is_ready(), table.concat(messages, ' '))
    call('samples.open', _VERSION)
    report('wait_result', first:wait_result(30)[1] == _VERSION)
    local pushed = {}
    local options = { timeout = 30, on_push = table.insert, on_push_ctx = pushed }
    report('on_push', router.callrw(1, 'samples.push', { 2, 'end' }, options), #pushed)

    local _, raised = replicaset:callrw('samples.raise', { 'chained' }, PATIENT)
    report('error', raised.type, raised.code, raised.message, raised.prev.code)
    local _, late = router.callrw(1, 'samples.gate', { 'never' }, { timeout = 0.05 })
    report('timeout', vshard.error.is_timeout(late))
    report('buffer', pcall(router.callrw, 1, 'app.echo', {}, { buffer = {} }))
    report('conn', replicaset.master.conn, replicaset.master:is_connected())

    report('sync', router.sync(30))
    report('bootstrap', select(2, router.bootstrap(PATIENT)).name)
    report('buckets_info', router.buckets_info(0, 1)[1].status)
    report('info', router.info().replicasets[replicaset.id].master.status)
    local other = router.new('other', config)
    report('new', other:callrw(30, 'app.whoami', {}, PATIENT))
    other:disable()
    report('disable', select(2, pcall(other.route, other, 1)).name)
    router.cfg(config)
    report('outdated', select(2, replicaset:callrw('app.echo')).name)
end

local config = load('return ' .. select(2, ...))()
router.cfg(config)
cases[...](config)
