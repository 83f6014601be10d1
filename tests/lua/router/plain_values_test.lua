-- Plain arguments, and replies with tuples, go round Tarantool's codec. They must come out as they
-- do through `net.box`.

local Cluster = require('harness.cluster')
local shared = require('harness.shared')
local t = require('harness.test')

local SEED = tonumber(os.getenv('SEED')) or 1

local function install()
    local msgpack = require('msgpack')
    local NUMBERS = { 0, -0.0, 1, 127, 128, 255, 256, 65536, 2 ^ 32, 2 ^ 53, 2 ^ 63, 2 ^ 64, 1e300 }
    local OTHERS = { true, false, box.NULL, 0.5, 1 / 0, 0 / 0, 5ULL, '', 'größe', ('x'):rep(300) }

    local function random_table(depth)
        local value, shape = {}, math.random(6)
        for i = 1, ({ 0, 1, 3, 10, 11, 15, 16, 17 })[math.random(depth == 0 and 8 or 4)] do
            local odd_key = ({ 0, -1, 1.5, true, 'key', 12, 100 })[math.random(7)]
            local key = shape == 1 and 'k' .. i or shape == 2 and i % 3 == 0 and odd_key or i
            if shape ~= 3 or math.random(3) == 1 then
                value[key] = app.random_value(depth + 1)
            end
        end
        return math.random(20) == 1 and setmetatable(value, msgpack.map_mt) or value
    end

    function app.random_value(depth)
        local kind = depth == 0 and 1 or math.random(depth < 3 and 1 or 2, 8)
        if kind == 1 then
            return random_table(depth)
        elseif kind <= 4 then
            local number = NUMBERS[math.random(math.random(#NUMBERS))]
            return math.random(2) == 1 and number or -number - math.random(0, 1)
        end
        return OTHERS[math.random(math.random(#OTHERS))]
    end

    -- A text that tells two values apart, whatever the order of their keys.
    function app.describe(value)
        if box.tuple.is(value) then
            return 'tuple' .. app.describe(value:tomap())
        elseif type(value) ~= 'table' then
            return type(value) .. msgpack.encode(value):hex()
        end
        local parts = {}
        for key, item in pairs(value) do
            table.insert(parts, app.describe(key) .. '=' .. app.describe(item))
        end
        table.sort(parts)
        return ('%s(%s)'):format((getmetatable(value) or {}).__serialize, table.concat(parts, ' '))
    end

    function app.bytes(raw)
        return msgpack.encode(raw):hex()
    end

    function app.beside_rows(value)
        local row = box.space.kv:replace({ 1, 1, value })
        return { value, row, { rows = { row, box.tuple.new({ 'bare' }) } } }
    end
end

local cluster = shared(function()
    local cluster = Cluster.start({ replicasets = { 1 } })
    cluster.a1:exec(install)
    cluster.router:exec(install)
    return cluster
end)

-- The first of 1,000 random values for which the function's result differs between the two ways.
local function first_difference(func, codec_cfg)
    return cluster().router:exec(function(uri, name, seed, cfg)
        local connection, replicaset = require('net.box').connect(uri), vshard.router.route(1)
        local msgpack, opts = require('msgpack'), { timeout = 30 }
        local before = { encode_sparse_safe = 10, encode_max_depth = msgpack.cfg.encode_max_depth }
        math.randomseed(seed)
        msgpack.cfg(cfg)
        local difference, answered = nil, 0
        for _ = 1, 1000 do
            local args = { app.random_value(0) }
            local ok, theirs = pcall(connection.call, connection, name, args, opts)
            local ours = replicaset:callrw(name, args, opts)
            answered = answered + (ok and 1 or 0)
            theirs, ours = app.describe(ok and theirs or nil), app.describe(ours)
            difference = difference or ours ~= theirs and { ours = ours, theirs = theirs } or nil
        end
        msgpack.cfg(before)
        connection:close()
        assert(answered > 100, 'nearly every call failed')
        return difference
    end, cluster().a1.config.uri, func, SEED, codec_cfg or {})
end

t.test('random arguments arrive as they do through net.box, however the codec is set', function()
    t.eq(first_difference('app.describe'), nil)
    t.eq(first_difference('app.describe', { encode_sparse_safe = 2 }), nil)
    t.eq(first_difference('app.describe', { encode_max_depth = 2 }), nil)
end)

t.test('they are the same bytes', function()
    if not require('msgpack').object then
        t.skip('a function sees the bytes of its arguments from Tarantool 2.10 on')
    end
    cluster().a1:call('box.schema.func.create', 'app.bytes', { takes_raw_args = true })
    t.eq(first_difference('app.bytes'), nil)
end)

t.test('random results beside tuples are decoded as net.box decodes them', function()
    t.eq(first_difference('app.beside_rows'), nil)
end)
