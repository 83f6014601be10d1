-- Whatever a routed call does to a bucket that is being copied, the new owner has its writes.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local stage = require('applications.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

for _, engine in ipairs({ 'vinyl', 'mvcc' }) do
    t.test(engine .. ': writes before a rollback to a savepoint, and a yield, arrive', function()
        local cluster = stage.start(engine, stage.LARGE)
        cluster.a1:exec(function()
            function app.change_mind()
                box.begin()
                box.space.kv:update(1e6 + 1, { { '=', 3, 'updated' } })
                box.space.kv:delete(1e6 + 2)
                box.space.kv:insert({ 1e6, 1, 'inserted' })
                local savepoint = box.savepoint()
                box.space.kv:update(1e6 + 3, { { '=', 3, 'undone' } })
                box.rollback_to_savepoint(savepoint)
                app.is_waiting = true
                while not app.may_commit do
                    require('fiber').sleep(0.005)
                end
                box.commit()
                return true
            end
            -- So many changes are sent in a round of their own, before the lock.
            function app.change_many()
                for number = 101, 400 do
                    app.put(1e6 + number, 1, 'many')
                end
                return true
            end
        end)
        local called
        local sent = stage.during_copy(cluster, function()
            called = probe.background(function()
                return stage.call(cluster, 'app.change_mind')
            end)
            t.wait('the rollback', function()
                return stage.get(cluster.a1, 'is_waiting')
            end)
            stage.call(cluster, 'app.change_many')
        end)
        t.wait('a round of changes, or the lock', function()
            return stage.values(cluster.b1, { 400 })[1] == 'many'
                or transfers.holding(cluster.a1, 1)[1] ~= 'active'
        end)
        stage.set(cluster.a1, 'may_commit', true)
        called()
        sent()
        t.eq(stage.values(cluster.b1, { 0, 1, 2, 3 }), { 'inserted', 'updated', false, 'row' })
    end)
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(engine .. ': writes with the triggers switched off arrive', function()
        local cluster = stage.start(engine, stage.LARGE)
        cluster.a1:exec(function()
            function app.write_quietly()
                box.space.kv:run_triggers(false)
                box.space.kv:update(1e6 + 1, { { '=', 3, 'updated' } })
                box.space.kv:delete(1e6 + 2)
                box.space.kv:insert({ 1e6, 1, 'inserted' })
                box.space.kv:run_triggers(true)
                return true
            end
        end)
        stage.during_copy(cluster, function()
            stage.call(cluster, 'app.write_quietly')
        end)()
        t.eq(stage.values(cluster.b1, { 0, 1, 2, 3 }), { 'inserted', 'updated', false, 'row' })
    end)
end

t.test('deleting an absent key on vinyl, and then writing, crashes no source', function()
    local cluster = stage.start('vinyl', stage.LARGE)
    cluster.a1:exec(function()
        function app.delete_and_put(number)
            box.atomic(function()
                box.space.kv:delete(5e6 + number)
                app.put(1e6 + number, 1, 'written')
                require('fiber').sleep(number % 3 / 1000)
            end)
            return true
        end
    end)
    stage.during_copy(cluster, function()
        Cluster.each({ 0, 50, 100, 150, 200, 250, 300, 350 }, function(base)
            for number = base + 1, base + 50 do
                stage.call(cluster, 'app.delete_and_put', number)
            end
        end)
    end)()
    t.eq(stage.values(cluster.b1, { 1, 400, 401 }), { 'written', 'written', 'row' })
end)

for name, value in pairs({
    ['an unknown extension type'] = '\xd5\x63ab',
    ['140 levels'] = ('\x91'):rep(140) .. '\x01',
    ['NaN as a key of a map'] = '\x81\xcb\x7f\xf8\0\0\0\0\0\0\x01',
}) do
    t.test(('a row with %s moves, though it is updated during the copy'):format(name), function()
        local cluster = stage.start('memtx', stage.LARGE)
        -- The row [7, 1, count, value], which Lua could not encode.
        local function row(count)
            return '\x94\x07\x01' .. string.char(count) .. value
        end
        cluster.a1:exec(function(bytes)
            local ffi = require('ffi')
            pcall(ffi.cdef, 'int box_insert(uint32_t, const char *, const char *, void *);')
            local start = ffi.cast('const char *', bytes)
            assert(ffi.C.box_insert(box.space.kv.id, start, start + #bytes, nil) == 0)
            function app.raise()
                box.space.kv:update(7, { { '+', 3, 1 } })
                return true
            end
        end, row(0))
        stage.during_copy(cluster, function()
            stage.call(cluster, 'app.raise')
        end)()
        local arrived = cluster.b1:exec(function()
            return require('msgpack').encode(box.space.kv:get(7)):hex()
        end)
        t.eq(arrived, row(1):hex())
    end)
end

for _, name in ipairs({ 'a1', 'b1' }) do
    t.test(
        ('an unsharded space that comes and goes on %s disturbs no copy'):format(name),
        function()
            local cluster = stage.start('memtx', stage.LARGE)
            stage.during_copy(cluster, function()
                cluster[name]:exec(function()
                    local space = box.schema.space.create('scratch', { temporary = true })
                    space:create_index('pk')
                    space:insert({ 1 })
                    space:truncate()
                    space:drop()
                end)
            end)()
            t.eq(transfers.holding(cluster.b1, 1), { 'active', stage.LARGE })
        end
    )
end

t.test("a move puts no trigger on a user's space, at either end", function()
    local cluster = stage.start('memtx', stage.LARGE)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            local has_events, events = pcall(require, 'trigger')
            app.counts = {}
            local function count()
                local total = #box.space.kv:on_replace() + #box.space.kv:before_replace()
                for event, triggers in pairs(has_events and events.info() or {}) do
                    total = total + (event:find('^box%.space%.kv%.') and #triggers or 0)
                end
                app.counts[tostring(total)] = true
            end
            -- The user's own trigger looks at each write, and a fiber between them.
            box.space.kv:on_replace(count)
            require('fiber').create(function()
                while true do
                    count()
                    require('fiber').sleep(0.001)
                end
            end)
        end)
    end
    stage.during_copy(cluster, function()
        stage.call(cluster, 'app.put', 1e6 + 1, 1, 'written')
    end)()
    t.eq(transfers.wait_one_owner(cluster, 1, stage.LARGE), 'b')
    local counts = { stage.get(cluster.a1, 'counts'), stage.get(cluster.b1, 'counts') }
    t.eq(counts, { { ['1'] = true }, { ['1'] = true } })
end)
