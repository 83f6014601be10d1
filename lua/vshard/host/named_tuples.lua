-- Decodes a reply whose tuples come with formats, as Tarantool 3 sends them, so that their
-- fields can be read by name. The codec alone gives the tuples but not the names.

local ffi = require('ffi')
local msgpack = require('msgpack')
local native = require('vshard.native')
local private = require('vshard.host.private')

local decode, decode_named = msgpack.decode_unchecked, native.decode_named
local Address, Pointer = ffi.typeof('size_t'), ffi.typeof('const char *')

local MOST_CACHED = 256

local cache, cached = {}, 0

---An empty tuple of the format with each id. Only the names are kept: types and
---constraints were checked where the tuples are stored.
---@param bytes any
---@return table<integer, any>
local function samples_of(bytes)
    local key = ffi.string(bytes.start, bytes.size)
    if not cache[key] then
        local by_id = {}
        for id, fields in pairs((decode(bytes.start))) do
            local names = {}
            for i, field in ipairs(fields) do
                names[i] = { name = field.name, type = 'any', is_nullable = true }
            end
            by_id[id] = private.new_tuple({}, box.tuple.format.new(names))
        end
        if cached == MOST_CACHED then
            cache, cached = {}, 0
        end
        cache[key], cached = by_id, cached + 1
    end
    return cache[key]
end

---@param address number
---@return any
local function decode_at(address)
    return (decode(ffi.cast(Pointer, address)))
end

---@param data any
---@param formats any
---@return table
return function(data, formats)
    local address, samples = tonumber(ffi.cast(Address, data.start)), samples_of(formats)
    return decode_named(address, data.size, samples, msgpack.array_mt, msgpack.map_mt, decode_at)
end
