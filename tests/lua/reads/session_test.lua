-- `vshard.router.session`: reads that see the session's writes.

local probe = require('harness.probe')
local shared = require('harness.shared')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local READS = 10000

local healthy = shared(stage.start)

-- One call of a new session. Returns its result or its error, and its token afterwards.
local function call(router, token, method, bucket, func, args, timeout)
    return router:exec(function(given, name, ...)
        local session = assert(vshard.router.session(given))
        local result, err = session[name](session, ...)
        return result or err, session:token()
    end, token, method, bucket, func, args, { timeout = timeout or 30 })
end

local function write(router, token, bucket, value)
    local result, later =
        call(router, token, 'callrw', bucket, 'app.put', { bucket, bucket, value })
    t.eq(result, true)
    return later
end

local function read(router, token, bucket, timeout)
    return (call(router, token, 'callre', bucket, 'app.read', { bucket }, timeout))
end

-- A session for each bucket writes a row and reads it back at once, until `app.is_over` and that
-- many reads.
local function start_sessions(router, least)
    router:exec(function(wanted)
        local tally = { reads = 0, by_replicas = 0, wrong = {} }
        app.tally, app.fibers, app.is_over = tally, {}, false
        local function work(bucket)
            local session, opts = vshard.router.session(), { timeout = 30 }
            local id, value = 100 + bucket, 0
            while tally.reads < wanted or not app.is_over do
                value = value + 1
                assert(session:callrw(bucket, 'app.put', { id, bucket, value }, opts))
                for _, name in ipairs({ 'callre', 'callbre' }) do
                    local found = assert(session[name](session, bucket, 'app.read', { id }, opts))
                    tally.reads = tally.reads + 1
                    tally.by_replicas = tally.by_replicas + (found[2]:find('2$') and 1 or 0)
                    tally.wrong[#tally.wrong + 1] = found[1] ~= value and { value, found } or nil
                    session = vshard.router.session(session:token())
                end
            end
        end
        for number = 1, 30 do
            app.fibers[number] = require('fiber').new(work, number)
            app.fibers[number]:set_joinable(true)
        end
    end, least)
    return function()
        return router:exec(function()
            app.is_over = true
            for _, worker in ipairs(app.fibers) do
                assert(worker:join())
            end
            return app.tally
        end)
    end
end

t.test('on a healthy cluster replicas serve at least 80% of the reads of own writes', function()
    local tally = start_sessions(healthy().router, 2000)()
    t.eq(tally.wrong, {})
    t.ok(tally.by_replicas >= 0.8 * tally.reads, tally)
end)

t.test('none of 10,000 reads is stale while buckets move and replication stops', function()
    local cluster = stage.start()
    local calm, finish = stage.stir(cluster), start_sessions(cluster.router, READS)
    t.wait('the reads', function()
        return cluster.router:exec(function()
            return app.tally.reads
        end) >= READS
    end, 120)
    calm()
    local tally = finish()
    t.eq(tally.wrong, {})
    t.ok(tally.by_replicas > 0 and tally.by_replicas < tally.reads, tally)
end)

t.test('a token takes the writes to another router, which passes over a stopped replica', function()
    local cluster = healthy()
    local other, bucket = cluster:add_router('other'), probe.bucket(cluster.a1)
    stage.settle(other)
    local token = write(cluster.router, nil, bucket, 'old')
    cluster:sync()
    t.eq(read(other, token, bucket), { 'old', 'a2' })
    t.defer(transfers.cut_off(cluster.a2))
    token = write(cluster.router, token, bucket, 'new')
    t.ok(token:find('^[%w_-]+$') and #token < 40, token)
    t.eq(read(other, nil, bucket), { 'old', 'a2' })
    for _, method in ipairs({ 'callro', 'callre', 'callbro', 'callbro', 'callbre' }) do
        t.eq(call(other, token, method, bucket, 'app.read', { bucket }), { 'new', 'a1' })
    end
end)

t.test('a replica that still shows a bucket that has left does not serve it', function()
    local cluster = stage.start({ config = { discovery_mode = 'once' } })
    local stale, bucket = cluster:add_router('stale'), probe.bucket(cluster.a1)
    stage.settle(stale)
    write(cluster.router, nil, bucket, 'old')
    stage.cut_off_at(cluster.a2, bucket, 'sending')
    transfers.must_send(cluster.a1, bucket, cluster.b)
    local token = write(cluster.router, nil, bucket, 'new')
    t.eq(transfers.holding(cluster.a2, bucket), { 'sending', 1 })
    t.eq(
        probe.call(stale, 'callre', bucket, 'app.read', { bucket }, probe.PATIENT),
        { 'old', 'a2' }
    )
    t.eq(read(stale, token, bucket)[1], 'new')
end)

t.test('a master that lacks the writes serves no call of the session until it has them', function()
    local cluster = stage.start({ replicasets = { 2 } })
    local router = cluster.router
    write(router, nil, 1, 'old')
    cluster:sync()
    local resume = transfers.cut_off(cluster.a2)
    local token = write(router, nil, 1, 'new')
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    probe.wait_master(router, cluster.a2)
    t.eq(read(router, nil, 1), { 'old', 'a2' })
    for _, method in ipairs({ 'callro', 'callrw' }) do
        local err = call(router, token, method, 1, 'app.read', { 1 }, 0.5)
        t.eq(err.code, box.error.TIMEOUT, err)
        t.contains(err.message, 'lacks writes of this session')
    end
    cluster:start_storage(cluster.a1)
    cluster.a1:exec(stage.install)
    t.eq(read(router, token, 1), { 'new', 'a1' })
    resume()
    t.eq(call(router, token, 'callrw', 1, 'app.read', { 1 }), { 'new', 'a2' })
end)

t.test('a damaged token, and one for the other kind of id, get INVALID_TOKEN', function()
    local cluster = healthy()
    local token = write(cluster.router, nil, 1, 'value')
    local flipped = token:sub(1, 5) .. (token:sub(6, 6) == 'A' and 'B' or 'A') .. token:sub(7)
    for _, bad in ipairs({ '', 'token', token:sub(2), token .. 'A', flipped, '\0\255' }) do
        transfers.refused('INVALID_TOKEN', probe.call(cluster.router, 'session', bad))
    end
    t.throws('the token is a string', probe.call, cluster.router, 'session', 5)
    local _, err = cluster.router:exec(function(given)
        local named = vshard.router.new('named', {
            identification_mode = 'name_as_key',
            sharding = {},
            box_cfg_mode = 'manual',
        })
        local session, refusal = named:session(given)
        named:stop()
        return session, refusal
    end, token)
    t.contains(err.message, 'identification_mode')
end)

t.test('a session returns what a router does, and refuses options that it cannot keep', function()
    local found = healthy().router:exec(function()
        local session, opts, seen = vshard.router.static:session(), { timeout = 30 }, {}
        for _, name in ipairs({ 'callrw', 'callro' }) do
            for _, case in ipairs({
                { 'app.echo' },
                { 'app.echo', { false } },
                { 'app.echo', { box.NULL, 'why' } },
                { 'app.echo', { { a = { 1 } }, 2 } },
                { 'app.echo', box.tuple.new({ 7 }) },
                { 'error', { 'boom' } },
                { 'app.missing' },
                { 'app.echo', { print } },
                { 5 },
            }) do
                local function shown(result, err)
                    return { result, type(err) == 'table' and err.message or err }
                end
                table.insert(seen, {
                    shown(session[name](session, 1, case[1], case[2], opts)),
                    shown(vshard.router[name](1, case[1], case[2], opts)),
                })
            end
        end
        local function refusal(...)
            return select(2, pcall(...))
        end
        return {
            pairs = seen,
            async = refusal(session.callro, session, 1, 'app.echo', {}, { is_async = true }),
            dot = refusal(session.callro, 1, 'app.echo'),
            bucket = refusal(session.callro, session, 31, 'app.echo'),
        }
    end)
    for _, pair in ipairs(found.pairs) do
        t.eq(pair[1], pair[2])
    end
    t.contains(found.async, 'no options but timeout')
    t.contains(found.dot, 'Use session:callro')
    t.contains(found.bucket, 'out of range')
end)

for _, kind in ipairs({ 'upstream' }) do
    t.test(
        ('with %s storages a session reads from a master that has its writes'):format(kind),
        function()
            local kinds = { a1 = kind, a2 = kind, b1 = 'ours' }
            local cluster = stage.start({ replicasets = { 2, 1 }, kind = kinds })
            local router, bucket = cluster.router, probe.bucket(cluster.a1)
            local token = write(router, nil, bucket, 'first')
            t.eq(read(router, token, bucket), { 'first', 'a1' })
            transfers.must_send(cluster.a1, bucket, cluster.b)
            t.eq(read(router, token, bucket), { 'first', 'b1' })

            bucket = probe.bucket(cluster.a1)
            local resume = transfers.cut_off(cluster.a2)
            token = write(router, token, bucket, 'second')
            cluster:set_writable(cluster.a1, false)
            cluster:set_writable(cluster.a2, true)
            probe.wait_master(router, cluster.a2)
            t.contains(read(router, token, bucket, 0.5).message, 'lacks writes of this session')
            resume()
            t.eq(read(router, token, bucket), { 'second', 'a2' })
        end
    )
end
