-- Two storages that the tests of a suite share, on which each test makes spaces of its own.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local schemas = {}

local pair = shared(function()
    local config = { rebalancer_mode = 'off', bucket_count = 600 }
    return Cluster.start({ replicasets = { 1, 1 }, config = config })
end)

local last_bucket = 0

-- A bucket of replicaset a that no test has used.
function schemas.fresh_bucket()
    last_bucket = last_bucket + 1
    return last_bucket
end

function schemas.needs_tarantool(major, minor, feature)
    local has_major, has_minor = _TARANTOOL:match('^(%d+)%.(%d+)')
    if has_major * 100 + has_minor < major * 100 + minor then
        t.skip(('Tarantool has %s from %d.%d on'):format(feature, major, minor))
    end
end

-- By default `app.space` has a primary key on the first field, and shards by the second.
local function define_helpers()
    function app.space(name, options, shard_options, primary_options)
        local space = box.schema.space.create(name, options)
        space:create_index('pk', primary_options)
        space:create_index(
            'bucket_id',
            shard_options or { parts = { 2, 'unsigned' }, unique = false }
        )
        return space
    end
end

-- Foreign keys can keep a space from being dropped, until they are removed in the first round.
local function drop_spaces()
    for _ = 1, 3 do
        for _, row in ipairs(box.space._space:select(box.space.kv.id, { iterator = 'GT' })) do
            local space = box.space[row.id]
            if not pcall(space.drop, space) then
                pcall(space.alter, space, { format = {}, foreign_key = {} })
            end
        end
    end
    assert(box.space._space.index[0]:max().name == 'kv', 'a space could not be dropped')
end

-- Runs `create(...)` on both storages, and drops its spaces when the test ends. Returns the
-- cluster and a fresh bucket.
function schemas.start(create, ...)
    local cluster = pair()
    for _, node in ipairs(cluster.storages) do
        t.defer(function()
            node:exec(drop_spaces)
        end)
        node:exec(define_helpers)
        node:exec(create, ...)
    end
    return cluster, schemas.fresh_bucket()
end

-- For each space but `kv` that has rows, their number and a digest of their bytes.
function schemas.contents(node)
    return node:exec(function()
        local contents = {}
        for _, row in ipairs(box.space._space:select(box.space.kv.id, { iterator = 'GT' })) do
            local count, sum = 0, 0
            for _, tuple in box.space[row.id]:pairs() do
                count = count + 1
                sum = sum + require('digest').crc32(require('msgpack').encode(tuple))
                if count % 1000 == 0 then
                    require('fiber').yield()
                end
            end
            contents[row.name] = count > 0 and { count, sum } or nil
        end
        return contents
    end)
end

function schemas.send(cluster, bucket)
    return transfers.send(cluster.a1, bucket, cluster.b, probe.PATIENT)
end

-- Checks that the bucket takes all of the source's rows along, byte for byte, and leaves none.
function schemas.moves(cluster, bucket)
    local contents = schemas.contents(cluster.a1)
    t.ok(next(contents), 'there are no rows to move')
    t.eq({ schemas.send(cluster, bucket) }, { true })
    t.eq(schemas.contents(cluster.b1), contents)
    t.eq(transfers.wait_one_owner(cluster, bucket, 0), 'b')
    t.eq(schemas.contents(cluster.a1), {})
end

-- Checks that the bucket cannot be sent, and that all is then as it was. Returns the error.
function schemas.stays(cluster, bucket)
    local here, there = schemas.contents(cluster.a1), schemas.contents(cluster.b1)
    local is_sent, err = schemas.send(cluster, bucket)
    t.eq(is_sent, nil)
    t.eq(transfers.wait_one_owner(cluster, bucket, 0), 'a')
    t.eq({ schemas.contents(cluster.a1), schemas.contents(cluster.b1) }, { here, there })
    return err
end

-- Waits until the storage's info and the cluster's status each have just one alert of that name,
-- with the text in it. Returns the two messages.
function schemas.wait_alert(cluster, node, name, text)
    return t.wait(('an alert %s with %s'):format(name, text), function()
        local own, clusters = {}, {}
        for _, alert in ipairs(node:call('vshard.storage.info').alerts) do
            own[#own + 1] = alert[1] == name and alert[2] or nil
        end
        for _, alert in ipairs(cluster.router:call('vshard.router.cluster_status').alerts) do
            local is_it = alert.name == name and alert.replicaset == node.replicaset.id
            clusters[#clusters + 1] = is_it and alert.message or nil
        end
        t.eq({ #own, #clusters }, { 1, 1 })
        t.contains(own[1], text)
        t.contains(clusters[1], text)
        return { own[1], clusters[1] }
    end)
end

return schemas
