-- The host interface on Tarantool's own fibers, log and codecs.

local fiber = require('fiber')
local json = require('json').new()
---@diagnostic disable-next-line: different-requires
local log = require('log')
local msgpack = require('msgpack')
local native = require('vshard.native')
local new_table = require('table.new')
local private = require('vshard.host.private')
local version = require('vshard.version')
local wire = require('vshard.host.tarantool_wire')

json.cfg({ encode_use_tostring = true, encode_invalid_numbers = true })

local host = {
    is_tarantool = true,
    NULL = box.NULL,
    wire = wire,
    clock = fiber.clock,
    time = fiber.time,
    cond = fiber.cond,
    quick_cond = require('vshard.host.quick_cond'),
    wait = native.wait,
    sleep = fiber.sleep,
    iowait = require('socket').iowait,
    check_cancelled = fiber.testcancel,
    unpack = unpack,
    to_json = json.encode,
    from_json = json.decode,
    key_as_text = tostring,
    is_box_error = private.is_box_error,
    check_support = private.check,
    cluster_config = private.cluster_config,
    worker_of = private.worker_of,
}

local TRUNCATE = { truncate = true }
local encode_key = private.encode_key
local WRAPS_HUGE_NUMBERS = private.can_encode_keys
    and tonumber((msgpack.decode(encode_key(2 ^ 100)))) ~= 2 ^ 100

---@param name string
---@param fn function
---@param ... any
---@return any fiber
function host.spawn(name, fn, ...)
    local spawned = fiber.new(fn, ...)
    spawned:name(name, TRUNCATE)
    return spawned
end

---@param spawned any It may have ended, which old versions take for an error.
function host.cancel(spawned)
    pcall(spawned.cancel, spawned)
end

---@param size integer
---@return any[]
function host.new_array(size)
    return new_table(size, 0)
end

---@param level 'info'|'warn'|'error'
---@param line string
function host.log(level, line)
    log[level]('%s', line)
end

---@param value any
---@return boolean
function host.is_null(value)
    return value == nil
end

---@param value any
---@return any
function host.lower(value)
    if type(value) ~= 'cdata' then
        return value
    elseif value == nil then
        return nil
    end
    return tonumber(value) or value
end

---@param number number
---@return string
local function wrapped_to_64_bits(number)
    return native.encode_int64(tostring(0ULL + number))
end
jit.off(wrapped_to_64_bits)

---@param part any
---@return string
function host.key_as_msgpack(part)
    -- Old versions encode a number from 2^64 up to 1e64 as an integer, which compiled code and the
    -- interpreter wrap differently. A key must have one bucket, so the interpreter decides.
    if WRAPS_HUGE_NUMBERS and type(part) == 'number' and part >= 2 ^ 64 and part < 1e64 then
        return wrapped_to_64_bits(part)
    end
    return encode_key(part)
end

---@param code integer
---@param message? string
---@return any
function host.client_error(code, message)
    if code == box.error.PROC_LUA then
        return box.error.new(code, message)
    end
    return box.error.new(message and { code = code, reason = message } or code)
end

local HAS_TIMED_OUT_TYPE = version.parse(_TARANTOOL) >= version.parse('2.10.0-beta2-165')

-- Lua cannot construct this type of error, but can decode one: its type, file, line, message,
-- errno and code, in a stack of one.
local TIMED_OUT = msgpack.encode({
    [0] = { { [0] = 'TimedOut', 'vshard', 0, 'timed out', require('errno').ETIMEDOUT, 0 } },
})

---@return any
function host.reply_timeout()
    if HAS_TIMED_OUT_TYPE then
        return wire.decode_error(TIMED_OUT)
    end
    return box.error.new(box.error.TIMEOUT)
end

return host
