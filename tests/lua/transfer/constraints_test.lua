-- Foreign keys, constraints, defaults and triggers: a bucket moves exactly, or stays and says why.

local Cluster = require('harness.cluster')
local schemas = require('harness.schemas')
local t = require('harness.test')
local transfers = require('harness.transfers')

-- Makes spaces of `{id, bucket_id, parent}`, in this order, from pairs of a name and the space
-- that `parent` refers to. The keys take each of the forms that Tarantool has, in turn.
local function create_linked(engine, links)
    local function format(key)
        return {
            { 'id', 'unsigned' },
            { 'bucket_id', 'unsigned' },
            { 'parent', 'unsigned', is_nullable = true, foreign_key = key },
        }
    end
    for _, link in ipairs(links) do
        local space = app.space(link[1], { engine = engine, format = format() })
        space:create_index('parent', { parts = { 'parent' }, unique = false })
    end
    for i, link in ipairs(links) do
        local space, target = box.space[link[1]], link[2] ~= link[1] and link[2] or nil
        if link[2] and i % 2 == 1 then
            space:format(format({ space = target, field = i == 1 and 'id' or 1 }))
        elseif link[2] then
            local field = i == 2 and { parent = 'id' } or { [3] = 1 }
            space:alter({ foreign_key = { space = target, field = field } })
        end
    end
end

local function start_linked(engine, links)
    schemas.needs_tarantool(2, 11, 'foreign keys')
    return schemas.start(create_linked, engine, links)
end

