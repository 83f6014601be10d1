-- The types, indexes and kinds of space that a bucket's rows can be in.

local schemas = require('harness.schemas')
local t = require('harness.test')
local transfers = require('harness.transfers')

local TYPES = [[unsigned integer number scalar double decimal float32 float64
    int8 int16 int32 int64 uint8 uint16 uint32 uint64 decimal32 decimal64 decimal128 decimal256]]

-- A space for each of the types that this Tarantool has, named after it.
local function create_typed_spaces(engine, types)
    app.types = {}
    for name in types:gmatch('%S+') do
        local scale = name:find('^decimal%d') and 7 or nil
        local format = { { 'id', 'unsigned' }, { 'bucket_id', name, scale = scale } }
        local options = { engine = engine, format = format }
        if pcall(app.space, name, options, { parts = { 'bucket_id' }, unique = false }) then
            table.insert(app.types, name)
        else
            assert(name:find('%d'), box.error.last())
        end
    end
end

local function fill_typed_spaces(bucket)
    local ffi = require('ffi')
    for _, name in ipairs(app.types) do
        local value = name:find('^decimal') and require('decimal').new(bucket)
            or name == 'float32' and ffi.new('float', bucket)
            or (name == 'double' or name == 'float64') and ffi.new('double', bucket)
            or bucket
        box.space[name]:insert({ 1, value })
        -- Where a type has several forms of a number, each is the same bucket.
        local has_forms = name == 'number' or name == 'scalar'
        box.space[name]:insert({ 2, has_forms and ffi.new('double', bucket) or value })
    end
end

-- What `vshard doctor` is told of rows that have no bucket here, by space.
local function strays(node)
    local found = {}
    local request = { part = 'stray_rows', arg = 30 }
    for _, stray in ipairs(node:call('vshard.storage._call', 'report', request)) do
        found[stray.space] = { stray.bucket, stray.rows }
    end
    return found
end

local function counts(node, bucket)
    local all = {}
    for name, content in pairs(schemas.contents(node)) do
        all[name] = { tostring(bucket), content[1] }
    end
    return all
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(('rows of %s move whatever type holds their bucket id'):format(engine), function()
        local cluster, bucket = schemas.start(create_typed_spaces, engine, TYPES)
        cluster.a1:exec(fill_typed_spaces, bucket)
        t.eq(strays(cluster.a1), {})
        schemas.moves(cluster, bucket)
    end)

    t.test(('rows of %s move whatever indexes they have'):format(engine), function()
        local cluster, bucket = schemas.start(function(options)
            local function shard_by(name, parts, more, primary)
                more = more or {}
                more.parts, more.unique = parts, more.type == 'hash'
                return app.space(name, options, more, primary)
            end
            shard_by('several_parts', { { 2, 'unsigned' }, { 3, 'string', is_nullable = true } })
            shard_by('nullable', { { 2, 'unsigned', is_nullable = true } })
            shard_by('path', { { 4, 'unsigned', path = 'bucket' } })
            if _TARANTOOL >= '3' then
                shard_by(
                    'descending',
                    { { 2, 'unsigned', sort_order = 'desc' }, { 1, 'unsigned' } }
                )
                shard_by('no_nulls', { { 2, 'unsigned', exclude_null = true } })
            end
            local by_name = { parts = { { 4, 'string', path = 'name', collation = 'unicode_ci' } } }
            local others = shard_by('others', { 2, 'unsigned' }, {}, by_name)
            others:create_index(
                'multikey',
                { parts = { { 5, 'unsigned', path = '[*]' } }, unique = false }
            )
            if options.engine == 'memtx' then
                others:create_index('rtree', { type = 'rtree', parts = { 6, 'array' } })
                shard_by('bitset', { 2, 'unsigned' }, { type = 'bitset' })
                shard_by('hash', { 2, 'unsigned' }, { type = 'hash' })
                shard_by('hashed_key', { 2, 'unsigned' }, {}, { type = 'hash' })
                box.schema.func.create('bucket_of', {
                    body = 'function(row) return { row[4].bucket } end',
                    is_deterministic = true,
                    is_sandboxed = true,
                })
                shard_by('functional', { 1, 'unsigned' }, { func = 'bucket_of' })
            end
        end, { engine = engine })
        local function fill(id)
            for name, space in pairs(vshard.storage.sharded_spaces()) do
                name = box.space[name].name
                box.begin()
                for i = 1, name == 'kv' and 0 or name == 'hash' and 1 or 1200 do
                    local text = i % 2 == 0 and 'text' or box.NULL
                    space:insert({
                        i,
                        id,
                        text,
                        { bucket = id, name = 'n' .. i },
                        { 1, 2 },
                        { i, i },
                    })
                end
                box.commit()
            end
        end
        cluster.a1:exec(fill, bucket)
        t.eq(strays(cluster.a1), {})
        schemas.moves(cluster, bucket)
        cluster.a1:exec(fill, bucket)
        t.eq(strays(cluster.a1), counts(cluster.a1, bucket))
    end)
