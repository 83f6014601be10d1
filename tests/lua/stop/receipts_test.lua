-- Writes with `retry` or an idempotency key take effect once.

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local Cluster = require('harness.cluster')
local Gate = require('chaos.gate')
local crud_stage = require('compat.crud_stage')
local elected = require('harness.elected')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local IS_TARANTOOL_3 = not _TARANTOOL:find('^2%.')
local ADD = 'counters.add_transactionally'

local function needs_tarantool_3()
    if not IS_TARANTOOL_3 then
        t.skip('only Tarantool 3 lets a receipt join the transaction of any function')
    end
end

local function call(cluster, key, bucket, func, args)
    local options = { idempotency_key = key, retry = true, timeout = 30 }
    return probe.call(cluster.router, 'callrw', bucket, func, args or { bucket }, options)
end

local function refusal(name, result, err)
    t.eq({ result, err and err.name }, { nil, name }, err)
    return err
end

local function count_of(cluster, id)
    return probe.call(cluster.router, 'callrw', id, 'counters.get', { id }, probe.PATIENT)
end

local function receipts_on(node)
    return node:exec(function()
        local count = 0
        for _, name in ipairs({ '_vshard_receipts', '_vshard_receipts_vinyl' }) do
            count = count + (box.space[name] and box.space[name]:count() or 0)
        end
        return count
    end)
end

-- `app.scripted(id, ...)` takes the steps that it is given, and counts its runs.
local function teach(node)
    node:exec(function()
        local steps = { begin = box.begin, commit = box.commit, rollback = box.rollback }
        steps.add = _G.counters.add
        function steps.yield()
            require('fiber').sleep(0.01)
        end
        function steps.raise()
            error('on purpose')
        end
        app.runs = 0
        function app.scripted(id, ...)
            app.runs = app.runs + 1
            for _, step in ipairs({ ... }) do
                if step == 'fail' then
                    return nil, 'on purpose'
                end
                steps[step](step == 'add' and id or nil)
            end
            return app.runs
        end
        app.scripted_as_one = vshard.storage.transactional(app.scripted)
    end)
end

