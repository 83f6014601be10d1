-- Encodes arguments that hold tuples as Tarantool 3's `net.box` does: each tuple is an extension
-- that names its format, and the formats travel beside. The codec alone would write arrays.

local ffi = require('ffi')
local msgpack = require('msgpack')
local native = require('vshard.native')

local encode, is_tuple = msgpack.encode, box.tuple.is

-- Under names of their own, since declarations are shared by the whole process.
ffi.cdef([[
    uintptr_t vshard_format_of(struct tuple *) asm("box_tuple_format");
    uintptr_t vshard_field_at(struct tuple *, uint32_t) asm("box_tuple_field");
    uintptr_t vshard_field_named(struct tuple *, const char *, uint32_t, int)
        asm("box_tuple_field_by_path");
]])

local TUPLE_EXTENSION = 7

---The state of one encoding.
---@class vshard.TupleEncoding
---@field ids table<number, integer> By the address of a format.
---@field formats table<integer, table> By id.
---@field depth integer
---@field done table<any, any> Copies, by their originals. It keeps the tuples and formats alive.

---For the first versions of Tarantool 3, which cannot show a tuple's format: the names of the
---fields that this tuple has, put in order by where the fields lie.
---@param tuple any
---@return table
local function names_of(tuple)
    local by_address, format = {}, {}
    for name in pairs(box.tuple.tomap(tuple, { names_only = true })) do
        by_address[tonumber(ffi.C.vshard_field_named(tuple, name, #name, 1)) or 0] = name
    end
    for i = 1, #tuple do
        local name = by_address[tonumber(ffi.C.vshard_field_at(tuple, i - 1))]
        if not name then
            break
        end
        format[i] = { name = name, type = 'any' }
    end
    return format
end

---@param tuple any
---@return table
local function format_of(tuple)
    if not getmetatable(box.tuple.format) then
        return names_of(tuple)
    end
    local format = box.tuple.format(tuple)
    -- Lua is shown field numbers from 1, and the protocol counts from 0.
    for _, field in ipairs(format) do
        for _, key in pairs(field.foreign_key or {}) do
            if type(key.field) == 'number' then
                key.field = key.field - 1
            end
        end
    end
    return format
end

---@param tuple any
---@param state vshard.TupleEncoding
---@return any object
local function extension_of(tuple, state)
    local address = tonumber(ffi.C.vshard_format_of(tuple)) --[[@as number]]
    local id = state.ids[address]
    if not id then
        id = #state.formats + 1
        state.ids[address], state.formats[id] = id, format_of(tuple)
    elseif not getmetatable(box.tuple.format) and #tuple > #state.formats[id] then
        state.formats[id] = names_of(tuple)
    end
    local payload = encode(id) .. encode(tuple)
    return msgpack.object_from_raw(native.encode_extension(TUPLE_EXTENSION, payload))
end

---What the codec would make of a table with a `__serialize` function, and any other value as it is.
---@param value any
---@return any value, any hint
local function serialized(value)
    local meta = type(value) == 'table' and msgpack.cfg.encode_load_metatables
    meta = meta and debug.getmetatable(value)
    local hint = meta and rawget(meta, '__serialize') or nil
    if type(hint) == 'function' then
        -- Not a tail call, so that a function that returns its own table ends in an error.
        value, hint = serialized((hint(value)))
    end
    return value, hint
end

local convert

---A copy of a table with extensions in place of tuples. Cycles and what lies too deep stay as they
---are, for the codec to refuse.
---@param original table
---@param hint any
---@param state vshard.TupleEncoding
---@return table
local function copy_of(original, hint, state)
    if state.depth > msgpack.cfg.encode_max_depth then
        return original
    end
    state.depth = state.depth + 1
    local copy = hint and setmetatable({}, { __serialize = hint }) or {}
    state.done[original] = copy
    for key, item in next, original do
        copy[convert(key, state)] = convert(item, state)
    end
    state.depth = state.depth - 1
    return copy
end

---@param original any
---@param state vshard.TupleEncoding
---@return any
function convert(original, state)
    local value, hint = serialized(original)
    if type(value) == 'table' then
        return state.done[value] or copy_of(value, hint, state)
    elseif is_tuple(value) then
        state.done[value] = extension_of(value, state)
        return state.done[value]
    end
    return value
end

---The list of arguments is an array even if it is itself a tuple.
---@param args any
---@return string args, string? formats Absent if there was no tuple after all.
return function(args)
    local state = { ids = {}, formats = {}, done = {}, depth = 0 }
    local list, hint = serialized(args)
    local bytes = encode(type(list) == 'table' and copy_of(list, hint, state) or list)
    return bytes, state.formats[1] and encode(setmetatable(state.formats, msgpack.map_mt))
end
