-- What travels with a bucket: every sharded space, and every row byte for byte.

local Cluster = require('harness.cluster')
local t = require('harness.test')
local transfers = require('harness.transfers')

local OFF = { rebalancer_mode = 'off' }

local function create_typed_space(engine)
    local space = box.schema.space.create('typed', { engine = engine })
    space:format({
        { 'id', 'unsigned' },
        { 'bucket_id', 'unsigned' },
        { 'double', 'double' },
        { 'binary', 'varbinary' },
    })
    space:create_index('pk')
    space:create_index('bucket_id', { parts = { 'bucket_id' }, unique = false })
end

-- A row that Lua values cannot carry: a whole double, bytes, an empty map, keys in a set order,
-- a float, an integer in a long form, a null at the end, and extension types.
local function insert_awkward_row()
    local ffi, msgpack = require('ffi'), require('msgpack')
    pcall(ffi.cdef, 'int box_insert(uint32_t, const char *, const char *, void *);')
    local fields = {
        '\1\1\xcb\x3f\xf0\0\0\0\0\0\0\xc4\2\0\xff',
        '\x80\x83\xa1z\1\xa1a\2\3\x90\xca\x3f\xc0\0\0\xcf\0\0\0\0\0\0\0\7',
        msgpack.encode(require('decimal').new('1.10')),
        msgpack.encode(require('uuid').new()),
        msgpack.encode(-2 ^ 63 + 0LL) .. '\xc0',
    }
    local row = '\x9c' .. table.concat(fields)
    local start = ffi.cast('const char *', row)
    assert(ffi.C.box_insert(box.space.typed.id, start, start + #row, nil) == 0, box.error.last())
    return row:hex()
end

local function stored_bytes()
    return require('msgpack').encode(box.space.typed:get(1)):hex()
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(('a row of %s arrives as the bytes that it was stored as'):format(engine), function()
        local cluster = Cluster.start({ replicasets = { 1, 1 }, config = OFF, engine = engine })
        cluster.a1:exec(create_typed_space, engine)
        cluster.b1:exec(create_typed_space, engine)
        local bytes = cluster.a1:exec(insert_awkward_row)
        transfers.fill(cluster.a1, 1, 3000)
        transfers.fill(cluster.a1, 2, 5, ('x'):rep(900000))
        for bucket, rows in ipairs({ 3000, 5 }) do
            transfers.must_send(cluster.a1, bucket, cluster.b)
            t.eq(transfers.wait_one_owner(cluster, bucket, rows), 'b')
        end
        t.eq(cluster.b1:exec(stored_bytes), bytes)
        t.eq(
            cluster.a1:exec(function()
                return box.space.typed:count()
            end),
            0
        )
    end)
end

t.test('a space travels even if no trigger of the module saw it become sharded', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = OFF })
    transfers.must_send(cluster.a1, 2, cluster.b)
    -- That is so for an index whose build is under way when the storage is configured.
    cluster.a1:exec(function()
        for _, space in ipairs({ box.space._space, box.space._index }) do
            for _, trigger in ipairs(space:on_replace()) do
                space:on_replace(nil, trigger)
            end
        end
    end)
    cluster.a1:exec(create_typed_space, 'memtx')
    cluster.b1:exec(create_typed_space, 'memtx')
    local bytes = cluster.a1:exec(insert_awkward_row)
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(cluster.b1:exec(stored_bytes), bytes)
end)

t.test('shard_index may be any index, the primary one too, and other spaces stay', function()
    for _, shard_index in ipairs({ 'shard', 0 }) do
        local config = { rebalancer_mode = 'off', shard_index = shard_index }
        local cluster = Cluster.start({ replicasets = { 1, 1 }, config = config })
        for _, node in ipairs(cluster.storages) do
            node:exec(function()
                box.space.kv:drop()
                local parts = { { 1, 'unsigned' }, { 2, 'string' } }
                box.schema.space.create('sharded'):create_index('shard', { parts = parts })
                box.schema.space.create('local'):create_index('pk', { parts = { 1, 'string' } })
            end)
        end
        cluster.a1:exec(function()
            for _, row in ipairs({ { 1, 'x' }, { 1, 'y' }, { 2, 'x' } }) do
                box.space.sharded:insert(row)
            end
            box.space['local']:insert({ 'stays' })
        end)
        transfers.must_send(cluster.a1, 1, cluster.b)
        local function contents()
            return { box.space.sharded:select(), box.space['local']:select() }
        end
        t.eq(cluster.b1:exec(contents), { { { 1, 'x' }, { 1, 'y' } }, {} })
        t.wait('the collector', function()
            t.eq(cluster.a1:exec(contents), { { { 2, 'x' } }, { { 'stays' } } })
            return true
        end)
    end
end)

t.test('on_bucket_event runs inside each transaction that stores or deletes rows', function()
    local cluster = Cluster.start({ replicasets = { 1, 1 }, config = OFF })
    transfers.fill(cluster.a1, 1, 1500)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            app.events, app.commits = {}, 0
            pcall(require('ffi').cdef, 'int64_t box_txn_id(void);')
            box.space.kv:on_replace(function()
                local id = require('ffi').C.box_txn_id()
                app.commits, app.last = app.commits + (id ~= app.last and 1 or 0), id
            end)
            vshard.storage.on_bucket_event(function(event, bucket, data)
                table.insert(app.events, { event, bucket, data.spaces, box.is_in_txn() })
            end)
        end)
    end
    transfers.must_send(cluster.a1, 1, cluster.b)
    transfers.wait_one_owner(cluster, 1, 1500)
    for node, name in pairs({ [cluster.a1] = 'gc', [cluster.b1] = 'recv' }) do
        local event = { ('bucket_data_%s_txn'):format(name), 1, { 'kv' }, true }
        local events, commits = node:exec(function()
            return app.events, app.commits
        end)
        t.ok(commits >= 2, commits)
        t.eq(events, require('fun').duplicate(event):take(commits):totable())
    end
end)

t.test('a bucket can be collected, dropped by force, emptied and created again', function()
    local cluster = Cluster.start({ replicasets = { 2 }, config = OFF })
    local node = cluster.a1
    transfers.fill(node, 1, 2)
    local rows = { { 1e6 + 1, 1, 'row' }, { 1e6 + 2, 1, 'row' } }
    t.eq(node:call('vshard.storage.bucket_collect', 1), { { 'kv', rows } })
    t.throws('not garbage', node.call, node, 'vshard.storage.bucket_delete_garbage', 1)
    t.ok(node:call('vshard.storage.bucket_force_drop', 1))
    transfers.wait_holding(cluster.a2, 1, 'absent', 2)
    node:call('vshard.storage.bucket_delete_garbage', 1)
    t.ok(node:call('vshard.storage.bucket_force_create', 1))
    transfers.wait_holding(cluster.a2, 1, 'active', 0)
end)
