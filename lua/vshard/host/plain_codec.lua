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

local UUID = 2

---@param value any
---@return boolean
function codec.is_int64(value)
    return has_ffi and (ffi.istype('int64_t', value) or ffi.istype('uint64_t', value))
end

---Whether a table stands for one value that Lua has no type for.
---@param value any
---@return boolean
function codec.is_opaque(value)
    local mt = getmetatable(value)
    return mt == codec.extension_mt or mt == codec.encoded_mt
end

---@param kind integer
---@param data string
---@return table
function codec.extension(kind, data)
    return setmetatable({ type = kind, data = data }, codec.extension_mt)
end

---Only integers above 2^63 - 1 reach the user in this form.
---@param integer { bytes: string }
---@return string
function codec.encoded_mt.__tostring(integer)
    return native.integer_digits(integer.bytes) .. 'ULL'
end

---The text of a uuid, as Tarantool prints it. Nil for any other extension.
---@param extension { type: integer, data: string }
---@return string?
function codec.uuid_text(extension)
    return extension.type == UUID and native.uuid_text(extension.data) or nil
end

---An integer beyond this Lua's numbers.
---@param bytes string Its MessagePack.
---@param bits string Its eight bytes, in this machine's order.
---@param is_negative boolean
---@return any
function codec.lift(bytes, bits, is_negative)
    if not has_ffi then
        return setmetatable({ bytes = bytes }, codec.encoded_mt)
    end
    local integer = ffi.new(is_negative and 'int64_t[1]' or 'uint64_t[1]')
    ffi.copy(integer, bits, #bits)
    return integer[0]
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
    return setmetatable({ bytes = native.encode_int64(tostring(value)) }, codec.encoded_mt)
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
