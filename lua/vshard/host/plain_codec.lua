-- How stock LuaJIT and Lua 5.4 spell the values that Lua has no type for.

local native = require('vshard.native')
local reload = require('vshard.reload')

local has_ffi, ffi = pcall(require, 'ffi')

local codec = {
    ---A nil inside a table.
    NULL = native.NULL,
    array_mt = reload.keep('array_mt', { __serialize = 'seq' }),
    map_mt = reload.keep('map_mt', { __serialize = 'map' }),
    ---For `{type = number, data = string}`: a decimal, a uuid, a datetime and the like.
    extension_mt = reload.keep('extension_mt', {}),
    ---For `{bytes = string}`: an integer that this Lua cannot hold, as its MessagePack.
    encoded_mt = reload.keep('encoded_mt', {}),
}

local UINT64, INT64 = '\xcf', '\xd3'

---@param value any
---@return boolean
function codec.is_int64(value)
    return has_ffi and (ffi.istype('int64_t', value) or ffi.istype('uint64_t', value))
end

---An integer beyond this Lua's numbers, from its MessagePack.
---@param bytes string
---@return any
function codec.lift(bytes)
    if not has_ffi then
        return setmetatable({ bytes = bytes }, codec.encoded_mt)
    end
    ---@type any
    local integer = ffi.new('uint64_t', 0)
    for i = 2, #bytes do
        integer = integer * 256 + bytes:byte(i)
    end
    return bytes:sub(1, 1) == INT64 and ffi.cast('int64_t', integer) or integer
end

---LuaJIT's 64-bit integers and null pointers, as values that can be encoded.
---@param value any
---@return any
function codec.lower(value)
    if not codec.is_int64(value) then
        return value == nil and codec.NULL or nil
    elseif math.abs(tonumber(value) or 0) < 2 ^ 53 then
        return tonumber(value)
    end
    local bytes = bit.tohex(value, 16):gsub('..', function(pair)
        return string.char(tonumber(pair, 16))
    end)
    return setmetatable({ bytes = (value < 0 and INT64 or UINT64) .. bytes }, codec.encoded_mt)
end

local converter = native.codec(codec)

---@param value any
---@return string? bytes, string? reason
function codec.encode(value)
    return converter:encode(value)
end

---@param bytes string
---@return any
function codec.decode(bytes)
    local value, reason = converter:decode(bytes)
    if reason then
        error(reason, 0)
    end
    return value
end

return codec
