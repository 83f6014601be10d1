-- A transfer learns of changes from Tarantool's log, whatever becomes of its files.

local Cluster = require('harness.cluster')
local t = require('harness.test')
local transfers = require('harness.transfers')

local ROWS = 3000

local function start(options)
    options = options or {}
    options.replicasets, options.config = { 1, 1 }, options.config or {}
    options.config.rebalancer_mode = 'off'
    local cluster = Cluster.start(options)
    transfers.fill(cluster.a1, 1, options.rows or ROWS)
    return cluster
end

local function on_both(cluster, job, ...)
    cluster.a1:exec(job, ...)
    cluster.b1:exec(job, ...)
end

local function rows_of(node, space)
    return node:exec(function(name)
        return box.space[name].index.bucket_id:pairs(1):map(box.tuple.totable):totable()
    end, space or 'kv')
end

-- Runs `job` at the source in the middle of a transfer, which must then deliver its rows exactly.
local function arrives(cluster, space, job)
    local finish =
        transfers.pause(cluster, { transfer_settle = true, transfer_rows = space ~= nil })
    cluster.a1:exec(job)
    local expected = rows_of(cluster.a1, space)
    t.eq({ finish() }, { true })
    t.eq(rows_of(cluster.b1, space), expected)
    transfers.wait_holding(cluster.a1, 1, 'absent', 0)
    t.eq(cluster.a1:call('vshard.storage.late_writes'), {})
end

t.test('a copy follows the log through snapshots, new files and their collection', function()
    local cluster = start({ config = { checkpoint_count = 1, wal_max_size = 4096 } })
    arrives(cluster, nil, function()
        local fio = require('fio')
        local first = fio.glob('*.xlog')[1]
        for round = 1, 3 do
            for i = 1, 200 do
                app.put(1e6 + round * 200 + i, 1, round)
            end
            -- The reader must get its turn before the files go, as it does on any real storage.
            require('fiber').sleep(0.3)
            box.snapshot()
        end
        while fio.path.exists(first) do
            require('fiber').sleep(0.01)
        end
    end)
end)

for name, harm in pairs({
    ['a file of the log is missing'] = {
        'is not in the files',
        function(path)
            assert(os.remove(path))
        end,
    },
    ['a block of the log is damaged'] = {
        'is damaged',
        function(path)
            local file = assert(io.open(path, 'r+b'))
            file:seek('set', file:read('*a'):find('unseen') - 1)
            file:write('UNSEEN')
            file:close()
        end,
    },
}) do
    t.test(('when %s, the transfer is given up and says why'):format(name), function()
        local cluster = start()
        local finish = transfers.pause(cluster, { transfer_settle = true })
        cluster.a1:exec(function(code)
            -- The reader finds nothing new for as long as the position stands still.
            local host = require('vshard.storage.host')()
            local position, frozen = host.log_position, host.log_position()
            function host.log_position()
                return frozen
            end
            require('fiber').sleep(0.2)
            box.snapshot()
            app.put(1e6 + 1, 1, 'unseen')
            local files = require('fio').glob('*.xlog')
            box.snapshot()
            app.put(1e6 + 2, 1, 'later')
            loadstring(code:fromhex())(files[#files])
            host.log_position = position
        end, string.dump(harm[2]):hex())
        local sent, err = finish()
        transfers.refused('the log does not tell which rows have changed', sent, err)
        t.contains(err.message, harm[1])
        t.eq(transfers.wait_one_owner(cluster, 1, ROWS), 'a')
        transfers.must_send(cluster.a1, 1, cluster.b)
        t.eq(cluster.b1:call('app.get', 1e6 + 1), 'unseen')
    end)
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(engine .. ': writes by any spelling of any unique key arrive', function()
        local cluster = start({ engine = engine })
        on_both(cluster, function(kind)
            local space = box.schema.space.create('people', { engine = kind })
            local name = { 1, 'string', path = 'name', collation = 'unicode_ci' }
            space:create_index('pk', { parts = { name } })
            space:create_index('bucket_id', { parts = { 2, 'unsigned' }, unique = false })
            space:create_index('badge', { parts = { 3, 'unsigned' } })
        end, engine)
        cluster.a1:exec(function()
            for badge, name in ipairs({ 'ada', 'bob', 'cy', 'di', 'ed', 'flo' }) do
                box.space.people:insert({ { name = name }, 1, badge })
            end
        end)
        local finish = transfers.pause(cluster, { transfer_settle = true })
        cluster.a1:exec(function()
            local people = box.space.people
            people:delete('ADA')
            people:update('BOB', { { '=', 4, 'updated' } })
            people.index.badge:delete(3)
            people.index.badge:update(4, { { '=', 3, 3 } })
            -- Two rows swap their unique values.
            people:update('ed', { { '=', 3, 50 } })
            people:replace({ { name = 'FLO' }, 1, 5 })
            people:upsert({ { name = 'ed' }, 1, 0 }, { { '=', 3, 6 } })
        end)
        local expected = rows_of(cluster.a1, 'people')
        t.eq({ finish() }, { true })
        t.eq(#expected, 4)
        t.eq(rows_of(cluster.b1, 'people'), expected)
    end)
end

t.test('a temporary space is read a second time before the seal', function()
    local cluster = start({ rows = 0 })
    on_both(cluster, function()
        local space = box.schema.space.create('cache', { temporary = true })
        space:create_index('pk')
        space:create_index('bucket_id', { parts = { 2, 'unsigned' }, unique = false })
    end)
    cluster.a1:exec(function()
        for id = 1, 5 do
            box.space.cache:insert({ id, 1 })
        end
    end)
    arrives(cluster, 'cache', function()
        box.space.cache:delete(1)
        box.space.cache:replace({ 2, 1, 'changed' })
        box.space.cache:insert({ 6, 1 })
    end)
end)

t.test('with no log at all, changes during the copy arrive', function()
    arrives(start({ config = { wal_mode = 'none' } }), nil, function()
        box.space.kv:delete(1e6 + 1)
        app.put(1e6 + 2, 1, 'changed')
        app.put(7, 1, 'new')
    end)
end)

t.test("what a job does to an arriving bucket gives way to the source's rows", function()
    local cluster = start()
    local finish = transfers.pause(cluster, { transfer_settle = true })
    cluster.b1:exec(function()
        box.space.kv:delete(1e6 + 1)
        app.put(1e6 + 2, 1, 'changed')
        app.put(7, 1, 'new')
    end)
    local expected = rows_of(cluster.a1)
    t.eq({ finish() }, { true })
    t.eq(rows_of(cluster.b1), expected)
end)

t.test('a job that never stops updating the bucket, at both sides, does not keep it', function()
    local cluster = start()
    on_both(cluster, function()
        require('fiber').create(function()
            while true do
                box.space.kv:update(1e6 + 1, { { '=', 3, require('clock').time() } })
                require('fiber').yield()
            end
        end)
    end)
    t.eq({ transfers.send(cluster.a1, 1, cluster.b) }, { true })
    t.eq(transfers.wait_one_owner(cluster, 1, ROWS), 'b')
end)
