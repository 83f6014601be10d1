-- Values of every kind, and storage functions that return, raise and push them. A node that
-- requires this file knows it as `samples`.

local decimal = require('decimal')
local fiber = require('fiber')
local ffi = require('ffi')
local has_datetime, datetime = pcall(require, 'datetime')
local has_varbinary, varbinary = pcall(require, 'varbinary')
local msgpack = require('msgpack')
local uuid = require('uuid')

local samples = {}

local function chained_error()
    local err = box.error.new({ type = 'Outer', code = 77, reason = 'boom outside' })
    err:set_prev(box.error.new(box.error.NO_SUCH_SPACE, 'boom inside'))
    return err
end

samples.values = {
    ['true'] = true,
    ['false'] = false,
    null = box.NULL,
    zero = 0,
    negative = -129,
    fraction = 0.1,
    whole_double = ffi.cast('double', 3),
    float = ffi.cast('float', 1.5),
    infinity = math.huge,
    nan = 0 / 0,
    below_1e14 = 99999999999999LL,
    from_1e14 = 100000000000000LL,
    above_2_53 = 9007199254740993ULL,
    largest = 18446744073709551615ULL,
    smallest = -9223372036854775807LL - 1,
    empty_string = '',
    text = 'größe',
    bytes = '\0\255\193',
    long_string = ('x'):rep(70000),
    empty_table = {},
    empty_map = setmetatable({}, { __serialize = 'map' }),
    array_as_map = setmetatable({ 'a', 'b' }, { __serialize = 'map' }),
    holes = { 1, box.NULL, 3 },
    nested = { list = { { 1 }, { key = box.NULL } }, [7] = 'seven' },
    decimal = decimal.new('-12345678901234567890.0625'),
    uuid = uuid.fromstr('6e5f7a3c-1b2d-4c8e-9f00-0123456789ab'),
    tuple = box.tuple.new({ 1, 'two', { 3 } }),
    tuples = { box.tuple.new({ 1 }), box.tuple.new({ 2 }) },
    error = chained_error(),
    datetime = has_datetime and datetime.new({ year = 2024, nsec = 5, tzoffset = 180 }) or nil,
    interval = has_datetime and datetime.interval.new({ month = 2, sec = 1 }) or nil,
    varbinary = has_varbinary and varbinary.new('\1\2') or nil,
}

function samples.value(name)
    return samples.values[name]
end

function samples.boxed(name)
    return { samples.values[name] }
end

-- The arguments as they arrived, in hexadecimal MessagePack.
function samples.encoded(...)
    return msgpack.encode({ select('#', ...), ... }):hex()
end

function samples.row(id, bucket_id)
    return box.space.kv:replace({ id, bucket_id, 'row' })
end

-- Whether `row` arrived as a tuple, and its value.
function samples.inspect(row)
    return { box.tuple.is(row), row[3] }
end

-- `value` with each tuple in it replaced by what can be learnt from that tuple.
function samples.seen(value)
    if box.tuple.is(value) then
        local format = getmetatable(box.tuple.format) and box.tuple.format(value) or nil
        return { tuple = box.tuple.tomap(value), format = format }
    elseif type(value) ~= 'table' then
        return value
    end
    local copy = {}
    for key, item in pairs(value) do
        copy[box.tuple.is(key) and 'tuple ' .. key[1] or key] = samples.seen(item)
    end
    return setmetatable(copy, getmetatable(value))
end

function samples.all_seen(...)
    return samples.seen({ ... })
end

samples.errors = {
    string = 'boom',
    table = { code = 1234, message = 'boom', detail = { 1, 2 } },
    client = box.error.new(box.error.NO_SUCH_USER, 'boom'),
    chained = chained_error(),
    -- The header of a reply has room for 15 bits of the code.
    large_code = box.error.new({ code = 100000, reason = 'boom', detail = { 1, 2 } }),
    system = select(2, require('fio').open('/no such directory/boom')),
}

function samples.raise(kind)
    error(samples.errors[kind], 0)
end

-- It is in `_func`, so a storage calls it in another way.
function samples.registered(kind, ...)
    if samples.errors[kind] then
        samples.raise(kind)
    end
    return kind, ...
end

function samples.refuse(kind)
    return nil, samples.errors[kind]
end

-- Pushes 1 to `count`, then returns the other arguments.
function samples.push(count, ...)
    for i = 1, count do
        box.session.push(i)
    end
    return ...
end

local gates = {}

-- Returns `name` once `samples.open(name)` has been called on this node.
function samples.gate(name)
    while not gates[name] do
        fiber.sleep(0.005)
    end
    return name
end

function samples.open(name)
    gates[name] = true
    return true
end

function samples.install(nodes)
    for _, node in ipairs(nodes) do
        node:exec(function()
            require('harness.samples')
            if not box.info.ro then
                box.schema.func.create('samples.registered')
            end
        end)
    end
end

rawset(_G, 'samples', samples)

return samples
