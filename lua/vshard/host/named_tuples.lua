-- Decodes a reply whose tuples come with formats, as Tarantool 3 sends them, so that their
-- fields can be read by name. The codec alone gives the tuples but not the names.

local ffi = require('ffi')
local msgpack = require('msgpack')

local decode = msgpack.decode_unchecked

local TUPLE_EXTENSION = 7
local MOST_CACHED = 256
-- A header is at most this long, and the reply is known to be whole.
local HEADER_SIZE = 5

-- Where an extension's type lies, by its first byte.
local TYPE_OFFSET = { [0xc7] = 2, [0xc8] = 3, [0xc9] = 5 }
for marker = 0xd4, 0xd8 do
    TYPE_OFFSET[marker] = 1
end

local cache, cached = {}, 0

---The options of `box.tuple.new` for each format id. Only the names are kept: types and
---constraints were checked where the tuples are stored.
---@param bytes any
---@return table<integer, table>
local function formats_of(bytes)
    local key = ffi.string(bytes.start, bytes.size)
    if not cache[key] then
        local by_id = {}
        for id, fields in pairs((decode(bytes.start))) do
            local names = {}
            for i, field in ipairs(fields) do
                names[i] = { name = field.name, type = 'any', is_nullable = true }
            end
            by_id[id] = { format = box.tuple.format.new(names) }
        end
        if cached == MOST_CACHED then
            cache, cached = {}, 0
        end
        cache[key], cached = by_id, cached + 1
    end
    return cache[key]
end

---@param position any
---@param formats table<integer, table>
---@return any value, any next_position
local function read(position, formats)
    local marker = bit.band(position[0], 0xff)
    local is_map = marker >= 0x80 and marker <= 0x8f or marker == 0xde or marker == 0xdf
    if is_map or marker >= 0x90 and marker <= 0x9f or marker == 0xdc or marker == 0xdd then
        local header = is_map and msgpack.decode_map_header or msgpack.decode_array_header
        local size, first = header(position, HEADER_SIZE)
        local result = {}
        position = first
        for index = 1, size do
            local key = index
            if is_map then
                key, position = decode(position)
            end
            result[key], position = read(position, formats)
        end
        return setmetatable(result, is_map and msgpack.map_mt or msgpack.array_mt), position
    end
    local value, after = decode(position)
    local offset = TYPE_OFFSET[marker]
    if offset and position[offset] == TUPLE_EXTENSION then
        value = box.tuple.new(value, formats[decode(position + offset + 1)])
    end
    return value, after
end

---@param data any
---@param formats any
---@return table
return function(data, formats)
    return (read(data, formats_of(formats)))
end
