-- Decodes a reply whose tuples come with formats, as Tarantool 3 sends them, so that their
-- fields can be read by name. The codec alone gives the tuples but not the names.

local ffi = require('ffi')
local msgpack = require('msgpack')
local native = require('vshard.native')

local decode = msgpack.decode_unchecked
-- `box.tuple.new` takes no format under `compat.box_tuple_new_vararg = 'old'`. This always does.
local new_tuple = box.internal.tuple.new

-- These repeat src/bindings/fast_link.rs.
local peek = ffi.cast('int (*)(const char *, uint32_t)', native.fast_link.peek)
local ARRAY, MAP = -1, -2

local MOST_CACHED = 256

local cache, cached = {}, 0

---The format for each id. Only the names are kept: types and
---constraints were checked where the tuples are stored.
---@param bytes any
---@return table<integer, any>
local function formats_of(bytes)
    local key = ffi.string(bytes.start, bytes.size)
    if not cache[key] then
        local by_id = {}
        for id, fields in pairs((decode(bytes.start))) do
            local names = {}
            for i, field in ipairs(fields) do
                names[i] = { name = field.name, type = 'any', is_nullable = true }
            end
            by_id[id] = box.tuple.format.new(names)
        end
        if cached == MOST_CACHED then
            cache, cached = {}, 0
        end
        cache[key], cached = by_id, cached + 1
    end
    return cache[key]
end

---@param position any
---@param finish any Where the reply's data ends.
---@param formats table<integer, any>
---@return any value, any next_position
local function read(position, finish, formats)
    local left = tonumber(finish - position)
    local kind = peek(position, left)
    if kind == ARRAY or kind == MAP then
        local is_map = kind == MAP
        local header = is_map and msgpack.decode_map_header or msgpack.decode_array_header
        local size, first = header(position, left)
        local result = {}
        position = first
        for index = 1, size do
            local key = index
            if is_map then
                key, position = decode(position)
            end
            result[key], position = read(position, finish, formats)
        end
        return setmetatable(result, is_map and msgpack.map_mt or msgpack.array_mt), position
    end
    local value, after = decode(position)
    if formats[kind] then
        value = new_tuple(value, formats[kind])
    end
    return value, after
end

---@param data any
---@param formats any
---@return table
return function(data, formats)
    return (read(data.start, data.start + data.size, formats_of(formats)))
end
