-- The least that an IPROTO client can do: it copies ready-made requests to a socket, keeps a
-- fixed number in flight and checks each reply. No routing, no timeouts, no fiber for a call.

local Meter = require('benches.node.meter')
local clock = require('clock')
local digest = require('digest')
local each = require('harness.cluster').each
local errno = require('errno')
local ffi = require('ffi')
local msgpack = require('msgpack')
local socket = require('socket')
local uri = require('uri')

local bare = {}

local AUTH, CALL = 0x07, 0x0a
local TUPLE, FUNCTION_NAME, USER_NAME = 0x21, 0x22, 0x23
local GREETING_SIZE, LENGTH_SIZE = 128, 5

-- Where the 32-bit fields are. Tarantool writes a reply's header with fixed-width numbers.
local REQUEST_SYNC, REPLY_CODE, REPLY_SYNC = 10, 8, 18

-- Calls are numbered from here, so that MessagePack gives every number exactly four bytes.
local FIRST_NUMBER = 2 ^ 16
local MAX_IN_FLIGHT = 2 ^ 16

-- Requests leave in batches of this many, so that the server works while more are prepared.
local BATCH = 32
local READ_SIZE = 2 ^ 18
local TIMEOUT = 30

local WORD = ffi.typeof('int32_t *')

---@param at ffi.cdata*
---@return integer
local function load32(at)
    return bit.bswap(ffi.cast(WORD, at)[0])
end

---@param at ffi.cdata*
---@param value integer
local function store32(at, value)
    ffi.cast(WORD, at)[0] = bit.bswap(value)
end

---A request whose body has a name under `key`, and ends with `args`.
---@param kind integer
---@param key integer
---@param name string
---@param args table
---@return string
local function frame(kind, key, name, args)
    local bytes = string.char(0xce, 0, 0, 0, 0, 0x82, 0, kind, 1, 0xce, 0, 0, 0, 0, 0x82, key)
        .. msgpack.encode(name)
        .. string.char(TUPLE)
        .. msgpack.encode(args)
    local copy = ffi.new('char[?]', #bytes + 1, bytes)
    store32(copy + 1, #bytes - LENGTH_SIZE)
    return ffi.string(copy, #bytes)
end

---@param address string
---@return table socket
local function connect(address)
    local parts = uri.parse(address)
    local peer = assert(socket.tcp_connect(parts.host, parts.service))
    assert(peer:setsockopt('tcp', 'TCP_NODELAY', true))
    local salt = digest.base64_decode(peer:read(GREETING_SIZE, TIMEOUT):sub(65, 108)):sub(1, 20)
    local secret = digest.sha1(parts.password)
    local mask = digest.sha1(salt .. digest.sha1(secret))
    local scramble = secret:gsub('()(.)', function(i, byte)
        return string.char(bit.bxor(byte:byte(), mask:byte(i)))
    end)
    peer:write(frame(AUTH, USER_NAME, parts.login, { 'chap-sha1', scramble }))
    local length = msgpack.decode(peer:read(LENGTH_SIZE, TIMEOUT))
    local header = msgpack.decode(peer:read(length, TIMEOUT))
    assert(header[0] == 0, 'the storage refused the password')
    return peer
end

---@param peer table
---@param from ffi.cdata*
---@param size integer
local function write_all(peer, from, size)
    while size > 0 do
        local written = peer:syswrite(from, size)
        if written then
            from, size = from + written, size - written
        else
            assert(peer:errno() == errno.EAGAIN and peer:writable(TIMEOUT), 'cannot send')
        end
    end
end

---Keeps `window` calls in flight until the meter's deadline. The last four bytes of a request
---are its number, and those of the reply must be that plus `bytes`.
---@param peer table
---@param requests string[] sent in turn; the last is the longest
---@param window integer
---@param bytes integer
---@param meter bench.Meter
local function pump(peer, requests, window, bytes, meter)
    local output = ffi.new('char[?]', math.min(BATCH, window) * #requests[#requests])
    local input = ffi.new('char[?]', READ_SIZE)
    local sent_at = ffi.new('double[?]', MAX_IN_FLIGHT)
    local number, in_flight, filled = FIRST_NUMBER, 0, 0
    local now = clock.monotonic()
    repeat
        while in_flight < window and now < meter.deadline do
            local size = 0
            for _ = 1, math.min(BATCH, window - in_flight) do
                local request = requests[number % #requests + 1]
                ffi.copy(output + size, request, #request)
                store32(output + size + REQUEST_SYNC, number)
                size = size + #request
                store32(output + size - 4, number)
                sent_at[number % MAX_IN_FLIGHT] = now
                number, in_flight = number + 1, in_flight + 1
            end
            write_all(peer, output, size)
        end
        assert(peer:readable(TIMEOUT), 'the storage is silent')
        local received = peer:sysread(input + filled, READ_SIZE - filled)
        assert(received and received > 0, 'the storage closed the connection')
        filled, now = filled + received, clock.monotonic()
        local at = 0
        while at + LENGTH_SIZE <= filled do
            local ending = at + LENGTH_SIZE + load32(input + at + 1)
            if ending > filled then
                break
            end
            local sync = load32(input + at + REPLY_SYNC)
            if
                load32(input + at + REPLY_CODE) ~= 0
                or load32(input + ending - 4) ~= sync + bytes
            then
                local reply = ffi.string(input + at, ending - at):gsub('[^ -~]', '.')
                error('a wrong answer: ' .. reply)
            end
            meter:record(now - sent_at[sync % MAX_IN_FLIGHT])
            at, in_flight = ending, in_flight - 1
        end
        filled = filled - at
        ffi.copy(input, ffi.string(input + at, filled), filled)
    until in_flight == 0 and now >= meter.deadline
end

---Calls `app.answer` with as many calls in flight as `work` has fibers.
---@param work bench.CallWork
---@param seconds number
---@param buckets? integer to go through `vshard.storage.call`, with buckets 1 to this in turn
---@return bench.Reading
function bare.run(work, seconds, buckets)
    assert(work.fibers <= MAX_IN_FLIGHT, 'too many calls in flight')
    local args = { string.rep('x', work.bytes), FIRST_NUMBER }
    local requests = { frame(CALL, FUNCTION_NAME, 'app.answer', args) }
    for bucket = 1, buckets or 0 do
        local wrapped = { bucket, 'write', 'app.answer', args }
        requests[bucket] = frame(CALL, FUNCTION_NAME, 'vshard.storage.call', wrapped)
    end
    local peers = {}
    for i = 1, work.map and #work.uris or math.min(#work.uris, work.fibers) do
        peers[i] = connect(work.uris[i])
    end
    local window = work.map and work.fibers or math.ceil(work.fibers / #peers)
    local meter = Meter.start(seconds)
    each(peers, function(peer)
        pump(peer, requests, window, work.bytes, meter)
    end)
    local reading = meter:stop()
    for _, peer in ipairs(peers) do
        peer:close()
    end
    if work.map then
        reading.rate, reading.cpu = reading.rate / #peers, reading.cpu * #peers
    end
    return reading
end

return bare
