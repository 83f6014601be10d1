-- Length-prefixed MessagePack over a socket: how a test talks to a node without using IPROTO.

local msgpack = require('msgpack').new()

msgpack.cfg({ encode_use_tostring = true })

local channel = {}

function channel.send(socket, value)
    local bytes = msgpack.encode(value)
    return socket:write(('%010d'):format(#bytes) .. bytes)
end

function channel.receive(socket, timeout)
    local size = tonumber(socket:read(10, timeout) or '')
    local bytes = size and socket:read(size, timeout)
    if bytes and #bytes == size then
        return (msgpack.decode(bytes))
    end
end

-- Packs a list that may have holes.
function channel.pack(...)
    local list = { ... }
    for i = 1, select('#', ...) do
        if type(list[i]) == 'nil' then
            list[i] = msgpack.NULL
        end
    end
    return list
end

function channel.unpack(list)
    local size = #list
    for i = 1, size do
        if list[i] == nil then
            list[i] = nil
        end
    end
    return unpack(list, 1, size)
end

return channel