local function runs_on(node)
    return node:exec(function()
        return app.runs
    end)
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    local start = shared(function()
        local config = { rebalancer_mode = 'off' }
        local cluster = Cluster.start({ replicasets = { 2, 1 }, engine = engine, config = config })
        Cluster.each(cluster.storages, teach)
        return cluster
    end)
    local function test(name, job)
        t.test(('on %s, %s'):format(engine, name), function()
            job(start())
        end)
    end

    test(
        'the first receipt brings hidden spaces, which take no id of the application',
        function(cluster)
            local function look(name)
                return cluster.a1:exec(function(new)
                    local sharded = {}
                    for _, space in pairs(vshard.storage.sharded_spaces()) do
                        table.insert(sharded, space.name)
                    end
                    local id = box.schema.space.create(new).id
                    return {
                        id = id,
                        sharded = sharded,
                        has_any = box.space._vshard_receipts ~= nil,
                    }
                end, name)
            end
            t.ok(probe.call(cluster.router, 'callrw', 1, ADD, { 1 }, probe.PATIENT))
            local before = look('before')
            t.eq(before.has_any, false)
            t.eq(call(cluster, nil, 1, ADD), 2)
            t.eq(look('after'), { id = before.id + 1, sharded = { 'kv' }, has_any = true })
        end
    )

    test('a key holds across routers, a move, a new master and a restart', function(cluster)
        t.eq(call(cluster, 'first', 2, ADD), 1)
        t.eq(call(cluster, 'second', 2, ADD), 2)
        local other = { router = cluster:add_router('other') }
        t.eq(call(other, 'first', 2, ADD), 1)
        cluster:switch(cluster.a2)
        t.eq(call(other, 'first', 2, ADD), 1)
        cluster:switch(cluster.a1)
        transfers.must_send(cluster.a1, 2, cluster.b)
        cluster.b1:call('box.snapshot')
        cluster.b1:kill()
        cluster:start_storage(cluster.b1, true)
        t.eq({ call(cluster, 'first', 2, ADD), (call(cluster, 'second', 2, ADD)) }, { 1, 2 })
        t.eq(count_of(cluster, 2), 2)
    end)

    test('a key with another function or other arguments is an error', function(cluster)
        local args = { 3, { a = 1, b = 2, c = 3 } }
        t.eq(call(cluster, 'key', 3, ADD, args), 1)
        t.eq(call(cluster, 'key', 3, ADD, args), 1)
        refusal('KEY_IS_REUSED', call(cluster, 'key', 3, ADD, { 3, { a = 1, b = 2, c = 4 } }))
        refusal('KEY_IS_REUSED', call(cluster, 'key', 3, 'app.scripted_as_one', args))
        t.eq(count_of(cluster, 3), 1)
    end)

    -- The steps, how often two calls run the function, what they add, and whether they fail.
    local function check_scripts(cluster, func, scripts)
        for steps, expected in pairs(scripts) do
            local runs, count = runs_on(cluster.a1), count_of(cluster, 4)
            local args = { 4, unpack(steps:split(' ')) }
            local first = { call(cluster, func .. steps, 4, func, args) }
            local second = { call(cluster, func .. steps, 4, func, args) }
            runs, count = runs_on(cluster.a1) - runs, count_of(cluster, 4) - count
            t.eq({ runs, count, first[2] ~= nil }, expected, { steps, first })
            if runs == 1 then
                t.eq(t.show(second[1]), t.show(first[1]), steps)
                t.eq(
                    type(second[2]) == 'table' and second[2].message or second[2],
                    type(first[2]) == 'table' and first[2].message or first[2],
                    steps
                )
            end
        end
    end

    test('a transactional function commits with its result, or leaves nothing', function(cluster)
        check_scripts(cluster, 'app.scripted_as_one', {
            ['add add'] = { 1, 2, false },
            ['add raise'] = { 2, 0, true },
            ['add fail'] = { 2, 0, true },
        })
    end)

    test('any function may commit, roll back, yield and raise', function(cluster)
        needs_tarantool_3()
        check_scripts(cluster, 'app.scripted', {
            ['add'] = { 1, 1, false },
            ['begin add add commit'] = { 1, 2, false },
            ['yield add yield begin add commit yield'] = { 1, 2, false },
            ['begin add rollback'] = { 2, 0, false },
            ['begin add rollback add'] = { 1, 1, false },
            ['begin add raise'] = { 2, 0, true },
            ['begin add'] = { 2, 0, true },
            ['add raise'] = { 1, 1, true },
            ['add fail'] = { 1, 1, true },
            ['fail'] = { 2, 0, true },
        })
    end)

    test('sessions and batches take both options', function(cluster)
        local results = cluster.router:exec(function(func)
            local session, options =
                vshard.router.session(), { idempotency_key = 'k', timeout = 30 }
            local list, retry =
                { { 5, func, { 5 } }, { 5, func, { 5 } }, { 29, func, { 29 } } },
                { retry = true, timeout = 30 }
            return {
                session:callrw(6, func, { 6 }, options),
                session:callrw(6, func, { 6 }, options),
                session:callrw(6, func, { 6 }, retry),
                session:callre(6, 'counters.get', { 6 }, retry),
                (vshard.router.callrw_many(list, options)),
                (vshard.router.callrw_many(list, options)),
                (vshard.router.callrw_many(list, retry)),
            }
        end, ADD)
        t.eq(results, { 1, 1, 2, 2, { 1, 2, 1 }, { 1, 2, 1 }, { 3, 4, 2 } })
    end)

    test('a result that is too large reaches its first caller, and no repeat', function(cluster)
        cluster.a1:exec(function()
            app.large = vshard.storage.transactional(function(id)
                return ('x'):rep(70000 + _G.counters.add(id))
            end)
        end)
        t.eq(#call(cluster, 'large', 7, 'app.large'), 70001)
        refusal('RESULT_UNKNOWN', call(cluster, 'large', 7, 'app.large'))
    end)

    test('an expired receipt is deleted, and a late attempt is refused', function(cluster)
        t.eq(call(cluster, 'old', 8, ADD), 1)
        local count = receipts_on(cluster.a1)
        cluster.a1:exec(function()
            for _, name in ipairs({ '_vshard_receipts', '_vshard_receipts_vinyl' }) do
                for _, row in ipairs(box.space[name] and box.space[name]:select(8) or {}) do
                    assert(math.abs(row.expires_at - os.time() - 610) < 30, row.expires_at)
                    box.space[name]:update({ 8, row.key }, { { '=', 3, os.time() - 5 } })
                end
            end
        end)
        t.wait('the receipt to go', function()
            return receipts_on(cluster.a2) < count
        end)
        local ok, err = cluster.a1:exec(function(func)
            local late = { 'late', os.time() - 11, 0, func, { 8 } }
            return vshard.storage.call(8, 'write', 'vshard.storage._once', late)
        end, ADD)
        t.eq({ ok, err.name, count_of(cluster, 8) }, { false, 'RETRY_REFUSED', 1 })
        t.eq(call(cluster, 'old', 8, ADD), 2)
    end)
end

t.test('a write whose answer is lost is sent again, and does not run again', function()
    local cluster, address = Cluster.start({ replicasets = { 1 } }), Cluster.free_address()
    local gate = Gate.open(address, cluster.a1.address)
    cluster.a1.config.uri = Cluster.uri(address)
    cluster:apply({ cluster.router })
    cluster.a1:exec(function()
        app.marked = vshard.storage.transactional(function(id)
            return 'the answer ' .. _G.counters.add(id)
        end)
    end)
    local function lose_next_answer()
        gate:watch_for('the answer', function()
            gate:watch_for()
            gate:reset()
        end)
    end
    lose_next_answer()
    t.eq(call(cluster, nil, 1, 'app.marked'), 'the answer 1')
    lose_next_answer()
    local list, options =
        { { 1, 'app.marked', { 1 } }, { 1, 'app.marked', { 1 } } }, { retry = true, timeout = 30 }
    t.eq(
        cluster.router:call('vshard.router.callrw_many', list, options),
        { 'the answer 2', 'the answer 3' }
    )
    t.eq({ gate.marker, count_of(cluster, 1) }, { nil, 3 })
    lose_next_answer()
    t.eq(probe.call(cluster.router, 'callrw', 1, 'app.marked', { 1 }, probe.PATIENT), nil)

    -- With no later attempt, the caller must not take the write for one that has not run.
    gate:watch_for('the answer', function()
        gate:close()
    end)
    options.timeout = 1
    refusal(
        'OUTCOME_UNKNOWN',
        probe.call(cluster.router, 'callrw', 1, 'app.marked', { 1 }, options)
    )

    for text, bad in pairs({
        ['1 to 256 bytes'] = { idempotency_key = ('k'):rep(257) },
        ['is a string'] = { idempotency_key = 7 },
        ['true or false'] = { retry = 3 },
    }) do
        t.throws(text, probe.call, cluster.router, 'callrw', 1, ADD, { 1 }, bad)
    end
    t.eq(
        cluster.router:exec(function(func)
            local replicaset, retry = vshard.router.route(1), { retry = true, timeout = 1 }
            local async = { retry = true, is_async = true }
            return {
                select(2, vshard.router.callrw(1, func, { 1 }, async)).message:match(
                    'an async call'
                ),
                select(2, vshard.router.map_callrw(func, { 1 }, retry)).message:match(
                    'needs a bucket'
                ),
                (tostring((select(2, replicaset:callrw(func, { 1 }, retry)))):match(
                    'needs a bucket'
                )),
            }
        end, ADD),
        { 'an async call', 'needs a bucket', 'needs a bucket' }
    )
    if not IS_TARANTOOL_3 then
        cluster.a1.config.uri = Cluster.uri(cluster.a1.address)
        cluster:apply({ cluster.router })
        refusal('RETRY_REFUSED', call(cluster, nil, 2, 'counters.add'))
        t.eq(count_of(cluster, 2), 0)
    end
end)

for _, kind in ipairs({ 'upstream', 'previous' }) do
    t.test(
        ('the %s release runs no such call, and gets no bucket with receipts'):format(kind),
        function()
            local config = { rebalancer_mode = 'off' }
            local cluster =
                Cluster.start({ replicasets = { 1, 1 }, kind = { b1 = kind }, config = config })
            refusal('RETRY_REFUSED', call(cluster, nil, 30, 'counters.add'))
            local _, errors = cluster.router:call(
                'vshard.router.callrw_many',
                { { 30, 'counters.add', { 30 } } },
                { retry = true, timeout = 30 }
            )
            t.eq({ errors[1].name, count_of(cluster, 30) }, { 'RETRY_REFUSED', 0 })
            t.eq(call(cluster, 'key', 1, ADD), 1)
            transfers.refused('has receipts', transfers.send(cluster.a1, 1, cluster.b))
            transfers.must_send(cluster.a1, 2, cluster.b)
            cluster.a1:exec(function()
                box.space._vshard_receipts:update({ 1, 'k:key' }, { { '=', 3, 0 } })
            end)
            t.wait('the bucket to leave', function()
                return transfers.send(cluster.a1, 1, cluster.b)
            end)
            t.eq(count_of(cluster, 1), 1)
        end
    )
end

for _, variant in ipairs({ 'memtx', 'vinyl', 'mvcc' }) do
    for _, func in ipairs({ 'app.scripted', 'app.scripted_as_one' }) do
        local name = 'on %s, two repeats of %s during a stalled quorum run once, and wait for it'
        t.test(name:format(variant, func), function()
            needs_tarantool_3()
            local cluster = elected.start({
                engine = variant == 'vinyl' and variant or nil,
                config = {
                    memtx_use_mvcc_engine = variant == 'mvcc',
                    election_fencing_mode = 'off',
                    replication_synchro_timeout = 3600,
                },
            })
            teach(cluster.a1)
            t.eq(call(cluster, nil, 2, ADD), 1)
            t.ok(cluster.a1:exec(function()
                return box.space._vshard_receipts.is_sync
            end))
            cluster.a2:freeze()
            cluster.a3:freeze()
            local answers, waits = {}, {}
            for i = 1, 3 do
                waits[i] = probe.background(function()
                    answers[i] = { call(cluster, 'key', 1, func, { 1, 'add' }) }
                end)
            end
            t.wait('all three to arrive', function()
                return cluster.a1:call('vshard.storage.buckets_info', 1)[1].ref_rw == 3
            end)
            t.eq({ answers, runs_on(cluster.a1) }, { {}, 1 })
            cluster.a2:thaw()
            cluster.a3:thaw()
            for i = 1, 3 do
                waits[i]()
                t.eq(answers[i], { 1 })
            end
            t.eq({ runs_on(cluster.a1), count_of(cluster, 1) }, { 1, 1 })
        end)
    end

    t.test(
        ('on %s, a commit that outlasts its timeout takes effect once'):format(variant),
        function()
            needs_tarantool_3()
            local cluster = elected.start({
                engine = variant == 'vinyl' and variant or nil,
                config = {
                    memtx_use_mvcc_engine = variant == 'mvcc',
                    election_fencing_mode = 'off',
                },
            })
            t.eq(call(cluster, nil, 2, ADD), 1)
            cluster.a1:call('box.cfg', { replication_synchro_timeout = 0.1 })
            cluster.a2:freeze()
            cluster.a3:freeze()
            local answer = probe.background(function()
                return call(cluster, nil, 1, ADD)
            end)
            t.wait('a few attempts', function()
                return cluster.router:exec(function()
                    return select(2, next(vshard.router.static.cluster.replicasets)).stats.retries
                        >= 3
                end)
            end)
            cluster.a2:thaw()
            cluster.a3:thaw()
            t.eq({ answer() }, { 1 })
            t.eq(count_of(cluster, 1), 1)
        end
    )
end

t.test('a call is refused while a replica runs the previous release', function()
    local cluster = Cluster.start({ replicasets = { 2 }, kind = { a2 = 'previous' } })
    t.wait('the master to hear from its replica', function()
        return cluster.a1:exec(function(id)
            return require('vshard.storage.state').replicaset.instances[id].view.is_connected
        end, cluster.a2.id)
    end)
    t.contains(refusal('RETRY_REFUSED', call(cluster, 'key', 1, ADD)).message, cluster.a2.id)
    cluster.a2:kill()
    refusal('RETRY_REFUSED', call(cluster, 'key', 1, ADD))
    t.eq(count_of(cluster, 1), 0)
end)

t.test('the repeat of a batch does not run a failed call after its successor', function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    cluster.a1:exec(function()
        app.double = vshard.storage.transactional(function(id)
            if _G.counters.get(id) == 0 then
                return nil, 'there is nothing to add to'
            end
            return _G.counters.add(id)
        end)
    end)
    for _ = 1, 2 do
        local results, errors = cluster.router:call(
            'vshard.router.callrw_many',
            { { 1, 'app.double', { 1 } }, { 1, ADD, { 1 } } },
            { idempotency_key = 'key', timeout = 30 }
        )
        t.eq(
            { errors[1].message, results[2], count_of(cluster, 1) },
            { 'there is nothing to add to', 1, 1 }
        )
    end
end)

t.test('a receipt joins the first lasting write, in a space of any age and engine', function()
    needs_tarantool_3()
    local cluster = Cluster.start({ replicasets = { 1 } })
    t.eq(call(cluster, nil, 1, ADD), 1)
    cluster.a1:exec(function()
        box.schema.space.create('audit', { engine = 'vinyl' }):create_index('pk')
        box.schema.space.create('notes', { temporary = true }):create_index('pk')
        box.schema.sequence.create('ids')
        function app.audit(id)
            box.space.notes:replace({ id })
            assert(box.sequence.ids:next() > 1, 'not the first time')
            return box.space.audit:insert({ id })[1]
        end
    end)
    t.contains(select(2, call(cluster, 'key', 2, 'app.audit')).message, 'not the first time')
    t.eq({ call(cluster, 'key', 2, 'app.audit'), (call(cluster, 'key', 2, 'app.audit')) }, { 2, 2 })
end)

t.test('the timeout of a commit is not kept as the result of a function that caught it', function()
    needs_tarantool_3()
    local cluster = elected.start({ config = { election_fencing_mode = 'off' } })
    t.eq(call(cluster, nil, 2, ADD), 1)
    cluster.a1:exec(function()
        require('compat').replication_synchro_timeout = 'new'
        box.cfg({ txn_synchro_timeout = 0.2 })
        function app.careful(id)
            local ok, result = pcall(box.atomic, _G.counters.add, id)
            app.has_returned = true
            return ok and result or nil, not ok and tostring(result) or nil
        end
    end)
    cluster.a2:freeze()
    cluster.a3:freeze()
    local answer = probe.background(function()
        return call(cluster, 'key', 1, 'app.careful')
    end)
    t.wait('the commit to time out', function()
        return cluster.a1:exec(function()
            return app.has_returned and box.cfg({ txn_synchro_timeout = 30 }) == nil
        end)
    end)
    cluster.a2:thaw()
    cluster.a3:thaw()
    refusal('RESULT_UNKNOWN', answer())
    t.eq(count_of(cluster, 1), 1)
end)

t.test('a write that waits on a frozen leader goes to the next one', function()
    local cluster =
        elected.start({ config = { replication_timeout = 0.25, failover_ping_timeout = 100 } })
    t.eq(call(cluster, nil, 1, ADD), 1)
    cluster.a1:freeze()
    t.eq(call(cluster, nil, 1, ADD), 2)
    cluster.a1:thaw()
    elected.settle(cluster.a)
    t.eq(count_of(cluster, 1), 2)
end)

t.test('an attempt that outlasts two changes of master commits nothing', function()
    needs_tarantool_3()
    local cluster = Cluster.start({ replicasets = { 2 } })
    for _, node in ipairs(cluster.a) do
        node:exec(function(is_held)
            app.gate = require('fiber').channel()
            function app.held(id)
                app.has_begun = true
                return (not is_held or app.gate:get()) and _G.counters.add(id)
            end
        end, node == cluster.a1)
    end
    local answer = probe.background(function()
        return call(cluster, nil, 1, 'app.held')
    end)
    t.wait('the first attempt', function()
        return cluster.a1:exec(function()
            return app.has_begun
        end)
    end)
    cluster:switch(cluster.a2)
    t.eq(answer(), 1)
    cluster.a2:exec(function()
        box.space._vshard_receipts:truncate()
    end)
    cluster:switch(cluster.a1)
    probe.wait_master(cluster.router, cluster.a1)
    cluster.a1:exec(function()
        app.gate:put(true)
    end)
    t.wait('the attempt to end', function()
        return not cluster.a1:call('vshard.storage.buckets_info', 1)[1].ref_rw
    end)
    t.eq(count_of(cluster, 1), 1)
end)

t.test('after a crash between its commit and its return, a function does not run again', function()
    needs_tarantool_3()
    local cluster = elected.start()
    cluster.a1:exec(function()
        function app.linger(id)
            _G.counters.add(id)
            app.has_committed = true
            require('fiber').sleep(1000)
        end
    end)
    local answer = probe.background(function()
        return call(cluster, nil, 1, 'app.linger')
    end)
    t.wait('the commit', function()
        return cluster.a1:exec(function()
            return app.has_committed
        end)
    end)
    cluster.a1:kill()
    refusal('RESULT_UNKNOWN', answer())
    t.eq(count_of(cluster, 1), 1)
end)

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(
        ("on %s, crud_retry gives a receipt to each of crud's writes of one row"):format(engine),
        function()
            local options = { replicasets = { 1 }, engine = engine, config = { crud_retry = true } }
            local cluster = crud_stage.start(options)
            local function must(...)
                return crud_stage.must(cluster.router, ...)
            end
            t.eq(must('insert', { 1, 1, 10 }, {}), { { 1, 1, 10 } })
            t.contains(
                select(2, crud_stage.try(cluster.router, 'insert', { 1, 1, 10 }, {})),
                'Duplicate'
            )
            t.eq(must('update', 1, { { '+', 3, 1 } }, { bucket_id = 1 }), { { 1, 1, 11 } })
            must('upsert', { 1, 1, 0 }, { { '+', 3, 1 } }, {})
            t.eq(must('get', 1, { bucket_id = 1 }), { { 1, 1, 12 } })
            t.eq(must('replace', { 1, 1, 5 }, {}), { { 1, 1, 5 } })
            must('delete', 1, { bucket_id = 1 })
            t.eq({ crud_stage.ids(cluster.a1), receipts_on(cluster.a1) }, { {}, 6 })
            local listed = cluster.router:exec(function()
                return assert(require('crud').schema(nil, { timeout = 30 }))
            end)
            t.eq({ listed.kv ~= nil, listed._vshard_receipts }, { true })
        end
    )
end
