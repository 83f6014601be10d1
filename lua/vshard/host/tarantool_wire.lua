-- Values to and from a link, in Tarantool. Its own codec does all but the plainest work, so every
-- type keeps its meaning, and the link is entered through FFI, so a call's path stays compiled.

local buffer = require('buffer')
local ffi = require('ffi')
local msgpack = require('msgpack')
local native = require('vshard.native')

local encode, decode = msgpack.encode, msgpack.decode_unchecked
local may_hold_tuple, send_plain = native.may_hold_tuple, native.send_plain
local NULL, codec_cfg = box.NULL, msgpack.cfg

-- These repeat src/bindings/fast_link.rs.
local Bytes = ffi.typeof('struct { const char *start; uint32_t size; }')
local parcel_fields = 'struct { int slot, shape; double number; $ result, data, body, formats; }'
---@type any
local parcel = ffi.new(ffi.typeof(parcel_fields, Bytes))
local ABSENT, TRUE, FALSE, NUMBER, STRING, ENCODED = 1, 2, 3, 4, 5, 6
local send_type = 'int (*)(size_t, uint32_t, bool, const char *, uint32_t, const char *, uint32_t)'
local c_send = ffi.cast(send_type, native.fast_link.send)
local c_flush = ffi.cast('int (*)(size_t)', native.fast_link.flush)
local c_fill = ffi.cast('int (*)(size_t)', native.fast_link.fill)
local c_deliver = ffi.cast('int (*)(size_t, void *)', native.fast_link.deliver)
local c_bucket_id =
    ffi.cast('uint32_t (*)(const char *, uint32_t, uint32_t)', native.fast_link.bucket_id)

local ERROR_EXTENSION, WATCHERS, RETURNED_TUPLE_EXTENSION, ARGUMENT_TUPLE_EXTENSION = 2, 3, 8, 9
local ERROR_TYPE = 3
-- What src/bindings/plain_values.rs assumes that the codec allows.
local PLAIN_DEPTH, PLAIN_HOLES = 16, 10
local LARGEST_KEPT_BUFFER = 4 * 1024 * 1024

---What a host needs to put values on a link and take them off. The functions that take no link
---read the reply that `deliver` last found, and must not be separated from it by a yield.
---@class vshard.Wire
local wire = {
    ---The optional parts of the protocol that this host's `net.box` would ask for.
    features = {},
    hears_shutdown = true,
    encode = encode,
    has_raw_values = msgpack.object ~= nil,
    ---Whether a tuple among the arguments can be sent with its format.
    sends_tuples = box.tuple.format ~= nil,
}

-- Before `box.cfg`, reading a field that `box` lacks is an error.
if rawget(box, 'watch') then
    wire.features = { ERROR_EXTENSION, WATCHERS }
end
local encode_with_tuples, decode_with_names
if wire.sends_tuples then
    table.insert(wire.features, RETURNED_TUPLE_EXTENSION)
    table.insert(wire.features, ARGUMENT_TUPLE_EXTENSION)
    encode_with_tuples = require('vshard.host.tuple_arguments')
    decode_with_names = require('vshard.host.named_tuples')
end

local scratch = buffer.ibuf()

---What the functions below take for a link. LuaJIT cannot compile passing a light userdata.
---@param handle any
---@return any
function wire.address(handle)
    return tonumber(ffi.cast('size_t', handle:address()))
end

