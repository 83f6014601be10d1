-- The host interface for stock LuaJIT and Lua 5.4, where calls block.

local codec = require('vshard.host.plain_codec')
local native = require('vshard.native')
local scheduler = require('vshard.host.scheduler')

-- Only Lua 5.4 tells integers from floats.
local number_type, to_integer = rawget(math, 'type'), rawget(math, 'tointeger')

-- Tarantool's error code.
local TIMEOUT = 78

local host = {
    is_tarantool = false,
    NULL = codec.NULL,
    extension = codec.extension,
    is_opaque = codec.is_opaque,
    wire = require('vshard.host.plain_wire'),
    clock = native.clock,
    time = os.time,
    cond = scheduler.cond,
    spawn = scheduler.spawn,
    sleep = scheduler.sleep,
    iowait = scheduler.iowait,
    catch_up = scheduler.catch_up,
    unpack = table.unpack or unpack,
    from_json = native.from_json,
    to_json = native.to_json,
}

---@return vshard.QuickCond
function host.quick_cond()
    local cond = scheduler.cond()
    local function broadcast()
        cond:broadcast()
    end
    local function wait(_, timeout)
        return cond:wait(timeout)
    end
    return { key = cond, wait = wait, signal = broadcast, broadcast = broadcast }
end

---@param cond vshard.Cond
---@param timeout number
---@return number deadline
function host.wait(cond, timeout)
    local deadline = native.clock() + timeout
    cond:wait(timeout)
    return deadline
end

---Nothing cancels a coroutine.
function host.check_cancelled() end

host.cancel = host.check_cancelled

---@return any[]
function host.new_array()
    return {}
end

---Only what went wrong is worth a line on a program's standard error.
---@param level 'info'|'warn'|'error'
---@param line string
function host.log(level, line)
    if level ~= 'info' then
        io.stderr:write(line, '\n')
    end
end

---@param value any
---@return boolean
function host.is_null(value)
    return value == nil or value == codec.NULL
end

---@param value any
---@return any
function host.lower(value)
    if host.is_null(value) then
        return nil
    end
    return codec.is_int64(value) and tonumber(value) or value
end

---@return boolean
function host.is_box_error()
    return false
end

---@param code integer
---@param message? string Absent for a timeout.
---@return table
function host.client_error(code, message)
    message = message or 'Timeout exceeded'
    return { type = 'ClientError', base_type = 'ClientError', code = code, message = message }
end

---@return table
function host.reply_timeout()
    return host.client_error(TIMEOUT)
end

---Numbers are spelled as Tarantool spells them, so that a key has one bucket in every host.
---@param part any
---@return string
function host.key_as_text(part)
    if getmetatable(part) == codec.extension_mt then
        return codec.uuid_text(part)
            or error('outside Tarantool only bucket_id_mpcrc32 can hash this type of key', 0)
    elseif type(part) ~= 'number' or not number_type then
        return tostring(part)
    elseif number_type(part) == 'integer' and (part > 2 ^ 53 or part < -2 ^ 53) then
        return ('%d%s'):format(part, part < 0 and 'LL' or 'ULL')
    end
    return ('%.14g'):format(part)
end

---Tarantool encodes a whole number as an integer if 64 bits can hold it.
---@param part any
---@return string
function host.key_as_msgpack(part)
    if type(part) == 'number' and part >= 2 ^ 63 and part < 2 ^ 64 then
        return native.encode_int64(('%.0f'):format(part))
    elseif part == 0 then
        part = 0 -- It may be a negative zero.
    elseif type(part) == 'number' and to_integer then
        part = to_integer(part) or part
    end
    return assert(codec.encode(part))
end

return host