end

t.test('a bucket moves though a narrow type cannot hold its id', function()
    schemas.needs_tarantool(3, 2, 'integers of a fixed size')
    local cluster = schemas.start(create_typed_spaces, 'memtx', 'int8 uint8 uint16 decimal32')
    cluster.a1:exec(function()
        box.space.uint16:insert({ 1, 300 })
    end)
    schemas.moves(cluster, 300)
end)

t.test('rows move from local and temporary spaces, and take their sequence along', function()
    local cluster, bucket = schemas.start(function()
        app.space('local', { is_local = true })
        app.space('temporary', { temporary = true })
        app.space('counted').index.pk:alter({ sequence = true })
    end)
    cluster.a1:exec(function(id)
        for i = 1, 3 do
            box.space['local']:insert({ i, id })
            box.space.temporary:insert({ i, id })
            box.space.counted:insert({ box.NULL, id })
        end
    end, bucket)
    schemas.moves(cluster, bucket)
    t.eq(
        cluster.b1:exec(function(id)
            return box.space.counted:insert({ box.NULL, id })[1]
        end, bucket),
        4
    )
end)

local FLAWED = {
    { 'is on a string', { parts = { 3, 'string' }, unique = false } },
    { 'is an rtree', { type = 'rtree', parts = { 4, 'array' } } },
    { 'is a hash of two parts', { type = 'hash', parts = { 2, 'unsigned', 1, 'unsigned' } } },
    { 'is multikey', { parts = { { 2, 'unsigned' }, { 5, 'unsigned', path = '[*]' } } } },
    { 'has a multikey function', { func = 'no_keys', parts = { 1, 'unsigned' } } },
    {
        'leaves out rows with a null',
        { parts = { { 2, 'unsigned' }, { 6, 'unsigned', exclude_null = true } } },
        since = { 2, 8, 'exclude_null' },
    },
}

for _, case in ipairs(FLAWED) do
    t.test(('no bucket comes or goes while a shard index %s'):format(case[1]), function()
        if case.since then
            schemas.needs_tarantool(unpack(case.since))
        end
        local cluster, bucket = schemas.start(function(options)
            box.schema.func.create('no_keys', {
                body = 'function() return {} end',
                is_deterministic = true,
                is_sandboxed = true,
                opts = { is_multikey = true },
                if_not_exists = true,
            })
            app.space('odd', {}, options)
        end, case[2])
        cluster.a1:exec(function(id)
            box.space.odd:insert({ 1, id, tostring(id), { id, id }, {} })
        end, bucket)
        local err = schemas.stays(cluster, bucket)
        t.eq(err.name, 'TRANSFER_FAILED')
        t.contains(err.message, cluster.a.id .. ', index bucket_id of space odd')
        schemas.wait_alert(cluster, cluster.a1, 'REBALANCING_BLOCKED', 'space odd')
        cluster.a1:exec(function()
            box.space.odd.index.bucket_id:drop()
            box.space.odd:create_index('bucket_id', { parts = { 2, 'unsigned' } })
        end)
        t.contains(schemas.stays(cluster, bucket).message, cluster.b.id .. ', index bucket_id')
        cluster.b1:exec(function()
            box.space.odd:drop()
            app.space('odd')
        end)
        schemas.moves(cluster, bucket)
        t.lacks(transfers.complaints(cluster.b1), 'space odd')
    end)
end