-- Each row refers to the one before it, in the space before it. The ids go up and down, so that
-- neither direction of an index is an order in which the rows can be written.
local function fill_chain(bucket, names, length)
    local parent = box.NULL
    box.begin()
    for i = 1, length do
        local id = 1e6 + (i % 2 == 0 and i or -i)
        box.space[names[(i - 1) % #names + 1]]:insert({ id, bucket, parent })
        parent = id
    end
    box.commit()
end

local function assert_rejected(err, bucket, space, reason)
    t.eq({ err.name, err.bucket_id, err.space }, { 'BUCKET_RECV_DATA_ERROR', bucket, space })
    t.contains(err.message, reason)
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    local function test(sentence, fn)
        t.test(('%s (%s)'):format(sentence, engine), fn)
    end

    test('rows that refer to rows of their own space move, and are deleted', function()
        local cluster, bucket = start_linked(engine, { { 'tree', 'tree' }, { 'list', 'list' } })
        cluster.a1:exec(fill_chain, bucket, { 'tree' }, 2500)
        cluster.a1:exec(fill_chain, bucket, { 'list' }, 10)
        schemas.moves(cluster, bucket)
    end)

    test('rows move though their foreign keys go against the order of the spaces', function()
        local links = { { 'line', 'order' }, { 'order', 'customer' }, { 'customer' } }
        local cluster, bucket = start_linked(engine, links)
        cluster.a1:exec(fill_chain, bucket, { 'customer', 'order', 'line' }, 3)
        schemas.moves(cluster, bucket)
    end)

    test('a foreign key that is added later changes the order of the spaces', function()
        local cluster, bucket = start_linked(engine, { { 'line' }, { 'order' } })
        for _, master in ipairs({ cluster.a1, cluster.b1 }) do
            master:exec(function()
                assert(vshard.storage.sharded_spaces()[box.space.line.id])
                box.space.line:alter({
                    foreign_key = { space = 'order', field = { parent = 'id' } },
                })
            end)
        end
        cluster.a1:exec(fill_chain, bucket, { 'order', 'line' }, 2)
        schemas.moves(cluster, bucket)
    end)

    test('rows move though their spaces refer to each other in a circle', function()
        local links = { { 'w', 'z' }, { 'x', 'w' }, { 'y', 'x' }, { 'z', 'y' } }
        local cluster, bucket = start_linked(engine, links)
        cluster.a1:exec(fill_chain, bucket, { 'y', 'z', 'w', 'x' }, 30)
        schemas.moves(cluster, bucket)
    end)

    test('rows that refer to each other in a circle stay', function()
        local cluster, bucket = start_linked(engine, { { 'ring', 'ring' } })
        cluster.a1:exec(fill_chain, bucket, { 'ring' }, 2)
        cluster.a1:exec(function()
            box.space.ring:update(1e6 - 1, { { '=', 'parent', 1e6 + 2 } })
        end)
        assert_rejected(schemas.stays(cluster, bucket), bucket, 'ring', 'Foreign key')
    end)

    test('a bucket that a foreign key keeps from being deleted is in the status, once', function()
        local cluster, bucket = start_linked(engine, { { 'parent' }, { 'child', 'parent' } })
        local other = schemas.fresh_bucket()
        cluster.a1:exec(function(id, other_id)
            box.space.parent:insert({ 1, id })
            box.space.child:insert({ 1, other_id, 1 })
        end, bucket, other)
        assert_rejected(schemas.stays(cluster, other), other, 'child', 'Foreign key')
        t.ok(schemas.send(cluster, bucket))
        local text = ('space parent keeps rows of bucket %d: Foreign key'):format(bucket)
        local messages = schemas.wait_alert(cluster, cluster.a1, 'BUCKET_GC_ERROR', text)
        for _, message in ipairs(messages) do
            t.eq(select(2, message:gsub('cannot', '')), 1, message)
        end
        t.ok(schemas.send(cluster, other))
        t.eq(transfers.wait_one_owner(cluster, bucket, 0), 'b')
        t.eq(schemas.contents(cluster.a1), {})
    end)

    local function start_plain()
        local cluster, bucket = schemas.start(function(options)
            app.space('total', options)
            app.space('item', options)
        end, { engine = engine })
        cluster.a1:exec(function(id)
            box.space.total:insert({ 1, id, 3 })
            for i = 1, 3 do
                box.space.item:insert({ i, id, i < 3 and 'set' or nil })
            end
        end, bucket)
        return cluster, bucket
    end

    for _, case in ipairs({
        {
            'a field default fills a row in',
            since = { 3, 0, 'field defaults' },
            says = 'a field default changed it',
            harm = function()
                local third = { 'note', 'string', is_nullable = true, default = 'none' }
                box.space.item:format({ { 'id', 'unsigned' }, { 'bucket_id', 'unsigned' }, third })
            end,
        },
        {
            'a constraint refuses a row',
            since = { 2, 11, 'constraints' },
            says = 'is_small',
            harm = function()
                box.schema.func.create('is_small', {
                    body = 'function(row) return row[1] < 3 end',
                    is_deterministic = true,
                    if_not_exists = true,
                })
                box.space.item:alter({ constraint = 'is_small' })
            end,
        },
        {
            'a trigger changes a row before it is stored',
            says = 'changed it',
            harm = function()
                box.space.item:before_replace(function(_, new)
                    return new and new[1] == 2 and new:update({ { '=', 3, 'SET' } }) or new
                end)
            end,
        },
        {
            'a trigger drops a row',
            says = 'dropped it',
            harm = function()
                box.space.item:before_replace(function(old, new)
                    if new and new[1] == 2 then
                        return old
                    end
                end)
            end,
        },
        {
            'a trigger changes a row that has arrived in another space',
            harm = function()
                box.space.item:on_replace(function(_, new)
                    box.space.total:update(1, { { '+', 3, new and 1 or -1 } })
                end)
            end,
        },
        {
            "a trigger that was set by the space's name changes a row that has arrived",
            since = { 3, 1, 'the module trigger' },
            harm = function()
                local trigger, event = require('trigger'), 'box.space.item.on_replace'
                trigger.set(event, 'once', function()
                    trigger.del(event, 'once')
                    box.space.item:update(1, { { '=', 3, 'SET' } })
                end)
            end,
        },
    }) do
        local outcome = case.says and 'stays' or 'arrives as it was'
        test(('a bucket %s if at the destination %s'):format(outcome, case[1]), function()
            if case.since then
                schemas.needs_tarantool(unpack(case.since))
            end
            local cluster, bucket = start_plain()
            cluster.b1:exec(case.harm)
            if not case.says then
                return schemas.moves(cluster, bucket)
            end
            assert_rejected(schemas.stays(cluster, bucket), bucket, case.space or 'item', case.says)
        end)
    end

    test('triggers that leave the rows as they are let a bucket move, and run once', function()
        local cluster, bucket = start_plain()
        for _, node in ipairs(cluster.storages) do
            node:exec(function()
                app.fired = 0
                box.space.item:before_replace(function(_, new)
                    return new and box.tuple.new(new:totable())
                end)
                box.space.item:on_replace(function()
                    app.fired = app.fired + 1
                    box.space.total:update(1, { { '=', 3, 3 } })
                end)
            end)
        end
        schemas.moves(cluster, bucket)
        for _, node in ipairs(cluster.storages) do
            local counts = node:exec(function()
                return { app.fired, #box.space.item:on_replace(), #box.space.total:on_replace() }
            end)
            t.eq(counts, { 3, 1, 0 })
        end
    end)

    test('a bucket whose rows a trigger keeps is not forgotten, and is in the status', function()
        if engine == 'vinyl' then
            schemas.needs_tarantool(2, 8, 'vinyl transactions that may begin by changing nothing')
        end
        local cluster, bucket = start_plain()
        cluster.a1:exec(function()
            app.keep = box.space.item:before_replace(function(old)
                return old
            end)
        end)
        t.ok(schemas.send(cluster, bucket))
        schemas.wait_alert(cluster, cluster.a1, 'BUCKET_GC_ERROR', 'space item keeps rows')
        cluster.a1:exec(function()
            box.space.item:before_replace(nil, app.keep)
        end)
        t.eq(transfers.wait_one_owner(cluster, bucket, 0), 'b')
        t.eq(schemas.contents(cluster.a1), {})
    end)

    test('rows that a trigger adds to a bucket while it is deleted are deleted too', function()
        local cluster, bucket = start_plain()
        cluster.a1:exec(function()
            box.space.total:on_replace(function(old)
                box.space.item:replace({ 4, old[2], 'a total was deleted' })
            end)
        end)
        schemas.moves(cluster, bucket)
    end)
end

t.test('a drain moves the other buckets when a trigger drops a row of one', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    transfers.fill_all(cluster, 2)
    cluster.b1:exec(function()
        box.space.kv:before_replace(function(old, new)
            if new and new[1] == 1e6 + 2 then
                return old
            end
        end)
    end)
    cluster.a.config.weight = 0
    cluster:apply()
    t.wait('all but one bucket to leave', function()
        t.eq(cluster.a1:call('vshard.storage.buckets_discovery'), { 1 })
        return true
    end)
    transfers.wait_complaint(cluster.a1, 'Space kv rejected a row of bucket 1')
    t.eq(transfers.holding(cluster.a1, 1)[2], 2)
end)