---Frames the arguments in `scratch`. No trace goes on through `pcall`, so this is a function of
---its own, which LuaJIT compiles from its start.
---@param link vshard.Link
---@param func string
---@param size integer
---@param bucket integer
---@param is_write boolean
---@return integer? slot, boolean|string needs_flush_or_reason
local function frame(link, func, size, bucket, is_write)
    local ticket = c_send(link.address, bucket, is_write, func, #func, scratch.rpos, size)
    local slot, detail
    if ticket >= 0 then
        slot, detail = bit.rshift(ticket, 1), bit.band(ticket, 1) == 1
    else
        -- The slow way tells why the request was refused.
        slot, detail = link.native:send(func, ffi.string(scratch.rpos, size), bucket, is_write)
        detail = detail or true
    end
    if size > LARGEST_KEPT_BUFFER then
        scratch:recycle()
    end
    return slot, detail
end

---@param link vshard.Link
---@param func string
---@param args any
---@param bucket integer
---@param is_write boolean
---@return integer? slot, any needs_flush_or_error
local function send_with_tuples(link, func, args, bucket, is_write)
    local ok, bytes, formats = pcall(encode_with_tuples, args)
    if not ok then
        return nil, bytes
    end
    local slot, refusal = link.native:send(func, bytes, bucket, is_write, formats)
    return slot, refusal or true
end

---@param link vshard.Link
---@param func string
---@param args any
---@param bucket integer
---@param is_write boolean
---@return integer? slot, any needs_flush_or_error
local function send_encoded(link, func, args, bucket, is_write)
    if link.takes_tuples and may_hold_tuple(args) then
        return send_with_tuples(link, func, args, bucket, is_write)
    end
    scratch.wpos = scratch.rpos
    local ok, size = pcall(encode, args, scratch)
    if not ok then
        return nil, size
    end
    return frame(link, func, size, bucket, is_write)
end

---Queues a call, routed unless `bucket` is 0.
---@param link vshard.Link
---@param func string
---@param args any
---@param bucket integer
---@param is_write boolean
---@return integer? slot, any needs_flush_or_error
function wire.send(link, func, args, bucket, is_write)
    if
        codec_cfg.encode_max_depth >= PLAIN_DEPTH
        and codec_cfg.encode_sparse_safe >= PLAIN_HOLES
    then
        local slot, needs_flush = send_plain(link.address, func, args, bucket, is_write, NULL)
        if slot then
            return slot, needs_flush
        end
    end
    return send_encoded(link, func, args, bucket, is_write)
end

---@param link vshard.Link
---@return integer progress
function wire.flush(link)
    return c_flush(link.address)
end

---@param link vshard.Link
---@return integer progress
function wire.fill(link)
    return c_fill(link.address)
end

---@param link vshard.Link
---@return integer delivery, integer slot
function wire.deliver(link)
    return c_deliver(link.address, parcel), parcel.slot
end

---For a routed call that went well and returned at most one value: true, and that value.
---@return boolean, any
function wire.routed_result()
    local shape = parcel.shape
    if shape == TRUE then
        return true, true
    elseif shape == NUMBER then
        return true, parcel.number
    elseif shape == ENCODED then
        return true, (decode(parcel.result.start))
    elseif shape == STRING then
        return true, ffi.string(parcel.result.start, parcel.result.size)
    elseif shape == FALSE then
        return true, false
    end
    return shape == ABSENT, nil
end

---The array of returned values; or a msgpack object, or a size, if `opts` ask for that.
---@param opts? vshard.CallOptions
---@return any
function wire.values(opts)
    local data = parcel.data
    if opts and opts.buffer then
        local bytes = opts.skip_header and data or parcel.body
        ffi.copy(opts.buffer:alloc(bytes.size), bytes.start, bytes.size)
        return bytes.size
    elseif data.size == 0 then
        return {}
    elseif opts and opts.return_raw and wire.has_raw_values then
        return msgpack.object_from_raw(data.start, data.size)
    elseif parcel.formats.size > 0 then
        return decode_with_names(data, parcel.formats)
    end
    return (decode(data.start))
end

---@param stack string As an error reply has it, which is also the payload of an error value.
---@return any
function wire.decode_error(stack)
    return (msgpack.decode(native.encode_extension(ERROR_TYPE, stack)))
end

---The error that the server raised, with its type, fields and causes.
---@return any
function wire.raised()
    local stack = parcel.data
    if stack.size > 0 then
        local ok, err = pcall(wire.decode_error, ffi.string(stack.start, stack.size))
        if ok then
            return err
        end
    end
    local message = ffi.string(parcel.result.start, parcel.result.size)
    return box.error.new({ code = parcel.number, reason = message })
end

---Splits a msgpack object of returned values into its first value and an object of the rest.
---@param values any
---@return any first, any rest
function wire.split_raw(values)
    local cursor = values:iterator()
    local count = cursor:decode_array_header()
    local first = count > 0 and cursor:decode()
    return first, count > 1 and cursor:take_array(count - 1) or nil
end

---@param key string
---@param bucket_count integer
---@return integer
function wire.bucket_id(key, bucket_count)
    return c_bucket_id(key, #key, bucket_count)
end

return wire
