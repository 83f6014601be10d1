-- Values to and from a link, outside Tarantool. tarantool_wire.lua describes the functions.

local codec = require('vshard.host.plain_codec')

local wire = {
    features = {},
    -- The program may not read its sockets for a long time, and a server would wait for it.
    hears_shutdown = false,
    has_raw_values = false,
    sends_tuples = false,
    encode = codec.encode,
    bucket_id = require('vshard.native').bucket_id,
}

-- The keys of one error in the stack that a server sends.
local STACK, TYPE, MESSAGE, CODE, FIELDS = 0, 0, 3, 5, 6

local data, error_code, error_message

---A link is entered by its methods here.
function wire.address() end

---@param link vshard.Link
---@param func string
---@param args any
---@param bucket integer
---@param is_write boolean
---@return integer? slot, any needs_flush_or_error
function wire.send(link, func, args, bucket, is_write)
    local bytes, reason = codec.encode(args)
    if not bytes then
        return nil, reason
    end
    local slot, refusal = link.native:send(func, bytes, bucket, is_write)
    return slot, refusal or link.native:needs_flush()
end

---@param link vshard.Link
---@return integer
function wire.flush(link)
    return link.native:flush()
end

---@param link vshard.Link
---@return integer
function wire.fill(link)
    return link.native:fill()
end

---@param link vshard.Link
---@return integer delivery, integer slot
function wire.deliver(link)
    local delivery, slot
    delivery, slot, data, error_code, error_message = link.native:deliver()
    return delivery, slot
end

---There is no shortcut here: the caller takes `values`.
---@return boolean
function wire.routed_result()
    return false
end

---@return table
function wire.values()
    return data == '' and {} or codec.decode(data)
end

---@return table
function wire.raised()
    local stack, cause = data ~= '' and codec.decode(data)[STACK] or {}, nil
    for i = #stack, 1, -1 do
        local err = stack[i][FIELDS] or {}
        err.base_type, err.type = stack[i][TYPE], err.custom_type or stack[i][TYPE]
        err.code, err.message, err.prev = stack[i][CODE], stack[i][MESSAGE], cause
        cause = err
    end
    return cause or { type = 'ClientError', code = error_code, message = error_message }
end

return wire
